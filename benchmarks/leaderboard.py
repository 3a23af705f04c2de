"""Our methods beside the peers' on the frozen problems. It rewrites the tables of docs/benchmark.md."""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

import opegym
import peers
from opegym import plots
from opegym.studies.benchmarking import MEASURES
from opegym.studies.scoring import standings
from timing import report

ROOT = Path(__file__).resolve().parents[1]
PAGE, PICTURE = ROOT / "docs/benchmark.md", ROOT / "docs/pictures/leaderboard.png"
SEED, REPLICATIONS, NEURAL_REPLICATIONS = 2026, 3, 1
OURS = {f"`{name}`": name for name in ("auto", "wpdis", "wdr")}
#: Each peer's environment and job. SCOPE-RL's environment holds d3rlpy, on whose FQE its DR rests.
SEQUENTIAL = {"SCOPE-RL PDIS": ("scope-rl", "pdis"), "SCOPE-RL SNPDIS": ("scope-rl", "snpdis")}
NEURAL = {"d3rlpy FQE": ("scope-rl", "fqe"), "SCOPE-RL SNDR": ("scope-rl", "sndr")}
ONE_STEP = {"OBP SNIPW": ("obp", "snipw"), "OBP DR": ("obp", "dr"), "DoubleML": ("doubleml", "apo")}
#: The most that auto's error may be, over the best peer's. Elsewhere it is 1.
GOALS = {"long": 0.5, "hidden state": 0.5, "confounded": 0.5}


@cache
def worker(peer):
    command = [peers.python_of(peer), Path(__file__).with_name("leaderboard_jobs.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, text=True, **pipes)


def features(log):
    """Return a column for each label, or else the standardised observation."""
    if isinstance(log.info.observation_space, opegym.Box):
        deviation = log.observation.std(axis=0)
        return (log.observation - log.observation.mean(axis=0)) / np.where(deviation, deviation, 1)
    labels = np.unique(log.observation, axis=0, return_inverse=True)[1].ravel()
    return np.eye(labels.max() + 1)[labels]


def ask(peer, job, log, policy):
    """Return a peer's estimate. An episode that drops out is a time-out, and no ending."""
    arrays = {"x": features(log), "action": log.action, "reward": log.reward, "step": log.step}
    arrays |= {"terminal": log.concludes, "target": opegym.TargetRows(log, policy).probabilities()}
    if log.propensity is not None:
        arrays["propensity"] = log.propensity
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "log.npz"), **arrays)
        print(json.dumps([job, str(path)]), file=worker(peer).stdin, flush=True)
        reply = json.loads(worker(peer).stdout.readline())
    if isinstance(reply, str):
        raise RuntimeError(reply)
    return reply


def entrants(jobs):
    return {name: partial(ask, *job) for name, job in jobs.items() if peers.python_of(job[0])}


def estimates(seed, replications, neural_replications, folder):
    """Return a row for each estimate, and the names of the problems of one step."""
    problems = opegym.benchmark_problems()
    one_step = [name for name, x in problems.items() if (x.log().lengths == 1).all()]
    run = partial(opegym.benchmark, seed=seed, workers=1, resume=folder)
    results = [
        run(OURS | entrants(SEQUENTIAL), replications=replications),
        run(entrants(NEURAL), replications=neural_replications),
        run(entrants(ONE_STEP), one_step, replications=replications),
    ]
    return pd.concat([result.to_pandas() for result in results], ignore_index=True), one_step


def markdown(frame):
    rows = [frame.columns, ["---"] * frame.shape[1], *frame.to_numpy()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def tables(summary):
    """Return every estimator's error by track, and how `auto` stands in each."""
    errors = summary.pivot(index="estimator", columns="track", values="rmse")
    errors = errors.loc[summary.estimator.unique(), summary.track.unique()]
    auto = summary[summary.estimator == "`auto`"].set_index("track")
    ratio = auto.rmse / errors.drop(index=list(OURS)).min()
    goal = pd.Series({track: GOALS.get(track, 1) for track in errors})
    for track in errors:
        report(
            f"{track}: auto's error over the best peer's", ratio[track], goal[track], at_most=True
        )
    rows = {"error over the best peer's": ratio, "goal": goal}
    rows |= {name: auto[name] for name in ("answered", "coverage")}
    standing = pd.DataFrame(rows).loc[errors.columns].T.rename_axis("`auto`")
    errors = errors.map("{:.3f}".format, na_action="ignore").fillna("")
    return [markdown(x.reset_index()) for x in (errors, standing.map("{:.2f}".format))]


def main(seed=SEED, replications=REPLICATIONS, neural_replications=NEURAL_REPLICATIONS):
    folder = ROOT / ".runs" / "leaderboard"
    table, one_step = estimates(seed, replications, neural_replications, folder)
    if len(failed := table[table.chosen == "failed"]):
        raise RuntimeError(f"{failed.estimator.iloc[0]} failed:\n{failed.message.iloc[0]}")
    # A peer stands in a track's table only if it can run all of that track's problems.
    by_track = table[~table.estimator.isin(ONE_STEP)]
    across = table[table.problem.isin(one_step)].assign(track="one step")
    summary = standings(pd.concat([by_track, across]))
    text = "\n\n".join(["<!-- leaderboard -->", *tables(summary), "<!-- end -->"])
    page = re.sub("<!-- leaderboard -->.*<!-- end -->", text, PAGE.read_text(), flags=re.DOTALL)
    PAGE.write_text(page)
    shown = summary.assign(estimator=summary.estimator.str.strip("`"))
    plots.save(plots.dots(shown, "track", MEASURES, "estimator"), PICTURE)
    table.to_csv(folder.with_suffix(".csv"), index=False)
    shutil.rmtree(folder)  # Only a run that was cut short resumes, so no result outlives its code.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--replications", type=int, default=REPLICATIONS)
    parser.add_argument("--neural-replications", type=int, default=NEURAL_REPLICATIONS)
    main(**vars(parser.parse_args()))
