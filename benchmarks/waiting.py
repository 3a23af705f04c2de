"""What a user waits for on small logs, over the time to import pandas and scipy.stats."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd

import opegym
from timing import report

EPISODES = 500
TURNS = 3
IMPORTS = ["-c", "import pandas, scipy.stats"]
OPEGYM = ["-m", "opegym"]
OPEN_BANDIT_FLAGS = [
    *("--action", "item_id", "--reward", "click", "--propensity", "propensity_score"),
    *("--observation", ",".join(f"user_feature_{number}" for number in range(4))),
]
OPEN_BANDIT = Path("open_bandit")  # Or the folder that the script is given.
OTHER_JOBS = {
    "inspect": ["inspect"],
    "compare": ["compare", "--policy", "uniform", "--policy", "1"],
    "report": ["evaluate", "--policy", "uniform", "--report", "report.html"],
    "improve": ["improve"],
}


def write_logs(folder):
    """Return each log's path and flags, by a description of the log."""
    for name, env, logger in [
        ("clean", "Nonstationary-MDP-v0", "uniform"),
        ("expert", "Maintenance-POMDP-v0", "expert"),
    ]:
        log = opegym.collect(gym.make(env), logger, episodes=EPISODES, seed=0)
        log.save(folder / f"{name}.parquet")
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(EPISODES, 5)), columns=list("abcde"))
    chance = 1 / (1 + np.exp(-table.a / 2))
    table["action"] = (rng.random(EPISODES) < chance).astype(int)
    table["reward"] = table.b * table.action + rng.normal(size=EPISODES)
    table["propensity"] = np.where(table.action, chance, 1 - chance)
    table.to_csv(folder / "features.csv", index=False)
    return {
        "a clean table": ["clean.parquet"],
        "a CSV file with features": ["features.csv", "--observation", "a,b,c,d,e"],
        "the expert's confounded log": ["expert.parquet"],
    }


def seconds_of(arguments, folder, cache):
    """Return a new process's time, summed over its threads, with loops cached in `cache`."""
    # Both sides keep their bytecode, as installed packages do.
    settings = {"NUMBA_CACHE_DIR": str(cache), "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    settings = os.environ | settings | {"PYTHONDONTWRITEBYTECODE": ""}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=settings, stdout=subprocess.PIPE, check=True
    )
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def waits(command, folder, turns):
    """Return the median ratios of a run with an empty compilation cache, and of a second run."""
    ratios = []
    for _ in range(turns):
        with tempfile.TemporaryDirectory() as cache:
            first, imports, second = (
                seconds_of(arguments, folder, cache)
                for arguments in ([*OPEGYM, *command], IMPORTS, [*OPEGYM, *command])
            )
        ratios.append((first / imports, second / imports))
    return map(statistics.median, zip(*ratios, strict=True))


def main(open_bandit=OPEN_BANDIT, turns=TURNS):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        logs = write_logs(folder)
        seconds_of(IMPORTS, folder, folder)
        for what, log in logs.items():
            command = ["evaluate", *log, "--policy", "uniform"]
            seconds_of([*OPEGYM, *command], folder, folder)
            first, second = waits(command, folder, turns)
            report(f"evaluate, {what}, first run", first, 2, at_most=True)
            report(f"evaluate, {what}, second run", second, 1.3, at_most=True)
        for path in (open_bandit / f"thompson_{shoppers}.csv" for shoppers in ("men", "women")):
            if not path.exists():
                print(f"Open Bandit's {path.name} is absent, and was not timed.")
                continue
            command = ["evaluate", path.resolve(), *OPEN_BANDIT_FLAGS, "--policy", "uniform"]
            first, _ = waits(command, folder, turns)
            report(f"evaluate, Open Bandit's {path.name}, first run", first, 2.5, at_most=True)
        for what, log in logs.items():
            for job, (command, *flags) in OTHER_JOBS.items():
                with tempfile.TemporaryDirectory() as cache:
                    first = seconds_of([*OPEGYM, command, *log, *flags], folder, cache)
                ratio = first / seconds_of(IMPORTS, folder, folder)
                print(f"{f'{job}, {what}, first run':<72} {ratio:>9.3g}", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:2]))
