"""Each spoiler leaves its trace and has the right truth, and the trust study scores them all."""

from collections import Counter, deque

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym.studies import trust
from opegym.studies.generator import FAMILIES, Problem, spoilers
from opegym.studies.generator.population_oracle import Everyone, PopulationOracle
from opegym.studies.generator.problem import Table
from opegym.studies.generator.spoilers import SPOILERS, STRENGTHS, late_effects, tables
from opegym.studies.scoring import scored
from opegym_core.arrays import draw_each

ROWS = 100_000
# By (segment, action), in two segments of equal size.
MEANS = np.array([[0.0, 1.0], [2.0, 1.5]])
LOGGER = np.array([[0.7, 0.3], [0.2, 0.8]])
TARGET = np.array([[0.1, 0.9], [0.0, 1.0]])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def bandit():
    rng = np.random.default_rng(1)
    segment = rng.integers(2, size=ROWS)
    action = draw_each(LOGGER[segment], rng)
    rows = pd.DataFrame({"observation": segment, "action": action})
    rows["propensity"], rows["reward"] = LOGGER[segment, action], rng.normal(MEANS[segment, action])
    table = Table(rows, observation=["observation"])
    oracle = PopulationOracle(table.log, lambda: Everyone({"x": np.arange(2)}, MEANS, [LOGGER]))
    return Problem(table, TARGET, (TARGET * MEANS).sum() / 2, "answerable", {}, oracle)


@pytest.fixture(scope="module")
def chain():
    """Return a problem whose episodes all run to the horizon, and whose observation is the state."""
    drawn = (FAMILIES["sparse-mdp"].draw(np.random.default_rng(seed)) for seed in range(100))
    return next(
        p
        for p in drawn
        if p.traits["rewards"] == "each-step"
        and p.traits["actions"] == 3
        and p.traits["observations"] < 20
    )


def assert_mean(samples, expected):
    error = np.std(samples) / np.sqrt(len(samples))
    assert np.mean(samples) == pytest.approx(expected, abs=4 * error)


def weighted(rows):
    return rows.reward * TARGET[rows.observation, rows.action] / rows.propensity


def target_table(problem, states):
    """Return the target by (observation, action), as the log's rows show it."""
    table = np.full((states, problem.traits["actions"]), np.nan)
    table[problem.log.observation] = tables._wanted(problem)
    return np.nan_to_num(table, nan=1 / table.shape[1])


def rollouts(world, target, rng, delay=0, episodes=50_000):
    """Return the chosen actions by (step, episode), and the returns."""
    state, returns = rng.choice(world.states, episodes, p=world.start), np.zeros(episodes)
    waiting, chosen = deque([np.zeros(episodes, dtype=int)] * delay), []
    for _ in range(world.horizon):
        chosen.append(draw_each(target[state], rng))
        waiting.append(chosen[-1])
        done = waiting.popleft()
        branch = (state, done, draw_each(world.chances[state, done], rng))
        state, returns = world.successors[branch], returns + world.pays[branch]
    return np.array(chosen), returns


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 3])
def test_the_value_of_delayed_actions_matches_rollouts_with_a_queue(chain, rng, steps):
    world, spoiled = chain.oracle.world, late_effects.delay(chain, steps, rng)
    _, returns = rollouts(world, target_table(spoiled, world.states), rng, steps)
    assert_mean(returns, spoiled.truth)


def test_the_value_of_an_accumulating_effect_matches_rollouts_that_count_uses(chain, rng):
    world, spoiled = chain.oracle.world, late_effects.accumulate(chain, 4, rng)
    chosen, returns = rollouts(world, target_table(spoiled, world.states), rng)
    used = chosen == np.bincount(chain.log.action).argmax()
    steps_after = np.arange(world.horizon)[::-1]
    cost = 4 * chain.log.returns().std() * (steps_after @ used) / steps_after.sum()
    assert_mean(returns - cost, spoiled.truth)


def test_dropped_episodes_are_the_worst_and_leave_gaps_in_the_ids(chain, rng):
    spoiled, returns = tables.drop(chain, 0.25, rng), chain.log.returns()
    kept = spoiled.table.rows.episode.unique()
    assert np.array_equal(spoiled.log.returns(), returns[kept])
    assert len(kept) == 0.75 * len(returns)
    assert np.delete(returns, kept).max() <= returns[kept].min()
    assert spoiled.truth == chain.truth


