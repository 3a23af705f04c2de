"""`evaluate` and `improve` beside d3rlpy's FQE and its offline learners, on three panel logs."""

import argparse
import itertools
import json
import time
from pathlib import Path

import numpy as np
import torch

import opegym
import peers
from opegym.studies.generator import FAMILIES
from opegym_core.arrays import draw_each
from opegym_core.policies.base import Policy
from timing import report

PANELS = ("clinic", "warehouse", "subscribers")
SEED, UPDATES = 4100, 10_000
CACHE = Path.home() / ".cache" / "opegym" / "offline-rl"


def first_problem(name, seed):
    """Return the family's first answerable problem without masks, which d3rlpy cannot take."""
    drawn = (FAMILIES[name].draw(np.random.default_rng([seed, n])) for n in itertools.count())
    return next(x for x in drawn if x.kind == "answerable" and x.log.action_mask is None)


def inputs_of(columns, step):
    """Return what d3rlpy sees. It needs the step, since the episodes have a horizon."""
    return np.nan_to_num(np.column_stack([*columns, step])).astype(np.float32)


class Network(Policy):
    """A policy that d3rlpy exported."""

    def __init__(self, path, problem):
        self.network, self.declared = torch.jit.load(path), problem.table.declared

    def probabilities(self, observation, step, memory):
        inputs = inputs_of([observation[name] for name in self.declared["observation"]], step)
        with torch.no_grad():
            return np.eye(self.declared["actions"])[self.network(torch.tensor(inputs)).numpy()]


def of_d3rlpy(problem, folder):
    """Return each fit's seconds and FQE's value, or None if d3rlpy cannot be installed."""
    if (results := folder / "results.json").exists():
        return json.loads(results.read_text())
    folder.mkdir(parents=True, exist_ok=True)
    log, rows = problem.log, problem.table.rows
    shown = {name: rows[name].to_numpy() for name in problem.table.declared["observation"]}
    chances = problem.target.probabilities(shown, log.step, None)
    last = np.isin(np.arange(log.steps), log.last_rows)
    terminal = rows.terminated.to_numpy() | (log.step == problem.traits["horizon"] - 1)
    found = peers.run(
        "d3rlpy",
        "offline_rl",
        observation=inputs_of(shown.values(), log.step),
        action=log.action,
        reward=log.reward,
        terminal=terminal,
        timeout=last & ~terminal,
        start=log.step == 0,
        advice=draw_each(chances, np.random.default_rng(0)),
        updates=UPDATES,
        folder=str(folder),
    )
    if found is not None:
        results.write_text(json.dumps(found))
    return found


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def beside(what, ours, theirs, most):
    report(f"{what}, {ours:.3g} over {theirs:.3g}", ours / theirs, most, at_most=True)


def main(seed=SEED):
    for name in PANELS:
        problem, folder = first_problem(name, seed), CACHE / f"{name}-{seed}"
        if (theirs := of_d3rlpy(problem, folder)) is None:
            return
        log, oracle, fqe = problem.log, problem.oracle, theirs.pop("FQE")
        estimate, seconds = timed(opegym.evaluate, log, problem.target)
        errors = (abs(value - problem.truth) for value in (estimate.value, fqe["value"]))
        beside(f"{name}: error beside FQE's", *errors, 0.5)
        beside(f"{name}: seconds beside FQE's", seconds, fqe["seconds"], 0.1)

        found, seconds = timed(opegym.improve, log)
        values = {x: oracle.value(Network(folder / f"{x}.pt", problem)) for x in theirs}
        rival, best = max(values, key=values.get), oracle.best()
        regrets = (best - oracle.value(found.policy), best - values[rival])
        beside(f"{name}: regret beside {rival}'s", *regrets, 0.5)
        beside(f"{name}: seconds beside {rival}'s", seconds, theirs[rival]["seconds"], 0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    main(**vars(parser.parse_args()))
