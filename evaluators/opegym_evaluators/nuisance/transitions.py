"""What fitted Q-evaluation needs of a log and a target, whatever the regressor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, vecdot
from opegym_core.data import spaces
from opegym_evaluators.data import Estimand
from opegym_evaluators.nuisance.counted import pools_steps
from opegym_evaluators.nuisance.features import Encoding, encoding

#: One step's Q-function, from rows of inputs to a value by (row, action).
StepQ = Callable[[Any], FloatArray]

_LONGEST_BY_STEP = 20
_ROWS_FOR_A_STEP = 100
_NEGLIGIBLE_DISCOUNT = 1e-4


class Layout(NamedTuple):
    """The inputs' `encoding`, how many `steps` are backed up, and whether they share their rows."""

    encoding: Encoding
    pooled: bool
    steps: int
    #: Where the discount, not a horizon, set the steps, Q does not depend on the step.
    timeless: bool

    @classmethod
    def of(cls, estimand: Estimand) -> "Layout":
        data, gamma = estimand.data, estimand.gamma
        if not _pools(estimand):
            return cls(encoding(data), False, int(data.log.lengths.max()), False)
        steps = data.horizon or 3 * data.longest
        if gamma < 1:
            steps = int(min(steps, np.log(_NEGLIGIBLE_DISCOUNT) / np.log(max(gamma, 1e-9)) + 1))
        return cls(encoding(data), True, steps, steps != data.horizon)


def _pools(estimand: Estimand) -> bool:
    """Return False for short episodes that are enough for a model of each step, which assumes less."""
    data, actions = estimand.data, estimand.data.info.action_space
    if (longest := data.longest) == 1 or estimand.target.depends_on_step:
        return False
    if estimand.options.pool is not None or data.discrete:
        return pools_steps(estimand)
    enough = _ROWS_FOR_A_STEP * (spaces.size(actions) if spaces.is_finite(actions) else 1)
    return longest > _LONGEST_BY_STEP or np.bincount(data.log.lengths)[-1] < enough


class Transitions:
    """A batch's rows, with the regressors' inputs under the `logged` and the `wanted` actions.

    Each discrete action has its own regressor. Doses are inputs, and count as one action.
    """

    def __init__(self, estimand: Estimand, layout: Layout) -> None:
        self.estimand, self.layout, self.log = estimand, layout, estimand.log
        log, model = self.log, estimand.options.q_model
        frame = (
            layout.encoding.numeric(log) if model is None else layout.encoding.for_model(model, log)
        )
        self.discrete = spaces.is_finite(log.info.action_space)
        if self.discrete:
            self.action = spaces.to_index(log.info.action_space, log.action)
            self.chances, both = estimand.target.probabilities, [frame, frame]
        else:
            self.action, self.chances = np.zeros_like(log.step), np.ones((log.steps, 1))
            doses = (log.action, estimand.target.draw(estimand.rng_for_actions()))
            both = [frame.assign(**{f"action_{i}": x for i, x in enumerate(a.T)}) for a in doses]
        inputs: list[Any] = [np.ascontiguousarray(x) if model is None else x for x in both]
        self.logged, self.wanted = inputs
        self.actions = self.chances.shape[1]
        #: Whether the next row is of the same episode, and so holds this one's next state.
        self.continues = np.ones(log.steps, dtype=bool)
        self.continues[log.last_rows] = False
        #: Whether a row has its next state, or really ends its episode.
        self.usable = self.continues.copy()
        # An ending at the horizon is the clock, which a pooled model must not learn.
        by_the_clock = layout.pooled & (log.lengths == estimand.data.horizon)
        self.usable[log.last_rows] = log.finished & ~by_the_clock

    def values(self, by_step: Sequence[StepQ], rows: IntArray) -> FloatArray:
        """Return Q(o, a) and V(o) by row. Past the last step that was fitted, both are 0."""
        step = self.log.step[rows] * (not self.layout.timeless)
        found = np.zeros((len(rows), 2))
        for each in np.unique(step[step < len(by_step)]):
            here = rows[now := step == each]
            logged = wanted = by_step[each](self.wanted.take(here, axis=0))
            if not self.discrete:
                logged = by_step[each](self.logged.take(here, axis=0))
            found[now, 0] = logged[np.arange(len(here)), self.action[here]]
            found[now, 1] = vecdot(wanted, self.chances[here])
        return found
