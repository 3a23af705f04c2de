"""The default Q-function, against its equations written out in full."""

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import api
from opegym_evaluators.nuisance import linear_q
from opegym_evaluators.nuisance.cross_fit import Folds
from opegym_evaluators.nuisance.transitions import Layout, Transitions

EPISODES, STEPS, ACTIONS, GAMMA, RIDGE = 160, 3, 3, 0.9, 0.01
TARGET = np.array([0.2, 0.3, 0.5])


@pytest.mark.parametrize(("pool", "most_passes"), [(False, 30), (True, 30), (True, 0)])
def test_blocks_solve_the_whole_system(monkeypatch, pool, most_passes):
    monkeypatch.setattr(linear_q, "_RIDGES", [RIDGE])
    monkeypatch.setattr(linear_q, "_MOST_PASSES", most_passes)
    monkeypatch.setattr(linear_q, "_ENTRIES_AT_ONCE", 50_000)
    rng, every = np.random.default_rng(0), np.arange(EPISODES * STEPS)
    table = pd.DataFrame(rng.normal(size=(len(every), 3)), columns=["x", "y", "reward"])
    table = table.assign(action=rng.integers(ACTIONS, size=len(every)), episode=every // STEPS)
    log = opegym.read_log(table, observation=["x", "y"])
    estimand = api.estimands(log, {"": TARGET}, {"gamma": GAMMA, "pool": pool})[""]
    moves, weight = Transitions(estimand, Layout.of(estimand)), rng.uniform(1, 2, len(every))
    basis = linear_q.Basis.of(moves)
    functions = basis.features(moves.logged)
    assert len(basis.centres) > 0 and moves.layout.pooled == pool

    taken = np.hstack([functions * (log.action == a)[:, None] for a in range(ACTIONS)])
    expected = np.hstack([functions * chance for chance in TARGET])
    following = GAMMA * np.roll(expected, -1, axis=0) * (log.step < STEPS - 1)[:, None]
    column = np.tile(np.arange(functions.shape[1]), ACTIONS)
    penalty = np.diag(1e-9 + np.where(column < 3, 1e-3, RIDGE))
    penalty -= 1e-3 * np.outer(column == 0, column == 0) / ACTIONS

    def solved(weight):
        coefficients = np.zeros((STEPS + 1, len(column)))
        for step in reversed(range(STEPS)):
            left = taken.T * (weight * moves.usable * (pool | (log.step == step)))
            backed_up = log.reward + following @ coefficients[step + 1]
            coefficients[step] = np.linalg.solve(left @ taken + penalty, left @ backed_up)
        return coefficients

    folds = Folds(estimand.data, 4, 0)
    fit = linear_q.LinearQ(moves, weight, folds, basis)
    for fold in range(4):
        q, v = moves.values(fit.by_step(fold), every).T
        by_row = solved(weight * (folds.of_row != fold))[log.step]
        assert q == pytest.approx((taken * by_row).sum(axis=1), abs=1e-8)
        assert v == pytest.approx((expected * by_row).sum(axis=1), abs=1e-8)

    # Influence is the value's slope in the logarithm of a row's weight.
    start, nudge = expected[log.first_rows].mean(axis=0), 1e-4 * weight * (every == 4)
    slope = start @ (solved(weight + nudge)[0] - solved(weight - nudge)[0]) / 2e-4
    whole = linear_q.LinearQ(moves, weight, Folds(estimand.data, 1, 0), basis)
    share, influence, _ = whole.row_terms()
    assert influence[4] == pytest.approx(slope, rel=1e-4)
    assert share @ log.reward == pytest.approx(start @ solved(weight)[0])
