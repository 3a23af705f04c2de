"""`simulator`: the target's mean return in an ensemble of networks learned from the log."""

import math
from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_evaluators.data import Estimand
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.nuisance.simulator.value import simulated_value
from opegym_evaluators.premises.simulator import (
    covered_region,
    faithful_simulator,
    unforeseeable_errors,
)
from opegym_evaluators.results import ESTIMATOR, BiasBound, Pairing, Score

_BLOCKS = 20
# The members' spread counts as the error of one member, not of their mean: they share their log.
_MEMBER_SHARE = 0.55


def estimate_simulator(estimand: Estimand) -> Score:
    """Return the mean of Σ_t γ^t r̂_t over rollouts from the logged starts, in every member.

    The members are probabilistic networks (Chua and others, 2018). The influence terms add up the
    starts, the members' spread, and the errors on held-out steps. The interval also allows for a
    bias as large as the correction for those errors (Kallus and Uehara, 2020).
    """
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
        bias_bound=_room_for_bias(found.corrections),
        diagnostics={
            "pooled": not found.fit.dynamics.clock,
            "rollouts": len(found.rollouts.lengths),
            "member_spread": float(by_member.std(ddof=1)),
            "held_out_correction": correction,
            "outside_share": found.outside_share,
        },
    )


def _room_for_bias(corrections: FloatArray) -> BiasBound:
    """Return the size of the correction, less its own noise, which the influence terms carry.

    It counts both ways: rollouts that go wrong also visit the wrong places, which can flip its sign.
    """
    squared_bias = corrections.sum() ** 2 - len(corrections) * corrections.var()
    room = math.sqrt(max(squared_bias, 0))
    return BiasBound(room, room)


def _pair(first: Estimand, second: Estimand, apart: Pairing) -> Pairing:
    """Errors that move both values alike leave their difference alone."""
    gap = simulated_value(first).corrections - simulated_value(second).corrections
    return apart._replace(bias_bounds={**apart.bias_bounds, ESTIMATOR: _room_for_bias(gap)})


def _settled_by_a_given_fit(method: Method, estimand: Estimand) -> Method:
    return method if estimand.options.fit is None else replace(method, options=("fit",))


SIMULATOR = Method(
    "simulator",
    estimate_simulator,
    (covered_region, faithful_simulator, unforeseeable_errors),
    options=("pool", "fit", "device"),
    pair=_pair,
    honours=("unit", "weight", "pending"),
    tailor=_settled_by_a_given_fit,
    needs="Observations that are the whole state, and a log that covers where the target goes",
)
