"""A better policy for a log with a hidden state: plan, pessimistically, in the `latent` model."""

from dataclasses import replace

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.models.recursion import Dynamics
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.controller import ControllerPolicy, ControllerTables
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.signals import Gauge, Signals
from opegym_evaluators.data import Batch, examples, indicator
from opegym_evaluators.improve.policy_graph import Pomdp, plan
from opegym_evaluators.nuisance.latent.fit import LatentFit, fit_latent
from opegym_evaluators.nuisance.latent.readings import without_outliers
from opegym_evaluators.nuisance.latent.steps import Steps
from opegym_evaluators.options import Options

# A step in a cell with n visits forfeits _NOISE · sd(reward) / √n + _THIN · sd(return) / n.
_NOISE, _THIN = 0.5, 5.0
_LEAST_VISITS = 0.25
_TOLERANCE = 0.5  # What a smaller controller may lose, in standard errors of the mean return.


def plan_with_hidden_state(data: Batch, options: Options) -> LearnedPolicy:
    """Return a controller that sees only the observations and its own actions."""
    fit, log = fit_latent(data, options.hidden_states, options.seed), data.log
    returns = np.add.reduceat(options.gamma**log.step * log.reward, log.first_rows)
    spread = float(returns.std())
    found = plan(
        _pessimistic_model(fit, options, spread),
        tolerance=_TOLERANCE * spread / np.sqrt(len(log)),
        rng=np.random.default_rng(options.seed),
    )
    signals, observation = _signals(fit.steps)
    both = np.array(found.tables)[:, :, :, np.append(observation, -1)]
    is_new = np.append(True, (both[1:] != both[:-1]).any(axis=(1, 2, 3, 4)))
    tables = ControllerTables(
        np.array(found.first_steps)[is_new], both[is_new, 0], both[is_new, 1], found.beliefs
    )
    return ControllerPolicy(signals, tables, obeys_masks=log.action_mask is not None)


def _pessimistic_model(fit: LatentFit, options: Options, spread_of_returns: float) -> Pomdp:
    """Return the fitted model, with less reward wherever the log shows little (Yu and others, 2020).

    The first term of the forfeit offsets the luck of the best-looking action. The second keeps the
    policy out of cells so thin that other episodes could not support its estimate.
    """
    data, models = fit.steps.data, fit.models
    visits = models.visits[models.layout.place_of_site].reshape(-1, fit.steps.actions)
    visits = np.maximum(visits, _LEAST_VISITS)
    forfeit = _NOISE * data.log.reward.std() / np.sqrt(visits) + _THIN * spread_of_returns / visits

    def pessimistic(dynamics: Dynamics) -> Dynamics:
        gains = -dynamics.rewards if options.minimize else dynamics.rewards
        return replace(dynamics, rewards=gains - forfeit)

    start, usual, last = models.best
    # Without a horizon, a better policy may make episodes last longer than any in the log.
    steps = data.horizon or data.summary.longest * (2 if data.ends_early else 1)
    return Pomdp(
        start=start,
        usual=pessimistic(usual),
        last=pessimistic(last),
        hidden_states=fit.hidden_states,
        allowed=_allowed(fit.steps),
        steps=steps,
        has_horizon=data.horizon is not None,
        gamma=options.gamma,
    )


def _allowed(steps: Steps) -> BoolArray:
    """Return the actions that were allowed at least once with each observation."""
    masks = steps.log.action_mask
    if masks is None:
        return np.ones((steps.observations, steps.actions), dtype=bool)
    allowed = indicator(steps.observation, steps.observations) @ masks.astype(np.float64) > 0
    return np.asarray(allowed | ~allowed.any(axis=1, keepdims=True))


def _signals(steps: Steps) -> tuple[Signals, IntArray]:
    """Return what the policy makes of an observation, and the model's observation for each signal."""
    schema, view, space = Schema.of(steps.log.info), steps.view, steps.log.info.observation_space
    rows = steps.log.observation.reshape(steps.log.steps, -1)
    if view.points is None:
        observation, example = np.unique(steps.observation, return_index=True)
        columns = list(range(rows.shape[1]))
        return Signals(schema, columns, rows[example].astype(np.int64)), observation

    parts = space.parts if isinstance(space, spaces.Product) else [space]
    part_of_column = np.repeat(np.arange(len(parts)), [part.width for part in parts])
    is_place = np.isin(part_of_column, list(view.place_parts))
    centres = _means(view.reading, without_outliers(view.points))
    gauge = Gauge.fitted(schema, np.flatnonzero(~is_place).tolist(), rows, view.points, centres)
    keys = rows[examples(view.place)][:, is_place].astype(np.int64)

    # A cell that never occurred in a place is taken for the nearest one that did.
    seen = np.full((len(keys), len(centres)), -1)
    seen[view.place, view.reading] = steps.observation
    distance = np.linalg.norm(centres[:, None] - centres, axis=2)
    nearest = np.column_stack([np.where(seen < 0, np.inf, row).argmin(axis=1) for row in distance])
    observation = np.take_along_axis(seen, nearest, axis=1).ravel()
    return Signals(schema, np.flatnonzero(is_place).tolist(), keys, gauge), observation


def _means(group: IntArray, values: FloatArray) -> FloatArray:
    sizes = np.bincount(group)
    return np.asarray(indicator(group, len(sizes)) @ values / sizes[:, None])
