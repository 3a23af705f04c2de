"""Other tools' logs open with no keywords, and ordinary tables are not taken for them."""

import base64
import gzip
import json
import pickle
import re
import sys
import types

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pytest

import opegym
from opegym import OpegymError

RNG = np.random.default_rng(0)
SEEN = RNG.normal(size=(8, 3)).astype(np.float32)
CHANCES = np.linspace(0.2, 0.9, 8)
D4RL = {
    "observations": SEEN[:7],
    "actions": SEEN[:7, :1] / 4,
    "rewards": np.arange(7.0)[:, None],
    "terminals": np.arange(7) == 1,
    "timeouts": np.arange(7) == 4,
    "next_observations": SEEN[1:],
    "infos/action_log_probs": np.log(CHANCES[:7]),
    "infos/qpos": SEEN[:7, :2],
    "metadata/algorithm": np.bytes_("SAC"),
    "metadata/policy/fc0/bias": np.zeros(5),
}


def write_hdf5(path, arrays):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(arrays)
    return path


def write(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize("form", ["dict", "hdf5", "nested", "npz"])
def test_d4rl_arrays(tmp_path, form):
    source = D4RL
    if form == "hdf5":
        source = write_hdf5(tmp_path / "hopper.hdf5", D4RL)
    elif form == "nested":
        source = {name: x for name, x in D4RL.items() if "/" not in name}
        source["infos"] = {name[6:]: x for name, x in D4RL.items() if name.startswith("infos")}
    elif form == "npz":
        np.savez(source := tmp_path / "hopper.npz", **D4RL)
    log = opegym.read_log(source)
    assert log.lengths.tolist() == [2, 3, 2]
    assert log.terminated.tolist() == [True, False, False]
    assert log.truncated.tolist() == [False, True, False]
    assert log.returns().tolist() == [1, 9]
    assert np.array_equal(log.observation, SEEN[:7])
    assert np.array_equal(log.final_observation, SEEN[[2, 5, 7]])
    assert np.array_equal(log.action, D4RL["actions"])
    assert np.allclose(log.propensity, CHANCES[:7])
    assert sorted(log.extras.column_names) == ["infos/action_log_probs", "infos/qpos"]


def test_images_are_numbers_and_blank_log_probabilities_are_unknown():
    images = RNG.integers(256, size=(7, 2, 2, 3), dtype=np.uint8)
    arrays = D4RL | {"observations": images, "infos/action_log_probs": np.zeros(7)}
    del arrays["next_observations"]
    log = opegym.read_log(arrays)
    assert np.array_equal(log.observation, images.reshape(7, 12))
    assert log.propensity is None


def test_the_users_keywords_win():
    log = opegym.read_log(D4RL, observation="infos/qpos", propensity=False)
    assert np.array_equal(log.observation, SEEN[:7, :2])
    assert log.propensity is None


def test_bad_arrays_are_refused(tmp_path):
    with pytest.raises(OpegymError, match="expected length 8 but got length 7"):
        opegym.read_log(D4RL | {"observations": SEEN})
    np.savez(tmp_path / "objects.npz", **D4RL, notes=np.array([{}] * 7))
    with pytest.raises(OpegymError, match="Object arrays"):
        opegym.read_log(tmp_path / "objects.npz")
    with pytest.raises(OpegymError, match="not a zip file"):
        opegym.read_log(write(tmp_path / "text.npz", "action,reward\n"))


def test_a_pickle_is_refused_with_advice(tmp_path):
    (tmp_path / "buffer.pkl").write_bytes(pickle.dumps(D4RL))
    with pytest.raises(OpegymError, match=r"is a pickle.*load_replay_buffer"):
        opegym.read_log(tmp_path / "buffer.pkl")


def dump_as_d3rlpy(file, actions, in_parts=False):
    """Write four episodes, of which the first terminates and the last is abandoned."""
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 4}
    for number, rows in enumerate(np.split(np.arange(8), [1, 4, 7])):
        parts = {"_0": SEEN[rows, :2], "_1": SEEN[rows, 2:]} if in_parts else {"": SEEN[rows]}
        arrays |= {f"observations_{number}{part}": x for part, x in parts.items()}
        arrays[f"actions_{number}"] = actions[rows, None]
        arrays[f"rewards_{number}"] = 1.0 * rows[:, None]
        arrays[f"terminated_{number}"] = number == 0
    return write_hdf5(file, arrays)


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_d3rlpy_file(tmp_path, in_parts):
    log = opegym.read_log(dump_as_d3rlpy(tmp_path / "dump.h5", np.arange(8.0) % 2, in_parts))
    assert log.lengths.tolist() == [1, 3, 3, 1]
    assert log.terminated.tolist() == [True, False, False, False]
    assert log.truncated.tolist() == [False, True, True, False]
    assert log.returns().tolist() == [0, 6, 15]
    assert np.array_equal(log.observation, SEEN)
    assert log.action.tolist() == [0, 1] * 4


