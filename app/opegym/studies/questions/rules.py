"""A rule is typed as on the command line, for a table whose other columns are all observed."""

import numpy as np
import pandas as pd
from scipy.special import expit

import opegym
from opegym.studies.generator.chance import coin, log_uniform, pick
from opegym_core.arrays import FloatArray
from opegym_core.policies.expressions import Expression

_POINTS, _WARDS = 200_000, np.array(["east", "north", "west"])


def answers(rng: np.random.Generator) -> list[tuple[str, opegym.Estimate, float]]:
    """Return the rule's value, and that in the population."""
    size, is_yes_or_no = log_uniform(rng, 1500, 6000), coin(rng, 0.4)
    slopes, leanings = rng.normal(0, 0.4, (2, 5)), rng.normal(0, 0.3, 5)

    def people(count: int) -> tuple[pd.DataFrame, FloatArray]:
        (x, z), ward = rng.normal(size=(2, count)), rng.integers(3, size=count)
        table = pd.DataFrame({"age": 60 + 10 * x, "body mass": 25 + 4 * z, "ward": _WARDS[ward]})
        return table, np.column_stack([np.ones(count), x, np.sin(2 * z), ward == 1, ward == 2])

    def mean(terms: FloatArray, treated: FloatArray) -> FloatArray:
        return np.asarray(0.5 + 0.3 * np.tanh(np.where(treated, *(slopes @ terms.T))))

    table, terms = people(size)
    chance = expit(terms @ leanings)
    treated = rng.random(size) < chance
    level = mean(terms, treated)
    table["care"], table["id"] = np.where(treated, "treat", "wait"), np.arange(size)
    table["reward"] = rng.random(size) < level if is_yes_or_no else rng.normal(level, 0.3)
    table["later"] = table["reward"] + rng.normal(size=size)
    if coin(rng, 0.5):
        table["propensity"] = np.where(treated, chance, 1 - chance)
    log = opegym.read_log(table, action="care", observation_except=["id", "later"])

    age, mass, ward = rng.integers(50, 70), rng.integers(22, 28), pick(rng, *_WARDS.tolist())
    rule = (
        f"treat if age > {age} and ward != '{ward}' else wait if `body mass` >= {mass} else treat"
    )
    everyone, terms = people(_POINTS)
    treats = (everyone["age"] > age) & (everyone["ward"] != ward) | (everyone["body mass"] < mass)
    truth = float(mean(terms, treats.to_numpy()).mean())
    return [("rule", opegym.evaluate(log, Expression(rule, log.info.action_space)), truth)]
