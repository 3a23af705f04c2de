import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import opegym
from opegym.api import estimands
from opegym.studies import problems
from opegym_evaluators.data.count_table import CountTable
from opegym_evaluators.inference import concentration
from opegym_evaluators.inference.drift import drifts
from opegym_evaluators.nuisance.per_step import PerStepModel
from support import codes, random_mdp, random_table

NONSTATIONARY = gym.make("Nonstationary-MDP-v0")


@given(st.integers(0, 10**6))
def test_dense_and_sparse_models_agree(seed):
    rng = np.random.default_rng(seed)
    log, target = (
        opegym.collect(random_mdp(rng, horizon=3), "uniform", 3000, seed=seed),
        random_table(rng, 3, 3, 2),
    )
    found = opegym.exploration(log, target, gamma=0.8)
    estimate = opegym.evaluate(log, target, method="model", pool=False, gamma=0.8)
    assert found.visits.sum() == log.steps
    if estimate.diagnostics["unvisited_mass"] == 0:
        assert found.value == pytest.approx(estimate.value)


def test_the_papers_quantities():
    log = opegym.collect(NONSTATIONARY, "uniform", 20_000, seed=0)
    found = opegym.exploration(log, "uniform")
    assert 20_000 * np.array([found.start_mse, found.theorem_1_mse]) == pytest.approx(
        [0.148, 1.212], rel=0.1
    )
    assert (
        found.first_n
        == found.visits.min()
        == round(20_000 * found.mean_d_m)
        == round(20_000 * found.d_m)
    )
    assert 0 < abs(found.first_n_value - found.value) < 0.05
    assert found.theorem_3_scale > found.theorem_5_scale > 0
    sparse = opegym.exploration(log[:3], "uniform")
    assert (sparse.mean_d_m, sparse.d_m, sparse.theorem_1_mse) == (0, 1 / 3, np.inf)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=1, max_size=9))
def test_drift_equals_its_definition(episodes):
    counts = np.cumsum([np.bincount(cells, minlength=3) for cells in episodes], axis=0)
    gone = np.arange(1, len(episodes) + 1)[:, None] / len(episodes)
    expected = np.abs(counts / np.maximum(counts[-1], 1) - gone).max(axis=0) * (counts[-1] > 0)
    episode = np.repeat(np.arange(len(episodes)), [len(cells) for cells in episodes])
    assert drifts(
        CountTable.of((np.concatenate(episodes), episode)), 3, len(episodes)
    ) == pytest.approx(expected)


@pytest.mark.slow
def test_adaptive_covers_where_the_textbook_interval_fails():
    logs = [opegym.collect(problems.flat(10), "thompson", 1000, seed=seed) for seed in range(60)]
    found = {
        m: [opegym.evaluate(log, "uniform", method=m, pool=False) for log in logs]
        for m in ("model", "adaptive")
    }
    assert np.mean([0 in estimate.interval for estimate in found["model"]]) < 0.3
    assert all("adaptive-log" in codes(estimate) for estimate in found["model"])
    assert np.mean([0 in estimate.interval for estimate in found["adaptive"]]) >= 0.93


@pytest.mark.slow
def test_adaptive_covers_under_a_timid_learner():
    logs = [
        opegym.collect(problems.flat(30), opegym.UCBVI(0.5), 1000, seed=seed) for seed in range(40)
    ]
    assert (
        np.mean(
            [
                0 in opegym.evaluate(log, "uniform", method="adaptive", pool=False).interval
                for log in logs
            ]
        )
        >= 0.93
    )


@pytest.mark.slow
@pytest.mark.parametrize("logger", ["ucb-vi", "sarsa"])
@pytest.mark.parametrize("dropped", [(), ("policy_version",), ("policy_version", "propensity")])
def test_auto_recognises_a_learner(logger, dropped):
    log = dataclasses.replace(
        opegym.collect(NONSTATIONARY, logger, 1000, seed=0), **dict.fromkeys(dropped)
    )
    estimate = opegym.evaluate(log, "optimal")
    assert (estimate.method, estimate.verdict) == ("adaptive", "supported")
    assert opegym.true_value(NONSTATIONARY, "optimal") in estimate.diagnostics["certified_interval"]


@pytest.mark.slow
@pytest.mark.parametrize("logger", ["uniform", ["uniform", "always-1", "optimal"]])
def test_auto_stays_narrow_where_the_logger_did_not_adapt(logger):
    methods = [
        opegym.evaluate(opegym.collect(NONSTATIONARY, logger, 1000, seed=s), "optimal").method
        for s in range(20)
    ]
    assert methods.count("adaptive") <= 1


