"""Growing a tree on the scores, pruning what noise explains, and keeping it to a budget.

Until `tree_policy` returns, a leaf's actions are indices into `Scores.actions`.
"""

import math

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.policies.learned.base import NOTHING
from opegym_core.policies.learned.cap import Cap
from opegym_core.policies.learned.tree import (
    Among,
    Choice,
    Leaf,
    Node,
    Split,
    TreePolicy,
    first_allowed,
    rules_of,
)
from opegym_evaluators.data import mean_and_influence
from opegym_evaluators.improve.budget import (
    Limits,
    Plan,
    best_mixture,
    certain_if_close,
    priced_plans,
)
from opegym_evaluators.improve.scores import Scores
from opegym_evaluators.improve.tree_search import FEWEST_ROWS_A_LABEL, best_cut, best_split

_HALVINGS, _FIRST_PRICE = 8, 0.25
_FEWEST_ROWS_A_SIDE = 10
# Standard errors of evidence that a split needs. A search of the noisy scores finds more by chance.
_SMOOTH_EVIDENCE, _ROBUST_EVIDENCE = 2.0, 3.25
_LEAST_LEAD, _EVIDENCE_AGAINST_THE_MODEL = 0.25, 1.5


def tree_policy(scores: Scores, depth: int, cap: Cap | None = None) -> TreePolicy:
    """Return the best tree of at most this depth that keeps to the budget."""
    root = _tree_within_budget(scores, Limits.of(scores, cap), depth)
    leaves = [
        Leaf(tuple(Choice(c, tuple(scores.actions[list(r)].tolist())) for c, r in leaf.choices))
        for _, leaf, _ in rules_of(root, None, np.arange(0))
    ]
    schema, masked = scores.features.schema, scores.allowed is not None
    return TreePolicy(schema, with_leaves(root, leaves), obeys_masks=masked, cap=cap)


def _tree_within_budget(scores: Scores, limits: Limits, depth: int) -> Node:
    def respond(prices: FloatArray) -> Plan[Node]:
        charges = limits.charges(prices)
        tree = with_next_choices(best_tree(scores, charges, depth), scores, charges)
        action = np.empty(len(scores.weight), dtype=np.int64)
        for _, leaf, rows in rules_of(tree, scores.features, scores.rows):
            action[rows] = first_allowed(leaf.choices[0].ranking, scores.allowed, rows)
        return limits.plan(tree, action[scores.rows], scores.rows, scores.robust, scores.weight)

    plans = priced_plans(respond, limits.most, _HALVINGS, _FIRST_PRICE)
    if plans[0].fits(limits.most):
        return plans[0].way
    trees = dict.fromkeys(plan.way for plan in plans)
    mixed = max((_shared_out(tree, scores, limits) for tree in trees), key=lambda plan: plan.value)
    return (certain_if_close(plans, mixed.value, limits.most) or mixed).way


def _shared_out(tree: Node, scores: Scores, limits: Limits) -> Plan[Node]:
    """Return the tree with the same splits, and the budget shared out among its leaves."""
    actions = range(len(scores.actions))

    def taking(first: int, rows: IntArray) -> Plan[tuple[int, ...]]:
        ranking = tuple(ranking_after(first, scores, scores.smooth, rows))
        action = first_allowed(ranking, scores.allowed, rows)
        return limits.plan(ranking, action, rows, scores.robust, scores.weight)

    rules = rules_of(tree, scores.features, scores.rows)
    mixture = best_mixture([[taking(a, rule.rows) for a in actions] for rule in rules], limits.most)
    leaves = [Leaf(tuple(Choice(*each) for each in choices)) for choices in mixture.way]
    return Plan(with_leaves(tree, leaves), mixture.value, mixture.shares)


def best_tree(scores: Scores, charges: FloatArray, depth: int) -> Node:
    """Return the tree with the most score, less the charge for each action that it takes.

    The outcome model's predictions have far less noise than the doubly robust scores, and may be
    biased. So a tree is grown on each, and the first stands unless the scores clearly refute it.
    """
    rows = scores.rows
    judge = _Gains(scores, scores.robust - charges)
    smooth = _Gains(scores, scores.smooth - charges)
    modelled = smooth.pruned(smooth.grown(rows, depth), rows, judge, _SMOOTH_EVIDENCE)
    direct = judge.pruned(judge.grown(rows, depth), rows, judge, _ROBUST_EVIDENCE)
    needed = _EVIDENCE_AGAINST_THE_MODEL
    return direct if judge.beats(direct, modelled, rows, needed) else modelled


def with_next_choices(node: Node, scores: Scores, charges: FloatArray) -> Node:
    """Return the tree with the other actions ranked after each leaf's own, for the rows that forbid it."""
    leaves = [
        Leaf.taking(*ranking_after(_action(leaf), scores, scores.smooth - charges, rows))
        for _, leaf, rows in rules_of(node, scores.features, scores.rows)
    ]
    return with_leaves(node, leaves)


def ranking_after(first: int, scores: Scores, table: FloatArray, rows: IntArray) -> list[int]:
    """Return all actions from `first` on. Those that have a budget are nobody's early fallback."""
    if scores.allowed is not None and not scores.allowed[rows, first].all():
        rows = rows[~scores.allowed[rows, first]]
    worth = scores.weight[rows] @ table[rows]
    return [first, *(a for a in np.lexsort((-worth, -scores.budget)).tolist() if a != first)]


def with_leaves(node: Node, leaves: list[Leaf]) -> Node:
    """Return the tree with these leaves in order, and no split whose sides are alike."""
    remaining = iter(leaves)

    def rebuilt(node: Node) -> Node:
        if isinstance(node, Leaf):
            return next(remaining)
        yes, no = rebuilt(node.yes), rebuilt(node.no)
        return yes if yes == no else Split(node.test, yes, no)

    return rebuilt(node)


