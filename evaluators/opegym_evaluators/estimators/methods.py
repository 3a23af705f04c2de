"""The built-in methods. A method's name is shorthand for one of these estimators."""

from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.estimators.bounds import Bounds
from opegym_evaluators.estimators.certified import Certified
from opegym_evaluators.estimators.drl import DRL
from opegym_evaluators.estimators.fqe import FittedQEvaluation
from opegym_evaluators.estimators.items import SimilarItems
from opegym_evaluators.estimators.latent import Latent
from opegym_evaluators.estimators.model import Adaptive, Model, WeightedModel
from opegym_evaluators.estimators.proxies import Proxy
from opegym_evaluators.estimators.simulator import Simulated
from opegym_evaluators.estimators.slates import PseudoInverse
from opegym_evaluators.estimators.weighted import WDR, Weighted
from opegym_evaluators.nuisance.proxies import Variant, by_component, by_history, by_observation

_ESTIMATORS = (
    Weighted("is", whole_episodes=True),
    Weighted("pdis"),
    Weighted("wis", whole_episodes=True, normalised=True),
    Weighted("wpdis", normalised=True),
    Weighted("dr", doubly_robust=True),
    WDR,
    Model("model"),
    WeightedModel("weighted-model"),
    DRL,
    FittedQEvaluation(),
    Adaptive("adaptive"),
    Certified(),
    Proxy("proximal", Variant(by_observation, gives_distribution=True)),
    Proxy("proximal-history", Variant(by_history)),
    Proxy("decoupled", Variant(by_component, needs_full_rank=True), "proxy"),
    Latent(),
    Simulated(),
    PseudoInverse(),
    SimilarItems(),
    Bounds(),
)
METHODS: dict[str, Estimator] = {estimator.name: estimator for estimator in _ESTIMATORS}
