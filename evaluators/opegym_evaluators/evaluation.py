"""One evaluation: choose a method, estimate, test the premises, infer, and give the verdict."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from opegym_core.errors import NotApplicableError, OpegymError, unknown
from opegym_evaluators.auto.choice import choose
from opegym_evaluators.auto.table import Plan, method_of_fit, plan
from opegym_evaluators.data import Estimand, cached
from opegym_evaluators.data.history import as_option, in_words, recalling
from opegym_evaluators.data.shifted import ONLY_DOUBLY_ROBUST
from opegym_evaluators.estimators.base import Estimator, Nuisances, Result
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.estimators.recalling import Recalling
from opegym_evaluators.estimators.smoothing import allowing_for_smoothing
from opegym_evaluators.estimators.weighted import WDR, reaching
from opegym_evaluators.inference.dependence import allowing_for_folds
from opegym_evaluators.inference.infer import (
    Inference,
    check_tail,
    infer,
    precision_of,
)
from opegym_evaluators.inference.resampling import jackknife
from opegym_evaluators.nuisance import own_models
from opegym_evaluators.nuisance.propensities import propensity_source
from opegym_evaluators.nuisance.shifted_logger import with_fitted_logger
from opegym_evaluators.options import History, Options
from opegym_evaluators.premises.completeness import check_completeness
from opegym_evaluators.premises.environment import check_environment
from opegym_evaluators.premises.hidden_state import WHOLE_STATE
from opegym_evaluators.premises.independence import check_independence
from opegym_evaluators.premises.premise import Premise, check_premises
from opegym_evaluators.premises.target import check_target
from opegym_evaluators.premises.unused_columns import check_encoder, check_unused_columns
from opegym_evaluators.results import (
    Check,
    Estimate,
    Finding,
    Interval,
    Notice,
    Score,
    most_telling,
    untested,
    unused_options,
    verdict_of,
)
from opegym_evaluators.results.score import standard_error

AUTO = "auto"
#: A name, an estimator, or the plan that "auto" made for a larger log.
Method = str | Estimator | Plan
T = TypeVar("T")
_READ_BY_ALL = frozenset(
    {
        "gamma",
        "level",
        "seed",
        "reward_range",
        "learned",
        "minimize",
        "history",
        "scheduler",
        "workers",
    }
)
#: Any check of a group settles it.
_ALWAYS_AT_STAKE = (
    ("logger-saw-more", "wrong-propensities", "poor-fit", "too-few-states"),
    ("no-overlap", "low-sample-size", "weak-proxy"),
)


def evaluate(estimand: Estimand, method: Method) -> Result:
    """Return the result of the method, or of the one that the log's checks point to."""
    method = resolved(method, estimand.options)
    key = (evaluate, id(method))
    if key not in estimand.cache:
        if isinstance(method, Estimator):
            result = run(estimand, method)
        else:
            candidates = method if isinstance(method, Plan) else plan(estimand)
            result = choose(estimand, candidates, partial(run, estimand, keep_possible=True))
        # Holding the estimand in its own cache would keep the log in memory until a collection.
        estimand.cache[key] = method, {k: x for k, x in vars(result).items() if k != "estimand"}
    return Result(estimand=estimand, **estimand.cache[key][1])


def resolved(method: Method, options: Options) -> Method:
    """Return the estimator that a name stands for. "auto" stays, unless a `fit` settles it."""
    if isinstance(method, Estimator | Plan):
        return method
    if isinstance(method, type) and issubclass(method, Estimator):
        raise OpegymError(f"method must be an instance: write {method.__name__}().")
    if not isinstance(method, str) or method not in (AUTO, *METHODS):
        raise unknown("method", method, [AUTO, *METHODS])
    if method != AUTO:
        return METHODS[method]
    return AUTO if options.fit is None else method_of_fit(options.fit)


def run(estimand: Estimand, estimator: Estimator, *, keep_possible: bool = False) -> Result:
    """Return an estimator's result. It sees only its own options, and each premise is tested."""
    history = estimand.options.history
    if history is None and isinstance(estimator, Recalling):
        found = estimator.search(
            estimand, partial(_with_history, estimand, estimator.method, keep_possible)
        )
    else:
        method = estimator.method if isinstance(estimator, Recalling) else estimator
        found = _with_history(estimand, method, keep_possible, history or ())
    return replace(found, estimand=estimand, estimator=estimator)


def _with_history(
    estimand: Estimand, method: Estimator, keep_possible: bool, history: History
) -> Result:
    if not history:
        return _run(estimand, method, keep_possible)
    found = _run(recalling(estimand, history), method, keep_possible)
    said, estimate = f"The state is the observation, with {in_words(history)}.", found.estimate
    assumptions = (said, *(x for x in estimate.assumptions if x != WHOLE_STATE))
    diagnostics = {**estimate.diagnostics, "history": as_option(history)}
    estimate = replace(estimate, assumptions=assumptions, diagnostics=diagnostics)
    return replace(found, estimate=estimate, history=history)


