"""Checks must see the faults that move an answer on every kind of log, and leave the rest alone."""

import dataclasses

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import opegym
from opegym_evaluators.data import Batch
from opegym_evaluators.premises.drift import check_drift
from opegym_evaluators.premises.hidden_state import check_hidden_state
from support import codes, random_mdp, random_table


def outcomes(estimate):
    return {check.name: check.outcome for check in estimate.checks}


def patients(rng, *, sees_type, wards=80, treatments=8, type_matters=True):
    """A lasting type decides which treatment works. Only the last step pays."""
    episode, rows = np.arange(2500), []
    kind = rng.integers(treatments, size=len(episode))
    for step in range(10):
        guess = rng.integers(treatments, size=len(kind))
        action = np.where(sees_type & (rng.random(len(kind)) < 0.75), kind, guess)
        ends = rng.random(len(kind)) < 0.25
        cured = rng.random(len(kind)) < 0.3 + 0.4 * type_matters * (action == kind)
        columns = {
            "episode": episode,
            "step": step,
            "observation": rng.integers(wards, size=len(kind)),
            "action": action,
            "reward": 1.0 * (ends & cured),
            "terminated": ends,
        }
        rows.append(pd.DataFrame(columns))
        episode, kind = episode[~ends], kind[~ends]
    truth = (1 - 0.75**10) * (0.3 + 0.4 * type_matters / treatments)
    return opegym.read_log(pd.concat(rows), horizon=10), truth


def test_hidden_state_shows_among_many_observations_and_actions():
    for seed in range(5):
        log, _ = patients(np.random.default_rng(seed), sees_type=True)
        estimate = opegym.evaluate(log, "uniform", method="model")
        assert outcomes(estimate)["hidden-state"] == "failed"
    found = opegym.evaluate(log, "uniform", method="wdr")
    assert outcomes(found)["logger-remembers"] == "failed"


def test_a_lasting_quirk_of_the_logger_that_moves_no_outcome_only_widens_the_interval():
    log, truth = patients(np.random.default_rng(0), sees_type=True, wards=10, type_matters=False)
    estimate = opegym.evaluate(log, "uniform", method="model")
    assert (estimate.verdict, "hidden-state" in codes(estimate)) == ("supported", True)
    assert truth in estimate.interval
    assert estimate.interval.width > 4.5 * estimate.diagnostics["standard_error"]


@pytest.mark.slow
@pytest.mark.parametrize("states", [3, 300])
def test_the_test_for_hidden_state_keeps_its_level(states):
    alarms = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        moves = (
            0.6 * np.eye(states)[:, None]
            + 0.4 * np.eye(states)[rng.integers(states, size=(states, 3))]
        )
        model = opegym.TabularModel(
            start=np.full(states, 1 / states),
            transitions=moves,
            rewards=rng.normal(size=(states, 3)),
            reward_noise=1,
            horizon=10,
        )
        env = gym.make("Tabular-v0", model=model)
        log = opegym.collect(env, random_table(rng, states, 3), 500, seed=rng)
        alarms += check_hidden_state(Batch(log)).outcome != "passed"
    assert alarms <= 3


