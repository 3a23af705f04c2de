import dataclasses
import itertools
import pickle

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import opegym
from opegym_core.data.log import concatenate
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.nuisance.latent.ascent import Effort
from opegym_evaluators.nuisance.latent.family import Factor, Family, Structure
from opegym_evaluators.nuisance.latent.readings import View
from opegym_evaluators.nuisance.latent.steps import Steps
from support import (
    FIX_IF_HOT,
    SecondHot,
    assert_mean_near,
    codes,
    maintenance,
    random_mdp,
    random_table,
)


@pytest.fixture(scope="module")
def expert():
    log = opegym.collect(maintenance(), "expert", 3000, seed=0)
    return log, opegym.fit_latent(log)


def assert_right(estimate, truth, widest):
    """Twice the half-width, so that no seed has to be lucky. The trust study measures coverage."""
    assert (estimate.method, estimate.verdict) == ("latent", "supported")
    assert abs(estimate.value - truth) < estimate.interval.width < widest


@pytest.fixture(params=[(False, 0), (True, 10**6)], ids=["untied, by step", "tied, in runs"])
def random_start(request, monkeypatch):
    """Three random models, for ragged episodes with unequal weights."""
    rng, (tied, rows_a_step) = np.random.default_rng(0), request.param
    monkeypatch.setattr("opegym_evaluators.nuisance.latent.sweep._ROWS_A_STEP", rows_a_step)
    log = opegym.collect(random_mdp(rng, reward_noise=0), "uniform", 60, seed=0)
    data = Batch(dataclasses.replace(log, weight=rng.uniform(0.5, 2, 60)))
    steps = Steps(data, View(0 * log.step, data.cells.state))
    factors = (
        Factor("emission"),
        Factor("choice", extra=frozenset({"emission"})),
        Factor("reward"),
        Factor("ending", hidden=False),
    )
    family = Family(steps, Structure(2, factors, tied))
    return family, family.normalised(rng.random((family.size, 3)))


def test_likelihood_and_beliefs_equal_sums_over_hidden_paths(random_start):
    family, parameters = random_start
    log, model = family.steps.log, parameters[:, 1]
    rows = np.arange(log.steps)
    emitted = np.prod([family.emitted(model, f.outcome, rows) for f in family.factors], axis=0)
    moves, smoothed = family.moves_after(model, rows), np.zeros((log.steps, 2))
    for first, length in zip(log.first_rows, log.lengths, strict=True):
        own = np.arange(first, first + length)
        for path in itertools.product(range(2), repeat=length):
            chance = model[path[0]] * emitted[own, path].prod()
            smoothed[own, path] += chance * moves[own[:-1], path[:-1], path[1:]].prod()
    total = family.steps.weights @ np.log(smoothed[log.first_rows].sum(axis=1))
    likelihood, _ = family.expected_counts(parameters, family.sweeps())
    assert likelihood[1] == pytest.approx(total)
    _, beliefs = family.beliefs(parameters, family.sweeps())
    assert beliefs[..., 1] == pytest.approx(smoothed / smoothed.sum(1, keepdims=True))


def test_counts_are_the_likelihoods_gradient(random_start):
    family, parameters = random_start
    sweeps = family.sweeps()
    likelihood, counts = family.expected_counts(parameters, sweeps)
    direction = np.random.default_rng(1).normal(size=parameters.shape)
    moved = family.expected_counts(parameters * np.exp(1e-6 * direction), sweeps)[0]
    assert (moved - likelihood) / 1e-6 == pytest.approx((counts * direction).sum(0), rel=1e-3)


def test_the_ascent_ends_where_plain_em_stays(random_start):
    family, start = random_start
    sweeps = family.sweeps()
    fitted, likelihood, _ = family.fitted(start, sweeps, Effort(200, 1e-8))
    again, counts = family.expected_counts(fitted, sweeps)
    assert again == pytest.approx(likelihood, abs=1e-3)
    assert (likelihood > family.expected_counts(start, sweeps)[0]).all()
    assert family.normalised(counts + 1e-3) == pytest.approx(fitted, abs=1e-3)


@pytest.mark.parametrize("policy", ["fix-if-hot", "never-fix", SecondHot()])
def test_one_fit_values_many_policies_and_runs_as_an_environment(expert, policy):
    log, fit = expert
    estimate = opegym.evaluate(log, policy, fit=fit, gamma=0.95)
    truth = opegym.true_value(maintenance(), policy, gamma=0.95)
    assert_right(estimate, truth, 0.1 * abs(truth))
    assert fit.hidden_states == 2
    env = gym.make("Tabular-v0", model=fit.model)
    table = maintenance().unwrapped.policies.get(policy, policy)
    assert opegym.true_value(env, table, gamma=0.95) == pytest.approx(estimate.value, rel=1e-3)
    assert opegym.true_value(env, fit.logger) == pytest.approx(log.returns().mean(), abs=0.05)
    assert "mean reward -11" in str(fit)
    assert "mean reward 0;" in str(fit)


