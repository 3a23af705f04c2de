"""What each outcome depends on, given beliefs about the hidden state."""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_evaluators.data import indicator
from opegym_evaluators.nuisance.latent.dirichlet import evidence
from opegym_evaluators.nuisance.latent.family import Factor, Structure
from opegym_evaluators.nuisance.latent.steps import ALWAYS_GIVEN, UNSEEN, Steps

#: What else each outcome may depend on.
_EXTRAS = {
    "place": ("previous reward",),
    "reading": ("previous action", "place"),
    "choice": ("place", "reading", "previous action", "period", "step", "previous reading"),
    "reward": ("last",),
}


def plainest(steps: Steps) -> Structure:
    """Beside many places, tables by hidden state are sparse, so they must earn their keep."""
    hidden = {"reading", "reward", "ending"}
    if steps.varies("place"):
        hidden = {"reading"} if steps.varies("reading") else {"reward", "ending"}
    outcomes = filter(steps.varies, ALWAYS_GIVEN)
    return Structure(1, tuple(Factor(outcome, outcome in hidden) for outcome in outcomes))


def revised(steps: Steps, structure: Structure, rows: IntArray, belief: FloatArray) -> Structure:
    """Change one dependence at a time, while that adds evidence."""
    for factor in structure.factors:
        if factor.outcome == "choice" and not factor.hidden and structure.states > 1:
            continue
        scores: dict[Factor, float] = {}
        while untried := [f for f in (factor, *_variants(steps, factor)) if f not in scores]:
            scores |= {f: factor_evidence(steps, f, rows, belief) for f in untried}
            factor = max(scores, key=scores.__getitem__)
        structure = structure.with_factor(factor)
    # Endings are modelled given the reward. If the state moves one, it must be free to move both.
    if structure.factor("reward").hidden:
        structure = structure.with_factor(structure.factor("ending")._replace(hidden=True))
    return structure


def _variants(steps: Steps, factor: Factor) -> list[Factor]:
    extras = filter(steps.varies, _EXTRAS.get(factor.outcome, ()))
    variants = [factor._replace(extra=factor.extra ^ {name}) for name in extras]
    if steps.varies("place") and factor.outcome not in ("reading", "choice"):
        variants.append(factor._replace(hidden=not factor.hidden))
    return variants


def factor_evidence(steps: Steps, factor: Factor, rows: IntArray, belief: FloatArray) -> float:
    entries = steps.entries(factor.outcome, factor.given)
    seen = entries.of_row[rows] != UNSEEN
    counts = indicator(entries.of_row[rows[seen]], len(entries.context)) @ belief[seen]
    counts = counts if factor.hidden else counts.sum(axis=1, keepdims=True)
    width = counts.shape[1]
    group = entries.context[:, None] * width + np.arange(width)
    return evidence(counts.ravel(), group.ravel(), entries.outcomes.repeat(width))
