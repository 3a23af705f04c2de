"""The target in the counted model: where it goes, what it earns, and how sure that is."""

from functools import cached_property

from opegym_core import limits
from opegym_core.arrays import FloatArray
from opegym_core.models.recursion import Stage, Values, backward, forward
from opegym_evaluators.data import Estimand, cached
from opegym_evaluators.data.visits import Folding
from opegym_evaluators.nuisance.counted import (
    BYTES_A_VALUE,
    INSTEAD,
    CountedModel,
    CountedStep,
    counted_model,
    pools_steps,
)

_LEAST_LONGEST_RUN = 2000


class Rollout:
    """Without a horizon, episodes run until none is left, or far longer than any in the log."""

    def __init__(
        self, estimand: Estimand, model: CountedModel, backoff: bool, most_steps: int | None = None
    ) -> None:
        self.model, self.gamma, self._backoff = model, estimand.gamma, backoff
        self._policy, self._ends_early = estimand.target.tables.at, estimand.data.ends_early
        self._horizon, longest = estimand.data.horizon, estimand.data.longest
        steps = self._horizon or (max(_LEAST_LONGEST_RUN, 2 * longest) if model.pooled else longest)
        if most_steps is not None and most_steps < longest:
            self._horizon, steps = None, most_steps
        self.stages: list[Stage] = []
        start, entries = model.start[None], 0
        for stage in forward(start, self.counts, self._policy, range(steps), self.gamma):
            entries += stage.occupancy.size
            limits.check_table("The policy's values over all steps", entries, INSTEAD)
            size = model.bytes + BYTES_A_VALUE * entries
            limits.check_fit("The model and the policy's values", size, INSTEAD)
            self.stages.append(stage)

    def counts(self, step: int) -> CountedStep:
        return self.model.at(step, step + 1 == self._horizon, self._backoff)

    @property
    def value(self) -> float:
        return sum(stage.reward for stage in self.stages)

    @property
    def endless(self) -> float:
        """The mass that still ran when the rollout had to stop, with no horizon to end it."""
        last = self.stages[-1]
        still_running = float(last.dynamics.advance(last.occupancy).sum())
        return 0.0 if self._horizon else self.gamma * still_running

    @cached_property
    def values(self) -> list[Values]:
        return backward(self.counts, self._policy, len(self.stages), self.gamma)

    def value_range_after(self, step: int) -> tuple[float, float]:
        """Return the least and greatest discounted value that can follow a step. An ending's is 0."""
        ahead = self.values[step + 1].v
        least, most = self.gamma * float(ahead.min()), self.gamma * float(ahead.max())
        return (min(least, 0), max(most, 0)) if self._ends_early else (least, most)

    def wanted(self, step: int) -> FloatArray:
        """Return the target's mass by (memory, state, action), before any backing off."""
        return self.stages[step].mass[:, :, None] * self._policy(step).probabilities

    @cached_property
    def unvisited(self) -> list[FloatArray]:
        """By step: what the target wanted to put on unvisited cells."""
        return [self.wanted(t) * (self.counts(t).known == 0) for t in range(len(self.stages))]

    @property
    def unvisited_mass(self) -> float:
        return float(sum(mass.sum() for mass in self.unvisited))


@cached
def roll_out(estimand: Estimand, weighted: bool, backoff: bool | None = None) -> Rollout:
    """Return the target's run in the model that is counted from all episodes."""
    folds = Folding(estimand.options.folds, estimand.options.seed)  # So that Q shares the counts.
    model = counted_model(estimand.data.whole, pools_steps(estimand), folds, None, weighted)
    backoff = estimand.options.unvisited == "backoff" if backoff is None else backoff
    return Rollout(estimand, model, backoff)