def _run(estimand: Estimand, estimator: Estimator, keep_possible: bool) -> Result:
    if estimand.is_shift and estimator.off_policy:
        if not (estimator.doubly_robust and Premise.KNOWN_PROPENSITIES in estimator.premises):
            raise NotApplicableError(ONLY_DOUBLY_ROBUST)
        estimand = with_fitted_logger(estimand)
    method = estimator.specialised(estimand)
    unread = _unread(method, estimand.options)
    asked = method.restated(_without_options(estimand, unread) if unread else estimand)
    key = (run, id(estimator))  # A user's estimator need not be hashable. The entry keeps it alive.
    if key not in asked.cache:
        asked.cache[key] = estimator, *_assess(asked, method)
    _, score, findings = asked.cache[key]
    found = infer(asked, score, findings, partial(_value, method), keep_possible=keep_possible)
    estimate = _conclude(asked, method, found, [*findings, *found.findings], unread)
    return Result(estimate, found.score, estimand, estimator, estimator, unread=unread)


@cached
def _without_options(estimand: Estimand, names: frozenset[str]) -> Estimand:
    return estimand.with_options(estimand.options.without(names))


def _assess(estimand: Estimand, method: Estimator) -> tuple[Score, list[Finding]]:
    """Return the method's score, and what its checks find."""
    data, nuisances = estimand.data.whole, Nuisances(estimand)
    if data.summary.pending == data.steps:
        raise NotApplicableError(
            f"Every value of {data.info.outcome!r} in these episodes is pending"
            f"{' or has the weight 0' * data.is_weighted}, so nothing is known yet."
        )
    score = _score(method, nuisances)
    _require_all(method.premises, Premise, "premises")
    premises = {*method.premises, *nuisances.premises}
    weighs_for_drop_out = nuisances.weighs_for_drop_out
    if Premise.OVERLAP in premises and estimand.target.kernel is not None:
        score = allowing_for_smoothing(nuisances, score, partial(_score, method))
    if Premise.KNOWN_PROPENSITIES in premises and (
        nuisances.has_q_alone or not method.doubly_robust
    ):
        score = _allowing_for_fits(nuisances, score)
    if _rests_on_subsample(estimand, premises) and not method.on_subsample:
        # A fault that the subsample could not show, or its models' error, does not shrink beyond it.
        score = score.inflated(math.sqrt(data.steps / estimand.data.steps))
    score = allowing_for_folds(estimand, score, lambda x: _score(method, nuisances.for_estimand(x)))
    findings = list(check_premises(premises, estimand, score))
    findings += map(
        _as_finding, _require_all(method.check(data, nuisances, score), Check, "What check returns")
    )
    if score.influence is not None and not score.bounds:
        findings.append(check_tail(estimand, score))
    allows_for_drop_out = method.allows_for_drop_out or method.gives_bounds or weighs_for_drop_out
    findings += check_independence(estimand, score)
    skips_unfinished = method.skips_unfinished or Premise.OVERLAP in premises
    findings += check_completeness(estimand, score, allows_for_drop_out, skips_unfinished)
    if method.off_policy:
        if not method.allows_for_confounding:
            findings += check_unused_columns(estimand, Premise.KNOWN_PROPENSITIES in premises)
        weights_alone = premises == {Premise.KNOWN_PROPENSITIES, Premise.OVERLAP}
        findings += check_encoder(estimand, weights_alone or method.tests_its_state)
        findings += check_environment(estimand, score)
        findings += check_target(estimand, score, method.allows_learned_target)
    return score, findings


def _score(method: Estimator, nuisances: Nuisances) -> Score:
    """Return the method's score, with influence terms unless it has bounds."""
    estimand, data = nuisances.estimand, nuisances.estimand.data
    score = _checked(method.estimate(data.whole, nuisances), estimand, method)
    if score.influence is None and not score.bounds:
        influence = jackknife(estimand, partial(_value, method))
        score = replace(
            score, influence=influence, inflation=math.sqrt(data.whole.steps / data.steps)
        )
    elif not method.on_subsample:
        return score
    # Its terms come from the subsample, which may lack the rare, large rewards of the whole.
    return replace(score, influence=(score * data.whole.unseen_spread).influence)


def _unread(method: Estimator, options: Options) -> frozenset[str]:
    read = _READ_BY_ALL | set(method.options)
    if not method.gives_bounds:
        read |= {"interval", "resamples"} if options.interval == "bootstrap" else {"interval"}
    return options.given - read


def _value(method: Estimator, estimand: Estimand) -> float:
    return method.estimate(estimand.data.whole, Nuisances(estimand)).value


def _checked(score: object, estimand: Estimand, method: Estimator) -> Score:
    """Return what a method gave, or raise if that is no score."""
    who, terms = type(method).__name__, estimand.data.clusters.term_count
    if not isinstance(score, Score):
        raise OpegymError(f"{who}.estimate must return a Score; found {type(score).__name__}.")
    if score.influence is not None and (
        np.ndim(score.influence) != 1 or len(score.influence) > terms
    ):
        raise OpegymError(
            f"{who} gave influence of shape {np.shape(score.influence)} for {terms:,} independent "
            "terms. Take it from data.mean, or leave it out."
        )
    _require_all(score.assumes, str, "assumes")
    if not isinstance(score.bias_bounds, Mapping):
        raise OpegymError('bias_bounds must be a dict, such as {"clipping": (below, above)}.')
    influence = None if score.influence is None else np.asarray(score.influence, dtype=np.float64)
    return replace(
        score, value=float(score.value), influence=influence, assumes=tuple(score.assumes)
    )


