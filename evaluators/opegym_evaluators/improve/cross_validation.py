"""The policies that were learned without each fold, as one target on the whole log."""

import copy
from collections.abc import Sequence
from functools import partial

import numpy as np

from opegym_core.arrays import IntArray
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import is_slate
from opegym_core.policies.base import BasePolicy, Folded, Policy, standing_for
from opegym_core.policies.choices import ActionDistribution, Choices, FixedDoses, OfLoggedAction
from opegym_core.policies.columns import ByRow, as_table, by_row, row_policy
from opegym_core.policies.readings import answer
from opegym_core.policies.replay import replay
from opegym_core.policies.tables import ConstantPolicy
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.data.estimand import Partwise
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.estimators.weighted import Weighted
from opegym_evaluators.evaluation import Method
from opegym_evaluators.improve.splitting import Split
from opegym_evaluators.options import Options

_REFUSED = {
    "fit": "A fit has seen the whole log, and would flatter the result.",
    "learned": "A policy is always scored on episodes that it was not learned from.",
}


def folds_for(data: Dataset, options: Options, method: Method, caller: str) -> int:
    """Return how many folds the method can score together, or raise for an option that is dishonest."""
    for name in sorted(options.given & _REFUSED.keys()):
        raise OpegymError(f"{caller} takes no {name}=. {_REFUSED[name]}")
    return options.folds if scores_folds(data, method) else 1


def scores_folds(data: Dataset, method: Method) -> bool:
    """Return whether the method can score a target that differs by fold.

    That is known only on the log's rows. It serves weights, and any method for one step that needs
    no table. A model of whole episodes needs a single policy.
    """
    needs_one_policy = data.longest > 1 or any(method is each for each in METHODS.values())
    by_row = isinstance(method, Weighted) or not needs_one_policy
    return by_row and not is_slate(data.info.action_space)


def held_out_target(policies: Sequence[BasePolicy], split: Split, data: Dataset) -> BasePolicy:
    """Return the target that follows each fold's policy on that fold's episodes."""
    if split.folds == 1:
        alone = copy.copy(policies[0])
        alone.predates_log, alone.provenance = True, None
        return alone
    if data.subsample.is_partial:
        return Partwise(partial(_on_rows, policies, split))
    return as_table(_on_rows(policies, split, data.subsample.log), data.subsample.log)


def scored_alike(baseline: Estimand | None, target: Estimand) -> Estimand | None:
    """Return the baseline on the target's episodes, and by row if only that serves the target.

    The two then share their models, whose errors cancel in the gain.
    """
    if baseline is None:
        return None
    policy, data = baseline.policy, target.data
    if target.policy.folded and baseline.has_tables and not (target.has_tables or data.is_partial):
        each, reads_step = _distributions([policy], [(np.arange(data.steps), data.log)], data.log)
        policy = standing_for(row_policy(ByRow(each, data.log, (), reads_step), data.log), policy)
        policy.predates_log |= isinstance(baseline.policy, ConstantPolicy)
    return Estimand(data, policy, target.options)


def _on_rows(policies: Sequence[BasePolicy], split: Split, log: Log) -> BasePolicy:
    fold = split.fold_of(log)
    parts = [(log.rows_of(np.flatnonzero(fold == k)), log[fold == k]) for k in range(split.folds)]
    own, reads_step = _distributions(policies, parts, log)
    rotated, _ = _distributions([*policies[1:], policies[0]], parts, log)
    target, other = (
        row_policy(ByRow(each, log, reads_step=reads_step), log, split.description)
        for each in (own, rotated)
    )
    agree = all(map(np.array_equal, own, rotated))  # type: ignore[call-overload]
    target.folded, target.predates_log = Folded(split.folds, other, agree), True
    target.doubts = tuple(dict.fromkeys(doubt for each in policies for doubt in each.doubts))
    return target


def _distributions(
    policies: Sequence[BasePolicy], parts: Sequence[tuple[IntArray, Log]], log: Log
) -> tuple[ActionDistribution, bool]:
    """Return what each policy does on the rows of its part, and whether any may follow the step."""
    rows, answers, actions, kinds, reads_step = [], [], [], set(), False
    for given, (places, part) in zip(policies, parts, strict=True):
        if not len(part):
            continue
        policy = given.read(part) if isinstance(given, Partwise) else given
        kinds.add((isinstance(policy, Policy), getattr(policy, "deterministic", False)))
        source = by_row(policy)
        reads_step |= source.reads_step if source else getattr(policy, "uses_step", False)
        for some, situations in replay(policy, part, dense=True):
            found = answer(policy, situations)
            if isinstance(policy, Policy):  # Of many actions, most have no chance.
                row, action = np.nonzero(found)
                some, found = some[row], found[row, action]
                actions.append(spaces.from_index(log.info.action_space, action))
            rows.append(places[some])
            answers.append(found)
    if len(kinds) > 1:
        raise OpegymError("train must return the same kind of policy for every fold.")
    (has_rows, deterministic), row = kinds.pop(), np.concatenate(rows)
    order = np.argsort(row, kind="stable")
    found, reads_step = np.concatenate(answers)[order], reads_step and log.steps > len(log)
    if has_rows:
        counts = np.bincount(row).tolist()
        return Choices.listed(counts, np.concatenate(actions)[order], found), reads_step
    return FixedDoses(found) if deterministic else OfLoggedAction(log.action, found), reads_step