@pytest.mark.parametrize(("kind", "counts"), [("DISCRETE", (5,)), ("CONTINUOUS", None)])
def test_a_d3rlpy_dataset_knows_its_action_space(monkeypatch, kind, counts):
    class Dataset:
        dataset_info = types.SimpleNamespace(
            action_space=types.SimpleNamespace(name=kind), action_size=5
        )

        def dump(self, file):
            dump_as_d3rlpy(file, np.arange(8) % 2)

    module = types.SimpleNamespace(ReplayBufferBase=Dataset)
    monkeypatch.setitem(sys.modules, "d3rlpy.dataset", module)
    log = opegym.read_log(Dataset())
    assert log.info.action_space.counts == counts
    assert log.action.ravel().tolist() == [0, 1] * 4


def filled_buffer(size, actions, as_dict=False, **options):
    """Return 8 steps of two environments. The first ends after 3, and the second times out after 4."""
    buffers = pytest.importorskip("stable_baselines3.common.buffers")
    kind, space = buffers.ReplayBuffer, gym.spaces.Discrete(6)
    if as_dict:
        kind, space = buffers.DictReplayBuffer, gym.spaces.Dict(clock=space)
    buffer, limits = kind(2 * size, space, actions, "cpu", n_envs=2, **options), np.array([3, 4])
    for time in range(8):
        now = time % limits
        pair = [{"clock": x} if as_dict else x for x in (now, now + 1)]
        done = now + 1 == limits
        infos = [{}, {"TimeLimit.truncated": done[1]}]
        buffer.add(*pair, np.array([0, 1]), np.array([time, 10 * time]), done, infos)
    return buffer


@pytest.mark.parametrize("as_dict", [False, True])
def test_an_sb3_buffer_of_two_environments(as_dict):
    log = opegym.read_log(filled_buffer(20, gym.spaces.Discrete(3), as_dict))
    assert log.env_index.tolist() == [0, 1, 0, 1, 0]
    assert log.returns().tolist() == [3, 60, 12, 220]
    assert log.terminated.tolist() == [True, False, True, False, False]
    assert log.truncated.tolist() == [False, True, False, True, False]
    assert log.observation.ravel().tolist() == log.step.tolist()
    assert log.final_observation.ravel().tolist() == [3, 4, 3, 4, 2]
    assert (log.info.action_space.counts, log.propensity) == ((3,), None)


@pytest.mark.parametrize("frugal", [False, True])
def test_a_full_sb3_buffer_loses_the_episodes_that_it_overwrote(frugal):
    options = {"optimize_memory_usage": frugal, "handle_timeout_termination": not frugal}
    log = opegym.read_log(filled_buffer(7, gym.spaces.Discrete(2), **options))
    assert log.reward.tolist() == [3, 4, 5, 40, 50, 60, 70, 6, 7]
    assert log.observation.tolist() == [0, 1, 2, 0, 1, 2, 3, 0, 1]
    assert log.final_known.tolist() == [not frugal] * 3
    assert any(note.startswith("5 steps are left out") for note in log.info.notes)


def test_sb3_actions_are_those_that_the_environment_received():
    buffer = filled_buffer(20, gym.spaces.Box(2, 10, (1,)))
    log = opegym.read_log(buffer)
    assert np.array_equal(log.action[:, 0], np.array([6, 10])[log.env_index[log.episode]])
    buffer.actions[0] = 7
    with pytest.raises(OpegymError, match="not scaled"):
        opegym.read_log(buffer)
    buffer.reset()
    with pytest.raises(OpegymError, match="no episode"):
        opegym.read_log(buffer)


def packed(value, protocol=4):
    return base64.b64encode(pa.compress(pickle.dumps(value, protocol), "lz4")).decode()


