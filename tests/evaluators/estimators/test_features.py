import dataclasses

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    SplineTransformer,
    StandardScaler,
)
from sklearn.tree import DecisionTreeRegressor

import opegym
from opegym.studies.problems import feature_log
from opegym_core.files.shards import ShardedLog
from support import assert_mean_near, codes, public_data, random_mdp, random_table


class Drift(gym.Env):
    """x' = 0.8x + a/2 + noise, paying −x². Actions are ±1, or anything between."""

    observation_space = gym.spaces.Box(-99, 99, (1,), np.float64)

    def __init__(self, continuous=False):
        self.continuous = continuous
        self.action_space = (
            gym.spaces.Box(-1, 1, (1,), np.float64) if continuous else gym.spaces.Discrete(2)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=1) * 0.5
        return self.x, {}

    def step(self, action):
        self.x = (
            0.8 * self.x
            + (action if self.continuous else 2 * action - 1) / 2
            + 0.2 * self.np_random.normal()
        )
        return self.x, -float(self.x[0] ** 2), False, False, {}


def drift(steps, continuous=False):
    return gym.wrappers.TimeLimit(Drift(continuous), steps)


def steer(x):
    return [0.7, 0.3] if x[0] > 0 else [0.3, 0.7]


@pytest.mark.parametrize("pool", [False, True])
def test_fqe_on_tables_equals_the_model(pool):
    rng = np.random.default_rng(0)
    env, target = random_mdp(rng, reward_noise=0), random_table(rng, 3, 2)
    log, options = opegym.collect(env, "uniform", 600, seed=0), {"pool": pool, "gamma": 0.9}
    value = opegym.evaluate(log, target, method="model", **options).value
    assert opegym.evaluate(log, target, method="fqe", **options).value == value
    assert opegym.evaluate(
        log, target, method="fqe", q_model=DecisionTreeRegressor(), **options
    ).value == pytest.approx(value)


@pytest.mark.parametrize("method", ["dr", "wis", "fqe"])
@pytest.mark.slow
def test_one_step_intervals_cover_with_fitted_models(method):
    found = [feature_log(np.random.default_rng(seed), 1500) for seed in range(20)]
    estimates = [opegym.evaluate(log, "treat", method=method) for log, _ in found]
    assert sum(found[0][1] in estimate.interval for estimate in estimates) >= 17
    assert sum(estimate.verdict == "supported" for estimate in estimates) >= 17
    assert np.mean([estimate.interval.width for estimate in estimates]) < 0.7


@pytest.mark.slow
def test_dr_is_unbiased_when_either_model_is_wrong():
    table = opegym.study("features", replications=15, workers=1).table
    for models in ("wrong outcome", "wrong propensity"):
        assert_mean_near(table.error[table.models == models], 0, sigmas=3.5)
    assert table.error[table.models == "both wrong"].mean() > 0.3


