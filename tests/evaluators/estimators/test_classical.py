"""The formulas against slow transcriptions, and their intervals by coverage."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym_core.files.given_policy import as_policy
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.data.estimand import Estimand
from opegym_evaluators.nuisance.q_functions import fit_q_function
from opegym_evaluators.options import Options
from support import SecondHot, assert_mean_near, codes, maintenance, random_mdp, random_table

METHODS = ["is", "pdis", "wis", "wpdis", "model", "dr", "wdr"]


def padded(log, values, fill):
    table = np.full((len(log), log.lengths.max()), fill, dtype=float)
    table[log.episode, log.step] = values
    return table


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([1.0, 0.7]))
def test_weighted_methods_equal_their_formulas_on_padded_arrays(seed, gamma):
    rng = np.random.default_rng(seed)
    target = random_table(rng, 3, 2)
    log = opegym.collect(random_mdp(rng), random_table(rng, 3, 2, concentration=20), 40, seed=seed)
    w = padded(log, target[log.observation, log.action] / log.propensity, 1).cumprod(axis=1)
    before = np.column_stack([np.ones(len(log)), w[:, :-1]])
    policy = as_policy(target, log.info.observation_space, log.info.action_space)
    estimand = Estimand(Batch(log), policy, Options(gamma=gamma))
    fitted = fit_q_function(estimand).on_rows(estimand)
    r, q, v = (padded(log, values * gamma**log.step, 0) for values in (log.reward, *fitted))
    expected = {
        "is": np.mean(w[:, -1] * r.sum(axis=1)),
        "pdis": (w * r).sum() / len(log),
        "wis": np.average(r.sum(axis=1), weights=w[:, -1]),
        "wpdis": (w / w.sum(axis=0) * r).sum(),
        "dr": (w * (r - q) + before * v).sum() / len(log),
        "wdr": (w / w.sum(axis=0) * (r - q) + before / before.sum(axis=0) * v).sum(),
    }
    for method, value in expected.items():
        estimate = opegym.evaluate(log, target, method=method, gamma=gamma)
        assert estimate.diagnostics.get("formula_value", estimate.value) == pytest.approx(value)


@given(st.integers(0, 10**6))
def test_per_step_model_equals_marginalised_importance_sampling(seed):
    rng = np.random.default_rng(seed)
    target = random_table(rng, 4, 2, 2)
    log = opegym.collect(random_mdp(rng, states=2, ends=False), "uniform", 300, seed=seed)
    s, a, r = (x.reshape(-1, 4) for x in (log.observation, log.action, log.reward))
    mass, value = np.bincount(s[:, 0], minlength=2) / len(log), 0
    for t in range(4):
        cell = 2 * s[:, t] + a[:, t]
        weight = mass[s[:, t]] * target[t, s[:, t], a[:, t]] / np.bincount(cell)[cell]
        value += 0.9**t * weight @ r[:, t]
        mass = np.bincount(s[:, min(t + 1, 3)], weight, 2)
    assert opegym.evaluate(
        log, target, method="model", pool=False, gamma=0.9
    ).value == pytest.approx(value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [(method, {}) for method in METHODS]
    + [("model", {"pool": False})]
    + [(method, {"propensity": "estimated"}) for method in ("is", "pdis", "wis", "wpdis", "dr")],
)
def test_intervals_cover(method, options):
    rng = np.random.default_rng(0)
    env, target = random_mdp(rng), random_table(rng, 3, 2)
    truth = opegym.true_value(env, target)
    logs = (opegym.collect(env, "uniform", 600, seed=seed) for seed in range(500))
    covered = [
        truth in opegym.evaluate(log, target, method=method, **options).interval for log in logs
    ]
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_memory_policies(method):
    env = maintenance(hot_if_working=0, hot_if_broken=1, horizon=5, break_probability=0.3)
    logs = (opegym.collect(env, "uniform", 2000, seed=seed) for seed in range(60))
    values = [opegym.evaluate(log, SecondHot(), method=method).value for log in logs]
    assert_mean_near(values, opegym.true_value(env, SecondHot()))
    if method == "is":  # One episode in 32 follows the target, and has weight 32.
        returns = opegym.collect(env, SecondHot(), 20_000, seed=0).returns(1)
        variance = (32 * np.mean(returns**2) - returns.mean() ** 2) / 2000
        assert np.std(values) == pytest.approx(variance**0.5, rel=0.25)
    else:
        assert np.std(values) < 2


def test_naive_methods_reach_their_wrong_limits_and_are_doubted():
    log = opegym.collect(maintenance(), "expert", 100_000, seed=0)
    naive = opegym.evaluate(log, "never-fix", method="pdis")
    assert naive.value == pytest.approx(-2.3299, abs=0.08)
    assert (naive.verdict, "hidden-state" in codes(naive)) == ("doubtful", True)
    per_step = opegym.evaluate(log, "fix-if-hot", method="model", pool=False)
    assert per_step.value == pytest.approx(-20.1423, abs=0.3)
    assert per_step.verdict == "doubtful"


def test_true_propensities_make_weights_valid_under_hidden_state():
    env = maintenance(horizon=4)
    log = opegym.collect(env, "expert", 20_000, seed=0, oracle=True)
    estimate = opegym.evaluate(log, "fix-if-hot", method="wpdis")
    assert estimate.verdict == "supported"
    assert opegym.true_value(env, "fix-if-hot") in estimate.interval
    assert "logger-saw-more" in codes(opegym.evaluate(log, "fix-if-hot", method="model"))


def test_steps_are_pooled_only_where_they_agree():
    env = gym.make("Nonstationary-MDP-v0")
    log = opegym.collect(env, "uniform", 3000, seed=0)
    estimate = opegym.evaluate(log, "always-0")
    assert (estimate.verdict, estimate.diagnostics["pooled"]) == ("supported", False)
    assert opegym.true_value(env, "always-0") in estimate.interval
    forced = opegym.evaluate(log, "always-0", method="model", pool=True)
    assert forced.value == pytest.approx(0.364, abs=0.1)
    assert "changing-dynamics" in codes(forced)


def test_a_target_may_not_need_hidden_state():
    with pytest.raises(opegym.OpegymError, match="hidden state"):
        opegym.evaluate(opegym.collect(maintenance(), "expert", 5), "expert")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "pids"}, "Unknown method"),
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"gamma": 1.1}, "gamma"),
        ({"level": 95}, "such as 0.95"),
        ({"pool": "no"}, "True or False"),
        ({"reward_range": (-5, 0)}, "outside the declared"),
        ({"method": "is", "propensity": "recorded"}, "lacks a propensity"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises(opegym.OpegymError, match=message):
        opegym.evaluate(opegym.collect(maintenance(), "expert", 50, seed=0), "uniform", **keywords)
