"""An action that gives a hidden state away must not pass for a logger's harmless habit."""

import numpy as np
import pytest

import opegym
from opegym_evaluators.data import Batch
from opegym_evaluators.premises.habits import is_more_than_habit
from opegym_evaluators.premises.hidden_state import check_hidden_state

PEOPLE, PAGES = 1500, 4


def as_log(page, action, reward):
    episode, step = np.indices(action.shape)
    columns = {"episode": episode, "step": step, "observation": page, "action": action}
    columns["reward"] = reward
    return opegym.read_log({k: v.ravel() for k, v in columns.items()}, horizon=action.shape[1])


def tastes(rng, steps, by_page):
    """The logger nearly always offers what suits a lasting taste. Only the taste sets the reward."""
    page, taste = rng.integers(PAGES, size=(PEOPLE, steps)), rng.integers(2, size=(PEOPLE, 1))
    strays = rng.random(page.shape) < 0.03
    action = np.where(strays, rng.integers(60, size=page.shape), taste + 2 * page * by_page)
    return as_log(page, action, taste + rng.normal(size=page.shape))


def habits(rng, steps, actions):
    """The logger repeats itself, or draws from a lopsided table for the page and the step."""
    page = rng.integers(PAGES, size=(PEOPLE, steps))
    table = rng.dirichlet(np.full(actions, 0.3), (steps, PAGES)).cumsum(axis=2)
    action = (table[np.arange(steps), page] < rng.random((*page.shape, 1))).sum(axis=2)
    for step in range(1, steps):
        action[:, step] = np.where(rng.random(PEOPLE) < 0.4, action[:, step - 1], action[:, step])
    return as_log(page, action, action % 2 + rng.normal(size=page.shape))


@pytest.mark.parametrize("by_page", [False, True])
@pytest.mark.parametrize("steps", [2, 3])
def test_a_state_that_the_action_gives_away_does_not_pass(steps, by_page):
    for seed in range(5):
        log = tastes(np.random.default_rng(seed), steps, by_page)
        assert check_hidden_state(Batch(log)).outcome != "passed"


def test_an_offer_that_only_marks_the_best_customers_is_not_called_better():
    log = tastes(np.random.default_rng(0), 2, by_page=False)
    assert opegym.evaluate(log, 1).verdict == "doubtful"
    found = opegym.improve(log)
    assert found.gain.interval.low > 0, "No policy gains anything, but the counts say so."
    assert not found.safe


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "actions"), [(2, 2), (2, 60), (3, 8)])
def test_a_habit_is_seldom_taken_for_more(steps, actions):
    logs = (habits(np.random.default_rng(seed), steps, actions) for seed in range(40))
    assert sum(is_more_than_habit(Batch(log)) for log in logs) <= 2
