"""Fitted Q-evaluation with a user's scikit-learn regressor: one model for each action and backup."""

from typing import Any

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, vecdot
from opegym_core.errors import OpegymError
from opegym_core.progress import progress
from opegym_evaluators.nuisance.features import fit_copy, inputs_for
from opegym_evaluators.nuisance.transitions import Transitions

#: By step: the regressor of each action that was taken, and the value of any other.
Backups = dict[int, tuple[dict[int, Any], float]]


def iterate(
    transitions: Transitions, model: Any, episodes: BoolArray, kept: Backups | None = None
) -> tuple[FloatArray, FloatArray]:
    """Fit on some episodes, and return Q(o, a) and V(o) on every row. Sound fits go into `kept`."""
    if not hasattr(model, "predict") or hasattr(model, "predict_proba"):
        raise OpegymError(f"q_model must be a scikit-learn regressor; found {model!r}.")
    log, estimand = transitions.log, transitions.estimand
    logged, wanted = _with_doses(transitions, inputs_for(model, estimand.data))
    q, v, latest = np.zeros((3, log.steps))
    runaway = 1e6 * max(map(abs, estimand.returns.possible))
    for step in progress(range(transitions.steps)[::-1], "Fitting the Q-function"):
        here = np.ones(log.steps, dtype=bool) if transitions.pooled else log.step == step
        # The last backup needs no next state, so it can also use the rows that the clock ended.
        train = (
            here & episodes[log.episode] & (transitions.usable | (step == transitions.steps - 1))
        )
        train &= transitions.weight > 0
        backed_up = log.reward + estimand.gamma * transitions.continues * np.roll(latest, -1)
        average = backed_up[train].mean() if train.any() else 0.0
        by_action = np.full((here.sum(), transitions.actions), average)
        keep = here if transitions.timeless else log.step == step
        q[keep] = by_action[0, 0]
        regressors = {}
        for action in np.unique(transitions.action[train]):
            rows = train & (transitions.action == action)
            weight = transitions.weight[rows] if estimand.data.is_weighted else None
            seed = estimand.options.seed
            regressors[action] = regressor = fit_copy(
                model, logged[rows], backed_up[rows], seed, weight
            )
            by_action[:, action] = regressor.predict(wanted[here])
            if (own := keep & (transitions.action == action)).any():
                q[own] = (
                    by_action[own[here], action]
                    if transitions.discrete
                    else regressor.predict(logged[own])
                )
        latest[here] = vecdot(by_action, transitions.chances[here])
        v[keep] = latest[keep]
        if np.abs(latest).max() > runaway > 0:
            return np.full(log.steps, runaway), np.full(log.steps, runaway)
        if kept is not None:
            kept[step] = regressors, average
    return q, v


def values_on(
    transitions: Transitions, inputs: Any, backups: Backups, rows: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return Q(o, a) and V(o) on some rows, by regressors that were fitted on other data."""
    (logged, wanted), (q, v) = _with_doses(transitions, inputs), np.zeros((2, len(rows)))
    steps = np.zeros_like(rows) if transitions.timeless else transitions.log.step[rows]
    for step in np.unique(steps[steps < transitions.steps]):
        (regressors, average), now = backups[step], steps == step
        here = rows[now]
        by_action = np.full((len(here), transitions.actions), average)
        for action, regressor in regressors.items():
            by_action[:, action] = regressor.predict(wanted.iloc[here])
        v[now] = vecdot(by_action, transitions.chances[here])
        q[now] = by_action[np.arange(len(here)), transitions.action[here]]
        if regressors and not transitions.discrete:
            q[now] = regressors[0].predict(logged.iloc[here])
    return q, v


def _with_doses(transitions: Transitions, inputs: Any) -> list[Any]:
    """Return the inputs for the logged actions, and for the target's."""
    if transitions.discrete:
        return [inputs, inputs]
    return [
        inputs.assign(**{f"action_{i}": x for i, x in enumerate(doses.T)})
        for doses in (transitions.log.action, transitions.drawn)
    ]
