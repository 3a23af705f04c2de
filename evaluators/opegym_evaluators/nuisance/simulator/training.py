"""Training networks. PyTorch is optional and slow to import, so it is loaded only here."""

from typing import TYPE_CHECKING

import numpy as np

from opegym_evaluators.nuisance.simulator.forecasts import Examples, Recipe

if TYPE_CHECKING:
    from opegym_evaluators.nuisance.simulator.networks import Ensemble


def train(examples: Examples, recipe: Recipe, rng: np.random.Generator, device: str) -> "Ensemble":
    from opegym_evaluators.nuisance.simulator.networks import Ensemble

    return Ensemble(examples, recipe, rng, device)
