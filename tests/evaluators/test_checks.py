import itertools

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import opegym
from opegym_evaluators.checks.independence import independence_p
from opegym_evaluators.evidence import Evidence
from support import codes, log_of, maintenance, random_mdp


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


def test_sparse_logs_without_hidden_state_raise_few_alarms():
    env = random_mdp(np.random.default_rng(0), states=12, actions=4, horizon=20)
    found = [Evidence(opegym.collect(env, "uniform", 150, seed=seed)) for seed in range(200)]
    assert sum(evidence.hides_state for evidence in found) <= 7
    assert sum(not evidence.homogeneous for evidence in found) <= 7


def test_hidden_state_and_changing_dynamics_are_found():
    assert all(
        Evidence(opegym.collect(maintenance(), "expert", 1000, seed=s)).hides_state
        for s in range(10)
    )
    changing = Evidence(opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 300, seed=0))
    assert not changing.homogeneous
    assert not changing.hides_state


@pytest.mark.parametrize(
    ("claimed", "code"), [(1.0, "placeholder-propensities"), (0.5, "wrong-propensities")]
)
def test_false_propensities_are_not_believed(claimed, code):
    actions = (np.random.default_rng(0).random(2000) < 0.8).astype(int)
    log = log_of([[(0, a, float(a), claimed)] for a in actions])
    estimate = opegym.evaluate(log, "uniform", method="is")
    assert estimate.value == pytest.approx(0.5)
    assert code in codes(estimate)
    assert (
        opegym.evaluate(log, "uniform", method="is", propensity="recorded").verdict != "supported"
    )