@pytest.mark.parametrize("propensity", [None, 1.0])
def test_a_deterministic_logger_on_features_gives_only_bounds(propensity):
    log, _ = feature_log(np.random.default_rng(0), 2000)
    ones = propensity and np.ones(2000)
    assert "wrong-propensities" in codes(
        opegym.evaluate(dataclasses.replace(log, propensity=np.ones(2000)), "treat")
    )
    rigid = dataclasses.replace(
        log, action=(log.observation[:, 0] > 0).astype(int), propensity=ones
    )
    assert opegym.evaluate(rigid, "treat").verdict == "unidentified"


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "episodes"), [(3, 1500), (30, 200)])
def test_many_steps_against_monte_carlo(steps, episodes):
    env = drift(steps)
    truth = opegym.collect(env, steer, 30_000 // steps, seed=1).returns().mean()
    log = opegym.collect(env, "uniform", episodes, seed=0)
    assert opegym.evaluate(log, steer, method="fqe").value == pytest.approx(truth, rel=0.1)
    automatic = opegym.evaluate(log, steer)
    assert automatic.verdict == "supported" or steps == 30
    assert automatic.value == pytest.approx(truth, rel=0.2)


@pytest.mark.slow
def test_a_deterministic_continuous_target():
    env, policy = drift(5, continuous=True), lambda x: np.clip(-x, -1, 1)
    log, truth = (
        opegym.collect(env, "uniform", 2000, seed=0),
        opegym.collect(env, policy, 3000, seed=1).returns().mean(),
    )
    splines = make_pipeline(
        SplineTransformer(),
        FunctionTransformer(lambda x: (x[:, :7, None] * x[:, None, 7:]).reshape(len(x), -1)),
        LinearRegression(),
    )
    for options in (
        {"method": "fqe"},
        {"q_model": splines},
    ):  # Left alone, auto takes the simulator.
        estimate = opegym.evaluate(log, policy, **options)
        assert (estimate.method, estimate.value) == ("fqe", pytest.approx(truth, abs=0.06))
    with pytest.raises(opegym.OpegymError, match="Use 'drl' or 'simulator'"):
        opegym.evaluate(log, policy, method="pdis")


@pytest.mark.parametrize("model", [None, LinearRegression()])
def test_divergence_is_detected(model):
    """Q is linear in the logged actions, and the target's are fifty times as large."""
    log = opegym.collect(drift(40, continuous=True), "uniform", 40, seed=0)
    estimate = opegym.evaluate(log, lambda x: 50 * x, method="fqe", q_model=model)
    assert (estimate.verdict, estimate.warnings[0].code) == ("doubtful", "diverged")


@pytest.mark.parametrize("name", ["Blackjack-v1", "MountainCar-v0"])
def test_gymnasium_spaces_as_features(name):
    env = gym.make(name, max_episode_steps=5)
    env = gym.wrappers.TimeAwareObservation(env, flatten=False)
    log = opegym.collect(env, "uniform", 300, seed=0)
    estimate = opegym.evaluate(
        log, "uniform", method="fqe", q_model=DecisionTreeRegressor(min_samples_leaf=20)
    )
    assert estimate.value == pytest.approx(log.returns().mean(), abs=0.2)


def two_visits(people=500, seed=0):
    """The second x is the first reward. Always treating earns 1, and then 2."""
    rng = np.random.default_rng(seed)
    x, steps = rng.normal(size=people), []
    for step in range(2):
        action = rng.integers(2, size=people)
        reward = x + action + rng.normal(size=people)
        steps.append(pd.DataFrame({"x": x, "action": action, "reward": reward, "step": step}))
        x = reward
    table = pd.concat(steps).rename_axis("episode").reset_index()
    table = table.assign(propensity=0.5, terminated=table.step == 1, truncated=False, one=1)
    return table.assign(person=table.episode).sort_values(["episode", "step"], ignore_index=True)


def fqe(table, model, **keywords):
    log = opegym.read_log(table, observation="x", horizon=2, **keywords)
    return opegym.evaluate(log, 1, method="fqe", q_model=model)


@pytest.mark.slow
@pytest.mark.parametrize("declared", [{"weight": "one"}, {"unit": "person"}])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "fqe"},
        {"method": "fqe", "q_model": KNeighborsRegressor()},
        {"method": "wdr", "propensity": "estimated"},
    ],
)
def test_even_weights_and_a_unit_for_each_episode_change_nothing(declared, options):
    logs = (opegym.read_log(two_visits(), observation="x", **each) for each in ({}, declared))
    plain, found = (opegym.evaluate(log, 1, **options) for log in logs)
    assert (found.value, *found.interval) == pytest.approx((plain.value, *plain.interval))


@pytest.mark.slow
@pytest.mark.parametrize("model", [None, LinearRegression()])
@pytest.mark.parametrize("loss", ["weight", "drop-out", "pending"])
def test_fqe_allows_for_rows_that_are_lost_by_their_outcome_or_features(loss, model):
    table, keywords = two_visits(4000), {}
    first = table[table.step == 0].set_index("episode")
    chance = 0.3 + 0.7 * expit(2 * (first.x if loss == "pending" else first.reward))
    kept = (np.random.default_rng(1).random(4000) < chance)[table.episode].to_numpy()
    if loss == "weight":
        table = table.assign(stands_for=1 / chance[table.episode].to_numpy())[kept]
        keywords = {"weight": "stands_for"}
    elif loss == "drop-out":
        table = table.assign(truncated=~kept)[kept | (table.step == 0)]
    else:
        table, keywords = (
            table.assign(reward=table.reward.where(kept | (table.step == 0))),
            {"pending": True},
        )
    found = fqe(table, model, **keywords)
    assert found.value == pytest.approx(3, abs=0.17)
    assert 3 in found.interval


def test_fqe_counts_a_unit_once():
    table = two_visits()
    copies = pd.concat([table.assign(episode=table.episode + 500 * copy) for copy in range(4)])
    alone, repeated = fqe(table, LinearRegression()), fqe(copies, LinearRegression(), unit="person")
    assert repeated.value == pytest.approx(alone.value)
    assert repeated.interval.width == pytest.approx(alone.interval.width, rel=0.1)


