"""Adjustment: does a column that the estimate does not use show what the logger acted on?"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from opegym_core.arrays import Array, FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_core.data.log import ENCODED, NO_OBSERVATION, OBSERVATION_GUESSED, Log
from opegym_core.errors import NotApplicableError, listing
from opegym_evaluators.data import HINT, STRICT, Batch, Estimand, cached
from opegym_evaluators.data.outcomes import outcome_names
from opegym_evaluators.nuisance.features import cells_of, observed_columns
from opegym_evaluators.nuisance.propensities import (
    audit_propensities,
    estimated_source,
    fit_propensities,
    is_reread,
    of_logged_action,
    propensity_source,
)
from opegym_evaluators.premises.balance import WeightedRows
from opegym_evaluators.premises.change import Change
from opegym_evaluators.premises.influence import first_actions
from opegym_evaluators.results import Finding, assumed, tested, towards, untested

_CODE = "unused-confounder"
_SET_ASIDE = "propensity"  # No unused column bears a role's name.


class _Column(NamedTuple):
    """Each row's `cell`, and the logged action's `chance` if the column holds probabilities."""

    cell: IntArray
    chance: FloatArray | None


def check_unused_columns(estimand: Estimand, weighted: bool) -> Iterator[Finding]:
    """Yield what the unused columns show of the logger, for a method that is `weighted` or not."""
    data, log = estimand.data, estimand.log
    if not data.info.from_table or log.slot_propensity is not None:
        return
    with suppress(NotApplicableError):  # Without weights there is no balance to test.
        if propensity_source(estimand) == "recorded":
            yield from _allowing_for_one_actions_chance(estimand)
            return
        yield assumed(_CODE, f"The estimate adjusts for {adjusted_for(log)}.")
        columns, reread = dict(_unused(data)), is_reread(estimand)
        if log.propensity is None and not columns:
            return
        source = estimated_source(data) if reread and not weighted else None
        used = fit_propensities(estimand, source) if source else fit_propensities(estimand)
        if log.propensity is not None and not (reread and weighted):
            chance = np.where(np.isnan(log.propensity), used.on_rows(data), log.propensity)
            columns[_SET_ASIDE] = _Column(np.zeros_like(log.step), chance)
        if columns:
            yield _check_columns(estimand, WeightedRows.of(estimand, used).to_the_end(), columns)


def check_encoder(estimand: Estimand, is_checked: bool) -> Iterator[Finding]:
    """Yield a doubt unless the estimate holds, or `is_checked`, whatever an encoder dropped."""
    data = estimand.data
    if ENCODED in data.info.notes and (
        data.is_censored or not is_checked or propensity_source(estimand) != "recorded"
    ):
        yield untested(
            "logger-saw-more",
            "The encoder may drop what the logger, the target or the outcome depends on. Only the "
            "weighted methods and 'drl' allow for that, with recorded propensities and no drop-out. "
            "If the features are all that matters, record them as the observation.",
        )


def _allowing_for_one_actions_chance(estimand: Estimand) -> Iterator[Finding]:
    """Yield a bound that reaches the value under a reading of the propensities that fits better."""
    data, log, action = estimand.data, estimand.log, audit_propensities(estimand.data).of_action
    if action is None or log.propensity is None or data.longest > 1:
        return
    other = of_logged_action(log.propensity, log.action.ravel(), action).clip(1 / log.steps)
    weight = data.weights * ~data.incomplete / len(log)
    rows = WeightedRows(data, weight, weight, log.reward)
    ours, theirs = (rows.weighted(estimand.target.taken / x) for x in (log.propensity, other))
    said = "The propensities may be those of one action on every row. The interval allows for that."
    yield assumed(_CODE, said, bias_bound=towards(ours.shift_to(theirs).size))


def adjusted_for(log: Log) -> str:
    """Return the names of the observation's columns, as part of a sentence."""
    return listing(list(observed_columns(log, slice(1))), 8) or "nothing"


