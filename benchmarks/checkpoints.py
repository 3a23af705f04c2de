"""CartPole and Pendulum: log one SB3 checkpoint, value the others, and compare with Monte Carlo."""

import copy

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC

import opegym

GAMMA = 0.99


def checkpoints(model, steps, count):
    for _ in range(count):
        model.learn(steps, reset_num_timesteps=False)
        frozen = copy.copy(model)
        frozen.policy = type(model.policy)(**model.policy._get_constructor_parameters())
        frozen.policy.load_state_dict(model.policy.state_dict())
        yield frozen


def compare(name, models, logger, episodes, runs):
    log = opegym.collect(gym.make_vec(name, 50, "sync"), models[logger], episodes, seed=0)
    targets = {
        f"checkpoint {n}" + " (logger)" * (n == logger): model for n, model in models.items()
    }
    targets["logger, deterministic"] = opegym.from_sb3(models[logger], deterministic=True)
    print(f"{name}: {log}")
    for label, target in targets.items():
        returns = opegym.collect(gym.make_vec(name, 500), target, runs, seed=1).returns(GAMMA)
        truth, noise = returns.mean(), 2 * returns.std() / np.sqrt(len(returns))
        line = f"  {label:<24} Monte Carlo {truth:7.1f} ± {noise:4.1f}"
        for method in ("auto", "fqe"):
            found = opegym.evaluate(log, target, method=method, gamma=GAMMA)
            low, high = found.interval
            wrong = found.verdict == "supported" and not low - noise <= truth <= high + noise
            line += f" | {found.method:>5} {found.value:7.1f} [{low:7.1f}, {high:7.1f}]"
            line += f" {found.verdict}{' AND MISSES' * wrong}"
        print(line, flush=True)


def main():
    torch.set_num_threads(1)
    saved = dict(
        enumerate(checkpoints(PPO("MlpPolicy", "CartPole-v1", n_steps=1024, seed=1), 1024, 10), 1)
    )
    compare("CartPole-v1", {n: saved[n] for n in (1, 3, 4, 5, 6, 10)}, 5, 600, 50_000)
    sac = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=2e-3,
        batch_size=128,
        policy_kwargs={"net_arch": [64, 64]},
        seed=1,
    )
    compare("Pendulum-v1", dict(enumerate(checkpoints(sac, 1500, 4), 1)), 3, 200, 3000)
