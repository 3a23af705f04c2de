"""Features, units, weights and targets in columns, shard by shard."""

import dataclasses

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

import opegym
from opegym import api
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.nuisance.q_functions import fit_q_function
from support import assert_close, codes, random_mdp

TRUTH = 0.5 + 0.8 / np.sqrt(2 * np.pi)  # Of treating where x > 0.


def patients(rows, seed=0):
    rng = np.random.default_rng(seed)
    x, z, ward = rng.normal(size=rows), rng.normal(size=rows), rng.integers(4, size=rows)
    chance = 0.2 + 0.6 * expit(2 * z)
    action = (rng.random(rows) < chance).astype(int)
    columns = {"x": x, "z": np.where(rng.random(rows) < 0.02, np.nan, z), "ward": ward}
    return pd.DataFrame(columns).assign(
        sex=rng.choice(["f", "m"], rows),
        action=action,
        reward=0.5 + 0.8 * action * x + 0.5 * z + rng.normal(size=rows),
        propensity=np.where(action, chance, 1 - chance),
        advice=(x > 0).astype(int),
        person=[f"p{number}" for number in rng.integers(rows // 4, size=rows)],
        stands_for=rng.choice([0, 1, 2.5], rows, p=[0.1, 0.6, 0.3]),
    )


def read(table, **keywords):
    return opegym.read_log(table, observation=["x", "z", "ward", "sex"], **keywords)


def sharded(log, folder, count=3):
    folder.mkdir(exist_ok=True)
    for number, episodes in enumerate(np.array_split(np.arange(len(log)), count)):
        log[episodes].save(folder / f"{number}.parquet")
    return ShardedLog(folder, rows_in_part=1)


def assert_same(first, second, target, **options):
    assert_close(*(opegym.evaluate(x, target, **options).to_dict() for x in (first, second)))


@pytest.fixture
def small_subsample(monkeypatch):
    monkeypatch.setattr("opegym_evaluators.data.shards.MOST_STEPS", 1500)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({}, {}),
        ({"unit": "person", "weight": "stands_for"}, {"propensity": "estimated"}),
        ({}, {"propensity_model": LogisticRegression(), "q_model": LinearRegression()}),
    ],
)
def test_a_log_that_fits_in_the_subsample_gets_the_result_of_memory(tmp_path, keywords, options):
    log = read(patients(900), **keywords)
    assert_same(log, sharded(log, tmp_path), "advice", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"propensity": "estimated"}, {"q_model": LinearRegression(), "gamma": 0.5}]
)
def test_so_does_one_of_several_steps(tmp_path, options):
    log = opegym.collect(gym.make("CartPole-v1"), "uniform", 60, seed=0)
    assert_same(log, sharded(log, tmp_path), [0.45, 0.55], method="wdr", **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"propensity": "estimated"}])
def test_a_larger_log_is_supported_and_says_what_was_sampled(tmp_path, small_subsample, options):
    log = read(patients(6000))
    whole, found = (opegym.evaluate(x, "advice", **options) for x in (log, sharded(log, tmp_path)))
    assert found.verdict == "supported"
    assert TRUTH in found.interval
    assert abs(found.value - whole.value) < whole.interval.width / 5
    assert found.diagnostics["fitted_steps"] == pytest.approx(1500, rel=0.1)
    reasons = {check.name: check.reason for check in found.checks}
    assert set(reasons) == {check.name for check in whole.checks}
    assert any("ran, on a random 1," in sentence for sentence in found.assumptions)
    assert_close(
        found.to_dict(),
        opegym.evaluate(
            sharded(log, tmp_path / "two", 2), "advice", workers=1, **options
        ).to_dict(),
    )


def test_checks_on_the_subsample_find_faults_late_in_the_log(tmp_path, small_subsample):
    table = patients(6000).drop(columns="propensity")
    table.loc[4500:, "reward"] += 2
    table.loc[4500:, "action"] = table.advice[4500:]
    found = opegym.evaluate(sharded(read(table), tmp_path), "advice", method="wdr")
    assert {"reward-drift", "adaptive-log"} <= set(codes(found))


def test_undeclared_people_are_noticed_on_shards(tmp_path):
    table = patients(2000)
    table["reward"] += 3 * (table.person.str[1:].astype(int) % 2)
    assert "repeated-units" in codes(opegym.evaluate(sharded(read(table), tmp_path), "advice"))


def test_no_row_is_scored_by_a_model_that_saw_its_unit(tmp_path, small_subsample):
    """A nearest neighbour would find a row's twin, and forecast its reward exactly."""
    table = patients(1500).assign(person=range(1500))
    shards = sharded(read(pd.concat([table, table], ignore_index=True), unit="person"), tmp_path)
    estimand = api.estimands(shards, {"": "uniform"}, {"q_model": KNeighborsRegressor(1)})[""]
    assert estimand.sum(_exact_forecasts, fit_q_function(estimand)) == 0
    assert estimand.data.steps < 2400


def _exact_forecasts(part, q_function):
    return int((q_function.on_rows(part)[0] == part.log.reward).sum())


