"""The weights balance the actions, in the columns that are used and in those that are not."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier

import opegym
from support import codes, public_data


def right_and_supported(estimate, truth):
    return estimate.verdict == "supported" and truth in estimate.interval


def failed(estimate):
    return {check.name: check.reason for check in estimate.checks if check.outcome == "failed"}


def hospitals(count, rows, seed=0):
    """The treatment does nothing. The hospital moves both it and the outcome."""
    rng = np.random.default_rng(seed)
    quality, hospital, x = (
        rng.normal(size=count),
        rng.integers(count, size=rows),
        rng.normal(size=rows),
    )
    treated = rng.random(rows) < expit(0.8 * quality[hospital] + 0.4 * x)
    reward = quality[hospital] + x + rng.normal(size=rows)
    return pd.DataFrame({"hospital": hospital, "x": x, "action": 1 * treated, "reward": reward})


@pytest.mark.slow
@pytest.mark.parametrize(("count", "rows", "kind"), [(200, 4000, str), (500, 10_000, int)])
def test_every_label_of_a_confounder_is_adjusted_for(count, rows, kind):
    effects = []
    for seed in range(4):
        table = hospitals(count, rows, seed)
        table["hospital"] = table.hospital.map("h{}".format) if kind is str else table.hospital
        log = opegym.read_log(table, observation=["hospital", "x"])
        effects.append(opegym.compare(log, {"all": 1, "none": 0}).difference("all", "none"))
    assert all(x.verdict == "supported" and x.interval.width < 0.3 for x in effects)
    # Their mean has half the error of one, so it must be within half of a half-width.
    assert abs(np.mean([x.value for x in effects])) < effects[0].interval.width / 4


@pytest.mark.slow
def test_labels_that_the_models_have_no_room_for_are_not_passed_in_silence(monkeypatch):
    monkeypatch.setattr("opegym_evaluators.nuisance.features._INDICATOR_ENTRIES", 0)
    log = opegym.read_log(hospitals(200, 4000), observation=["hospital", "x"])
    assert "'hospital'" in failed(opegym.evaluate(log, 1))["imbalance"]


def patients(slope=1.0, rows=5000, seed=0):
    """Either action earns 0. The healthy are treated more, with the chance `score`."""
    rng = np.random.default_rng(seed)
    health = rng.normal(size=rows)
    score = expit(slope * health)
    action = 1 * (rng.random(rows) < score)
    reward = 2 * health + rng.normal(size=rows)
    return pd.DataFrame({"health": health, "score": score, "action": action, "reward": reward})


def of_logged_action(table):
    return table.score.where(table.action == 1, 1 - table.score)


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0.2, 0.5])
@pytest.mark.parametrize("labels", [(0, 1), ("wait", "treat")])
def test_a_propensity_column_that_holds_the_chance_of_treatment(slope, labels):
    table = patients(slope).drop(columns="health")
    log = opegym.read_log(table.assign(action=np.take(labels, table.action)), propensity="score")
    found = opegym.evaluate(log, labels[0])
    assert right_and_supported(found, 0)
    assert f"those of {labels[1]!r}" in found.warnings[0].message
    assert opegym.evaluate(log, labels[0], method="model").verdict == "doubtful"


def test_the_interval_reaches_another_reading_that_is_likelier_but_not_sure():
    logs = (opegym.read_log(patients(0.07, seed=s), propensity="score") for s in range(20))
    found = [opegym.evaluate(log, 0) for log in logs]
    assert sum(x.verdict == "supported" and 0 not in x.interval for x in found) <= 3


@pytest.mark.parametrize("spoil", [lambda p: p / 2, lambda p: p.mask(p.index < 500)])
def test_propensities_that_are_set_aside_leave_no_confounded_mean(spoil):
    table = patients()
    table = table.assign(propensity=spoil(of_logged_action(table))).drop(columns="score")
    blind = opegym.evaluate(opegym.read_log(table.drop(columns="health")), 1)
    assert "recorded ones are not used" in failed(blind)["unused-confounder"]
    assert right_and_supported(opegym.evaluate(opegym.read_log(table, observation="health"), 1), 0)


def test_recorded_propensities_that_do_not_balance_a_feature_are_set_aside():
    log = opegym.read_log(patients().assign(propensity=0.5), observation="health")
    found = opegym.evaluate(log, 1, method="wis")
    assert right_and_supported(found, 0)
    assert "wrong-propensities" in codes(found)


@pytest.mark.parametrize("declared", [{}, {"unit": "person"}, {"weight": "stands_for"}])
def test_imbalance_counts_only_where_the_outcome_model_is_wrong_too(declared):
    table = patients().assign(person=np.arange(5000) // 2, stands_for=[1.0, 2.0] * 2500)
    log = opegym.read_log(table.drop(columns="score"), observation="health", **declared)
    blind = {"method": "wdr", "propensity_model": DummyClassifier()}
    assert right_and_supported(opegym.evaluate(log, 1, **blind), 0)
    both = opegym.evaluate(log, 1, q_model=DummyRegressor(), **blind)
    assert "'health'" in failed(both)["imbalance"]
    assert both.interval.low < 0


@pytest.mark.slow
@pytest.mark.parametrize("in_shards", [False, True])
def test_an_unused_confounder_is_doubtful_until_it_is_used_or_set_aside(tmp_path, in_shards):
    table = (
        patients().drop(columns="score").assign(noise=np.random.default_rng(1).normal(size=5000))
    )
    table.to_parquet(tmp_path / "0.parquet")

    def evaluate(**named):
        log = opegym.scan_log(tmp_path, **named) if in_shards else opegym.read_log(table, **named)
        return opegym.evaluate(log, 1)

    assert "reward: 'health'." in failed(evaluate())["unused-confounder"]
    assert right_and_supported(evaluate(observation="health"), 0)
    for named, adjusted in (("noise", "'noise'"), (False, "nothing")):
        found = evaluate(observation=named)
        assert (found.verdict, found.diagnostics["unused_confounders"]) == (
            "supported",
            ("health",),
        )
        assert f"The estimate adjusts for {adjusted}." in found.assumptions


def test_improve_calls_nothing_safe_beside_an_unused_confounder():
    found = opegym.improve(opegym.read_log(patients().drop(columns="score")))
    assert found.gain.verdict == "doubtful"


@pytest.mark.parametrize("of_treatment", [False, True])
def test_an_unused_probability_of_the_action_always_counts(of_treatment):
    table = patients().assign(noise=np.random.default_rng(1).normal(size=5000))
    table = table.assign(score=table.score if of_treatment else of_logged_action(table))
    for named in ({}, {"observation": "noise"}):
        found = opegym.evaluate(opegym.read_log(table.drop(columns="health"), **named), 1)
        assert "propensity='score'" in failed(found)["unused-confounder"]
    for named in ({"propensity": "score"}, {"observation": "health"}):
        assert right_and_supported(opegym.evaluate(opegym.read_log(table, **named), 1), 0)


def test_other_outcomes_of_a_trial_are_no_confounders():
    rng = np.random.default_rng(0)
    mail, wealth = rng.integers(2, size=20_000), rng.normal(size=20_000)
    visit = rng.random(20_000) < 0.1 + 0.1 * mail
    table = {"action": mail, "wealth": wealth, "visit": visit, "reward": visit * (5 + wealth)}
    table |= {name: rng.integers(3, size=20_000) for name in ("region", "channel")}
    assert right_and_supported(opegym.evaluate(opegym.read_log(table), 1), 1)


def catheters():
    table = pd.read_csv(public_data("rhc.csv.gz"))
    later = "X sadmdte dschdte dthdte lstctdte death t3d30 dth30 swang1 ptid adld3p urin1"
    before = [name for name in table if name not in later.split()]
    return opegym.read_log(table, observation=before, action="swang1", reward="dth30")


@pytest.mark.slow
def test_a_users_classifier_is_calibrated():
    timid = HistGradientBoostingClassifier(max_iter=50, max_depth=3)
    found = opegym.evaluate(catheters(), "RHC", propensity_model=timid)
    assert right_and_supported(found, 0.36)
    assert found.interval.width < 0.08


@pytest.mark.slow
def test_the_seed_does_not_decide():
    log, both = catheters(), {"all": "RHC", "none": "No RHC"}
    effects = [opegym.compare(log, both, seed=seed).difference("all", "none") for seed in (4, 5)]
    assert all(right_and_supported(effect, 0.042) for effect in effects)
    assert abs(effects[0].value - effects[1].value) < 0.015 / 4


def test_a_fallback_that_the_propensities_omit_is_doubted_although_an_observation_is_named():
    rng = np.random.default_rng(0)
    timed_out = rng.random(4000) < 0.3
    table = pd.DataFrame({"observation": rng.integers(3, size=4000), "timed_out": timed_out})
    table = table.assign(action=rng.integers(2, size=4000) * ~timed_out, propensity=0.5)
    found = opegym.evaluate(opegym.read_log(table.assign(reward=rng.normal(1.0 * timed_out))), 1)
    assert (found.verdict, "'timed_out'" in str(found)) == ("doubtful", True)


@pytest.mark.parametrize("column", ["numbered hospital", "in stock"])
def test_an_unused_confounder_is_doubted_whatever_it_looks_like(column):
    rng = np.random.default_rng(0)
    hospital, good = rng.integers(200, size=6000), rng.random(200) < 0.5
    table = pd.DataFrame({"action": 1 * (rng.random(6000) < np.where(good[hospital], 0.8, 0.2))})
    table["reward"] = good[hospital] * (rng.random(6000) < 0.4) * 1.0
    table["extra"] = hospital if column == "numbered hospital" else good[hospital]
    found = opegym.evaluate(opegym.read_log(table, unit=False), 1)
    assert (found.verdict, "'extra'" in str(found)) == ("doubtful", True)


def test_an_observation_whose_labels_never_recur_is_doubted():
    rng = np.random.default_rng(0)
    table = {"note": [f"n{row}" for row in range(500)], "action": rng.integers(2, size=500)}
    log = opegym.read_log(table | {"reward": rng.normal(size=500)}, observation="note")
    found = opegym.evaluate(log, 1)
    assert (found.verdict, "occur once" in str(found)) == ("doubtful", True)


def test_a_column_that_is_called_observation_does_not_vouch_for_the_others(tmp_path):
    rng = np.random.default_rng(0)
    urgent, ward = rng.integers(2, size=(2, 4000))
    treated = 1 * (rng.random(4000) < 0.3 + 0.4 * urgent)
    reward = 2 * urgent + rng.normal(size=4000)
    table = pd.DataFrame(
        {"observation": ward, "urgent": urgent, "action": treated, "reward": reward}
    )
    log = opegym.read_log(table)
    estimate = opegym.evaluate(log, 1)
    assert [x.code for x in estimate.warnings if x.serious] == ["unused-confounder"]
    adjusted = opegym.evaluate(opegym.read_log(table, observation=["observation", "urgent"]), 1)
    assert adjusted.verdict == "supported" and 1 in adjusted.interval
    log.save(tmp_path / "log.parquet")
    assert opegym.evaluate(opegym.read_log(tmp_path / "log.parquet"), 1).verdict == "doubtful"
    for source in (table, tmp_path / "log.parquet"):
        named = opegym.read_log(source, observation="observation")
        assert opegym.evaluate(named, 1).verdict == "supported"


@pytest.mark.slow
def test_the_hidden_state_model_may_not_ignore_a_confounder_with_many_labels():
    rng, episodes, steps = np.random.default_rng(0), 2000, 4
    clinic, place = (
        rng.integers(1000, size=episodes * steps),
        rng.integers(6, size=episodes * steps),
    )
    urgent = rng.permutation(1000)[clinic] % 2
    table = pd.DataFrame({"episode": np.arange(episodes).repeat(steps), "place": place})
    table["clinic"] = np.char.add("c", clinic.astype(str))
    table["action"] = 1 * (rng.random(len(table)) < 0.3 + 0.4 * urgent)
    table["reward"] = urgent - 0.5 + place / 5 + rng.normal(size=len(table))
    log = opegym.read_log(table, observation=["place", "clinic"])
    estimate = opegym.evaluate(log, 1, method="latent")
    assert estimate.verdict != "supported" or 2 in estimate.interval
