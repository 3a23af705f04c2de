"""Every method under every declaration, against known values. A refusal must be listed here."""

import dataclasses
import functools

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from opegym_core.files.shards import Part, ShardedLog
from opegym_evaluators.estimators.methods import METHODS
from support import assert_close, maintenance

pytestmark = pytest.mark.usefixtures("brief_training")
EPISODES, STEPS, SURE = 3000, 3, 0.999
TARGET, SLATE = [0.25, 0.75], (0, 1)
REFUSED = {
    **{(m, "unit"): "a fresh draw given those before" for m in ("adaptive", "certified")},
    **{(m, "weight"): "in the order that they came" for m in ("adaptive", "certified")},
    ("certified", "pending"): "the reward of every visit",
}
#: Right values that one check doubts, although it passes on the plain log.
DOUBTED = {
    # The test for hidden state counts rows, and so takes exact copies for a pattern.
    **{(m, "unit"): "hidden-state" for m in ("model", "weighted-model", "drl", "fqe", "simulator")},
    # What is left of the episodes is too little for these proxies.
    **{(m, d): "weak-proxy" for m in ("proximal", "decoupled") for d in ("weight", "by")},
    ("decoupled", "drop-out"): "weak-proxy",
}
NOT_POSSIBLE = {
    ("pseudo-inverse", "drop-out"),
    ("pseudo-inverse", "masks"),
    ("similar-items", "drop-out"),
    ("similar-items", "masks"),
}  # These have one step, and many actions.


@functools.cache
def problem(method):
    """Return a method's own kind of table, how to read it, a target and its value."""
    rng = np.random.default_rng(1)
    if method == "pseudo-inverse":
        first, second = rng.integers(2, size=(2, EPISODES))
        rows = pd.DataFrame({"s1": first, "s2": second, "p1": 0.5, "p2": 0.5, "observation": 0})
        rows = rows.assign(
            episode=rows.index, step=0, reward=first + 2 * second + rng.normal(size=EPISODES)
        )
        return rows, {"action": ["s1", "s2"], "propensity": ["p1", "p2"]}, SLATE, 2.0
    if method == "similar-items":
        size, item = np.linspace(0, 1, 300), rng.integers(300, size=EPISODES)
        rows = pd.DataFrame({"observation": rng.normal(size=EPISODES), "action": item, "step": 0})
        reward = size[item] * (1 + rows.observation) + rng.normal(size=EPISODES)
        rows = rows.assign(episode=rows.index, reward=reward, propensity=1 / 300)
        return rows, {"action_features": pd.DataFrame({"size": size})}, 200, size[200]
    if method == "decoupled":
        env, logger = gym.make("Decoupled-POMDP-v0", horizon=STEPS), "uniform"
    elif method in ("proximal", "proximal-history", "latent"):
        env, logger = maintenance(horizon=STEPS), opegym.StatePolicy([[0.7, 0.3], [0.4, 0.6]])
    else:
        model = opegym.TabularModel(
            start=[0.6, 0.4],
            transitions=[[[0.8, 0.2], [0.3, 0.7]], [[0.6, 0.4], [0.1, 0.9]]],
            rewards=[[0, -0.5], [1, 2]],
            reward_noise=0.3,
            horizon=STEPS,
        )
        env, logger = gym.make("Tabular-v0", model=model), [[0.6, 0.4], [0.5, 0.5]]
    log = opegym.collect(env, logger, EPISODES, seed=rng)
    rows = log.to_pandas()
    names = [
        "episode",
        "step",
        "observation",
        "action",
        "reward",
        "propensity",
        "prior_observation",
    ]
    rows, keywords = rows[rows.columns.intersection(names)], {"horizon": STEPS}
    if method == "decoupled":
        rows = rows.assign(known=log.observation[:, 0], observation=log.observation[:, 1])
        rows, keywords["observation"] = (
            rows.drop(columns="prior_observation"),
            ["known", "observation"],
        )
    return rows, keywords, TARGET, opegym.true_value(env, TARGET)


def evaluate(log, method, target=None, **options):
    if method == "simulator":
        pytest.importorskip("torch")
    options |= {"reward_range": (-30, 30)} if method == "certified" else {}
    return opegym.evaluate(log, target or problem(method)[2], method=method, level=SURE, **options)


