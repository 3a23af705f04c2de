"""Functions that run on one observation and on a data frame alike."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import opegym
from opegym.targets import target_policy
from opegym_core.policies.replay import replay

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.uniform(1, 2, (400, 3)), columns=["x", "y", "dose"]).assign(
    i=RNG.integers(2, size=400), j=RNG.integers(2, size=400), reward=0.0
)
CHOICES = opegym.read_log(TABLE, observation=["x", "y"], action="i")
DOSES = opegym.read_log(TABLE, observation=["x", "y"], action="dose")


def drawn(log, given):
    policy = target_policy(log, given)
    return policy.draw_actions(next(replay(policy, log))[1], np.random.default_rng(0)).ravel()


@pytest.mark.parametrize(
    ("log", "rule"),
    [
        (CHOICES, lambda df: df["x"] > df["x"].mean()),
        (CHOICES, lambda df: (df["x"] + df["y"] >= np.median(df["x"] + df["y"])).astype(int)),
        (CHOICES, lambda df: (df["x"] - df["x"].mean()) / df["x"].std() > 1),
        (CHOICES, lambda df: df["x"] == df["x"].max()),
        (CHOICES, lambda df: {0: df["x"] / df["x"].max(), 1: 1 - df["x"] / df["x"].max()}),
        (DOSES, lambda df: df["x"] / df["x"].max()),
        (DOSES, lambda df: stats.norm(df["x"] - df["x"].mean(), 1)),
    ],
)
def test_a_rule_that_means_nothing_on_one_row_gets_the_table(log, rule):
    assert "whole table" in target_policy(log, rule).description
    assert drawn(log, rule) == pytest.approx(drawn(log, rule(TABLE)))


def test_such_a_rule_must_still_give_actions():
    with pytest.raises(opegym.OpegymError, match=r"same answer.*from 0 to 1 are not actions"):
        target_policy(CHOICES, lambda df: df["x"] / df["x"].max())


def test_two_meaningful_readings_are_refused():
    def rule(df):
        return (df["x"] > df["x"].mean()) | (df["y"] > 1.5)

    with pytest.raises(opegym.OpegymError, match=r"function\(df\).*df.apply"):
        target_policy(CHOICES, rule)


def test_two_readings_of_doses_are_refused_and_each_can_be_written():
    def function(o):
        return np.mean([o["x"], o["y"]]) * o["x"]

    with pytest.raises(opegym.OpegymError, match=r"function\(df\).*df.apply"):
        target_policy(DOSES, function)
    whole = TABLE[["x", "y"]].to_numpy().mean() * TABLE.x
    assert drawn(DOSES, function(TABLE)) == pytest.approx(whole)
    doses = drawn(DOSES, TABLE.apply(function, axis=1))
    assert doses == pytest.approx((TABLE.x + TABLE.y) / 2 * TABLE.x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("observation", "function"),
    [
        (["x", "y"], lambda o: o["x"] > o["y"]),
        (["x", "y"], lambda o: o["x"] + RNG.normal() > 1.5),
        (["x", "y"], lambda o: [o["x"] - 1, 2 - o["x"], 0]),
        (["x", "y"], lambda o: np.argmax([o["x"], o["y"]])),
        (["i", "j"], lambda o: (o["i"] > 0) + (o["j"] > 0)),
        ("j", lambda o: np.eye(3)[o]),
    ],
)
def test_functions_of_one_observation_stay_so(observation, function):
    log = opegym.read_log(TABLE.assign(action=0), observation=observation, actions=3)
    assert "one observation" in target_policy(log, function).description
