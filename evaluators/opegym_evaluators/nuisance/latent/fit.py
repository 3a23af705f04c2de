"""A fitted hidden-state model, as users see it."""

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.models.tabular import TabularModel
from opegym_core.policies.tables import StatePolicy
from opegym_evaluators.data import Batch, cached
from opegym_evaluators.nuisance.latent.counts import sums
from opegym_evaluators.nuisance.latent.models import Models
from opegym_evaluators.nuisance.latent.search import choose
from opegym_evaluators.nuisance.latent.tables import dense
from opegym_evaluators.nuisance.logger import propensities_follow_the_log


class LatentFit:
    """Print it to see the tables. Pass it to `evaluate(log, policy, fit=...)` to reuse it.

    `model` runs as `gym.make("Tabular-v0", model=fit.model)`, with observations and actions
    numbered in sorted order. Real-valued observations are replaced by the numbers of their cells.
    If there are observed states, each has a state for each hidden one. If episodes end early, the last
    state is the ending. `logger` is the logger's average behaviour as a `StatePolicy`, `bic` scores
    every model tried, and `fit_p` is the check of the fit.
    """

    def __init__(self, data: Batch, hidden_states: int | None, seed: int) -> None:
        self.log, self.given = data.log, data.given
        if data.info.action_space.counts is None:
            raise NotApplicableError("'latent' needs discrete actions. Use 'wdr' or 'fqe'.")
        if data.summary.pending == data.steps:
            raise NotApplicableError("Every reward is pending, so there is nothing to fit yet.")
        if data.longest < 3:
            raise NotApplicableError(
                "Episodes of under three steps cannot pin down hidden dynamics. Try 'bounds'."
            )
        self.choice = choose(data, hidden_states, propensities_follow_the_log(data), seed)
        self.models, self.steps = Models(self.choice, seed), self.choice.candidate.family.steps
        self.structure = self.choice.candidate.structure
        self.hidden_states, self.fit_p = self.structure.states, self.choice.misfit.p_value
        self.bic = {candidate.name: -2 * candidate.evidence for candidate in self.choice.tried}

    @property
    def logger_reads(self) -> bool:
        """Whether the logger's choice depends on the observation itself."""
        return not self.structure.factor("choice").extra.isdisjoint({"emission", "observed"})

    @property
    def model(self) -> TabularModel:
        (start, usual, last), data = self.models.best, self.steps.data
        states, actions = usual.rewards.shape
        limits.check_table("The model's transitions", states**2 * actions, "Use evaluate(fit=).")
        moves = dense(usual.transitions).reshape(states, actions, states)
        if data.ends_early:
            start = np.append(start, 0)
            moves = np.dstack([moves, np.maximum(1 - moves.sum(axis=2), 0)])
        moves, horizon = self._with_ending(moves), data.horizon
        rewards, values, noise = self._reward_distribution()
        if last is not usual and horizon:
            rewards = np.array(
                [self._with_ending(x.rewards) for x in [usual] * (horizon - 1) + [last]]
            )
            moves, values = np.broadcast_to(moves, (horizon, *moves.shape)), None
        emissions = self._with_ending(self._over_space(self._emissions, 0))
        axes = spaces.table_shape(data.info.observation_space) if data.discrete else (-1,)
        return TabularModel(
            start=start,
            transitions=moves,
            rewards=rewards,
            reward_values=values,
            reward_noise=noise,
            emissions=emissions.reshape(len(emissions), *axes),
            terminal=[states] if data.ends_early else [],
            horizon=horizon or (None if data.ends_early else data.longest),
        )

    @property
    def _emissions(self) -> FloatArray:
        return dense(self.steps.without_masks(self.models.best.emissions))

    def _reward_distribution(self) -> tuple[FloatArray, FloatArray | None, FloatArray | float]:
        """Return the chance of each value if they are few, and otherwise means with normal noise."""
        steps, means = self.steps, self.models.best.usual.rewards
        action, values = steps.columns["action"], steps.reward_values
        if len(means) > self.hidden_states:
            return self._with_ending(means), None, 0.0
        if values is not None:
            cell = action * len(values) + steps.columns["reward"] * steps.arrived
            counts = self._expected(cell, steps.actions * len(values), steps.arrived[:, None])
            counts = counts.reshape(*means.shape, -1) + 1e-12
            return self._with_ending(counts / counts.sum(axis=2, keepdims=True)), values, 0.0
        arrived, squares = steps.arrived[:, None], (self.log.reward[:, None] - means.T[action]) ** 2
        total, rows = (
            self._expected(action, steps.actions, x) for x in (squares * arrived, arrived)
        )
        variance = ratio(total, rows)
        return self._with_ending(means), None, self._with_ending(np.sqrt(variance))

    @property
    def logger(self) -> StatePolicy:
        steps, sites = self.steps, len(self.models.layout.observed_at_site)
        observations = steps.shown_count if self.logger_reads else 1
        cell = steps.shown * self.logger_reads * steps.actions + steps.columns["action"]
        counts = self._expected(cell, observations * steps.actions) + 1e-12
        counts = np.tile(counts.reshape(-1, observations, steps.actions), (sites, 1, 1))
        table = counts / counts.sum(axis=2, keepdims=True)
        table = self._over_space(table, 1 / steps.actions) if self.logger_reads else table[:, 0]
        return StatePolicy(self._with_ending(table))

    def _expected(self, group: IntArray, size: int, values: Array | float = 1.0) -> FloatArray:
        """Return the expected sum of `values` over the rows, by (hidden state, group)."""
        weighted = self.choice.predictions.smoothed * self.steps.row_weights[:, None]
        return sums(group, weighted * values, size).T

    def _over_space(self, table: FloatArray, fill: float) -> FloatArray:
        """Return the table with axis 1 widened from the log's observations to all in its space."""
        data = self.steps.data
        if not data.discrete:
            return table
        size = spaces.size(data.info.observation_space)
        limits.check_table("The model's emissions", size * table[:, 0].size, "Use evaluate(fit=).")
        wide = np.full((len(table), size, *table.shape[2:]), fill, dtype=np.float64)
        wide[:, data.numbering.index] = table
        return wide

    def _with_ending(self, table: FloatArray) -> FloatArray:
        """Return the table with a row for the ending, which is never used."""
        return np.concatenate([table, table[:1]]) if self.steps.data.ends_early else table

    def __repr__(self) -> str:
        (start, usual, _), info, data = self.models.best, self.log.info, self.steps.data
        lines = [f"{self.hidden_states} hidden states (check of the fit: p = {self.fit_p:.2g})"]
        if len(start) > self.hidden_states:
            return f"{lines[0]}, in each of {len(start) // self.hidden_states} observed situations"
        emissions = self._emissions
        seen: list[object] = [f"cell {number}" for number in range(emissions.shape[1])]
        if data.discrete:
            values = spaces.values_at(info.observation_space, data.numbering.index)
            seen = info.observation_space.unstack(values)
        actions = info.action_space.unstack(
            spaces.values_at(info.action_space, np.arange(self.steps.actions))
        )

        def row(labels: list[object], values: FloatArray) -> str:
            return ", ".join(f"{label}: {x:.3f}" for label, x in zip(labels, values, strict=False))

        acting = self._expected(self.steps.columns["action"], len(actions))
        moves = dense(usual.transitions).reshape(len(start), len(actions), -1)
        # EM only approaches a reward of 0, so show the digits that matter beside the largest.
        decimals = 3 - int(np.floor(np.log10(np.abs(usual.rewards).max() or 1)))
        rewards = usual.rewards.round(decimals) + 0.0  # Adding 0 turns -0 into 0.
        for state in range(self.hidden_states):
            lines += [
                f"state {state}, at the start with probability {start[state]:.3f}",
                f"  observation {row(seen, emissions[state])}",
                f"  logged action {row(actions, ratio(acting[state], acting[state].sum()))}",
            ]
            lines += [
                f"  action {label}: mean reward {rewards[state, a]:.4g}; "
                f"next state {row(list(range(self.hidden_states)), moves[state, a])}"
                for a, label in enumerate(actions)
            ]
        return "\n".join(lines)


fit_latent = cached(LatentFit)
