"""`certified`: bounds that hold for any logger and any stopping time."""

import itertools
import math

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators import validity
from opegym_evaluators.adaptive import concentration
from opegym_evaluators.adaptive.concentration import CELL_BETS, GRID
from opegym_evaluators.adaptive.plug_in import PlugIn
from opegym_evaluators.estimate import Interval
from opegym_evaluators.intervals import around
from opegym_evaluators.question import Answer, Question

_MOST_POINTWISE_WORK = 3e8
_EVERYTHING = Interval(-math.inf, math.inf)


def uniform_bound(model: PlugIn, delta: float) -> Interval:
    """Holds for all policies at once, so also for one that was learned from the log."""
    delta /= 2 * model.visits.size + 1
    width = model.high - model.low
    radius = width * concentration.mean_radius(
        model.visits, model.cell_variances(model.reward / width), delta
    )

    def upper(sign: int) -> float:
        best = np.minimum(
            sign * model.mean_reward + radius, max(sign * model.low, sign * model.high)
        )
        value = np.zeros(model.outcomes)
        for step in reversed(range(model.shape[0])):
            ahead = concentration.greatest_mean(
                model.moves[step].reshape(-1, model.outcomes), value, delta
            )
            q = model.discount[step] * best[step] + ahead.reshape(model.shape[1:])
            value[: model.states] = (model.policy[step] * q).sum(axis=1)
        return float(concentration.greatest_mean(model.starts[None], value, delta)[0])

    return Interval(-upper(-1), upper(1))


def pointwise_bound(model: PlugIn, delta: float) -> Interval:
    """Holds for a target fixed before the log was collected. Works in half-ranges of the reward."""
    unit, horizon = (model.high - model.low) / 2, model.shape[0]
    errors, wealth = np.zeros((0, len(GRID) - 1)), np.zeros((0, len(GRID) - 1))
    value_error = value_span = 0.0

    def prepare(count: Array, bound: float, variance: FloatArray) -> None:
        nonlocal errors, wealth
        deviation = np.minimum(bound / 2, np.sqrt(variance) / unit + value_error / 2)
        added = concentration.log_wealth(
            count, bound, deviation, bound * GRID[:-1], bound * GRID[1:]
        )
        errors, wealth = (
            np.vstack([np.tile(bound * GRID[1:], (len(count), 1)), errors]),
            np.vstack([added, wealth]),
        )

    used = model.policy > 0
    first, second = np.array(
        [*itertools.combinations(range(model.outcomes), 2), (0, 0)][
            : max(_pairs(model.outcomes), 1)
        ]
    ).T
    for step in reversed(range(horizon)):
        bound = 2 * model.discount[step] + value_span
        if bound * CELL_BETS.min() >= 1:
            return _EVERYTHING
        prepare(model.visits[step][used[step]], bound, model.outcome_variance[step][used[step]])
        occupancy = model.occupancy(np.eye(model.outcomes), step)[:, step:][:, used[step:]]
        differences = occupancy[first] - occupancy[second]
        value_error = float(
            concentration.greatest_sum(
                differences, errors, wealth, math.log(2 * horizon / delta)
            ).max()
        )
        value_span = min(bound, float(np.ptp(model.values[step])) / unit + value_error)
    prepare(np.array([model.starts.sum()]), value_span, np.array([model.start_variance]))
    weights = np.append(1, model.occupancy(model.start[None])[0][used])
    return around(
        model.value,
        unit * concentration.greatest_sum(weights[None], errors, wealth, math.log(2 / delta))[0],
    )


def _pairs(outcomes: int) -> int:
    return outcomes * (outcomes - 1) // 2


def work(question: Question) -> float:
    """Return about how many operations the pointwise bound takes. It depends on no outcome."""
    info = question.evidence.info
    states, steps = spaces.size(info.observation_space), question.steps
    cells = steps * states * spaces.size(info.action_space)
    return steps * _pairs(states + 1) * cells / 2 * len(GRID) * concentration.SEARCH_STEPS


def estimate_certified(question: Question) -> Answer:
    if question.declared_rewards is None or question.rewards[0] == question.rewards[1]:
        raise NotApplicableError(
            "'certified' needs the range that rewards can take: pass reward_range=(low, high). "
            "'adaptive' works without it."
        )
    if question.evidence.horizon is None:
        raise NotApplicableError(
            "'certified' needs a horizon: pass horizon= to read_log, or use 'adaptive'."
        )
    model, delta = PlugIn(question), 1 - question.options.level
    if question.options.learned or work(question) > _MOST_POINTWISE_WORK:
        bounds = {"uniform_bound": uniform_bound(model, delta)}
    else:
        bounds = {
            "uniform_bound": uniform_bound(model, delta / 2),
            "pointwise_bound": pointwise_bound(model, delta / 2),
        }
    both = Interval(max(b.low for b in bounds.values()), min(b.high for b in bounds.values()))
    answer = Answer(
        model.value, interval=both if both.width > 0 else bounds["uniform_bound"], proven=True
    )
    unvisited = float(model.occupancy(model.start[None])[0][model.visits == 0].sum())
    answer.diagnostics |= {**bounds, "unvisited_mass": unvisited}
    validity.require_no_confounding(question, answer)
    answer.assumptions += [validity.WHOLE_STATE, f"Rewards lie in {Interval(*question.rewards)}."]
    if not question.evidence.ends_early:
        answer.assumptions.append("Only the horizon ends an episode.")
    if "pointwise_bound" in bounds:
        answer.assumptions.append("The target was fixed before the log was collected.")
    if unvisited:
        answer.warnings.append(validity.unvisited_cells(unvisited, serious=False))
    return answer