def test_a_check_with_nothing_to_compare_is_untested_and_the_result_doubtful():
    rng, steps = np.random.default_rng(0), 600
    rows = {"episode": np.arange(steps) // 3, "observation": rng.permutation(steps)}
    rows |= {"action": np.zeros(steps, dtype=int), "reward": rng.normal(size=steps)}
    log = opegym.read_log(rows, observations=steps, horizon=3)
    estimate = opegym.evaluate(log, "uniform", method="model")
    assert (estimate.verdict, outcomes(estimate)["hidden-state"]) == ("doubtful", "untested")
    assert "Collect more episodes" in str(estimate)


def test_an_assumption_that_no_log_can_check_is_named_and_is_no_check():
    log = opegym.collect(random_mdp(np.random.default_rng(0)), "uniform", 500, seed=0)
    estimate = opegym.evaluate(dataclasses.replace(log, propensity=None), [0.3, 0.7])
    assert (estimate.verdict, set(outcomes(estimate).values())) == ("supported", {"passed"})
    assert any("confounder without memory" in text for text in estimate.assumptions)


@pytest.mark.parametrize(("echo", "verdict"), [(0.015, "supported"), (0.5, "doubtful")])
def test_a_tiny_departure_widens_the_interval_and_a_large_one_spoils_it(echo, verdict):
    rng, shape = np.random.default_rng(0), (60_000, 4)
    luck, action = rng.normal(size=shape), rng.integers(2, size=shape)
    reward = action + luck + echo * np.roll(luck, 1, axis=1)
    rows = {"episode": np.arange(shape[0]).repeat(4), "observation": np.zeros(luck.size, dtype=int)}
    log = opegym.read_log(rows | {"action": action.ravel(), "reward": reward.ravel()}, horizon=4)
    estimate = opegym.evaluate(log, 1, method="model")
    assert (estimate.verdict, "hidden-state" in codes(estimate)) == (verdict, True)
    assert verdict == "doubtful" or 4 in estimate.interval


def test_with_features_a_uniform_logger_is_not_said_to_learn_by_chance():
    log = opegym.collect(gym.make("CartPole-v1"), "uniform", 100, seed=0)
    by_chance = np.argsort(np.add.reduceat(log.action, log.first_rows) / log.lengths)
    assert check_drift(Batch(log[by_chance])).outcome == "passed"
    unrecorded = dataclasses.replace(log[by_chance], propensity=None)
    assert check_drift(Batch(unrecorded)).outcome == "failed"


def test_a_logger_whose_recorded_policy_never_changes_is_not_said_to_learn():
    log = opegym.collect(random_mdp(np.random.default_rng(0)), [0.4, 0.6], 2000, seed=0)
    by_luck = log[np.argsort(log.action[log.first_rows], kind="stable")]
    assert outcomes(opegym.evaluate(by_luck, "uniform", method="model"))["adaptive-log"] == "passed"
    unrecorded = dataclasses.replace(by_luck, propensity=None)
    assert "adaptive-log" in codes(opegym.evaluate(unrecorded, "uniform", method="model"))


def gauge_log(rng, logger_sees):
    """A lasting type shows through one noisy gauge among three columns."""
    people, rows = 1500, []
    kind = rng.integers(2, size=people)
    for step in range(4):
        features = rng.normal(size=(people, 3)) + np.outer(kind, [1.5, 0, 0])
        cue = kind if logger_sees == "type" else features[:, 0] > 0.75
        action = cue ^ (rng.random(people) < 0.2)
        frame = pd.DataFrame(features, columns=[*"abc"])
        reward = (action == kind) + rng.normal(size=people)
        rows.append(
            frame.assign(episode=range(people), step=step, action=1 * action, reward=reward)
        )
    return opegym.read_log(pd.concat(rows), observation=[*"abc"], horizon=4)


def test_with_features_a_logger_that_sees_a_lasting_state_is_found_out():
    log = gauge_log(np.random.default_rng(0), "type")
    found = outcomes(opegym.evaluate(log, "uniform", method="wdr"))
    assert (found["logger-remembers"], found["hidden-state"]) == ("failed", "failed")
    estimate = opegym.evaluate(log, "uniform")
    assert (estimate.method, estimate.verdict) == ("latent", "supported")
    assert abs(estimate.value - 2) < estimate.interval.width


@pytest.mark.slow
def test_with_features_a_hidden_state_that_the_logger_ignores_leaves_weights_valid():
    estimates = [
        opegym.evaluate(gauge_log(np.random.default_rng(seed), "gauge"), "uniform", method="wdr")
        for seed in range(16)
    ]
    assert sum(e.verdict == "supported" and 2 in e.interval for e in estimates) >= 12


@pytest.mark.parametrize(
    ("learns", "versions", "verdict"),
    [(False, False, "supported"), (True, False, "doubtful"), (True, True, "supported")],
)
def test_with_features_a_logger_that_learns_is_found_out_or_fitted_by_version(
    learns, versions, verdict
):
    rng, rows = np.random.default_rng(0), 4000
    x, version = rng.normal(size=(rows, 2)), np.arange(rows) // 1000
    action = 1 * (rng.random(rows) < expit(0.5 * version * learns * x[:, 0]))
    frame = pd.DataFrame(x, columns=[*"ab"]).assign(action=action)
    frame["reward"] = action * (1 + x[:, 0]) + rng.normal(size=rows)
    log = opegym.read_log(
        frame.assign(policy_version=version) if versions else frame, observation=[*"ab"]
    )
    estimate = opegym.evaluate(log, 1, method="wdr")
    assert (estimate.verdict, "adaptive-log" in codes(estimate)) == (verdict, verdict == "doubtful")
    assert abs(estimate.value - 1) < estimate.interval.width


@pytest.mark.slow
@pytest.mark.parametrize("actions", [2, 4])
def test_weights_that_never_occurred_do_not_pass_for_overlap(actions):
    """The logger all but never treats those with a low score, for whom treatment does the most."""
    wrong, rows = 0, 2000
    for seed in range(15):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(rows, 2))
        treated = rng.random(rows) < (chance := expit(4.5 * x[:, 0]))
        frame = pd.DataFrame(x, columns=[*"ab"]).assign(
            action=np.where(treated, 0, rng.integers(1, actions, size=rows)),
            propensity=np.where(treated, chance, (1 - chance) / (actions - 1)),
            reward=treated * x[:, 0] ** 2 * (x[:, 0] < 0) + rng.normal(size=rows),
        )
        estimate = opegym.evaluate(opegym.read_log(frame, observation=[*"ab"]), np.eye(actions)[0])
        wrong += estimate.verdict == "supported" and 0.5 not in estimate.interval
    assert wrong <= 1


