"""A rule is set against a baseline that is not the logger, as a difference and as a ratio."""

import numpy as np
import pandas as pd
from scipy.special import softmax

import opegym
from opegym.studies.generator.chance import coin, log_uniform, pick
from opegym_core.arrays import FloatArray, draw_each

_POINTS = 400_000


def answers(rng: np.random.Generator) -> list[tuple[str, opegym.Estimate, float]]:
    """Return the gain and the ratio, and their values in the population."""
    actions, visits = pick(rng, 2, 3, 4), pick(rng, 1, 1, 3)
    people, is_yes_or_no = log_uniform(rng, 1500, 6000) // visits, coin(rng, 0.4)
    slopes, leanings = rng.normal(0, 0.4, (2, 3, actions))

    def terms(x: FloatArray) -> FloatArray:
        return np.column_stack([np.ones(len(x)), x[:, 0], np.sin(2 * x[:, 1])])

    def means(x: FloatArray) -> FloatArray:
        return np.asarray(0.5 + 0.3 * np.tanh(terms(x) @ slopes))

    x, person = rng.normal(size=(people * visits, 2)), np.arange(people).repeat(visits)
    chances, rows = softmax(terms(x) @ leanings, axis=1), np.arange(len(x))
    action = draw_each(chances, rng)
    mean = means(x)[rows, action] + rng.uniform(-0.2, 0.2, people)[person]
    table = pd.DataFrame({"x": x[:, 0], "z": x[:, 1], "action": action, "person": person})
    table["reward"] = rng.random(len(x)) < mean if is_yes_or_no else rng.normal(mean, 0.3)
    if coin(rng, 0.5):
        table["propensity"] = chances[rows, action]
    log = opegym.read_log(table, observation=["x", "z"], unit="person")
    rule = {"rule": np.where(table["x"] > -0.5, 1, 0)}
    comparison = opegym.compare(log, rule, baseline=0)

    everyone = rng.normal(size=(_POINTS, 2))
    none, one = means(everyone).T[:2]
    new, old = float(np.where(everyone[:, 0] > -0.5, one, none).mean()), float(none.mean())
    return [
        ("gain", comparison.gain("rule"), new - old),
        ("ratio", comparison.ratio("rule"), new / old),
    ]
