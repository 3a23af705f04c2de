"""What a Q-function needs of a log and a target, whatever the regressor."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.policies.columns import by_row
from opegym_evaluators.data import Estimand
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.features import ActionColumns, Encoding, context, encoding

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
    #: Whether the step is an input, which comes after the observation.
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
    def shared(cls, estimand: Estimand) -> "Layout | None":
        """Return the layout in which every row serves every step, if the target can be asked at any."""
        layout, target, horizon = cls.in_bands(estimand, 1), estimand.target, estimand.data.horizon
        every = layout.layers[0]._replace(
            source=range(horizon - 1 if horizon else estimand.data.longest)
        )
        if not target.depends_on_step:
            layers, timeless = [every], layout.steps != horizon
        elif by_row(target.policy) is None and layout.action_columns is None:
            layers, timeless = _phases(estimand, every), False
        else:
            return None
        return layout._replace(layers=(*layers, *layout.layers[1:]), clock=False, timeless=timeless)

    @classmethod
    def in_bands(cls, estimand: Estimand, count: int) -> "Layout":
        """Return the layout in which each of so many runs of steps shares its rows, with a trend in time.

        The horizon's last step has its own rows. They have no next state, and may pay a final outcome.
        """
        data, gamma = estimand.data, estimand.gamma
        steps = data.horizon or data.longest
        if gamma < 1:
            steps = int(min(steps, np.log(_NEGLIGIBLE_DISCOUNT) / np.log(max(gamma, 1e-9)) + 1))
        has_last = steps == data.horizon == int(data.log.lengths.max())
        # Each band gets as many rows.
        starts = np.quantile(
            data.log.step[data.log.step < steps - has_last], np.arange(count) / count
        )
        edges = sorted({*starts.astype(int).tolist(), steps - has_last, steps})
        bands = (range(*pair) for pair in itertools.pairwise(edges))
        return cls.by_step(estimand)._replace(layers=tuple(Layer(x, x) for x in bands), clock=True)

    @property
    def steps(self) -> int:
        return self.layers[-1].steps.stop

    @property
    def pooled(self) -> bool:
        return any(len(layer.source) > 1 for layer in self.layers)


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
        seen: Any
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
        # A step's rows that go on stand in for those where the recording stopped, or endings would
        # seem commoner. If there are none, the step is left out.
        stopped, going = (
            np.bincount(log.step[x], minlength=data.longest) for x in (cut, self.continues)
        )
        factor = np.where(
            self.continues,
            1 + ratio(stopped, going)[log.step],
            ((going > 0) | (stopped == 0))[log.step],
        )
        factor[cut] = 0
        return np.asarray(fit_weights(data, self.estimand.options) * factor)

    @cached_property
    def inverse_design_effect(self) -> float:
        """What a row tells, beside an independent one, if a unit's episodes have like returns."""
        data = self.estimand.data
        returns = data.discounted_sums(self.log.reward, 1)
        by_unit = totals(data.clusters.of_episodes, centred := returns - returns.mean(), 0)
        return min(float(ratio(centred @ centred, by_unit @ by_unit)) or 1.0, 1.0)

    @cached_property
    def nearness(self) -> FloatArray:
        """How near each logged action is to the target's likeliest, from 0 to 1."""
        if self.logged is self.wanted:
            taken = self.chances[np.arange(len(self.action)), self.action]
            return ratio(taken, self.chances.max(axis=1))
        gaps = ((self.logged - self.wanted) ** 2).sum(axis=1)
        return np.exp(-2 * ratio(gaps, gaps.mean()))

    @cached_property
    def regression_weight(self) -> FloatArray:
        """The `weight`, lowered where the target would act otherwise.

        A fit then spends itself where the target goes, and its ratios jump where the target's choice does.
        """
        return (
            self.inverse_design_effect
            * self.weight
            * (_OFF_TARGET + (1 - _OFF_TARGET) * self.nearness)
        )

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
            found[now, 1] = np.vecdot(wanted, self.chances[here])
        return found


def _beside(seen: Any, action: FloatArray) -> Any:
    if isinstance(seen, np.ndarray):
        return np.hstack([seen, action])
    return seen.assign(**{f"action_{i}": x for i, x in enumerate(action.T)})
