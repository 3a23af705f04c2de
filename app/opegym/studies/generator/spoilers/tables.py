"""Spoilers that rewrite a problem's table. Each keeps the true value, unless it says otherwise."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from opegym.studies.generator.chance import coin, pick
from opegym.studies.generator.problem import Problem, Rng, Table
from opegym.target_rows import TargetRows
from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data.spaces import Finite
from opegym_core.policies.tables import ConstantPolicy

_FLAGS = ["terminated", "truncated"]
_FIRST_DAY = pd.Timestamp("2024-01-01")


def drop(problem: Problem, share: float, rng: Rng) -> Problem | None:
    """Return the table without the `share` of episodes that earned least. Its ids have gaps."""
    if _tied_to_rows(problem):
        return None
    rows, episode = _rows(problem)
    returns = rows.reward.groupby(episode).sum().to_numpy()
    return _spoiled(problem, rows.assign(episode=episode)[~_lowest(returns, share, rng)[episode]])


def cut(problem: Problem, share: float, rng: Rng) -> Problem | None:
    """Return the table with a `share` of its longer episodes cut short, mostly after low rewards.

    If every episode had run to the horizon, the table may have no end flags.
    """
    log, (rows, episode) = problem.log, _rows(problem)
    if (longer := log.lengths > 1).mean() < 0.5:
        return None
    kept = log.step < rng.integers(1, np.maximum(log.lengths, 2))[episode]
    so_far = rows.reward[kept].groupby(episode[kept]).mean().to_numpy()
    content = so_far + rng.normal(0, so_far.std(), len(log))
    leaves = _lowest(np.where(longer, content, np.inf), share * longer.mean(), rng)
    if (log.lengths == log.info.horizon).all() and coin(rng, 0.5):
        rows = rows.drop(columns=_FLAGS, errors="ignore")
    return _spoiled(problem, rows[kept | ~leaves[episode]])


def repeat(problem: Problem, deviations: float, rng: Rng) -> Problem | None:
    """Return a table of people with 20 episodes each, whose id is a column that is not declared.

    Their own levels of reward average 0, and vary by so many standard `deviations` of the rewards.
    """
    if "unit" in problem.table.declared:
        return None
    rows, episode = _rows(problem)
    person = (rng.permutation(len(problem.log)) // 20)[episode]
    levels = rng.normal(0, deviations * rows.reward.std(), person.max() + 1)
    ids = pick(rng, person, np.char.add("c", person.astype(str)))
    return _spoiled(problem, rows.assign(customer=ids, reward=rows.reward + levels[person]))


def copy(problem: Problem, share: float, rng: Rng) -> Problem | None:
    """Return the table with a `share` of its episodes there three times, under ids of their own."""
    if _tied_to_rows(problem):
        return None
    log, (rows, _) = problem.log, _rows(problem)
    if rows.reward.duplicated().any():
        rows = rows.assign(time=_times(problem))  # Or else copies would pass for chance.
    sources = np.arange(len(log)).repeat(np.where(rng.random(len(log)) < share, 3, 1))
    rows = rows.iloc[log.rows_of(sources)]
    if "episode" in rows:
        rows = rows.assign(episode=np.arange(len(sources)).repeat(log.lengths[sources]))
    return _spoiled(problem, rows)


def reverse(problem: Problem, share: float, rng: Rng) -> Problem | None:
    """Return the table with its last `share` newest first, and dates in place of steps and flags."""
    log, (rows, episode) = problem.log, _rows(problem)
    if log.steps == len(log) or log.dropped_out.any():
        return None
    times, late = _times(problem), episode >= (1 - share) * len(log)
    rows = rows.drop(columns=["step", *_FLAGS], errors="ignore")
    rows = rows.assign(date=pick(rng, times, times.astype(str)))
    horizon = log.info.horizon if (log.lengths == log.info.horizon).all() else None
    return _spoiled(problem, pd.concat([rows[~late], rows[late][::-1]]), horizon=horizon)


def chance_of_treatment(problem: Problem, share: float, rng: Rng) -> Problem | None:
    """Return a table whose propensity is that of the second action, in a `share` of the episodes."""
    rows, episode = _rows(problem)
    if (treated := _second_actions_chance(problem)) is None or (treated == 0.5).all():
        return None
    mistaken = (rng.random(len(problem.log)) < share)[episode]
    return _spoiled(problem, rows.assign(propensity=np.where(mistaken, treated, rows.propensity)))


def confound(problem: Problem, deviations: float, rng: Rng, listed: bool = True) -> Problem | None:
    """Return a table with an unused column that moves rewards by so many standard `deviations`.

    The user has `listed` the rest of the observation, or else names none for a log of one step.
    """
    if (rows := _confounded(problem, deviations, rng)) is None:
        return None
    if listed:  # No log shows whether a column that the user passed over came before the action.
        return replace(_spoiled(problem, rows), kind="unrevealable")
    if problem.log.steps > len(problem.log):
        return None
    return _with_target(_spoiled(problem, rows, observation=None), _wanted(problem))


def split(problem: Problem, labels: float, rng: Rng) -> Problem | None:
    """Return a table whose observation holds a confounder as a clinic, one of so many `labels`."""
    if (rows := _confounded(problem, 0.5, rng)) is None:
        return None
    numbers = 2 * rng.integers(int(labels) // 2, size=len(rows)) + rows.pop("urgent")
    clinic = np.char.add("c", rng.permutation(int(labels))[numbers].astype(str))
    return _with_target(_observing(problem, rows, "clinic", clinic), _wanted(problem))


def forbid(problem: Problem, share: float, rng: Rng) -> Problem | None:
    """Return a table in which a `share` of the episodes, a marked group, gets one action by rule.

    The target gives them another. The rule has a reason: they then earn three standard deviations
    of the returns less than the target earns elsewhere.
    """
    if (actions := _actions(problem)) < 2:
        return None
    rows, episode = _rows(problem)
    frail = (rng.random(len(problem.log)) < share)[episode]
    safe, harmful = rng.choice(actions, 2, replace=False)
    rows.loc[frail, "action"] = safe
    if "propensity" in rows:
        rows.loc[frail, "propensity"] = 1.0
    wanted = np.where(frail[:, None], np.eye(actions)[harmful], _wanted(problem))
    spoiled = _with_target(_observing(problem, rows, "frail", 1 * frail), wanted)
    return replace(spoiled, truth=problem.truth - 3 * share * _deviation(problem))


def drift(problem: Problem, deviations: float, rng: Rng) -> Problem:
    """Return a table whose returns move by so many standard `deviations`, steadily or halfway.

    They arrive at the problem's own, so the truth is the value in the environment at the log's end.
    """
    log, (rows, episode) = problem.log, _rows(problem)
    to_come = 1 - episode / (len(log) - 1)
    change = pick(rng, -1, 1) * deviations * _deviation(problem) * len(log) / log.steps
    reward = rows.reward - change * pick(rng, to_come, to_come.round())
    return _spoiled(problem, rows.assign(reward=reward))


def fit_target(problem: Problem, labels: float, rng: Rng) -> Problem | None:
    """Return a target that takes the action which paid best in each of so many stores.

    The store changes nothing, so the truth is the mean of the values of always taking those actions.
    """
    if problem.oracle is None or not 1 < (actions := _actions(problem)) <= 8:
        return None
    rows, episode = _rows(problem)
    store = rng.integers(int(labels), size=len(problem.log))[episode]
    means = rows.reward.groupby([store, rows.action]).mean().unstack().fillna(-np.inf)
    best = means.idxmax(axis=1).reindex(range(int(labels)), fill_value=0).tolist()
    values = {x: problem.oracle.value(ConstantPolicy(np.eye(actions)[x])) for x in set(best)}
    return replace(
        _observing(problem, rows, "store", np.char.add("s", store.astype(str))),
        target=lambda observation: best[int(observation["store"][1:])],
        truth=float(np.mean([values[action] for action in best])),
    )


def _confounded(problem: Problem, deviations: float, rng: Rng) -> pd.DataFrame | None:
    """Return rows without propensities, whose column "urgent" swayed the logger and the reward.

    It is drawn given the action, so that it is a fair coin given all that came before. Its effect
    then averages 0 under any policy.
    """
    if (treated := _second_actions_chance(problem)) is None or problem.traits.get("sees_state"):
        return None
    rows, _ = _rows(problem)
    urgent = 1 * (rng.random(len(rows)) < 0.5 + 0.4 * (rows.action - treated))
    reward = rows.reward + deviations * rows.reward.std() * (2 * urgent - 1)
    return rows.drop(columns="propensity").assign(urgent=urgent, reward=reward)


def _rows(problem: Problem) -> tuple[pd.DataFrame, IntArray]:
    """Return a copy of the table in the log's order, and each row's episode."""
    log, rows = problem.log, problem.table.rows
    in_order = rows if log.table_row is None else rows.iloc[log.table_row]
    return in_order.reset_index(drop=True).copy(), log.episode


def _tied_to_rows(problem: Problem) -> bool:
    """Return whether the target is a distribution of the dose, with parameters for each row."""
    return hasattr(problem.target, "rvs")


def _deviation(problem: Problem) -> float:
    return float(np.nanstd(problem.log.returns()))


def _times(problem: Problem) -> pd.DatetimeIndex:
    """Return each row's time. An episode starts every 7 minutes, and takes a step each day."""
    return _FIRST_DAY + pd.to_timedelta(7 * problem.log.episode + 1440 * problem.log.step, "min")