def test_actions_that_counted_propensities_never_saw_are_not_forgotten():
    rng, rows = np.random.default_rng(0), 6000
    state = rng.integers(10, size=rows)
    action = np.where(rng.random(rows) < 0.05, rng.integers(30, size=rows), 0)
    log = opegym.read_log({"observation": state, "action": action, "reward": 1.0 * (action > 0)})
    estimate = opegym.evaluate(log, [0.5] + [0.5 / 29] * 29, method="wpdis")
    assert estimate.verdict != "supported"


@pytest.mark.slow
@pytest.mark.parametrize(("payments", "spread", "least_supported"), [(20, 2, 0), (400, 1.5, 110)])
def test_a_few_large_rewards_are_doubted_and_many_are_covered(payments, spread, least_supported):
    supported, wrong, rows = 0, 0, 4000
    for seed in range(150):
        rng = np.random.default_rng(seed)
        amounts = rng.lognormal(-(spread**2) / 2, spread, rows) * rows / payments
        columns = {"observation": np.zeros(rows, dtype=int), "action": np.zeros(rows, dtype=int)}
        log = opegym.read_log(columns | {"reward": amounts * (rng.random(rows) < payments / rows)})
        estimate = opegym.evaluate(log, "uniform", method="wis")
        supported += estimate.verdict == "supported"
        wrong += estimate.verdict == "supported" and 1 not in estimate.interval
    assert supported >= least_supported
    assert wrong <= 0.07 * supported + 1


def test_a_few_clicks_are_a_count_and_no_heavy_tail():
    rows = {"observation": np.zeros(5000, dtype=int), "action": np.zeros(5000, dtype=int)}
    log = opegym.read_log(rows | {"reward": 1.0 * (np.arange(5000) % 400 == 0)})
    assert opegym.evaluate(log, "uniform").verdict == "supported"


@pytest.mark.slow
def test_the_weighted_model_undoes_a_confounder_without_memory():
    """A fresh coin sways the logger and the reward. Over 30 steps, whole weights are useless."""
    rng = np.random.default_rng(0)
    model = opegym.TabularModel(
        start=[0.25] * 4,
        transitions=np.repeat(random_table(rng, 4, 2, 2), 2, axis=-1) / 2,
        rewards=rng.uniform(-0.5, 0.5, (4, 2)) + np.array([0, 1, 0, 1])[:, None],
        reward_noise=0.5,
        emissions=np.eye(2).repeat(2, 0),
        horizon=30,
    )
    env, logger = (
        gym.make("Tabular-v0", model=model),
        opegym.StatePolicy([[0.8, 0.2], [0.2, 0.8]] * 2),
    )
    logs = [opegym.collect(env, logger, 200, seed=seed, oracle=True) for seed in range(100)]
    truth = opegym.true_value(env, 1)
    covered = sum(truth in opegym.evaluate(x, 1, method="weighted-model").interval for x in logs)
    assert covered >= 89
    assert opegym.evaluate(logs[0], 1).method == "weighted-model"
    assert truth not in opegym.evaluate(logs[0], 1, method="model").interval


