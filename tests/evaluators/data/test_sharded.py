"""One log in memory, in shards and on a cluster gives one answer."""

import dataclasses
import functools

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pytest

import opegym
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.data.dataset import MOST_TERMS
from support import (
    FIX_IF_HOT,
    SecondHot,
    assert_close,
    codes,
    maintenance,
    random_mdp,
    random_table,
    slate_log,
)

WEIGHTED = ["is", "pdis", "wis", "wpdis"]
MERGING = [*WEIGHTED, "dr", "wdr", "model", "adaptive", "proximal", "proximal-history", "decoupled"]


@functools.cache
def problem(name):
    rng = np.random.default_rng(0)
    env, logger, target, oracle = {
        "hidden": (maintenance(horizon=5), "expert", FIX_IF_HOT, False),
        "hidden, with propensities": (maintenance(horizon=5), "expert", "never-fix", True),
        "memory": (maintenance(horizon=4), "uniform", SecondHot(), False),
        "decoupled": (gym.make("Decoupled-POMDP-v0"), "clinician", "always-treat", False),
        "learner": (gym.make("Nonstationary-MDP-v0"), "ucb-vi", "uniform", False),
        "unequal": (random_mdp(rng, 4, 3, 12), "uniform", random_table(rng, 4, 3), False),
        "no overlap": (random_mdp(rng, 4, 3, 4), [0.5, 0.5, 0], [0.2, 0.2, 0.6], False),
    }[name]
    return opegym.collect(env, logger, 900, seed=0, oracle=oracle), target


def sharded(log, folder, cuts=(1, 250, 610)):
    edges = [0, *cuts, len(log)]
    for number, first in enumerate(edges[:-1]):
        log[first : edges[number + 1]].save(folder / f"{number}.parquet")
    return ShardedLog(folder, rows_in_part=1)


def outcome(log, target, **options):
    try:
        return opegym.evaluate(log, target, **options).to_dict()
    except opegym.OpegymError as refusal:
        return str(refusal)


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [1, 0.8])
@pytest.mark.parametrize(
    "name",
    [
        "hidden",
        "hidden, with propensities",
        "memory",
        "decoupled",
        "learner",
        "unequal",
        "no overlap",
    ],
)
def test_shards_give_the_same_estimates_checks_and_refusals(tmp_path, name, gamma):
    log, target = problem(name)
    shards = sharded(log, tmp_path)
    assert len(shards.parts) == 4
    for method in MERGING:
        assert_close(
            *(
                outcome(
                    x,
                    target,
                    method=method,
                    gamma=gamma,
                )
                for x in (log, shards)
            )
        )


@pytest.mark.parametrize(
    "options", [{"clip": 2}, {"pool": False}, {"propensity": "estimated"}, {"folds": 1}]
)
def test_shards_take_the_same_options(tmp_path, options):
    log, target = problem("unequal")
    shards = sharded(log, tmp_path)
    assert_close(*(outcome(x, target, method="wdr", **options) for x in (log, shards)))


def test_more_episodes_than_terms_and_an_unfinished_one(tmp_path):
    log = opegym.collect(random_mdp(np.random.default_rng(1)), "uniform", MOST_TERMS + 5000, seed=0)
    log = dataclasses.replace(log, terminated=log.terminated & (np.arange(len(log)) != 7))
    shards = sharded(log, tmp_path, (9000, 21_000))
    for method in ("wis", "wdr", "model"):
        assert_close(*(outcome(x, [0.3, 0.7], method=method) for x in (log, shards)))
    returns = log.returns()
    error = opegym.evaluate(shards, "uniform", method="pdis").diagnostics["standard_error"]
    assert error == pytest.approx(returns.std() / len(returns) ** 0.5, rel=0.03)


@pytest.mark.slow
def test_auto_compare_and_the_report_work_on_shards(tmp_path):
    log, target = problem("unequal")
    shards, policies = sharded(log, tmp_path), {"ours": target, "first": [0.8, 0.1, 0.1]}
    assert_close(*(opegym.compare(x, policies).to_dict() for x in (log, shards)))
    opegym.report(shards, policies=policies).save(tmp_path / "page.html")
    assert "ours" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_auto_on_shards_finds_hidden_state(tmp_path):
    env = maintenance()
    covered = 0
    for seed in range(10):
        (folder := tmp_path / str(seed)).mkdir()
        shards = sharded(opegym.collect(env, "expert", 5000, seed=seed), folder)
        estimate = opegym.evaluate(shards, "never-fix")
        assert estimate.method == "latent"
        truth = opegym.true_value(env, "never-fix")
        covered += estimate.verdict == "supported" and truth in estimate.interval
    assert covered >= 8
    assert "hidden-state" in codes(opegym.evaluate(shards, "never-fix", method="model"))


@pytest.mark.slow
def test_feature_logs_are_weighted_shard_by_shard(tmp_path):
    log = opegym.collect(gym.make("CartPole-v1"), "uniform", 300, seed=0)
    shards = sharded(log, tmp_path, (100, 150))
    for method in WEIGHTED:
        assert_close(*(outcome(x, [0.45, 0.55], method=method) for x in (log, shards)))
    assert opegym.evaluate(shards, [0.45, 0.55]).method == "wdr"


