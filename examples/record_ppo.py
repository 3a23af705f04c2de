"""Train PPO while recording, then value another policy from that log."""

import gymnasium as gym
from stable_baselines3 import PPO

import opegym

env = gym.make("Nonstationary-MDP-v0", observe_step=True)
recorder = opegym.RecordCallback()
PPO("MlpPolicy", env, n_steps=500, batch_size=250, seed=0).learn(20_000, callback=recorder)

estimate = opegym.evaluate(recorder.log, "optimal")
truth = opegym.true_value(env, "optimal")
print(estimate)
print(f"The true value is {truth:.4f}. In the interval: {truth in estimate.interval}")
