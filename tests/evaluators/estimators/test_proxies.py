import dataclasses
import itertools

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opegym
from opegym.api import estimands
from opegym.studies.problems import strong_proxy_maintenance
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.nuisance.proxies import solve
from support import SecondHot, codes, maintenance, random_table

HORIZON = 3


def every_trajectory(model, logger):
    """A log with one episode for each observable trajectory, and their exact probabilities."""
    found = [((z,), model.start * column) for z, column in enumerate(model.prior_emissions.T)]
    steps = list(itertools.product(range(model.observations), range(model.actions), range(2)))
    for _ in range(model.horizon):
        found = [
            (
                (*path, (o, a, r)),
                (mass * model.emissions[:, o] * logger[:, a] * model.rewards[0, :, a, r])
                @ model.transitions[0, :, a],
            )
            for path, mass in found
            for o, a, r in steps
        ]
    rows = np.array([(i, path[0], *step) for i, (path, _) in enumerate(found) for step in path[1:]])
    log = opegym.read_log(
        pd.DataFrame(
            rows, columns=["episode", "prior_observation", "observation", "action", "reward"]
        )
    )
    if len(shape := model.observation_space.counts) > 1:
        parts = np.column_stack(np.unravel_index(log.observation, shape))
        info = dataclasses.replace(log.info, observation_space=model.observation_space)
        log = dataclasses.replace(
            log, info=info, observation=parts, final_observation=parts[log.last_rows]
        )
    return log, np.array([mass.sum() for _, mass in found])


def random_problem(rng, readings, knowns=1):
    states = 2 * knowns
    emissions = np.kron(np.eye(knowns), random_table(rng, 2, readings, concentration=1))
    model = opegym.TabularModel(
        start=random_table(rng, states),
        transitions=random_table(rng, states, 2, states, concentration=1),
        rewards=random_table(rng, states, 2, 2),
        reward_values=[0, 1],
        emissions=emissions.reshape(states, knowns, -1) if knowns > 1 else emissions,
        prior_emissions=random_table(rng, states, 2, concentration=1),
        horizon=HORIZON,
    )
    return gym.make("Tabular-v0", model=model), *every_trajectory(
        model, random_table(rng, states, 2)
    )


def on_exact_probabilities(log, chances, policy, method, pool):
    """Weights make the log stand for the population. The checks would take most of the time."""
    weighted = dataclasses.replace(log, weight=chances)
    estimand = estimands(weighted, {"": policy}, {"pool": pool, "hidden_states": 2})[""]
    return solve(estimand, METHODS[method].variant).means[0, :, 0].sum()


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from([2, 3]))
def test_proximal_methods_are_exact_on_exact_probabilities(seed, readings):
    rng = np.random.default_rng(seed)
    env, log, chances = random_problem(rng, readings)
    policies = [random_table(rng, readings, 2), random_table(rng, HORIZON, readings, 2)] + [
        SecondHot()
    ] * (readings == 2)
    for policy, method, pooled in itertools.product(
        policies, ("proximal", "proximal-history"), (False, True)
    ):
        found = on_exact_probabilities(log, chances, policy, method, pooled)
        assert found == pytest.approx(opegym.true_value(env, policy), abs=1e-8)


@settings(max_examples=5)
@given(st.integers(0, 10**6), st.booleans())
def test_decoupled_is_exact_on_exact_probabilities(seed, pooled):
    rng = np.random.default_rng(seed)
    env, log, chances = random_problem(rng, readings=2, knowns=2)
    policy = random_table(rng, 2, 2, 2)
    found = on_exact_probabilities(log, chances, policy, "decoupled", pooled)
    assert found == pytest.approx(opegym.true_value(env, policy), abs=1e-9)


def test_proximal_equals_the_theorems_sum_over_trajectories():
    env, policy = strong_proxy_maintenance(), random_table(np.random.default_rng(0), 2, 2)
    log = opegym.collect(gym.wrappers.TimeLimit(env, HORIZON), "expert", 3000, seed=0)
    o, a, r = (x.reshape(-1, HORIZON) for x in (log.observation, log.action, log.reward))
    before = np.column_stack([log.prior_observation, o])

    def given_proxy(event, t, action):
        return np.array([event[(a[:, t] == action) & (before[:, t] == z)].mean() for z in (0, 1)])

    expected = np.zeros(HORIZON)
    for t in range(HORIZON):
        for path in itertools.product(itertools.product((0, 1), repeat=2), repeat=t + 1):
            omega = np.bincount(o[:, 0]) / len(o)
            for i, (reading, action) in enumerate(path):
                omega = np.linalg.solve(
                    [given_proxy(o[:, i] == x, i, action) for x in (0, 1)], omega
                )
                ahead = [o[:, i + 1] == x for x in (0, 1)] if i < t else [r[:, t]]
                omega = (
                    np.array([given_proxy(y * (o[:, i] == reading), i, action) for y in ahead])
                    @ omega
                )
            expected[t] += np.prod([policy[step] for step in path]) * omega[0]
    estimate = opegym.evaluate(log, policy, method="proximal")
    assert estimate.value == pytest.approx(expected.sum())
    distribution = estimate.diagnostics["reward_distribution"]
    assert distribution["probabilities"] @ distribution["up_to"] == pytest.approx(expected)


