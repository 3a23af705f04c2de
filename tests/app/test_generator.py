"""The generator's problems are reproducible, and their truths and kinds are right."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import api
from opegym.studies import trust
from opegym.studies.generator import FAMILIES
from opegym.studies.generator.answerability import classify, weights_second_moment
from opegym.studies.generator.noise import Noise
from opegym.studies.generator.policies import Logger, draw_target
from opegym.studies.generator.random_worlds import (
    prize_world,
    random_world,
    treatment_world,
    with_features,
    with_labels,
    with_tip,
)
from opegym.studies.generator.sequential import simulate
from opegym.studies.generator.world_oracle import best_value
from opegym_core.data import spaces
from opegym_core.policies.base import BasePolicy

WORLDS = [name for name, x in FAMILIES.items() if x.source in ("development", "held-out")]
PEOPLE = [name for name, x in FAMILIES.items() if x.source == "tables"]


def draw(family, seed):
    return FAMILIES[family].draw(np.random.default_rng(seed))


def assert_mean(samples, expected):
    error = np.std(samples) / np.sqrt(len(samples))
    assert np.mean(samples) == pytest.approx(expected, abs=4 * error + 1e-9)


def uniform_logger(world, **traits):
    shape = (*world.emissions.shape, world.actions)
    return Logger(np.full(shape, 1 / world.actions), exploration=1.0, **traits)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_seed_decides_the_problem(family):
    one, same, other = (draw(family, seed) for seed in (0, 0, 1))
    assert one.table.rows.equals(same.table.rows)
    assert one.table.declared == same.table.declared
    assert (one.truth, one.kind, one.traits) == (same.truth, same.kind, same.traits)
    assert one.truth != other.truth
    assert family not in WORLDS or 5000 <= one.log.steps <= 30_000


@pytest.mark.slow
@pytest.mark.parametrize("family", WORLDS)
def test_weights_on_the_log_find_the_truth(family):
    """This ties the truth to the log, its propensities and the target as a user gets them."""
    problem = next(
        problem
        for problem in (draw(family, seed) for seed in range(100))
        if problem.traits["propensities"]
        and problem.traits["effective_rewards"] > 200
        and (problem.traits["route"] == "weights" or problem.traits["horizon"] <= 4)
    )
    found = opegym.evaluate(
        problem.log, problem.target, method="pdis", propensity="recorded", level=0.9999
    )
    assert problem.truth in found.interval


@pytest.mark.slow
@pytest.mark.parametrize("family", PEOPLE)
@pytest.mark.parametrize("seed", range(3))
def test_a_table_about_people_is_answered(family, seed):
    problem = draw(family, seed)
    found = opegym.evaluate(problem.log, problem.target, level=0.999)
    assert found.verdict == "supported"
    assert problem.truth in found.interval


@pytest.mark.parametrize("seed", range(18))
def test_exact_values_match_rollouts(seed):
    rng = np.random.default_rng(seed)
    world, _ = random_world(rng, n_observed=(1, 12)[seed % 2], hidden=3, actions=3, horizon=5)
    world, _ = (with_features if seed % 3 == 0 else with_labels)(rng, world)
    world = with_tip(rng, world) if seed % 3 == 1 else world
    target, _ = draw_target(rng, world, world.optimal_q())
    steps, _ = simulate(world, Logger(world.by_state(target), exploration=0.0), 20_000, rng)
    assert_mean(steps.groupby("episode").reward.sum(), world.value(target))


@pytest.mark.parametrize("seed", range(6))
def test_exact_values_of_classic_worlds_match_rollouts(seed):
    rng = np.random.default_rng(seed)
    world, _ = prize_world(rng) if seed % 2 else treatment_world(rng, 6, 2, 5)
    assert world.chances.sum(axis=2) == pytest.approx(1)
    world, _ = with_labels(rng, world)
    logger = uniform_logger(world)
    steps, _ = simulate(world, logger, 20_000, rng)
    target = logger.table[:: world.hidden]
    assert_mean(steps.groupby("episode").reward.sum(), world.value(target))


@pytest.mark.parametrize("seed", range(4))
def test_exact_moments_of_weights_match_rollouts(seed):
    rng = np.random.default_rng(seed)
    world, _ = with_labels(rng, random_world(rng, n_observed=4, hidden=2, actions=2, horizon=3)[0])
    target, _ = draw_target(rng, world, world.optimal_q())
    logger = uniform_logger(world, habit=0.3)
    steps, _ = simulate(world, logger, 20_000, rng)
    ratios = target[steps.place, steps.reading, steps.action] / steps.propensity
    weights = ratios.groupby(steps.episode).prod()
    assert_mean(weights, 1)
    assert_mean(weights**2, weights_second_moment(world, logger, target))


@pytest.mark.parametrize(
    "noise",
    [
        *(Noise(shape, 1.0) for shape in ("gaussian", "skewed", "heavy-tailed", "two-humped")),
        Noise(paying=0.05, tail=1.0),
    ],
    ids=lambda noise: noise.name,
)
def test_noise_keeps_the_mean(noise):
    assert_mean(noise.draw(np.full(200_000, 2.0), np.random.default_rng(0)), 2)


def test_the_kind_follows_from_how_the_log_was_built():
    rng = np.random.default_rng(0)
    world, _ = random_world(rng, n_observed=3, hidden=1, actions=2, horizon=2)
    world = replace(world, noise=Noise("gaussian", 1.0))
    always_first = np.tile([1.0, 0.0], (3, 1, 1))

    def kind(world, logger, episodes=5000, propensities=False):
        known = {"propensities": propensities, "versions": False}
        return classify(world, [logger], always_first, episodes, **known)[0]

    logger = uniform_logger(world)
    assert kind(world, logger) == "answerable"
    assert kind(world, logger, episodes=20) == "unanswerable"
    assert kind(world, Logger(1 - always_first, 0.0), propensities=True) == "unanswerable"
    assert kind(replace(world, noise=Noise(paying=0.005, tail=2.0)), logger) == "unanswerable"
    tipped = with_tip(rng, world)
    informed = uniform_logger(tipped, sees_state=True)
    assert kind(tipped, informed) == "unrevealable"
    assert kind(tipped, informed, propensities=True) == "answerable"


def test_a_reading_that_is_almost_never_wrong_still_hides_the_state():
    rng = np.random.default_rng(0)
    world, _ = random_world(rng, n_observed=1, hidden=2, actions=2, horizon=2)
    target = np.full((1, 2, 2), 0.5)

    def route(error, sees_state):
        read = replace(world, emissions=np.array([[1 - error, error], [error, 1 - error]]))
        logger = uniform_logger(read, sees_state=sees_state)
        return classify(read, [logger], target, 5000, propensities=False, versions=False)[1][
            "route"
        ]

    assert route(0.0, sees_state=True) != "none"
    assert route(0.001, sees_state=True) == "none"
    assert route(0.001, sees_state=False) == "weights"


def test_the_summary_sets_unrevealable_logs_apart():
    rows = [
        ("answerable", True, 0.0),
        ("answerable", True, 0.5),
        ("answerable", False, 0.0),
        ("unanswerable", True, 2.0),
        ("unrevealable", True, 9.0),
    ]
    table = pd.DataFrame(rows, columns=["kind", "supported", "beyond"]).assign(
        scenario="some", source="development", method="auto", width=1.0, chosen="model"
    )
    table = table.assign(low=-1.0, high=0.0, truth=table.beyond, error=-table.beyond)
    summary = trust.summarise(table.assign(covered=table.beyond == 0)).set_index("scenario")
    expected = {
        "logs": 4,
        "answerable": 3 / 4,
        "supported": 3 / 4,
        "wrong_among_supported": 2 / 3,
        "far_wrong_among_supported": 1 / 3,
        "right_among_answerable": 1 / 3,
    }
    for name in ("some", trust.GENERATOR):
        assert summary.loc[name, list(expected)].to_dict() == pytest.approx(expected)
    assert summary.logs["unrevealable"] == 1


def test_the_trust_study_scores_a_family_beside_the_designed_scenarios():
    assert not set(FAMILIES) & set(opegym.benchmark_problems())
    tables = [
        opegym.study(
            "trust",
            replications=1,
            workers=1,
            only={"scenario": name},
            estimator=lambda log, policy: (0, -1e6, 1e6),
        ).table
        for name in ("nonstationary", "rare-rewards")
    ]
    summary = trust.summarise(pd.concat(tables))
    yours = trust.headline(summary).query("method == 'yours'").set_index("scenario")
    assert list(yours.index) == [
        "nonstationary",
        "rare-rewards",
        "designed",
        "development",
        "generator",
    ]
    assert (yours.wrong_among_supported == 0).all()
    assert set(summary.method) == {"auto", "wpdis", "wdr", "yours"}
    assert summary.rmse.notna().any()
    assert trust.plot(summary).axes


def test_the_trust_study_shows_an_estimator_that_crashes():
    only = {"scenario": "rare-rewards"}
    found = opegym.study("trust", replications=1, workers=1, only=only, estimator=lambda *_: 1 / 0)
    failed = trust.headline(found.summary).groupby("method").failed.max()
    assert failed.to_dict() == {"auto": 0, "wdr": 0, "wpdis": 0, "yours": 1}


@pytest.mark.parametrize(
    ("source", "count"),
    [("designed", len(opegym.benchmark_problems())), ("development", 10), ("held-out", 4)],
)
def test_a_source_selects_its_cases(source, count):
    assert sum(case["source"] == source for case in trust.STUDY.cases) == count


OURS = [name for name, family in FAMILIES.items() if family.source in ("development", "tables")]


def first(family, wanted):
    return next(problem for seed in range(100) if wanted(problem := draw(family, seed)))


class ByRow(opegym.Policy):
    """A function of one observation, asked once for each that differs."""

    def __init__(self, function):
        self.function = function

    def probabilities(self, observation, step, memory):
        rows = pd.DataFrame(observation)
        distinct = rows.drop_duplicates()
        asked = distinct.to_dict("records") if rows.shape[1] > 1 else distinct[0]
        chances = np.array([self.function(row) for row in asked])
        return chances[rows.groupby(list(rows), sort=False).ngroup()]


class Restless(opegym.Policy):
    """It remembers its last action and label, and favours an action that depends on both."""

    def __init__(self, actions):
        self.actions = actions

    def probabilities(self, observation, step, memory):
        favoured = (memory + step + self.label(observation)) % self.actions
        return 0.8 * np.eye(self.actions)[favoured] + 0.2 / self.actions

    def remember(self, memory, observation, action):
        return (memory + action + self.label(observation)) % 3

    def label(self, observation):
        return sum(observation.values()) if isinstance(observation, dict) else observation


@pytest.mark.parametrize("family", ["sparse-mdp", "private-tip", "final-outcome", "classic-pomdp"])
def test_the_oracle_gives_the_truth_of_a_target_over_labels(family):
    problem = first(
        family,
        lambda p: p.traits["target"] == "function" and p.traits["observations"] != "features",
    )
    assert problem.oracle.value(ByRow(problem.target)) == pytest.approx(problem.truth)
    assert problem.truth <= problem.oracle.best() + 1e-9


@pytest.mark.slow
def test_the_oracle_gives_the_truth_of_a_target_over_features():
    problem = first("nonlinear-outcomes", lambda p: p.traits["target"] == "function")
    assert problem.oracle.value(ByRow(problem.target)) == pytest.approx(problem.truth)

    problem = first("noisy-features", lambda p: p.traits["features"] > 1)
    world = problem.oracle.world
    table, _ = draw_target(np.random.default_rng(0), world, world.optimal_q())

    class ByGauge(opegym.Policy):
        def probabilities(self, observation, step, memory):
            return table[0, world.gauge.read(np.column_stack(list(observation.values())))]

    error = problem.log.returns().std() / np.sqrt(len(problem.log))
    assert problem.oracle.value(ByGauge()) == pytest.approx(world.value(table), abs=error / 2)


@pytest.mark.parametrize("family", ["sparse-pomdp", "final-outcome"])
def test_the_exact_value_of_a_policy_with_memory_matches_simulation(family):
    problem = draw(family, 0)
    policy = Restless(problem.traits["actions"])
    error = problem.log.returns().std() / np.sqrt(len(problem.log))
    exact = problem.oracle.exact_value(policy)
    assert problem.oracle.simulated_value(policy) == pytest.approx(exact, abs=error / 2)


@pytest.mark.parametrize("family", OURS)
def test_the_loggers_value_is_the_mean_of_its_returns(family):
    """Rows that are dropped, pending or cut short need `evaluate`, which allows for them."""
    problem = draw(family, 1)
    log, truth = problem.log, problem.oracle.logger_values()
    assert len(truth) == len(log)
    if family in WORLDS or family in ("masks", "dose", "slate"):
        assert_mean(log.returns(), truth.mean())
    else:
        uniform = api.target_policy(log, "uniform")
        found = opegym.compare(log, {"uniform": "uniform"}, level=0.9999).estimates
        assert truth.mean() in found["logger"].interval
        assert problem.oracle.value(uniform) in found["uniform"].interval
        assert problem.oracle.best() >= problem.truth - 0.01 or problem.oracle.setting == "other"


def test_a_learning_logger_has_a_value_for_each_version():
    problem = first("rare-rewards", lambda p: p.traits["learns"])
    log, world = problem.log, problem.oracle.world
    values = problem.oracle.logger_values()
    for logger, episode in ((0, 0), (-1, len(log) - 1)):
        assert values[episode] == pytest.approx(world.value(problem.oracle.loggers[logger].table))
    assert values[0] != values[-1]


def test_the_oracle_keeps_a_policy_to_the_allowed_actions():
    problem = first("masks", lambda p: p.target == "uniform")
    uniform = api.target_policy(problem.log, "uniform")
    assert problem.oracle.value(uniform) == pytest.approx(problem.truth)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["dose", "slate"])
def test_the_oracle_values_doses_and_slates(family):
    problem = first(family, lambda p: p.traits.get("form", "whole") == "whole")
    log = problem.log

    class Constant(BasePolicy):
        def action_probability(self, situations, action):
            raise NotImplementedError

        def draw_actions(self, situations, rng):
            return np.zeros((len(situations.step), log.action.shape[1]), dtype=log.action.dtype)

    slots = spaces.is_finite(log.info.action_space)
    target = [np.zeros(3, dtype=int)] * log.steps if slots else 0.0
    found = opegym.evaluate(log, np.array(target) if slots else target, level=0.9999)
    assert problem.oracle.value(Constant()) in found.interval


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_best_value_matches_a_search_over_all_histories(seed):
    rng = np.random.default_rng(seed)
    world, _ = with_labels(rng, random_world(rng, 1 + seed, 2, 2, 3)[0])
    moves = world.transitions().toarray().reshape(world.states, world.actions, -1)
    observed = np.arange(world.states) // world.hidden

    def search(mass, steps):
        total = 0.0
        for here, emission in itertools.product(range(world.n_observed), world.emissions.T):
            seen = mass * emission * (observed == here)
            if steps and seen.any():
                total += max(
                    seen @ world.rewards[:, action] + search(seen @ moves[:, action], steps - 1)
                    for action in range(world.actions)
                )
        return total

    assert best_value(world) == pytest.approx(search(world.start, 3), abs=1e-3)