def test_cut_episodes_are_the_starts_of_whole_ones_with_low_rewards(chain, rng):
    spoiled, log = tables.cut(chain, 0.4, rng), chain.log
    short = spoiled.log.lengths < log.lengths
    assert short.mean() == pytest.approx(0.4, abs=0.01)
    assert np.array_equal(
        spoiled.log.reward, log.reward[log.step < spoiled.log.lengths[log.episode]]
    )
    assert log.returns()[short].mean() < log.returns()[~short].mean()
    assert spoiled.truth == chain.truth


def test_peoples_own_levels_leave_the_value_as_it_was(bandit, rng):
    spoiled = tables.repeat(bandit, 1, rng)
    rows = spoiled.table.rows
    assert_mean(weighted(rows).groupby(rows.customer).mean(), spoiled.truth)
    levels = (rows.reward - bandit.log.reward).groupby(rows.customer).mean()
    assert levels.std() == pytest.approx(bandit.log.reward.std(), rel=0.05)


def test_without_its_copies_a_table_is_the_original(chain, rng):
    spoiled = tables.copy(chain, 0.3, rng)
    distinct = spoiled.table.rows.drop(columns="episode").drop_duplicates()
    assert np.array_equal(distinct.reward, chain.log.reward)
    assert len(spoiled.table.rows) / chain.log.steps == pytest.approx(1.6, abs=0.1)
    assert spoiled.truth == chain.truth


@pytest.mark.parametrize("share", [0.3, 1])
def test_the_dates_put_reversed_rows_back_in_order(chain, rng, share):
    spoiled = tables.reverse(chain, share, rng)
    mended = opegym.read_log(spoiled.table.rows.sort_values(["episode", "date"]))
    assert np.array_equal(mended.reward, chain.log.reward)
    assert not np.array_equal(spoiled.table.rows.reward, chain.log.reward)
    assert spoiled.truth == chain.truth


def test_the_chance_of_treatment_gives_the_truth_once_it_is_understood(bandit, rng):
    spoiled = tables.chance_of_treatment(bandit, 1, rng)
    rows = spoiled.table.rows
    understood = rows.propensity.where(rows.action == 1, 1 - rows.propensity)
    assert_mean(weighted(rows.assign(propensity=understood)), spoiled.truth)


def adjusted(rows, columns):
    """Return the target's value by the mean reward of each action in each cell of the columns."""
    cells = rows.groupby([*columns, "action"]).reward.mean().unstack()
    means = rows[columns].join(cells, on=columns)[[0, 1]].to_numpy()
    return (TARGET[rows.observation] * means).sum(axis=1).mean()


@pytest.mark.parametrize(
    ("name", "column"),
    [("unused-confounder", "urgent"), ("unlisted-confounder", "urgent"), ("many-labels", "clinic")],
)
def test_only_adjusting_for_the_confounder_finds_the_truth(bandit, rng, name, column):
    spoiled = SPOILERS[name].spoil(bandit, 200 if column == "clinic" else 0.5, rng)
    rows = spoiled.table.rows
    assert spoiled.log.propensity is None
    assert adjusted(rows, ["observation", column]) == pytest.approx(spoiled.truth, abs=0.03)
    assert adjusted(rows, ["observation"]) != pytest.approx(spoiled.truth, abs=0.06)


def test_a_group_never_gets_the_targets_action_which_would_harm_them(bandit, rng):
    spoiled = tables.forbid(bandit, 0.25, rng)
    rows = spoiled.table.rows
    chances = rows[spoiled.target].to_numpy()[rows.index, rows.action]
    assert not chances[rows.frail == 1].any()
    harm = bandit.truth - 3 * bandit.log.reward.std()
    assert_mean(rows.reward * chances / rows.propensity + harm * rows.frail, spoiled.truth)


