"""The table of methods. A new estimator is one new file and one new row."""

from collections.abc import Callable
from functools import partial

from opegym_evaluators.adaptive.certified import estimate_certified
from opegym_evaluators.adaptive.drift_widened import estimate_adaptive
from opegym_evaluators.classical.fqe import estimate_fqe
from opegym_evaluators.classical.model import estimate_model
from opegym_evaluators.classical.weighted import estimate_weighted
from opegym_evaluators.confounded import proxies
from opegym_evaluators.confounded.bounds import estimate_bounds
from opegym_evaluators.confounded.latent.estimate import estimate_latent
from opegym_evaluators.question import Answer, Question

METHODS: dict[str, Callable[[Question], Answer]] = {
    "is": partial(estimate_weighted, whole_episodes=True),
    "pdis": estimate_weighted,
    "wis": partial(estimate_weighted, whole_episodes=True, normalised=True),
    "wpdis": partial(estimate_weighted, normalised=True),
    "model": estimate_model,
    "fqe": estimate_fqe,
    "dr": partial(estimate_weighted, doubly_robust=True),
    "wdr": partial(estimate_weighted, normalised=True, doubly_robust=True),
    "proximal": proxies.estimate_proximal,
    "proximal-history": proxies.estimate_proximal_history,
    "decoupled": proxies.estimate_decoupled,
    "latent": estimate_latent,
    "bounds": estimate_bounds,
    "adaptive": estimate_adaptive,
    "certified": estimate_certified,
}
NEED_MEMORY = ("latent", "bounds", "certified")
