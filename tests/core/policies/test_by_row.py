import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import opegym
from opegym.targets import target_policy
from opegym_core.errors import NotApplicableError
from opegym_core.policies.columns import ColumnPolicy
from opegym_core.policies.replay import replay

COLUMNS = {"episode": "patient", "step": "visit", "observation": "age", "action": "care"}


def visits():
    """Two visits each, with the rows in no order."""
    rng = np.random.default_rng(0)
    age, treated = rng.uniform(20, 90, 300), rng.random(300) < 0.5
    frame = pd.DataFrame(
        {
            "patient": np.arange(300) // 2,
            "visit": np.arange(300) % 2,
            "age": age,
            "care": np.where(treated, "treat", "wait"),
            "reward": treated * (age - 55) / 20 + rng.normal(size=300),
            "propensity": 0.5,
            "advice": np.where(age > 60, "treat", "wait"),
            "p_treat": age / 100,
            "p_wait": 1 - age / 100,
            "p_logged": np.where(treated, age / 100, 1 - age / 100),
        }
    )
    return frame.sample(frac=1, random_state=0).reset_index(drop=True)


TABLE = visits()
LOG = opegym.read_log(TABLE, **COLUMNS)
CHANCES = TABLE[["p_treat", "p_wait"]].set_axis(["treat", "wait"], axis=1)
OVER_60 = {
    "column": "advice",
    "series": TABLE.advice,
    "polars": pl.Series(TABLE.advice.tolist()),
    "array": TABLE.advice.to_numpy(),
    "list": TABLE.advice.tolist(),
    "one-column frame": TABLE[["advice"]],
    "rule": lambda df: np.where(df.age > 60, "treat", "wait"),
    "mapped rule": lambda df: df["age"].gt(60).map({True: "treat", False: "wait"}),
    "rule that sorts": lambda df: df.sort_values("age").advice,
}
BY_AGE = {
    "columns": ["p_treat", "p_wait"],
    "one of two columns": {"treat": "p_treat"},
    "as typed": "wait:p_wait",
    "one of two arrays": {"wait": TABLE.p_wait},
    "matrix": CHANCES.to_numpy(),
    "frame": CHANCES[["wait", "treat"]],
    "rule for a matrix": lambda df: np.column_stack([df.p_treat, df.p_wait]),
    "rule for a dict": lambda df: {"treat": df.age / 100},
    "rule for a frame": lambda df: pd.DataFrame({"wait": df.p_wait, "treat": df.p_treat}),
    "logged column": {"probability": "p_logged"},
    "logged array": {"probability": TABLE.p_logged.to_numpy()},
}


def over_60(age):
    return "treat" if age > 60 else "wait"


def by_age(age):
    return {"wait": 1 - age / 100, "treat": age / 100}


def taken(policy, log):
    blocks = replay(policy, log)
    return np.concatenate([policy.action_probability(s, log.action[rows]) for rows, s in blocks])


@pytest.mark.parametrize(
    ("form", "function"),
    [pytest.param(form, over_60, id=name) for name, form in OVER_60.items()]
    + [pytest.param(form, by_age, id=name) for name, form in BY_AGE.items()],
)
def test_all_ways_of_writing_a_policy_agree(form, function):
    options = {"method": "wpdis", "interval": "bootstrap", "resamples": 20}
    found, expected = (opegym.evaluate(LOG, given, **options) for given in (form, function))
    assert (found.value, *found.interval) == pytest.approx((expected.value, *expected.interval))
    assert any("on each row" in text and "read from" in text for text in found.assumptions)
    resample = LOG[[7, 7, 140, 3]][::-1]
    assert taken(target_policy(LOG, form), resample) == pytest.approx(
        taken(target_policy(LOG, function), resample)
    )


def test_values_for_a_slice_are_in_the_order_of_its_rows_in_the_table():
    part = LOG[40:90]
    kept = TABLE.advice.to_numpy()[np.sort(part.table_row)]
    assert (
        taken(target_policy(part, kept), part) == taken(target_policy(LOG, "advice"), part)
    ).all()
    with pytest.raises(NotApplicableError, match="only on the log's rows"):
        taken(target_policy(part, kept), LOG)
    with pytest.raises(opegym.OpegymError, match="repeats rows"):
        target_policy(LOG[[0, 0]], ["treat", "wait", "wait", "wait"])


def test_a_rule_sees_neither_the_action_nor_the_reward():
    with pytest.raises(opegym.OpegymError, match=r"one observation: .*data frame.*KeyError: 'rew"):
        target_policy(LOG, lambda df: df["reward"] > 0)
    seen = []
    target_policy(LOG, lambda df: (df.advice, seen.append(list(df)))[0])
    assert seen == [["age", "advice", "p_treat", "p_wait", "p_logged"]]


def test_a_rule_finds_its_column_in_a_saved_log(tmp_path):
    LOG.save(tmp_path / "log.parquet")
    log = opegym.read_log(tmp_path / "log.parquet")
    assert (
        taken(target_policy(log, OVER_60["rule"]), log) == taken(target_policy(LOG, over_60), LOG)
    ).all()


