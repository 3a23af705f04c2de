"""`simulator` against Monte Carlo in small worlds, and on logs where it must not be believed."""

import dataclasses
import functools
import importlib.util
import pickle

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.special import expit, ndtr
from sklearn.linear_model import LinearRegression

import opegym
from opegym_core.data.spaces import Finite
from opegym_core.policies.base import ContinuousPolicy
from opegym_evaluators.nuisance.simulator import fit as fitting
from support import codes

pytest.importorskip("torch")


class Drift(gym.Env):
    """A point is pushed about in a wind that changes at random. Far out, it may be lost, at a cost."""

    observation_space = gym.spaces.Dict(
        place=gym.spaces.Box(-np.inf, np.inf, (1,), np.float64), wind=gym.spaces.Discrete(2)
    )
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.wind = self.np_random.normal(size=1), 0
        return {"place": self.place, "wind": self.wind}, {}

    def step(self, action):
        rng = self.np_random
        reward = 1 - np.tanh(self.place[0] ** 2)
        self.place = 0.8 * self.place + 0.5 * action + 0.3 * self.wind + 0.2 * rng.normal()
        self.wind ^= int(rng.random() < 0.2)
        lost = bool(rng.random() < 0.02 + 0.1 * np.tanh(self.place[0] ** 2))
        return {"place": self.place, "wind": self.wind}, -2.0 if lost else reward, lost, False, {}


class Steer(ContinuousPolicy):
    def __init__(self, gain, noise=0.0):
        self.gain, self.noise, self.deterministic = gain, noise, noise == 0

    def sample(self, observation, memory, rng):
        place = observation["place"]
        return np.clip(-self.gain * place + self.noise * rng.normal(size=place.shape), -1, 1)


class SteerLate(Steer):
    """It answers the place that it saw a step ago."""

    def initial_memory(self, episodes):
        return np.zeros((episodes, 1))

    def remember(self, memory, observation, action):
        return observation["place"]

    def sample(self, observation, memory, rng):
        return super().sample({"place": memory}, memory, rng)


def drift(policy, episodes, seed=0):
    return opegym.collect(gym.wrappers.TimeLimit(Drift(), 12), policy, episodes, seed=seed)


TARGETS = {"firm": Steer(1.0), "idle": Steer(0.0, 0.3), "late": SteerLate(0.6), "same": Steer(1.0)}


@functools.cache
def drift_log():
    return drift(Steer(0.4, 0.6), 800)


@functools.cache
def monte_carlo(name):
    return drift(TARGETS[name], 1500, seed=1)


@functools.cache
def simulator():
    return opegym.fit_simulator(drift_log())


@functools.cache
def comparison():
    return opegym.compare(drift_log(), TARGETS | {"firmer": Steer(1.05)}, fit=simulator())


@pytest.mark.parametrize(("name", "gamma"), [("firm", 1), ("idle", 1), ("late", 1), ("firm", 0.7)])
@pytest.mark.slow
def test_the_interval_holds_the_monte_carlo_value(name, gamma):
    estimate = comparison().estimates[name]
    if gamma < 1:
        estimate = opegym.evaluate(drift_log(), TARGETS[name], gamma=gamma, fit=simulator())
    truth = monte_carlo(name).returns(gamma).mean()
    assert (estimate.method, estimate.verdict) == ("simulator", "supported")
    assert truth in estimate.interval
    assert estimate.interval.width < drift_log().returns(gamma).std()


@pytest.mark.slow
def test_common_random_numbers_pair_the_differences():
    found = comparison()
    assert found.difference("firm", "same").interval == (0, 0)
    width = found.estimates["firm"].interval.width
    assert found.difference("firm", "firmer").interval.width < width / 2
    gain = monte_carlo("firm").returns().mean() - monte_carlo("idle").returns().mean()
    assert gain in found.difference("firm", "idle").interval


