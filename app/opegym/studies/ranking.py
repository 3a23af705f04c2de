"""Does `compare` rank policies rightly, and refuse to crown one among equals?"""

import gymnasium as gym
import numpy as np

from opegym import api, plots
from opegym.studies import problems
from opegym.studies.runner import Case, Study
from opegym.studies.scoring import Row
from opegym_agents.collecting import collect


def replicate(case: Case, rng: np.random.Generator) -> list[Row]:
    if case["problem"] == "maintenance":
        log = collect(gym.make("Maintenance-POMDP-v0"), "expert", 10_000, seed=rng)
        names = ("fix-if-hot", "always-fix", "uniform", "never-fix")
        right = api.compare(log, {x: x for x in names}).ranking[-2:] == ["uniform", "never-fix"]
        return [{"event": "never-fix last, uniform next to last", "happened": right}]
    log = collect(problems.flat(10), case["problem"].removeprefix("equals-"), 1000, seed=rng)
    found = api.compare(log, {str(n): problems.random_table(rng, 2, 2) for n in range(4)})
    events = {
        "a winner": found.best,
        "safe to deploy": found.deploy,
        "any real difference": found.real_differences or None,
    }
    return [{"event": event, "happened": outcome is not None} for event, outcome in events.items()]


STUDY = Study(
    [{"problem": name} for name in ("maintenance", "equals-uniform", "equals-thompson")],
    200,
    replicate,
    lambda table: (
        table.groupby(["problem", "event"], sort=False)
        .happened.agg(logs="size", share="mean")
        .reset_index()
    ),
    lambda summary: plots.dots(summary, "event", ["share"], "problem"),
)
