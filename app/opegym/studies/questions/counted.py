"""Equal rows are listed once, with a count, and sorted as a `groupby` leaves them."""

import numpy as np
import pandas as pd
from scipy.special import softmax

import opegym
from opegym.studies.generator.chance import coin, log_uniform, pick
from opegym_core.arrays import draw_each


def answers(rng: np.random.Generator) -> list[tuple[str, opegym.Estimate, float]]:
    """Return a rule's value and its gain on the logger, and those in the population."""
    groups, actions, size = pick(rng, 2, 5, 12), pick(rng, 2, 3), log_uniform(rng, 2000, 60_000)
    shares = rng.dirichlet(np.full(groups, 8.0))
    chances = softmax(rng.normal(0, 0.5, (groups, actions)), axis=1)
    rates, most = rng.uniform(0.05, 0.6, (groups, actions)), pick(rng, 1, 1, 4)

    group = rng.choice(groups, size, p=shares)
    action = draw_each(chances[group], rng)
    rows = pd.DataFrame({"group": group, "action": action})
    rows["reward"] = rng.binomial(most, rates[group, action])
    if coin(rng, 0.5):
        rows["propensity"] = chances[group, action]
    if is_sampled := coin(rng, 0.3):  # Only one in three of the rows without a reward is kept.
        rows["weight"] = np.where(rows["reward"] == 0, 3, 1)
        rows = rows[rng.random(size) * rows["weight"] < 1]
    table = rows.groupby(list(rows)).size().rename("n").reset_index()
    weight = "weight" if is_sampled else None
    log = opegym.read_log(table, observation="group", count="n", weight=weight)

    rule = rng.integers(actions, size=groups)
    rule[0] = chances[0].argmin()
    comparison = opegym.compare(log, {"rule": np.eye(actions)[rule]})
    value = most * float(shares @ rates[np.arange(groups), rule])
    logged = most * float(shares @ (chances * rates).sum(axis=1))
    return [
        ("value", comparison.estimates["rule"], value),
        ("gain", comparison.gain("rule"), value - logged),
    ]