def _lowest(scores: FloatArray, share: float, rng: Rng) -> Array:
    """Return whether each score is among the lowest `share`, with ties broken at random."""
    ranks = np.lexsort((rng.random(len(scores)), scores)).argsort()
    return np.asarray(ranks < share * len(scores))


def _actions(problem: Problem) -> int:
    """Return the number of actions, or 0 for doses, slates and actions that not all may take."""
    space = problem.log.info.action_space
    return len(space.labels) if isinstance(space, Finite) and problem.log.action_mask is None else 0


def _second_actions_chance(problem: Problem) -> FloatArray | None:
    """Return the logger's probability of the second of two actions in each row, if it is known."""
    log = problem.log
    if _actions(problem) != 2 or log.propensity is None:
        return None
    return np.where(log.action == 1, log.propensity, 1 - log.propensity)


def _wanted(problem: Problem) -> FloatArray:
    """Return the target's probabilities by (row, action)."""
    return TargetRows(problem.log, problem.target).probabilities()


def _spoiled(problem: Problem, rows: pd.DataFrame, **declared: Any) -> Problem:
    """Return the problem with these rows, and these keywords in place of its own."""
    table = Table(rows.reset_index(drop=True), **problem.table.declared | declared)
    return replace(problem, table=table, kind="spoiled", oracle=None)


def _observing(problem: Problem, rows: pd.DataFrame, name: str, column: Array) -> Problem:
    """Return the problem with these rows, and one more column in its observation."""
    shown = [*problem.table.declared["observation"], name]
    return _spoiled(problem, rows.assign(**{name: column}), observation=shown, observations=None)


def _with_target(problem: Problem, wanted: FloatArray) -> Problem:
    """Return the problem with these probabilities as its target's columns, in place of any others."""
    old = problem.target if isinstance(problem.target, str | list) else []
    columns = {f"p{action}": column for action, column in enumerate(wanted.T)}
    rows = problem.table.rows.drop(columns=old).assign(**columns)
    return replace(_spoiled(problem, rows), target=list(columns))
