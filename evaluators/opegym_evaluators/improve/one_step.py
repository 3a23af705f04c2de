"""A better policy for a one-step log with features, learned from doubly robust scores."""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.tree import (
    Choice,
    Leaf,
    Node,
    TreePolicy,
    first_allowed,
    rules_of,
)
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.improve.budget import (
    Plan,
    best_mixture,
    certain_if_close,
    plan_of,
    priced_plans,
)
from opegym_evaluators.improve.models import model_policy
from opegym_evaluators.improve.scores import Scores, fit_scores
from opegym_evaluators.improve.settings import Settings
from opegym_evaluators.improve.trees import (
    best_tree,
    ranking_after,
    with_leaves,
    with_next_choices,
)
from opegym_evaluators.options import Options

_HALVINGS, _FIRST_PRICE = 8, 0.25


def learn_from_scores(data: Batch, options: Options, settings: Settings) -> LearnedPolicy:
    """Return a tree, or the policy that follows the user's model."""
    schema = Schema.of(data.info)
    scores = fit_scores(data, options, settings.largest_shares(schema))
    if settings.model is not None:
        return model_policy(scores, settings.model, options.seed)
    root = _tree_within_budget(scores, settings.depth)
    leaves = [
        Leaf(tuple(Choice(c, tuple(scores.actions[list(r)].tolist())) for c, r in leaf.choices))
        for _, leaf, _ in rules_of(root, None, np.arange(0))
    ]
    return TreePolicy(schema, with_leaves(root, leaves), obeys_masks=scores.allowed is not None)


def budget_in_words(policy: LearnedPolicy, data: Batch, settings: Settings) -> str:
    """Return what share of the held-out `sample` gets each action that has a budget, if any does."""
    if settings.budget is None:
        return ""
    budget, labels = settings.largest_shares(policy.schema), policy.schema.action_labels
    blocks = Estimand(data, policy, Options()).target.probability_blocks()
    shares = np.sum([data.weights[rows] @ chances for rows, chances in blocks], axis=0)
    each = [
        f"{shares[a] / data.episodes:.1%} get {labels[a]!r}, whose budget is {budget[a]:.1%}"
        for a in np.flatnonzero(budget < 1)
    ]
    return f"Of the scored episodes, {'; '.join(each)}." if each else ""


def _tree_within_budget(scores: Scores, depth: int) -> Node:
    every_row = np.arange(len(scores.weight))

    def respond(prices: FloatArray) -> Plan[Node]:
        tree = with_next_choices(best_tree(scores, prices, depth), scores, prices)
        action = np.empty_like(every_row)
        for _, leaf, rows in rules_of(tree, scores.features, every_row):
            action[rows] = first_allowed(leaf.choices[0].ranking, scores.allowed, rows)
        return plan_of(tree, action, every_row, scores.robust, scores.weight)

    plans = priced_plans(respond, scores.budget, _HALVINGS, _FIRST_PRICE)
    if plans[0].fits(scores.budget):
        return plans[0].way
    trees = dict.fromkeys(plan.way for plan in plans)
    mixed = max((_shared_out(tree, scores) for tree in trees), key=lambda plan: plan.value)
    return (certain_if_close(plans, mixed.value, scores.budget) or mixed).way


def _shared_out(tree: Node, scores: Scores) -> Plan[Node]:
    """Keep the tree's questions, and share the budget out among its leaves."""
    actions, free = range(len(scores.actions)), np.zeros(len(scores.actions))

    def taking(first: int, rows: IntArray) -> Plan[tuple[int, ...]]:
        ranking = tuple(ranking_after(first, scores, free, rows))
        action = first_allowed(ranking, scores.allowed, rows)
        return plan_of(ranking, action, rows, scores.robust, scores.weight)

    rules = rules_of(tree, scores.features, np.arange(len(scores.weight)))
    mixture = best_mixture(
        [[taking(a, rule.rows) for a in actions] for rule in rules], scores.budget
    )
    leaves = [Leaf(tuple(Choice(*each) for each in choices)) for choices in mixture.way]
    return Plan(with_leaves(tree, leaves), mixture.value, mixture.shares)
