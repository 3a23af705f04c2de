import gymnasium as gym
import numpy as np
import pytest

import opegym
from support import maintenance

ACTIONS = np.array([0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0])


def said(log, policy):
    return " ".join(opegym.evaluate(log, policy, method="wis").assumptions)


@pytest.fixture(scope="module")
def log():
    return opegym.collect(maintenance(), "uniform", 30, seed=0)


@pytest.mark.parametrize("form", [ACTIONS, list(ACTIONS), lambda o: ACTIONS[o]])
def test_an_action_for_each_observation(form):
    assert opegym.true_value(gym.make("FrozenLake-v1"), form) == pytest.approx(0.7401649)


@pytest.mark.parametrize("form", [1, np.int64(1), lambda o: 1, [1, 1]])
def test_an_action_to_always_take(form):
    assert opegym.true_value(maintenance(), form) == pytest.approx(-13)


def test_a_function_may_return_a_label():
    log = opegym.read_log({"action": ["wait", "treat"], "reward": [0, 3], "propensity": [0.5] * 2})
    assert opegym.evaluate(log, lambda o: "treat", method="is").value == 3


def test_a_continuous_action_to_always_take():
    env = gym.make("Pendulum-v1", max_episode_steps=3)
    assert opegym.collect(env, 0.5, 1, seed=0).action.tolist() == [[0.5]] * 3
    with pytest.raises(opegym.OpegymError, match="must be from"):
        opegym.collect(env, [2.5], 1)


@pytest.mark.parametrize("form", [[0.3, 0.7], {0: 0.3, 1: 0.7}])
def test_one_reading_needs_no_remark(log, form):
    assert opegym.true_value(maintenance(), form) == pytest.approx(
        opegym.true_value(maintenance(), [[0.3, 0.7]] * 2)
    )
    assert "read as" not in said(log, form)


def test_a_list_of_tables_as_long_as_the_horizon_says_that_it_is_by_step():
    log = opegym.collect(maintenance(horizon=2), [[[1, 0]] * 2, [[0, 1]] * 2], 3, seed=0)
    assert (log.action == log.step).all()
    assert "one table for each step" in log.info.notes[0]


@pytest.mark.parametrize("form", [[1, 1, 1], [0, 2], 7, 0.5, None, [[1, 1], [1, 0]]])
def test_a_refusal_names_the_forms(log, form):
    with pytest.raises(opegym.OpegymError, match=r"an action for each observation, .*a function"):
        opegym.evaluate(log, form)


def test_a_function_that_returns_no_action_is_refused(log):
    with pytest.raises(opegym.OpegymError, match=r"must return an action.*found 0\.7"):
        opegym.evaluate(log, lambda o: 0.7)


@pytest.mark.parametrize("target", [10, "10", "planned", lambda observation: 10])
def test_a_number_names_its_label_among_words(target):
    table = {"action": ["none", "10", "20"] * 20, "reward": [0.0, 1.0, 2.0] * 20}
    log = opegym.read_log(table | {"planned": [10] * 60})
    assert opegym.evaluate(log, target, method="wis").value == pytest.approx(1.0)
