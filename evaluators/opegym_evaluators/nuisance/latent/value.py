"""A target's value in the fitted models: exactly if it is a table, and otherwise by rollouts."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, draw_each, ratio
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.models.recursion import Dynamics, PolicyTables, forward
from opegym_core.policies.base import Situations
from opegym_core.policies.tabulated import StepTable
from opegym_evaluators.data import Estimand, cached, combine
from opegym_evaluators.nuisance.latent.counts import sums
from opegym_evaluators.nuisance.latent.fit import LatentFit, fit_latent
from opegym_evaluators.nuisance.latent.steps import Steps
from opegym_evaluators.nuisance.latent.tables import Tables, dense
from opegym_evaluators.options import Options

_LONGEST_RUN = 5000
_ROLLOUTS = 20_000
_ROLLOUT_STEPS = 400_000
_NEGLIGIBLE_MASS = 1e-6
_STEP_EXPLAINS = 0.01  # The share of a target's variance past which its table is by step.


class Outcome(NamedTuple):
    value: float
    occupancy: FloatArray  # By (state, action), over all steps.
    simulation_variance: float = 0.0


#: Values a target in some tables. One known only on rows is averaged with these episodes' weights.
Valuer = Callable[[Tables, FloatArray], Outcome]


class LatentValue:
    """The target's value in the best fit, and how far the log leaves it open."""

    def __init__(self, estimand: Estimand) -> None:
        self.fit = latent_fit_for(estimand)
        self._models, self._weights = self.fit.models, estimand.data.weights
        self.averaged_target: AveragedTarget | None = None
        self._outcome = self._valuer(estimand)
        best = self._outcome(self._models.best, self._weights)
        self.value, self.simulation_variance = best.value, best.simulation_variance
        by_site = best.occupancy.reshape(-1, *self._models.visits.shape[1:])
        #: By (observed state, hidden state, action), over all steps.
        self.occupancy = sums(self._models.layout.observed_at_site, by_site)

    def _valuer(self, estimand: Estimand) -> Valuer:
        steps, best, target = self.fit.steps, self._models.best, estimand.target
        has_tables = estimand.has_tables and not steps.emits_masks
        if not (has_tables or target.policy.has_memory):
            self.averaged_target = averaged = AveragedTarget(estimand, steps)
            return lambda tables, weights: _exactly(estimand, tables, averaged.tables(weights))
        if not target.policy.has_memory:
            return lambda tables, _: _exactly(estimand, tables, target.tables.at)
        if has_tables and isinstance(best.emissions, np.ndarray):
            with suppress(NotApplicableError):  # Its memory takes too many values for a table.
                target.tables.at(estimand.returns.steps - 1)
                return lambda tables, _: _exactly(estimand, tables, target.tables.at)
        rollouts = Rollouts(estimand, steps, best)
        return lambda tables, _: rollouts.outcome(tables)

    @cached_property
    def changes(self) -> FloatArray:
        """How far each refit moves the value."""
        refits = zip(self._models.refits, self._models.refit_weights.T, strict=True)
        return np.array([self._outcome(*refit).value - self.value for refit in refits])

    @cached_property
    def near_optimal(self) -> FloatArray:
        """The values in the best fit and in those that the log cannot tell from it."""
        others = [
            self._outcome(tables, self._weights).value for tables in self._models.near_optimal
        ]
        return np.array([self.value, *others])


latent_value = cached(LatentValue)


def latent_fit_for(estimand: Estimand) -> LatentFit:
    """Return the user's fit, or else the one that all targets on this log share."""
    options = estimand.options
    if options.fit is None:
        # Its starts only search for the best fit, so the user's seed is given no say in them.
        return fit_latent(estimand.data, options.hidden_states, Options.seed)
    if not isinstance(options.fit, LatentFit) or options.fit.given is not estimand.data.given:
        raise OpegymError(
            "fit must be the result of fit_latent on this same Log object. "
            "One from fit_simulator is for the method 'simulator'."
        )
    return options.fit


def _run(estimand: Estimand) -> range:
    data = estimand.data
    return range(data.horizon or (_LONGEST_RUN if data.ends_early else data.longest))


def _dynamics(estimand: Estimand, tables: Tables, step: int) -> Dynamics:
    return tables.last if step + 1 == estimand.data.horizon else tables.usual


def _exactly(estimand: Estimand, tables: Tables, policy: PolicyTables) -> Outcome:
    value, occupancy = 0.0, np.zeros(tables.usual.rewards.shape)
    model = partial(_dynamics, estimand, tables)
    for stage in forward(tables.start[None], model, policy, _run(estimand), estimand.gamma):
        value, occupancy = value + stage.reward, occupancy + stage.occupancy.sum(axis=0)
    return Outcome(value, occupancy)