def read(method, rows=None, **keywords):
    return opegym.read_log(
        problem(method)[0] if rows is None else rows, **problem(method)[1], **keywords
    )


@functools.cache
def plain(method):
    return evaluate(read(method), method)


def sharded(log, folder):
    for number, episodes in enumerate((slice(1000), slice(1000, None))):
        log[episodes].save(folder / f"{number}.parquet")
    return ShardedLog(folder, rows_in_part=1)


def unit(method, rows, rng, folder):
    """Three copies of an episode tell no more than one."""
    copies = [rows.assign(person=rows.episode, episode=3 * rows.episode + n) for n in range(3)]
    rows = pd.concat(copies).sort_values(["episode", "step"])
    found = evaluate(read(method, rows, unit="person"), method)
    assert found.interval.width > 0.7 * plain(method).interval.width
    return found, 1


def weight(method, rows, rng, folder):
    """Most of the episodes that went well were thrown away."""
    returns = rows.groupby("episode").reward.transform("sum")
    chance = np.where(returns > returns.median(), 0.3, 1.0)
    kept = rng.random(EPISODES)[rows.episode] < chance
    return evaluate(read(method, rows.assign(rate=1 / chance)[kept], weight="rate"), method), 1


def by(method, rows, rng, folder):
    """Every reward in the second group is doubled."""
    rich = rng.integers(2, size=EPISODES)[rows.episode]
    log = read(method, rows.assign(rich=rich, reward=rows.reward * (1 + rich)))
    return evaluate(log, method, by="rich").groups[1].value, 2


def outcome(method, rows, rng, folder):
    log = read(method, rows.assign(cost=-2 * rows.reward))
    return evaluate(log, method, outcome="cost"), -2


def guardrails(method, rows, rng, folder):
    if method == "certified":  # A guardrail has no declared range, and its result says so.
        return outcome(method, rows, rng, folder)
    if method == "simulator":
        pytest.importorskip("torch")
    log, policies = read(method, rows.assign(cost=-2 * rows.reward)), {"new": problem(method)[2]}
    found = opegym.compare(
        log, policies, method=method, level=SURE, guardrails={"cost": ("lower", 0)}
    )
    return found.guardrails["cost"]["new"].value, -2


def masks(method, rows, rng, folder):
    """The target would take a third action half of the time, but that is never allowed."""
    log = read(method, rows.assign(allowed=[[0, 1]] * len(rows)), action_mask="allowed", actions=3)
    return evaluate(log, method, target=[TARGET[0] / 2, TARGET[1] / 2, 0.5]), 1


def drop_out(method, rows, rng, folder):
    """People leave more often after one of the actions."""
    leaves = rng.random(len(rows)) < np.where(rows.action == 1, 0.3, 0.05)
    rows = rows.assign(truncated=leaves | (rows.step == STEPS - 1))
    gone = rows.groupby("episode").truncated.shift(fill_value=False).groupby(rows.episode).cummax()
    return evaluate(read(method, rows[~gone]), method), 1


def pending(method, rows, rng, folder):
    """One of the actions is slower to pay."""
    late = rng.random(len(rows)) < np.where(rows.get("action", rows.get("s2")) == 1, 0.25, 0.05)
    return evaluate(
        read(method, rows.assign(reward=rows.reward.mask(late)), pending=True), method
    ), 1


def shards(method, rows, rng, folder):
    found = evaluate(sharded(read(method), folder), method)
    assert (found.value, *found.interval) == pytest.approx(
        (plain(method).value, *plain(method).interval), rel=1e-9, nan_ok=True
    )
    return found, 1


