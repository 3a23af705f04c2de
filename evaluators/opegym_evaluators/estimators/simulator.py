"""`simulator`: the target's mean return in an ensemble of networks learned from the log."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from opegym_core.arrays import totals
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.nuisance.simulator.value import simulated_value
from opegym_evaluators.premises.simulator import (
    covered_region,
    faithful_simulator,
    unforeseeable_errors,
)
from opegym_evaluators.results import ESTIMATOR, BiasBound, Finding, Score

_BLOCKS = 20
# The members' spread counts as the error of one member, not of their mean: they share their log.
_MEMBER_SHARE = 0.55


class Simulated(Estimator):
    """The mean of Σ_t γ^t r̂_t over rollouts from the logged starts, in every member.

    The members are probabilistic networks (Chua and others, 2018). The influence terms add up the
    starts, the members' spread, and the errors on held-out steps. The interval also allows for a
    bias as large as the correction for those errors (Kallus and Uehara, 2020).
    """

    name = "simulator"
    options: Collection[str] = ("pool", "fit", "device", "dropout_model")
    on_subsample = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
        found, clusters = simulated_value(estimand), estimand.data.clusters
        by_member, by_start = (
            found.rollouts.returns.mean(axis=1),
            found.rollouts.returns.mean(axis=0),
        )
        value, correction = float(by_member.mean()), float(found.corrections.sum())
        blocks = min(_BLOCKS, clusters.term_count)
        weights, block = estimand.data.weights, clusters.blocks(blocks)
        noise = totals(estimand.log.episode, found.corrections, len(weights))
        noise -= correction * weights / weights.sum()
        influence = totals(block, noise, blocks)
        # The starts were drawn by weight, and their terms carry the rollouts' noise too.
        influence += totals(block[found.rollouts.starts], by_start - value, blocks) / len(by_start)
        # One term for each member, so that Student's quantile sees how few they are.
        influence[: len(by_member)] += _MEMBER_SHARE * (by_member - value)
        held_out = Score(correction, clusters.sums(noise))
        return _SimulatedScore(
            float(np.clip(value, *estimand.returns.possible)),
            influence,
            bias_bounds={ESTIMATOR: _bias_bound(held_out)},
            correction=held_out,
            diagnostics={
                "pooled": not found.fit.dynamics.clock,
                "rollouts": len(found.rollouts.lengths),
                "member_spread": float(by_member.std(ddof=1)),
                "held_out_correction": correction,
                "outside_share": found.outside_share,
            },
        )

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        yield from covered_region(nuisances.estimand, score)
        yield from faithful_simulator(nuisances.estimand, score)
        yield from unforeseeable_errors(nuisances.estimand, score)

    def specialised(self, estimand: Estimand) -> "Simulated":
        """Return it without the options that a given fit has settled."""
        found = Simulated()
        found.options = self.options if estimand.options.fit is None else ("fit",)
        return found


@dataclass(frozen=True, kw_only=True)
class _SimulatedScore(Score):
    """A score with its held-out `correction`. Errors that move two values alike leave their gap."""

    correction: Score

    def __sub__(self, other: Score | float) -> Score:
        difference = super().__sub__(other)
        if not isinstance(other, _SimulatedScore):
            return difference
        return difference.with_bias(ESTIMATOR, _bias_bound(self.correction - other.correction))


def _bias_bound(correction: Score) -> BiasBound:
    """Return the size of the correction, less its own noise, which the influence terms carry.

    It counts both ways: rollouts that go wrong also visit the wrong states, which can flip its sign.
    """
    assert correction.influence is not None
    variance = float(correction.influence @ correction.influence)
    size = math.sqrt(max(correction.value**2 - variance, 0))
    return BiasBound(size, size)