@pytest.mark.slow
@pytest.mark.parametrize("most_terms", [20_000, 50])
def test_tables_with_units_and_weights_agree_with_memory(tmp_path, monkeypatch, most_terms):
    monkeypatch.setattr("opegym_evaluators.data.dataset.MOST_TERMS", most_terms)
    rng = np.random.default_rng(0)
    log = opegym.collect(random_mdp(rng), "uniform", 900, seed=0)
    weight = rng.lognormal(size=900) * (
        np.arange(900) >= 300
    )  # The first shard counts for nothing.
    log = dataclasses.replace(log, unit=rng.integers(-200, 200, size=900), weight=weight)
    shards = sharded(log, tmp_path)
    for method in ("auto", "is", "wpdis", "dr", "model", "weighted-model"):
        assert_same(log, shards, [0.3, 0.7], method=method)
    assert_same(log, shards, [0.3, 0.7], method="wdr", propensity="estimated")
    with pytest.raises(opegym.OpegymError, match="cannot honour unit="):
        opegym.evaluate(shards, [0.3, 0.7], method="adaptive")


@pytest.mark.slow
def test_columns_rules_and_functions_are_one_target(tmp_path):
    shards = sharded(read(patients(600)), tmp_path)
    forms = {
        "column": "advice",
        "chances": {1: "advice"},
        "rule": lambda df: df.advice * (df.ward >= 0),
        "function": lambda seen: int(seen["x"] > 0),
    }
    values = [opegym.evaluate(shards, form, method="wdr").value for form in forms.values()]
    assert values == pytest.approx([values[0]] * 4)
    with pytest.raises(opegym.OpegymError, match="depends on the other rows"):
        opegym.evaluate(shards, lambda df: (df.x > df.x.median()).astype(int))
    with pytest.raises(opegym.OpegymError, match="advise"):
        opegym.evaluate(shards, ["advise", "advice"])


@pytest.mark.slow
def test_compare_and_the_report_work_with_features(tmp_path):
    log = read(patients(900), unit="person", weight="stands_for")
    shards, policies = sharded(log, tmp_path), {"advice": "advice", "even": "uniform"}
    assert_close(*(opegym.compare(x, policies).to_dict() for x in (log, shards)))
    opegym.report(shards, policies=policies).save(tmp_path / "page.html")
    assert "people or other units (person)" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_a_cluster_gives_the_result_of_threads(tmp_path, small_subsample, scheduler):
    shards = sharded(read(patients(3000), unit="person"), tmp_path, 2)
    options = {"method": "dr", "propensity": "estimated"}
    assert_close(
        opegym.evaluate(shards, "advice", **options).to_dict(),
        opegym.evaluate(shards, "advice", scheduler=scheduler, **options).to_dict(),
    )


@pytest.mark.parametrize("observed", [["x"], ["x", "day"]])
def test_a_rule_that_compares_days_is_refused_though_each_shard_has_one(tmp_path, observed):
    log = opegym.read_log(patients(600).assign(day=np.arange(600) // 200), observation=observed)
    with pytest.raises(opegym.OpegymError, match="depends on the other rows"):
        opegym.evaluate(sharded(log, tmp_path), lambda df: 1 * (df["day"] > df["day"].mean()))


def test_undeclared_people_are_sought_among_the_same_episodes_as_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("opegym_evaluators.premises.repeats.MOST_TESTED", 600)
    rng, episode = np.random.default_rng(0), np.arange(3000) // 5
    person = episode % 150  # Nobody comes back in the first 600 steps.
    table = {"episode": episode, "person": person, "reward": rng.normal(size=150)[person]}
    log = opegym.read_log(
        table | {"action": rng.integers(2, size=3000), "propensity": [0.5] * 3000}
    )
    shards = sharded(log, tmp_path)
    assert "repeated-units" in codes(opegym.evaluate(shards, "uniform", method="wpdis"))
    assert_same(log, shards, "uniform", method="wpdis")


def test_reward_drift_is_untested_where_only_memory_could_sort_the_rows(tmp_path):
    table = patients(900).assign(step=pd.date_range("2024", periods=900, freq="h"))
    table.loc[600:, "reward"] += 2
    table[["step", "action", "reward", "propensity", "ward"]].to_parquet(
        tmp_path, partition_cols=["ward"]
    )

    def outcome(log):
        checks = opegym.evaluate(log, "uniform", method="wpdis").checks
        return {check.name: check.outcome for check in checks}.get("reward-drift")

    assert outcome(opegym.read_log(tmp_path)) == "failed"
    assert outcome(ShardedLog(tmp_path, rows_in_part=300)) == "untested"
    assert outcome(ShardedLog(tmp_path, rows_in_part=300, ordered=False)) is None


def test_a_learned_policy_obeys_the_masks_of_recorded_shards(tmp_path):
    log = opegym.collect(random_mdp(np.random.default_rng(0)), "uniform", 600, seed=0)
    policy = opegym.improve(log).policy
    mask = np.ones((log.steps, 2), dtype=bool)
    mask[::4] = np.eye(2, dtype=bool)[log.action[::4]]
    masked = dataclasses.replace(log, action_mask=mask, propensity=1 / mask.sum(axis=1))
    assert_same(masked, sharded(masked, tmp_path), policy, method="wpdis")
