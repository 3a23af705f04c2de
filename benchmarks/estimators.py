"""Estimates with their intervals against SCOPE-RL's and Open Bandit Pipeline's bare point estimates."""

import dataclasses

import numpy as np

import opegym
import peers
from opegym.studies.problems import random_mdp, random_table
from timing import peak_bytes, report, report_memory, seconds

STATES = 10


def against(peer, job, episodes, horizon, actions, goal, **settings):
    rng = np.random.default_rng(0)
    logger = random_table(rng, STATES, actions, concentration=20)
    target = 0.8 * logger + 0.2 * random_table(rng, STATES, actions)
    log = opegym.collect(random_mdp(rng, STATES, actions, horizon), logger, episodes, seed=rng)
    q = rng.normal(size=target.shape)
    rows = {"action": log.action, "reward": log.reward, "propensity": log.propensity}
    settings |= {"horizon": horizon} if horizon > 1 else {}
    found = peers.run(peer, job, state=log.observation, target=target, q=q, **rows, **settings)
    for method, theirs in (found or {}).items():

        def ours(method=method):
            # A new Log each time, so that nothing is kept from the run before.
            fresh = dataclasses.replace(log)
            return opegym.evaluate(
                fresh, target, method=method, q=q, gamma=settings.get("gamma", 1)
            )

        peers.same(method, ours().value, theirs["value"])
        spent = seconds(ours, 15)
        report(
            f"{method}, {episodes:,} × {horizon}, with interval / {peer}'s point",
            theirs["seconds"] / spent,
            goal,
        )
        print(f"    against its bootstrap: {theirs['bootstrap'] / spent:.0f} times as fast")
        report_memory(peak_bytes(ours), theirs["bytes"])


def main():
    print("Our interval is Student's, from influence terms, and our time includes the checks.")
    print(
        "Theirs is a percentile bootstrap: 1,000 resamples in SCOPE-RL, 100 in Open Bandit Pipeline."
    )
    against("scope-rl", "episodic", 100_000, 20, 4, 5, gamma=0.99)
    against("obp", "one_step", 1_000_000, 1, 10, 2)