def test_fqe_follows_a_target_that_obeys_masks():
    """Nobody may be treated where x < 0, and the uniform target treats half of the rest."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    action = rng.integers(2, size=3000) * (x > 0)
    table = {"x": x, "action": action, "reward": x + 4 * action, "may_0": x < 99, "may_1": x > 0}
    log = opegym.read_log(table, observation="x", action_mask=["may_0", "may_1"])
    found = opegym.evaluate(log, "uniform", method="fqe")
    assert found.value == pytest.approx(np.mean(x + 2 * (x > 0)), abs=0.01)


@pytest.mark.parametrize("model", [None, LinearRegression()])
def test_fqe_on_shards_is_that_of_memory(tmp_path, model):
    log = opegym.read_log(two_visits(), observation="x", unit="person")
    for number in range(2):
        log[250 * number : 250 * (number + 1)].save(tmp_path / f"{number}.parquet")
    both = (log, ShardedLog(tmp_path, rows_in_part=1))
    whole, found = (opegym.evaluate(x, 1, method="fqe", q_model=model) for x in both)
    assert (found.value, *found.interval) == pytest.approx((whole.value, *whole.interval))


@pytest.mark.slow
def test_risk_agrees_with_monte_carlo():
    env = gym.make("Nonstationary-MDP-v0", horizon=4)
    returns = np.sort(opegym.collect(env, "optimal", 400_000, seed=1).returns())
    found = opegym.return_distribution(
        opegym.collect(env, "uniform", 40_000, seed=0), "optimal", level=0.999
    )
    for share in (0.1, 0.5, 0.9):
        for estimate, truth in (
            (found.quantile(share), np.quantile(returns, share)),
            (found.cvar(share), returns[: int(share * len(returns))].mean()),
            (found.cdf(np.quantile(returns, share)), share),
        ):
            assert (
                estimate.verdict,
                truth in estimate.interval,
                estimate.interval.width < 0.3,
            ) == ("supported", True, True)
    assert found.cvar(1).value == pytest.approx(found.mean.value)
    assert opegym.episodes_needed(found.cvar(0.1), width=1e-3).status == "unknown"
    assert "thin-tail" in codes(found.cvar(0.001))


@pytest.mark.slow
def test_nhefs():
    kinds, amounts = (
        ["sex", "race", "education", "exercise", "active"],
        ["age", "smokeintensity", "smokeyrs", "wt71"],
    )
    log = opegym.read_log(
        public_data("nhefs/nhefs_complete.csv"),
        action="qsmk",
        reward="wt82_71",
        observation=kinds + amounts,
    )
    squares = make_pipeline(StandardScaler(), FunctionTransformer(lambda x: np.hstack([x, x**2])))
    textbook = make_pipeline(
        make_column_transformer((OneHotEncoder(drop="first"), kinds), (squares, amounts)),
        LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12),
    )

    def effect(**options):
        return (
            opegym.evaluate(log, [0, 1], **options).value
            - opegym.evaluate(log, [1, 0], **options).value
        )

    assert effect(method="wis", propensity_model=textbook, folds=1) == pytest.approx(
        3.440535, abs=1e-6
    )
    assert effect(method="dr") == pytest.approx(3.440535, abs=0.53)


@pytest.mark.slow
def test_icu_sepsis():
    tables = np.load(public_data("icu_sepsis/dynamics.npz"))
    moves, clinicians = tables["tx_mat"], tables["expert_policy"]
    clinicians[713:] = 1 / 25
    model = opegym.TabularModel(
        start=tables["d_0"], transitions=moves, rewards=tables["r_mat"], terminal=[713, 714, 715]
    )
    env, rewards = gym.make("Tabular-v0", model=model), model.mean_rewards[0]
    steps = np.einsum("sa,san->sn", clinicians, moves) * ~model.terminal
    q = rewards + moves @ (
        np.linalg.solve(np.eye(716) - steps, (clinicians * rewards).sum(axis=1)) * ~model.terminal
    )
    improved = (clinicians + np.eye(25)[np.where(clinicians >= 0.05, q, -1).argmax(axis=1)]) / 2
    assert [opegym.true_value(env, p) for p in ("uniform", clinicians, improved)] == pytest.approx(
        [0.780071, 0.781845, 0.822725], abs=1e-6
    )
    errors = []
    for seed in range(4):
        frame = opegym.collect(env, clinicians, 20_000, seed=seed).to_pandas()
        log = opegym.read_log(pd.DataFrame(frame), observations=716, actions=25)
        errors.append(opegym.evaluate(log, improved).value - 0.822725)
    assert np.sqrt(np.mean(np.square(errors))) <= 0.006
    assert opegym.evaluate(log, "uniform").verdict != "supported"
