"""`fqe`: on tables it is `model`. With features, weights confirm the regressor wherever they can."""

from dataclasses import replace

import numpy as np

from opegym_evaluators.data import Estimand
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.estimators.model import MODEL
from opegym_evaluators.estimators.weighted import WDR
from opegym_evaluators.nuisance.fitted_q import MOST_IMPOSSIBLE, fit_whole
from opegym_evaluators.premises.assumptions import fixed_logger, no_confounding, observed_state
from opegym_evaluators.premises.regressor import sound_regressor
from opegym_evaluators.results import BiasBound, Score


def estimate_fqe(estimand: Estimand) -> Score:
    """Return the mean of V_0(o_0), where Q_t regresses r_t + γV_{t+1}(o_{t+1}) on (o_t, a_t).

    V_t is the target's expectation of Q_t. This is fitted Q-evaluation (Le, Voloshin and Yue, 2019).
    """
    fit, possible = fit_whole(estimand), estimand.returns.possible
    diagnostics: dict[str, float] = {"pooled": fit.transitions.pooled}
    if fit.effective_steps is not None:
        diagnostics |= {
            "effective_steps": fit.effective_steps,
            "coarser_model_value": fit.weaker_value,
        }
    gap = abs(fit.weaker_value - fit.value)
    score = Score(fit.value, fit.influence, bias_bound=BiasBound(gap, gap), diagnostics=diagnostics)
    if fit.impossible_share <= MOST_IMPOSSIBLE:
        return score
    diagnostics["formula_value"] = fit.value
    return replace(score, value=float(np.clip(fit.value, *possible)), bounds=(possible,))


def _model_on_tables(method: Method, estimand: Estimand) -> Method:
    on_tables = estimand.has_tables and estimand.options.q_model is None
    return replace(MODEL, name=method.name) if on_tables else method


FQE = Method(
    "fqe",
    estimate_fqe,
    (sound_regressor, no_confounding, observed_state, fixed_logger),
    options=WDR.options,
    honours=("unit", "weight", "pending"),
    confirmed_by=WDR,
    tailor=_model_on_tables,
    needs="Features that are the whole state, and a regressor that fits. On tables it is `model`",
)
