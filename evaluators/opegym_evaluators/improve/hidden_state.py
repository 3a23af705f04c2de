"""A better policy for a log with a hidden state: plan, pessimistically, in the `latent` model."""

from dataclasses import replace

import numpy as np

from opegym_core.arrays import BoolArray, IntArray
from opegym_core.data import spaces
from opegym_core.models.recursion import Dynamics
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.controller import ControllerPolicy, ControllerTables
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.signals import Gauge, Signals
from opegym_evaluators.data import Batch, examples
from opegym_evaluators.improve.policy_graph import Pomdp, plan
from opegym_evaluators.nuisance.latent.counts import design_effect, sums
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
    spread = float(np.sqrt(np.cov(returns, aweights=data.weights, ddof=0)))
    found = plan(
        _pessimistic_model(fit, options, spread),
        tolerance=_TOLERANCE * spread / np.sqrt(len(log) / design_effect(data).total),
        rng=np.random.default_rng(options.seed),
    )
    signals, observation = _signals(fit.steps)
    both = np.array(found.tables)[:, :, :, np.append(observation, -1)]
    is_new = np.append(True, (both[1:] != both[:-1]).any(axis=(1, 2, 3, 4)))
    tables = ControllerTables(
        np.array(found.first_steps)[is_new], both[is_new, 0], both[is_new, 1], found.beliefs
    )
    masked = log.action_mask is not None
    return ControllerPolicy(signals.schema, signals, tables, obeys_masks=masked)


def _pessimistic_model(fit: LatentFit, options: Options, spread_of_returns: float) -> Pomdp:
    """Return the fitted model, with less reward wherever the log shows little (Yu and others, 2020).

    The first term of the forfeit offsets the luck of the best-looking action. The second keeps the
    policy out of cells so thin that other episodes could not support its estimate.
    """
    data, models = fit.steps.data, fit.models
    visits = models.visits[models.layout.observed_at_site].reshape(-1, fit.steps.actions)
    visits = np.maximum(visits, _LEAST_VISITS)
    forfeit = (
        _NOISE * fit.steps.reward_deviation / np.sqrt(visits) + _THIN * spread_of_returns / visits
    )

    def pessimistic(dynamics: Dynamics) -> Dynamics:
        gains = -dynamics.rewards if options.minimize else dynamics.rewards
        emissions = fit.steps.without_masks(dynamics.emissions)
        return replace(dynamics, rewards=gains - forfeit, emissions=emissions)

    start, usual, last = models.best
    # Without a horizon, a better policy may make episodes last longer than any in the log.
    steps = data.horizon or data.longest * (2 if data.ends_early else 1)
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
        return np.ones((steps.shown_count, steps.actions), dtype=bool)
    allowed = sums(steps.shown, masks, steps.shown_count) > 0
    return np.asarray(allowed | ~allowed.any(axis=1, keepdims=True))


def _signals(steps: Steps) -> tuple[Signals, IntArray]:
    """Return what the policy makes of an observation, and the model's observation for each signal."""
    schema, view, space = Schema.of(steps.log.info), steps.view, steps.log.info.observation_space
    rows = steps.log.observation.reshape(steps.log.steps, -1)
    if view.points is None:
        observation, example = np.unique(steps.shown, return_index=True)
        columns = list(range(rows.shape[1]))
        return Signals(schema, columns, rows[example].astype(np.int64)), observation

    widths = [x.width for x in (space.parts if isinstance(space, spaces.Product) else [space])]
    component = np.repeat(np.arange(len(widths)), widths)
    is_observed = np.isin(component, list(view.observed_components))
    centres = sums(view.reading, without_outliers(view.points)) / np.bincount(view.reading)[:, None]
    gauge = Gauge.fitted(schema, np.flatnonzero(~is_observed).tolist(), rows, view.points, centres)
    keys = rows[examples(view.observed)][:, is_observed].astype(np.int64)

    # A cell that never occurred in an observed state is taken for the nearest one that did.
    seen = np.full((len(keys), len(centres)), -1)
    seen[view.observed, view.reading] = steps.shown
    distance = np.linalg.norm(centres[:, None] - centres, axis=2)
    nearest = np.column_stack([np.where(seen < 0, np.inf, row).argmin(axis=1) for row in distance])
    observation = np.take_along_axis(seen, nearest, axis=1).ravel()
    return Signals(schema, np.flatnonzero(is_observed).tolist(), keys, gauge), observation
