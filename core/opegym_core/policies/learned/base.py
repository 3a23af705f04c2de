"""What every learned policy shares: acting by label, obeying masks, printing and saving.

A subclass is a dataclass, whose fields are what its file holds. It works only in the spaces that it
was learned on, `self.schema`. This class translates to and from any log, environment or frame.
"""

import copy
import os
import textwrap
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, draw_each, generator, ratio
from opegym_core.data import spaces
from opegym_core.data.columns import column_values
from opegym_core.data.labels import UNSEEN, places
from opegym_core.data.lazy import pd
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, warn
from opegym_core.policies.base import BasePolicy, Doubt, Policy
from opegym_core.policies.learned.cap import Cap, Queue
from opegym_core.policies.learned.schema import Features, Schema

MOST_ROWS_PRINTED = 40
#: In place of an action, where a row allows none of those in question.
NOTHING = -1
_SHARE_TO_WARN = 0.05


class Inputs(NamedTuple):
    """A batch of moments at which to act, in the spaces that the policy was learned on."""

    features: Features
    step: IntArray
    memory: Array
    #: By (row, action), or None if every action is allowed.
    allowed: BoolArray | None


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a policy keeps of its log: enough to know it again, and none of its values."""

    #: By a digest of the log, the cross-validated target that stands in for it. No file holds this.
    stand_ins: dict[str, BasePolicy]
    rows: int
    #: Of those first rows in equal blocks, in hexadecimal. A block without rows has 0.
    digests: tuple[str, ...]
    #: A bit for each row in Base64, set where an episode starts that played no part in learning.
    held_out: str

    def __getstate__(self) -> dict[str, Any]:
        """Return all but the stand-ins, which hold the log's rows."""
        return vars(self) | {"stand_ins": {}}


