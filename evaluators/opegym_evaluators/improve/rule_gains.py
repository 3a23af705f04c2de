"""What each rule of a tree gains. The rows that meet a rule are a group."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np

from opegym_core.arrays import IntArray
from opegym_core.data.log import Log
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.learned.tree import TreePolicy
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.decisions.gain import refused
from opegym_evaluators.decisions.groups import Grouping, evaluate_groups, of_policy
from opegym_evaluators.evaluation import Method
from opegym_evaluators.results import Estimate
from opegym_evaluators.results.estimate import Group


@dataclass(frozen=True)
class ScoredRule:
    """One rule of a tree, and what the held-out episodes show of the rows that it is for.

    Attributes
    ----------
    condition, action : str
        Which rows the rule is for, and what it does there, as the policy prints them.
    share : float
        The weighted share of those episodes that meet the condition.
    value, gain : Estimate
        The value there, and the improvement on the baseline. With folds, these are of the folds'
        policies, which may have other rules.
    """

    condition: str
    action: str
    share: float
    value: Estimate
    gain: Estimate


def gains_of_rules(
    tree: BasePolicy | None, held_out: Estimand, method: Method, baseline: Estimand | None
) -> list[ScoredRule]:
    """Return a tree's rules in order. All their intervals hold together. Other policies have none."""
    if not isinstance(tree, TreePolicy):
        return []
    met = np.unique(np.concatenate(held_out.data.whole.sum(_rules_met, tree))).tolist()
    selections: dict[Hashable, Callable[[Log], Log]] = {n: partial(_under, tree, n) for n in met}
    name = "the policy"
    groups = of_policy(
        evaluate_groups({name: held_out}, Grouping("rule", selections), method, baseline), name
    )
    nothing = refused("No held-out row falls under this rule.", held_out.options.level)
    return [
        ScoredRule(condition, action, **vars(groups.get(number, Group(0.0, nothing, nothing))))
        for number, (condition, action) in enumerate(tree.to_pandas().to_numpy())
    ]


def _rules_met(batch: Batch, tree: TreePolicy) -> list[IntArray]:
    return [np.unique(tree.apply(batch.log.observation))]


def _under(tree: TreePolicy, rule: int, log: Log) -> Log:
    return log[tree.apply(log.observation) == rule] if len(log) else log
