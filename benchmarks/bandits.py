"""OFUL against Open Bandit Pipeline's LinUCB at 30 features and 30 arms, and drift over long runs."""

import gymnasium as gym
import numpy as np

import opegym
import peers
from opegym.studies.regret import true_matrices
from opegym_evaluators.bandits import kernels
from timing import report, seconds


def drawn(env, rounds, rng):
    contexts = env.contexts(rounds, rng)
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
    if theirs := peers.run("obp", "linucb", contexts=contexts[:3000], rewards=rewards[:3000]):
        ridge = opegym.OFUL(features=30, arms=30, constraints="none", noise=1)
        for x, paid, action in zip(contexts, rewards, theirs["actions"], strict=False):
            ridge.update(x, action, paid[action])
        peers.same("ridge weights", ridge.weights, theirs["weights"])
        for name, options in kinds.items():

            def one_at_a_time(options=options):
                learner = opegym.OFUL(log, features=30, **options)
                for x, paid in zip(contexts, rewards, strict=True):
                    action = learner.choose(x)
                    learner.update(x, action, paid[action])

            def whole(options=options):
                opegym.OFUL(log, features=30, **options).run(contexts, rewards)

            peer = theirs["seconds"] / 3000 * len(contexts)
            report(f"{name}, one round at a time / LinUCB", peer / seconds(one_at_a_time, 2), 10)
            report(f"{name}, whole run / LinUCB", peer / seconds(whole, 3), 30)

    # The worst case: a million rank-one updates with none of the learner's periodic refits.
    state = opegym.OFUL(features=30, arms=30, constraints="none", noise=2)._state
    for _ in range(20):
        kernels.play(state.table, state.tuning, *drawn(env, 50_000, rng), np.zeros((50_000, 0)))
    exact = np.linalg.solve(state.view("gram") + 4 * np.eye(30), state.view("response")[..., None])[
        ..., 0
    ]
    report(
        "Drift of the weights over a million rounds",
        np.abs(state.view("weights") - exact).max(),
        1e-9,
        True,
    )
