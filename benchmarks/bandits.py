"""OFUL against Open Bandit Pipeline's LinUCB at 30 features and 30 arms, and drift over long runs."""

from functools import partial

import gymnasium as gym
import numpy as np

import opegym
import peers
from opegym.studies.regret import true_matrices
from opegym_evaluators.bandits import kernels
from timing import report, seconds


def drawn(env, rounds, rng):
    contexts = np.ascontiguousarray(env.contexts(rounds, rng))
    return contexts, contexts @ env.weights.T + env.noise * rng.standard_normal((rounds, 1))


def main():
    rng, env = (
        np.random.default_rng(0),
        gym.make("Confounded-Bandit-v0", features=30, arms=30, observed=15).unwrapped,
    )
    log, (contexts, rewards) = (
        opegym.collect(env, "behavior", 20_000, seed=0),
        drawn(env, 50_000, rng),
    )
    kinds = {
        "Algorithm 1": {"constraints": "known", "matrices": true_matrices(env, rng, 100_000)},
        "soft": {"behavior": env.policies["behavior"]},
    }

    def one_at_a_time(options):
        learner = opegym.OFUL(log, features=30, **options)
        for x, paid in zip(contexts, rewards, strict=True):
            action = learner.choose(x)
            learner.update(x, action, paid[action])

    def whole(options):
        opegym.OFUL(log, features=30, **options).run(contexts, rewards)

    def timed():
        return {
            (f"{name}, {way} / LinUCB", goal): seconds(partial(play, options), 2) / len(contexts)
            for way, play, goal in (
                ("whole run", whole, 30),
                ("one round at a time", one_at_a_time, 10),
            )
            for name, options in kinds.items()
        }

    given = {"contexts": contexts[:3000], "rewards": rewards[:3000]}
    if pairs := peers.in_turns("obp", "linucb", timed, **given):
        theirs, ridge = pairs[0][0], opegym.OFUL(features=30, arms=30, constraints="none", noise=1)
        for x, paid, action in zip(contexts, rewards, theirs["actions"], strict=False):
            ridge.update(x, action, paid[action])
        peers.same("ridge weights", ridge.weights, theirs["weights"])
        for what, goal in pairs[0][1]:
            ratios = [found["seconds"] / 3000 / spent[what, goal] for found, spent in pairs]
            report(what, np.median(ratios), goal)

    # The worst case: a million rank-one updates with none of the learner's periodic refits.
    state = opegym.OFUL(features=30, arms=30, constraints="none", noise=2)._state
    for _ in range(20):
        kernels.play(state.table, state.tuning, *drawn(env, 50_000, rng), np.zeros((50_000, 0)))
    exact = np.linalg.solve(state.view("gram") + 4 * np.eye(30), state.view("response")[..., None])
    drift = np.abs(state.view("weights") - exact[..., 0]).max()
    report("Drift of the weights over a million rounds", drift, 1e-9, True)
