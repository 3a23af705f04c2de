"""Many policies and the logger, from one set of fits, with paired intervals."""

import dataclasses
import html
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import totals
from opegym_core.errors import unknown
from opegym_evaluators import intervals
from opegym_evaluators.estimate import Estimate, Interval, Verdict, plain
from opegym_evaluators.evaluation import answer
from opegym_evaluators.judging import Result, judge, run_method
from opegym_evaluators.question import Answer, Question
from opegym_evaluators.returns import logged_returns

LOGGER = "logger"
_VERDICTS: tuple[Verdict, ...] = ("supported", "doubtful", "unidentified")


class Comparison:
    """`estimates` by name, with the logger's mean return as "logger", and their `ranking`.

    The intervals of all differences hold together at the stated level (Bonferroni). A difference
    is real if it is supported and excludes 0. `best` is really better than all others, `safe` lists
    the policies that are really better than the logger, and `deploy` is the first of those.
    """

    def __init__(self, questions: Mapping[str, Question], method: str) -> None:
        first = next(iter(questions.values()))
        self._questions = {**questions, LOGGER: first}
        self._results = {name: answer(question, method) for name, question in questions.items()}
        if first.evidence.finished:
            self._results[LOGGER] = _logger(first)
        self.level = first.options.level
        self._pair_level = 1 - (1 - self.level) / max(math.comb(len(self._results), 2), 1)
        self._stricter: dict[str, Interval] = {}
        self.estimates = {name: result.estimate for name, result in self._results.items()}
        values = {name: np.nan_to_num(e.value, nan=-np.inf) for name, e in self.estimates.items()}
        self.ranking = sorted(values, key=values.__getitem__, reverse=True)
        self._differences = {
            pair: self.difference(*pair) for pair in itertools.combinations(self.ranking, 2)
        }
        self.real_differences = [
            pair
            for pair, e in self._differences.items()
            if e.verdict == "supported" and e.interval.low > 0
        ]
        wins = [winner for winner, _ in self.real_differences]
        self.best = (
            self.ranking[0] if 0 < wins.count(self.ranking[0]) == len(self.ranking) - 1 else None
        )
        self.safe = [winner for winner, loser in self.real_differences if loser == LOGGER]
        self.deploy = self.safe[0] if self.safe else None

    def difference(self, a: str, b: str) -> Estimate:
        """Estimate the value of `a` less that of `b`. Errors that they share cancel."""
        for name in (a, b):
            if name not in self._results:
                raise unknown("policy", name, self._results)
        ours, theirs = self._results[a], self._results[b]
        value = ours.estimate.value - theirs.estimate.value
        if ours.answer.interval is None and theirs.answer.interval is None:
            interval = _paired(value, ours.answer, theirs.answer, self._pair_level)
        else:
            left, right = self._strict_interval(a), self._strict_interval(b)
            interval = Interval(left.low - right.high, left.high - right.low)
        both = (ours.estimate, theirs.estimate)
        return Estimate(
            value=value,
            interval=interval,
            method=" − ".join(dict.fromkeys(e.method for e in both)),
            verdict=max((e.verdict for e in both), key=_VERDICTS.index),
            level=self.level,
            warnings=tuple(dict.fromkeys(w for e in both for w in e.warnings)),
            assumptions=tuple(dict.fromkeys(x for e in both for x in e.assumptions)),
            diagnostics={"level_of_this_pair": self._pair_level},
        )

    def _strict_interval(self, name: str) -> Interval:
        """A result without influence terms cannot be paired, so it is redone at a stricter level."""
        if name not in self._stricter:
            question = self._questions[name]
            options = dataclasses.replace(question.options, level=(1 + self._pair_level) / 2)
            strict = Question(question.evidence, question.target.policy, options)
            result = (
                _logger(strict)
                if name == LOGGER
                else run_method(strict, self.estimates[name].method)
            )
            self._stricter[name] = result.estimate.interval
        return self._stricter[name]

    def conclusion(self) -> str:
        best = (
            "No policy clearly beats all the others."
            if self.best is None
            else f"{self.best!r} clearly beats all the others."
        )
        if self.deploy is None:
            return f"{best} None is shown to beat the logger, so none is safe to deploy on this log alone."
        gain = self.difference(self.deploy, LOGGER).interval
        return (
            f"{best} {self.deploy!r} is safe to deploy, given its assumptions: "
            f"it beats the logger by {gain.low:.3g} to {gain.high:.3g}."
        )

    def rows(self) -> list[tuple[str, ...]]:
        """Return the ranking as text, under a row of headings."""
        rows: list[tuple[str, ...]] = [
            (
                "policy",
                "value",
                f"{100 * self.level:g}% interval",
                "verdict",
                "method",
                "really beats",
            )
        ]
        for name in self.ranking:
            e, beaten = (
                self.estimates[name],
                [loser for winner, loser in self.real_differences if winner == name],
            )
            value = "none" if math.isnan(e.value) else f"{e.value:.6g}"
            rows.append((name, value, str(e.interval), e.verdict, e.method, ", ".join(beaten)))
        return rows

    def warnings(self) -> list[str]:
        return [
            f"{name}: {w.code}: {w.message}"
            for name, e in self.estimates.items()
            for w in e.warnings
            if w.serious
        ]

    def to_dict(self) -> dict[str, Any]:
        differences = [
            {
                "a": a,
                "b": b,
                "value": e.value,
                "interval": e.interval,
                "verdict": e.verdict,
                "real": (a, b) in self.real_differences,
            }
            for (a, b), e in self._differences.items()
        ]
        names = ("estimates", "ranking", "best", "safe", "deploy", "level")
        return dict(
            plain({name: getattr(self, name) for name in names} | {"differences": differences})
        )

    def __repr__(self) -> str:
        rows = self.rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", self.conclusion(), *self.warnings()])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _logger(question: Question) -> Result:
    found = Answer(*logged_returns(question.evidence, question.gamma))
    if question.evidence.adapts:
        found.assumptions.append(
            "The logger's value is its average over the whole log, not its latest."
        )
    plain_options = dataclasses.replace(question.options, interval="influence", learned=False)
    estimate = judge(
        Question(question.evidence, question.target.policy, plain_options), "mean", found
    ).estimate
    return Result(
        dataclasses.replace(
            estimate, assumptions=tuple(found.assumptions[: question.evidence.adapts])
        ),
        found,
    )


def _paired(value: float, a: Answer, b: Answer, level: float) -> Interval:
    assert a.influence is not None and b.influence is not None
    influence = a.influence - b.influence
    if blocks := [answer.blocks for answer in (a, b) if answer.blocks]:
        count = math.gcd(*blocks)
        influence = totals(np.arange(len(influence)) % count, influence, count)
    half_width = intervals.margin(influence, level, a.extra_variance + b.extra_variance)
    below, above = intervals.lean(influence, half_width, level)
    rounding = 1e-9 * max(abs(a.value), abs(b.value))
    slack = (below + a.slack[0] + b.slack[1], above + a.slack[1] + b.slack[0])
    return intervals.around(value, half_width + rounding, slack)
