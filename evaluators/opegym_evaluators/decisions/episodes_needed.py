"""How many episodes like the log's a wanted width, or a decision, would take."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

from scipy.special import ndtri

from opegym_core.errors import OpegymError, number
from opegym_evaluators.data import CLEARLY
from opegym_evaluators.results import BiasBound, Estimate, Interval, around, short
from opegym_evaluators.results.formatting import labelled, plain
from opegym_evaluators.results.score import Gap, Precision, Verdict

Status = Literal["enough", "more", "never", "unknown"]
_MOST_SHOWN = 5
_MOST_GROWTH = 1e12
_FAR = 30  # The prediction is measured up to about ten times the log, and called rough past this.
_FEWEST_UNITS = 30
_MUCH_UNSEEN = 1 / 3  # As a share of the width.
_TRUE_PROPENSITIES = "Record the probabilities that the logger really used."
_WHOLE_STATE = "Log what the logger acted on, or its true propensities."
#: The failed checks that more episodes only confirm, and what would help instead.
_LASTING_FAULTS = {
    "wrong-propensities": _TRUE_PROPENSITIES,
    "contradicted-propensities": _TRUE_PROPENSITIES,
    "logger-saw-more": _WHOLE_STATE,
    "hidden-state": _WHOLE_STATE,
    "target-saw-more": "Log what the target acts on.",
}
_LASTING_BIAS = {
    "no-overlap": "The target takes actions where the logger never does. Let the logger try them.",
    "poor-fit": "The hidden-state model misses a pattern. Log a better reading of the state.",
    "empty-bound": f"Hidden state leaves only a bound. {_WHOLE_STATE}",
}


@dataclass(frozen=True, repr=False)
class EpisodesNeeded:
    """The answer of `episodes_needed`, whose docstring describes the fields."""

    status: Status
    goal: str
    verdict: Verdict
    episodes: int | None = None
    more: int | None = None
    units: int | None = None
    least_width: float | None = None
    explore: tuple[Gap, ...] = ()
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that is valid JSON."""
        return dict(plain(self), explore=[plain(gap._asdict()) for gap in self.explore])

    def headline(self) -> str:
        mark = "doubtful: " * (self.verdict == "doubtful")
        if self.status == "never":
            return f"{mark}No number of episodes like these would give {self.goal}."
        if self.episodes is None:
            return f"{mark}This result cannot tell how many episodes would give {self.goal}."
        count = f"{self.episodes:,} episodes"
        count += "" if self.units is None else f" from {self.units:,} people"
        if self.status == "enough":
            return f"{mark}The log already gives {self.goal}: {count} are enough."
        return (
            f"{mark}About {count} in all, or {self.more:,} more episodes, would give {self.goal}."
        )

    def __str__(self) -> str:
        details = [("note", note) for note in self.notes]
        details += [("explore", _described(gap)) for gap in self.explore[:_MOST_SHOWN]]
        if len(self.explore) > _MOST_SHOWN:
            details.append(("explore", "and others, of which `explore` lists the largest"))
        return "\n".join([self.headline(), *labelled(details)])

    __repr__ = __str__


def _described(gap: Gap) -> str:
    place = "" if gap.observation is None else f" at {gap.observation!r}"
    habit = "never takes it there" if gap.lasting else "seldom takes it there"
    return (
        f"action {gap.action!r}{place}: the target needs it {gap.steps:.2g} times an episode, "
        f"and the logger {habit}"
    )


def episodes_needed(
    result: Estimate, width: float | None, threshold: float | None, power: float
) -> EpisodesNeeded:
    """Return the answer for a `width`, or else for an interval that excludes the `threshold`."""
    _check(result, width, threshold, power)
    line, precision = threshold or 0.0, result.precision
    if width is not None:
        goal, reached = f"an interval of width {width:g}", result.interval.width <= width
    else:
        goal, reached = f"an interval that excludes {line:g}", line not in result.interval
    answer = EpisodesNeeded("unknown", goal, result.verdict, notes=_doubts(result))
    if precision is None:
        return _noted(answer, "It does not come from a method's run on a log.")
    answer = replace(answer, explore=precision.gaps)
    if faults := _lasting_faults(result):
        return replace(answer, status="never", goal=f"{goal}, and a value to trust", notes=faults)
    if "no-overlap" in precision.lasting and math.isinf(result.interval.width):
        advice = "Or declare reward_range=, which bounds what they could earn."
        return _noted(replace(answer, status="never"), f"{_LASTING_BIAS['no-overlap']} {advice}")
    if reached and (width is None or not precision.predictable or not result.interval.width):
        return _counted(answer, precision, 1.0, reached)
    if not precision.predictable:
        advice = "Let the logger try the actions below" if precision.gaps else "Collect more"
        return _noted(
            answer, f"Its interval does not show how it would shrink. {advice}, and ask again."
        )

    def excess(growth: float) -> float:
        interval = _predicted(result.interval, precision, growth)
        if width is not None:
            return interval.width - width
        clearance = interval.low - line if precision.centre > line else line - interval.high
        return float(ndtri(power)) * precision.standard_error / math.sqrt(growth) - clearance

    least = sum(map(sum, precision.lasting.values()))
    answer = replace(answer, least_width=float(min(least, result.interval.width)))
    scored = precision.scored_share * (precision.units or precision.episodes)
    fewest = min(_FEWEST_UNITS / scored, 1.0)
    growth = _first_growth(excess, *((fewest, 1.0) if reached else (1.0, _MOST_GROWTH)))
    if growth is None and not reached:
        return _never(answer, precision)
    if width is None:
        answer = _noted(
            answer,
            f"That has a chance of {100 * power:g}% if the truth is {short(precision.centre)}, as "
            f"estimated. It may lie anywhere in {result.interval}, and half as far from {line:g} "
            "takes about four times as many. Fix the number in advance: stopping as soon as an "
            "interval decides makes it wrong more often.",
        )
    return _counted(answer, precision, growth or 1.0, reached)