class AveragedTarget:
    """A target that is known on the log's rows, as its mean over those of each observation."""

    def __init__(self, estimand: Estimand, steps: Steps) -> None:
        self._steps, step = steps, steps.log.step
        self._chances = chances = estimand.target.probabilities
        by_step = combine(step, steps.observation)
        gain = _variance_within(chances, steps.observation) - _variance_within(chances, by_step)
        self._layer = step * (gain > _STEP_EXPLAINS * chances.var(axis=0).sum())
        entries = (self._layer.max() + 1.0) * steps.observations * chances.shape[1]
        limits.check_table("The target's table", entries, "Use 'wdr'.")

    def _table(self, weights: FloatArray) -> FloatArray:
        """Return the probabilities by (step or 0, observation, action), with episodes so weighted."""
        steps, layers = self._steps, int(self._layer.max()) + 1
        cell = self._layer * steps.observations + steps.observation
        weighted = self._chances * weights[steps.log.episode, None]
        table = sums(cell, weighted, layers * steps.observations).reshape(layers, -1, steps.actions)
        table = np.where(table.any(axis=2, keepdims=True), table, table.sum(axis=0))
        return ratio(table, table.sum(axis=2, keepdims=True))

    def tables(self, weights: FloatArray) -> PolicyTables:
        table = self._table(weights)
        return lambda step: StepTable(table[min(step, len(table) - 1), None])

    @property
    def unexplained(self) -> FloatArray:
        """By (row, action): what the target does beyond its mean."""
        usual = self._table(self._steps.data.weights)[self._layer, self._steps.observation]
        return np.asarray(self._chances - usual)


def _variance_within(values: FloatArray, group: IntArray) -> float:
    group = combine(group)
    sizes = np.bincount(group)
    explained = (sums(group, values) ** 2 / sizes[:, None]).sum()
    return float(((values**2).sum() - explained) / max(len(values) - len(sizes), 1))


class Rollouts:
    """Histories of the target in one model, which also value it in nearby ones by likelihood ratios.

    The hidden state, rewards and endings are averaged over rather than drawn, which leaves less noise.
    """

    def __init__(self, estimand: Estimand, steps: Steps, tables: Tables) -> None:
        self._estimand, log, policy = estimand, estimand.log, estimand.target.policy
        rng = np.random.default_rng(estimand.options.seed)
        self._count = min(_ROLLOUTS, max(_ROLLOUT_STEPS // estimand.returns.steps, 500))
        width = len(tables.start) * max(steps.actions, len(tables.start) / 50)
        limits.check_table("The rollouts' beliefs", self._count * width, "Use 'wdr'.")
        # The policy sees a row of the log that has the drawn observation, picked by its weight.
        in_order = np.argsort(steps.observation, kind="stable")
        edges = np.cumsum(steps.row_weights[in_order])
        mass = sums(steps.observation, steps.row_weights, steps.observations)
        observations, actions = log.info.observation_space, log.info.action_space
        self._history: list[tuple[IntArray, IntArray, FloatArray]] = []
        belief, memory = np.tile(tables.start, (self._count, 1)), policy.initial_memory(self._count)
        for step in _run(estimand):
            chances = ratio(belief @ tables.emissions, belief.sum(axis=1, keepdims=True))
            seen = draw_each(chances + 1e-300 * (mass > 0), rng)
            position = np.cumsum(mass)[seen] - mass[seen] * rng.random(self._count)
            rows = in_order[np.searchsorted(edges[:-1], position)]
            observation = observations.decode(log.observation[rows])
            allowed = None if log.action_mask is None else log.action_mask[rows]
            now = Situations(observation, np.full(self._count, step), memory, actions, allowed)
            drawn = policy.draw_actions(now, rng)
            memory = np.asarray(policy.remember(memory, observation, actions.decode(drawn)))
            action, chance = spaces.to_index(actions, drawn), chances[np.arange(len(seen)), seen]
            self._history.append((seen, action, chance))
            belief = self._advanced(tables, _seeing(tables, belief, seen, chance), action)
            if belief.sum() < _NEGLIGIBLE_MASS * self._count:
                break

    def outcome(self, tables: Tables) -> Outcome:
        belief, returns = np.tile(tables.start, (self._count, 1)), np.zeros(self._count)
        occupancy, likelihood_ratio = np.zeros_like(tables.usual.rewards), np.ones(self._count)
        for step, (seen, action, chance) in enumerate(self._history):
            before, belief = belief.sum(axis=1), _seeing(tables, belief, seen, chance)
            likelihood_ratio *= ratio(belief.sum(axis=1), before) + (before == 0)
            # The ratios average 1, so dividing by their mean takes out some of their noise.
            mass = belief / likelihood_ratio.mean()
            returns += np.vecdot(mass, _dynamics(self._estimand, tables, step).rewards.T[action])
            occupancy += sums(action, mass, occupancy.shape[-1]).T / self._count
            belief = self._advanced(tables, belief, action)
        return Outcome(float(returns.mean()), occupancy, float(returns.var()) / self._count)

    def _advanced(self, tables: Tables, belief: FloatArray, action: IntArray) -> FloatArray:
        advanced, actions = np.empty_like(belief), tables.usual.rewards.shape[-1]
        for taken in np.unique(action):
            moves = tables.usual.transitions[taken::actions]
            advanced[action == taken] = belief[action == taken] @ moves
        return self._estimand.gamma * advanced


def _seeing(tables: Tables, belief: FloatArray, seen: IntArray, chance: FloatArray) -> FloatArray:
    """Return the belief after an observation that was drawn with the given chance."""
    return ratio(belief * dense(tables.emissions.T[seen]), chance[:, None])