def batch(rows, pack=np.ndarray.tolist, **changes):
    """Return a line with some rows of three episodes, of 2, 3 and 2 steps."""
    columns = {
        "eps_id": np.repeat([907, 13, 555], [2, 3, 2]),
        "t": np.array([0, 1, 0, 1, 2, 0, 1]),
        "actions": np.arange(7) % 2,
        "rewards": np.arange(7.0),
        "terminateds": D4RL["terminals"],
        "truncateds": D4RL["timeouts"],
        "action_logp": np.log(CHANCES[:7]),
    }
    found = {name: x[rows].tolist() for name, x in columns.items()}
    found |= {"obs": pack(SEEN[:7][rows]), "new_obs": pack(SEEN[1:][rows])}
    return json.dumps({"type": "SampleBatch"} | found | changes) + "\n"


@pytest.mark.parametrize("pack", [packed, np.ndarray.tolist, lambda x: packed(x, 5)])
def test_a_folder_of_rllib_batches(tmp_path, pack):
    write(tmp_path / "output-a_worker-1_0.json", batch(slice(1), pack) + batch(slice(1, 3), pack))
    wrapped = {"default_policy": json.loads(batch(slice(3, 7), pack))}
    line = json.dumps({"type": "MultiAgentBatch", "count": 4, "policy_batches": wrapped})
    later = write(tmp_path / "output-a_worker-1_1.json", line)
    log = opegym.read_log(tmp_path)
    assert (log.lengths.tolist(), log.returns().tolist()) == ([2, 3, 2], [1, 9])
    assert log.truncated.tolist() == [False, True, False]
    assert np.array_equal(log.observation, SEEN[:7])
    assert np.array_equal(log.final_observation, SEEN[[2, 5, 7]])
    assert np.allclose(log.propensity, CHANCES[:7])
    alone = opegym.read_log(later)
    assert alone.reward.tolist() == [5, 6]
    assert any(note.startswith("2 steps are left out") for note in alone.info.notes)


def test_older_rllib_batches(tmp_path):
    columns = {"eps_id": [4, 4, 9], "obs": [0, 1, 0], "actions": [1, 0, 1], "rewards": [1, 2, 4]}
    columns |= {"dones": [False, True, False], "action_prob": [0.5, 0.25, 0.5]}
    log = opegym.read_log(write(tmp_path / "old.json", json.dumps(columns)))
    assert (log.returns().tolist(), log.propensity.tolist()) == ([3], [0.5, 0.25, 0.5])


class Toucher:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_rllib_batches_that_are_refused(tmp_path):
    def refused(match, **changes):
        with pytest.raises(OpegymError, match=match):
            opegym.read_log(write(tmp_path / "batch.json", batch(slice(7), **changes)))

    for value in Toucher(tmp_path / "ran"), np.asfortranarray(SEEN[:7]), SEEN[:7].astype(">f4"):
        refused("output_compress_columns", obs=packed(value))
    assert not (tmp_path / "ran").exists()
    refused("several agents", agent_index=[0, 1, 0, 1, 0, 1, 0])
    refused("several agents", policy_batches={"red": {}, "blue": {}})


def features(log):
    rows = log.to_arrow()["observation"].to_pylist()
    return [{name: value for name, value in row.items() if value} for row in rows]


def test_vowpal_wabbit_lines(tmp_path):
    text = (
        "1:2:0.5 first|user:2 age:1.5 new new |place city:paris\n"
        "4:-1:0.25 'second | step:3 reward\r\n\n"
        "1:0.5:1e-1 |user age:-1\n"
    )
    (tmp_path / "train.dat.gz").write_bytes(gzip.compress(text.encode()))
    log = opegym.read_log(tmp_path / "train.dat.gz")
    assert list(log.info.action_space.labels) == [1, 2, 3, 4]
    assert log.to_pandas()["action"].tolist() == [1, 4, 1]
    assert (log.reward.tolist(), log.propensity.tolist()) == ([-2, 1, -0.5], [0.5, 0.25, 0.1])
    assert log.extras["tag"].to_pylist() == ["first", "second", ""]
    assert features(log) == [
        {"user^age": 3, "user^new": 4, "place^city:paris": 1},
        {"step": 3, "reward": 1},
        {"user^age": -1},
    ]
    estimate = opegym.evaluate(log, np.tile([0.5, 0, 0, 0.5], (3, 1)), method="is")
    assert estimate.value == pytest.approx((-2 + 2 - 2.5) / 3)


