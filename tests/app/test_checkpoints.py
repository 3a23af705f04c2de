import json
import shutil

import gymnasium as gym
import numpy as np
import pytest

import opegym

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common.callbacks import CheckpointCallback  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.vec_env import VecNormalize  # noqa: E402

NAMES = ["my_run_40_steps", "my_run_80_steps", "my_run_120_steps"]


def train(env, folder):
    model = sb3.A2C("MlpPolicy", env, learning_rate=0.02, policy_kwargs={"net_arch": [8]}, seed=0)
    model.learn(120, callback=CheckpointCallback(40, folder, "my_run", save_vecnormalize=True))
    return folder


@pytest.fixture(scope="module")
def normalised_run(tmp_path_factory):
    return train(VecNormalize(make_vec_env("CartPole-v1", seed=0)), tmp_path_factory.mktemp("run"))


@pytest.fixture
def folder(normalised_run, tmp_path):
    return shutil.copytree(normalised_run, tmp_path / "run")


@pytest.fixture(scope="module")
def tabular(tmp_path_factory):
    """A log, and a folder of checkpoints that were never normalised."""
    root, env = tmp_path_factory.mktemp("tabular"), gym.make("Nonstationary-MDP-v0", horizon=4)
    opegym.collect(env, "uniform", 1000, seed=0).save(root / "log.parquet")
    return root / "log.parquet", train(env, root / "run")


def propensities(policy):
    return opegym.collect(gym.make("CartPole-v1"), policy, 2, seed=0).propensity.tolist()


def test_each_checkpoint_gets_its_own_statistics_in_order_of_step(folder):
    for stray in ("best_model.zip", "._my_run_40_steps.zip", "my_run_replay_buffer_40_steps.pkl"):
        (folder / stray).write_text("not a checkpoint")
    policies = opegym.load_checkpoints(folder)
    assert list(policies) == NAMES
    first = folder / "my_run_40_steps.zip"
    own, last = (folder / f"my_run_vecnormalize_{step}_steps.pkl" for step in (40, 120))
    with_own, with_last = (propensities(opegym.from_sb3(first, normalize=x)) for x in (own, last))
    assert propensities(policies[NAMES[0]]) == with_own != with_last
    assert propensities(opegym.load_checkpoints(folder, normalize=last)[NAMES[0]]) == with_last
    assert set(propensities(opegym.load_checkpoints(folder, deterministic=True)[NAMES[0]])) == {1}


def test_missing_statistics_are_refused(folder):
    (folder / "my_run_vecnormalize_80_steps.pkl").unlink()
    with pytest.raises(opegym.OpegymError, match="lacks 'my_run_vecnormalize_80_steps"):
        opegym.load_checkpoints(folder)
    for path in folder.glob("*.pkl"):
        path.unlink()
    with pytest.raises(opegym.OpegymError, match="save_vecnormalize=True"):
        opegym.load_checkpoints(folder)
    assert list(opegym.load_checkpoints(folder, normalize=False)) == NAMES


def test_a_folder_of_several_runs_needs_a_prefix(folder):
    shutil.copy(folder / "my_run_40_steps.zip", folder / "other_40_steps.zip")
    with pytest.raises(opegym.OpegymError, match="'my_run', 'other'"):
        opegym.load_checkpoints(folder)
    with pytest.raises(opegym.OpegymError, match="Did you mean 'my_run'"):
        opegym.load_checkpoints(folder, prefix="myrun")
    assert list(opegym.load_checkpoints(folder, prefix="my_run")) == NAMES


@pytest.mark.parametrize("name", ["my_run_80_steps.zip", "my_run_vecnormalize_80_steps.pkl"])
def test_a_damaged_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(opegym.OpegymError, match=name):
        opegym.load_checkpoints(folder)


def test_what_is_no_folder_of_checkpoints_is_refused(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    for given, message in [
        (tmp_path / "empty", "which is empty"),
        (tmp_path, "holds only 'empty', 'run'"),
        (tmp_path / "absent", "Cannot open the folder"),
        (folder / "my_run_40_steps.zip", "from_sb3 loads one model"),
        (None, "Expected the path"),
    ]:
        with pytest.raises(opegym.OpegymError, match=message):
            opegym.load_checkpoints(given)


def test_a_checkpoint_that_is_loaded_twice_is_one_policy(folder):
    log = opegym.collect(gym.make("CartPole-v1", max_episode_steps=5), "uniform", 100, seed=0)
    policies = opegym.load_checkpoints(folder) | opegym.load_checkpoints(folder, name="again")
    found = opegym.compare(log, policies, method="wpdis")
    assert found.difference("my_run_40_steps", "again_40_steps").interval == (0, 0)
    assert found.difference("my_run_40_steps", "again_80_steps").interval.width > 0


def test_the_command_ranks_and_plots_a_folder(cli, tabular, tmp_path):
    log, run = tabular
    command = ("compare", log, "--checkpoints", run, "--deterministic", "--json")
    more = ("--checkpoints", f"again={run}", "--policy", "uniform", "--plot", tmp_path / "run.png")
    printed = json.loads(cli(*command, *more).out)["estimates"]
    policies = opegym.load_checkpoints(run, deterministic=True)
    expected = opegym.compare(opegym.read_log(log), policies).estimates
    assert [printed[name]["value"] for name in NAMES] == [expected[name].value for name in NAMES]
    assert {"again_40_steps", "uniform", "logger"} <= printed.keys()
    assert (tmp_path / "run.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--policy or --checkpoints"),
        ("--policy uniform --plot a.png", "apply to --checkpoints"),
        ("--checkpoints RUN --plot a.gif", ".png, .svg or .pdf"),
        ("--checkpoints RUN --checkpoints RUN", "NAME=FOLDER"),
        ("--checkpoints RUN --prefix other", "checkpoint prefix"),
    ],
)
def test_the_command_refuses_unclear_flags(cli, tabular, arguments, message):
    log, run = tabular
    found = cli("compare", log, *(run if word == "RUN" else word for word in arguments.split()))
    assert (found.status, found.out) == (2, "")
    assert message in found.err


def test_the_plot_tells_the_verdicts_apart():
    log = opegym.collect(gym.make("Nonstationary-MDP-v0", horizon=8), [0.8, 0.2], 1000, seed=0)
    policies = {"run_30_steps": [0.1, 0.9], "run_4_steps": [0.8, 0.2], "other": [0.7, 0.3]}
    found = opegym.compare(log, policies, method="wpdis")
    (axes,) = opegym.plot_checkpoints(found).axes
    lines = {line.get_label(): line for line in axes.lines}
    for name, step, verdict in [("run_4_steps", 4, "supported"), ("run_30_steps", 30, "doubtful")]:
        assert lines[verdict].get_xydata().tolist() == [[step, found.estimates[name].value]]
    assert lines["supported"].get_marker() != lines["doubtful"].get_marker()
    assert lines["logger"].get_ydata()[0] == pytest.approx(log.returns().mean())
    drawn = np.array(axes.collections[0].get_segments())[0, :, 1]
    assert drawn == pytest.approx(found.estimates["run_4_steps"].interval)
    with pytest.raises(opegym.OpegymError, match="named like a checkpoint"):
        opegym.plot_checkpoints(opegym.compare(log, {"a": "uniform"}))