def test_auto_turns_to_it(expert):
    log, fit = expert
    estimate, with_fit = (
        opegym.evaluate(log, "never-fix"),
        opegym.evaluate(log, "never-fix", fit=fit),
    )
    assert (estimate.method, estimate.value) == ("latent", with_fit.value)
    with pytest.raises(opegym.OpegymError, match="same Log"):
        opegym.evaluate(log[:9], "never-fix", fit=fit)


def test_fits_and_comparisons_can_be_pickled(expert):
    log, fit = pickle.loads(pickle.dumps(expert))
    found = opegym.compare(log, {"a": "never-fix", "b": "uniform"}, fit=fit)
    assert pickle.loads(pickle.dumps(found)).difference("a", "b") == found.difference("a", "b")


@pytest.mark.slow
def test_unequal_episodes_gaussian_rewards_and_a_logger_that_reads():
    rng = np.random.default_rng(0)
    emissions = [[0.8, 0.2], [0.2, 0.8], [0.5, 0.5]]
    env = random_mdp(rng, horizon=8, emissions=emissions, reward_noise=0.2)
    logger = opegym.StatePolicy(
        [[[0.9, 0.1], [0.5, 0.5]], [[0.5, 0.5], [0.1, 0.9]], [[0.5, 0.5]] * 2]
    )
    policy, errors = random_table(rng, 2, 2), []
    for seed in range(8):
        log = opegym.collect(env, logger, 3000, seed=seed)
        fit = opegym.fit_latent(log)
        assert (fit.hidden_states, fit.logger_reads) == (2, True)
        estimate = opegym.evaluate(log, policy, fit=fit)
        error = estimate.value - opegym.true_value(env, policy)
        errors.append(error / estimate.diagnostics["standard_error"])
    assert np.abs(errors).max() < 3.5
    simulated = opegym.collect(gym.make("Tabular-v0", model=fit.model), policy, 20_000, seed=0)
    assert_mean_near(simulated.returns(), estimate.value)


@pytest.mark.slow
def test_episodes_so_long_that_their_chance_underflows():
    log = opegym.collect(maintenance(horizon=2000), "expert", 20, seed=0)
    estimate = opegym.evaluate(log, "fix-if-hot", method="latent", hidden_states=2, gamma=0.999)
    truth = opegym.true_value(maintenance(horizon=2000), "fix-if-hot", gamma=0.999)
    assert_right(estimate, truth, 0.15 * abs(truth))


def test_too_few_states_are_doubtful(expert):
    estimate = opegym.evaluate(expert[0], "never-fix", method="latent", hidden_states=1)
    assert "poor-fit" in codes(estimate)


@pytest.mark.slow
def test_dynamics_that_change_with_time_are_doubtful():
    early, late = (maintenance(break_probability=p).unwrapped.model for p in (0.05, 0.3))
    model = opegym.TabularModel(
        start=early.start,
        transitions=[early.transitions[0]] * 6 + [late.transitions[0]] * 6,
        rewards=[early.mean_rewards[0]] * 12,
        emissions=early.emissions,
    )
    logger = opegym.StatePolicy([[0.9, 0.1], [0.1, 0.9]])
    log = opegym.collect(gym.make("Tabular-v0", model=model), logger, 3000, seed=0)
    assert opegym.evaluate(log, 0, method="latent").verdict == "doubtful"


def test_a_logger_that_never_leaves_a_broken_machine_cannot_value_never_fix():
    log = opegym.collect(maintenance(expert_fixes_broken=1), "expert", 2000, seed=0)
    assert opegym.evaluate(log, "never-fix").verdict != "supported"


def test_rewards_that_are_paid_on_arrival():
    """A coin decides both whether a ripe crop is sold and whether a new one is sown."""
    moves, pays = np.zeros((2, 3, 2, 3))
    moves[:, 0] = [[0.3, 0.7, 0], [0, 0.3, 0.7], [0, 0, 1]]
    moves[:, 1] = [[1, 0, 0], [0, 1, 0], [0.5, 0, 0.5]]
    pays[2, 1, 0] = 8
    emissions = [[0.8, 0.1, 0.1], [0.15, 0.7, 0.15], [0.1, 0.1, 0.8]]
    model = opegym.TabularModel(
        start=[1, 0, 0], transitions=moves, rewards=pays, emissions=emissions, horizon=10
    )
    env, target = gym.make("Tabular-v0", model=model), [[1, 0], [1, 0], [0, 1]]
    log = opegym.collect(env, [0.7, 0.3], 2000, seed=0)
    fit = opegym.fit_latent(log)
    assert (fit.hidden_states, fit.structure.tied) == (3, True)
    assert_right(opegym.evaluate(log, target, fit=fit), opegym.true_value(env, target), 1.5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["skewed", "two humps"])
