"""One result less another as an `Estimate`, and a policy's gain on the logger or a baseline."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from opegym_core.cores import in_turn, on_cores
from opegym_core.errors import OpegymError
from opegym_core.policies.columns import by_row
from opegym_core.policies.tables import ConstantPolicy, TablePolicy
from opegym_evaluators.auto.table import Plan
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.decisions.difference import (
    ANYTHING,
    difference,
    precision_of_difference,
    ratio_interval,
)
from opegym_evaluators.estimators.base import Result
from opegym_evaluators.estimators.logger import LOGGERS_MEAN
from opegym_evaluators.evaluation import Method, evaluate, run
from opegym_evaluators.options import Options
from opegym_evaluators.premises.drift import logger_adapts
from opegym_evaluators.results import Estimate, Notice, Verdict

LOGGER, BASELINE = "logger", "baseline"
NO_LOGGER = "No episode is finished, so the logger has no value to compare with."
AVERAGED_LOGGER = "The logger's value is its average over the evaluated episodes, not its latest."
T = TypeVar("T")
_VERDICTS: tuple[Verdict, ...] = ("supported", "doubtful", "unidentified")


class ValueAndGain(NamedTuple):
    value: Estimate
    gain: Estimate


def values_and_gains(
    asked: Mapping[str, Estimand], method: Method, baseline: Estimand | None = None
) -> dict[str, ValueAndGain]:
    """Return each target's value, and its gain on the `baseline` or else on the logger.

    The baseline's policy is valued in the targets' dataset. A refusal is a result here, and no error.
    """
    reference, found = None, {}
    first = next(iter(asked.values()))
    if baseline is not None and (baseline.data, baseline.options) != (first.data, first.options):
        baseline = Estimand(first.data, baseline.policy, first.options)
    for name, result in for_each_policy(_result_or_refusal, asked, method).items():
        value, estimand, level = None, asked[name], asked[name].options.level
        try:
            if isinstance(result, str):
                raise OpegymError(result)
            value = result.estimate
            if reference is None:
                reference = evaluate(baseline, method) if baseline else loggers_value(estimand)
            if reference is None:
                raise OpegymError(NO_LOGGER)
            sides = [(name, result), (BASELINE if baseline else LOGGER, reference)]
            gain = estimated_difference(sides[::-1] if estimand.options.minimize else sides, level)
        except OpegymError as refusal:
            gain = refused(str(refusal), level)
        found[name] = ValueAndGain(value or gain, gain)
    return found


def _result_or_refusal(estimand: Estimand, method: Method) -> Result | str:
    try:
        return evaluate(estimand, method)
    except OpegymError as refusal:
        return str(refusal)


def for_each_policy(
    work: Callable[[Estimand, Method], T], asked: Mapping[str, Estimand], method: Method
) -> dict[str, T]:
    """Return `work` for each target, from all cores unless it would call the user's own code."""
    shares = (
        len(asked) > 2 and isinstance(method, str | Plan) and all(map(_is_data, asked.values()))
    )
    each = on_cores if shares else in_turn
    found = each(lambda estimand: work(estimand, method), asked.values(), "Evaluating policies")
    return dict(zip(asked, found, strict=True))


def _is_data(estimand: Estimand) -> bool:
    """Return whether the target and the options are mere arrays, and the log is in memory."""
    policy, options = estimand.policy, estimand.options
    is_array = isinstance(policy, TablePolicy | ConstantPolicy) or by_row(policy) is not None
    has_code = options.has_models or callable(options.q) or options.fit is not None
    return is_array and not has_code and estimand.data.whole is estimand.data


def asked_of(
    data: Dataset, estimands: Mapping[str, Estimand], options: Options
) -> dict[str, Estimand]:
    """Return the same targets in another dataset."""
    return {name: Estimand(data, x.policy, options) for name, x in estimands.items()}


def refused(reason: str, level: float) -> Estimate:
    """Return the result of an estimand that no method could take."""
    return Estimate(
        math.nan, ANYTHING, "none", "unidentified", level, (Notice("untested", reason),)
    )


def held_together(estimate: Estimate, level: float, family: int) -> Estimate:
    """Return the estimate at the level of its `family` of intervals, with its own as a figure."""
    diagnostics = {**estimate.diagnostics, "level_of_this_interval": estimate.level}
    return replace(estimate, level=level, family=family, diagnostics=diagnostics)


def estimated_difference(sides: Sequence[tuple[str, Result]], level: float) -> Estimate:
    """Return the first named result less the second, with the worse of their verdicts."""
    names, (a, b) = zip(*sides, strict=True)
    found, both = difference(a, b, level), (a.estimate, b.estimate)
    assumptions = (*a.estimate.assumptions, *b.estimate.assumptions, *found.score.assumes)
    return Estimate(
        value=found.value,
        interval=found.interval,
        method=" - ".join(dict.fromkeys(e.method for e in both)),
        verdict=worse_verdict(a, b),
        level=level,
        warnings=tuple(dict.fromkeys(w for e in both for w in e.warnings)),
        assumptions=tuple(dict.fromkeys(assumptions)),
        checks=tuple(
            replace(check, reason=f"{name}: {check.reason}")
            for name, estimate in zip(names, both, strict=True)
            for check in estimate.checks
        ),
        precision=precision_of_difference(a, b, found, level),
    )


def estimated_ratio(sides: Sequence[tuple[str, Result]], level: float) -> Estimate:
    """Return the first named result over the second. It is unidentified if the second may be 0."""
    (_, a), (name, b) = sides
    if (interval := ratio_interval(a, b, level)) == ANYTHING:
        return refused(f"The value of {name!r} may be 0, so a ratio to it has no bounds.", level)
    found, value = estimated_difference(sides, level), a.estimate.value / b.estimate.value
    method = found.method.replace(" - ", " / ")
    return replace(found, value=value, interval=interval, method=method, precision=None)


def worse_verdict(a: Result, b: Result) -> Verdict:
    return max(a.estimate.verdict, b.estimate.verdict, key=_VERDICTS.index)


def is_real(gain: Estimate) -> bool:
    return gain.verdict == "supported" and gain.interval.low > 0


def loggers_value(asked: Estimand) -> Result | None:
    """Return the logger's mean return, which takes none of the targets' options or assumptions."""
    if not asked.data.whole.summary.finished:
        return None
    shared = ("gamma", "level", "seed", "reward_range", "dropout_model")
    options = Options(**{name: getattr(asked.options, name) for name in shared})
    result = run(asked.with_options(options), LOGGERS_MEAN)
    assumptions = (AVERAGED_LOGGER,) if logger_adapts(asked.data) else ()
    return replace(result, estimate=replace(result.estimate, assumptions=assumptions))
