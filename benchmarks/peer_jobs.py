"""The peers' side of each benchmark. This file runs in a peer's environment, without opegym."""

import itertools
import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np

from timing import peak_bytes, seconds


def em_pass(symbol, lengths, start, moves, emitted):
    from hmmlearn.hmm import CategoricalHMM

    def model():
        hmm = CategoricalHMM(len(start), n_iter=1, init_params="", implementation="scaling")
        hmm.n_features = emitted.shape[1]
        hmm.startprob_, hmm.transmat_, hmm.emissionprob_ = start, moves, emitted
        return hmm

    rows = symbol[:, None]
    return {
        "likelihood": model().score(rows, lengths),
        "seconds": seconds(lambda: model().fit(rows, lengths)),
    }


def linucb(contexts, rewards):
    from obp.policy import LinUCB

    def run():
        learner = LinUCB(dim=contexts.shape[1], n_actions=rewards.shape[1], epsilon=1.0)
        actions = []
        for x, paid in zip(contexts[:, None], rewards, strict=True):
            actions.append(int(learner.select_action(x)[0]))
            learner.update_params(actions[-1], paid[actions[-1]], x)
        learner.select_action(x)  # It refreshes its weights only when it chooses.
        return actions, learner.theta_hat.T.tolist()

    return {"seconds": seconds(run, 2), **dict(zip(("actions", "weights"), run(), strict=True))}


def measured(work, repeats=5):
    return {"value": work(), "seconds": seconds(work, repeats), "bytes": peak_bytes(work)}


def episodic(state, action, reward, propensity, target, q, horizon, gamma):
    from scope_rl.ope import discrete

    given = {
        "step_per_trajectory": int(horizon),
        "action": action,
        "reward": reward,
        "pscore": propensity,
        "evaluation_policy_action_dist": target[state],
        "state_action_value_prediction": q[state],
        "gamma": float(gamma),
    }
    found = {}
    for method, estimator in {
        "pdis": discrete.PerDecisionImportanceSampling(),
        "wpdis": discrete.SelfNormalizedPDIS(),
        "dr": discrete.DoublyRobust(),
    }.items():
        found[method] = measured(partial(estimator.estimate_policy_value, **given))
        resampling = {"ci": "bootstrap", "n_bootstrap_samples": 1000, "random_state": 0}
        found[method]["bootstrap"] = seconds(
            partial(estimator.estimate_interval, **given, **resampling), 1
        )
    return found


def one_step(state, action, reward, propensity, target, q):
    from obp import ope

    given = {
        "action": action,
        "reward": reward,
        "pscore": propensity,
        "action_dist": target[state][..., None],
        "estimated_rewards_by_reg_model": q[state][..., None],
    }
    found = {}
    for method, estimator in {
        "is": ope.InverseProbabilityWeighting(),
        "wis": ope.SelfNormalizedInverseProbabilityWeighting(),
        "dr": ope.DoublyRobust(),
    }.items():
        found[method] = measured(partial(estimator.estimate_policy_value, **given))
        resampling = {"n_bootstrap_samples": 100, "random_state": 0}
        found[method]["bootstrap"] = seconds(
            partial(estimator.estimate_interval, **given, **resampling), 1
        )
    return found


def minari_recording(actions):
    os.environ["MINARI_DATASETS_PATH"] = str(Path.cwd())
    import gymnasium as gym
    import minari

    names = itertools.count()

    def record():
        env = minari.DataCollector(gym.make("FrozenLake-v1"))
        walk(env, actions.tolist())
        return env.create_dataset(f"lake-v{next(names)}")

    found = measured(record, 1)
    found["value"] = [int(x) for episode in found["value"] for x in episode.observations[1:]]
    return found


def walk(env, actions):
    """Both sides' loop. Minari reseeds every reset that has no seed, unless told not to."""
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset(options={"minari_autoseed": False})


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**np.load(sys.argv[2]))))