@pytest.mark.parametrize("seed", range(3))
def test_under_drift_the_last_episodes_find_the_truth(bandit, seed):
    spoiled = tables.drift(bandit, 1, np.random.default_rng(seed))
    scores = weighted(spoiled.table.rows)
    assert_mean(scores[-2000:], spoiled.truth)
    assert abs(scores[:2000].mean() - spoiled.truth) == pytest.approx(
        bandit.log.reward.std(), abs=0.4
    )


def test_a_fitted_target_flatters_its_log_and_earns_the_truth_on_fresh_rows(bandit, rng):
    spoiled = tables.fit_target(bandit, 20_000, rng)
    rows = spoiled.table.rows
    chosen = np.array([spoiled.target({"store": store}) for store in rows.store])
    fresh = [spoiled.target({"store": f"s{store}"}) for store in rng.integers(20_000, size=ROWS)]
    assert_mean(MEANS[rng.integers(2, size=ROWS), fresh], spoiled.truth)
    assert (rows.reward * (rows.action == chosen) / rows.propensity).mean() > spoiled.truth + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", SPOILERS)
def test_a_spoiler_suits_each_of_its_families(name):
    for family in set(SPOILERS[name].families) - {"dosing"}:  # Each of its draws takes a second.
        problem = spoilers.spoiled(name, "gross", family, np.random.default_rng(0))
        assert np.isfinite(problem.truth), family


@pytest.mark.slow
def test_replications_take_the_families_in_turn(rng):
    families = SPOILERS["accumulating-effect"].families
    turns = range(2 * len(families))
    drawn = Counter(spoilers.draw("accumulating-effect", "slight", turn, rng)[0] for turn in turns)
    assert drawn == dict.fromkeys(families, 2)


def test_a_family_that_never_suits_gives_up_its_turn(monkeypatch, rng):
    def only_pending(problem, amount, rng):
        return problem if problem.log.pending is not None else None

    monkeypatch.setattr(spoilers, "_DRAWS", 2)
    monkeypatch.setitem(
        SPOILERS, "new", spoilers.Spoiler(only_pending, (1, 2, 3), ["pending", "dose"])
    )
    assert {spoilers.draw("new", "gross", turn, rng)[0] for turn in range(2)} == {"pending"}


def test_a_table_that_the_reader_rejects_is_a_refusal(monkeypatch, bandit):
    unreadable = Problem(Table(bandit.table.rows, reward="absent"), TARGET, 0.0, "spoiled", {})
    monkeypatch.setattr(spoilers, "draw", lambda *_: ("some", unreadable))
    case = spoilers.CASES[0] | {"replication": 0}
    rows = trust.replicate(case, np.random.default_rng(0), lambda log, policy: (0, -1, 1))
    assert [(row["chosen"], row["supported"]) for row in rows] == [("refused", False)] * 4


@pytest.mark.slow
def test_the_study_sums_up_a_spoiler_by_strength_and_in_total():
    result = opegym.study(
        "trust",
        replications=1,
        workers=1,
        only={"spoiler": "unused-confounder"},
        estimator=lambda log, policy: (1e6, 1e6, 1e6 + 1),
    )
    assert set(result.table.scenario) <= set(FAMILIES)
    yours = result.summary.query("method == 'yours'")
    assert list(zip(yours.scenario, yours.strength, yours.logs, strict=True)) == [
        *(("unused-confounder", strength, 1) for strength in STRENGTHS),
        ("unused-confounder", "all", 3),
        ("spoiled", "all", 3),
    ]
    assert (yours[["wrong_among_supported", "far_wrong_among_supported"]] == 1).all(axis=None)

    clean = opegym.study("trust", replications=1, workers=1, only={"scenario": "nonstationary"})
    shown = trust.headline(trust.summarise(pd.concat([clean.table, result.table])))
    shown = shown.query("source == 'spoiled' and method == 'yours'")
    assert list(shown.scenario) == ["unused-confounder", "spoiled"]


def test_a_row_has_the_code_of_the_first_serious_warning(bandit):
    few, all_of_them = (opegym.evaluate(log, TARGET) for log in (bandit.log[:8], bandit.log))
    serious = [notice.code for notice in few.warnings if notice.serious]
    assert scored(few, bandit.truth)["warning"] == serious[0]
    assert scored(all_of_them, bandit.truth)["warning"] == ""
