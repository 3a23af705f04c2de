"""The default Q-function, against its equations written out in full."""

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import api
from opegym_evaluators.nuisance import linear_q, stepwise_q
from opegym_evaluators.nuisance.q_basis import Basis, Features, Sums
from opegym_evaluators.nuisance.transitions import Transitions

EPISODES, STEPS, ACTIONS, GAMMA, RIDGE = 160, 3, 3, 0.9, 0.01


def transitions(pool):
    rng, rows = np.random.default_rng(0), EPISODES * STEPS
    table = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["x", "y", "reward"])
    table = table.assign(action=rng.integers(ACTIONS, size=rows), episode=np.arange(rows) // STEPS)
    log = opegym.read_log(table, observation=["x", "y"])
    options = {"gamma": GAMMA, "pool": pool}
    return Transitions(api.estimands(log, {"": [0.2, 0.3, 0.5]}, options)[""])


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


@pytest.mark.parametrize("folds", [1, 3])
@pytest.mark.parametrize("doses", [False, True])
def test_folds_that_go_back_together_get_what_each_gets_alone(monkeypatch, doses, folds):
    monkeypatch.setattr(stepwise_q, "ROWS_AT_ONCE", 16)
    rng = np.random.default_rng(0)
    episode = np.arange(400).repeat(rng.integers(1, STEPS + 1, size=400))
    rows = len(episode)
    table = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["x", "y", "reward"])
    action = rng.normal(size=rows) if doses else rng.integers(2, size=rows)
    log = opegym.read_log(table.assign(action=action, episode=episode), observation=["x", "y"])
    target = 2.5 if doses else [0.2, 0.8]
    estimand = api.estimands(log, {"": target}, {"gamma": GAMMA, "pool": False})[""]
    data = Transitions(estimand, rng.integers(3, size=rows) * rng.random(rows))
    basis, fold = Basis(data, folds), rng.integers(folds, size=400)
    assert basis.width > basis.plain and data.discrete != doses

    together = stepwise_q.StepwiseQ(basis, fold, folds)
    for number in range(folds):
        own = np.flatnonzero(fold[episode] == number)
        alone = linear_q.LinearQ(basis, Sums.of(basis, (fold != number) | (folds == 1)))
        np.testing.assert_allclose(
            [together.q[own], together.v[own]], alone.predict(own), atol=1e-8
        )


@pytest.mark.parametrize("kinds", [1, 3, 200], ids=["constant", "epsilon-greedy", "any"])
def test_rows_with_the_same_shares_may_be_summed_first(kinds):
    rng = np.random.default_rng(0)
    menu = 0.1 + 0.7 * np.eye(3) if kinds == 3 else rng.dirichlet(np.ones(3), kinds)
    shares, heights = menu[rng.integers(kinds, size=200)], rng.normal(size=(200, 4))
    rows, left = rng.permutation(200)[:150], rng.normal(size=(150, 4))
    expected = np.einsum("ni,na,nj->iaj", left, shares[rows], heights[rows]).reshape(4, -1)
    assert Features(shares, heights).crossed(left, rows) == pytest.approx(expected)