@pytest.mark.slow
def test_a_weak_proxy_is_reported_and_keeps_its_value():
    log = opegym.collect(maintenance(), "expert", 10_000, seed=0)
    weak, strong = (
        opegym.evaluate(log, "fix-if-hot", method=m) for m in ("proximal", "proximal-history")
    )
    assert (weak.verdict, "weak-proxy" in codes(weak), np.isfinite(weak.value)) == (
        "doubtful",
        True,
        True,
    )
    assert strong.verdict == "supported"
    assert strong.value == pytest.approx(-13.08, abs=4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["proximal", "proximal-history", "decoupled"])
def test_intervals_cover(method, monkeypatch):
    # The check of the logger would take most of the time, so it gets fewer rows.
    monkeypatch.setattr("opegym_evaluators.data.dataset._GLIMPSED_STEPS", 4000)
    env, logger, policy = strong_proxy_maintenance(), "expert", "fix-if-hot"
    if method == "decoupled":
        env, logger, policy = gym.make("Decoupled-POMDP-v0"), "clinician", "never-treat"
    found = [
        opegym.evaluate(opegym.collect(env, logger, 10_000, seed=s), policy, method=method)
        for s in range(100)
    ]
    truth = opegym.true_value(env, policy)
    assert np.mean([truth in estimate.interval for estimate in found]) >= 0.89
    assert np.mean([estimate.verdict == "supported" for estimate in found]) >= 0.9


@pytest.mark.slow
def test_intervals_cover_where_errors_compound_over_many_steps(monkeypatch):
    monkeypatch.setattr("opegym_evaluators.data.dataset._GLIMPSED_STEPS", 1000)
    env = gym.make("Maintenance-POMDP-v0")
    logs = (opegym.collect(env, "expert", 2500, seed=seed) for seed in range(1000, 1150))
    found = [opegym.evaluate(log, "never-fix", method="proximal-history") for log in logs]
    assert np.mean([opegym.true_value(env, "never-fix") in x.interval for x in found]) >= 0.92


def test_decoupled_values_and_a_coin_flip_test():
    env = gym.make("Decoupled-POMDP-v0")
    values = {
        "clinician": 3.1351941321,
        "treat-if-positive": 3.1521579356,
        "always-treat": 3.1076289721,
        "never-treat": 2.4323767137,
    }
    assert {name: opegym.true_value(env, name) for name in values} == pytest.approx(
        values, abs=1e-9
    )
    log = opegym.collect(
        gym.make("Decoupled-POMDP-v0", test_accuracy=0.5), "clinician", 10_000, seed=0
    )
    assert opegym.evaluate(log, "never-treat", method="decoupled").verdict == "unidentified"


@pytest.mark.slow
def test_steps_that_differ_are_not_pooled():
    rng = np.random.default_rng(0)
    model = opegym.TabularModel(
        start=[0.5, 0.5],
        transitions=[[[[0.9, 0.1]] * 2, [[0.1, 0.9]] * 2]] * 4,
        rewards=rng.integers(3, size=(4, 2, 2)),
        emissions=[[0.9, 0.1], [0.1, 0.9]],
    )
    env = gym.make("Tabular-v0", model=model)
    log = opegym.collect(env, opegym.StatePolicy([[0.7, 0.3], [0.3, 0.7]]), 20_000, seed=0)
    estimate = opegym.evaluate(log, 0, method="proximal-history")
    assert not estimate.diagnostics["pooled"]
    assert estimate.value == pytest.approx(opegym.true_value(env, 0), abs=0.15)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (gym.make("CartPole-v1"), {"method": "proximal"}, "wpdis"),
        (gym.make("Pendulum-v1"), {"method": "latent"}, "discrete actions.*'wdr'"),
        (maintenance(), {"method": "proximal", "hidden_states": 3}, "too few.*'latent'"),
        (gym.make("Nonstationary-MDP-v0"), {"method": "proximal"}, "prior_observation.*'latent'"),
        (maintenance(), {"method": "decoupled"}, "several parts.*'latent'"),
        (maintenance(horizon=1), {"method": "latent"}, "'bounds'"),
    ],
)
def test_refusals_say_what_would_work(env, options, message):
    with pytest.raises(opegym.OpegymError, match=message):
        opegym.evaluate(opegym.collect(env, "uniform", 30, seed=0), "uniform", **options)
