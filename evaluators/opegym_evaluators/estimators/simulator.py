"""`simulator`: the target's mean return in an ensemble of networks learned from the log."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.nuisance.nuisances import Nuisances
from opegym_evaluators.nuisance.simulator.value import simulated_value
from opegym_evaluators.premises.simulator import (
    covered_region,
    faithful_simulator,
    unforeseeable_errors,
)
from opegym_evaluators.results import ESTIMATOR, Finding, Score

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
    options: Collection[str] = ("pool", "fit", "device")
    on_subsample = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
        found, block = simulated_value(estimand), estimand.data.clusters.blocks(_BLOCKS)
        by_member = found.rollouts.returns.mean(axis=1)
        value, correction = float(by_member.mean()), float(found.corrections.sum())
        influence = found.start_terms(_BLOCKS)
        influence += totals(block, found.corrections - found.corrections.mean(), _BLOCKS)
        # One term for each member, so that Student's quantile sees how few they are.
        influence[: len(by_member)] += _MEMBER_SHARE * (by_member - value)
        return Score(
            float(np.clip(value, *estimand.returns.possible)),
            influence,
            shifts={ESTIMATOR: _bias(found.corrections)},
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


def _bias(corrections: FloatArray) -> FloatArray:
    """Return the size of the correction, less its own noise, which the influence terms carry.

    It counts both ways: rollouts that go wrong also visit the wrong places, which can flip its sign.
    """
    squared_bias = corrections.sum() ** 2 - len(corrections) * corrections.var()
    return math.copysign(math.sqrt(max(squared_bias, 0)), corrections.sum()) * np.array([1.0, -1.0])
