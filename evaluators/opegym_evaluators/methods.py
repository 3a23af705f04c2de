"""The table of methods. A new estimator is one new file and one new row."""

from collections.abc import Callable
from functools import partial

from opegym_evaluators.adaptive.certified import estimate_certified
from opegym_evaluators.adaptive.drift_widened import estimate_adaptive
from opegym_evaluators.classical.fqe import estimate_fqe
from opegym_evaluators.classical.model import estimate_model
from opegym_evaluators.classical.weighted import estimate_weighted
from opegym_evaluators.classical.weights import Weights
from opegym_evaluators.confounded import proxies
from opegym_evaluators.confounded.bounds import estimate_bounds
from opegym_evaluators.question import Answer, Question


def _latent(question: Question) -> Answer:
    from opegym_evaluators.confounded.latent.estimate import estimate_latent  # Loads Numba.

    return estimate_latent(question)


METHODS: dict[str, Callable[[Question], Answer]] = {
    "is": partial(estimate_weighted, weighting=Weights.whole_episode),
    "pdis": partial(estimate_weighted, weighting=Weights.per_decision),
    "wis": partial(estimate_weighted, weighting=Weights.normalised_whole_episode),
    "wpdis": partial(estimate_weighted, weighting=Weights.normalised_per_decision),
    "model": estimate_model,
    "fqe": estimate_fqe,
    "dr": partial(estimate_weighted, weighting=Weights.per_decision, doubly_robust=True),
    "wdr": partial(
        estimate_weighted, weighting=Weights.normalised_per_decision, doubly_robust=True
    ),
    "proximal": proxies.estimate_proximal,
    "proximal-history": proxies.estimate_proximal_history,
    "decoupled": proxies.estimate_decoupled,
    "latent": _latent,
    "bounds": estimate_bounds,
    "adaptive": estimate_adaptive,
    "certified": estimate_certified,
}
