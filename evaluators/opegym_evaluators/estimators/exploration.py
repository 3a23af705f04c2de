"""How well a log explores, in the terms of Madhow, Qiao, Yin and Wang."""

import math
from dataclasses import dataclass, field

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_evaluators.data import Estimand
from opegym_evaluators.estimators.base import require_plain_episodes
from opegym_evaluators.nuisance.per_step import PerStepModel


@dataclass(frozen=True)
class Exploration:
    """The paper's quantities, with counts from the log in place of the loggers' occupancies.

    - `value` is the paper's estimate, in which an unvisited cell ends the episode and pays 0, or the
      possible reward nearest 0. `unvisited_mass` is the target's chance of reaching one.
    - `d_m` is the least share of episodes in any visited cell, and `mean_d_m` (d̄_m) in any cell.
    - `first_n` is the least count, and `first_n_value` the estimate from only that many visits
      to each cell. That count depends on the data, so those visits need not be independent.
    - `theorem_1_mse` is the leading term of the squared error for loggers that do not adapt. It
      omits `start_mse`, the error from sampling start states: add the two.
    - `theorem_3_scale` and `theorem_5_scale` are leading terms whose constants are unknown.
      They show how error scales, and are not bounds.
    """

    visits: IntArray = field(repr=False)
    value: float
    unvisited_mass: float
    d_m: float
    mean_d_m: float
    first_n: int
    first_n_value: float
    theorem_1_mse: float
    start_mse: float
    theorem_3_scale: float
    theorem_5_scale: float


def explore(estimand: Estimand) -> Exploration:
    require_plain_episodes(estimand.data, "exploration", pending=False)
    estimand.data.require_whole("exploration")
    model, episodes = PerStepModel(estimand), len(estimand.log)
    visits, (horizon, states, _) = model.visits, model.shape
    occupancy, least = model.target_occupancy, int(visits.min())
    unvisited = model.unvisited_mass

    def over_cells(terms: FloatArray) -> float:
        return math.inf if unvisited else float(terms.sum())

    order = np.argsort(model.cell, kind="stable")
    visit_number = np.arange(len(order)) - (np.cumsum(visits) - visits.ravel())[model.cell[order]]
    early = np.zeros(estimand.log.steps, dtype=bool)
    early[order[visit_number < least]] = True
    confidence = ratio(np.log([visits.size * episodes / (1 - estimand.options.level)]), visits)
    next_variance = model.cell_variances(model.next_values)
    half_range = (
        horizon * float(np.ptp([model.low, model.high] + [0] * estimand.data.ends_early)) / 2
    )
    return Exploration(
        visits=visits,
        value=model.value,
        unvisited_mass=unvisited,
        d_m=float(visits[visits > 0].min(initial=episodes)) / episodes,
        mean_d_m=least / episodes,
        first_n=least,
        first_n_value=PerStepModel(estimand, early).value if least else math.nan,
        theorem_1_mse=over_cells(ratio(occupancy**2 * model.outcome_variance, visits)),
        start_mse=model.start_variance / episodes,
        theorem_3_scale=over_cells(half_range * occupancy * np.sqrt(states * confidence)),
        theorem_5_scale=over_cells(occupancy * np.sqrt(next_variance * confidence)),
    )