def _action(leaf: Leaf) -> int:
    return leaf.choices[0].ranking[0]


class _Gains:
    """One table of scores. Where an action is forbidden, it earns what the usual fallback does."""

    def __init__(self, scores: Scores, table: FloatArray) -> None:
        self._features, self._term, self._weight = scores.features, scores.term, scores.weight
        if scores.allowed is not None:
            rows = np.arange(len(table))
            usual = np.argsort(-scores.budget, kind="stable").tolist()
            fallback = first_allowed(usual, scores.allowed, rows)
            instead = np.where(fallback == NOTHING, 0, table[rows, fallback])
            table = np.where(scores.allowed, table, instead[:, None])
        self._gains = np.ascontiguousarray(table.T * scores.weight)

    def earned(self, node: Node, rows: IntArray) -> FloatArray:
        if isinstance(node, Leaf):
            return np.asarray(self._gains[_action(node), rows])
        holds, earned = node.test.holds(self._features, rows), np.empty(len(rows))
        earned[holds] = self.earned(node.yes, rows[holds])
        earned[~holds] = self.earned(node.no, rows[~holds])
        return earned

    def beats(self, node: Node, other: Node, rows: IntArray, standard_errors: float) -> bool:
        lead = np.bincount(self._term[rows], self.earned(node, rows) - self.earned(other, rows))
        return bool(lead.sum() > standard_errors * np.linalg.norm(lead))

    def tells_apart(self, node: Split, rows: IntArray, standard_errors: float) -> bool:
        """Return whether the first side's rules lead the second's by more on their own rows.

        That shows in fewer rows than it takes to show that each side is best on its own.
        """
        needed = standard_errors + self._luck_of_sorting(node, rows)
        edge = self.earned(node.yes, rows) - self.earned(node.no, rows)
        rows, edge = rows[edge != 0], edge[edge != 0]
        holds, weight = node.test.holds(self._features, rows), self._weight[rows]
        if min(holds.sum(), (~holds).sum()) < _FEWEST_ROWS_A_SIDE:
            return False
        contrast, influence = 0.0, np.zeros(len(rows))
        for side, sign in ((holds, 1), (~holds, -1)):
            mean, terms = mean_and_influence(edge[side], weight[side])
            contrast, influence[side] = contrast + sign * mean, sign * terms
        error = np.linalg.norm(np.bincount(self._term[rows], influence))
        return bool(contrast > needed * error)

    def _luck_of_sorting(self, node: Split, rows: IntArray) -> float:
        """Return the standard errors that k labels of pure noise gain on two, if sorted by sign.

        Their contrast is then about √(2 (k - 1) / π) standard errors.
        """
        if not isinstance(node.test, Among):
            return 0.0
        _, counts = np.unique(self._features.codes(node.test.column)[rows], return_counts=True)
        freedom = max(int((counts >= FEWEST_ROWS_A_LABEL).sum()) - 1, 1)
        return math.sqrt(2 / math.pi) * (math.sqrt(freedom) - 1)

    def _leaf(self, rows: IntArray) -> Leaf:
        return Leaf.taking(int(self._gains[:, rows].sum(axis=1).argmax()))

    def grown(self, rows: IntArray, depth: int) -> Node:
        if depth == 0 or len(rows) < 2 * _FEWEST_ROWS_A_SIDE or len(self._gains) == 1:
            return self._leaf(rows)
        test = best_split(self._features, rows, self._gains[:, rows], depth)
        if test is None:
            return self._leaf(rows)
        holds = test.holds(self._features, rows)
        yes, no = self.grown(rows[holds], depth - 1), self.grown(rows[~holds], depth - 1)
        return self._sharpened(Split(test, yes, no), rows)

    def _sharpened(self, node: Node, rows: IntArray) -> Node:
        """Return the tree with each cut moved from its bin's edge to its best, from the top down."""
        if isinstance(node, Leaf):
            return self._leaf(rows) if len(rows) else node
        test, yes, no = node
        test = best_cut(test, self._features, rows, self.earned(yes, rows) - self.earned(no, rows))
        holds = test.holds(self._features, rows)
        if isinstance(test, Among) and holds.any() and not holds.all():
            codes = self._features.codes(test.column)[rows[~holds]]
            others, counts = np.unique(codes, return_counts=True)
            # The shorter list is the one to print. Of equal ones, new labels join the majority.
            is_shorter = (len(others), (~holds).sum()) < (len(test.places), holds.sum())
            if is_shorter and counts.min() >= FEWEST_ROWS_A_LABEL:
                test, yes, no, holds = Among(test.column, tuple(others.tolist())), no, yes, ~holds
        return Split(test, self._sharpened(yes, rows[holds]), self._sharpened(no, rows[~holds]))

    def pruned(self, node: Node, rows: IntArray, judge: "_Gains", evidence: float) -> Node:
        return self._sharpened(self._cut_back(node, rows, judge, evidence), rows)

    def _cut_back(self, node: Node, rows: IntArray, judge: "_Gains", evidence: float) -> Node:
        """Return the tree with only splits whose sides differ, and for which nothing simpler would do."""
        if isinstance(node, Leaf):
            return node
        holds = node.test.holds(self._features, rows)
        yes = self._cut_back(node.yes, rows[holds], judge, evidence)
        no = self._cut_back(node.no, rows[~holds], judge, evidence)
        kept = Split(node.test, yes, no)
        simpler = max((self._leaf(rows), yes, no), key=lambda each: self.earned(each, rows).sum())
        if judge.beats(kept, simpler, rows, _LEAST_LEAD) and judge.tells_apart(
            kept, rows, evidence
        ):
            return kept
        return self._cut_back(simpler, rows, judge, evidence)