@pytest.mark.parametrize("form", ["p_treat", TABLE.p_treat])
def test_one_column_of_chances_is_unclear_with_two_actions(form):
    with pytest.raises(opegym.OpegymError, match=r"\{'wait': column\}.*\{'probability': column\}"):
        target_policy(LOG, form)


def test_with_more_actions_it_must_be_marked_as_the_chance_of_the_logged_one():
    log = opegym.read_log(TABLE, **COLUMNS, actions=["refer", "treat", "wait"])
    with pytest.raises(opegym.OpegymError, match=r"\{'probability': column\}"):
        target_policy(log, "p_logged")
    policy = target_policy(log, {"probability": "p_logged"})
    assert "probability of the logged action" in policy.description
    assert taken(policy, log) == pytest.approx(taken(target_policy(log, by_age), log))
    with pytest.raises(NotApplicableError, match="Use 'wpdis'"):
        policy.draw_actions(next(replay(policy, log))[1], np.random.default_rng(0))
    with pytest.raises(opegym.OpegymError, match="a column for each action"):
        target_policy(log, lambda df: df.p_treat)


def test_bad_probabilities_name_the_table_row():
    wrong = CHANCES.to_numpy().copy()
    wrong[[17, 40]] = 0.3
    with pytest.raises(opegym.OpegymError, match=r"row 17 \(from 0\).*sums to 0.6"):
        target_policy(LOG, wrong)


def test_rows_that_follow_a_discrete_observation_become_a_table():
    table = TABLE.assign(age=(TABLE.age > 60).astype(int))
    log = opegym.read_log(table, **COLUMNS)
    forms = [{0: "wait", 1: "treat"}, ["wait", "treat"], table.advice, lambda df: df.advice]
    values = [opegym.evaluate(log, form, method="model").value for form in forms]
    assert values == pytest.approx([values[0]] * 4)
    assert isinstance(target_policy(log, CHANCES), ColumnPolicy)


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("treat", "The target always takes 'treat'."),
        ("uniform", "The target takes every action with equal probability."),
        ([0.2, 0.8], "'treat' with probability 0.2, 'wait' with probability 0.8."),
        (over_60, "a function of one observation"),
    ],
)
def test_a_result_says_how_it_read_the_target(form, words):
    assert words in " ".join(opegym.evaluate(LOG, form, method="wpdis").assumptions)


@pytest.mark.parametrize("observation", ["age", "advice", "years", False])
def test_a_series_of_the_wrong_length_is_counted(observation):
    table = TABLE.assign(years=TABLE.age.astype(int) // 10 * 10).reset_index(drop=True)
    log = opegym.read_log(table, **COLUMNS | {"observation": observation})
    with pytest.raises(opegym.OpegymError, match="has 50 values for 300 rows"):
        target_policy(log, table.advice[:50])


def test_a_series_by_observation_may_list_more_than_the_log_shows():
    log = opegym.read_log(TABLE.assign(age=TABLE.visit), **COLUMNS)
    found = target_policy(log, pd.Series(["wait", "treat", "wait"]))
    assert (taken(found, log) == taken(target_policy(log, ["wait", "treat"]), log)).all()


def test_a_missing_value_names_the_table_row():
    gaps = TABLE.where(np.broadcast_to(np.arange(300)[:, None] != 5, TABLE.shape))
    for form in (gaps.advice, gaps.advice.astype("string"), {"treat": gaps.p_treat}):
        with pytest.raises(opegym.OpegymError, match=r"no value in row 5 \(from 0\)"):
            target_policy(LOG, form)


def test_an_index_out_of_order_has_two_readings():
    doses = opegym.read_log(TABLE.assign(care=TABLE.p_treat), **COLUMNS)
    by_age = TABLE.sort_values("age")
    forms = [(LOG, by_age.advice), (LOG, CHANCES[::-1]), (LOG, {"wait": by_age.p_wait})]
    for log, form in [*forms, (doses, stats.norm(by_age.p_wait, 0.5))]:
        with pytest.raises(opegym.OpegymError, match=r"\.to_numpy\(\).*\.sort_index\(\)"):
            target_policy(log, form)
    restored = target_policy(LOG, by_age.advice.sort_index())
    assert (taken(restored, LOG) == taken(target_policy(LOG, over_60), LOG)).all()
    alike = target_policy(LOG, by_age.assign(advice="wait").advice)
    assert (taken(alike, LOG) == taken(target_policy(LOG, "wait"), LOG)).all()


@pytest.mark.parametrize("form", [("e",), ["e"], "e", {"s1": "e"}, {"s1": "new"}, lambda _: ("e",)])
def test_a_short_slate_names_the_missing_slot(form):
    table = pd.DataFrame({"s1": list("ded"), "s2": list("dde"), "new": "e", "reward": 1.0})
    with pytest.raises(opegym.OpegymError, match="slot 's2' is missing"):
        target_policy(opegym.read_log(table, action=["s1", "s2"]), form)
