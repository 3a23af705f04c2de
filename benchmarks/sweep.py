"""A hunt for cliffs: default calls on logs of random sizes, in imports of processor time.

Half the logs are tables of random rows, steps, labels, features, actions, policies and groups, and
half are the trust study's. Each call is the first of a new process, so it pays for what it imports.
A call that trains the simulator is listed apart. `--profile N` shows where draw N spends its time.
"""

import argparse
import cProfile
import pstats
import statistics
import sys
from functools import partial

import numpy as np

import opegym
from draws import FAMILIES, draw_problem, draw_table, draw_targets, random_size, read
from opegym.studies.generator.chance import coin, pick
from timing import first_call, import_seconds, report

MOST_STEPS, SLOW, LIMIT = 20_000, 2, 20  # The last two are in imports.
PANELS, PANEL_STEPS = ("clinic", "warehouse", "subscribers", "stages", "heating"), 50_000


def draw(seed, number):
    """Return a description of a draw, and its call."""
    rng = np.random.default_rng([seed, number])
    if coin(rng, 0.5):
        size = random_size(rng, MOST_STEPS)
        log, about = read(draw_table(size, rng), size), str(size)
        targets = draw_targets(size, pick(rng, 0.05, 0.5, 2), rng)
        by = {"by": "group"} if size.groups else {}
    else:
        family = pick(rng, *FAMILIES)
        problem, by = draw_problem(family, rng), {}
        log = problem.log[: np.searchsorted(np.cumsum(problem.log.lengths), MOST_STEPS, "right")]
        about = f"{family}: {log.steps:,} steps, {problem.traits}"
        targets = {"target": problem.target}
    target = next(iter(targets.values()))
    calls = [
        *[partial(opegym.evaluate, log, target, **by)] * 6,
        *[partial(opegym.improve, log, **by)] * 2,
        partial(opegym.return_distribution, log, target),
        partial(opegym.observation_table, log, target),
    ]
    call = partial(opegym.compare, log, targets, **by) if len(targets) > 1 else pick(rng, *calls)
    return f"{call.func.__name__}, {about}", partial(outcome, call)


def outcome(call):
    """Return the method and verdict of a call's result."""
    try:
        found = call()
    except opegym.OpegymError:
        return "refused"
    found = getattr(found, "estimate", found)
    found = next(iter(found.estimates.values())) if hasattr(found, "estimates") else found
    return f"{found.method}, {found.verdict}" if isinstance(found, opegym.Estimate) else "answered"


def panel(family, number):
    problem = draw_problem(family, np.random.default_rng([11, number]), PANEL_STEPS)
    return family, partial(outcome, partial(opegym.evaluate, problem.log, problem.target))


def times(draws):
    """Return each draw's time in imports, but for those that load PyTorch, and print the slow."""
    unit, found = import_seconds(), []
    for name, prepare in draws.items():
        timed = first_call(prepare, LIMIT * unit)
        imports, note = timed.seconds / unit, " (simulator)" * timed.loaded_torch
        if imports > SLOW:
            print(f"{name}: {imports:.1f}{note}, {timed.result}; {timed.about}", flush=True)
        found += [] if note else [imports]
    return found


def main(seed=None, draws=200, first=0, profile=None, panels=True):
    seed = int(np.random.default_rng().integers(10**6)) if seed is None else seed
    opegym.evaluate, opegym.improve, opegym.observation_table  # noqa: B018  # Imported before any fork.
    if profile is not None:
        about, call = draw(seed, profile)
        with cProfile.Profile() as profiler:
            print(about, call())
        pstats.Stats(profiler, stream=sys.stdout).sort_stats("cumulative").print_stats("opegym", 60)
        return
    print(f"Seed {seed}. A call is stopped at {LIMIT} imports.")
    found = times({f"draw {n}": partial(draw, seed, n) for n in range(first, first + draws)})
    report(f"the median of {len(found)} calls", statistics.median(found), 1, at_most=True)
    report(f"the slowest ({sum(x > 3 for x in found)} take over 3)", max(found), 3, at_most=True)
    if panels:
        found = times({f"{x} {n}": partial(panel, x, n) for x in PANELS for n in range(4)})
        for what, figure in (("median", statistics.median(found)), ("slowest", max(found))):
            report(f"panels of {PANEL_STEPS:,} steps: the {what}", figure, 2, at_most=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="by default, a fresh one")
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the number of the first draw")
    parser.add_argument("--profile", type=int, metavar="N")
    parser.add_argument("--panels", action="store_true", help="also time the Markov panels")
    main(**vars(parser.parse_args()))
