"""What a Q-function needs of a log and a target, whatever the regressor."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio, vecdot
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.policies.columns import by_row
from opegym_evaluators.data import Estimand
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.features import Encoding, context, encoding
from opegym_evaluators.nuisance.regression.design import ActionColumns

#: One step's Q-function, from rows of inputs to a value by (row, action).
StepQ = Callable[[Any], FloatArray]

_NEGLIGIBLE_DISCOUNT = 1e-4
_MOST_SLOPES = 1200  # For all actions together. Past it, the action is an input.
_MOST_ACTION_COLUMNS = 50
_ROWS_PROBED = 500
_OFF_TARGET = 0.1


class Layer(NamedTuple):
    """Some `steps`, which share one regression on the rows of the steps in `source`.

    If the target is `asked` as at a given step, it is so on all of the next rows.
    """

    steps: range
    source: range
    asked: int | None = None

    def rows(self, log: Log) -> IntArray:
        return np.flatnonzero((log.step >= self.source.start) & (log.step < self.source.stop))


class Layout(NamedTuple):
    """The inputs' `encoding`, and the `layers` that are backed up, from the first step to the last."""

    encoding: Encoding
    layers: tuple[Layer, ...]
    #: Encodes the action as inputs, unless each action has a regression of its own.
    action_columns: ActionColumns | None
    #: Whether the step is an input.
    clock: bool = False
    #: Where the discount, not a horizon, set the steps, Q does not depend on the step.
    timeless: bool = False

    @classmethod
    def by_step(cls, estimand: Estimand) -> "Layout":
        """Return the layout in which each step learns from its own rows."""
        data, actions = estimand.data, estimand.data.info.action_space
        steps = (range(step, step + 1) for step in range(int(data.log.lengths.max())))
        slopes = (
            spaces.size(actions) * encoding(data).width if spaces.is_finite(actions) else np.inf
        )
        columns = ActionColumns(data.log, _MOST_ACTION_COLUMNS) if slopes > _MOST_SLOPES else None
        return cls(encoding(data), tuple(Layer(each, each) for each in steps), columns)

    @classmethod
    def with_clock(cls, estimand: Estimand) -> "Layout":
        """Return the layout in which every row serves every step, and the step is an input.

        The horizon's last step has its own rows. They have no next state, and may pay a final outcome.
        """
        data, gamma = estimand.data, estimand.gamma
        steps = data.horizon or data.longest
        if gamma < 1:
            steps = int(min(steps, np.log(_NEGLIGIBLE_DISCOUNT) / np.log(max(gamma, 1e-9)) + 1))
        has_last = steps == data.horizon == int(data.log.lengths.max())
        shared = Layer(
            range(steps - has_last), range(data.horizon - 1 if data.horizon else data.longest)
        )
        last = Layer(range(steps - 1, steps), range(steps - 1, steps))
        return cls.by_step(estimand)._replace(layers=(shared, last)[: 1 + has_last], clock=True)

    @classmethod
    def shared(cls, estimand: Estimand) -> "Layout | None":
        """Return the same without the clock, unless the target reads it and is known only on the rows."""
        layout, target = cls.with_clock(estimand)._replace(clock=False), estimand.target
        if not target.depends_on_step:
            return layout._replace(timeless=layout.steps != estimand.data.horizon)
        if by_row(target.policy) is not None or layout.action_columns is not None:
            return None
        return layout._replace(layers=(*_phases(estimand, layout.layers[0]), *layout.layers[1:]))

    @property
    def steps(self) -> int:
        return self.layers[-1].steps.stop

    @property
    def pooled(self) -> bool:
        return len(self.layers[0].source) > 1


