"""`simulator`: the target's mean return in an ensemble of networks learned from the log."""

import math
from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_evaluators.checks.simulator import (
    covered_region,
    faithful_simulator,
    unforeseeable_errors,
)
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.fits.simulator.value import simulated_value
from opegym_evaluators.results import ESTIMATOR, Allowance, Pairing, Score
from opegym_evaluators.sample import Question

_BLOCKS = 20
# The members' spread counts as the error of one member, not of their mean: they share their log.
_MEMBER_SHARE = 0.55


def estimate_simulator(question: Question) -> Score:
    """Return the mean of Σ_t γ^t r̂_t over rollouts from the logged starts, in every member.

    The members are probabilistic networks (Chua and others, 2018). The influence terms add up the
    starts, the members' spread, and the errors on held-out steps. The interval also allows for a
    bias as large as the correction for those errors (Kallus and Uehara, 2020).
    """
    found, block = simulated_value(question), question.sample.units.blocks(_BLOCKS)
    by_member = found.rollouts.returns.mean(axis=1)
    value, correction = float(by_member.mean()), float(found.corrections.sum())
    influence = found.start_terms(_BLOCKS)
    influence += totals(block, found.corrections - found.corrections.mean(), _BLOCKS)
    # One term for each member, so that Student's quantile sees how few they are.
    influence[: len(by_member)] += _MEMBER_SHARE * (by_member - value)
    return Score(
        float(np.clip(value, *question.returns.possible)),
        influence,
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


def _settled_by_a_given_fit(method: Method, question: Question) -> Method:
    return method if question.options.fit is None else replace(method, options=("fit",))


SIMULATOR = Method(
    "simulator",
    estimate_simulator,
    (covered_region, faithful_simulator, unforeseeable_errors),
    options=("pool", "fit", "device"),
    pair=_pair,
    tailor=_settled_by_a_given_fit,
    needs="Observations that are the whole state, and a log that covers where the target goes",
)
