"""Episodes that belong together are noticed, and measurements are not taken for ids."""

import dataclasses
import uuid

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from support import codes, public_data


def visits(seed, users=200, rows=25, in_response=False):
    """An offer is worth 1. Users differ in what they spend, or in how they respond."""
    rng, user = np.random.default_rng(seed), np.arange(users).repeat(rows)
    offer, own = rng.integers(2, size=len(user)), rng.normal(0, 2, users)[user]
    reward = own * (2 * offer - 1 if in_response else 1) + offer + rng.normal(size=len(user))
    table = pd.DataFrame({"user_id": user, "action": offer, "reward": reward, "propensity": 0.5})
    return table.sample(frac=1, random_state=seed, ignore_index=True)


REPEATS = {
    "plain": visits(0),
    "one id missing": visits(1).assign(user_id=lambda t: t.user_id.where(t.index != 7)),
    "UUIDs": visits(2).assign(user_id=lambda t: [uuid.UUID(int=int(x)) for x in t.user_id]),
    "categories": visits(3).astype({"user_id": "category"}),
    "responses differ": visits(4, in_response=True),
    "eight users": visits(5, users=8, rows=500),
    "numbered sites": visits(6, users=40, rows=100).rename(columns={"user_id": "site"}),
    "too many for a term each": visits(7, users=3000, rows=8, in_response=True),
}


@pytest.mark.parametrize("kind", REPEATS)
def test_undeclared_repeats_are_asked_about_by_name(kind):
    table = REPEATS[kind]
    found = opegym.evaluate(opegym.read_log(table), 1)
    assert (found.verdict, codes(found)) == ("doubtful", {"repeated-units"})
    assert f"unit={table.columns[0]!r}" in found.warnings[0].message
    assert opegym.evaluate(opegym.read_log(table, unit=False), 1).verdict == "supported"


def test_a_few_stores_that_each_got_one_action_are_asked_about():
    rng, store = np.random.default_rng(0), np.arange(3000) % 12
    table = pd.DataFrame({"store": store, "action": store % 2, "propensity": 0.5})
    found = opegym.evaluate(
        opegym.read_log(table.assign(reward=rng.normal(rng.normal(size=12)[store]))), 1
    )
    assert (found.verdict, "unit='store'" in str(found)) == ("doubtful", True)


def test_rates_that_are_equal_by_chance_are_no_copies():
    rng = np.random.default_rng(0)
    shown = rng.integers(20, 200, size=3000)
    table = {"action": rng.integers(2, size=3000), "reward": rng.binomial(shown, 0.3) / shown}
    assert opegym.evaluate(opegym.read_log(table), 1).verdict == "supported"


def test_declared_repeats_get_the_right_value():
    logs = (opegym.read_log(visits(seed, in_response=True), unit="user_id") for seed in range(40))
    results = [opegym.evaluate(log, 1) for log in logs]
    assert sum(e.verdict == "supported" and 1 in e.interval for e in results) >= 35


@pytest.mark.parametrize("rows", [2000, 50_000])
def test_a_measurement_that_predicts_the_outcome_is_no_id(rows):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        pulse = rng.normal(90, 25, rows).round() * (rng.random(rows) > 0.02)
        table = pd.DataFrame({"pulse": pulse, "action": rng.integers(2, size=rows)})
        table["reward"] = ((pulse - 80) / 40) ** 2 + rng.normal(size=rows)
        assert (
            opegym.evaluate(opegym.read_log(table.assign(propensity=0.5)), 1).verdict == "supported"
        )


def test_the_catheter_datas_measurements_are_no_ids():
    table = pd.read_csv(public_data("rhc.csv.gz"))
    columns = {"observation": ["age", "sex", "meanbp1"], "action": "swang1", "reward": "dth30"}
    assert "repeated-units" not in codes(opegym.evaluate(opegym.read_log(table, **columns), "RHC"))


def test_another_name_for_the_action_is_no_id():
    rng = np.random.default_rng(0)
    item = rng.integers(30, size=6000)
    table = pd.DataFrame(
        {"action": item, "title": [f"item {x}" for x in item], "propensity": 1 / 30}
    )
    table["reward"] = item % 3 + rng.normal(size=6000)
    assert opegym.evaluate(opegym.read_log(table), "uniform", method="pdis").verdict == "supported"


def trial(seed, rounded):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"action": rng.integers(2, size=1000), "propensity": 0.5})
    return table.assign(reward=rng.normal(size=1000).round(3 if rounded else 16))


@pytest.mark.parametrize(
    ("copied", "rounded"),
    [
        (lambda t: pd.concat([t] * 4), False),
        (lambda t: pd.concat([t] * 2), True),
        (lambda t: pd.concat([t, t[:400]]), False),
    ],
)
def test_copied_rows_are_doubted(copied, rounded):
    found = opegym.evaluate(opegym.read_log(copied(trial(0, rounded))), 1)
    assert (found.verdict, "exact copies" in str(found)) == ("doubtful", True)


@pytest.mark.parametrize("decimals", [0, 2, 3, 4])
def test_rows_that_are_equal_by_chance_are_no_copies(decimals):
    for seed in range(10):
        log = opegym.read_log(trial(seed, False).round(decimals).assign(propensity=0.5))
        assert "repeated-units" not in codes(opegym.evaluate(log, 1))


def test_environments_that_share_one_exploration_coin_get_an_interval_that_allows_for_it():
    """Stable-Baselines3's DQN explores in all its environments at once, or in none."""
    envs, steps, results, alone = 16, 60, [], []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        action = (rng.random((steps, 1)) < 0.4) * rng.integers(2, size=(steps, envs))
        table = pd.DataFrame({"action": action.ravel(), "env_index": np.tile(range(envs), steps)})
        table["propensity"] = np.where(table.action, 0.2, 0.8)
        log = opegym.read_log(table.assign(reward=1.0 * (rng.random(len(table)) < 0.8)))
        results.append(opegym.evaluate(log, 1, method="pdis"))
        alone.append(opegym.evaluate(dataclasses.replace(log, env_index=None), 1, method="pdis"))
    assert sum(0.8 not in e.interval for e in alone) >= 12, (
        "Without the environments, it is too narrow."
    )
    assert sum(e.verdict == "supported" and 0.8 not in e.interval for e in results) <= 4


@pytest.mark.parametrize("open_log", [opegym.read_log, opegym.scan_log])
@pytest.mark.parametrize(("seeds", "verdict"), [((0, 1, 0), "doubtful"), ((0, 1, 2), "supported")])
def test_shards_that_share_a_seed_are_copies(open_log, seeds, verdict, tmp_path):
    for number, seed in enumerate(seeds):
        log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 300, seed=seed)
        log.save(tmp_path / f"{number}.parquet")
    estimate = opegym.evaluate(open_log(tmp_path), "uniform")
    assert estimate.verdict == verdict
    assert ("repeated-units" in codes(estimate)) == (verdict == "doubtful")