@pytest.mark.slow
def test_auto_chooses_it_where_weights_and_a_regression_fail_and_fits_it_once(monkeypatch):
    """The late target has a memory."""
    fits, learn = [], fitting.Dynamics
    monkeypatch.setattr(fitting, "Dynamics", lambda *given: fits.append(1) or learn(*given))
    targets = {"firm": TARGETS["firm"], "late": TARGETS["late"], "later": SteerLate(0.3)}
    found = opegym.compare(drift_log(), targets).estimates
    assert len(fits) == 1
    assert [found[name].method for name in targets] == ["drl", "simulator", "simulator"]
    assert found["late"].value == comparison().estimates["late"].value


@pytest.mark.slow
def test_a_target_outside_a_narrow_log_is_doubtful():
    estimate = opegym.evaluate(drift(Steer(1.0, 0.02), 200), Steer(-0.5), method="simulator")
    assert estimate.verdict == "doubtful"
    assert {"no-overlap", "low-sample-size"} <= codes(estimate)


@pytest.mark.slow
def test_a_cart_without_its_speeds_has_a_hidden_state():
    space = gym.spaces.Box(-5, 5, (2,))
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[[0, 2]], space)
    log = opegym.collect(env, "uniform", 150, seed=0)
    assert "hidden-state" in codes(opegym.evaluate(log, [0.4, 0.6], method="simulator"))


@pytest.mark.filterwarnings("ignore:.*Box observation space")
def test_the_environment_passes_gymnasiums_checks_and_acts_like_the_real_one():
    check_env(simulator(), skip_render_check=True)
    run = opegym.collect(simulator(), Steer(0.4, 0.6), 150, seed=0)
    assert run.lengths.max() == 12
    error = run.returns().std() / np.sqrt(150)
    assert run.returns().mean() == pytest.approx(drift_log().returns().mean(), abs=3 * error)


def walks(rng, lengths, **columns):
    """A log that pays about 1 a step whatever is done, and whose episodes are all cut off."""
    step = np.concatenate([np.arange(length) for length in lengths])
    table = {
        "episode": np.repeat(np.arange(len(lengths)), lengths),
        "observation": rng.random(len(step)),
        "action": rng.integers(2, size=len(step)),
        "reward": rng.normal(1, 0.1, len(step)),
        "terminated": step < 0,
        "truncated": step < 0,
    }
    return opegym.read_log(table, **columns)


@pytest.mark.slow
def test_an_early_truncation_is_an_ending_and_the_target_sees_only_logged_ranges():
    rng = np.random.default_rng(0)
    log = walks(rng, np.minimum(rng.geometric(0.15, 2400), 12), horizon=12)
    recorded = dataclasses.replace(log.info, from_table=False)  # In a table it would be drop-out.
    log = dataclasses.replace(log, info=recorded, truncated=np.ones(len(log), dtype=bool))
    by_tenth = [0, 1] * 5
    estimate = opegym.evaluate(log, lambda x: by_tenth[int(10 * x)], method="simulator")
    assert (1 - 0.85**12) / 0.15 in estimate.interval
    assert estimate.interval.width < 2


@pytest.mark.slow
def test_episodes_that_never_end_are_not_valued_by_their_logged_part(brief_training):
    rng = np.random.default_rng(0)
    log = walks(rng, rng.integers(10, 38, 100))
    estimate = opegym.evaluate(log, "uniform", method="simulator", gamma=0.9)
    assert "endless-episodes" in codes(estimate)


@pytest.mark.slow
def test_one_step_outside_the_log_puts_the_rest_of_an_episode_outside(brief_training):
    class StartsOddly(opegym.Policy):
        def probabilities(self, observation, step, memory):
            return np.eye(3)[np.where(step == 0, 2, 0)]

    log = walks(np.random.default_rng(0), np.full(25, 120), horizon=120)
    three = dataclasses.replace(log.info, action_space=Finite(range(3)))
    estimate = opegym.evaluate(
        dataclasses.replace(log, info=three), StartsOddly(), method="simulator"
    )
    assert (estimate.verdict, estimate.diagnostics["outside_share"]) == ("doubtful", 1)


