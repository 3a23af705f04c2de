"""Train PPO, A2C and DQN on a machine whose state is hidden, then value two rules from each log.

The agents see only a noisy thermometer, and they learn as they go. `auto` fits a hidden-state model,
in which a logger that sees only what is logged drops out, however it changes.
"""

import gymnasium as gym
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env

import opegym

ENVIRONMENT = "Maintenance-POMDP-v0"
SETTINGS = {
    PPO: {"n_steps": 120, "batch_size": 240, "n_epochs": 4},
    A2C: {},
    DQN: {"exploration_fraction": 0.5},
}

for agent, settings in SETTINGS.items():
    env, recorder = make_vec_env(ENVIRONMENT, n_envs=8, seed=0), opegym.RecordCallback()
    agent("MlpPolicy", env, seed=0, **settings).learn(15_000, callback=recorder)
    for target in ("fix-if-hot", "never-fix"):
        estimate = opegym.evaluate(recorder.log, target)
        truth = opegym.true_value(gym.make(ENVIRONMENT), target)
        print(
            f"{agent.__name__}, {target}: {estimate.interval} from '{estimate.method}', "
            f"{estimate.verdict}. The true value is {truth:.2f}. "
            f"In the interval: {truth in estimate.interval}"
        )