@pytest.mark.slow
def test_a_cluster_gives_the_same_results(tmp_path, scheduler, cli):
    log, target = problem("hidden, with propensities")
    shards = sharded(log, tmp_path)
    for method in ("wpdis", "dr", "model", "proximal", "proximal-history"):
        here = outcome(log, target, method=method)
        assert_close(here, outcome(shards, target, method=method, scheduler=scheduler))
    common = ("evaluate", tmp_path, "--policy", target, "--method", "wpdis")
    assert cli(*common, "--scheduler", scheduler).out == cli(*common).out != ""


def test_a_given_q_enters_the_doubly_robust_formula():
    rng = np.random.default_rng(0)
    log = opegym.collect(random_mdp(rng), "uniform", 50, seed=0)
    target, q, values = random_table(rng, 3, 2), rng.normal(size=(3, 2)), []
    for _, steps in log.to_pandas().groupby("episode"):
        value = 0
        for row in steps[::-1].itertuples():
            s, a = row.observation, row.action
            value = target[s] @ q[s] + target[s, a] / 0.5 * (row.reward + 0.9 * value - q[s, a])
        values.append(value)
    estimate = opegym.evaluate(log, target, method="dr", gamma=0.9, q=q)
    assert estimate.value == pytest.approx(np.mean(values), abs=1e-12)
    with pytest.raises(opegym.OpegymError, match="q must have shape"):
        opegym.evaluate(log, target, method="dr", q=q.T)


def test_the_bootstrap_refuses_a_log_that_is_larger_than_the_subsample(tmp_path, monkeypatch):
    monkeypatch.setattr("opegym_evaluators.data.shards.MOST_STEPS", 1000)
    shards = sharded(problem("hidden")[0], tmp_path)
    with pytest.raises(opegym.OpegymError, match=r"whole log in memory.*read_log"):
        opegym.evaluate(shards, FIX_IF_HOT, method="wpdis", interval="bootstrap")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["wpdis", "wdr", "model", "latent", "bounds"])
def test_a_log_beyond_the_subsample_is_as_sure_as_its_checks_allow(method, tmp_path, monkeypatch):
    """Recorded propensities are checked on every row, and the other premises on the subsample."""
    monkeypatch.setattr("opegym_evaluators.data.shards.MOST_STEPS", 6000)
    env, target = random_mdp(np.random.default_rng(0), ends=False), [0.3, 0.7]
    log = opegym.collect(env, "uniform", 6000, seed=0)
    whole, found = (
        opegym.evaluate(x, target, method=method) for x in (log, sharded(log, tmp_path))
    )
    assert (found.verdict, found.diagnostics["episodes"]) == (whole.verdict, 6000)
    assert opegym.true_value(env, target) in found.interval
    if method in ("wpdis", "wdr", "model"):
        assert found.value == pytest.approx(whole.value, rel=1e-9)
        wider = np.sqrt(log.steps / found.diagnostics["fitted_steps"]) if method == "model" else 1
        assert found.interval.width == pytest.approx(wider * whole.interval.width, rel=0.02)


def test_a_gain_beyond_the_subsample_is_no_surer_than_in_memory(tmp_path, monkeypatch):
    """The target earns half of what the logger does, so twice its influence cancels the logger's."""
    monkeypatch.setattr("opegym_evaluators.data.shards.MOST_STEPS", 2000)
    rng = np.random.default_rng(0)
    state, action = rng.integers(2, size=(2, 8000))
    reward = (1 + 2 * action) * (5 * state + 0.1 * rng.normal(size=8000))
    log = opegym.read_log({"observation": state, "action": action, "reward": reward})
    whole, found = (
        opegym.compare(x, {"a": 0}, method="wdr").gain("a") for x in (log, sharded(log, tmp_path))
    )
    assert found.interval.width == pytest.approx(2 * whole.interval.width, rel=0.1)


def test_an_event_that_the_subsample_lacks_is_allowed_for(tmp_path, monkeypatch):
    monkeypatch.setattr("opegym_evaluators.data.shards.MOST_STEPS", 500)
    slots = np.random.default_rng(0).integers(2, size=(2, 20_000))
    log = slate_log(np.random.default_rng(0), items=slots)
    log = dataclasses.replace(log, reward=1.0 * (np.arange(20_000) % 2500 == 7))
    found = opegym.evaluate(sharded(log, tmp_path), (0, 1))
    assert found.value == 0
    assert 1 / 2500 in found.interval


def test_large_rewards_and_rare_labels_that_the_subsample_lacks_still_count(tmp_path, monkeypatch):
    monkeypatch.setattr("opegym_evaluators.data.shards.MOST_STEPS", 500)
    log, rare = slate_log(np.random.default_rng(0), rows=20_000), np.arange(20_000) % 2500 == 7
    log = dataclasses.replace(log, reward=log.reward + 2500 * rare, extras=pa.table({"rare": rare}))
    shards = sharded(log, tmp_path)
    found = opegym.evaluate(shards, (0, 1), by="rare")
    assert found.value == pytest.approx(2, abs=0.3)
    assert 3 in found.interval
    assert {label: group.share for label, group in found.groups.items()} == {
        False: 0.9996,
        True: 0.0004,
    }
    with pytest.raises(opegym.OpegymError, match="whole log in memory"):
        opegym.return_distribution(shards, (0, 1))
