"""Units, sampling weights, drop-out, pending outcomes and masks."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from support import assert_close, codes

WEIGHTED = ["is", "pdis", "wis", "wpdis", "dr", "wdr"]


def visits(rng, people=200, rows_each=25):
    """Action 1 is worth 0.3, and each person has a level and a response of their own."""
    person, action = np.arange(people).repeat(rows_each), rng.integers(2, size=people * rows_each)
    level, response = rng.normal(size=(2, people))[:, person]
    reward = level + action * (0.3 + response / 2) + rng.normal(size=len(person))
    return pd.DataFrame({"user_id": person, "action": action, "propensity": 0.5, "reward": reward})


@pytest.mark.parametrize(("people", "rows_each"), [(200, 10), (40, 50)])
def test_intervals_by_unit_cover(people, rows_each):
    rng = np.random.default_rng(0)
    logs = (opegym.read_log(visits(rng, people, rows_each), unit="user_id") for _ in range(60))
    found = [opegym.evaluate(log, "1") for log in logs]
    assert sum(0.3 in each.interval for each in found) >= 53
    assert sum(each.verdict == "supported" for each in found) >= 54


@pytest.mark.parametrize("method", ["is", "wpdis", "model"])
def test_copies_of_a_units_row_tell_nothing_more(method):
    once = visits(np.random.default_rng(0), people=500, rows_each=1)
    plain = opegym.evaluate(opegym.read_log(once), "1", method=method)
    copied = opegym.read_log(once.loc[once.index.repeat(4)], unit="user_id")
    found = opegym.evaluate(copied, "1", method=method)
    assert found.value == pytest.approx(plain.value)
    assert found.interval.width == pytest.approx(plain.interval.width, rel=0.05)


def test_a_difference_goes_by_unit():
    table, policies = visits(np.random.default_rng(0), 50, 200), {"on": "1", "off": "0"}
    by_person = table.groupby(["user_id", "action"]).reward.mean().unstack()
    expected = 2 * 2.01 * (by_person[1] - by_person[0]).sem()
    found = opegym.compare(opegym.read_log(table, unit="user_id"), policies)
    assert expected < found.difference("on", "off").interval.width < 1.6 * expected


def test_an_outcome_is_not_searched_for_ids_even_if_it_is_the_only_other_column():
    rng = np.random.default_rng(0)
    table = {"action": rng.integers(2, size=400), "reward": rng.random(400)}
    log = opegym.read_log(table | {"cost": rng.integers(20, size=400), "propensity": [0.5] * 400})
    estimate = opegym.evaluate(log, "uniform", method="wpdis", outcome="cost")
    assert estimate.verdict == "supported"


def test_undeclared_people_are_noticed_and_independence_is_named():
    rng = np.random.default_rng(0)
    table = visits(rng)
    found = opegym.evaluate(opegym.read_log(table), "1")
    assert (found.verdict, "repeated-units" in codes(found)) == ("doubtful", True)
    assert opegym.evaluate(opegym.read_log(table, unit=False), "1").verdict == "supported"
    strangers = table.assign(user_id=rng.permutation(table.user_id))
    found = opegym.evaluate(opegym.read_log(strangers), "1")
    assert found.verdict == "supported"
    assert any("independent" in assumption for assumption in found.assumptions)


def test_a_handful_of_units_is_doubtful():
    log = opegym.read_log(visits(np.random.default_rng(0), 6, 500), unit="user_id")
    found = opegym.evaluate(log, "1")
    assert (found.verdict, "few-units" in codes(found)) == ("doubtful", True)


@given(st.integers(0, 1000), st.sampled_from(["is", "pdis", "wis", "wpdis", "model"]))
def test_a_weight_counts_as_that_many_copies(seed, method):
    rng = np.random.default_rng(seed)
    table = visits(rng, people=80, rows_each=1).assign(w=rng.integers(0, 4, 80))
    weighted = opegym.read_log(table, weight="w")
    copied = opegym.read_log(table.loc[table.index.repeat(table.w)])
    ours, theirs = (opegym.evaluate(log, [0.3, 0.7], method=method) for log in (weighted, copied))
    assert ours.value == pytest.approx(theirs.value)


def clicks(rng, rows=20_000):
    """Action 1 earns 0.04, and nine in ten rows without a click are gone."""
    action = rng.integers(2, size=rows)
    clicked = rng.random(rows) < 0.02 + 0.02 * action
    table = {"action": action, "reward": 1 * clicked, "propensity": 0.5, "weight": 10 - 9 * clicked}
    return pd.DataFrame(table)[clicked | (rng.random(rows) < 0.1)]


def test_intervals_from_sampled_rows_cover():
    rng = np.random.default_rng(0)
    found = [opegym.evaluate(opegym.read_log(clicks(rng), weight="weight"), "1") for _ in range(60)]
    assert sum(0.04 in each.interval for each in found) >= 53
    assert sum(each.verdict == "supported" for each in found) >= 54


def test_the_scale_of_weights_is_irrelevant_and_their_name_declares_nothing():
    table = clicks(np.random.default_rng(0))
    small, large = (
        opegym.evaluate(opegym.read_log(table.assign(w=table.weight * scale), weight="w"), "1")
        for scale in (1e-3, 1e3)
    )
    assert small.interval == pytest.approx(large.interval)
    undeclared = opegym.evaluate(opegym.read_log(table), "1")
    assert undeclared.value == pytest.approx(table.reward[table.action == 1].mean())
    assert any("weight=" in assumption for assumption in undeclared.assumptions)


def trial(rng, patients=3000, after_bad_visits=False):
    """Over four visits the drug is worth -22 and no drug -20. Those who take it leave."""
    age, stays, tables = rng.uniform(30, 80, patients), np.ones(patients, dtype=bool), []
    for step in range(4):
        drug, luck = rng.random(patients) < 0.5, rng.normal(size=patients)
        chance = np.where(luck < 0, 0.4, 0.05) if after_bad_visits else np.where(drug, 0.35, 0.02)
        leaves = (rng.random(patients) < chance) & (step < 3)
        visit = {
            "episode": range(patients),
            "step": step,
            "age": age,
            "action": np.where(drug, "drug", "none"),
            "reward": luck - 5 - drug / 2,
            "propensity": 0.5,
            "terminated": step == 3,
            "truncated": leaves,
        }
        tables.append(pd.DataFrame(visit)[stays])
        stays &= ~leaves
    return pd.concat(tables)


@pytest.mark.slow
@pytest.mark.parametrize("observation", ["age", None])
@pytest.mark.parametrize("unflagged", [[], ["truncated"]])
def test_drop_out_does_not_make_a_harmful_drug_look_good(observation, unflagged):
    table = trial(np.random.default_rng(0)).drop(columns=unflagged)
    log = opegym.read_log(table, observation=observation, horizon=4)
    found = opegym.compare(log, {"drug": "drug", "none": "none"}, level=0.999)
    for name, truth in {"drug": -22, "none": -20, "logger": -21}.items():
        assert truth in found.estimates[name].interval
    assert found.deploy == "none"
    lost = 1 - (table.step == 3).sum() / 3000
    assert found.estimates["drug"].diagnostics["lost_share"] == pytest.approx(lost)


@pytest.mark.slow
@pytest.mark.parametrize("method", WEIGHTED)
def test_weights_allow_for_leaving_after_a_bad_visit(method):
    log = opegym.read_log(trial(np.random.default_rng(0), after_bad_visits=True), horizon=4)
    found = opegym.evaluate(log, [0.4, 0.6], method=method, level=0.999)
    assert (-20.8 in found.interval, found.verdict) == (True, "supported")


def test_a_model_does_not_allow_for_leaving_after_a_bad_visit():
    log = opegym.read_log(trial(np.random.default_rng(0), after_bad_visits=True), horizon=4)
    found = opegym.evaluate(log, "drug", method="model")
    assert "drop-out" in {check.name for check in found.checks if check.outcome == "failed"}


def test_late_outcomes_are_noticed_and_can_be_declared_pending():
    rng, rows = np.random.default_rng(0), 60_000
    action, day = rng.integers(2, size=rows), np.sort(rng.uniform(0, 30, rows))
    converts = 1.0 * (rng.random(rows) < 0.02 + 0.02 * action)
    known = day + rng.exponential(np.where(action, 10, 1)) < 30
    table = pd.DataFrame({"action": action, "propensity": 0.5, "reward": converts * known})
    found = opegym.evaluate(opegym.read_log(table), "1")
    assert (found.verdict, "reward-drift" in codes(found)) == ("doubtful", True)
    declared = opegym.read_log(table.assign(reward=table.reward.where(known)), pending=True)
    found = opegym.evaluate(declared, "1", level=0.999)
    assert (0.04 in found.interval, found.verdict) == (True, "supported")


@pytest.mark.slow
def test_masks_limit_the_target_and_the_fitted_logger():
    rng, rows = np.random.default_rng(0), 10_000
    member = rng.random(rows) < 0.5  # They may take action 3, and they spend more.
    action = rng.integers(3 + member)
    table = {
        "observation": rng.integers(3, size=rows),
        "action": action,
        "reward": np.array([0, 0.1, 0.2, 1])[action] + member + rng.normal(size=rows) / 2,
        "action_mask": [[True, True, True, bool(each)] for each in member],
    }
    log = opegym.read_log(pd.DataFrame(table))
    for target, truth in {"uniform": (0.1 + 1.325) / 2, "0": 0.5}.items():
        found = opegym.evaluate(log, target, level=0.999)
        assert (truth in found.interval, found.verdict) == (True, "supported")
    with pytest.raises(opegym.OpegymError, match="row"):
        opegym.evaluate(log, "3")


def four_visits(rng, patients=8000):
    episode, step = np.divmod(np.arange(4 * patients), 4)
    action = rng.integers(2, size=len(step))
    return pd.DataFrame({"episode": episode, "step": step, "action": action, "propensity": 0.5})


def until_leaving(table, leaves):
    table = table.assign(truncated=leaves | (table.step == 3))
    return table[table.groupby("episode").truncated.cumsum() == table.truncated]


@pytest.mark.slow
def test_another_outcome_allows_for_leaving_because_of_the_reward():
    rng = np.random.default_rng(0)
    table = four_visits(rng)
    sick = rng.random(len(table)) < np.where(table.action, 0.5, 0.2)
    was_sick = 1 * (np.roll(sick, 1) & (table.step > 0))
    cost = was_sick + rng.normal(size=len(table)) / 3
    table = table.assign(observation=was_sick, reward=table.action - sick, cost=cost)
    leaves = rng.random(len(table)) < np.where(sick, 0.6, 0.02)
    log = opegym.read_log(until_leaving(table, leaves), horizon=4)
    found = opegym.evaluate(log, 1, outcome="cost", level=0.999)
    assert (1.5 in found.interval, found.verdict) == (True, "supported")
    assert opegym.evaluate(log, 1, outcome="cost", method="model").verdict == "doubtful"
    compared = opegym.compare(log, {"on": 1}, guardrails={"cost": ("lower", 0.42)}, level=0.999)
    assert 0.45 in compared.guardrails["cost"]["on"].difference.interval


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pdis", "wdr"])
def test_the_event_that_makes_people_leave_still_counts(method):
    rng = np.random.default_rng(0)
    table = four_visits(rng)
    event = rng.random(len(table)) < np.where(table.action, 0.012, 0.002)
    table = table.assign(reward=0.2 * table.action - 30 * event)
    log = opegym.read_log(until_leaving(table, event), horizon=4)
    found = opegym.compare(log, {"on": 1}, method=method).estimates
    assert found["on"].value == pytest.approx(-0.64, abs=0.35)
    assert found["logger"].value == pytest.approx(-0.44, abs=0.15)
    assert found["on"].verdict == "doubtful"  # Nobody shows what follows the event.


def test_outcomes_that_are_pending_from_some_step_on():
    rng = np.random.default_rng(0)
    table = four_visits(rng, 4000)
    known_steps = np.where(rng.random(4000) < 0.4, rng.integers(4, size=4000), 4)
    reward = table.action + rng.normal(size=len(table))
    table = table.assign(reward=reward.where(table.step < known_steps[table.episode]))
    found = opegym.evaluate(opegym.read_log(table, pending=True), "uniform", method="pdis")
    assert found.diagnostics["mean_weight"] == pytest.approx(1, abs=0.03)
    assert (found.value, found.verdict) == (pytest.approx(2, abs=0.15), "supported")


@pytest.mark.slow
def test_drop_out_and_masks_count_on_shards_as_in_memory(tmp_path):
    rng = np.random.default_rng(0)
    masked = visits(rng, 1000, 1).assign(action_mask=[[True, True]] * 1000)
    logs = [opegym.read_log(trial(rng), horizon=4), opegym.read_log(masked)]
    for number, log in enumerate(logs):
        log.save(tmp_path / str(number) / "0.parquet")
        found = opegym.compare(opegym.scan_log(tmp_path / str(number)), {"even": "uniform"})
        assert_close(found.to_dict(), opegym.compare(log, {"even": "uniform"}).to_dict())


def test_one_huge_weight_does_not_blind_the_checks():
    rng = np.random.default_rng(0)
    table = visits(rng, 5000, 1).assign(action=1 * (rng.random(5000) < 0.62), w=1.0)
    table.loc[7, "w"] = 60
    found = opegym.evaluate(opegym.read_log(table, weight="w"), "uniform", method="wpdis")
    assert "wrong-propensities" in codes(found)
    table.loc[:3, "w"] = 100
    found = opegym.evaluate(opegym.read_log(table, weight="w"), "uniform", method="wpdis")
    assert (found.verdict, "untested" in codes(found)) == ("doubtful", True)


def test_a_missing_propensity_is_seen_whatever_its_weight():
    table = clicks(np.random.default_rng(0))
    table.loc[table.index[table.weight == 1][:2], "propensity"] = np.nan
    found = opegym.evaluate(opegym.read_log(table, weight="weight"), "1", method="wpdis")
    assert "wrong-propensities" in codes(found)


@pytest.mark.parametrize("method", ["wdr", "model"])
def test_an_event_that_no_unit_had_may_be_in_the_next_unit(method):
    table = visits(np.random.default_rng(0), 40, 200).assign(reward=0.0)
    log = opegym.read_log(table, unit="user_id", reward_range=(0, 1))
    found = opegym.evaluate(log, "1", method=method)
    assert found.interval.high == pytest.approx(np.log(40) / 40, rel=0.05)


def test_a_target_known_only_at_the_logged_actions_cannot_correct_fitted_propensities():
    rng = np.random.default_rng(0)
    table = visits(rng, 2000, 1).assign(x=rng.normal(size=2000), half=0.5)
    log = opegym.read_log(table.assign(sure=1.0 * table.action), observation="x", propensity=False)
    assert opegym.evaluate(log, {"probability": "sure"}).verdict == "supported"
    assert opegym.evaluate(log, {"probability": "half"}).verdict == "doubtful"


def test_leaving_may_follow_a_next_observation_that_the_log_shows():
    rng = np.random.default_rng(0)
    table = four_visits(rng)
    falls_ill = 1 * (rng.random(len(table)) < 0.4)
    ill = np.roll(falls_ill, 1) * (table.step > 0)
    table = table.assign(observation=ill, next_observation=falls_ill, reward=-ill)
    leaves = rng.random(len(table)) < np.where(falls_ill, 0.5, 0.05)
    log = opegym.read_log(until_leaving(table, leaves), horizon=4)
    for found in opegym.compare(log, {"even": "uniform"}, method="wdr").estimates.values():
        assert found.value == pytest.approx(-1.2, abs=0.05)


@pytest.mark.parametrize("method", ["model", "wdr"])
def test_a_few_rows_with_most_of_the_weight_are_doubtful(method):
    table = visits(np.random.default_rng(0), 4000, 1).assign(w=[1000] * 4 + [1] * 3996)
    found = opegym.evaluate(opegym.read_log(table, weight="w"), "1", method=method)
    assert (found.verdict, "low-sample-size" in codes(found)) == ("doubtful", True)


def test_a_few_clicks_of_unequal_weight_are_supported_and_covered():
    rng, found = np.random.default_rng(0), []
    for _ in range(40):
        chance = rng.uniform(0.1, 0.9, 1500)
        shown, clicked = rng.random(1500) < chance, rng.random(1500) < 0.02 * (1 - chance)
        propensity = np.where(shown, chance, 1 - chance)
        table = {"x": chance, "action": 1 * shown, "propensity": propensity, "reward": 1 * clicked}
        found.append(opegym.evaluate(opegym.read_log(table, observation="x"), 1, method="wis"))
    assert sum(each.verdict == "supported" and 0.01 in each.interval for each in found) >= 36
