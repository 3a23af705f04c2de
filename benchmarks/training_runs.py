"""Recorded training runs, their checkpoints and the checkpoints' Monte Carlo values.

Each run is made once and kept in `.runs/`. LunarLander needs `box2d`, and the MuJoCo tasks `mujoco`.
"""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import opegym

HOME = Path(__file__).resolve().parents[1] / ".runs"
CHECKPOINTS, COPIES, GAMMAS = 6, 4, (1.0, 0.99)
TRUTH_EPISODES = 200
_PPO = {"n_steps": 512, "batch_size": 128}
#: The environment, agent, steps, whether it trains under VecNormalize, and its settings.
TASKS = {
    "CartPole": ("CartPole-v1", PPO, 36_864, False, {"n_steps": 512}),
    "Acrobot": ("Acrobot-v1", PPO, 61_440, False, _PPO),
    "Pendulum": ("Pendulum-v1", PPO, 122_880, False, _PPO | {"gamma": 0.9, "learning_rate": 1e-3}),
    "LunarLander": ("LunarLander-v3", PPO, 184_320, False, _PPO | {"gamma": 0.999}),
    "Hopper": ("Hopper-v5", PPO, 98_304, True, _PPO),
    "Pendulum-SAC": (
        "Pendulum-v1",
        SAC,
        12_000,
        False,
        {"learning_rate": 1e-3, "gradient_steps": 2, "policy_kwargs": {"net_arch": [64, 64]}},
    ),
    # Nothing in the simulator was tuned on this one.
    "InvertedDoublePendulum": ("InvertedDoublePendulum-v5", PPO, 61_440, True, _PPO),
}


def train(task, seed, folder):
    name, agent, steps, normalised, settings = TASKS[task]
    seed *= COPIES  # The copies take consecutive seeds, and two runs must not share one.
    env = make_vec_env(name, COPIES, seed=seed)
    model = agent("MlpPolicy", VecNormalize(env) if normalised else env, seed=seed, **settings)
    recorder = opegym.RecordCallback()
    saver = CheckpointCallback(steps // CHECKPOINTS // COPIES, folder, save_vecnormalize=True)
    model.learn(steps, callback=[recorder, saver])
    recorder.log.save(folder / "log.parquet")


def targets(task, folder):
    steps, normalised = TASKS[task][2:4]
    found = {}
    for step in range(steps // CHECKPOINTS, steps + 1, steps // CHECKPOINTS):
        statistics = folder / f"rl_model_vecnormalize_{step}_steps.pkl" if normalised else None
        for manner in ("stochastic", "deterministic"):
            found[f"{step} {manner}"] = opegym.from_sb3(
                folder / f"rl_model_{step}_steps.zip",
                deterministic=manner == "deterministic",
                normalize=statistics,
            )
    return found


def monte_carlo(task, policy):
    """Return the mean return and its standard error, for each discount."""
    envs = gym.make_vec(TASKS[task][0], 50, "sync")
    log = opegym.collect(envs, policy, TRUTH_EPISODES, seed=10**6)
    returns = {str(gamma): log.returns(gamma) for gamma in GAMMAS}
    return {gamma: (x.mean(), x.std() / np.sqrt(len(x))) for gamma, x in returns.items()}


def load(task, seed):
    """Return a run's log, its twelve targets, and their true values by target and discount."""
    folder = HOME / f"{task}-{seed}"
    if not (folder / "truth.json").exists():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        train(task, seed, folder)
        truth = {name: monte_carlo(task, policy) for name, policy in targets(task, folder).items()}
        (folder / "truth.json").write_text(json.dumps(truth))
        torch.set_num_threads(threads)
    truth = json.loads((folder / "truth.json").read_text())
    return opegym.read_log(folder / "log.parquet"), targets(task, folder), truth
