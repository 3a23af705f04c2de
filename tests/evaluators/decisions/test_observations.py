"""The table of observations, against exact values."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym

START, HORIZON = np.array([0.7, 0.3, 0.0]), 4
MOVES = np.random.default_rng(0).dirichlet(np.ones(3), (3, 2))
REWARDS = np.array([[0.0, 1.0], [2.0, -1.0], [0.5, 3.0]])
TARGET = np.array([[0.2, 0.8], [1.0, 0.0], [0.5, 0.5]])


@pytest.fixture(scope="module")
def log():
    model = opegym.TabularModel(
        start=START, transitions=MOVES, rewards=REWARDS, horizon=HORIZON, reward_noise=0.5
    )
    return opegym.collect(gym.make("Tabular-v0", model=model), "uniform", 8000, seed=0)


def exact(gamma):
    """Return the mass and the value by (step, state), from powers of the target's chain."""
    chain, reward = np.einsum("sa,sat->st", TARGET, MOVES), (TARGET * REWARDS).sum(axis=1)
    powers = [np.linalg.matrix_power(chain, step) for step in range(HORIZON)]
    earned = np.cumsum([gamma**step * power @ reward for step, power in enumerate(powers)], axis=0)
    return np.array([START @ power for power in powers]), earned[::-1]


@pytest.mark.parametrize("gamma", [1.0, 0.5, 0.0])
def test_visits_and_values_are_the_exact_ones(log, gamma):
    table, (mass, values) = opegym.observation_table(log, TARGET, gamma=gamma), exact(gamma)
    assert table["visits"].tolist() == np.bincount(log.observation).tolist()
    assert table["target_visits"].to_numpy() == pytest.approx(8000 * mass.sum(axis=0), rel=0.04)
    expected = np.average(values, weights=mass, axis=0)
    assert table["value"].to_numpy() == pytest.approx(expected, abs=0.06)
    assert set(table["verdict"]) == {"supported"}


def test_shares_split_the_models_variance(log):
    (mass, values), counts = exact(1.0), np.zeros((3, 2))
    np.add.at(counts, (log.observation, log.action), 1)
    # One more move of a cell shifts the value at every step on which the target uses that cell.
    occupancy = mass[:, :, None] * TARGET
    worth = np.einsum("hsa,ht->sat", occupancy[:-1], values[1:])
    of_moves = (MOVES * worth**2).sum(axis=2) - (MOVES * worth).sum(axis=2) ** 2
    moves = counts * (HORIZON - 1) / HORIZON
    variance = (of_moves / moves + 0.25 * occupancy.sum(axis=0) ** 2 / counts).sum(axis=1)
    variance += START * (values[0] - START @ values[0]) ** 2 / len(log)

    shares = opegym.observation_table(log, TARGET)["uncertainty"].to_numpy()
    error = opegym.evaluate(log, TARGET, method="model").diagnostics["standard_error"]
    assert shares.sum() == pytest.approx(1)
    assert shares * error**2 == pytest.approx(variance, rel=0.15)


def test_hidden_state_leaves_only_the_visits():
    confounded = opegym.collect(gym.make("Maintenance-POMDP-v0"), "expert", 1000, seed=0)
    table = opegym.observation_table(confounded, "fix-if-hot")
    assert table["visits"].sum() == confounded.steps and set(table["verdict"]) == {"unidentified"}
    assert table[["target_visits", "value", "uncertainty"]].isna().all(axis=None)


def wards(names, rows=3000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"visits": rng.choice(names, rows), "reward": rng.normal(size=rows)})
    frame["action"] = np.where(
        frame.visits == names[0], "wait", rng.choice(["wait", "treat"], rows)
    )
    return frame.assign(shift=rng.choice(["day", "night"], rows))


def test_a_value_that_rests_on_a_gap_is_withheld():
    log = opegym.read_log(wards(["west", "east"]), observation=["visits", "shift"])
    table = opegym.observation_table(log, "treat")
    west, east = table.loc[("west", "day")], table.loc[("east", "day")]
    assert (west["unvisited"], west["verdict"]) == (1, "unidentified") and np.isnan(west["value"])
    assert east["unvisited"] == 0 and east["value"] == pytest.approx(0, abs=0.2)


def test_features_are_refused():
    with pytest.raises(opegym.OpegymError, match="discrete observations"):
        frame = wards(["a", "b"]).assign(age=np.linspace(0, 1, 3000))
        opegym.observation_table(opegym.read_log(frame, observation="age"), "treat")


def test_the_page_is_bounded_and_keeps_labels_as_text():
    names = ["<b>west</b>", *(f"ward {number}" for number in range(24))]
    page = opegym.report(opegym.read_log(wards(names), observation="visits"), "treat").html()
    table = page.partition("<h3>Observations</h3>")[2].partition("</table>")[0]
    assert table.count("<tr>") == 21 and "5 more are in" in page
    assert "&lt;b&gt;west" in table.split("<tr>")[2] and "<b>" not in page
