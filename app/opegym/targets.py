"""From whatever a user gives as the target of an evaluation to a core policy."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from opegym_agents.resolve import named_for, resolve
from opegym_core.data.columns import named_columns
from opegym_core.data.log import Log, LogInfo
from opegym_core.errors import OpegymError
from opegym_core.files.given_policy import from_columns, from_row_arrays
from opegym_core.policies.actions import number_in
from opegym_core.policies.base import BasePolicy, Policy, described
from opegym_core.policies.classifier import ClassifierPolicy, is_model
from opegym_core.policies.columns import as_table
from opegym_core.policies.densities import is_frozen
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.masks import leaves_masks, limited
from opegym_core.policies.rules import from_function
from opegym_core.policies.shift import Shift
from opegym_envs import ENVIRONMENTS
from opegym_evaluators.data.estimand import Partwise
from opegym_evaluators.data.shifted import Shifted

if TYPE_CHECKING:
    from opegym.sharded_targets import OnShards
    from opegym_core.files.shards import ShardedLog


def target_policy(log: "Log | ShardedLog", given: object) -> BasePolicy:
    """Return the core policy for anything that `evaluate` accepts, within the log's masks."""
    if isinstance(given, Shift):
        return Partwise(partial(Shifted, given))
    rows: _InMemory | OnShards
    if isinstance(log, Log):
        rows = _InMemory(log)
    else:
        from opegym import sharded_targets  # Loads pandas.

        rows = sharded_targets.OnShards(log)
    policy = _of_any_form(given, log, rows)
    if rows.has_masks and isinstance(policy, LearnedPolicy):
        policy.obeys_masks = True  # It is a copy, and has its own second choices.
    elif rows.has_masks and log.info.from_table:
        return rows.within_masks(policy)
    return policy


def _of_any_form(given: Any, log: "Log | ShardedLog", rows: "_InMemory | OnShards") -> BasePolicy:
    info, examples = log.info, rows.examples if log.steps else None
    if _is_text(given) and (policy := rows.from_columns(given)) is not None:
        return policy
    if _names_a_policy(given, info):
        named = named_policy(info, given)
        policy = copy.copy(resolve(named, info, examples))  # The environment may share its own.
        remark = policy.description if isinstance(named, BasePolicy) else ""
        words = f"The target is the environment's policy {given!r}. {remark}"
        policy.predates_log = True
        return described(policy, words.strip())
    if _is_function(given) and log.steps:
        return rows.from_function(given)
    policy = rows.from_row_arrays(given) or resolve(given, info, examples)
    if isinstance(policy, ClassifierPolicy) and examples and _has_own_types(examples()):
        return described(rows.from_function(policy.on_frame), policy.description)
    if isinstance(policy, LearnedPolicy) and examples:
        noted = policy._noting(info.observation_space.decode(examples().observation))
        return noted._in_batches_like(examples())
    return policy


def _has_own_types(log: Log) -> bool:
    """Return whether only the user's table has some observed column as a classifier knows it."""
    columns = named_columns(log.info.observation_space, log.info.observation_name)
    return not log.columns_of("given").keys().isdisjoint(dict(columns))


def _is_text(given: Any) -> bool:
    """Return whether this is a name, or a list or dict that starts with one."""
    if isinstance(given, Mapping | list | tuple):
        return _is_text(next(iter(given.values() if isinstance(given, Mapping) else given), None))
    return isinstance(given, str)


def _names_a_policy(given: object, info: LogInfo) -> bool:
    is_name = isinstance(given, str) and given != "uniform" and info.environment in ENVIRONMENTS
    return is_name and number_in(str(given)) is None


def _is_function(given: object) -> bool:
    is_other = isinstance(given, type | BasePolicy) or is_model(given) or is_frozen(given)
    return callable(given) and not is_other


class _InMemory:
    """What a target needs from the rows of a log in memory. `OnShards` has the same methods."""

    def __init__(self, log: Log) -> None:
        self._log, self.has_masks = log, log.action_mask is not None

    def examples(self) -> Log:
        return self._log

    def from_columns(self, given: object) -> BasePolicy | None:
        policy = from_columns(given, self._log)
        return policy and as_table(policy, self._log)

    def from_function(self, given: Any) -> BasePolicy:
        return as_table(from_function(given, self._log), self._log)

    def from_row_arrays(self, given: object) -> BasePolicy | None:
        policy = from_row_arrays(given, self._log)
        return policy and as_table(policy, self._log)

    def within_masks(self, policy: BasePolicy) -> BasePolicy:
        if isinstance(policy, Policy) and leaves_masks([(policy, self._log)]):
            return limited(policy)
        return policy


def named_policy(info: LogInfo, name: str) -> object:
    """Return the policy of that name in the log's environment."""
    # Only our own ids are made: a foreign one could import any module that a file names.
    if info.environment not in ENVIRONMENTS or info.environment_keywords is None:
        raise OpegymError(
            f"Unknown policy {name!r}. This log names no environment with policies of its own, so "
            "give 'uniform' or the policy itself."
        )
    return named_for(info, gym.make(info.environment, **info.environment_keywords), name)
