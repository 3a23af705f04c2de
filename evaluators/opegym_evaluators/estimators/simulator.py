"""`simulator`: the target's mean return in an ensemble of networks learned from the log."""

import math

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_evaluators.checks.simulator import (
    covered_region,
    faithful_simulator,
    unforeseeable_errors,
)
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.fits.simulator.forecasts import MEMBERS
from opegym_evaluators.fits.simulator.value import simulated_value
from opegym_evaluators.results import ESTIMATOR, Allowance, Pairing, Score
from opegym_evaluators.sample import Question

_BLOCKS = 4 * MEMBERS
# With this factor, the members' spread alone gives the interval that Student's would for one more.
_MEMBER_SHARE = 1 / 3


def estimate_simulator(question: Question) -> Score:
    """Return the mean of Σ_t γ^t r̂_t over rollouts from the logged starts, in every member.

    The members are probabilistic networks (Chua and others, 2018). The influence terms add up the
    starts, the members' spread, and the errors on held-out steps. The interval also allows for a
    bias as large as the correction for those errors (Kallus and Uehara, 2020).
    """
    found, block = simulated_value(question), question.sample.units.blocks(_BLOCKS)
    by_member = found.rollouts.returns.mean(axis=1)
    value, correction = float(by_member.mean()), float(found.corrections.sum())
    errors = totals(block, found.corrections - found.corrections.mean(), _BLOCKS)
    # A member lacks one fold, so its departure from the rest is minus that fold's influence.
    spread = -_MEMBER_SHARE * (by_member - value)[np.arange(_BLOCKS) % MEMBERS]
    return Score(
        float(np.clip(value, *question.returns.possible)),
        found.start_terms(_BLOCKS) + errors + spread,
        allowance=_room_for_bias(found.corrections),
        diagnostics={
            "pooled": not found.fit.dynamics.clock,
            "rollouts": len(found.rollouts.lengths),
            "member_spread": float(by_member.std(ddof=1)),
            "held_out_correction": correction,
            "outside_share": found.outside_share,
        },
    )


def _room_for_bias(corrections: FloatArray) -> Allowance:
    """Return the size of the correction, less its own noise, which the influence terms carry.

    It counts both ways: rollouts that go wrong also visit the wrong places, which can flip its sign.
    """
    squared_bias = corrections.sum() ** 2 - len(corrections) * corrections.var()
    room = math.sqrt(max(squared_bias, 0))
    return Allowance(room, room)


def _pair(first: Question, second: Question, apart: Pairing) -> Pairing:
    """Errors that move both values alike leave their difference alone."""
    gap = simulated_value(first).corrections - simulated_value(second).corrections
    return apart._replace(allowances={**apart.allowances, ESTIMATOR: _room_for_bias(gap)})


SIMULATOR = Method(
    "simulator",
    estimate_simulator,
    (covered_region, faithful_simulator, unforeseeable_errors),
    options=("pool", "fit", "device"),
    pair=_pair,
)
