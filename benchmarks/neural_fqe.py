"""The simulator beside d3rlpy's FQE, for six deterministic checkpoints at γ = 0.99."""

import argparse
import time

import numpy as np

import opegym
import peers
import training_runs
from simulator import SEED
from timing import report

TASKS = ("CartPole", "Pendulum", "Hopper")
GAMMA, UPDATES = 0.99, 30_000


def network_arrays(policy, width):
    """Return a PPO checkpoint's layers, and the scaling of its observations."""
    network, arrays = policy.network.model.policy, {}
    for number, layer in enumerate([*network.mlp_extractor.policy_net[::2], network.action_net]):
        arrays[f"weight{number}"] = layer.weight.detach().numpy()
        arrays[f"bias{number}"] = layer.bias.detach().numpy()
    statistics = policy.network._normalizer
    if statistics is None:
        return arrays | {"centre": np.zeros(width), "scale": np.ones(width), "clip": np.inf}
    scale = np.sqrt(statistics.obs_rms.var + statistics.epsilon)
    return arrays | {"centre": statistics.obs_rms.mean, "scale": scale, "clip": statistics.clip_obs}


def fqe(log, policy):
    last = np.zeros(log.steps, dtype=bool)
    last[log.last_rows] = True
    terminal = last & log.terminated[log.episode]
    found = peers.run(
        "d3rlpy",
        "neural_fqe",
        observation=log.observation,
        action=log.action,
        reward=log.reward,
        terminal=terminal,
        timeout=last & ~terminal,
        start=log.step == 0,
        gamma=GAMMA,
        updates=UPDATES,
        largest_action=np.inf if log.action.ndim == 1 else log.info.action_space.high[0],
        **network_arrays(policy, log.observation.shape[1]),
    )
    if found is not None:
        starts = log.observation[log.first_rows]
        ours = policy.network.best_action(starts)
        peers.same("the target's first actions", ours.ravel(), found["first_actions"], 1e-3)
    return found


def main(tasks=TASKS, seed=SEED):
    for task in tasks:
        log, targets, truth = training_runs.load(task, seed)
        targets = {name: policy for name, policy in targets.items() if "deterministic" in name}
        true_values = np.array([truth[name][str(GAMMA)][0] for name in targets])
        theirs = [fqe(log, policy) for policy in targets.values()]
        if None in theirs:
            return
        start = time.process_time()
        ours = opegym.compare(log, targets, method="simulator", gamma=GAMMA).estimates
        share = (time.process_time() - start) / sum(each["seconds"] for each in theirs)
        our_error, their_error = (
            np.abs(values - true_values).mean() / np.ptp(true_values)
            for values in ([ours[name].value for name in targets], [x["value"] for x in theirs])
        )
        report(f"{task}: error over the range, beside FQE's", our_error, their_error, at_most=True)
        report(f"{task}: processor time over FQE's", share, 1 / 30, at_most=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--seed", type=int, default=SEED)
    main(**vars(parser.parse_args()))