def _require_all(given: object, kind: type[T], what: str) -> list[T]:
    """Return a collection's items, or raise if it is none or holds anything else."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [None]
    if not all(isinstance(item, kind) for item in items):
        raise OpegymError(f"{what} must be a list or tuple of {kind.__name__}; found {given!r}.")
    return cast(list[T], items)


def _rests_on_subsample(estimand: Estimand, premises: set[Premise]) -> bool:
    """Return whether an estimate from all the shards needs more than their recorded propensities."""
    data = estimand.data
    if not data.is_partial:
        return False
    tested_on_subsample = premises - {Premise.OVERLAP}
    if tested_on_subsample and propensity_source(estimand) == "recorded":
        tested_on_subsample -= {Premise.KNOWN_PROPENSITIES}
    return bool(tested_on_subsample) or data.is_censored


def _allowing_for_fits(nuisances: Nuisances, score: Score) -> Score:
    """Return the score, reaching `wdr`: a fitted model's error moves it at first order, and not `wdr`."""
    estimand = nuisances.estimand
    fitted = propensity_source(estimand) == "fitted" or nuisances.has_q
    if fitted or estimand.data.is_censored:
        # Drop-out alone does not keep weights from a target that no Q-function can follow.
        with suppress(*() if fitted else (NotApplicableError,)):
            robust = WDR.estimate(estimand.data.whole, Nuisances(estimand))
            return reaching(score, robust, take_noise=nuisances.has_q_alone)
    return score


def _as_finding(check: Check) -> Finding:
    if isinstance(check, Finding):
        return check
    if check.outcome not in ("passed", "failed", "untested"):
        raise OpegymError(
            f"An outcome is 'passed', 'failed' or 'untested'; found {check.outcome!r}."
        )
    warning = None if check.outcome == "passed" else Notice(check.name, check.reason)
    return Finding(check.name, check.outcome, check.statistic, check.reason, warning)


def _conclude(
    estimand: Estimand,
    method: Estimator,
    found: Inference,
    every: list[Finding],
    unread: frozenset[str],
) -> Estimate:
    """Return the estimate, with its verdict."""
    name, score, policy = method.name or type(method).__name__, found.score, estimand.target.policy
    if method.off_policy and not method.gives_bounds:
        every += _omitted({finding.name for finding in every})
    findings = sorted(most_telling(every), key=lambda finding: finding.bound is None)
    warnings = [*(finding.warning for finding in findings if finding.warning), *score.notes]
    warnings += unused_options(name, unread)
    warnings += [Notice(*note, serious=False) for note in policy.notes]
    assumptions = [*score.assumes, *(text for finding in every for text in finding.assumes)]
    assumptions += own_models.assumptions(estimand.options) if estimand.options.has_models else ()
    assumptions += filter(None, [_of_subsample(estimand, method), policy.description])
    checks = tuple(finding.check for finding in findings if finding.testable)
    return Estimate(
        value=float(found.value),
        interval=Interval(float(found.interval.low), float(found.interval.high)),
        method=name,
        verdict=verdict_of(found.value, checks),
        level=estimand.options.level,
        warnings=tuple(warnings),
        assumptions=tuple(dict.fromkeys(assumptions)),
        diagnostics=_diagnostics(estimand, score, every),
        checks=checks,
        precision=precision_of(estimand, found, findings),
    )


def _of_subsample(estimand: Estimand, method: Estimator) -> str | None:
    data = estimand.data
    if not data.is_partial:
        return None
    work = "The estimate was made" if method.on_subsample else "Any model was fitted"
    return f"{work}, and most checks ran, on a random {data.steps:,} of {data.whole.steps:,} steps."


def _omitted(made: set[str]) -> list[Finding]:
    """Return an untested check of confounding or of overlap, for a method that made none."""
    reason = "List Premise.OVERLAP, and Premise.KNOWN_PROPENSITIES or Premise.NO_CONFOUNDING."
    return [untested(names[0], reason) for names in _ALWAYS_AT_STAKE if made.isdisjoint(names)]


def _diagnostics(estimand: Estimand, score: Score, findings: list[Finding]) -> dict[str, Any]:
    data = estimand.data.whole
    diagnostics: dict[str, Any] = {"episodes": data.episodes, "steps": data.steps}
    if unfinished := data.episodes - data.summary.finished:
        diagnostics["unfinished_episodes"] = unfinished
    if estimand.data.is_partial:
        diagnostics["fitted_steps"] = estimand.data.steps
    diagnostics |= score.diagnostics
    for finding in findings:
        diagnostics |= finding.diagnostics
    if (error := standard_error(score)) is not None:
        diagnostics["standard_error"] = error
    return diagnostics