def _check(result: object, width: float | None, threshold: float | None, power: float) -> None:
    if not isinstance(result, Estimate):
        raise OpegymError(
            "Expected an Estimate, as from evaluate or from a comparison's gain(name) or "
            f"difference(a, b); found {type(result).__name__}."
        )
    check_goal(width, threshold)
    if not 0.5 <= number("power", power) < 1:
        raise OpegymError(f"power must be at least 0.5 and below 1, such as 0.8; found {power!r}.")


def check_goal(width: float | None, threshold: float | None, prefix: str = "") -> None:
    """`prefix` makes the names those of the command line's flags."""
    if width is not None and threshold is not None:
        raise OpegymError(f"Give {prefix}width or {prefix}threshold, and not both.")
    if width is not None and number(f"{prefix}width", width) <= 0:
        raise OpegymError(f"{prefix}width must be above 0; found {width!r}.")
    if threshold is not None:
        number(f"{prefix}threshold", threshold)


def _predicted(now: Interval, precision: Precision, growth: float) -> Interval:
    """Return a longer log's interval. An end that was cut stays until the interval shrinks past it."""
    uncut, (low, high) = _uncut(precision, 1), _uncut(precision, growth)
    rounding = 1e-6 * uncut.width
    return Interval(
        max(low, now.low) if uncut.low < now.low - rounding else low,
        min(high, now.high) if uncut.high > now.high + rounding else high,
    )


def _uncut(precision: Precision, growth: float) -> Interval:
    """Return the interval of a log that is `growth` times as long, if the centre stays."""
    shrunk = precision.noise.times(growth**-0.5).plus(precision.small_sample.times(1 / growth))
    return around(precision.centre, 0, reduce(BiasBound.plus, precision.lasting.values(), shrunk))


def _first_growth(excess: Callable[[float], float], least: float, most: float) -> float | None:
    """Return the least growth in a range at which a falling `excess` is gone, if there is one."""
    if excess(least) < 0:
        return least
    if not excess(most) < 0:
        return None
    from scipy.optimize import brentq

    return math.exp(brentq(lambda x: excess(math.exp(x)), math.log(least), math.log(most)))


def _counted(
    answer: EpisodesNeeded, precision: Precision, growth: float, reached: bool
) -> EpisodesNeeded:
    episodes = max(math.ceil(growth * precision.episodes), 0 if reached else precision.episodes + 1)
    answer = replace(
        answer,
        status="enough" if reached else "more",
        episodes=episodes,
        more=max(episodes - precision.episodes, 0),
        units=precision.units and math.ceil(growth * precision.units),
    )
    if precision.scored_share < 1:
        answer = _noted(
            answer,
            "That is the whole log for improve, which scores on a part of it. On another log it "
            "may learn another policy.",
        )
    if reached:
        return answer
    if precision.units is not None:
        answer = _noted(answer, "The episodes must come from new people, with as many each as now.")
    return replace(answer, notes=(*answer.notes, *_reasons_to_ask_again(precision, growth)))


def _reasons_to_ask_again(precision: Precision, growth: float) -> Iterator[str]:
    if precision.learner:
        yield (
            "The logger learns, so this is rough: it takes the later episodes to explore as the "
            "logged ones did on average. A fixed logger that explores may need far fewer."
        )
    if precision.in_blocks:
        yield "This method's width varies from log to log, so the number is rough. Ask again on the way."
    if sum(precision.small_sample) > _MUCH_UNSEEN * _uncut(precision, 1).width:
        yield "Much of the width allows for outcomes too rare to have shown up, so the number is rough."
    if growth > _FAR:
        yield "That is far beyond this log, so ask again on the way."


def _never(answer: EpisodesNeeded, precision: Precision) -> EpisodesNeeded:
    if not precision.lasting:
        reason = "The estimate is too near the threshold, or the width too small, for any real log."
        return _noted(replace(answer, status="never"), reason)
    bias = "The method's own bias does not shrink. Try another method, or other options."
    causes = dict.fromkeys(_LASTING_BIAS.get(cause, bias) for cause in precision.lasting)
    floor = f"A width of about {short(answer.least_width or 0)} would stay."
    return _noted(replace(answer, status="never"), " ".join([floor, *causes]))


def _lasting_faults(result: Estimate) -> tuple[str, ...]:
    """Return a note on each fault that more episodes only confirm. A bound allows for its own."""
    if result.verdict != "doubtful":
        return ()
    failed = (
        check.name
        for check in result.checks
        if check.outcome == "failed"
        and check.name in _LASTING_FAULTS
        and not (check.name == "hidden-state" and (check.statistic or 0) >= CLEARLY)
    )
    return tuple(
        f"The check for {name} failed, so more episodes would only narrow the interval around a "
        f"value that may be wrong. {_LASTING_FAULTS[name]}"
        for name in dict.fromkeys(failed)
    )


def _doubts(result: Estimate) -> tuple[str, ...]:
    if result.verdict != "doubtful":
        return ()
    names = dict.fromkeys(check.name for check in result.checks if check.outcome != "passed")
    return (
        f"The result is doubtful ({', '.join(names)}), and so is this answer. A narrower interval "
        "need not be a right one.",
    )


def _noted(answer: EpisodesNeeded, note: str) -> EpisodesNeeded:
    return replace(answer, notes=(*answer.notes, note))
