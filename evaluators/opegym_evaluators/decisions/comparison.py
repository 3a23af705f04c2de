"""Many policies and the logger, from one set of fits, with paired intervals."""

import html
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opegym_core.errors import unknown
from opegym_evaluators.checks.drift import logger_adapts
from opegym_evaluators.decisions.auto import Runner
from opegym_evaluators.decisions.difference import Side, difference
from opegym_evaluators.estimators.logger import LOGGERS_MEAN
from opegym_evaluators.options import Options
from opegym_evaluators.results import Estimate, Result, Verdict, plain
from opegym_evaluators.sample import Question

LOGGER = "logger"
_VERDICTS: tuple[Verdict, ...] = ("supported", "doubtful", "unidentified")


class Comparison:
    """`estimates` by name, with the logger's mean return as "logger", and their `ranking`.

    The intervals of all differences hold together at the stated level (Bonferroni). A difference
    is real if it is supported and excludes 0. `best` is really better than all others, `safe` lists
    the policies that are really better than the logger, and `deploy` is the first of those.
    """

    def __init__(
        self, questions: Mapping[str, Question], results: Mapping[str, Result], run: Runner
    ) -> None:
        first = next(iter(questions.values()))
        self._questions, self._results = {**questions}, {**results}
        if first.sample.census.finished:
            self._questions[LOGGER], self._results[LOGGER] = _logger(first, run)
        self.level = first.options.level
        self._pair_level = 1 - (1 - self.level) / max(math.comb(len(self._results), 2), 1)
        self._sides = {
            name: Side(self._questions[name], result, self._pair_level, run)
            for name, result in self._results.items()
        }
        self.estimates = {name: result.estimate for name, result in self._results.items()}
        values = {name: np.nan_to_num(e.value, nan=-np.inf) for name, e in self.estimates.items()}
        self.ranking = sorted(values, key=values.__getitem__, reverse=True)
        self._differences = {
            pair: self.difference(*pair) for pair in itertools.combinations(self.ranking, 2)
        }
        self.real_differences = [pair for pair, e in self._differences.items() if _is_real(e)]
        first_ranked, *rest = self.ranking
        beats_all = all((first_ranked, other) in self.real_differences for other in rest)
        self.best = first_ranked if rest and beats_all else None
        self.safe = [winner for winner, loser in self.real_differences if loser == LOGGER]
        self.deploy = self.safe[0] if self.safe else None

    def difference(self, a: str, b: str) -> Estimate:
        """Estimate the value of `a` less that of `b`. Errors that they share cancel."""
        for name in (a, b):
            if name not in self._results:
                raise unknown("policy", name, self._results)
        value, interval, assumes = difference(self._sides[a], self._sides[b])
        both = (self.estimates[a], self.estimates[b])
        assumptions = (*both[0].assumptions, *both[1].assumptions, *assumes)
        return Estimate(
            value=value,
            interval=interval,
            method=" − ".join(dict.fromkeys(e.method for e in both)),
            verdict=max((e.verdict for e in both), key=_VERDICTS.index),
            level=self.level,
            warnings=tuple(dict.fromkeys(w for e in both for w in e.warnings)),
            assumptions=tuple(dict.fromkeys(assumptions)),
            diagnostics={"level_of_this_pair": self._pair_level},
            checks=tuple(
                replace(check, reason=f"{name}: {check.reason}")
                for name, estimate in zip((a, b), both, strict=True)
                for check in estimate.checks
            ),
        )

    def conclusion(self) -> str:
        best = "No policy clearly beats all the others."
        if self.best is not None:
            best = f"{self.best!r} clearly beats all the others."
        if self.deploy is None:
            return f"{best} None is shown to beat the logger, so none is safe to deploy on this log alone."
        gain = self.difference(self.deploy, LOGGER).interval
        return (
            f"{best} {self.deploy!r} is safe to deploy, given its assumptions: "
            f"it beats the logger by {gain.low:.3g} to {gain.high:.3g}."
        )

    def rows(self) -> Sequence[tuple[str, ...]]:
        """Return the ranking as text, under a row of headings."""
        interval = f"{100 * self.level:g}% interval"
        rows = [("policy", "value", interval, "verdict", "method", "really beats")]
        for name in self.ranking:
            e = self.estimates[name]
            beaten = [loser for winner, loser in self.real_differences if winner == name]
            value = "none" if math.isnan(e.value) else f"{e.value:.6g}"
            rows.append((name, value, str(e.interval), e.verdict, e.method, ", ".join(beaten)))
        return rows

    def warnings(self) -> list[str]:
        return [
            f"{name}: {w.code}: {w.message}"
            for name, e in self.estimates.items()
            for w in e.warnings
            if w.serious or w.code == "unused-option"
        ]

    def to_dict(self) -> dict[str, Any]:
        differences = [
            {
                "a": a,
                "b": b,
                "value": e.value,
                "interval": e.interval,
                "verdict": e.verdict,
                "real": _is_real(e),
            }
            for (a, b), e in self._differences.items()
        ]
        names = ("estimates", "ranking", "best", "safe", "deploy", "level")
        summary = {name: getattr(self, name) for name in names}
        return dict(plain(summary | {"differences": differences}))

    def __repr__(self) -> str:
        rows = self.rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", self.conclusion(), *self.warnings()])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _is_real(difference: Estimate) -> bool:
    return difference.verdict == "supported" and difference.interval.low > 0


def _logger(asked: Question, run: Runner) -> tuple[Question, Result]:
    """The logger's mean return takes none of the targets' options or assumptions."""
    given = asked.options
    options = Options(given.gamma, given.level, reward_range=given.reward_range)
    question = asked.with_options(options)
    result = run(question, LOGGERS_MEAN)
    averaged = "The logger's value is its average over the whole log, not its latest."
    assumptions = (averaged,) if logger_adapts(question.sample) else ()
    return question, replace(result, estimate=replace(result.estimate, assumptions=assumptions))
