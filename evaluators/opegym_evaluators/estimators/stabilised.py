"""`adaptive` on one step with features: a doubly robust estimate with stabilised weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.data.log import Log, source_rows
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, Dataset, Estimand, cached
from opegym_evaluators.estimators.base import Estimator, Nuisances, require_plain_episodes
from opegym_evaluators.nuisance.propensities import propensity_source
from opegym_evaluators.premises.environment import check_environment
from opegym_evaluators.premises.overlap import overlap
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.results import NO_BIAS, Finding, Score

_ASSUMES = (
    "The recorded propensities are the probabilities that the logger really used.",
    "The target's actions earn what they did when the logger still tried them, since those rows "
    "count most.",
)


class Stabilised(Estimator):
    """The mean of V(o), plus that of r − Q(o, a) under the weights h_t · π(a|o) / μ_t(a|o).

    h_t estimates 1 / E[(π / μ_t)²] from earlier rows alone (Zhan, Hadad, Hirshberg and
    Athey, 2021). So the terms stay a martingale's, and the rows count most from before the logger
    all but gave up the target's actions.
    """

    premises = (Premise.KNOWN_PROPENSITIES,)
    options = ("propensity", "q_model", "q", "folds", "dropout_model")
    doubly_robust = allows_for_drop_out = skips_unfinished = True

    def __init__(self, name: str) -> None:
        self.name = name

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand, who = nuisances.estimand, f"The method '{self.name}'"
        require_plain_episodes(data, who)
        is_recorded = propensity_source(estimand) == "recorded"
        if not (is_recorded and data.info.ordered) or data.info.action_space.counts is None:
            raise NotApplicableError(
                f"{who} needs discrete observations, or else discrete actions with recorded "
                "propensities in the order of collection. Use 'wdr'."
            )
        # Asking the given models would test the overlap of the plain weights.
        models, schedule = Nuisances(estimand), _schedule(estimand)

        def weights(batch: Batch) -> FloatArray:
            return schedule.of(batch.log) * models.ratio(batch)

        residuals = data.mean(lambda x: weights(x) * (x.log.reward - models.q_and_v(x)[0]))
        score = data.mean(lambda x: models.q_and_v(x)[1]) + residuals / data.mean(weights)
        # The cause marks a learner's log, whose later rows will not be like these.
        score = score.with_bias("adaptive-log", NO_BIAS)
        return replace(score, assumes=_ASSUMES, diagnostics={"propensities": "recorded"})

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        estimand = nuisances.estimand
        stabilised = data.transformed(partial(_reweighted, _schedule(estimand)))
        options = replace(estimand.options, propensity="recorded")
        yield from overlap(Estimand(stabilised, estimand.policy, options), score)
        # A drift has twice as far to go from the log's start as from its middle.
        for drift in check_environment(estimand, score):
            yield replace(drift, bias_bound=drift.bias_bound.times(2))


class _Schedule(NamedTuple):
    """The `weight` of each of some `rows` of the log, which also serves those since the row before."""

    rows: IntArray
    weight: FloatArray

    def of(self, log: Log) -> FloatArray:
        return self.weight[np.searchsorted(self.rows, source_rows(log))]


@cached
def _schedule(estimand: Estimand) -> _Schedule:
    """Return each row's weight, from E[(π / μ)²] over the later half of the rows before it."""
    log, taken = estimand.log, estimand.target.taken
    assert log.propensity is not None
    # A propensity also gives the other actions' total, so a rare action shows before it is taken.
    others = np.maximum(1 - log.propensity, 1 / estimand.data.whole.steps)
    order = np.argsort(source_rows(log), kind="stable")
    moments = (taken**2 / log.propensity + (1 - taken) ** 2 / others)[order]
    sums, stop = np.append(0, np.cumsum(moments)), np.arange(log.steps + 1)
    recent = (sums[stop] - sums[stop // 2]) / np.maximum(stop - stop // 2, 1)
    return _Schedule(source_rows(log)[order], 1 / np.maximum(recent, 1))


def _reweighted(schedule: _Schedule, log: Log) -> Log:
    return replace(log, weight=schedule.of(log))
