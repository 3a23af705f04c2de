"""`fqe`: on tables it is `model`. With features, weights confirm the regressor wherever they can."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Dataset, Estimand, cached
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.estimators.model import Model
from opegym_evaluators.estimators.smoothing import allowing_for_smoothing
from opegym_evaluators.estimators.weighted import WDR, reaching
from opegym_evaluators.inference.infer import check_tail
from opegym_evaluators.nuisance.fitted_q import MOST_IMPOSSIBLE, fit_whole
from opegym_evaluators.premises.premise import Premise, check_premises
from opegym_evaluators.premises.regressor import sound_regressor
from opegym_evaluators.results import ESTIMATOR, BiasBound, Finding, Score, tested

_PREMISES = (Premise.NO_CONFOUNDING, Premise.OBSERVED_STATE, Premise.FIXED_LOGGER)
_UNCONFIRMED = (
    "Weights cannot check this regressor here, and the interval cannot show all of its bias. "
    "Use the value to rank policies, and confirm it with a log nearer the target."
)


class FittedQEvaluation(Estimator):
    """The mean of V_0(o_0), where Q_t regresses r_t + γV_{t+1}(o_{t+1}) on (o_t, a_t).

    V_t is the target's expectation of Q_t (Le, Voloshin and Yue, 2019). Where weights work, the
    doubly robust estimate measures the regressor's bias, and the interval allows for its noise.
    """

    name, options = "fqe", (*Estimator.options, "clip")
    on_subsample = allows_for_drop_out = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
        fit, possible = fit_whole(estimand), estimand.returns.possible
        diagnostics: dict[str, float] = {"pooled": fit.pooled}
        if fit.effective_steps is not None:
            diagnostics["effective_steps"] = fit.effective_steps
            diagnostics["coarser_model_value"] = fit.weaker_value
        score = Score(fit.value, fit.influence, diagnostics=diagnostics)
        if fit.impossible_share > MOST_IMPOSSIBLE:
            diagnostics["formula_value"] = fit.value
            score = replace(score, value=float(np.clip(fit.value, *possible)), bounds=(possible,))
        if (
            estimand.data.resampled_from is None
            and (robust := _by_weights(estimand)[0]) is not None
        ):
            # Weights that rest on the subsample's fits are no surer than the subsample is.
            confirmed = reaching(
                replace(score, bias_bounds=robust.bias_bounds), robust, take_noise=True
            )
            return confirmed.inflated(math.sqrt(data.steps / estimand.data.steps))
        gap = abs(fit.weaker_value - fit.value)
        return score.with_bias(ESTIMATOR, BiasBound(gap, gap))

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        estimand = nuisances.estimand
        own = (*sound_regressor(estimand, score), *check_premises(_PREMISES, estimand, score))
        robust, of_weights = _by_weights(estimand)
        if robust is not None:
            # The interval now holds by the weights alone, so their checks replace any that did not run.
            yield from (*of_weights, *(finding for finding in own if finding.outcome != "untested"))
            yield tested("unchecked-model", robust.value - score.value, fails=False, message="")
            return
        # With one step there is no later state to extrapolate from, so the weights' bound stands.
        bounds = [x for x in of_weights if x.bound is not None and data.longest == 1]
        yield from own
        yield from bounds or [tested("unchecked-model", None, fails=True, message=_UNCONFIRMED)]

    def specialised(self, estimand: Estimand) -> Estimator:
        on_tables = estimand.has_tables and estimand.options.q_model is None
        return Model(self.name) if on_tables else self


@cached
def _by_weights(estimand: Estimand) -> tuple[Score | None, list[Finding]]:
    """Return the doubly robust score if it passes its checks, and what those found."""
    try:
        nuisances, rescore = Nuisances(estimand), partial(WDR.estimate, estimand.data.whole)
        score = allowing_for_smoothing(nuisances, rescore(nuisances), rescore)
    except NotApplicableError:
        return None, []
    findings = [*check_premises(WDR.premises, estimand, score), check_tail(estimand, score)]
    passes = all(finding.outcome == "passed" for finding in findings if finding.testable)
    return score if passes else None, findings
