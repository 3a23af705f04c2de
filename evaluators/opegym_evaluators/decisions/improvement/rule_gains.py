"""What each rule of a tree gains on the logger, from rows that did not choose it."""

from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.errors import OpegymError
from opegym_evaluators.checks.tails import check_tail
from opegym_evaluators.decisions.gain import Evaluator, held_together, refused, shared_level
from opegym_evaluators.decisions.grouping import Grouping
from opegym_evaluators.decisions.groups import evaluate_groups, of_policy
from opegym_evaluators.decisions.shrinking import of_part
from opegym_evaluators.fits.censoring import fit_weights
from opegym_evaluators.fits.propensities import fit_propensities
from opegym_evaluators.fits.q_functions import fit_q_function
from opegym_evaluators.fits.weights import log_weights, plain_weights
from opegym_evaluators.intervals.student import student_interval
from opegym_evaluators.results import Estimate, Result, Score
from opegym_evaluators.results.estimate import Group
from opegym_evaluators.sample import Question, effective_count, margin, mean_and_influence

# A rule with less than these gets an evaluation of its own, whose checks say what it lacks.
_PLENTY_OF_UNITS, _PLENTY_OF_CARRIERS = 100, 20
_MEAN_WEIGHT_LEVEL = 0.999
_POLICY = "policy"


def gains_by_rule(
    question: Question, rules: dict[str, IntArray], evaluator: Evaluator
) -> dict[str, Group[Estimate]]:
    """Return each rule's share, value and gain. All their intervals hold together."""
    level, weights = question.options.level, question.sample.weights
    strict = shared_level(level, 2 * len(rules))
    whole = _plain_result(question, evaluator)
    found = {}
    for name, rows in rules.items():
        share = float(weights[rows].sum() / weights.sum())
        if not len(rows):
            nothing = refused("No held-out row falls under this rule.", level)
            found[name] = Group(share, nothing, nothing)
        elif whole and (scores := _from_shared_fits(question, rows)):
            estimates = (_estimate(score, whole.estimate, strict) for score in scores)
            found[name] = Group(share, *(held_together(each, level) for each in estimates))
        else:
            # One group alone has two intervals, each of which then comes at the strict level.
            options = replace(question.options, level=shared_level(level, len(rules)))
            alone = {_POLICY: question.with_options(options)}
            groups = evaluate_groups(alone, Grouping("rule", {name: rows}), evaluator)
            own = of_policy(groups, _POLICY)[name]
            found[name] = Group(share, *(replace(e, level=level) for e in (own.value, own.gain)))
    return found


def _plain_result(question: Question, evaluator: Evaluator) -> Result | None:
    """Return the whole policy's result, if it is doubly robust and no check has more to say."""
    try:
        result = evaluator.evaluate(question, evaluator.method)
    except OpegymError:
        return None
    estimate, score = result.estimate, result.score
    robust = estimate.method in ("dr", "wdr") and question.options.interval == "influence"
    plain = not any(score.allowance) and not score.bounds and not score.extra_variance
    return result if robust and plain and estimate.verdict == "supported" else None


def _from_shared_fits(question: Question, rows: IntArray) -> tuple[Score, Score] | None:
    """Return the value and the gain on some rows, if these are plenty for Student's interval."""
    sample, options = question.sample, question.options
    inside = np.zeros(sample.steps)
    inside[rows] = 1
    members = inside * sample.members

    def mean(weighted: FloatArray) -> Score:
        terms = sample.units.terms
        return Score(*mean_and_influence(terms(inside * weighted), terms(members)))

    importance = plain_weights(log_weights(question, fit_propensities(question), options.clip))
    total = mean(importance)
    assert total.influence is not None
    if effective_count(sample.units.terms(inside * importance)) < _PLENTY_OF_UNITS:
        return None
    if abs(total.value - 1) > margin(total.influence, _MEAN_WEIGHT_LEVEL) + 1e-6:
        return None

    q, v = fit_q_function(question).on_rows(question)
    residual = question.log.reward - q
    target = members * v + importance * residual
    # With no outcome pending, this is the weighted reward itself.
    logger = members * q + fit_weights(sample, options) * residual
    scores = mean(target), mean(logger - target if options.minimize else target - logger)
    return scores if all(_is_well_spread(question, score) for score in scores) else None


def _is_well_spread(question: Question, score: Score) -> bool:
    assert score.influence is not None
    tail = check_tail(question, score)
    light_tail = tail.outcome == "passed" and not any(tail.allowance)
    return light_tail and effective_count(score.influence**2) >= _PLENTY_OF_CARRIERS


def _estimate(score: Score, whole: Estimate, level: float) -> Estimate:
    interval = student_interval(score, level)
    own = replace(whole, value=score.value, interval=interval, level=level, diagnostics={})
    return replace(own, precision=whole.precision and of_part(whole.precision, score, level))
