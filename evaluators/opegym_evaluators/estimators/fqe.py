"""`fqe`: a Q-function's own value, whose bias a doubly robust estimate measures. On tables it is `model`."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Dataset, Estimand, cached
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.estimators.drl import DRL, require_no_memory
from opegym_evaluators.estimators.model import Model
from opegym_evaluators.estimators.smoothing import allowing_for_smoothing
from opegym_evaluators.estimators.weighted import WDR, reaching
from opegym_evaluators.inference.infer import check_tail
from opegym_evaluators.nuisance.fitted_q import own_value
from opegym_evaluators.premises.premise import check_premises
from opegym_evaluators.results import Finding, Score


class FittedQEvaluation(Estimator):
    """The mean of V_0(o_0), where Q_t regresses r_t + γV_{t+1}(o_{t+1}) on (o_t, a_t).

    V_t is the target's expectation of Q_t (Le, Voloshin and Yue, 2019). The interval is that of a doubly
    robust estimate, stretched to reach this value: of `drl` or `wdr`, whichever passes its checks.
    """

    name, options = "fqe", (*Estimator.options, "clip")
    on_subsample = allows_for_drop_out = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
        require_no_memory(estimand, self.name)
        marginal = DRL.estimate(data, nuisances)
        own = estimand.options.q_model is not None
        value = own_value(estimand) if own else marginal.diagnostics["plug_in_value"]
        score = replace(marginal, value=float(np.clip(value, *estimand.returns.possible)))
        if estimand.data.resampled_from is not None:
            return score
        robust = _robust(estimand).score
        score = replace(score, extra_variance=robust.extra_variance, bias_bounds=robust.bias_bounds)
        # Weights that rest on the subsample's fits are no surer than the subsample is.
        inflation = 1.0 if robust.weights is None else math.sqrt(data.steps / estimand.data.steps)
        return reaching(score, robust, take_noise=True).inflated(inflation)

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        yield from _robust(nuisances.estimand).findings

    def specialised(self, estimand: Estimand) -> Estimator:
        on_tables = estimand.has_tables and estimand.options.q_model is None
        return Model(self.name) if on_tables else self


class _Checked(NamedTuple):
    score: Score
    findings: list[Finding]

    @property
    def passes(self) -> bool:
        return all(finding.outcome == "passed" for finding in self.findings if finding.testable)


@cached
def _robust(estimand: Estimand) -> _Checked:
    """Return `drl`'s score, or `wdr`'s if only that passes. With one step, the weights know best."""
    marginal, one_step = _checked(DRL, estimand), estimand.data.longest == 1
    if one_step or not marginal.passes:
        with suppress(NotApplicableError):
            weighted = _checked(WDR, estimand)
            return weighted if one_step or weighted.passes else marginal
    return marginal


def _checked(method: Estimator, estimand: Estimand) -> _Checked:
    data, nuisances = estimand.data.whole, Nuisances(estimand)
    score = method.estimate(data, nuisances)
    if score.weights is not None:
        score = allowing_for_smoothing(nuisances, score, partial(method.estimate, data))
    own = [each for each in method.check(data, nuisances, score) if isinstance(each, Finding)]
    return _Checked(
        score,
        [*check_premises(method.premises, estimand, score), *own, check_tail(estimand, score)],
    )
