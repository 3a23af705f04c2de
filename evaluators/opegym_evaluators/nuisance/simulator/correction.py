"""What the simulator's errors on held-out steps are worth to a target.

This is the correction of double reinforcement learning (Kallus and Uehara, 2020). The value
function is fitted on the rollouts, and the density ratio comes from nearest neighbours.
"""

from collections.abc import Callable

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, ratio, totals
from opegym_evaluators.data import Estimand
from opegym_evaluators.nuisance.simulator.fit import SimulatorFit
from opegym_evaluators.nuisance.simulator.forecasts import MEMBERS, Examples, Recipe
from opegym_evaluators.nuisance.simulator.rollouts import Rollouts, Visits
from opegym_evaluators.nuisance.simulator.training import train

ValueFunction = Callable[[Array, IntArray], FloatArray]


def corrections(
    estimand: Estimand,
    fit: SimulatorFit,
    rollouts: Rollouts,
    visits: Visits,
    weight: FloatArray,
    neighbours: IntArray,
) -> FloatArray:
    """Return each episode's part of Σ w · (r + γV(o′) − E[r̂ + γV(ô′)]).

    Each of the `visits` shares its `weight` among its `neighbours` in the log.
    """
    transitions, value = fit.transitions, _fit_values(estimand, fit, rollouts)
    visit, nth = np.nonzero(neighbours >= 0)
    rows, next_step = neighbours[visit, nth], visits.step[visit] + 1
    shares = ratio(weight, (neighbours >= 0).sum(axis=1))[visit]

    moved = transitions.following_known[rows] & ~transitions.ends[rows]
    real = value(
        np.where(moved[:, None], transitions.following[rows], transitions.observation[rows]),
        next_step,
    )
    simulated = np.mean(
        [
            (1 - outcome.end_chance[rows]) * value(outcome.following[rows], next_step)
            for outcome in fit.held_out.outcomes
        ],
        axis=0,
    )
    future_known = (moved & ~transitions.at_horizon[rows]) | transitions.ends[rows]
    errors = fit.held_out.reward_errors[rows]
    errors = errors + estimand.gamma * future_known * (moved * real - simulated)
    return totals(transitions.episode[rows], shares * errors, len(estimand.log))


def _fit_values(estimand: Estimand, fit: SimulatorFit, rollouts: Rollouts) -> ValueFunction:
    steps, visits = len(rollouts.to_go), rollouts.visits

    def inputs(observation: Array, step: IntArray) -> Array:
        times = np.column_stack([4 * step / steps - 2, np.log((steps - step + 1) / steps) + 1])
        return np.hstack(
            [fit.transitions.observations.features(observation), times], dtype=np.float32
        )

    to_go = rollouts.to_go[visits.step, visits.rollout]
    examples = Examples(
        inputs(visits.observation, visits.step),
        visits.rollout % len(rollouts.starts) % MEMBERS,
        to_go[:, None],
        np.empty((len(to_go), 0), dtype=np.int64),
        counts=(),
    )
    recipe = Recipe("Learning the target's values", (64, 64), 300, members=1, batch=512)
    network = train(examples, recipe, np.random.default_rng(estimand.options.seed), fit.device)

    def value(observation: Array, step: IntArray) -> FloatArray:
        forecast = network.forecast(0, inputs(observation, step)).mean[:, 0]
        return np.asarray(np.clip(forecast, to_go.min(), to_go.max()) * (step < steps))

    return value
