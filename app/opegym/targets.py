"""From whatever a user gives as the target of an evaluation to a core policy."""

import copy
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from opegym import sharded_targets
from opegym_agents.resolve import named_for, resolve
from opegym_core.data.columns import find_column
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Finite
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import number_in
from opegym_core.policies.base import BasePolicy, Policy, described
from opegym_core.policies.classifier import is_model
from opegym_core.policies.columns import as_table
from opegym_core.policies.densities import is_frozen
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.masks import leaves_masks, limited
from opegym_core.policies.named_columns import from_columns
from opegym_core.policies.row_arrays import from_row_arrays
from opegym_core.policies.rules import from_function
from opegym_core.policies.tables import from_table
from opegym_envs import ENVIRONMENTS

if TYPE_CHECKING:
    from opegym_core.files.shards import ShardedLog


def target_policy(log: "Log | ShardedLog", given: object) -> BasePolicy:
    """Return the core policy for anything that `evaluate` accepts, within the log's masks."""
    policy = _of_any_form(given, log)
    has_masks = log.action_mask is not None if isinstance(log, Log) else log.has_masks
    if has_masks and isinstance(policy, LearnedPolicy):
        policy.obeys_masks = True  # It is a copy, and has its own second choices.
    elif has_masks and log.info.from_table and isinstance(policy, Policy):
        if not isinstance(log, Log):
            return sharded_targets.within_masks(policy, log)
        return limited(policy) if leaves_masks([(policy, log)]) else policy
    return policy


def _of_any_form(given: Any, log: "Log | ShardedLog") -> BasePolicy:
    info, rows = log.info, partial(sharded_targets.cross_section, log)
    if _may_name_columns(given, log) and (policy := _from_columns(given, log)) is not None:
        return policy
    if _names_a_policy(given, info):
        named = named_policy(info, given)
        policy = copy.copy(resolve(named, info, rows))  # The environment may share its own.
        remark = policy.description if isinstance(named, BasePolicy) else ""
        words = f"The target is the environment's policy {given!r}. {remark}"
        return described(policy, words.strip())
    if isinstance(info.action_space, Finite) and _is_table(given, log.steps):
        return from_table(given, info.observation_space, info.action_space)
    if _is_function(given) and log.steps:
        return _from_function(given, log)
    if (policy := _from_row_arrays(given, log)) is not None:
        return policy
    policy = resolve(given, info, rows if log.steps else None)
    if isinstance(policy, LearnedPolicy) and log.steps:
        return policy._noting(info.observation_space.decode(rows().observation))
    return policy


def _may_name_columns(given: Any, log: "Log | ShardedLog") -> bool:
    if not isinstance(log, Log) and not (log.info.from_table and log.steps):
        return False
    if isinstance(given, str) and isinstance(log, Log) and ":" not in given:
        return log.extras is not None and find_column(log.extras.column_names, given) is not None
    entries = given.values() if isinstance(given, Mapping) else given
    is_listed = isinstance(given, Mapping | list | tuple)
    return isinstance(next(iter(entries), None) if is_listed else given, str)


def _names_a_policy(given: object, info: LogInfo) -> bool:
    is_name = isinstance(given, str) and given != "uniform" and info.environment in ENVIRONMENTS
    return is_name and number_in(str(given)) is None


def _is_table(given: object, steps: int) -> bool:
    """Return whether this is one action, or an array that cannot have a value for each row."""
    if isinstance(given, list | tuple | np.ndarray):
        return getattr(given, "ndim", 1) > 0 and len(given) != steps
    return isinstance(given, str | Real)


def _is_function(given: object) -> bool:
    is_other = isinstance(given, type | BasePolicy) or is_model(given) or is_frozen(given)
    return callable(given) and not is_other


def _from_columns(given: object, log: "Log | ShardedLog") -> BasePolicy | None:
    if not isinstance(log, Log):
        return sharded_targets.columns_on_shards(given, log)
    policy = from_columns(given, log)
    return policy and as_table(policy, log)


def _from_function(given: Any, log: "Log | ShardedLog") -> BasePolicy:
    if not isinstance(log, Log):
        return sharded_targets.function_on_shards(given, log)
    return as_table(from_function(given, log)[0], log)


def _from_row_arrays(given: object, log: "Log | ShardedLog") -> BasePolicy | None:
    rows = log if isinstance(log, Log) else sharded_targets.outline_for(given, log)
    policy = None if rows is None else from_row_arrays(given, rows)
    return None if rows is None or policy is None else as_table(policy, rows)


def named_policy(info: LogInfo, name: str) -> object:
    """Return the policy of that name in the log's environment."""
    # Only our own ids are made: a foreign one could import any module that a file names.
    if info.environment not in ENVIRONMENTS or info.environment_keywords is None:
        raise OpegymError(
            f"Unknown policy {name!r}. This log names no environment with policies of its own, so "
            "give 'uniform' or the policy itself."
        )
    return named_for(info, gym.make(info.environment, **info.environment_keywords), name)
