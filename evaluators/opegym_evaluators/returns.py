"""The logger's own mean return."""

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.evidence import Evidence


def logged_returns(evidence: Evidence, gamma: float) -> tuple[float, FloatArray]:
    """Return the mean return of the finished episodes, and its influence terms."""
    return mean_and_influence(*evidence.total(_returns, gamma))


def _returns(part: Evidence, gamma: float) -> tuple[FloatArray, FloatArray]:
    returns = np.zeros(len(part.log))
    returns[part.log.finished] = part.log.returns(gamma)
    return part.folded(returns), part.folded(part.log.finished)


def mean_and_influence(sums: FloatArray, members: FloatArray) -> tuple[float, FloatArray]:
    """Return the mean over episodes, from folded sums and how many episodes each holds."""
    mean = float(sums.sum() / members.sum())
    return mean, (sums - mean * members) / members.sum()
