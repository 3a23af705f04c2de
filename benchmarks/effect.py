"""One treatment effect beside DoubleML's, with its linear models and with shallow boosted trees.

Nobody is told the propensities. Our time includes reading the table, choosing the models and every
check. `--catheter` names a copy of the right heart catheterisation data (Connors and others, 1996).
"""

import argparse
import time

import numpy as np
import pandas as pd
from scipy.special import expit

import opegym
import peers
from timing import report

SIZES = {"small": (1000, 5), "wide": (5000, 50), "long": (50_000, 10)}
TRUE_EFFECT = 0.5
NOT_AT_BASELINE = "X ptid sadmdte dschdte dthdte lstctdte death t3d30 dth30 swang1 adld3p urin1"


def draw(rows, width, is_curved, rng):
    """Return the features, actions and rewards of one log."""
    x = rng.normal(size=(rows, width))
    leaning = 0.5 * x[:, 0] - 0.4 * x[:, 1] + is_curved * 0.5 * (np.abs(x[:, 2]) - 0.8)
    action = 1 * (rng.random(rows) < expit(leaning))
    base = x[:, 0] + 0.5 * x[:, 1] + is_curved * (np.abs(x[:, 2]) + np.sin(2 * x[:, 3]))
    return x, action, rng.normal(base + action * (TRUE_EFFECT + 0.3 * x[:, 1]))


def ours(table, action, reward, seed):
    start = time.process_time()
    shown = table.assign(action=action, reward=reward)
    log = opegym.read_log(shown, observation=list(table), ordered=False)
    gain = opegym.compare(log, {"all": 1}, baseline=0, seed=seed).gain("all")
    return gain.value, *gain.interval, time.process_time() - start


def both(tables, action, reward):
    """Return each side's values, ends of intervals and seconds, as rows with an entry for each log."""
    logs = enumerate(zip(tables, action, reward, strict=True))
    found = {"opegym": [ours(*log, seed) for seed, log in logs]}
    numbers = [pd.get_dummies(x, drop_first=True).to_numpy(float) for x in tables]
    found |= peers.run("doubleml", "effects", features=numbers, action=action, reward=reward)
    return {name: np.transpose(runs) for name, runs in found.items()}


def drawn(size, models, seeds):
    logs = [draw(*SIZES[size], models == "boosted", np.random.default_rng(x)) for x in seeds]
    features, action, reward = zip(*logs, strict=True)
    found = both([pd.DataFrame(x).add_prefix("x") for x in features], action, reward)
    error = {name: np.sqrt(np.mean((x[0] - TRUE_EFFECT) ** 2)) for name, x in found.items()}
    speed = found[models][3].sum() / found["opegym"][3].sum()
    report(f"{size}, where {models} models suit: times as fast as those", speed, 2)
    report("    RMSE over theirs", error["opegym"] / error[models], 1, at_most=True)


def catheter_effect(path, seeds=3):
    data = pd.read_csv(path, keep_default_na=False)
    table = data.drop(columns=[*NOT_AT_BASELINE.split(), "Unnamed: 0"], errors="ignore")
    action, reward = 1 * (data.swang1 == "RHC"), 1.0 * (data.dth30 == "Yes")
    found = both([table] * seeds, [action] * seeds, [reward] * seeds)
    means = {name: x.mean(axis=1) for name, x in found.items()}
    for name, (value, low, high, seconds) in means.items():
        print(
            f"    {name}, {table.shape[1]} columns: {value:.4f} [{low:.4f}, {high:.4f}], {seconds:.2f} s"
        )
    width = {name: x[2] - x[1] for name, x in means.items()}
    share = width["opegym"] / width["boosted"]
    report("catheter data: width over DoubleML's with boosted trees", share, 1.15, at_most=True)


def main(first_seed=0, logs=10, catheter=None):
    if peers.python_of("doubleml") is None:
        return
    features, action, reward = draw(*SIZES["wide"], True, np.random.default_rng(0))
    ours(pd.DataFrame(features).add_prefix("x"), action, reward, 0)  # To warm up.
    if catheter:
        catheter_effect(catheter)
    for size in SIZES if logs else ():
        for models in ("linear", "boosted"):
            drawn(size, models, range(first_seed, first_seed + logs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--logs", type=int, default=10)
    parser.add_argument("--catheter", metavar="CSV")
    main(**vars(parser.parse_args()))
