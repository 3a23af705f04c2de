"""`Log.to_table` gives the user's table back."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym

KEYWORDS = {
    "episode": "stay",
    "step": "day",
    "observation": ["ward", "age", "grade"],
    "action": "care",
    "reward": "gain",
    "propensity": "p",
    "done": "left",
    "unit": "patient",
    "weight": "w",
    "policy_version": "protocol",
    "action_mask": "allowed",
}


def stays(episodes=60):
    rng = np.random.default_rng(0)
    stay, day = np.divmod(np.arange(3 * episodes), 3)
    grade = rng.choice(["low", "high"], len(stay))
    table = pd.DataFrame(
        {
            "gain": rng.normal(size=len(stay)),
            "stay": [f"s{number:03d}" for number in stay],
            "ward": rng.choice(np.array(["east", "west", None]), len(stay)),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(day + stay, "D"),
            "care": pd.Categorical(
                rng.choice(["wait", "treat"], len(stay)), ["wait", "treat"], True
            ),
            "grade": pd.Categorical(grade, ["low", "high"], ordered=True),
            "age": rng.normal(60, 5, len(stay)),
            "action": rng.integers(5, size=len(stay)),
            "p": 0.5,
            "left": (day == 2) * 1,
            "patient": stay // 2,
            "w": 1.0 + stay % 2,
            "protocol": "v1",
            "allowed": "wait|treat",
        }
    )
    return table.sample(frac=1, random_state=0).reset_index(drop=True)


def assert_alike(one, other):
    pd.testing.assert_frame_equal(one.to_pandas(), other.to_pandas(), check_dtype=False)
    assert one.info.observation_space == other.info.observation_space
    assert one.info.action_space == other.info.action_space


def test_a_log_its_slices_and_its_file_give_the_rows_back(tmp_path):
    table = stays()
    log = opegym.read_log(table, **KEYWORDS)
    log.save(tmp_path / "log.parquet")
    for copy in (log, opegym.read_log(tmp_path / "log.parquet")):
        pd.testing.assert_frame_equal(copy.to_table(), table, check_dtype=False)
    part = log[np.arange(50, 5, -3)].to_table()
    wanted = table[table["stay"].isin([f"s{number:03d}" for number in range(50, 5, -3)])]
    pd.testing.assert_frame_equal(part, wanted, check_dtype=False)
    assert log[:0].to_table().columns.tolist() == table.columns.tolist()


def test_text_comes_back_typed(tmp_path):
    stays().to_csv(tmp_path / "stays.csv", index=False)
    log = opegym.read_log(tmp_path / "stays.csv", **KEYWORDS)
    assert log.to_table()["age"].tolist() == stays()["age"].tolist()
    assert_alike(opegym.read_log(log.to_table(), **KEYWORDS), log)


@pytest.mark.parametrize(
    ("table", "keywords"),
    [
        ({"x": [[0.5, 1], [2, 3]], "action": [0, 1], "reward": [1, 2]}, {"observation": "x"}),
        ({"a": [0.5, 1.5], "b": [2.5, 3], "reward": [1, 2]}, {"action": ["b", "a"]}),
        (
            {
                "a": ["x", "y"],
                "b": ["y", None],
                "p": [0.5, 0.25],
                "q": [0.1, 0.2],
                "reward": [1, 2],
            },
            {"action": ["a", "b"], "propensity": ["p", "q"]},
        ),
        (
            {"action": [[1, 2], [2, 3]], "p": [[0.5, 0.2]] * 2, "reward": [1, 2]},
            {"propensity": "p"},
        ),
        (
            {"action": [0, 1], "reward": [1, None], "propensity": [7, 8]},
            {"pending": True, "propensity": False},
        ),
        (
            {"episode": [7, 7, 9, 9], "action": [0, 1, 1, 0], "reward": [None, 2, None, 3]},
            {"reward_range": (1, 3)},
        ),
        (
            {
                "s": ["a", "b", "a"],
                "t": ["b", None, "c"],
                "dones": [0, 1, 1],
                "action": [0, 1, 1],
                "reward": [1, 2, 3],
            },
            {"observation": "s", "next_observation": "t"},
        ),
    ],
)
def test_the_same_keywords_read_the_same_log(table, keywords):
    log = opegym.read_log(table, **keywords)
    assert log.to_table().columns.tolist() == list(table)
    assert_alike(opegym.read_log(log.to_table(), **keywords), log)


def test_a_log_from_an_environment_has_flat_names():
    log = opegym.collect(gym.make("CartPole-v1"), "uniform", 3, seed=0)
    table, names = log.to_table(), [f"observation_{number}" for number in range(4)]
    assert table.columns.tolist()[:8] == ["episode", "step", *names, "action", "reward"]
    again = opegym.read_log(table, observation=names, next_observation=[f"next_{x}" for x in names])
    for name in ("observation", "next_observation", "action", "propensity", "terminated"):
        assert np.array_equal(getattr(again, name), getattr(log, name))