DECLARATIONS = {
    x.__name__.replace("_", "-"): x
    for x in (unit, weight, by, outcome, guardrails, masks, drop_out, pending, shards)
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "declaration"),
    [(m, d) for m in METHODS for d in DECLARATIONS if (m, d) not in NOT_POSSIBLE],
)
def test_a_method_is_right_under_a_declaration_or_refuses_with_its_reason(
    method, declaration, tmp_path
):
    rows, _, _, truth = problem(method)
    declare = functools.partial(
        DECLARATIONS[declaration], method, rows, np.random.default_rng(2), tmp_path
    )
    if (reason := REFUSED.get((method, declaration))) is not None:
        with pytest.raises(opegym.NotApplicableError, match=reason):
            declare()
        return
    found, factor = declare()
    assert found.method == method
    assert factor * truth in found.interval
    faults, usual = (
        {x.name for x in e.checks if x.outcome != "passed"} for e in (found, plain(method))
    )
    assert faults - usual <= {DOUBTED.get((method, declaration))}
    if not METHODS[method].gives_bounds:
        assert found.interval.width < 3 * abs(factor) * plain(method).interval.width


@pytest.mark.parametrize("method", METHODS)
def test_a_method_supports_its_plain_log(method):
    expected = "unidentified" if method == "bounds" else "supported"
    assert (plain(method).verdict, problem(method)[3] in plain(method).interval) == (expected, True)


@functools.cache
def readme_log():
    return opegym.collect(maintenance(), "expert", 4000, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("declared", ["unit", "weight", "informative weight", "shards"])
def test_the_readmes_example_is_supported_and_right(declared, tmp_path):
    log, rng = readme_log(), np.random.default_rng(0)
    if declared == "unit":
        log = dataclasses.replace(log, unit=np.arange(4000) // 4)
    elif declared == "weight":
        log = dataclasses.replace(log, weight=np.ones(4000))
    elif declared == "informative weight":
        chance = np.where(log.returns() > np.median(log.returns()), 0.4, 1.0)
        kept = rng.random(4000) < chance
        log = dataclasses.replace(log[kept], weight=1 / chance[kept])
    else:
        log = sharded(log, tmp_path)
    found = opegym.evaluate(log, "never-fix")
    assert (found.verdict, found.method) == ("supported", "latent")
    assert opegym.true_value(maintenance(), "never-fix") in found.interval
    assert found.interval.width < 5


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "model", "wdr"])
def test_all_the_declarations_at_once_give_the_same_comparison_on_shards(method, tmp_path):
    rows, rng = problem("wdr")[0], np.random.default_rng(3)
    rows = rows.assign(
        person=rng.integers(900, size=EPISODES)[rows.episode],
        rate=rng.uniform(1, 2, EPISODES)[rows.episode],
        age=rng.normal(size=EPISODES)[rows.episode],
        cost=rows.action + rng.normal(size=len(rows)),
        truncated=(rng.random(len(rows)) < 0.1) | (rows.step == STEPS - 1),
    )
    gone = rows.groupby("episode").truncated.shift(fill_value=False).groupby(rows.episode).cummax()
    log = read("wdr", rows[~gone], unit="person", weight="rate")
    asked = {"method": method, "by": "age", "guardrails": {"cost": ("lower", 0.1)}}
    in_memory, on_shards = (
        opegym.compare(x, {"new": TARGET}, **asked) for x in (log, sharded(log, tmp_path))
    )
    assert_close(on_shards.to_dict(), in_memory.to_dict(), 1e-6)  # An optimiser fits the drop-out.
    assert problem("wdr")[3] in in_memory.estimates["new"].interval
    assert in_memory.guardrails["cost"]["new"].status == "broken"


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("kind", ["clean", "confounded", "learner", "features"])
def test_auto_reads_shards_at_most_five_times(kind, recorded, tmp_path, monkeypatch):
    env, logger, target = {
        "clean": (gym.make("Nonstationary-MDP-v0"), "uniform", "optimal"),
        "confounded": (maintenance(), "expert", "never-fix"),
        "learner": (gym.make("Nonstationary-MDP-v0"), "sarsa", "optimal"),
        "features": (gym.make("CartPole-v1", max_episode_steps=4), "uniform", [0.4, 0.6]),
    }[kind]
    log = opegym.collect(env, logger, 2000, seed=0)
    shards = sharded(log if recorded else dataclasses.replace(log, propensity=None), tmp_path)
    loads, load = [], Part.load
    monkeypatch.setattr(Part, "load", lambda part: loads.append(part.first_episode) or load(part))
    opegym.evaluate(shards, target)
    assert 0 < loads.count(1000) <= 5
