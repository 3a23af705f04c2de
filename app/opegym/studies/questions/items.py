"""Many items with a few rows each are valued through their features."""

import numpy as np
import pandas as pd

import opegym
from opegym.studies.generator.catalogue import SHAPES, Catalogue
from opegym.studies.generator.chance import coin, log_uniform, pick

_POINTS = 4000


def answers(rng: np.random.Generator) -> list[tuple[str, opegym.Estimate, float]]:
    """Return the value of a rule that follows the features, of the best policy, or of `improve`'s."""
    items = log_uniform(rng, 200, 1000)
    shop = Catalogue(rng, items, pick(rng, *SHAPES))
    log = shop.log(items * pick(rng, 4, 6, 10), recorded=coin(rng, 0.6))
    people, label = shop.people(_POINTS), pick(rng, "rule", "best", "learned")
    tastes = rng.normal(size=(3, 3)) @ shop.features[:, :3].T

    def choose(rows: pd.DataFrame) -> np.ndarray:
        ratings = shop.means(rows) if label == "best" else rows.to_numpy()[:, :3] @ tastes
        return np.asarray(ratings.argmax(axis=1))

    if label == "learned":
        improvement = opegym.improve(log)
        found, chosen = improvement.estimate, improvement.policy.act(people).to_numpy()
    else:
        found, chosen = opegym.evaluate(log, choose(pd.DataFrame(log.observation))), choose(people)
    return [(label, found, float(shop.means(people)[np.arange(_POINTS), chosen].mean()))]
