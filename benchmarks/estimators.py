"""Estimates with their intervals against SCOPE-RL's and Open Bandit Pipeline's bare point estimates."""

import dataclasses
from functools import partial

import numpy as np

import opegym
import peers
from opegym.studies.problems import random_mdp, random_table
from timing import peak_bytes, report, report_memory, seconds

STATES = 10


def against(peer, job, episodes, horizon, actions, **settings):
    rng = np.random.default_rng(0)
    logger = random_table(rng, STATES, actions, concentration=20)
    target = 0.8 * logger + 0.2 * random_table(rng, STATES, actions)
    log = opegym.collect(random_mdp(rng, STATES, actions, horizon), logger, episodes, seed=rng)
    q = rng.normal(size=target.shape)
    rows = {"action": log.action, "reward": log.reward, "propensity": log.propensity}
    settings |= {"horizon": horizon} if horizon > 1 else {}

    def ours(method):
        # A new Log each time, so that nothing is kept from the run before.
        fresh = dataclasses.replace(log)
        return opegym.evaluate(fresh, target, method=method, q=q, gamma=settings.get("gamma", 1))

    def timed():
        return {method: seconds(partial(ours, method), 5) for method in methods}

    methods = ("pdis", "wpdis", "dr") if horizon > 1 else ("is", "wis", "dr")
    given = {"state": log.observation, "target": target, "q": q, **rows, **settings}
    pairs = peers.in_turns(peer, job, timed, **given)
    for method in methods if pairs else ():
        first = pairs[0][0][method]
        peers.same(method, ours(method).value, first["value"])
        point, bootstrap = (
            np.median([theirs[method][kind] / spent[method] for theirs, spent in pairs])
            for kind in ("seconds", "bootstrap")
        )
        report(f"{method}, {episodes:,} × {horizon}, with interval / {peer}'s point", point, 10)
        print(f"    against its bootstrap: {bootstrap:.0f} times as fast")
        report_memory(peak_bytes(partial(ours, method)), first["bytes"])


def main():
    print("Our interval is Student's, from influence terms, and our time includes the checks.")
    print(
        "Theirs is a percentile bootstrap: 1,000 resamples in SCOPE-RL, 100 in Open Bandit Pipeline."
    )
    against("scope-rl", "episodic", 100_000, 20, 4, gamma=0.99)
    against("obp", "one_step", 1_000_000, 1, 10)
