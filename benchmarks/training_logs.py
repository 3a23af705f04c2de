"""`auto` on 50,000-step DQN training logs from FrozenLake, against the value from its own table."""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN

import opegym
from timing import report


def main():
    torch.set_num_threads(1)
    careful = np.eye(4)[[0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]]
    policy = 0.9 * careful + 0.1 / 4
    for seed in range(8):
        env, recorder = gym.make("FrozenLake-v1"), opegym.RecordCallback()
        DQN("MlpPolicy", env, exploration_fraction=0.5, seed=seed).learn(50_000, callback=recorder)
        found, truth = opegym.evaluate(recorder.log, policy), opegym.true_value(env, policy)
        held = "holds" if truth in found.interval else "MISSES"
        what = f"Seed {seed}: width of {found.method}'s interval, which {held} {truth:.4f}"
        report(what, found.interval.width, 0.5, at_most=True)