def test_vowpal_wabbit_lines_for_each_action(tmp_path):
    text = "shared |u tom\n |a news\n0:1:0.5 |a food\n|a art\n\n\n7:-2:0.4 |a art\n|a news:2\n"
    log = opegym.read_log(write(tmp_path / "train.txt", text))
    assert (log.action.tolist(), log.reward.tolist()) == ([1, 0], [-1, 2])
    assert log.action_mask.tolist() == [[True, True, True], [True, True, False]]
    assert features(log) == [
        {"u^tom": 1, "0/a^news": 1, "1/a^food": 1, "2/a^art": 1},
        {"0/a^art": 1, "1/a^news": 2},
    ]


def test_action_lines_that_were_sorted_by_the_choice(tmp_path):
    text = "0:1:0.5 | news\n| art\n\n0:2:0.5 | art\n| news\n\n" * 20
    with pytest.raises(OpegymError, match="always comes first"):
        opegym.read_log(write(tmp_path / "train.vw", text))


@pytest.mark.parametrize("line", ["1:2 | a", "2 1:2:0.5 | a", "1:2:0.5| a", "1:x:0.5 | a", "1 | a"])
def test_a_vowpal_wabbit_line_without_one_full_label(tmp_path, line):
    with pytest.raises(OpegymError, match="line 2 needs one label"):
        opegym.read_log(write(tmp_path / "train.vw", f"1:2:0.5 | a\n{line}\n"))


def test_the_command_line(tmp_path, cli):
    np.savez(tmp_path / "arrays.npz", **D4RL)
    write(tmp_path / "lines.vw", "1:2:0.5 |\n" * 7)
    (tmp_path / "rllib").mkdir()
    write(tmp_path / "rllib" / "output-a_worker-1_0.json", batch(slice(7), packed))
    for name in ("arrays.npz", "lines.vw", "rllib"):
        run = cli("inspect", tmp_path / name)
        assert run.status == 0 and re.search(r"^steps +7\b", run.out, re.MULTILINE)
    run = cli("evaluate", tmp_path / "rllib", "--policy", "uniform", "--method", "pdis")
    assert "pdis" in run.out


@pytest.mark.parametrize("position", [None, np.arange(8) % 3])
def test_open_bandit_feedback(position):
    action, reward = np.array([0, 3, 1, 0, 1, 3, 3, 0]), np.arange(8) % 2
    feedback = {"n_rounds": 8, "n_actions": 5, "context": SEEN, "action_context": np.eye(5)}
    feedback |= {"action": action, "reward": reward, "pscore": CHANCES, "position": position}
    log = opegym.read_log(feedback)
    assert log.action.tolist() == action.tolist()
    assert log.info.action_space.counts == (5,)
    if position is not None:
        assert [row["position"] for row in log.to_pandas()["observation"]] == position.tolist()
    target = RNG.dirichlet(np.ones(5), 8)
    expected = np.mean(target[np.arange(8), action] / CHANCES * reward)
    assert opegym.evaluate(log, target, method="is").value == pytest.approx(expected)
    with pytest.raises(OpegymError, match="one row for each slate"):
        opegym.read_log(feedback | {"slate_id": np.arange(8) // 2})


def test_ordinary_tables_are_not_taken_for_other_tools(tmp_path):
    columns = {"n_rounds": [1, 2], "context": [0, 1], "action": [0, 1], "reward": [1, 2]}
    records = [
        {"type": "visit", "eps_id": n, "obs": [0.5], "action": n, "reward": n + 1} for n in (0, 1)
    ]
    sources = [
        columns | {"pscore": [0.5, 0.5]},
        write(tmp_path / "rows.json", "\n".join(map(json.dumps, records))),
        write(tmp_path / "bars.txt", "mix |action|reward\n1:2:0.5 |0|1\n2:2:0.5 |1|2\n"),
        write(tmp_path / "times.txt", "|action|reward\n12:30:01 |0|1\n12:30:02 |1|2\n"),
    ]
    for source in sources:
        log = opegym.read_log(source)
        assert (log.reward.tolist(), log.propensity) == ([1, 2], None)