def table_log(observation, action, reward, **columns):
    """A log from arrays by (episode, step). Features have a third axis."""
    episode, step = np.indices(action.shape)
    seen = {f"x{i}": x for i, x in enumerate(np.moveaxis(np.atleast_3d(observation), 2, 0))}
    columns |= seen | {"episode": episode, "step": step, "action": action, "reward": reward}
    frame = pd.DataFrame({name: np.ravel(values) for name, values in columns.items()})
    if "terminated" in frame:
        frame = frame[frame.groupby("episode").terminated.cumsum() == frame.terminated]
    return opegym.read_log(frame, observation=list(seen), horizon=action.shape[1])


def test_a_test_with_too_few_rows_for_its_features_has_not_passed():
    rng = np.random.default_rng(0)
    kind = rng.integers(2, size=(200, 1)).repeat(2, axis=1)
    action = kind ^ (rng.random(kind.shape) < 0.2)
    log = table_log(rng.normal(size=(*kind.shape, 100)), action, rng.normal(3 * kind, 0.1))
    found = outcomes(opegym.evaluate(log, "uniform", method="wdr"))
    assert found["logger-remembers"] == "untested"
    assert check_hidden_state(Batch(log)).outcome == "untested"


@pytest.mark.parametrize(("hazards", "outcome"), [((0.2, 0.2), "passed"), ((0.03, 0.5), "failed")])
def test_with_features_and_constant_rewards_the_endings_decide(hazards, outcome):
    rng = np.random.default_rng(0)
    kind = rng.integers(2, size=(2000, 1)).repeat(8, axis=1)
    action = kind ^ (rng.random(kind.shape) < 0.2)
    ends = rng.random(kind.shape) < np.array(hazards)[kind]
    log = table_log(rng.normal(size=(*kind.shape, 2)), action, np.ones(kind.shape), terminated=ends)
    assert check_hidden_state(Batch(log)).outcome == outcome


def test_equal_propensities_that_sum_past_one_show_a_logger_that_saw_more():
    rng = np.random.default_rng(0)
    coin, observation, pick = rng.integers(2, size=(3, 2000, 3))
    propensity = np.full(coin.shape, 0.5)
    log = table_log(observation, 2 * coin + pick, rng.normal(coin, 0.3), propensity=propensity)
    assert "logger-saw-more" in codes(opegym.evaluate(log, [0, 0, 0, 1], method="model"))
    assert opegym.evaluate(log, [0, 0, 0, 1]).verdict != "supported"


def test_latent_notices_a_feature_that_it_drops_and_rewards_follow():
    rng = np.random.default_rng(0)
    kind = rng.integers(2, size=(800, 1)).repeat(6, axis=1)
    action, spare = rng.integers(2, size=kind.shape), rng.normal(size=kind.shape)
    features = np.dstack([rng.normal(2 * kind), spare])
    log = table_log(features, action, 1.0 * (action == (np.abs(spare) > 0.67)))
    found = opegym.evaluate(log, lambda x: {int(abs(x["x1"]) > 0.67): 1}, method="latent")
    assert {"poor-fit", "target-saw-more"} <= codes(found)


def test_logs_with_nothing_to_compare_get_an_answer():
    rows = {"episode": [0, 0, 1, 2, 3, 4], "observation": [0, 0, 1, 1, 0, 1]}
    rows |= {"action": [0, 0, 1, 0, 1, 1], "reward": [0, 1, 1, 0, 1, 0]}
    assert opegym.evaluate(opegym.read_log(rows), "uniform").verdict == "doubtful"
    action = np.random.default_rng(0).integers(2, size=(200, 4))
    constant = table_log(0 * action, action, 1.0 + 0 * action)
    assert opegym.evaluate(constant, "uniform", method="latent").value == pytest.approx(4)
