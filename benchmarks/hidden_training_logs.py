"""`auto` on PPO, A2C and DQN training logs from the maintenance problem, whose state is hidden."""

import argparse

import gymnasium as gym
import torch
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env

import opegym
from timing import report

ENVIRONMENT, TARGETS = "Maintenance-POMDP-v0", ("fix-if-hot", "never-fix")
STEPS, COPIES, RUNS = 15_000, 8, 20
AGENTS = {
    PPO: {"n_steps": 120, "batch_size": 240, "n_epochs": 4},
    A2C: {},
    DQN: {"exploration_fraction": 0.5},
}


def training_log(agent, run):
    seed = run * COPIES  # The copies take consecutive seeds, and two runs must not share one.
    env, recorder = make_vec_env(ENVIRONMENT, COPIES, seed=seed), opegym.RecordCallback()
    agent("MlpPolicy", env, seed=seed, **AGENTS[agent]).learn(STEPS, callback=recorder)
    return recorder.log


def main(runs=RUNS, first_run=0):
    torch.set_num_threads(1)
    for agent in AGENTS:
        logs = [training_log(agent, first_run + run) for run in range(runs)]
        for target in TARGETS:
            truth = opegym.true_value(gym.make(ENVIRONMENT), target)
            found = [opegym.evaluate(log, target) for log in logs]
            right = sum(x.verdict == "supported" and truth in x.interval for x in found)
            width = sum(x.interval.width for x in found) / runs
            what = f"{agent.__name__}, {target} (mean width {width:.2f}): supported and right"
            report(what, right / runs, 0.85)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=RUNS, help="of each agent")
    parser.add_argument("--first-run", type=int, default=0)
    main(**vars(parser.parse_args()))
