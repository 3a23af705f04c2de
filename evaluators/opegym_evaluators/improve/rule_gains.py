"""What each rule of a tree gains on the logger, from rows that did not choose it."""

from dataclasses import dataclass, replace

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.errors import OpegymError
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.questions import Features
from opegym_core.policies.learned.tree import TreePolicy, rules_of
from opegym_evaluators.data import Estimand, effective_count, margin, mean_and_influence
from opegym_evaluators.decisions.gain import (
    ValueAndGain,
    held_together,
    refused,
    shared_level,
)
from opegym_evaluators.decisions.grouping import Grouping
from opegym_evaluators.decisions.groups import evaluate_groups
from opegym_evaluators.evaluation import Method, evaluate
from opegym_evaluators.inference.infer import student_interval, with_reach
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.propensities import fit_propensities
from opegym_evaluators.nuisance.q_functions import fit_q_function
from opegym_evaluators.nuisance.weights import log_weights, plain_weights
from opegym_evaluators.premises.tails import check_tail
from opegym_evaluators.results import Estimate, Score
from opegym_evaluators.running import Result

# A rule with less than these gets an evaluation of its own, whose checks say what it lacks.
_PLENTY_OF_UNITS, _PLENTY_OF_CARRIERS = 100, 20
_MEAN_WEIGHT_LEVEL = 0.999
_POLICY = "policy"


@dataclass(frozen=True)
class ScoredRule:
    """One rule of a tree, and how it does on the episodes that played no part in learning it.

    Attributes
    ----------
    condition, action : str
        Which rows the rule is for, and what it does there, as the policy prints them.
    share : float
        The weighted share of those episodes that meet the condition.
    value, gain : Estimate
        The policy's value there, and its improvement on the logger.
    """

    condition: str
    action: str
    share: float
    value: Estimate
    gain: Estimate


def gains_of_rules(policy: LearnedPolicy, held_out: Estimand, method: Method) -> list[ScoredRule]:
    """Return a tree's rules in order. All their intervals hold together. Other policies have none."""
    if not isinstance(policy, TreePolicy):
        return []
    features, weights = Features(policy.schema, held_out.log.observation), held_out.data.weights
    rules = list(rules_of(policy.root, features, np.arange(len(features))))
    whole = _plain_result(held_out, method)
    found = []
    for (condition, action), rule in zip(policy.to_pandas().to_numpy(), rules, strict=True):
        share = float(weights[rule.rows].sum() / weights.sum())
        value, gain = _on_rows(held_out, rule.rows, len(rules), whole, method)
        found.append(ScoredRule(condition, action, share, value, gain))
    return found


def _on_rows(
    estimand: Estimand, rows: IntArray, rules: int, whole: Result | None, method: Method
) -> ValueAndGain:
    """Return the value and the gain on the rows of one of so many `rules`."""
    level = estimand.options.level
    if not len(rows):
        nothing = refused("No held-out row falls under this rule.", level)
        return ValueAndGain(nothing, nothing)
    if whole and (scores := _from_shared_fits(estimand, rows)):
        estimates = (_estimate(x, whole.estimate, shared_level(level, 2 * rules)) for x in scores)
        return ValueAndGain(*(held_together(each, level) for each in estimates))
    # One group alone has two intervals, which share its level again.
    options = replace(estimand.options, level=shared_level(level, rules))
    alone = {_POLICY: estimand.with_options(options)}
    (own,) = evaluate_groups(
        alone, Grouping("rule", {"rule": lambda log: log[rows]}), method
    ).values()
    return ValueAndGain(*(replace(each[_POLICY], level=level) for each in (own.value, own.gain)))


def _plain_result(estimand: Estimand, method: Method) -> Result | None:
    """Return the whole policy's result, if it is doubly robust and no check has more to say."""
    try:
        result = evaluate(estimand, method)
    except OpegymError:
        return None
    estimate, score = result.estimate, result.score
    robust = result.estimator.doubly_robust and estimand.options.interval == "influence"
    plain = (
        not any(map(any, score.biases.values())) and not score.bounds and not score.extra_variance
    )
    return result if robust and plain and estimate.verdict == "supported" else None


def _from_shared_fits(estimand: Estimand, rows: IntArray) -> tuple[Score, Score] | None:
    """Return the value and the gain on some rows, if these are plenty for Student's interval."""
    data, options = estimand.data, estimand.options
    inside = np.zeros(data.steps)
    inside[rows] = 1
    members = inside * data.analysis_weights

    def mean(weighted: FloatArray) -> Score:
        terms = data.clusters.sums
        return Score(*mean_and_influence(terms(inside * weighted), terms(members)))

    importance = plain_weights(log_weights(estimand, fit_propensities(estimand), options.clip))
    total = mean(importance)
    assert total.influence is not None
    if effective_count(data.clusters.sums(inside * importance)) < _PLENTY_OF_UNITS:
        return None
    if abs(total.value - 1) > margin(total.influence, _MEAN_WEIGHT_LEVEL) + 1e-6:
        return None

    q, v = fit_q_function(estimand).on_rows(estimand)
    residual = estimand.log.reward - q
    target = members * v + importance * residual
    # With no outcome pending, this is the weighted reward itself.
    logger = members * q + fit_weights(data, options) * residual
    scores = mean(target), mean(logger - target if options.minimize else target - logger)
    return scores if all(_is_well_spread(estimand, score) for score in scores) else None


def _is_well_spread(estimand: Estimand, score: Score) -> bool:
    assert score.influence is not None
    tail = check_tail(estimand, score)
    light_tail = tail.outcome == "passed" and not any(tail.bias_bound)
    return light_tail and effective_count(score.influence**2) >= _PLENTY_OF_CARRIERS


def _estimate(score: Score, whole: Estimate, level: float) -> Estimate:
    interval = student_interval(score, level)
    own = replace(whole, value=score.value, interval=interval, level=level, diagnostics={})
    return replace(
        own, precision=whole.precision and with_reach(whole.precision, score, interval, level)
    )
