"""Train PPO, then rank its checkpoints from the training log alone."""

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback

import opegym

recorder = opegym.RecordCallback()
model = PPO("MlpPolicy", "CartPole-v1", seed=0)
model.learn(8192, callback=[recorder, CheckpointCallback(2700, "checkpoints")])
print(opegym.compare(recorder.log, opegym.load_checkpoints("checkpoints")))
