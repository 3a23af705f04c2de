"""The table of methods. A new estimator is one new file, and its record here."""

from opegym_evaluators.estimators.bounds import BOUNDS
from opegym_evaluators.estimators.certified import CERTIFIED
from opegym_evaluators.estimators.fqe import FQE
from opegym_evaluators.estimators.latent import LATENT
from opegym_evaluators.estimators.model import ADAPTIVE, MODEL, WEIGHTED_MODEL
from opegym_evaluators.estimators.proxies import PROXY_METHODS
from opegym_evaluators.estimators.simulator import SIMULATOR
from opegym_evaluators.estimators.slates import PSEUDO_INVERSE
from opegym_evaluators.estimators.weighted import WEIGHTED_METHODS

_RECORDS = (
    *WEIGHTED_METHODS,
    MODEL,
    WEIGHTED_MODEL,
    FQE,
    ADAPTIVE,
    CERTIFIED,
    *PROXY_METHODS,
    LATENT,
    SIMULATOR,
    PSEUDO_INVERSE,
    BOUNDS,
)
METHODS = {method.name: method for method in _RECORDS}
