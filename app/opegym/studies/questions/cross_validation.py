"""A user's training procedure is cross-validated. In a third of the problems, no action is better."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

import opegym
from opegym.studies.generator.chance import coin, log_uniform, pick
from opegym_core.arrays import FloatArray, draw_each

_POINTS = 100_000


def answers(rng: np.random.Generator) -> list[tuple[str, opegym.Estimate, float]]:
    """Return the value or a gain, and its mean over the folds' policies in the population."""
    actions, visits, columns = pick(rng, 2, 2, 3, 4), pick(rng, 1, 1, 3), pick(rng, 1, 3, 8)
    people, size = log_uniform(rng, 1000, 4000) // visits, pick(rng, 0.0, 0.05, 0.3)
    slopes, leanings = rng.normal(0, size, (columns + 1, actions)), rng.normal(0, 0.3, actions)
    names, used = [f"x{k}" for k in range(columns)], pick(rng, 0, 1, columns, columns)
    rules: list[Callable[[pd.DataFrame], Any]] = []

    def terms(x: Any, count: int) -> FloatArray:
        return np.column_stack([np.ones(len(x)), np.asarray(x)[:, :count]])

    def means(x: FloatArray) -> FloatArray:
        return np.asarray(terms(x, columns) @ slopes + np.sin(2 * x[:, :1]))

    def train(part: opegym.Log) -> Callable[[pd.DataFrame], Any]:
        """Return the rule that takes the best action by a least-squares fit for each."""
        by_action = (rows for _, rows in part.to_table().groupby("action"))
        fits = [np.linalg.lstsq(terms(x[names], used), x["reward"])[0] for x in by_action]
        rules.append(lambda rows: (terms(rows[names], used) @ np.transpose(fits)).argmax(axis=1))
        return rules[-1]

    x, person = rng.normal(size=(people * visits, columns)), np.arange(people).repeat(visits)
    chances, rows = softmax(np.tanh(x[:, :1]) * leanings, axis=1), np.arange(len(x))
    table = pd.DataFrame(x, columns=names).assign(action=draw_each(chances, rng), person=person)
    table["reward"] = rng.normal(means(x)[rows, table.action] + rng.normal(0, 0.5, people)[person])
    if coin(rng, 0.5):
        table["propensity"] = chances[rows, table.action]
    label, baseline = pick(rng, ("value", None), ("gain", 0), ("gain on logger", "logger"))
    log = opegym.read_log(table, observation=names, unit="person")
    found = opegym.cross_validate(log, train, baseline=baseline)

    everyone = rng.normal(size=(_POINTS, columns))
    everyone = np.concatenate([everyone, -everyone])  # So that the sine averages to exactly 0.
    mean, frame = means(everyone), pd.DataFrame(everyone, columns=names)
    value = np.mean([mean[np.arange(len(mean)), rule(frame)] for rule in rules])
    logger = np.vecdot(mean, softmax(np.tanh(everyone[:, :1]) * leanings, axis=1)).mean()
    reference = {None: 0, 0: mean[:, 0].mean(), "logger": logger}[baseline]
    return [(label + " of noise" * (size == 0), found, float(value - reference))]
