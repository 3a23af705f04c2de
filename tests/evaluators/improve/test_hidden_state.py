"""Planning from a confounded log, and the controller that comes of it."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from opegym_core.files.learned import to_plain
from opegym_core.policies.learned.controller import ControllerPolicy, ControllerTables
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.signals import Gauge, Signals
from opegym_evaluators.data import Batch
from opegym_evaluators.improve.hidden_state import plan_with_hidden_state
from opegym_evaluators.nuisance.latent.fit import fit_latent
from opegym_evaluators.options import Options

TWO_STATES = Options(hidden_states=2)


def guessing_game(episodes=1200, steps=4):
    """A side that lasts is seen through noise, and a right guess pays 1. The logger sees the side."""
    rng = np.random.default_rng(0)
    side, size = rng.integers(2, size=episodes).repeat(steps), episodes * steps
    guess, sign = (np.where(rng.random(size) < 0.75, side, 1 - side) for _ in range(2))
    return pd.DataFrame(
        {
            "episode": np.arange(size) // steps,
            "step": np.arange(size) % steps,
            "sign": np.array(["east", "west"])[sign],
            "level": 100 + 10 * (side + rng.normal(size=size) / 2),
            "noise": rng.normal(size=size),
            "action": np.array(["left", "right"])[guess],
            "reward": 1.0 * (guess == side),
        }
    )


def learned(table, observation="sign", options=TWO_STATES, **reading):
    log = opegym.read_log(table, observation=observation, horizon=4, **reading)
    return plan_with_hidden_state(Batch(log), options)


def last_action(policy, signs, **more):
    episode = pd.DataFrame({"sign": signs, "action": "left"})
    return policy.act(episode, **more).iloc[-1]


@pytest.fixture(scope="module")
def guesser():
    return learned(guessing_game())


def test_it_repairs_as_well_as_any_policy_of_the_observation_and_step():
    env = gym.make("Maintenance-POMDP-v0")
    policy = plan_with_hidden_state(Batch(opegym.collect(env, "expert", 3000, seed=0)), TWO_STATES)
    assert opegym.true_value(env, policy) >= -12.3
    assert len(policy.to_pandas()) <= 8


def test_it_remembers_the_majority_of_the_signs(guesser):
    assert last_action(guesser, ["east", "east", "west"]) == "left"
    assert last_action(guesser, ["west", "west", "east"]) == "right"
    assert guesser.tables.beliefs[0] == pytest.approx([0.5, 0.5], abs=0.1)


def test_an_unknown_label_tells_nothing(guesser):
    assert last_action(guesser, ["west", "fog"]) == "right"
    assert last_action(guesser, ["east", "fog"]) == "left"


def test_minimize_guesses_wrong():
    policy = learned(guessing_game(), options=replace(TWO_STATES, minimize=True))
    assert last_action(policy, ["east", "east", "west"]) == "right"


def test_a_lucky_action_that_the_log_barely_shows_is_left_alone():
    table = guessing_game()
    table.loc[[5, 50, 500, 1000], ["action", "reward"]] = "gamble", 2.0
    assert set(learned(table).to_pandas()["action"]) == {"left", "right"}


def test_masks_are_planned_for_and_obeyed():
    table = guessing_game()
    table["may_left"], table["may_right"] = True, table.sign == "west"
    forced = ~table.may_right & (table.action == "right")
    table.loc[forced, "action"], table.loc[forced, "reward"] = "left", 1 - table.reward[forced]
    policy = learned(table, action_mask=["may_left", "may_right"])
    assert last_action(policy, ["west", "west", "east"], allowed=True) == "left"
    assert last_action(policy, ["west", "west"], allowed=True) == "right"
    assert last_action(policy, ["west", "west"], allowed={"left": True, "right": False}) == "left"


def test_features_fall_in_the_cells_that_the_model_was_fitted_on(tmp_path):
    table = guessing_game()
    table.loc[::50, "noise"] = np.nan
    data = Batch(opegym.read_log(table, observation=["level", "noise"], horizon=4))
    plan_with_hidden_state(data, TWO_STATES).save(tmp_path / "policy.json")
    policy = opegym.load_policy(tmp_path / "policy.json")
    fitted = fit_latent(data, 2, 0).steps.view.reading
    assert (policy.signals.of(data.log.observation) == fitted).mean() > 0.97
    for level, guess in ((98, "left"), (112, "right")):
        assert policy.act({"level": level, "noise": np.nan}).item() == guess


def test_cells_print_as_runs_with_their_borders():
    log = opegym.read_log(guessing_game(10), observation="level")
    schema, rows = Schema.of(log.info), log.observation
    gauge = Gauge.fitted(schema, [0], rows, 2.0 * rows, np.array([[180.0], [200], [220]]))
    ranking = np.array([[[[0, 1], [0, 1], [1, 0], [0, 1]]]])
    tables = ControllerTables(np.array([0]), ranking, 0 * ranking, np.ones((1, 1)))
    policy = ControllerPolicy(schema, Signals(schema, [], np.zeros((1, 0), int), gauge), tables)
    assert "Cells 1 to 2 begin where +1 level reaches 95, 105." in str(policy)
    assert policy.to_pandas().to_numpy().tolist() == [["0 to 1", "left"], ["2 to 2", "right"]]
    assert policy.act({"level": [104.9, 105.1]}).tolist() == ["left", "right"]


def test_without_a_horizon_it_learns_when_to_stop():
    """Listening costs 0.02, and a guess ends the episode. The signs are right 3 times in 4."""
    table = guessing_game(2500, steps=30)
    listens = np.random.default_rng(1).random(len(table)) < 0.7
    table.loc[listens, ["action", "reward"]] = "listen", -0.02
    table["terminated"] = ~listens
    table = table[table.groupby("episode").terminated.cumsum() == table.terminated]
    policy = plan_with_hidden_state(Batch(opegym.read_log(table, observation="sign")), TWO_STATES)
    assert not policy.uses_step
    for signs, action in ((["west", "east"], "listen"), (["west"] * 6, "right")):
        assert policy.act(pd.DataFrame({"sign": signs, "action": "listen"})).iloc[-1] == action


def test_no_rows_get_no_actions(guesser):
    assert guesser.act({"sign": []}).empty


def test_a_saved_controller_is_the_same(guesser, tmp_path):
    guesser.save(tmp_path / "policy.json")
    loaded = opegym.load_policy(tmp_path / "policy.json")
    assert str(loaded) == str(guesser)
    assert to_plain(loaded) == to_plain(guesser)


def test_tables_that_do_not_fit_together_are_refused(guesser):
    next_memory = guesser.tables.next_memory.copy()
    next_memory[0, 0, 0, 0] = len(guesser.tables.beliefs)
    with pytest.raises(ValueError, match="do not fit together"):
        replace(guesser, tables=guesser.tables._replace(next_memory=next_memory))


def test_memory_follows_the_table_of_its_step():
    """It waits through steps 0 to 2, and then fixes on the second hot reading in a row."""
    env = gym.make("Maintenance-POMDP-v0")
    schema = Schema.of(opegym.collect(env, "expert", 1, seed=0).info)
    ranking, next_memory = np.tile([0, 1], (2, 2, 3, 1)), np.zeros((2, 2, 3, 2), dtype=np.int64)
    ranking[1, 1, 1], next_memory[1, :, 1, 0] = [1, 0], 1
    tables = ControllerTables(np.array([0, 3]), ranking, next_memory, np.eye(2))
    controller = ControllerPolicy(schema, Signals(schema, [0], np.array([[0], [1]])), tables)

    class ByHand(opegym.Policy):
        def initial_memory(self, episodes):
            return np.zeros((episodes, 2), dtype=np.int64)

        def probabilities(self, observation, step, memory):
            return np.eye(2)[observation & memory[:, 1]]

        def remember(self, memory, observation, action):
            was_hot = observation & (action == 0) & (memory[:, 0] >= 3)
            return np.column_stack([memory[:, 0] + 1, was_hot])

    assert opegym.true_value(env, controller) == pytest.approx(opegym.true_value(env, ByHand()))
    assert controller.to_pandas().iloc[0].tolist() == ["0 to 2", 0, "(any)", 0, 0]