def _phases(estimand: Estimand, layer: Layer) -> list[Layer]:
    """Return a layer for each run of steps after which the target acts alike."""
    rows = np.arange(0, estimand.log.steps, 1 + estimand.log.steps // _ROWS_PROBED)
    asked = range(1, min(layer.steps.stop + 1, estimand.data.horizon or estimand.data.longest))
    chances = np.array([estimand.target.at_step(step, rows) for step in asked])
    starts = [0, *(1 + np.flatnonzero(np.diff(chances, axis=0).any(axis=(1, 2)))).tolist()]
    runs = zip(starts, [*starts[1:], layer.steps.stop], strict=True)
    return [Layer(range(start, stop), layer.source, start + 1) for start, stop in runs]


class Transitions:
    """A batch's rows, with the regressors' inputs under the `logged` and the `wanted` actions.

    They are a frame for a user's `model`. Where the action is an input, it counts as the only one.
    """

    def __init__(self, estimand: Estimand, layout: Layout, model: Any = None) -> None:
        self.estimand, self.layout, self.log = estimand, layout, estimand.log
        log, columns = self.log, layout.action_columns
        self.logged: Any
        if model is None:
            seen = context(estimand.data, layout.encoding)[
                :, : layout.encoding.width + layout.clock
            ]
        else:
            frame = layout.encoding.for_model(model, log)
            seen = frame.assign(step=log.step) if layout.clock else frame
        if columns is None:
            self.action = spaces.to_index(log.info.action_space, log.action)
            self.chances, self.logged, self.wanted = estimand.target.probabilities, seen, seen
        else:
            self.action, self.chances = np.zeros_like(log.step), np.ones((log.steps, 1))
            self.logged, self.wanted = (
                _beside(
                    seen,
                    action if model is not None and action.dtype.kind == "f" else columns(action),
                )
                for action in (log.action, estimand.target.draw(estimand.rng_for_actions()))
            )
        self.actions = self.chances.shape[1]
        #: Whether the next row is of the same episode, and so holds this one's next state.
        self.continues = np.ones(log.steps, dtype=bool)
        self.continues[log.last_rows] = False

    @cached_property
    def weight(self) -> FloatArray:
        """How much each row counts. One without its next state counts 0, unless it ends its episode."""
        data, log = self.estimand.data, self.log
        cut = log.last_rows[~log.finished & ~data.censored_episodes & (log.lengths != data.horizon)]
        weight = fit_weights(data, self.estimand.options).copy()
        weight[cut] = 0
        # The rows that go on stand in for those where the recording stopped, or endings would seem commoner.
        return np.asarray(weight * (1 + self.continues * ratio(len(cut), self.continues.sum())))

    @cached_property
    def focus(self) -> FloatArray:
        """The `weight`, lowered where the target would act otherwise.

        A fit then spends itself where the target goes, and its ratios jump where the target's choice does.
        """
        if self.logged is self.wanted:
            near = self.chances[np.arange(len(self.action)), self.action] / self.chances.max(axis=1)
        else:
            gaps = ((self.logged - self.wanted) ** 2).sum(axis=1)
            near = np.exp(-2 * ratio(gaps, gaps.mean()))
        return np.asarray(self.weight * (_OFF_TARGET + (1 - _OFF_TARGET) * near))

    def onward(self, layer: Layer, rows: IntArray) -> tuple[IntArray, FloatArray]:
        """Return the next rows, and the target's chances there, which are 0 after an episode's end."""
        goes_on = self.continues[rows]
        later, target = rows + goes_on, self.estimand.target
        chances = self.chances[later] if layer.asked is None else target.at_step(layer.asked, later)
        return later, chances * goes_on[:, None]

    def values(self, by_step: Sequence[StepQ], rows: IntArray) -> FloatArray:
        """Return Q(o, a) and V(o) by row. Past the last step that was fitted, both are 0."""
        step = self.log.step[rows] * (not self.layout.timeless)
        found = np.zeros((len(rows), 2))
        for each in np.unique(step[step < len(by_step)]):
            here = rows[now := step == each]
            logged = wanted = by_step[each](self.wanted.take(here, axis=0))
            if self.logged is not self.wanted:
                logged = by_step[each](self.logged.take(here, axis=0))
            found[now, 0] = logged[np.arange(len(here)), self.action[here]]
            found[now, 1] = vecdot(wanted, self.chances[here])
        return found


def _beside(seen: Any, action: FloatArray) -> Any:
    if isinstance(seen, np.ndarray):
        return np.hstack([seen, action])
    return seen.assign(**{f"action_{i}": x for i, x in enumerate(action.T)})
