import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from support import assert_same_rows

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for authors and links.


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("name", ["Decoupled-POMDP-v0", "Pendulum-v1", "Blackjack-v1"])
def test_round_trip(name, data_format):
    log = opegym.collect(gym.make(name), "uniform", 4, seed=0, oracle=True)
    dataset = opegym.to_minari(log, "test/log-v0", data_format=data_format)
    assert dataset.total_steps == log.steps
    assert_same_rows(again := opegym.from_minari("test/log-v0"), log)
    assert again.info == log.info
    with pytest.raises(opegym.OpegymError, match="test/log-v0"):
        opegym.to_minari(log, "test/log-v0")


def test_labels_survive():
    frame = pd.DataFrame(
        {"age": [30.5, 41.0], "sex": ["f", "m"], "action": ["wait", "treat"], "reward": [1, 0]}
    )
    log = opegym.read_log(frame, observation=["age", "sex"])
    assert_same_rows(opegym.from_minari(opegym.to_minari(log, "test/labels-v0")), log)


def test_a_dataset_that_minari_made():
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.array([0, 4, 5]),
        actions=np.array([1, 2]),
        rewards=[0.0, 1.0],
        terminations=[False, True],
        truncations=[False, False],
        infos={"p": np.array([1, 0.5, 0.25])},
    )
    minari.create_dataset_from_buffers("test/lake-v0", [episode], env="FrozenLake-v1")
    log = opegym.from_minari("test/lake-v0", propensity="p")
    assert (list(log.propensity), list(log.next_observation), log.info.horizon) == (
        [0.5, 0.25],
        [4, 5],
        100,
    )
    assert opegym.from_minari("test/lake-v0").propensity is None
    with pytest.raises(opegym.OpegymError, match="cannot load"):
        opegym.from_minari("test/nothing-v0")


def cut_episodes(lengths, env):
    """Episodes as Minari's collector stores them, whether the limit or the user ended them."""
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=np.zeros((length + 1, 2), np.float32),
            actions=np.ones(length, int),
            rewards=[-1.0] * length,
            terminations=[False] * length,
            truncations=[False] * (length - 1) + [True],
            infos={},
        )
        for length in lengths
    ]
    return minari.create_dataset_from_buffers("test/car-v0", buffers, env=env)


def test_an_abandoned_episode_is_unfinished():
    dataset = cut_episodes([200, 5], gym.make("MountainCar-v0"))
    log = opegym.from_minari(dataset)
    assert (log.finished.tolist(), log.returns().tolist()) == ([True, False], [-200])
    assert "trust_truncations" in log.info.notes[0]
    assert opegym.from_minari(dataset, trust_truncations=True).returns().tolist() == [-200, -5]


def test_episodes_above_a_frame_skip_are_whole():
    env = gym.wrappers.MaxAndSkipObservation(gym.make("MountainCar-v0"), 4)
    log = opegym.from_minari(cut_episodes([50, 50, 5], env))
    assert (log.info.horizon, log.finished.tolist()) == (50, [True, True, False])


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_images_are_exact_or_said_not_to_be(data_format):
    tiles = gym.spaces.Box(0, 5, (32, 32), np.uint8, seed=0)
    env = gym.wrappers.TransformObservation(
        gym.make("Blackjack-v1"), lambda _: tiles.sample(), tiles
    )
    log = opegym.collect(env, "uniform", 2, seed=0)
    exact = opegym.from_minari(opegym.to_minari(log, "test/exact-v0", data_format=data_format))
    assert_same_rows(exact, log)
    assert not exact.info.notes
    lossy = opegym.to_minari(log, "test/lossy-v0", data_format=data_format, jpeg_encoding=True)
    assert "JPEG" in opegym.from_minari(lossy).info.notes[0]


def test_observations_that_are_flags():
    flags = gym.spaces.Box(0, 1, (4,), np.bool_)
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x > 0, flags)
    log = opegym.collect(env, "uniform", 2, seed=0)
    assert_same_rows(opegym.from_minari(opegym.to_minari(log, "test/flags-v0")), log)


def test_a_name_with_a_slash_needs_arrow():
    table = {"mg/dl": [0.5, 1.5], "age": [1, 2], "action": [0, 1], "reward": [0.0, 1.0]}
    log = opegym.read_log(table, observation=["mg/dl", "age"])
    with pytest.raises(opegym.OpegymError, match="'mg/dl'"):
        opegym.to_minari(log, "test/slash-v0")
    dataset = opegym.to_minari(log, "test/slash-v0", data_format="arrow")
    assert_same_rows(opegym.from_minari(dataset), log)


def combined(**keywords):
    tables = [{"action": x, "reward": [0.0, 1.0]} for x in ([10, 20], [20, 50])]
    logs = [opegym.read_log(table, **keywords) for table in tables]
    parts = [opegym.to_minari(log, f"test/part{k}-v0") for k, log in enumerate(logs)]
    return minari.combine_datasets(parts, "test/all-v0")


def test_combined_datasets_keep_their_labels_while_the_parts_exist():
    dataset = combined(actions=[10, 20, 50])
    again = minari.combine_datasets([dataset, dataset], "test/again-v0")
    assert opegym.from_minari(again).to_pandas()["action"].tolist() == [10, 20, 20, 50] * 2
    minari.delete_dataset("test/part0-v0")
    with pytest.raises(opegym.OpegymError, match="labels of a combined dataset"):
        opegym.from_minari(dataset)


def test_combining_other_labels_is_refused():
    with pytest.raises(opegym.OpegymError, match="their labels differ"):
        opegym.from_minari(combined())