def test_a_learned_target_or_a_shuffled_log_gets_the_full_allowance():
    log = opegym.collect(problems.flat(10), "uniform", 1000, seed=0)
    target = PerStepModel(estimands(log, {"": "uniform"}, {})[""]).optimal_policy()
    fixed, learned = (
        opegym.evaluate(log, target, method="adaptive", pool=False, learned=x)
        for x in (False, True)
    )
    unordered = opegym.read_log(log.to_arrow(), ordered=False)
    # Propensities that never change show that the order does not matter.
    assert opegym.evaluate(unordered, target).method == "model"
    shuffled = opegym.evaluate(dataclasses.replace(unordered, propensity=None), target, pool=False)
    assert shuffled.interval == learned.interval
    assert learned.interval.width > 1.5 * fixed.interval.width
    assert 0 in learned.interval
    assert "learned-target" in codes(opegym.evaluate(log, target, method="wpdis", learned=True))
    assert (
        "pointwise_bound"
        not in opegym.evaluate(log, target, method="certified", learned=True).diagnostics
    )


def test_certified_widths():
    found = opegym.evaluate(
        opegym.collect(NONSTATIONARY, "ucb-vi", 10_000, seed=0), "optimal", method="certified"
    )
    assert found.interval.width <= 0.30
    assert found.diagnostics["uniform_bound"].width == pytest.approx(0.75, abs=0.08)
    assert opegym.true_value(NONSTATIONARY, "optimal") in found.interval


@pytest.mark.parametrize("seed", range(6))
def test_certified_takes_any_range_discount_and_endings(seed):
    rng = np.random.default_rng(seed)
    env, target = random_mdp(rng, states=4, noise="uniform"), random_table(rng, 4, 2)
    log = opegym.collect(env, "sarsa", 4000, seed=seed)
    found = opegym.evaluate(log, target, method="certified", gamma=0.9, reward_range=(-2, 2))
    assert opegym.true_value(env, target, gamma=0.9) in found.interval
    assert found.interval.width < 4 * (1 + 0.9 + 0.81 + 0.729) / 2  # Half of what is possible.
    scaled = dataclasses.replace(log, reward=100 * log.reward)
    again = opegym.evaluate(scaled, target, method="certified", gamma=0.9, reward_range=(-200, 200))
    assert again.interval == pytest.approx(100 * np.array(found.interval))


def test_certified_insists_on_a_range_that_holds():
    log = opegym.collect(random_mdp(np.random.default_rng(0)), "sarsa", 500, seed=0)
    with pytest.raises(opegym.OpegymError, match="reward_range"):
        opegym.evaluate(log, "uniform", method="certified")
    with pytest.raises(opegym.OpegymError, match="outside the declared"):
        opegym.evaluate(log, "uniform", method="certified", reward_range=(0, 1))
    assert "certified_interval" not in opegym.evaluate(log, "uniform").diagnostics


@pytest.mark.parametrize("seed", range(5))
def test_the_dual_equals_the_greatest_mean_in_the_confidence_set(seed):
    rng = np.random.default_rng(seed)
    counts, values = rng.integers(1, 40, 3) * [1, 1, seed % 2], rng.normal(size=3)
    floor = concentration.log_mixture(counts) + np.log(0.01)
    grid = np.indices((1001, 1001)).reshape(2, -1).T
    chances = np.column_stack([grid, 1000 - grid.sum(axis=1)])[grid.sum(axis=1) <= 1000] / 1000
    best = (chances[special.xlogy(counts, chances).sum(axis=1) >= floor] @ values).max()
    assert best <= concentration.greatest_mean(counts[None], values, 0.01)[0] <= best + 2e-3


@pytest.mark.parametrize("chance", [0.05, 0.5])
def test_supermartingales_have_mean_at_most_one_under_a_greedy_stopping_rule(chance):
    """Each run stops as soon as its wealth reaches 3."""
    draws = np.random.default_rng(0).random((20_000, 60)) < chance
    count, ones = np.arange(1, 61), draws.cumsum(axis=1)
    errors = draws - chance

    def bets(m):
        means = np.arange(m + 1) / m
        return [
            concentration.log_wealth(
                np.array([m]), 1.0, np.sqrt([x * (1 - x)]), *[np.abs([x - chance])] * 2
            )[0, 0]
            for x in means
        ]

    by_count = [np.array(bets(m)) for m in count]
    wealths = {
        "rewards": np.cumsum(0.5 * errors - concentration.psi(np.array(0.5)) * errors**2, axis=1),
        "transitions": concentration.log_mixture(np.stack([ones, count - ones], axis=-1))
        - (ones * np.log(chance) + (count - ones) * np.log(1 - chance)),
        "cells": np.column_stack([table[ones[:, m]] for m, table in enumerate(by_count)]),
    }
    for logs in wealths.values():
        reached = logs >= np.log(3)
        stopped = np.exp(
            logs[np.arange(len(logs)), np.where(reached.any(axis=1), reached.argmax(axis=1), 59)]
        )
        assert 0.2 < stopped.mean() <= 1 + 4 * stats.sem(stopped)
