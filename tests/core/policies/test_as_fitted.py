"""Classifiers and rules get the observation's columns as the user's table had them."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import opegym

ROWS = 60


def log_for(best, table, observation):
    """Return a log in which the policy that takes `best` is worth exactly 1."""
    both = pd.concat([table.assign(action=x, reward=1.0 * (best == x)) for x in (0, 1)])
    return opegym.read_log(both.assign(propensity=0.5), observation=observation)


def value(log, target):
    return opegym.evaluate(log, target, method="is").value


def encoder():
    return OneHotEncoder(handle_unknown="ignore")


@pytest.mark.parametrize("gap", [None, np.nan])
@pytest.mark.parametrize("labels", [["a", "b"], [True, False], ["true", "false"]])
@pytest.mark.parametrize("named", [True, False])
def test_a_classifier_gets_the_gaps_and_flags_that_it_was_fitted_on(gap, labels, named):
    table = pd.DataFrame({"kind": pd.Series([*labels, gap] * (ROWS // 3), dtype=object)})
    for best in np.eye(3, dtype=int)[:, np.arange(ROWS) % 3]:
        model = make_pipeline(encoder(), DecisionTreeClassifier())
        model.fit(table if named else table.to_numpy(), best)
        assert value(log_for(best, table, "kind"), model) == 1


@pytest.mark.parametrize("gap", [None, np.nan])
def test_an_imputer_finds_the_gaps(gap):
    city = pd.Series(["a", "b", gap] * (ROWS // 3), dtype=object)
    table, best = pd.DataFrame({"x": 0.5, "city": city}), 1 * city.isna()
    filled = SimpleImputer(missing_values=gap, strategy="constant", fill_value="unknown")
    columns = make_column_transformer((make_pipeline(filled, OneHotEncoder()), ["city"]))
    model = make_pipeline(columns, DecisionTreeClassifier()).fit(table, best)
    assert value(log_for(best, table, ["city", "x"]), model) == 1


def test_a_classifier_is_never_given_another_column():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(ROWS, 2)), columns=["age", "risk"])
    best = 1 * (table.risk > 0)
    model = DecisionTreeClassifier().fit(table[["risk"]], best)
    with pytest.raises(opegym.OpegymError, match=r"needs 'risk'.*columns are 'age'"):
        value(log_for(best, table, "age"), model)
    assert value(log_for(best, table, "risk"), model) == 1
    assert value(log_for(best, table, ["age", "risk"]), model) == 1


@pytest.mark.parametrize("observation", [["city", "member"], "x"])
@pytest.mark.parametrize(
    "rule",
    [
        lambda df: df.city.isna() * 1,
        lambda df: pd.isna(df["city"]) * 1,
        lambda df: df.member.eq(True) * 1,
        lambda df: np.where(df.member, 1, 0),
    ],
)
def test_a_rule_gets_gaps_and_flags_whether_or_not_they_are_observed(observation, rule):
    table = pd.DataFrame({"city": ["a", None] * 30, "member": [True, False, None] * 20, "x": 0.5})
    assert value(log_for(rule(table), table, observation), rule) == 1


def test_a_rule_tells_long_ids_apart_beside_a_gap():
    table = pd.DataFrame({"shop": pd.array([2**60, 2**60 + 1, None] * 20), "x": 0.5})

    def rule(df):
        return df["shop"].isin([2**60 + 1]) * 1

    assert value(log_for(rule(table), table, "x"), rule) == 1
