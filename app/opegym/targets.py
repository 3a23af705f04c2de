"""From whatever a user gives as the target of an evaluation to a core policy."""

import copy
from typing import TYPE_CHECKING

import gymnasium as gym

from opegym_agents.resolve import named_for, resolve
from opegym_core.data.log import Log, LogInfo
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import number_in
from opegym_core.policies.base import BasePolicy, described
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.masks import limited_by_masks
from opegym_core.policies.named_columns import from_columns
from opegym_core.policies.row_arrays import from_row_arrays
from opegym_core.policies.rules import from_function
from opegym_envs import ENVIRONMENTS

if TYPE_CHECKING:
    from opegym_core.files.shards import ShardedLog


def target_policy(log: "Log | ShardedLog", given: object) -> BasePolicy:
    """Return the core policy for anything that `evaluate` accepts."""
    if not isinstance(log, Log):
        return _for_shards(log, given)
    for read in (from_columns, from_row_arrays, from_function):
        if (policy := read(given, log)) is not None:
            return limited_by_masks(policy, log)
    policy = _without_rows(given, log.info, log)
    if isinstance(policy, LearnedPolicy):
        policy = policy._noting(log.info.observation_space.decode(log.observation))
    return limited_by_masks(policy, log)


def _for_shards(log: "ShardedLog", given: object) -> BasePolicy:
    from opegym.sharded_targets import cross_section, from_shards

    if not log.parts:
        return _without_rows(given, log.info, None)
    if (policy := from_shards(given, log)) is not None:
        return policy
    policy = _without_rows(given, log.info, None)
    if isinstance(policy, LearnedPolicy):
        rows = cross_section(log)
        policy = policy._noting(log.info.observation_space.decode(rows.observation))
        return limited_by_masks(policy, log.parts[0].load())  # It obeys any log's masks.
    return policy


def _without_rows(given: object, info: LogInfo, log: Log | None) -> BasePolicy:
    """Return the policy for a form that says what to do for any observation."""
    is_name = isinstance(given, str) and given != "uniform" and number_in(given) is None
    if not is_name or info.environment not in ENVIRONMENTS:
        return resolve(given, info, log)
    named = named_policy(info, str(given))
    policy = copy.copy(resolve(named, info, log))  # The environment may share its own.
    remark = policy.description if isinstance(named, BasePolicy) else ""
    return described(policy, f"The target is the environment's policy {given!r}. {remark}".strip())


def named_policy(info: LogInfo, name: str) -> object:
    # Only our own ids are made: a foreign one could import any module that a file names.
    if info.environment not in ENVIRONMENTS or info.environment_keywords is None:
        raise OpegymError(
            f"Unknown policy {name!r}. This log names no environment with policies of its own, so "
            "give 'uniform' or the policy itself."
        )
    return named_for(info, gym.make(info.environment, **info.environment_keywords), name)
