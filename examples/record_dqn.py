"""Train DQN on FrozenLake while recording, then value a hand-written policy from that log.

Episodes last up to 100 steps, which is too long for weights, so `auto` pools steps in a model.
"""

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN

import opegym

env = gym.make("FrozenLake-v1")
recorder = opegym.RecordCallback()
model = DQN("MlpPolicy", env, exploration_fraction=0.5, train_freq=16, seed=0)
model.learn(50_000, callback=recorder)

careful = np.eye(4)[[0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]]
policy = 0.9 * careful + 0.1 / 4
estimate = opegym.evaluate(recorder.log, policy)
truth = opegym.true_value(env, policy)  # From FrozenLake's own transition table.
print(estimate)
print(f"The true value is {truth:.4f}. In the interval: {truth in estimate.interval}")