@pytest.mark.slow
def test_noise_keeps_its_correlation():
    rng = np.random.default_rng(0)
    points = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 2000)
    table = {"episode": np.arange(2000) // 4, "x": points[:, 0], "y": points[:, 1]}
    table |= {"action": rng.integers(2, size=2000), "reward": points.prod(axis=1)}
    env = opegym.fit_simulator(opegym.read_log(table, observation=["x", "y"]))
    run = opegym.collect(env, "uniform", 150, seed=0)
    later = run.observation[run.step > 0]
    assert np.corrcoef(later.T)[0, 1] == pytest.approx(0.7, abs=0.1)


def play(move, start, act, episodes, steps, seed=0):
    """Return a log of a world whose `move` gives the next state and reward. It shows two columns."""
    rng = np.random.default_rng(seed)
    state, rows = start(rng, episodes), []
    for step in range(steps):
        action = 1 * (rng.random(episodes) < act)
        seen = {"episode": np.arange(episodes), "step": step, "x": state[0], "y": state[1]}
        state, reward = move(rng, action, *state)
        rows.append(pd.DataFrame(seen | {"action": action, "reward": reward}))
    return opegym.read_log(pd.concat(rows), observation=["x", "y"], horizon=steps)


@pytest.mark.slow
def test_lumpy_noise_keeps_its_two_modes_and_its_exact_zeros():
    def move(rng, action, stock, _):
        sold = (rng.random(len(stock)) < 0.2) * rng.normal(4, 0.3, len(stock))
        return (0.5 * stock + action - sold + rng.normal(0, 0.1, len(stock)), sold), sold

    log = play(move, lambda rng, count: (rng.normal(size=count), np.zeros(count)), 0.5, 600, 10)
    run = opegym.collect(opegym.fit_simulator(log), [1, 0], 100, seed=0)
    later = np.flatnonzero(run.step)
    fall = 0.5 * run.observation[later - 1, 0] - run.observation[later, 0]
    # One Gaussian with the same mean and variance gives 0.46 and 0.
    assert np.mean((fall > 1) & (fall < 3)) < 0.08
    assert np.mean(run.observation[later, 1] == 0) == pytest.approx(0.8, abs=0.06)


def ball(prize):
    """A bounce pays a noisy amount that follows the unseen ground, and `prize` for earlier pushes."""

    def start(rng, count):
        height, speed = rng.uniform(0.2, 1, count), rng.uniform(-1, 1, count)
        return height, speed, rng.normal(0, 2, count), np.zeros(count)

    def move(rng, push, height, speed, ground, pushes):
        speed = speed - 0.15 + 0.05 * push
        bounces = height + 0.1 * speed < 0
        speed = np.where(bounces, -0.95 * speed, speed)
        reward = height + bounces * (rng.normal(ground, 2) + prize * pushes)
        return (height + 0.1 * speed, speed, ground, pushes + push), reward

    return move, start


@pytest.mark.slow
def test_a_faint_hidden_effect_at_collisions_widens_the_interval():
    estimate = opegym.evaluate(play(*ball(0), 0.5, 1200, 40), [0.3, 0.7], method="simulator")
    assert estimate.verdict == "supported"
    assert "hidden-state" in codes(estimate)
    assert play(*ball(0), 0.7, 5000, 40, seed=1).returns().mean() in estimate.interval


@pytest.mark.slow
def test_rollouts_do_not_leave_a_dense_log_by_chance(brief_training):
    def move(rng, action, x, y):
        return (rng.random(len(x)), y), x

    log = play(move, lambda rng, count: (rng.random(count), np.zeros(count)), 0.5, 400, 60)
    estimate = opegym.evaluate(log, [0, 1], method="simulator")
    assert estimate.diagnostics["outside_share"] == 0
    assert 30 in estimate.interval


@pytest.mark.slow
def test_a_rare_reward_that_follows_the_past_is_a_hidden_state():
    estimate = opegym.evaluate(play(*ball(1), 0.5, 600, 40), [0.3, 0.7], method="simulator")
    assert estimate.verdict == "doubtful"
    assert "hidden-state" in codes(estimate)


def visits(people, seed=0):
    """A table of three steps. Action 1 pays 1 more, so always taking it is worth 3.

    One shock moves both the reward and the next x.
    """
    rng = np.random.default_rng(seed)
    shock, action = rng.normal(size=(people, 3)), rng.integers(2, size=(people, 3))
    x = np.column_stack([rng.normal(size=people), shock[:, :2]])
    columns = {"x": x, "action": action, "reward": x + action + shock}
    columns |= {"episode": np.indices(x.shape)[0], "step": np.indices(x.shape)[1]}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


def simulated(table, target=(0, 1), **declared):
    log = opegym.read_log(table, observation="x", **{"horizon": 3} | declared)
    return opegym.evaluate(log, target, method="simulator")


@pytest.mark.slow
def test_weights_of_one_and_a_unit_for_each_episode_change_nothing(brief_training):
    table = visits(200).assign(one=1.0, person=lambda table: table.episode)
    plain, declared = simulated(table), simulated(table, weight="one", unit="person")
    assert (declared.value, declared.interval) == (plain.value, plain.interval)
    assert declared.verdict == plain.verdict


@pytest.mark.slow
def test_weights_undo_sampling_by_the_outcome(brief_training):
    table = visits(4000)
    gained = table.groupby("episode").reward.transform("sum") > 1.5
    table = table.assign(stands_for=np.where(gained, 1, 4))[gained | (table.episode % 4 == 0)]
    estimate = simulated(table, weight="stands_for")
    assert estimate.verdict == "supported"
    assert 3 in estimate.interval
    assert table.reward.mean() * 3 + 1.5 > estimate.interval.high + 0.5


@pytest.mark.slow
def test_copies_of_a_unit_add_no_precision(brief_training):
    table = visits(100).query("step == 0").rename(columns={"episode": "person"})
    copies = pd.concat([table] * 20).assign(episode=np.arange(2000))
    estimate = simulated(copies, unit="person", horizon=1)
    assert 1 in estimate.interval
    # The standard error of the mean of x alone, over the hundred people.
    assert estimate.diagnostics["standard_error"] > table.x.std() / 10


@pytest.mark.slow
def test_those_who_stay_stand_in_for_those_who_left_after_a_poor_reward(brief_training):
    table = visits(3000)
    chance = expit(-1 - (table.reward - table.x - table.action)) * (table.step < 2)
    leaves = np.random.default_rng(1).random(len(table)) < chance
    table = table.assign(truncated=leaves, terminated=table.step == 2)
    estimate = simulated(table[leaves.groupby(table.episode).cumsum() == leaves])
    assert 3 in estimate.interval
    assert estimate.value == pytest.approx(3, abs=0.3)  # Without the weights it would be 3.5.


@pytest.mark.slow
def test_pending_rewards_are_learned_from_those_that_arrived(brief_training):
    table = visits(2000)
    late = np.random.default_rng(1).random(len(table)) < 0.1 + 0.6 * (table.x > 0)
    estimate = simulated(table.assign(late=late, reward=table.reward.mask(late)), pending="late")
    assert estimate.verdict == "supported"
    assert 3 in estimate.interval
    assert 3 * table.reward[~late & (table.action == 1)].mean() not in estimate.interval


@pytest.mark.slow
def test_rewards_that_never_arrive_are_not_guessed(brief_training):
    table = visits(300)
    assert "no-overlap" in codes(simulated(table.assign(late=table.action == 1), pending="late"))
    with pytest.raises(opegym.OpegymError, match="at the horizon is pending"):
        simulated(table.assign(late=table.step == 2), pending="late")


@pytest.mark.slow
def test_the_target_meets_the_masks_that_its_own_actions_bring(brief_training):
    """Action 1 is forbidden right after itself, and where x is above 1."""
    table = visits(2000)
    action, may = table.action.to_numpy().reshape(-1, 3).copy(), np.ones((2000, 3), dtype=bool)
    for step in range(3):
        rested = action[:, step - 1] == 0 if step else True
        may[:, step] = rested & (table.x[table.step == step] < 1)
        action[:, step] *= may[:, step]
    reward = table.reward + action.ravel() - table.action
    table = table.assign(action=action.ravel(), reward=reward, may_0=True, may_1=may.ravel())
    log = opegym.read_log(table, observation="x", horizon=3, action_mask=["may_0", "may_1"])
    env = opegym.fit_simulator(log)
    estimate = opegym.evaluate(log, [0.1, 0.9], fit=env)
    chance = 0.9 * ndtr(1)
    assert estimate.verdict == "supported"
    assert 3 * chance - 2 * chance**2 + chance**3 in estimate.interval
    assert estimate.interval.width < 1
    env.reset(seed=0)
    assert env.step(1)[4]["action_mask"].tolist() == [1, 0]


@pytest.mark.slow
def test_shards_are_learned_from_their_subsample(brief_training, monkeypatch, tmp_path):
    monkeypatch.setattr("opegym_evaluators.data.shards.MOST_STEPS", 1500)
    table = visits(2000).assign(stands_for=lambda table: 1 + table.episode % 2)
    log = opegym.read_log(table, observation="x", horizon=3, weight="stands_for")
    for first in range(0, 2000, 500):
        log[first : first + 500].save(tmp_path / f"{first:04}.parquet")
    shards = opegym.scan_log(tmp_path)
    env = opegym.fit_simulator(shards)
    estimate = opegym.evaluate(shards, [0, 1], fit=env)
    assert env.data.steps < 2000
    assert (estimate.method, estimate.verdict) == ("simulator", "supported")
    assert 3 in estimate.interval


@pytest.mark.slow
def test_groups_and_guardrails_get_simulators_of_their_own(brief_training):
    table = visits(600).assign(cost=lambda table: 2.0 * table.action + table.x)
    table["site"] = np.where(table.episode % 2, "north", "south")
    table["reward"] += table.site == "north"
    log = opegym.read_log(table, observation="x", horizon=3)
    guardrails = {"cost": ("lower", 0)}
    found = opegym.compare(
        log, {"on": [0, 1]}, method="simulator", by="site", guardrails=guardrails
    )
    assert 6 in found.groups["north"].value["on"].interval
    assert 3 in found.groups["south"].value["on"].interval
    assert 6 in found.guardrails["cost"]["on"].value.interval


def test_a_comparison_can_be_pickled():
    copy = pickle.loads(pickle.dumps(comparison()))
    assert copy.estimates["firm"].interval == comparison().estimates["firm"].interval


def test_auto_keeps_the_regressor_that_the_user_gave():
    estimate = opegym.evaluate(drift_log()[:100], TARGETS["firm"], q_model=LinearRegression())
    assert estimate.method == "fqe"


@pytest.mark.slow
def test_the_report_shows_trajectories_and_the_backtest():
    report = opegym.report(drift_log(), TARGETS["firm"], fit=simulator())
    assert {"trajectories", "backtest"} <= set(report.figures)
    assert "The simulator's backtest" in report.html()


def test_a_fit_serves_only_its_own_log():
    with pytest.raises(opegym.OpegymError, match="another log"):
        opegym.evaluate(drift_log()[1:], TARGETS["firm"], fit=simulator())


def test_an_unusable_device_is_named():
    with pytest.raises(opegym.OpegymError, match="device 'abacus'"):
        opegym.fit_simulator(drift_log(), device="abacus")


def test_without_pytorch_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(opegym.OpegymError, match="'neural' extra"):
        opegym.fit_simulator(drift_log())
    with pytest.raises(opegym.OpegymError, match="'neural' extra"):
        opegym.evaluate(drift_log()[:100], TARGETS["late"])
    assert opegym.evaluate(drift_log()[:100], TARGETS["firm"]).verdict == "supported"


def test_images_are_refused_by_the_simulator_alone():
    space = gym.spaces.Box(0, 255, (4, 4, 1), np.uint8)
    env = gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"),
        lambda x: np.resize(abs(x) * 50, space.shape).astype(np.uint8),
        space,
    )
    log = opegym.collect(env, "uniform", 60, seed=0)
    with pytest.raises(opegym.OpegymError, match="images"):
        opegym.evaluate(log, "uniform", method="simulator")
    assert opegym.evaluate(log, "uniform", method="wpdis").value == pytest.approx(
        log.returns().mean()
    )


def test_missing_values_are_refused():
    observation = drift_log().observation.copy()
    observation[5, 0] = np.nan
    with pytest.raises(opegym.OpegymError, match="missing values"):
        opegym.fit_simulator(dataclasses.replace(drift_log(), observation=observation))
