"""`evaluate` beside DoubleML, on scikit-learn's classification data turned into bandit logs.

An action is a class, and the right one pays 1. For each log, a fresh 30% of the data trains two
logistic regressions. The target takes the likeliest class of one. The logger draws from the other,
which is weaker and sees only the first features, and 40% of the time draws uniformly. The log's rows
are drawn with replacement from the other 70%, as many as it has. So they are independent draws from
a population in which the target's value is known: its accuracy on that 70%. Both sides get each log.
"""

from typing import NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import opegym
import peers
from timing import report

# Each data set, and how many logs to make of it. One of digits takes five times as long.
DATA = {
    "Breast cancer": (datasets.load_breast_cancer, 100),
    "Wine": (datasets.load_wine, 100),
    "Digits": (datasets.load_digits, 60),
}
TRAINING_SHARE, LOGGERS_FEATURES, EXPLORATION = 0.3, 0.31, 0.4


class Logs(NamedTuple):
    """One log, or several along a first axis. The logger's `chance` is of the logged action."""

    features: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    chance: np.ndarray
    target: np.ndarray
    chance_of_target: np.ndarray
    truth: np.ndarray


def draw_log(x, label, rng):
    train, rest = np.split(rng.permutation(len(label)), [int(TRAINING_SHARE * len(label))])
    seen = x[:, : round(LOGGERS_FEATURES * x.shape[1])]
    target = LogisticRegression(max_iter=300).fit(x[train], label[train]).predict(x)
    preferred = LogisticRegression(C=0.1).fit(seen[train], label[train]).predict_proba(seen)
    logger = (1 - EXPLORATION) * preferred + EXPLORATION / preferred.shape[1]
    rows = rng.choice(rest, len(rest))
    action = rng.multinomial(1, logger[rows]).argmax(axis=1)
    return Logs(
        features=x[rows],
        action=action,
        reward=1.0 * (action == label[rows]),
        chance=logger[rows, action],
        target=target[rows],
        chance_of_target=logger[rows, target[rows]],
        truth=np.mean(target[rest] == label[rest]),
    )


def draw_logs(load, seeds):
    x, label = load(return_X_y=True)
    return [draw_log(scale(x), label, np.random.default_rng(seed)) for seed in seeds]


def ours(log, recorded):
    features = {f"x{place}": column for place, column in enumerate(log.features.T)}
    table = features | {"action": log.action, "reward": log.reward, "target": log.target}
    if recorded:
        table["propensity"] = log.chance
    return opegym.evaluate(opegym.read_log(table, observation=list(features)), "target")


def theirs(logs, recorded):
    every = Logs(*map(np.array, zip(*logs, strict=True)))
    given = {"features": every.features, "reward": every.reward}
    given["agrees"] = every.action == every.target
    if recorded:
        given["propensity"] = every.chance_of_target
    return peers.run("doubleml", "average_outcomes", **given)


def score(who, logs, found):
    """Print and return the RMSE and coverage, from a value and two ends for each log."""
    truth, (value, low, high) = np.array([log.truth for log in logs]), np.transpose(found)
    rmse, covers = np.sqrt(np.mean((value - truth) ** 2)), np.mean((low <= truth) & (truth <= high))
    print(f"    {who:<8} RMSE {rmse:.4f}, width {np.mean(high - low):.3f}, coverage {covers:.1%}")
    return rmse, covers


def compare_row(row, logs, recorded):
    """Return our RMSE and DoubleML's."""
    print(f"{row}, {len(logs)} logs of {len(logs[0].action):,} rows")
    found = [ours(log, recorded) for log in logs]
    rmse, covers = score("opegym", logs, [(each.value, *each.interval) for each in found])
    print(f"{'':13}supported {np.mean([each.verdict == 'supported' for each in found]):.1%}")
    their_rmse, _ = score("DoubleML", logs, theirs(logs, recorded))
    report(f"{row}: RMSE / DoubleML's", rmse / their_rmse, 1.2, at_most=True)
    report(f"{row}: coverage", covers, 0.92)
    width = np.mean([each.interval.width for each in found])
    report(f"{row}: width / what the error calls for", width / (3.92 * rmse), 1.15, at_most=True)
    return rmse, their_rmse


def main(first_seed=1000):
    if peers.python_of("doubleml") is None:
        return
    errors = []
    for name, (load, count) in DATA.items():
        logs = draw_logs(load, range(first_seed, first_seed + count))
        for source in ("recorded", "fitted"):
            errors.append(compare_row(f"{name}, {source} propensities", logs, source == "recorded"))
    rmse, their_rmse = np.mean(errors, axis=0)
    report("Mean RMSE of the six rows / DoubleML's", rmse / their_rmse, 1, at_most=True)
