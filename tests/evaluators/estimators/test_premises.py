"""A guarantee takes nothing from the log's silence: not the horizon, the states or the endings."""

import dataclasses
import itertools
import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import special

import opegym
from opegym.api import estimands
from opegym_evaluators.inference import concentration
from opegym_evaluators.inference.certified import pointwise_bound, uniform_bound
from opegym_evaluators.nuisance.per_step import PerStepModel
from support import log_of, random_mdp

BOUNDS = [
    {"method": "certified"},
    {"method": "bounds"},
    {"method": "bounds", "odds_ratio": 1.5, "confounder": "memoryless"},
]


def mentions(estimate, words):
    return any(words in assumption for assumption in estimate.assumptions)


@pytest.mark.parametrize("options", BOUNDS)
@pytest.mark.parametrize("sign", [1, -1])
def test_an_untried_action_may_end_the_episode(options, sign):
    log = log_of([[(0, 0, 4.0 * sign, None)] * 3] * 200, horizon=3, actions=2, observations=1)
    rewards = tuple(sorted((3 * sign, 4 * sign)))
    found = opegym.evaluate(log, 1, reward_range=rewards, **options)
    assert found.interval == pytest.approx(sorted((3 * sign, 12 * sign)))


def test_certified_allows_for_an_ending_too_rare_to_be_seen():
    log = log_of([[(0, 0, 100.0, None)] * 4] * 100, horizon=4, reward_range=(100, 100.1))
    found = opegym.evaluate(log, "uniform", method="certified")
    assert 300 < found.interval.low < 100 * sum(0.997**step for step in range(4))


@pytest.mark.parametrize("options", BOUNDS)
def test_an_untried_action_may_lead_to_a_state_that_the_log_lacks(options):
    episodes, keywords = [[(0, 0, 0.0, None)] * 4] * 3000, {"actions": 2, "reward_range": (-1, 0)}
    target = np.eye(2)[[1, 0, 0, 0]][:, None]
    inferred, declared = (
        opegym.evaluate(log_of(episodes, horizon=4, observations=x, **keywords), target, **options)
        for x in (None, 1)
    )
    assert inferred.interval.low == pytest.approx(-4)
    if options != {"method": "bounds"}:
        assert -1.5 < declared.interval.low <= -1
    if options == {"method": "certified"}:
        assert [mentions(x, "only observations") for x in (inferred, declared)] == [True, False]


@pytest.mark.parametrize("observations", [None, 2])
def test_a_file_remembers_whether_its_observations_were_declared(observations, tmp_path):
    log = log_of([[(0, 0, 0.0, None)], [(1, 1, 1.0, None)]], observations=observations)
    log.save(tmp_path / "log.parquet")
    assert opegym.read_log(tmp_path / "log.parquet").info.observations_declared == bool(
        observations
    )
    table = log.to_arrow()
    info = json.loads(table.schema.metadata[b"opegym"])
    del info["observations_declared"]
    without_the_key = opegym.read_log(table.replace_schema_metadata({b"opegym": json.dumps(info)}))
    assert not without_the_key.info.observations_declared


def test_a_horizon_from_the_log_is_listed_or_refused():
    episodes = [[(0, 0, 1.0, None), (0, 1, 1.0, None)]] * 300
    log, logger = log_of(episodes, reward_range=(0, 1)), np.eye(2)[:, None]
    for method in ("certified", "bounds"):
        assert mentions(opegym.evaluate(log, logger, method=method), "longest in the log, 2 steps")
    with pytest.raises(opegym.OpegymError, match="horizon="):
        opegym.evaluate(log, 0, method="certified")
    timed_out = dataclasses.replace(log, truncated=log.terminated)
    assert mentions(opegym.evaluate(timed_out, 0, method="certified"), "outlasts")
    declared = opegym.read_log(log, horizon=2)
    assert not mentions(opegym.evaluate(declared, 0, method="certified"), "outlasts")


def fading():
    """Two states pay differently, and a third ends the episode."""
    moves = np.array([[0.5, 0.2, 0.3], [0.1, 0.8, 0.1], [0, 0, 1]])[:, None].repeat(2, axis=1)
    rewards = [[0.2, 0.4], [1, 0.8], [0, 0]]
    model = opegym.TabularModel(
        start=[0.7, 0.3, 0], transitions=moves, rewards=rewards, terminal=[2], horizon=4
    )
    return gym.make("Tabular-v0", model=model)