def test_continuous_rewards_that_are_not_gaussian(expert, shape):
    log, rng = expert[0], np.random.default_rng(0)
    noise = 4 * (rng.exponential(size=log.steps) - 1)
    if shape == "two humps":
        noise = rng.choice([-5, 5], log.steps) + rng.normal(size=log.steps)
    unbounded = dataclasses.replace(log.info, reward_range=None)
    noisy = dataclasses.replace(log, reward=log.reward + noise, info=unbounded)
    estimate = opegym.evaluate(noisy, "never-fix")
    assert_right(estimate, opegym.true_value(maintenance(), "never-fix"), 20)
    assert estimate.diagnostics["hidden_states"] == 2


def test_rewards_that_only_the_clock_pays():
    log = opegym.collect(maintenance(horizon=6), "expert", 3000, seed=0)
    at_the_end = dataclasses.replace(log, reward=log.reward * (log.step == 5))
    values = [opegym.true_value(maintenance(horizon=h), "fix-if-hot") for h in (5, 6)]
    estimate = opegym.evaluate(at_the_end, "fix-if-hot", method="latent")
    assert_right(estimate, values[1] - values[0], 1)


def tip_log(episodes=2500, horizon=5):
    """The logger follows a fresh tip 65% of the time, beside a lasting state. The target cannot."""
    rng, rows = np.random.default_rng(0), []
    state = rng.integers(2, size=episodes)
    for step in range(horizon):
        tip, follows = rng.integers(2, size=episodes), rng.random(episodes) < 0.65
        columns = {
            "episode": range(episodes),
            "step": step,
            "observation": state ^ (rng.random(episodes) < 0.2),
            "action": np.where(follows, tip, 1 - tip),
            "reward": state + 2.0 * follows,
            "propensity": np.where(follows, 0.65, 0.35),
        }
        rows.append(pd.DataFrame(columns))
        state = state ^ (rng.random(episodes) < 0.1)
    return opegym.read_log(pd.concat(rows), horizon=horizon), horizon * (0.5 + 1)


def test_propensities_are_evidence_of_what_the_logger_saw():
    """A state of "followed the tip" fits this log as well, and only the propensities refute it."""
    log, truth = tip_log()
    estimate = opegym.evaluate(log, 0, method="latent")
    assert_right(estimate, truth, 0.6)
    assert estimate.diagnostics["hidden_states"] == 4
    assert opegym.evaluate(log, 0, method="latent", hidden_states=2).verdict == "doubtful"


@pytest.mark.parametrize("work", [0, 300, 1000])
def test_a_search_that_runs_out_of_work_is_doubtful(work, monkeypatch):
    monkeypatch.setattr("opegym_evaluators.nuisance.latent.search._WORK_A_ROW", work)
    estimate = opegym.evaluate(tip_log()[0], 0, method="latent")
    assert estimate.diagnostics["hidden_states"] < 4
    assert estimate.verdict == "doubtful"