def _check_columns(estimand: Estimand, found: WeightedRows, columns: dict[str, _Column]) -> Finding:
    """Return the check that balancing an unused column would not move the value."""
    log, taken = estimand.log, estimand.target.taken
    shifts = {
        name: found.shift_by([cell])
        if chance is None
        else found.shift_to(found.weighted(taken / chance))
        for name, (cell, chance) in columns.items()
    }
    shifts = {name: shift._replace(tests=len(shifts)) for name, shift in shifts.items()}
    is_named = bool(observed_columns(log)) or NO_OBSERVATION not in log.info.notes
    is_named = is_named and OBSERVATION_GUESSED not in log.info.notes
    # One who gave propensities relied on those, and not on the observation's being complete.
    is_declared = is_named and (log.propensity is None or "propensity" in estimand.options.given)
    outcomes = _later_outcomes(estimand.data, columns, shifts)
    counted = [
        name
        for name, column in columns.items()
        if column.chance is not None or not (is_declared or name in outcomes)
    ]
    by_z = sorted(shifts, key=lambda name: -shifts[name].z)
    clear = [name for name in by_z if shifts[name].is_clear]
    failed = [name for name in clear if name in counted]
    worst = next((shifts[name] for name in by_z if name in counted), Change())

    if _SET_ASIDE in failed:
        fault = audit_propensities(estimand.data).fault
        remedy = "A Shift needs all that the logger saw." if estimand.is_shift else "Use them."
        advice = "The recorded ones are not used here. " + (fault.message if fault else remedy)
    elif probabilities := [name for name in failed if columns[name].chance is not None]:
        advice = (
            f"If it is the logger's probability, read the log with propensity={probabilities[0]!r}."
        )
    elif failed:
        advice = (
            "Name the columns that were known before the action with observation=. If none was, "
            "or the actions were given at random, say so with observation=False (--no-observation)."
        )
    else:
        advice = "If the logger could have known any before it acted, add it to observation=."
    return tested(
        _CODE,
        worst.z,
        fails=bool(failed),
        notable=bool(clear),
        message="The estimate does not adjust for what predicts both the action and the reward: "
        f"{listing(failed or clear)}. {advice}",
        diagnostics={"unused_confounders": tuple(clear)} if clear else {},
        bias_bound=worst.bias_bound,
    )


@cached
def _unused(data: Batch) -> dict[str, _Column]:
    """Return each unused column's cells, unless it is constant or a declared outcome."""
    if (extras := data.log.extras) is None:
        return {}
    import pandas as pd

    found = {}
    for field in extras.schema:
        if field.name in outcome_names(data.log) or field.type.num_fields:
            continue
        column = extras[field.name].to_pandas()
        if column.dtype.kind in "mM":
            column = column.rank()
        is_number = column.dtype.kind in "fiu"
        values = column.to_numpy() if is_number else pd.factorize(column)[0]
        chance = _as_probabilities(data, values) if column.dtype.kind == "f" else None
        if (cell := cells_of(values, labels=not is_number)).any() or chance is not None:
            found[field.name] = _Column(cell, chance)
    return found


def _as_probabilities(data: Batch, values: Array) -> FloatArray | None:
    """Return the chance of each logged action, if the values are that, or one of two actions'."""
    space, weight = data.info.action_space, data.weights[data.log.episode]
    if not (spaces.is_finite(space) and ((values > 0) & (values <= 1)).all()):
        return None
    action = np.unique(spaces.to_index(space, data.log.action), return_inverse=True)[1]
    whole, guess = weight.sum(), weight @ np.log(totals(action, weight, 0) / weight.sum())[action]
    for label in (None, 1, 0)[: 3 if action.max() == 1 else 1]:
        chance = of_logged_action(values, action, label).clip(1 / len(values))
        # True probabilities foretell the action, and weigh each action's rows up to the whole log.
        total, squares = (totals(action, (weight / chance) ** power, 0) for power in (1, 2))
        noise = np.sqrt(np.maximum(squares - weight @ weight, 0))
        adds_up = np.abs(total - whole) < np.minimum(4 * noise + whole / 50, whole / 4)
        if adds_up.all() and weight @ np.log(chance) > guess:
            return chance
    return None


def _later_outcomes(
    data: Batch, columns: dict[str, _Column], shifts: dict[str, Change]
) -> set[str]:
    """Return the columns that look like other outcomes, if the rest of the log looks like an experiment.

    That is one whose arms are equally large, and balanced in several other columns.
    """
    outcomes = {name for name, x in columns.items() if _is_outcome(x.cell, data.log.reward)}
    others = [shift for name, shift in shifts.items() if name not in outcomes]
    arms = np.bincount(first_actions(data.log))
    are_equal = chdtrc(len(arms) - 1, arms.var() * len(arms) / arms.mean()) > STRICT
    are_balanced = sum(shift.p_value >= HINT for shift in others) > max(len(outcomes), 2)
    return outcomes if are_equal and are_balanced else set()


def _is_outcome(cell: IntArray, reward: FloatArray) -> bool:
    """Return whether a yes-or-no column settles the reward, as there is no sale without a visit."""
    sides = [reward[cell == side] for side in (0, 1)] if cell.max() == 1 else []
    return any(not np.ptp(x) and len(x) * np.mean(reward != x[0]) > 10 for x in sides)
