"""The default Q-function, against its equations written out in full."""

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import api
from opegym_evaluators.fits import linear_q
from opegym_evaluators.fits.q_basis import Basis, Sums
from opegym_evaluators.fits.transitions import Transitions

EPISODES, STEPS, ACTIONS, GAMMA, RIDGE = 160, 3, 3, 0.9, 0.01


def transitions(pool):
    rng, rows = np.random.default_rng(0), EPISODES * STEPS
    table = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["x", "y", "reward"])
    table = table.assign(action=rng.integers(ACTIONS, size=rows), episode=np.arange(rows) // STEPS)
    log = opegym.read_log(table, observation=["x", "y"])
    options = {"gamma": GAMMA, "pool": pool}
    return Transitions(api.questions(log, {"": [0.2, 0.3, 0.5]}, options)[""])


@pytest.mark.parametrize("keeps_rows", [False, True])
@pytest.mark.parametrize("pool", [False, True])
def test_blocks_solve_the_whole_system(monkeypatch, pool, keeps_rows):
    monkeypatch.setattr(linear_q, "_RIDGES", [RIDGE])
    data = transitions(pool)
    log, basis, every = data.log, Basis(data), np.arange(EPISODES * STEPS)
    basis.keeps_rows = keeps_rows
    assert basis.width > basis.plain and data.pooled == pool
    taken, expected = (x.spread_out() for x in basis.taken_and_expected(every, every))
    following = GAMMA * np.roll(expected, -1, axis=0) * data.continues[:, None]
    place = np.arange(basis.size) % basis.width
    penalty = np.diag(1e-9 + np.where(place < basis.plain, 1e-3, RIDGE))
    penalty -= 1e-3 * np.outer(place == 0, place == 0) / ACTIONS

    def solved(weight):
        coefficients = np.zeros((STEPS + 1, basis.size))
        for step in reversed(range(STEPS)):
            left = taken.T * (weight * data.usable * (pool | (log.step == step)))
            backed_up = log.reward + following @ coefficients[step + 1]
            coefficients[step] = np.linalg.solve(left @ taken + penalty, left @ backed_up)
        return coefficients

    some = np.arange(EPISODES) % 4 > 0
    whole = Sums.of(basis, np.ones(EPISODES, dtype=bool))
    q, v = linear_q.LinearQ(basis, whole.plus(Sums.of(basis, ~some), -1)).predict(every)
    by_row = solved(some[log.episode])[log.step]
    assert q == pytest.approx((taken * by_row).sum(axis=1), abs=1e-8)
    assert v == pytest.approx((expected * by_row).sum(axis=1), abs=1e-8)

    # Influence is the value's slope in a row's weight.
    start, nudge = expected[log.first_rows].mean(axis=0), 1e-4 * (every == 4)
    slope = start @ (solved(1 + nudge)[0] - solved(1 - nudge)[0]) / 2e-4
    weight, influence, _ = linear_q.LinearQ(basis, whole).row_terms()
    assert influence[4] == pytest.approx(slope, rel=1e-4)
    assert weight @ log.reward == pytest.approx(start @ solved(1)[0])
