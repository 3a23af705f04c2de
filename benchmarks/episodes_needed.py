"""How often the number of episodes that `episodes_needed` names gives the wanted width.

Each case evaluates a pilot log, asks for a width between a third of the present one and a little
more, collects a fresh log of the size named, and evaluates that with `auto` again. A hit is a width
within 20% of the wanted one. A learner goes on from its pilot, for up to 6,000 episodes.
Only supported pilots count. Tuning used seeds below 1,000.
"""

import argparse
import time
from collections import Counter
from functools import lru_cache, partial

import gymnasium as gym
import numpy as np
import pandas as pd
from scipy.special import expit

import opegym

TOLERANCE, WIDTHS = 0.2, (1 / 3, 1.2)
LAKE_POLICY = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
NEAR_LAKE_POLICY = 0.6 * np.eye(4)[LAKE_POLICY] + 0.1
MDP, MACHINE, CLINIC = "Nonstationary-MDP-v0", "Maintenance-POMDP-v0", "Decoupled-POMDP-v0"


def played(name, logger, episodes, seed):
    return opegym.collect(gym.make(name), logger, episodes, seed=seed)


def learned(learner, episodes, seed):
    """The pilot and the longer log have seeds 2s and 2s + 1, and are the start of one run."""
    run = training_run(learner, seed // 2)
    return run[:episodes] if episodes <= len(run) else played(MDP, learner(), episodes, seed)


@lru_cache(maxsize=1)
def training_run(learner, seed):
    return played(MDP, learner(), 6000, seed)


def customers(rewards, episodes, seed, rows_each=1):
    """One-step rows with a feature. A person's rows share a taste that the log omits."""
    rng = np.random.default_rng(seed)
    person = np.arange(episodes) // rows_each
    loyalty, taste = rng.normal(size=(2, episodes))
    chance = 0.2 + 0.6 * expit(2 * loyalty)
    offer = rng.random(episodes) < chance
    mean = 0.5 * loyalty + 0.5 * offer * (1 + loyalty) + taste[person] * (rows_each > 1)
    reward = {
        "normal": rng.normal(mean),
        "rare": 1.0 * (rng.random(episodes) < expit(mean - 3.5)),
        "skewed": rng.lognormal(mean / 2, 0.8),
    }[rewards]
    frame = pd.DataFrame({"loyalty": loyalty, "reward": reward, "person": person})
    frame["action"] = np.where(offer, "offer", "none")
    frame["propensity"] = np.where(offer, chance, 1 - chance)
    return opegym.read_log(frame, observation="loyalty", unit=rows_each > 1 and "person")


#: By name: how to draw a log, the pilot's episodes, and two targets.
CASES = {
    "MDP, uniform": (partial(played, MDP, "uniform"), 500, "optimal", "always-1"),
    "MDP, small": (partial(played, MDP, "uniform"), 100, "optimal", "always-0"),
    "MDP, lopsided": (partial(played, MDP, [[0.9, 0.1]] * 2), 400, "always-1", "optimal"),
    "MDP, UCB-VI": (partial(learned, opegym.UCBVI), 500, "optimal", "always-1"),
    "MDP, SARSA": (partial(learned, opegym.SARSA), 500, "optimal", "uniform"),
    "maintenance, expert": (partial(played, MACHINE, "expert"), 800, "fix-if-hot", "always-fix"),
    "clinic, clinician": (partial(played, CLINIC, "clinician"), 800, "always-treat", "never-treat"),
    "lake, uniform": (
        partial(played, "FrozenLake-v1", "uniform"),
        2000,
        NEAR_LAKE_POLICY,
        LAKE_POLICY,
    ),
    "lake, near": (partial(played, "FrozenLake-v1", NEAR_LAKE_POLICY), 500, LAKE_POLICY, "uniform"),
    "features, normal": (partial(customers, "normal"), 600, "offer", "none"),
    "features, rare": (partial(customers, "rare"), 2000, "offer", "none"),
    "features, skewed": (partial(customers, "skewed"), 1000, "offer", "none"),
    "people": (partial(customers, "normal", rows_each=5), 1000, "offer", "none"),
}
KINDS = ("value", "gain", "difference")


def estimate(log, kind, first, second):
    if kind == "value":
        return opegym.evaluate(log, first)
    if kind == "gain":
        return opegym.compare(log, {"a": first}).gain("a")
    return opegym.compare(log, {"a": first, "b": second}).difference("a", "b")


def trial(case, seed):
    """Return the answer's status, and the width that was got over the one that was wanted."""
    draw, episodes, *targets = CASES[case]
    kind = KINDS[seed % len(KINDS)]
    pilot = estimate(draw(episodes, 2 * seed), kind, *targets)
    if pilot.verdict != "supported":
        return "not supported", None
    share = np.exp(np.random.default_rng([seed, list(CASES).index(case)]).uniform(*np.log(WIDTHS)))
    wanted = share * pilot.interval.width
    needed = opegym.episodes_needed(pilot, width=wanted)
    if needed.episodes is None:
        return needed.status, np.inf
    if needed.episodes > 100 * episodes:
        return "too many to run", np.inf
    return "named", estimate(
        draw(needed.episodes, 2 * seed + 1), kind, *targets
    ).interval.width / wanted


def main(first_seed=1000, seeds=24, only=""):
    hits, unknown, start = [], 0, time.process_time()
    for case in (case for case in CASES if only in case):
        trials = [trial(case, seed) for seed in range(first_seed, first_seed + seeds)]
        ratios = np.array([ratio for _, ratio in trials if ratio is not None])
        near = np.abs(ratios - 1) <= TOLERANCE
        hits += near.tolist()
        unknown += sum(status == "unknown" for status, _ in trials)
        run = ratios[np.isfinite(ratios)]
        spread = np.quantile(run, [0, 0.5, 1]).round(2) if len(run) else ""
        others = dict(Counter(status for status, _ in trials if status != "named")) or ""
        print(
            f"{case:<20} {near.sum():>3} of {len(near):<3} got / wanted {spread} {others}",
            flush=True,
        )
    print(
        f"Within 20%: {sum(hits)} of {len(hits)}, {np.mean(hits):.1%} (target 90%). An answer without "
        f"a number that could be run is a miss, as are the {unknown} that were unknown. "
        f"{time.process_time() - start:.0f} s."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=24)
    parser.add_argument("--only", default="", help="Run the cases whose names hold this text.")
    main(**vars(parser.parse_args()))