def cut_short(log, kept):
    """Keep some rows of each episode, as a table without next observations would."""
    rows = log.to_arrow().filter(kept).drop_columns("next_observation")
    return opegym.read_log(rows)


def censored(episodes, seed):
    log = opegym.collect(fading(), "uniform", episodes, seed=seed)
    return cut_short(
        log, np.random.default_rng(seed).integers(1, 5, episodes)[log.episode] > log.step
    )


@pytest.mark.parametrize(
    "options", [*BOUNDS, {"method": "bounds", "odds_ratio": 1}, {"method": "model"}]
)
def test_cut_episodes_do_not_pass_for_short_ones(options):
    found = opegym.evaluate(censored(6000, 0), [0.3, 0.7], reward_range=(0, 1), **options)
    assert opegym.true_value(fading(), [0.3, 0.7]) in found.interval
    assert found.interval.width < 3


@pytest.mark.slow
@pytest.mark.parametrize("pool", [True, False])
def test_the_model_of_cut_episodes_has_the_right_mean_and_standard_error(pool):
    truth = opegym.true_value(fading(), "uniform")
    found = [
        opegym.evaluate(censored(500, seed), "uniform", method="model", pool=pool)
        for seed in range(80)
    ]
    errors = np.array([(x.value - truth) / x.diagnostics["standard_error"] for x in found])
    assert (errors.mean(), errors.std()) == pytest.approx((0, 1), abs=0.25)


def test_each_certified_bound_holds_if_cuts_depend_on_the_missing_state():
    log = opegym.collect(fading(), "uniform", 20_000, seed=0)
    rich = np.add.accumulate((log.observation == 1) & (log.step > 0))
    log = cut_short(log, rich == rich[log.first_rows][log.episode])
    model = PerStepModel(estimands(log, {"": "uniform"}, {"reward_range": (0, 1)})[""])
    truth = opegym.true_value(fading(), "uniform")
    assert model.value < truth - 0.2
    assert truth in uniform_bound(model, 0.05)
    assert truth in pointwise_bound(model, 0.05)


def test_a_guess_of_the_best_outcome_bounds_every_completion():
    known, values = np.array([5, 1, 3]), np.array([0.2, 1.0, 0.0])
    missing = np.array([x for x in itertools.product(range(7), repeat=3) if sum(x) == 6])
    guess = concentration.greatest_mean(np.array([[5, 7, 3]]), values, 0.05, guessed=True)
    assert (concentration.greatest_mean(known + missing, values, 0.05) <= guess).all()
    counts = np.array([x for x in itertools.product(range(16), repeat=3) if sum(x) == 15])
    regret = special.xlogy(counts, counts / 15).sum(axis=1) - concentration.log_mixture(counts)
    assert counts[regret.argmax()].max() == 15


def test_the_persistent_bound_gives_an_untried_action_its_whole_range():
    common = [[(0, action, 0.5, None)] for action in (0, 1)] * 498
    log = log_of(common + [[(1, 0, 0.5, None)]] * 4, horizon=1, reward_range=(0, 1))
    found = opegym.evaluate(log, 1, method="bounds", odds_ratio=1)
    assert found.diagnostics["persistent_bound"] == pytest.approx((0.498, 0.502))


@pytest.mark.parametrize("confounder", ["persistent", "memoryless"])
def test_a_few_like_rewards_leave_a_bound_wide(confounder):
    """Six heads in a row are no surprise if the chance of one is 0.7."""
    frame = pd.DataFrame({"action": np.arange(200) < 6, "reward": 1.0}).astype({"action": int})
    log = opegym.read_log(frame, horizon=1, reward_range=(0, 1))
    found = opegym.evaluate(log, 1, method="bounds", odds_ratio=1.2, confounder=confounder)
    assert 0.2 < found.interval.low < 0.025 ** (1 / 6)


@pytest.mark.parametrize("seed", range(3))
def test_explorations_value_is_the_papers_estimate_on_a_sparse_log(seed):
    env = random_mdp(np.random.default_rng(seed), states=6, horizon=5)
    log = opegym.collect(env, "uniform", 25, seed=seed)
    found = opegym.exploration(log, "uniform")
    papers = opegym.evaluate(log, "uniform", method="model", pool=False, unvisited="zero")
    assert 0 < found.unvisited_mass <= 1
    assert found.value == pytest.approx(papers.value)


def test_explorations_value_is_a_possible_return():
    log = log_of([[(0, 0, -3.0, None)] * 2] * 5, actions=2, horizon=2, reward_range=(-3, -1))
    assert opegym.exploration(log, 1).value == -1