class FixesAfterAHotStreak(opegym.Policy):
    def probabilities(self, observation, step, memory):
        fix = 0.1 + 0.2 * np.minimum((memory + 1) * observation, 4)
        return np.column_stack([1 - fix, fix])

    def remember(self, memory, observation, action):
        return (memory + 1) * observation


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("logger", ["learns", "remembers"])
def test_loggers_that_see_only_the_log_drop_out(logger, recorded):
    env, rng = maintenance(), np.random.default_rng(0)
    if logger == "remembers":
        log = opegym.collect(env, FixesAfterAHotStreak(), 2000, seed=rng)
    else:
        tables = [[[0.5 + lean, 0.5 - lean], [0.5, 0.5]] for lean in np.linspace(0, 0.45, 25)]
        log = concatenate([opegym.collect(env, table, 80, seed=rng) for table in tables])
        log = dataclasses.replace(log, policy_version=log.episode // 80)
    if not recorded:
        log = dataclasses.replace(log, propensity=None, policy_version=None)
    estimate = opegym.evaluate(log, "never-fix")
    assert_right(estimate, opegym.true_value(env, "never-fix"), 8)
    assert not estimate.diagnostics["logger_sees_state"]


def thermometer_log(noise_columns):
    """The reading is the hidden state plus normal noise, turned among columns of pure noise."""
    log = opegym.collect(maintenance(horizon=6), "expert", 2500, seed=0, oracle=True)
    rng = np.random.default_rng(0)
    along_axes = rng.normal(size=(log.steps, 1 + noise_columns))
    along_axes[:, 0] += 2 * log.hidden_state
    axes = np.linalg.qr(rng.normal(size=(1 + noise_columns,) * 2)).Q
    names = [f"x{i}" for i in range(1 + noise_columns)]
    frame = pd.DataFrame(along_axes @ axes, columns=names).assign(
        episode=log.episode,
        action=log.action,
        reward=log.reward,
        fix=(along_axes[:, 0] > 1.2) * 1,
        oracle=log.hidden_state,
    )
    hot = ndtr(np.array([0, 2]) - 1.2)
    by_state = opegym.StatePolicy(np.column_stack([1 - hot, hot]))
    truth = opegym.true_value(maintenance(horizon=6), by_state)
    return opegym.read_log(frame, observation=names, horizon=6), truth


@pytest.mark.slow
@pytest.mark.parametrize("noise_columns", [0, 5])
def test_real_valued_readings_and_a_target_in_a_column(noise_columns):
    log, truth = thermometer_log(noise_columns)
    assert_right(opegym.evaluate(log, "fix"), truth, 1.5)


@pytest.mark.slow
def test_a_target_column_that_knows_the_state_is_doubtful():
    log, _ = thermometer_log(0)
    assert "target-saw-more" in codes(opegym.evaluate(log, "oracle", method="latent"))


@pytest.mark.slow
def test_a_small_hidden_part_beside_a_large_observed_state():
    """People of a lasting type walk round 30 places. The logger mostly treats them by their type."""
    rng, people, horizon, rows = np.random.default_rng(0), 3000, 6, []
    kind, place = rng.integers(2, size=people), rng.integers(30, size=people)
    for step in range(horizon):
        action = kind ^ (rng.random(people) < 0.25)
        columns = {
            "episode": range(people),
            "step": step,
            "place": place,
            "reading": kind ^ (rng.random(people) < 0.2),
            "action": action,
            "reward": np.sin(place) + (action == kind) + rng.exponential(size=people) - 1,
        }
        rows.append(pd.DataFrame(columns))
        place = (place + 1 + action + rng.integers(2, size=people)) % 30
    log = opegym.read_log(pd.concat(rows), observation=["place", "reading"], horizon=horizon)
    estimate = opegym.evaluate(log, lambda seen: np.eye(2)[seen["reading"]])
    assert_right(estimate, horizon * (np.sin(np.arange(30)).mean() + 0.8), 0.5)
    assert estimate.diagnostics["hidden_states"] == 2


def clinic_log(paid, one_label):
    """People of a lasting type walk round 10 places. Half are treated to suit it by the target."""
    rng, people, horizon, rows = np.random.default_rng(0), 5000, 4, []
    kind, place = rng.integers(2, size=people), rng.integers(10, size=people)
    present = np.ones(people, dtype=bool)
    for step in range(horizon):
        action, reading = (kind ^ (rng.random(people) < error) for error in (0.25, 0.2))
        lucky = rng.random(people) < 0.4
        reward = 1.0 * lucky * (action == kind)
        ends = (reward > 0) & (paid == "at the end")
        seen = {"observation": 2 * place + reading} if one_label else {"a": place, "b": reading}
        columns = {"episode": range(people), "step": step, "action": action, "reward": reward}
        rows.append(pd.DataFrame(columns | seen | {"terminated": ends})[present])
        place, present = (place + 1 + action + 2 * lucky) % 10, present & ~ends
    truth = horizon * 0.4 / 2 if paid == "on arrival" else (1 - 0.6**horizon) / 2
    return opegym.read_log(pd.concat(rows), observation=list(seen), horizon=horizon), truth


@pytest.mark.slow
@pytest.mark.parametrize("one_label", [False, True])
@pytest.mark.parametrize("paid", ["on arrival", "at the end"])
def test_places_with_rewards_that_the_move_decides(paid, one_label):
    log, truth = clinic_log(paid, one_label)
    fit = opegym.fit_latent(log)
    assert (fit.hidden_states, fit.steps.columns["observed"].max() + 1) == (2, 10)
    assert_right(opegym.evaluate(log, lambda _: [1, 0], fit=fit), truth, 0.15)


class RunningMean(opegym.Policy):
    """Its memory is a real number, so no table can hold it."""

    def initial_memory(self, episodes):
        return np.zeros(episodes)

    def probabilities(self, observation, step, memory):
        fix = np.clip(0.6 * observation + 0.5 * memory, 0, 1)
        return np.column_stack([1 - fix, fix])

    def remember(self, memory, observation, action):
        return 0.71 * memory + 0.3 * observation - 0.13 * action


@pytest.mark.slow
def test_a_target_with_a_real_valued_memory_is_rolled_out(expert):
    log, fit = expert
    estimate = opegym.evaluate(log, RunningMean(), fit=fit)
    in_the_fit = opegym.collect(
        gym.make("Tabular-v0", model=fit.model), RunningMean(), 40_000, seed=0
    )
    assert estimate.value == pytest.approx(in_the_fit.returns().mean(), abs=0.2)
    truth = opegym.collect(maintenance(), RunningMean(), 40_000, seed=0).returns().mean()
    assert_right(estimate, truth, 1.5)


@pytest.mark.slow
def test_rollouts_agree_with_exact_values(expert, monkeypatch):
    log, fit = expert
    exact = opegym.evaluate(log, SecondHot(), fit=fit, gamma=0.9)
    monkeypatch.setattr("opegym_core.limits.MEMORY_STATES", 1)
    rolled = opegym.evaluate(log, SecondHot(), fit=fit, gamma=0.9)
    assert rolled.value != exact.value
    assert rolled.interval == pytest.approx(exact.interval, abs=exact.interval.width / 3)


@pytest.mark.slow
def test_the_interval_covers():
    env = maintenance(horizon=5)
    truth = opegym.true_value(env, FIX_IF_HOT)
    logs = (opegym.collect(env, "expert", 400, seed=seed) for seed in range(40))
    estimates = [opegym.evaluate(log, FIX_IF_HOT, method="latent", hidden_states=2) for log in logs]
    assert sum(truth in estimate.interval for estimate in estimates) >= 35


def frailty_log(steers):
    """A lasting frailty lowers the chance of a cure at discharge, or else pushes patients downhill.

    The observation has three values and no reading of it. The target treats everyone.
    """

    def run(people, treats):
        rng, rows = np.random.default_rng(0), []
        frail, level = rng.integers(2, size=people), rng.integers(3, size=people)
        present = np.ones(people, dtype=bool)
        for step in range(8):
            action, ends = treats(frail, rng), rng.random(people) < 0.25
            cured = rng.random(people) < 0.4 + 0.2 * level - 0.35 * frail * (not steers)
            columns = {"episode": range(people), "step": step, "observation": level}
            columns |= {"action": action, "reward": 1.0 * (cured & ends), "terminated": ends}
            rows.append(pd.DataFrame(columns)[present])
            rises = rng.random(people) < 0.5 + 0.4 * action - 0.45 * frail * steers
            level, present = np.clip(level + 2 * rises - 1, 0, 2), present & ~ends
        return opegym.read_log(pd.concat(rows), horizon=8)

    log = run(4000, lambda frail, rng: frail ^ (rng.random(len(frail)) < 0.25))
    return log, run(100_000, lambda frail, _: 1 + 0 * frail).returns().mean()


@pytest.mark.slow
@pytest.mark.parametrize("steers", [False, True])
def test_a_hidden_part_beside_a_small_observed_state(steers):
    log, truth = frailty_log(steers)
    estimate = opegym.evaluate(log, 1)
    assert_right(estimate, truth, 0.15)
    assert estimate.diagnostics["logger_sees_state"]


def test_a_proxy_is_doubtful_if_first_observations_fit_none_of_its_states():
    log = opegym.collect(maintenance(), "expert", 3000, seed=0)
    frame = log.to_arrow().to_pandas()[["episode", "step", "observation", "action", "reward"]]
    frame.loc[frame.step == 0, "observation"] = 2
    found = opegym.evaluate(opegym.read_log(frame), "uniform", method="proximal-history")
    assert "too-few-states" in codes(found)


def test_a_fit_serves_its_table_despite_drop_out_and_guardrails():
    table = opegym.collect(maintenance(horizon=5), "expert", 600, seed=0).to_pandas()
    table = table.assign(truncated=table.truncated | ((table.episode == 0) & (table.step == 3)))
    table = table.drop(index=4).assign(cost=table.action)
    log = opegym.read_log(table, horizon=5)
    fit, watched = opegym.fit_latent(log, hidden_states=2), {"cost": ("lower", 1)}
    found = opegym.compare(log, {"even": "uniform"}, fit=fit, guardrails=watched, hidden_states=2)
    assert found.estimates["even"].value == opegym.evaluate(log, "uniform", fit=fit).value