@dataclass(eq=False, repr=False)
class LearnedPolicy(Policy):
    """A policy that `improve` learned. It finds columns by name, and values by label.

    It is a target for `evaluate` and `compare`, and an agent for `collect` and `true_value`.
    On the log that taught it, it is scored as `improve` scored it, on held-out episodes.
    Printing it shows its rules or its table, and `to_pandas()` gives them in full.

    Its interface is `act`, `action_probabilities`, `to_pandas`, `save` and `kind`. Any other
    attribute is internal, and may change in any release.

    Attributes
    ----------
    kind : str
        "table", "controller", "tree", "model", "regime" or "items". The last also has
        `predictions(rows)`: the reward that it predicts for every item.

    Examples
    --------
    >>> import opegym
    >>> import pandas as pd
    >>> table = pd.DataFrame({"observation": ["new", "new", "old", "old"] * 200})
    >>> table["action"], table["propensity"] = ["call", "mail"] * 400, 0.5
    >>> table["reward"] = [1, 0, 0, 1] * 200
    >>> policy = opegym.improve(opegym.read_log(table)).policy
    >>> policy.act(pd.DataFrame({"observation": ["old", "new"]})).tolist()
    ['mail', 'call']
    """

    kind: ClassVar[str]
    description = (
        "The target is a policy that was learned from a log, and it finds its columns by name."
    )
    uses_step = False
    _checked_when_made = True
    schema: Schema
    _: KW_ONLY
    #: Whether the log had masks, so that it does not act on new rows without them.
    obeys_masks: bool = False
    provenance: Provenance | None = None
    cap: Cap | None = None

    def __post_init__(self) -> None:
        self._move_to(self.schema)
        self._queue: Queue | None = None

    @abstractmethod
    def _chances(self, inputs: Inputs) -> FloatArray:
        """Return the probability of each of `schema.actions`, by (row, action).

        Forbidden actions are dropped afterwards, and a row with nothing left becomes uniform over
        the allowed ones. A policy that has a second choice should read `inputs.allowed` itself.
        """

    def _label_columns(self) -> list[int]:
        """Return which of `schema.columns` it reads as labels, and not as numbers."""
        return [index for index, each in enumerate(self.schema.columns) if not each.holds_numbers]

    def _has_no_rule(self, rows: Array) -> BoolArray:
        """Return which rows fall back on a default even if each of their labels is known."""
        return np.zeros(len(rows), dtype=bool)

    def _moments(self, new: Any, rows: Array, step: Any) -> tuple[IntArray, Array]:
        """Return the step and the memory on each of the `NewRows`, whose observations are `rows`."""
        return new.steps(step, self.uses_step), self.initial_memory(len(rows))

    @abstractmethod
    def to_pandas(self) -> "pd.DataFrame":
        """Return all of the policy's rules, or its whole table.

        Returns
        -------
        pandas.DataFrame
            One row for each rule or entry, in the log's own labels.
        """

    @abstractmethod
    def heading(self) -> str:
        """Return the sentences that are printed above the table."""

    def __repr__(self) -> str:
        table = self.to_pandas()
        shown = table.head(MOST_ROWS_PRINTED)
        lines = [textwrap.fill(line, 100) for line in self.heading().splitlines()]
        lines.append(shown.to_string(index=False, max_colwidth=200, max_cols=12))
        if len(table) > len(shown):
            lines.append(f"... and {len(table) - len(shown):,} more rows, which to_pandas() gives.")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as JSON, for `load_policy` and `--policy` to read.

        Parameters
        ----------
        path : str or path-like
            The file to write, ending in .json. A failure leaves any earlier file as it was.
        """
        from opegym_core.files.learned import save_policy

        save_policy(self, path)

    def action_probabilities(
        self, rows: Any, *, step: Any = None, allowed: Any = None
    ) -> "pd.DataFrame":
        """Return the probability of each action on new rows.

        Parameters
        ----------
        rows : DataFrame, dict of columns or array-like
            The observations. Columns are found by name, and others are ignored.
        step : int or array-like, optional
            Each row's step, from 0, for a policy that depends on it. The default is the column
            "step".
        allowed : str, list, dict, array-like or True, optional
            Which actions each row allows. Name columns of `rows` as for `read_log`'s
            `action_mask`, or give such a column itself, or flags by action: in the log's order
            or under the actions' labels. True allows all. The default is the column "action_mask",
            and without that a policy that was learned with masks refuses to act.

        Returns
        -------
        pandas.DataFrame
            One column for each action, with the index of `rows`. A policy with a memory reads
            the rows as one episode so far, and takes its earlier actions from the action's column.

        Raises
        ------
        OpegymError
            If a column is missing, or in 10 or more rows has no label that the policy knows.
            If over 5% of the rows fall back on a default, there is a warning.
        """
        return self._on_new_rows(rows, step, allowed)[0]

    def _on_new_rows(self, rows: Any, step: Any, allowed: Any) -> tuple["pd.DataFrame", Inputs]:
        from opegym_core.files.new_rows import NewRows

        new = NewRows(rows, self.schema)
        features = new.features()
        steps, memory = self._moments(new, features.rows, step)
        inputs = Inputs(features, steps, memory, new.allowed(allowed, self.obeys_masks))
        if message := self._falling_back(features):
            warn(message)
        chances = self._allowed_chances(inputs) if len(features) else None
        labels = pd.Index(self.schema.action_labels, tupleize_cols=False)
        return pd.DataFrame(chances, index=new.frame.index, columns=labels, dtype=float), inputs

    def act(
        self,
        rows: Any,
        *,
        step: Any = None,
        allowed: Any = None,
        seed: int | np.random.Generator | None = None,
    ) -> "pd.Series":
        """Return an action for each new row.

        Parameters
        ----------
        rows, step, allowed
            As in `action_probabilities`.
        seed : int or numpy.random.Generator, optional
            For the rows on which the policy chooses at random. By default each call draws afresh,
            since one fixed seed would give the same action to rows that come one at a time.

        Returns
        -------
        pandas.Series
            The actions in the log's own labels, with the index of `rows`. If the policy was
            learned for a `Budget`, together they never cost more than its total.
        """
        (chances, inputs), rng = self._on_new_rows(rows, step, allowed), generator(seed)
        drawn = draw_each(chances.to_numpy(), rng)
        if self.cap is not None and len(drawn):
            drawn = self._within(self.cap, drawn, inputs, rng)
        return pd.Series(chances.columns[drawn], chances.index, name=self.schema.action_name)

    def _worth(self, inputs: Inputs) -> FloatArray:
        """Return by (row, action) a number that says which rows a budget should serve first."""
        return self._chances(inputs)

    def _within(
        self, cap: Cap, drawn: IntArray, inputs: Inputs, rng: np.random.Generator
    ) -> IntArray:
        """Return the actions, with a free one for the rows that the total does not stretch to."""
        costs, rank, instead = self._claims(cap, inputs)
        row = rng.permutation(len(drawn))  # So that a tie does not favour the first rows.
        kept = cap.affordable(costs[row, drawn[row]], rank[row, drawn[row]])
        return np.where(kept[np.argsort(row)], drawn, instead)

    def _claims(self, cap: Cap, inputs: Inputs) -> tuple[FloatArray, FloatArray, IntArray]:
        """Return each action's cost and its worth for that cost, and each row's free action.

        The worth is infinite on a row that allows no free action.
        """
        costs, worth = cap.costs_on(inputs.features), self._worth(inputs)
        free = (costs == 0) & (True if inputs.allowed is None else inputs.allowed)
        instead = self._allowed_chances(inputs._replace(allowed=free)).argmax(axis=1)
        lead = worth - np.take_along_axis(worth, instead[:, None], axis=1)
        return costs, np.where(free.any(axis=1, keepdims=True), ratio(lead, costs), np.inf), instead

    def _in_batches_like(self, log: Log) -> Self:
        """Return a copy whose probabilities are those of `act` on batches of rows like the log's."""
        if self.cap is None:
            return self
        seen = log.info.observation_space.decode(log.observation)
        inputs = self._inputs(seen, log.step, self.initial_memory(log.steps), log.action_mask)
        weight = np.ones(log.steps) if log.weight is None else log.weight[log.episode]
        (costs, rank, _), cut = self._claims(self.cap, inputs), copy.copy(self)
        spent = self._allowed_chances(inputs) * costs * (weight / weight.sum())[:, None]
        cut._queue = Queue(self.cap, spent, costs, rank)
        return cut

    def _after_the_cut(self, inputs: Inputs) -> FloatArray:
        """Return the probabilities, less the chance that a batch has no room for a row."""
        chances = self._allowed_chances(inputs)
        if self._queue is None or self.cap is None:
            return chances
        costs, rank, instead = self._claims(self.cap, inputs)
        paid, lost = chances * costs > 0, np.zeros_like(chances)
        lost[paid] = chances[paid] * (1 - self._queue.room(costs[paid], rank[paid]))
        chances = chances - lost
        chances[np.arange(len(chances)), instead] += lost.sum(axis=1)
        return chances

    def _falling_back(self, features: Features) -> str:
        """Return a warning if the policy knows nothing of many of the rows, and else nothing."""
        unseen, cause = features.unseen(self._label_columns())
        count = (unseen | self._has_no_rule(features.rows)).sum()
        if count <= _SHARE_TO_WARN * len(features):
            return ""
        return (
            f"On {count / len(features):.0%} of the rows ({count:,} of {len(features):,}) the policy "
            f"meets something that it was not learned on, and falls back on its default.{cause}"
        )

    def _noting(self, observation: Any) -> Self:
        """Return a copy that has a note for results if many of these observations fall back."""
        noted, message = copy.copy(self), self._falling_back(self._features(observation))
        noted.notes = (Doubt("new-observations", message),) if message else ()
        return noted

    def _used_on(self, host: Schema) -> Self:
        """Return a copy that takes the observations and gives the actions of a log or environment."""
        moved = copy.copy(self)
        moved._move_to(host)
        for index in self._label_columns() if moved._columns else ():
            own, theirs = self.schema.columns[index], host.columns[moved._columns[index]].labels
            is_other = theirs and theirs != own.labels
            if is_other and (places(own.labels or (), theirs or ()) == UNSEEN).all():
                raise own.none_known(np.asarray(theirs))
        return moved

    def _move_to(self, host: Schema) -> None:
        self._host, self._actions = host, self.schema.actions_in(host)
        by_name = self.schema.has_names and host.has_names
        self._columns = self.schema.columns_among(host.names * host.has_observations, by_name)

    def _features(self, observation: Any) -> Features:
        """Return the host's observations in the policy's own terms."""
        space = self._host.observations
        rows = space.encode(observation)
        if space == self.schema.observations:
            return Features(self.schema, rows)
        values = column_values(space, rows)
        return Features.of(self.schema, [values[column] for column in self._columns], len(rows))

    def _allowed_chances(self, inputs: Inputs) -> FloatArray:
        chances, allowed = self._chances(inputs), inputs.allowed
        if allowed is None:
            return chances
        kept = chances * allowed
        kept = np.where(kept.any(axis=1, keepdims=True), kept, allowed)
        return ratio(kept, kept.sum(axis=1, keepdims=True))

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        return self._preferences_within(observation, step, memory, None)

    def _inputs(
        self, observation: Any, step: IntArray, memory: Array, mask: Array | None
    ) -> Inputs:
        exists = self._actions != UNSEEN
        allowed = None if mask is None else np.asarray(mask, dtype=bool)[:, self._actions] & exists
        return Inputs(self._features(observation), step, memory, allowed)

    def _preferences_within(
        self, observation: Any, step: IntArray, memory: Array, mask: Array | None
    ) -> FloatArray:
        exists = self._actions != UNSEEN
        own = self._after_the_cut(self._inputs(observation, step, memory, mask))
        if self._host.actions == self.schema.actions:
            return own
        if (lost := own.any(axis=0) & ~exists).any():
            raise OpegymError(
                f"The policy takes the action {self.schema.action_labels[lost.argmax()]!r}, but "
                f"here the actions are {self._host.actions}. If a log merely never shows it, "
                "declare it with actions=."
            )
        chances = np.zeros((len(step), spaces.size(self._host.actions)))
        chances[:, self._actions[exists]] = own[:, exists]
        if mask is not None:  # A row may allow only actions that the policy never met.
            stranded = ~chances.any(axis=1)
            chances[stranded] = mask[stranded]
        return chances
