"""Redraw the comparison in Mannor's slides: error against log size, for five estimators.

This uses one log of each size so that it is quick. `opegym study confounding` uses 50 of each size.
"""

import opegym

result = opegym.study("confounding", replications=1, workers=1)
print(result.summary.pivot(index=["policy", "method"], columns="episodes", values="median_error"))
result.figure.savefig("confounding.png")
