"""Fitted Q-evaluation with a user's scikit-learn regressor: one model for each action and backup."""

from typing import Any

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, vecdot
from opegym_core.errors import OpegymError
from opegym_evaluators.fits.features import fit_copy, inputs_for
from opegym_evaluators.fits.transitions import Transitions


def iterate(data: Transitions, model: Any, episodes: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Fit on some episodes, and return Q(o, a) and V(o) on every row."""
    if not hasattr(model, "predict") or hasattr(model, "predict_proba"):
        raise OpegymError(f"q_model must be a scikit-learn regressor; found {model!r}.")
    log, question = data.log, data.question
    logged = wanted = inputs_for(model, question.sample)
    if not data.discrete:
        logged, wanted = (
            logged.assign(**{f"action_{i}": x for i, x in enumerate(a.T)})
            for a in (log.action, data.drawn)
        )
    q, v, latest = np.zeros((3, log.steps))
    runaway = 1e6 * max(map(abs, question.returns.possible))
    for step in reversed(range(data.steps)):
        here = np.ones(log.steps, dtype=bool) if data.pooled else log.step == step
        # The last backup needs no next state, so it can also use the rows that the clock ended.
        train = here & episodes[log.episode] & (data.usable | (step == data.steps - 1))
        train &= data.weight > 0
        backed_up = log.reward + question.gamma * data.continues * np.roll(latest, -1)
        average = backed_up[train].mean() if train.any() else 0.0
        by_action = np.full((here.sum(), data.actions), average)
        keep = here if data.timeless else log.step == step
        q[keep] = by_action[0, 0]
        for action in np.unique(data.action[train]):
            rows = train & (data.action == action)
            weight = data.weight[rows] if question.sample.is_weighted else None
            seed = question.options.seed
            regressor = fit_copy(model, logged[rows], backed_up[rows], seed, weight)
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
    return q, v
