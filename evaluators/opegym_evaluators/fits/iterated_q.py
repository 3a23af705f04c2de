"""Fitted Q-evaluation with a user's scikit-learn regressor: one model for each action and backup."""

from typing import Any

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, vecdot
from opegym_core.errors import OpegymError
from opegym_core.progress import progress
from opegym_evaluators.fits.features import fit_copy, inputs_for
from opegym_evaluators.fits.transitions import Transitions

#: By step: the regressor of each action that was taken, and the value of any other.
Backups = dict[int, tuple[dict[int, Any], float]]


def iterate(
    data: Transitions, model: Any, episodes: BoolArray, kept: Backups | None = None
) -> tuple[FloatArray, FloatArray]:
    """Fit on some episodes, and return Q(o, a) and V(o) on every row. Sound fits go into `kept`."""
    if not hasattr(model, "predict") or hasattr(model, "predict_proba"):
        raise OpegymError(f"q_model must be a scikit-learn regressor; found {model!r}.")
    log, question = data.log, data.question
    logged, wanted = _with_doses(data, inputs_for(model, question.sample))
    q, v, latest = np.zeros((3, log.steps))
    runaway = 1e6 * max(map(abs, question.returns.possible))
    for step in progress(range(data.steps)[::-1], "Fitting the Q-function"):
        here = np.ones(log.steps, dtype=bool) if data.pooled else log.step == step
        # The last backup needs no next state, so it can also use the rows that the clock ended.
        train = here & episodes[log.episode] & (data.usable | (step == data.steps - 1))
        train &= data.weight > 0
        backed_up = log.reward + question.gamma * data.continues * np.roll(latest, -1)
        average = backed_up[train].mean() if train.any() else 0.0
        by_action = np.full((here.sum(), data.actions), average)
        keep = here if data.timeless else log.step == step
        q[keep] = by_action[0, 0]
        regressors = {}
        for action in np.unique(data.action[train]):
            rows = train & (data.action == action)
            weight = data.weight[rows] if question.sample.is_weighted else None
            seed = question.options.seed
            regressors[action] = regressor = fit_copy(
                model, logged[rows], backed_up[rows], seed, weight
            )
            by_action[:, action] = regressor.predict(wanted[here])
            if (own := keep & (data.action == action)).any():
                q[own] = (
                    by_action[own[here], action]
                    if data.discrete
                    else regressor.predict(logged[own])
                )
        latest[here] = vecdot(by_action, data.chances[here])
        v[keep] = latest[keep]
        if np.abs(latest).max() > runaway > 0:
            return np.full(log.steps, runaway), np.full(log.steps, runaway)
        if kept is not None:
            kept[step] = regressors, average
    return q, v


def values_on(
    data: Transitions, inputs: Any, backups: Backups, rows: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return Q(o, a) and V(o) on some rows, by regressors that were fitted on other data."""
    (logged, wanted), (q, v) = _with_doses(data, inputs), np.zeros((2, len(rows)))
    steps = np.zeros_like(rows) if data.timeless else data.log.step[rows]
    for step in np.unique(steps[steps < data.steps]):
        (regressors, average), now = backups[step], steps == step
        here = rows[now]
        by_action = np.full((len(here), data.actions), average)
        for action, regressor in regressors.items():
            by_action[:, action] = regressor.predict(wanted.iloc[here])
        v[now] = vecdot(by_action, data.chances[here])
        q[now] = by_action[np.arange(len(here)), data.action[here]]
        if regressors and not data.discrete:
            q[now] = regressors[0].predict(logged.iloc[here])
    return q, v


def _with_doses(data: Transitions, inputs: Any) -> list[Any]:
    """Return the inputs for the logged actions, and for the target's."""
    if data.discrete:
        return [inputs, inputs]
    return [
        inputs.assign(**{f"action_{i}": x for i, x in enumerate(doses.T)})
        for doses in (data.log.action, data.drawn)
    ]
