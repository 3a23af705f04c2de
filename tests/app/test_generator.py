"""The generator's problems are reproducible, and their truths and kinds are right."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym.studies import trust
from opegym.studies.generator import FAMILIES, classic, scoring
from opegym.studies.generator.answerability import classify, weights_second_moment
from opegym.studies.generator.noise import Noise
from opegym.studies.generator.policies import Logger, draw_target
from opegym.studies.generator.random_worlds import (
    random_world,
    with_features,
    with_labels,
    with_tip,
)
from opegym.studies.generator.simulation import simulate
from opegym.studies.scenarios import SCENARIOS

WORLDS = [name for name, family in FAMILIES.items() if family.source != "tables"]


def draw(family, seed):
    return FAMILIES[family].draw(np.random.default_rng(seed))


def assert_mean(samples, expected):
    error = np.std(samples) / np.sqrt(len(samples))
    assert np.mean(samples) == pytest.approx(expected, abs=4 * error + 1e-9)


def uniform_logger(world, **traits):
    shape = (*world.readings.shape, world.actions)
    return Logger(np.full(shape, 1 / world.actions), exploration=1.0, **traits)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_seed_decides_the_problem(family):
    one, same, other = (draw(family, seed) for seed in (0, 0, 1))
    assert one.log.to_pandas().equals(same.log.to_pandas())
    assert (one.truth, one.kind, one.traits) == (same.truth, same.kind, same.traits)
    assert one.truth != other.truth
    assert family not in WORLDS or 5000 <= one.log.steps <= 30_000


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


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - set(WORLDS)))
@pytest.mark.parametrize("seed", range(3))
def test_a_table_about_people_is_answered(family, seed):
    problem = draw(family, seed)
    found = opegym.evaluate(problem.log, problem.target, level=0.999)
    assert found.verdict == "supported"
    assert problem.truth in found.interval


@pytest.mark.parametrize("seed", range(18))
def test_exact_values_match_rollouts(seed):
    rng = np.random.default_rng(seed)
    world, _ = random_world(rng, places=(1, 12)[seed % 2], hidden=3, actions=3, horizon=5)
    world, _ = (with_features if seed % 3 == 0 else with_labels)(rng, world)
    world = with_tip(rng, world) if seed % 3 == 1 else world
    target, _ = draw_target(rng, world, world.optimal_q())
    steps, _ = simulate(world, Logger(world.by_state(target), exploration=0.0), 20_000, rng)
    assert_mean(steps.groupby("episode").reward.sum(), world.value(target))


@pytest.mark.parametrize("seed", range(6))
def test_exact_values_of_classic_worlds_match_rollouts(seed):
    rng = np.random.default_rng(seed)
    world, _ = classic.prize_world(rng) if seed % 2 else classic.treatment_world(rng, 6, 2, 5)
    assert world.chances.sum(axis=2) == pytest.approx(1)
    world, _ = with_labels(rng, world)
    logger = uniform_logger(world)
    steps, _ = simulate(world, logger, 20_000, rng)
    target = logger.table[:: world.hidden]
    assert_mean(steps.groupby("episode").reward.sum(), world.value(target))


@pytest.mark.parametrize("seed", range(4))
def test_exact_moments_of_weights_match_rollouts(seed):
    rng = np.random.default_rng(seed)
    world, _ = with_labels(rng, random_world(rng, places=4, hidden=2, actions=2, horizon=3)[0])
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
    world, _ = random_world(rng, places=3, hidden=1, actions=2, horizon=2)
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
    world, _ = random_world(rng, places=1, hidden=2, actions=2, horizon=2)
    target = np.full((1, 2, 2), 0.5)

    def route(error, sees_state):
        read = replace(world, readings=np.array([[1 - error, error], [error, 1 - error]]))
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
        scenario="some", source="development", method="auto", width=1.0
    )
    summary = scoring.summarise(table.assign(covered=table.beyond == 0)).set_index("scenario")
    expected = {
        "logs": 4,
        "answerable": 3 / 4,
        "supported": 3 / 4,
        "wrong_among_supported": 2 / 3,
        "far_wrong_among_supported": 1 / 3,
        "right_among_answerable": 1 / 3,
    }
    for name in ("some", scoring.GENERATOR):
        assert summary.loc[name, list(expected)].to_dict() == pytest.approx(expected)
    assert summary.logs[scoring.UNREVEALABLE] == 1


def test_the_trust_study_scores_a_family_beside_the_designed_scenarios():
    assert not set(FAMILIES) & set(SCENARIOS)
    tables = [
        opegym.study(
            "trust",
            replications=1,
            workers=1,
            only={"scenario": name},
            estimator=lambda log, policy: (0, -1e6, 1e6),
        ).table
        for name in ("tiny", "rare-rewards")
    ]
    summary = trust.summarise(pd.concat(tables))
    yours = trust.headline(summary).query("method == 'yours'").set_index("scenario")
    assert list(yours.index) == ["tiny", trust.OVERALL, "rare-rewards", scoring.GENERATOR]
    assert (yours.wrong_among_supported == 0).all()
    assert trust.plot(summary).axes


@pytest.mark.parametrize(
    ("source", "count"), [("designed", len(SCENARIOS)), ("development", 10), ("held-out", 4)]
)
def test_a_source_selects_its_cases(source, count):
    assert sum(trust.STUDY.matches(case, {"source": source}) for case in trust.STUDY.cases) == count
