"""A question's importance weights, from recorded, counted or fitted propensities."""

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators import coverage, validity
from opegym_evaluators.classical.weights import log_weights, plain_weights
from opegym_evaluators.evidence import Evidence
from opegym_evaluators.question import Answer, Question

_NEVER = 0.01  # A fitted propensity below this stands for an action that the logger avoids.


def propensity_source(question: Question) -> str:
    """By default, recorded propensities are used if the log has believable ones."""
    options, evidence = question.options, question.evidence
    require_finished(evidence)
    if options.propensity == "recorded" and evidence.census.known_propensities < evidence.steps:
        raise NotApplicableError(
            "The log lacks a propensity on some or all steps. Name their column with "
            "read_log(..., propensity=), or use propensity='estimated'."
        )
    by_default = options.propensity is None and options.propensity_model is None
    if options.propensity == "recorded" or (by_default and evidence.has_true_propensities):
        return "recorded"
    if evidence.discrete and options.propensity_model is None:
        _ = evidence.visits
        return "counted"
    _ = evidence.log  # A classifier needs all the rows.
    return "fitted"


def require_finished(evidence: Evidence) -> None:
    if not evidence.finished:
        raise NotApplicableError(
            "No episode in the log has finished, so there is no whole return to weigh. Mark "
            "endings as terminated or truncated, declare horizon=, or use the method 'model'."
        )


def _fitted_chances(question: Question) -> FloatArray:
    from opegym_evaluators.features.propensities import fitted_chances  # Loads scikit-learn.

    return fitted_chances(question.evidence, question.options)


def propensities(part: Question, source: str) -> FloatArray:
    """Return each row's propensity. Counted ones are frequencies among finished episodes."""
    log = part.log
    if source == "recorded":
        assert log.propensity is not None
        return log.propensity
    if source == "fitted":
        chances = _fitted_chances(part)
        return chances[np.arange(log.steps), spaces.to_index(log.info.action_space, log.action)]
    return frequencies(part.evidence, part.evidence.visits.finished_rows)


def frequencies(part: Evidence, counts: FloatArray) -> FloatArray:
    """Return each row's action's share of its situation, given a count for each of the visits."""
    situation = part.visits.situation
    return np.where(counts > 0, ratio(counts, totals(situation, counts, 0)[situation]), 1.0)[
        part.visit
    ]


def weigh(part: Question, source: str) -> FloatArray:
    """Return each row's log-weight. Unfinished episodes weigh nothing."""

    def logs(_: Question) -> FloatArray:
        found = log_weights(part.log, part.target.taken / propensities(part, source))
        if part.options.clip is not None:
            np.minimum(found, np.log(part.options.clip), out=found)
        found[~part.log.finished[part.log.episode]] = -np.inf
        return found

    return part.once(("weights", source), logs)


def counting_influence(evidence: Evidence, downstream: FloatArray) -> FloatArray:
    """Return the influence through counted frequencies, from the terms that each of the visits scales.

    Counting removes the noise of the logger's own draws, so without this intervals are too wide.
    """
    situation, counts = evidence.visits.situation, evidence.visits.finished_rows
    usual = ratio(totals(situation, downstream, 0), totals(situation, counts, 0))[situation]
    return evidence.total(_summed_over_finished, usual - ratio(downstream, counts))


def _summed_over_finished(part: Evidence, by_visit: FloatArray) -> FloatArray:
    return part.folded(
        np.add.reduceat(by_visit[part.visit], part.log.first_rows) * part.log.finished
    )


def vouch(question: Question, source: str, answer: Answer) -> None:
    """Add the assumptions and checks that these propensities bring."""
    answer.diagnostics["propensities"] = "recorded" if source == "recorded" else "estimated"
    if source == "recorded":
        answer.warnings += filter(None, [question.evidence.propensity_problem])
        answer.assumptions.append(validity.TRUE_PROPENSITIES)
        return
    if source == "counted":
        answer.assumptions.append(
            "The logger's probabilities are its frequencies by step and observation."
        )
    else:
        from opegym_evaluators.features.propensities import miscalibration

        answer.assumptions.append(
            "The logger's probabilities are estimated by a classifier on the observation."
        )
        action = spaces.to_index(question.log.info.action_space, question.log.action)
        answer.warnings += filter(None, [miscalibration(_fitted_chances(question), action)])
    validity.require_no_confounding(question, answer)
    validity.require_fixed_logger(question, answer)


def uncovered_share(question: Question, source: str) -> float:
    """Return the share of the target's episodes that reach an action the logger never takes."""
    evidence = question.evidence
    if evidence.info.action_space.counts is None:
        return 0.0
    _ = evidence.discrete and evidence.visits
    return min(question.total(_uncovered, source) / evidence.finished, 1.0)


def _uncovered(part: Question, source: str) -> float:
    log, target, evidence = part.log, part.target, part.evidence
    off_log = np.zeros(log.steps)
    if source == "recorded" and evidence.census.propensities == (1, 1):
        off_log = 1 - target.taken
    elif source == "fitted":
        off_log = (target.chances * (_fitted_chances(part) < _NEVER)).sum(axis=1)
    elif evidence.discrete:
        visits, actions = evidence.visits, evidence.numbering.actions
        for group in (visits.state, visits.situation):
            times, seen = totals(group, visits.rows, 0), np.unique(group * actions + visits.action)
            for rows, chances in target.probability_blocks():
                place = group[evidence.visit[rows], None]
                tried = np.isin(place * actions + np.arange(actions), seen)
                shunned = ~tried & coverage.is_shunned(times[place], chances)
                off_log[rows] = np.maximum(off_log[rows], (chances * shunned).sum(axis=1))
    before = np.roll(plain_weights(weigh(part, source)), 1)
    before[log.first_rows] = log.finished
    return float(before @ off_log)
