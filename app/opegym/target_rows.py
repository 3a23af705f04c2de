"""Asking any target about the rows of a log."""

from collections.abc import Callable

import numpy as np

from opegym.targets import target_policy
from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, generator
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.policies.base import Policy, Situations
from opegym_core.policies.replay import replay


class TargetRows:
    """What a target would do in each row of a log, after the logged steps before that row.

    `policy` may have any form that `evaluate` takes. The rows are those of `log.to_pandas()`.

    Examples
    --------
    >>> import opegym
    >>> log = opegym.read_log({"observation": [0, 1], "action": [1, 0], "reward": [2.0, 3.0]})
    >>> target = opegym.TargetRows(log, [[0.75, 0.25], [0.5, 0.5]])
    >>> target.probabilities().tolist(), target.logged().tolist()
    ([[0.75, 0.25], [0.5, 0.5]], [0.25, 0.5])
    """

    def __init__(self, log: Log, policy: object) -> None:
        if not isinstance(log, Log) or not log.steps:
            raise OpegymError(f"Expected a Log in memory with at least one row; found {log!r}.")
        self._log, self._policy = log, target_policy(log, policy)

    def probabilities(self) -> FloatArray:
        """Return probabilities by (row, action). Slates are numbered with the last slot fastest."""
        policy, instead = self._policy, "Use logged() or sample()."
        if not isinstance(policy, Policy):
            raise NotApplicableError(f"This target has no list of all its actions. {instead}")
        entries = self._log.steps * spaces.size(self._log.info.action_space)
        limits.check_table("The target's probabilities", entries, instead)
        return self._by_row(lambda _, situations: policy.probability_rows(situations), dense=True)

    def logged(self) -> FloatArray:
        """Return the probability, or density, of each logged action. It is NaN for a fixed dose."""
        action, ask = self._log.action, self._policy.action_probability
        return self._by_row(lambda rows, situations: ask(situations, action[rows]))

    def sample(self, seed: int | np.random.Generator | None = None) -> Array:
        """Return a draw of the target's action, dose or slate in each row, coded as in `log.action`."""
        rng = generator(seed)
        return self._by_row(lambda _, situations: self._policy.draw_actions(situations, rng))

    def _by_row(self, ask: Callable[[IntArray, Situations], Array], dense: bool = False) -> Array:
        blocks = [(rows, ask(rows, each)) for rows, each in replay(self._policy, self._log, dense)]
        rows, answers = map(np.concatenate, zip(*blocks, strict=True))
        return np.asarray(answers[np.argsort(rows)])
