"""A tabular log, observation by observation: visits, values, and where the uncertainty lies."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, ratio
from opegym_core.data.spaces import Product
from opegym_core.errors import NotApplicableError
from opegym_core.models.recursion import Dynamics, Values, backward
from opegym_evaluators.auto.table import plan
from opegym_evaluators.data import Estimand, count_visits
from opegym_evaluators.data.visits import Folding
from opegym_evaluators.estimators.model import Model
from opegym_evaluators.evaluation import run
from opegym_evaluators.nuisance.counted import INSTEAD
from opegym_evaluators.nuisance.model_errors import first_order_errors
from opegym_evaluators.nuisance.rollout import Rollout, roll_out
from opegym_evaluators.nuisance.support import MOST_UNCOVERED
from opegym_evaluators.premises.gaps import labels

if TYPE_CHECKING:
    import pandas as pd

#: This check is of the target's whole course. Each row is judged on its own part of that.
_BY_ROW = "no-overlap"
_MOST_GUESSED = 0.25  # Past this chance of meeting an unvisited cell, the guess decides the value.
_FEWEST_VISITS = 30


def observation_table(estimand: Estimand) -> "pd.DataFrame":
    """Return a row for each observation of the log, in the order of their labels."""
    import pandas as pd

    if estimand.data.finite and estimand.data.masks is not None:
        raise NotApplicableError(
            "The action mask varies within an observation, so the observation is not all that the "
            "logger saw, and has no one value. Add the mask's columns to the observation, or get "
            "groups' values from evaluate(..., by=column)."
        )
    if not estimand.has_tables:
        raise NotApplicableError(
            "A table of observations needs discrete observations and actions, and a target that "
            "acts on the observation. For other logs, evaluate(..., by=column) gives groups' values."
        )
    data, options = estimand.data.whole, estimand.options
    counted = count_visits(data, Folding(options.folds, options.seed))
    shape = (data.longest, data.numbering.states)
    limits.check_table("The visits by step", shape[0] * shape[1], INSTEAD)
    by_step = np.zeros(shape)
    np.add.at(by_step, (counted.step, counted.state), counted.rows)
    table = pd.DataFrame({"visits": by_step.sum(axis=0).astype(np.int64)}, index=_index(estimand))
    method = _counted_method(estimand)
    if method is None:
        unknown = dict.fromkeys(("target_visits", "value", "uncertainty", "unvisited"), np.nan)
        note = "the observation is not the whole state"
        return table.assign(**unknown, verdict="unidentified", note=note)

    checks = run(estimand, method).estimate.checks
    faults = [x.name for x in checks if x.outcome != "passed" and x.name != _BY_ROW]
    weighted = method.weighted
    # Visits are counted without the discount.
    undiscounted = estimand.with_options(replace(estimand.options, gamma=1.0))
    course = roll_out(estimand if estimand.gamma == 1 else undiscounted, weighted)
    reached = sum(stage.mass.sum(axis=0) for stage in course.stages)
    value, unvisited = _values_and_guesses(estimand, course, by_step)
    variance = variance_by_state(estimand, roll_out(estimand, weighted))
    judged = [_judged(*row, faults) for row in zip(table["visits"], value, unvisited, strict=True)]
    return table.assign(
        target_visits=reached * data.episodes,
        value=np.where(unvisited > _MOST_GUESSED, np.nan, value),
        uncertainty=variance / variance.sum() if variance.any() else np.nan,
        unvisited=unvisited,
        verdict=[verdict for verdict, _ in judged],
        note=[note for _, note in judged],
    )


def variance_by_state(estimand: Estimand, rollout: Rollout) -> FloatArray:
    """Return each state's part of the value's variance: from what follows it, and from starts there."""
    model, errors = rollout.model, first_order_errors(estimand, rollout)
    by_cell = (errors.cell_variance + errors.unseen_variance).reshape(model.shape)
    first_values = rollout.values[0].v[0]
    of_starts = model.start * (first_values - model.start @ first_values) ** 2
    return np.asarray(by_cell.sum(axis=(0, 2)) + of_starts / estimand.data.whole.episodes)


def _counted_method(estimand: Estimand) -> Model | None:
    """Return the counted model that `auto` would allow, or None if hidden state rules them out."""
    if estimand.data.sparse:
        return Model("model")
    steps = plan(estimand)
    return next((x for x in (*steps.methods, *steps.fallbacks) if isinstance(x, Model)), None)


def _values_and_guesses(
    estimand: Estimand, course: Rollout, logged: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each state's value, and the chance of meeting an unvisited cell from there on.

    Both depend on the step and on the target's memory, so they are averaged over the target's
    visits. Where it never goes, the log's visits stand in, unless it has a memory.
    """
    policy, model = estimand.target.tables.at, course.model
    steps = estimand.data.horizon or max(len(course.stages), len(logged))
    limits.check_table("The values over all steps", steps * model.states * model.actions, INSTEAD)

    def stopping_at_a_gap(step: int) -> Dynamics:
        counts = course.counts(step)
        return Dynamics((counts.known == 0).astype(np.float64), counts.transitions)

    def averaged(values: list[Values]) -> FloatArray:
        mass, total = np.zeros((2, model.states))
        for stage, value in zip(course.stages, values, strict=False):
            mass += stage.mass.sum(axis=0)
            total += (stage.mass * value.v).sum(axis=0)
        elsewhere = np.full(model.states, np.nan)
        if not estimand.target.policy.has_memory:
            in_log = sum(visits * value.v[0] for visits, value in zip(logged, values, strict=False))
            np.divide(in_log, logged.sum(axis=0), out=elsewhere, where=logged.any(axis=0))
        return np.where(mass > 0, ratio(total, mass), elsewhere)

    return (
        averaged(backward(course.counts, policy, steps, estimand.gamma)),
        averaged(backward(stopping_at_a_gap, policy, steps, 1.0)),
    )


def _judged(visits: int, value: float, unvisited: float, faults: list[str]) -> tuple[str, str]:
    if np.isnan(value):
        return "unidentified", "the target never comes here"
    if unvisited > MOST_UNCOVERED:
        verdict = "unidentified" if unvisited > _MOST_GUESSED else "doubtful"
        return verdict, ", ".join(["rests on actions that the log never shows", *faults])
    notes = ["few visits"] * (visits < _FEWEST_VISITS) + faults
    return "doubtful" if notes else "supported", ", ".join(notes)


def _index(estimand: Estimand) -> Any:
    import pandas as pd

    info = estimand.data.info
    space = info.observation_space
    named = labels(space, estimand.data.numbering.index)
    if not isinstance(space, Product):
        return pd.Index(named, name=info.observation_name)
    rows = [tuple(x.values()) if isinstance(x, dict) else x for x in named]
    rows = [tuple(x if np.isscalar(x) else str(x) for x in row) for row in rows]
    return pd.MultiIndex.from_tuples(rows, names=space.names or None)
