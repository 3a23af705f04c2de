"""Every form of target answers for a log's rows."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import opegym
from opegym.studies.generator import FAMILIES

WANTED = np.array([[0.75, 0.25], [0.4, 0.6], [0.75, 0.25]])
TABLE = pd.DataFrame(
    {"observation": ["a", "b", "a"], "action": [1, 0, 0], "reward": 1.0, "p0": WANTED[:, 0]}
).assign(p1=WANTED[:, 1], chance=[0.25, 0.4, 0.75], dose=[0.5, 1.5, 2.25])


@pytest.mark.parametrize(
    "policy",
    [
        WANTED[:2],
        ["p0", "p1"],
        {"a": {0: 0.75, 1: 0.25}, "b": {0: 0.4, 1: 0.6}},
        lambda observation: WANTED[int(observation == "b")],
    ],
    ids=["table", "columns", "dict", "function"],
)
def test_each_form_gives_the_same_rows(policy):
    target = opegym.TargetRows(opegym.read_log(TABLE), policy)
    assert target.probabilities() == pytest.approx(WANTED)
    assert target.logged() == pytest.approx(TABLE.chance)


def test_a_target_given_by_the_logged_action_says_no_more():
    target = opegym.TargetRows(opegym.read_log(TABLE), {"probability": "chance"})
    assert target.logged() == pytest.approx(TABLE.chance)
    with pytest.raises(opegym.NotApplicableError):
        target.probabilities()


def test_a_memory_follows_the_logged_actions_in_episodes_of_any_length():
    class Repeats(opegym.Policy):
        def probabilities(self, observation, step, memory):
            return np.eye(4)[memory]

        def remember(self, memory, observation, action):
            return action

    log = opegym.collect(gym.make("FrozenLake-v1"), "uniform", 20, seed=0)
    last = np.where(log.step > 0, np.roll(log.action, 1), 0)
    target = opegym.TargetRows(log, Repeats())
    assert np.array_equal(target.probabilities(), np.eye(4)[last])
    assert np.array_equal(target.sample(), last)


def test_a_dose_has_a_density_and_draws():
    doses = np.random.default_rng(0).normal(size=200)
    log = opegym.read_log({"action": doses, "reward": 1.0 + doses, "advice": 2 * doses})
    spread, fixed = (opegym.TargetRows(log, x) for x in (stats.norm(1, 2), "advice"))
    assert spread.logged() == pytest.approx(stats.norm(1, 2).pdf(doses))
    assert fixed.sample().ravel() == pytest.approx(2 * doses)
    with pytest.raises(opegym.NotApplicableError, match="sample"):
        fixed.probabilities()


def test_a_slate_is_drawn_by_slot_and_listed_whole():
    rows = {"first": [0, 1], "second": [1, 0], "reward": [1.0, 2.0], "x": [1, 1], "y": [0, 0]}
    target = opegym.TargetRows(opegym.read_log(rows, action=["first", "second"]), ["x", "y"])
    assert target.sample().tolist() == [[1, 0], [1, 0]]
    assert target.logged().tolist() == [0, 1]
    assert target.probabilities().tolist() == [[0, 0, 1, 0]] * 2


@pytest.mark.parametrize("family", ["sparse-mdp", "hidden-type", "catalogue", "masks"])
def test_the_generators_targets_answer(family):
    problem = FAMILIES[family].draw(np.random.default_rng(1))
    log, target = problem.log, opegym.TargetRows(problem.log, problem.target)
    chances = target.probabilities()
    assert chances.sum(axis=1) == pytest.approx(1)
    assert chances[np.arange(log.steps), log.action] == pytest.approx(target.logged())
