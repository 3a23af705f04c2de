"""From a method's answer to an `Estimate`: its interval, last checks and verdict."""

import math
from dataclasses import dataclass

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators import intervals
from opegym_evaluators.estimate import Estimate, Interval, Notice, Verdict
from opegym_evaluators.merging import folded
from opegym_evaluators.methods import METHODS, NEED_MEMORY
from opegym_evaluators.question import Answer, Question

_FEWEST_EPISODES = 20
_EXPLODED_WEIGHT = 100


@dataclass(frozen=True)
class Result:
    """An estimate, and the answer behind it, whose influence terms can pair it with another."""

    estimate: Estimate
    answer: Answer


def run_method(question: Question, method: str) -> Result:
    if method in NEED_MEMORY or question.options.interval == "bootstrap":
        _ = question.log  # Refuses shards before any is read.
    _ = question.declared_rewards
    return question.once(method, lambda _: judge(question, method, METHODS[method](question)))


def judge(question: Question, method: str, answer: Answer) -> Result:
    if answer.influence is not None:
        answer.influence = folded(answer.influence)
    interval = _within_possible(question, answer, _interval(question, method, answer))
    evidence, episodes = question.evidence, question.evidence.episodes
    if episodes < _FEWEST_EPISODES:
        advice = f"Collect at least {_FEWEST_EPISODES - episodes} more."
        answer.warnings.append(
            Notice(
                "few-episodes", f"{episodes} episodes are too few to judge an interval by. {advice}"
            )
        )
    if question.options.learned and method not in ("adaptive", "certified"):
        answer.warnings.append(
            Notice(
                "learned-target",
                "The target was trained on this log, which flatters it. Use 'adaptive', or other episodes.",
            )
        )
    if question.target.policy.description:
        answer.assumptions.append(question.target.policy.description)
    verdict: Verdict = "doubtful" if any(w.serious for w in answer.warnings) else "supported"
    counts = {"episodes": episodes, "steps": evidence.steps}
    if unfinished := episodes - evidence.finished:
        counts["unfinished_episodes"] = unfinished
    estimate = Estimate(
        value=float(answer.value),
        interval=Interval(float(interval.low), float(interval.high)),
        method=method,
        verdict="unidentified" if math.isnan(answer.value) else verdict,
        level=question.options.level,
        warnings=tuple(answer.warnings),
        assumptions=tuple(dict.fromkeys(answer.assumptions)),
        diagnostics=counts | answer.diagnostics,
    )
    return Result(estimate, answer)


def _interval(question: Question, method: str, answer: Answer) -> Interval:
    if answer.interval is not None:
        return answer.interval
    assert answer.influence is not None
    level, possible = question.options.level, question.possible_returns
    half_width = intervals.margin(answer.influence[: answer.blocks], level, answer.extra_variance)
    answer.diagnostics["standard_error"] = math.sqrt(
        answer.influence @ answer.influence + answer.extra_variance
    )
    least, most = question.evidence.observed_rewards
    if half_width <= 1e-9 * max(abs(answer.value), possible.width) or (least == most == 0):
        answer.interval = _without_variation(question, answer)
        return answer.interval
    if question.options.interval == "bootstrap":
        low, high = intervals.percentile_interval(_resampled_values(question, method), level)
        return Interval(low - answer.slack[0], high + answer.slack[1])
    below, above = intervals.lean(answer.influence, half_width, level)
    return intervals.around(
        answer.value, half_width, (below + answer.slack[0], above + answer.slack[1])
    )


def _without_variation(question: Question, answer: Answer) -> Interval:
    """Allow for an outcome too rare to have shown up: a zero-width interval is a false claim."""
    possible = question.possible_returns
    if possible.width == 0:
        answer.warnings.append(
            Notice(
                "no-variation",
                "Every reward is the same, so nothing shows how much they could vary. Declare "
                "reward_range=, or collect more episodes.",
            )
        )
        return Interval(-math.inf, math.inf)
    size = answer.diagnostics.get("effective_sample_size", question.evidence.episodes)
    rare = min(1.0, math.log(2 / (1 - question.options.level)) / max(size, 1))
    answer.assumptions += question.range_assumptions()
    below, above = rare * (answer.value - possible.low), rare * (possible.high - answer.value)
    return intervals.around(answer.value, 0, (below + answer.slack[0], above + answer.slack[1]))


def _resampled_values(question: Question, method: str) -> FloatArray:
    """Refit everything on resampled episodes, so that normalised weights are normalised anew."""
    log, options = question.log, question.options
    rng = np.random.default_rng(options.seed)
    if options.fit is not None:
        raise OpegymError("The bootstrap refits the model, so it cannot use a given fit.")
    values = []
    for _ in range(options.resamples):
        sample = question.evidence.resampled(rng.integers(len(log), size=len(log)))
        try:
            values.append(METHODS[method](Question(sample, question.target.policy, options)).value)
        except NotApplicableError:
            values.append(math.nan)
    if np.isnan(values).mean() > (1 - options.level) / 2:
        return np.array(question.possible_returns).repeat(options.resamples)
    return np.array(values)[~np.isnan(values)]


def _within_possible(question: Question, answer: Answer, interval: Interval) -> Interval:
    """Cut the interval to the returns that are possible, and doubt a value far outside them."""
    possible = question.possible_returns
    if possible.width == 0 or answer.proven:
        return interval
    nearest = min(max(answer.value, possible.low), possible.high)
    rounding = 1e-9 * possible.width
    if abs(answer.value - nearest) > rounding:
        exploded = answer.diagnostics.get("largest_weight", 0) > _EXPLODED_WEIGHT
        kept = " The nearest possible value is shown." if exploded else ""
        answer.warnings.append(
            Notice(
                "impossible-value",
                f"The formula gives {answer.value:.6g}, outside the possible returns {possible}."
                f"{kept} Try another method, or collect more episodes.",
            )
        )
        if not exploded:
            return interval
        answer.diagnostics["formula_value"], answer.value = answer.value, nearest
        answer.assumptions += question.range_assumptions()
        return possible
    cut = Interval(*(min(max(end, possible.low), possible.high) for end in interval))
    if cut != interval:
        answer.assumptions += question.range_assumptions()
    if cut.width == 0:
        return possible
    return (
        cut
        if math.isnan(nearest)
        else Interval(min(cut.low, answer.value), max(cut.high, answer.value))
    )
