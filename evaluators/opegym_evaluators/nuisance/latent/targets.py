"""A target in fitted hidden-state models: exactly if it is a table, and otherwise by rollouts."""

from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, draw_each, ratio, vecdot
from opegym_core.data import spaces
from opegym_core.models.recursion import Dynamics, PolicyTables, forward
from opegym_core.policies.base import Situations
from opegym_core.policies.tabulated import StepTable
from opegym_evaluators.data import Estimand, combine, indicator
from opegym_evaluators.nuisance.latent.steps import Steps
from opegym_evaluators.nuisance.latent.tables import Tables, dense

_LONGEST_RUN = 5000
_ROLLOUTS = 20_000
_ROLLOUT_STEPS = 400_000
_NEGLIGIBLE_MASS = 1e-6
_STEP_EXPLAINS = 0.01  # The share of a target's variance past which its table is by step.


class Outcome(NamedTuple):
    value: float
    occupancy: FloatArray  # By (state, action), over all steps.
    simulation_variance: float = 0.0


def exact_outcome(estimand: Estimand, tables: Tables, policy: PolicyTables) -> Outcome:
    def dynamics(step: int) -> Dynamics:
        return tables.last if step + 1 == estimand.data.horizon else tables.usual

    value, occupancy = 0.0, np.zeros(tables.usual.rewards.shape)
    for stage in forward(tables.start[None], dynamics, policy, _run(estimand), estimand.gamma):
        value, occupancy = value + stage.reward, occupancy + stage.occupancy.sum(axis=0)
    return Outcome(value, occupancy)


def _run(estimand: Estimand) -> range:
    data = estimand.data
    return range(data.horizon or (_LONGEST_RUN if data.ends_early else data.summary.longest))


class AveragedTarget:
    """A target that is known on the log's rows, as its mean over those of each observation."""

    def __init__(self, estimand: Estimand, steps: Steps) -> None:
        self._log, self._observation = estimand.log, steps.observation
        self._chances = chances = estimand.target.probabilities
        self._observations = steps.observations
        self._layer = np.zeros_like(self._log.step)
        by_step = combine(self._log.step, steps.observation)
        gain = _variance_within(chances, steps.observation) - _variance_within(chances, by_step)
        if gain > _STEP_EXPLAINS * chances.var(axis=0).sum():
            self._layer = self._log.step
        entries = (self._layer.max() + 1.0) * self._observations * chances.shape[1]
        limits.check_table("The target's table", entries, "Use 'wdr'.")

    def table(self, weights: FloatArray) -> FloatArray:
        """Return the probabilities by (step or 0, observation, action), with episodes so weighted."""
        layers, cell = (
            int(self._layer.max()) + 1,
            self._layer * self._observations + self._observation,
        )
        weighted = self._chances * weights[self._log.episode, None]
        sums = indicator(cell, layers * self._observations) @ weighted
        sums = sums.reshape(layers, self._observations, -1)
        sums = np.where(sums.any(axis=2, keepdims=True), sums, sums.sum(axis=0))
        return ratio(sums, sums.sum(axis=2, keepdims=True))

    def tables(self, weights: FloatArray) -> PolicyTables:
        table = self.table(weights)
        return lambda step: StepTable(table[min(step, len(table) - 1), None])

    @property
    def unexplained(self) -> FloatArray:
        """By (row, action): what the target does beyond its mean."""
        usual = self.table(np.ones(len(self._log)))[self._layer, self._observation]
        return np.asarray(self._chances - usual)


def _variance_within(values: FloatArray, group: IntArray) -> float:
    group = combine(group)
    sizes = np.bincount(group)
    explained = ((indicator(group, len(sizes)) @ values) ** 2 / sizes[:, None]).sum()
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
        rows_by_observation = np.argsort(steps.observation, kind="stable")
        sizes = np.bincount(steps.observation, minlength=steps.observations)
        observations, actions = log.info.observation_space, log.info.action_space
        self._history: list[tuple[IntArray, IntArray, FloatArray]] = []
        belief, memory = np.tile(tables.start, (self._count, 1)), policy.initial_memory(self._count)
        for step in _run(estimand):
            chances = ratio(belief @ tables.emissions, belief.sum(axis=1, keepdims=True))
            seen = draw_each(chances + 1e-300 * (sizes > 0), rng)
            rows = rows_by_observation[np.cumsum(sizes)[seen] - 1 - rng.integers(sizes[seen])]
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
            dynamics = tables.last if step + 1 == self._estimand.data.horizon else tables.usual
            returns += vecdot(mass, dynamics.rewards.T[action])
            occupancy += (indicator(action, occupancy.shape[-1]) @ mass).T / self._count
            belief = self._advanced(tables, belief, action)
        return Outcome(float(returns.mean()), occupancy, float(returns.var()) / self._count)

    def _advanced(self, tables: Tables, belief: FloatArray, action: IntArray) -> FloatArray:
        advanced, actions = np.empty_like(belief), tables.usual.rewards.shape[-1]
        for taken in np.unique(action):
            advanced[action == taken] = (
                belief[action == taken] @ tables.usual.transitions[taken::actions]
            )
        return self._estimand.gamma * advanced


def _seeing(tables: Tables, belief: FloatArray, seen: IntArray, chance: FloatArray) -> FloatArray:
    """Return the belief after an observation that was drawn with the given chance."""
    return ratio(belief * dense(tables.emissions.T[seen]), chance[:, None])
