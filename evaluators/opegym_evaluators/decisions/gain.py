"""One result less another as an `Estimate`, and a policy's gain on the logger."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from opegym_core.errors import OpegymError
from opegym_core.progress import progress
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.decisions.auto import Runner
from opegym_evaluators.decisions.difference import Side, difference
from opegym_evaluators.decisions.rules import method_of_fit
from opegym_evaluators.estimators.logger import LOGGERS_MEAN
from opegym_evaluators.options import Options
from opegym_evaluators.premises.drift import logger_adapts
from opegym_evaluators.results import Estimate, Interval, Notice, Result, Verdict

LOGGER = "logger"
NO_LOGGER = "No episode is finished, so the logger has no value to compare with."
AVERAGED_LOGGER = "The logger's value is its average over the evaluated episodes, not its latest."
_VERDICTS: tuple[Verdict, ...] = ("supported", "doubtful", "unidentified")


@dataclass(frozen=True)
class Evaluator:
    """The method that the user asked for, and the runner's two ways to apply a method."""

    method: str
    evaluate: Callable[[Estimand, str], Result]
    run: Runner

    def without_fit(self, options: Options) -> "Evaluator":
        """A fit is of one log and outcome. On others its method makes a fit of its own."""
        if self.method != "auto" or options.fit is None:
            return self
        return replace(self, method=method_of_fit(options.fit))


class ValueAndGain(NamedTuple):
    value: Estimate
    gain: Estimate


def values_and_gains(
    estimands: Mapping[str, Estimand], data: Batch, options: Options, evaluator: Evaluator
) -> dict[str, ValueAndGain]:
    """Put the same targets to another sample. A refusal there is a result, and no error."""
    asked = {name: Estimand(data, q.target.policy, options) for name, q in estimands.items()}
    return values_and_gains_as_asked(asked, options.level, evaluator)


def values_and_gains_as_asked(
    asked: Mapping[str, Estimand], level: float, evaluator: Evaluator
) -> dict[str, ValueAndGain]:
    """Answer questions about one sample. They keep their fits, for the caller to use again."""
    run = evaluator.run
    logger: Side | None = None
    found = {}
    for name, estimand in progress(asked.items(), "Evaluating policies"):
        value = None
        try:
            result = evaluator.evaluate(estimand, evaluator.method)
            value = result.estimate
            logger = logger or logger_side(estimand, level, run)
            if logger is None:
                raise OpegymError(NO_LOGGER)
            gain = gain_on_logger(name, Side(estimand, result, level, run), logger, level)
        except OpegymError as refusal:
            gain = refused(str(refusal), level)
        found[name] = ValueAndGain(value or gain, gain)
    return found


def refused(reason: str, level: float) -> Estimate:
    """Return the result of a question that no method could take."""
    anything = Interval(-math.inf, math.inf)
    return Estimate(
        math.nan, anything, "none", "unidentified", level, (Notice("untested", reason),)
    )


def shared_level(level: float, intervals: int) -> float:
    """Return the level at which so many intervals hold together at `level` (Bonferroni)."""
    return 1 - (1 - level) / max(intervals, 1)


def held_together(estimate: Estimate, level: float) -> Estimate:
    """State the level at which a family of intervals holds, and keep this one's own as a figure."""
    diagnostics = {**estimate.diagnostics, "level_of_this_interval": estimate.level}
    return replace(estimate, level=level, diagnostics=diagnostics)


def gain_on_logger(name: str, side: Side, logger: Side, level: float) -> Estimate:
    """Estimate the improvement on the logger, so that positive is good."""
    if side.estimand.options.minimize:
        return estimated_difference((LOGGER, name), logger, side, level)
    return estimated_difference((name, LOGGER), side, logger, level)


def estimated_difference(names: tuple[str, str], a: Side, b: Side, level: float) -> Estimate:
    """Estimate the value of `a` less that of `b`, with the worse of their verdicts."""
    value, interval, precision, assumes = difference(a, b)
    both = (a.result.estimate, b.result.estimate)
    assumptions = (*both[0].assumptions, *both[1].assumptions, *assumes)
    return Estimate(
        value=value,
        interval=interval,
        method=" − ".join(dict.fromkeys(e.method for e in both)),
        verdict=worse_verdict(a, b),
        level=level,
        warnings=tuple(dict.fromkeys(w for e in both for w in e.warnings)),
        assumptions=tuple(dict.fromkeys(assumptions)),
        diagnostics={"level_of_this_pair": a.pair_level},
        checks=tuple(
            replace(check, reason=f"{name}: {check.reason}")
            for name, estimate in zip(names, both, strict=True)
            for check in estimate.checks
        ),
        precision=precision(),
    )


def worse_verdict(a: Side, b: Side) -> Verdict:
    return max(a.result.estimate.verdict, b.result.estimate.verdict, key=_VERDICTS.index)


def is_real(gain: Estimate) -> bool:
    return gain.verdict == "supported" and gain.interval.low > 0


def logger_side(asked: Estimand, pair_level: float, run: Runner) -> Side | None:
    """The logger's mean return takes none of the targets' options or assumptions."""
    if not asked.data.summary.finished:
        return None
    given = asked.options
    options = Options(given.gamma, given.level, given.seed, reward_range=given.reward_range)
    estimand = asked.with_options(options)
    result = run(estimand, LOGGERS_MEAN)
    assumptions = (AVERAGED_LOGGER,) if logger_adapts(estimand.data) else ()
    result = replace(result, estimate=replace(result.estimate, assumptions=assumptions))
    return Side(estimand, result, pair_level, run)
