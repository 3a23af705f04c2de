"""A fitted hidden-state model, as users see it."""

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.models.tabular import TabularModel
from opegym_core.policies.tables import StatePolicy
from opegym_evaluators.fits.latent import adequacy
from opegym_evaluators.fits.latent.parameters import Tables
from opegym_evaluators.fits.latent.posterior import Posterior
from opegym_evaluators.fits.latent.search import Candidates, search
from opegym_evaluators.fits.latent.symbols import Symbols
from opegym_evaluators.sample import Sample, cached


class LatentFit:
    """Print it to see the tables. Pass it to `evaluate(log, policy, fit=...)` to reuse it.

    `model` runs as `gym.make("Tabular-v0", model=fit.model)`, with observations and actions
    numbered in sorted order. If episodes end early, its last state is the ending. `logger` is
    the fitted `StatePolicy`, `bic` scores every model tried, and `fit_p` is the check of the fit.
    """

    def __init__(self, sample: Sample, hidden_states: int | None, seed: int) -> None:
        symbols = Symbols(sample.cells)
        if sample.census.longest < 3:
            raise NotApplicableError(
                "Episodes of under three steps cannot pin down hidden dynamics. Try 'bounds'."
            )
        limits.check_table(
            "The latent model", (symbols.observations * symbols.actions * 8) ** 2, "Use 'bounds'."
        )
        self.log, self._horizon = sample.log, sample.horizon
        rng = np.random.default_rng(seed)
        chosen, self.bic = search(symbols, hidden_states, rng)
        self._adopt(chosen)
        lacks_memory = self.fit_p < adequacy.LEVEL and self.worst_fitted in adequacy.BY_THE_PAST
        if hidden_states is None and lacks_memory:
            # BIC is sparing, and too few states show as memory that the model lacks.
            for more in (1, 2, 3):
                larger, scores = search(symbols, chosen.family.states + more, rng)
                self.bic |= scores
                self._adopt(larger)
                if self.fit_p >= adequacy.LEVEL:
                    return
            self._adopt(chosen)

    def _adopt(self, candidates: Candidates) -> None:
        self.candidates, self.family = candidates, candidates.family
        self.hidden_states = self.family.states
        self.posterior = Posterior(self.family, candidates.best)
        self.fit_p, self.worst_fitted = adequacy.misfit(self.posterior)

    def mean_rewards(self, tables: Tables) -> FloatArray:
        symbols = self.family.symbols
        return (
            tables["mean"] * symbols.scale
            if symbols.reward_values is None
            else tables["reward"] @ symbols.reward_values
        )

    @property
    def model(self) -> TabularModel:
        tables, symbols = self.posterior.tables, self.family.symbols
        start, moves = tables["start"], tables["moves"]
        terminal = [self.hidden_states] if "ending" in tables else []
        if terminal:
            start = np.append(start, 0)
            moves = np.concatenate(
                [moves * tables["ending"][..., :1], tables["ending"][..., 1:]], axis=-1
            )
        axes = spaces.table_shape(self.log.info.observation_space)
        return TabularModel(
            start=start,
            transitions=self._with_ending(moves),
            rewards=self._with_ending(
                self.mean_rewards(tables) if symbols.gaussian else tables["reward"]
            ),
            reward_values=symbols.reward_values,
            reward_noise=self._with_ending(tables["deviation"] * symbols.scale)
            if symbols.gaussian
            else 0,
            emissions=self._with_ending(self._over_space(tables["reading"], 0)).reshape(-1, *axes),
            terminal=terminal,
            horizon=self._horizon or (None if terminal else int(self.log.lengths.max())),
        )

    @property
    def logger(self) -> StatePolicy:
        table = self.posterior.tables["logger"]
        table = (
            self._over_space(table, 1 / table.shape[-1])
            if self.family.logger_reads
            else table[:, 0]
        )
        return StatePolicy(self._with_ending(table))

    def _over_space(self, table: FloatArray, fill: float) -> FloatArray:
        """Widen axis 1 from the observations in the log to all in its space."""
        size = spaces.size(self.log.info.observation_space)
        limits.check_table("The model's emissions", size * table[:, 0].size, "Use evaluate(fit=).")
        wide = np.full((len(table), size, *table.shape[2:]), fill, dtype=np.float64)
        wide[:, self.family.symbols.cells.index] = table
        return wide

    def _with_ending(self, table: FloatArray) -> FloatArray:
        """Give the ending a row, which is never used."""
        return np.concatenate([table, table[:1]]) if "ending" in self.posterior.tables else table

    def __repr__(self) -> str:
        tables, info, cells = self.posterior.tables, self.log.info, self.family.symbols.cells
        seen = info.observation_space.unstack(spaces.values_at(info.observation_space, cells.index))
        actions = info.action_space.unstack(
            spaces.values_at(info.action_space, np.arange(cells.actions))
        )

        def row(labels: list[object], values: FloatArray) -> str:
            return ", ".join(
                f"{label}: {value:.3f}" for label, value in zip(labels, values, strict=True)
            )

        acting = (tables["reading"][..., None] * tables["logger"]).sum(axis=1)
        lines = [f"{self.hidden_states} hidden states (check of the fit: p = {self.fit_p:.2g})"]
        for state in range(self.hidden_states):
            lines += [
                f"state {state}, at the start with probability {tables['start'][state]:.3f}",
                f"  observation {row(seen, tables['reading'][state])}",
                f"  logged action {row(actions, acting[state])}",
            ]
            lines += [
                f"  action {label}: mean reward {self.mean_rewards(tables)[state, a]:.4g}; "
                f"next state {row(list(range(self.hidden_states)), tables['moves'][state, a])}"
                for a, label in enumerate(actions)
            ]
        return "\n".join(lines)


@cached
def fit_latent(sample: Sample, hidden_states: int | None, seed: int) -> LatentFit:
    return LatentFit(sample, hidden_states, seed)
