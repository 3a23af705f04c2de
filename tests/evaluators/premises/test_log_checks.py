import itertools

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import opegym
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.data.independence import independence_p
from opegym_evaluators.nuisance.counted import steps_agree
from opegym_evaluators.premises.hidden_state import check_hidden_state
from support import codes, log_of, maintenance, random_mdp


def hides_state(data):
    return check_hidden_state(data).outcome == "failed"


def test_moments_are_those_of_all_permutations():
    row, column = np.array([0, 0, 0, 1, 1, 2, 2]), np.array([0, 0, 1, 1, 1, 1, 0])

    def pearson(shuffled):
        return stats.chi2_contingency(
            stats.contingency.crosstab(row, shuffled).count, correction=False
        ).statistic

    every = [pearson(shuffled) for shuffled in set(itertools.permutations(column))]
    mean, variance = np.mean(every), np.var(every)
    expected = stats.chi2.sf(2 * mean * pearson(column) / variance, 2 * mean**2 / variance)
    assert independence_p(np.zeros(7, dtype=int), row, column, np.ones(7)) == pytest.approx(
        expected
    )


@pytest.mark.slow
def test_sparse_logs_without_hidden_state_raise_few_alarms():
    env = random_mdp(np.random.default_rng(0), states=12, actions=4, horizon=20)
    found = [Batch(opegym.collect(env, "uniform", 150, seed=seed)) for seed in range(200)]
    assert sum(hides_state(data) for data in found) <= 7
    assert sum(not steps_agree(data) for data in found) <= 7


def test_hidden_state_and_changing_dynamics_are_found():
    assert all(
        hides_state(Batch(opegym.collect(maintenance(), "expert", 1000, seed=s))) for s in range(10)
    )
    changing = Batch(opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 300, seed=0))
    assert not steps_agree(changing)
    assert not hides_state(changing)


@pytest.mark.parametrize("claimed", [1.0, 0.5])
def test_false_propensities_are_not_believed(claimed):
    actions = (np.random.default_rng(0).random(2000) < 0.8).astype(int)
    log = log_of([[(0, a, float(a), claimed)] for a in actions])
    estimate = opegym.evaluate(log, "uniform", method="is")
    assert estimate.value == pytest.approx(0.5)
    assert "wrong-propensities" in codes(estimate)
    assert (
        opegym.evaluate(log, "uniform", method="is", propensity="recorded").verdict != "supported"
    )
