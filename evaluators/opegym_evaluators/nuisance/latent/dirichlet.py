"""The evidence for a table of counts, by which one structure is preferred to another."""

from scipy.special import gammaln

from opegym_core.arrays import FloatArray, IntArray, totals

_CONCENTRATIONS = (0.03, 0.2, 1.0, 5.0)


def evidence(counts: FloatArray, group: IntArray, outcomes: FloatArray) -> float:
    """Return the log-probability of counts in groups, under the Dirichlet prior that suits them."""
    sizes = totals(group, counts, len(outcomes))
    return max(
        float((gammaln(counts + each) - gammaln(each)).sum())
        - float((gammaln(sizes + each * outcomes) - gammaln(each * outcomes)).sum())
        for each in _CONCENTRATIONS
    )
