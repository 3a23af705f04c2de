"""Many policies and the logger, from one set of fits, with paired intervals."""

import html
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opegym_core.errors import unknown
from opegym_core.progress import progress
from opegym_evaluators.decisions.agenda import Agenda
from opegym_evaluators.decisions.difference import difference, may_exclude_zero
from opegym_evaluators.decisions.gain import (
    LOGGER,
    NO_LOGGER,
    estimated_difference,
    loggers_value,
    refused,
    shared_level,
    worse_verdict,
)
from opegym_evaluators.decisions.groups import Groups, evaluate_groups, of_policy
from opegym_evaluators.decisions.guardrails import Status, judge_guardrails
from opegym_evaluators.estimators.base import Result
from opegym_evaluators.evaluation import Method, evaluate
from opegym_evaluators.results import Estimate, plain
from opegym_evaluators.results.estimate import group_rows, groups_heading, verdict_and_cause
from opegym_evaluators.results.formatting import aligned, span

Rows = Sequence[tuple[str, ...]]


class Comparison:
    """`estimates` by name, with the logger's mean return as "logger", and their `ranking`.

    The intervals of all differences hold together at the stated level (Bonferroni). A difference
    is real if it is supported and excludes 0. Better is higher, or lower with `minimize`. `best` is
    really better than all others. `safe` lists the policies that are really better than the logger
    and hold every guardrail, and `deploy` is the first of those. `guardrails` has the results by
    column and policy, and `groups` has each group's values and gains by policy.
    """

    def __init__(self, agenda: Agenda, method: Method) -> None:
        estimands, first = agenda.estimands, next(iter(agenda.estimands.values()))
        self.level, self.minimize = first.options.level, first.options.minimize
        self.outcome = first.data.info.outcome
        self._sides = _sides(agenda, method)
        self.estimates = {name: side.estimate for name, side in self._sides.items()}
        self._pair_level = shared_level(self.level, math.comb(len(self._sides), 2))
        self.ranking = sorted(self.estimates, key=self._merit, reverse=True)
        pairs = progress(list(itertools.combinations(self.ranking, 2)), "Comparing pairs")
        self.real_differences = list(filter(self._is_win, pairs))
        first_ranked, *rest = self.ranking
        beats_all = self._beaten()[first_ranked] == rest
        self.best = first_ranked if rest and beats_all else None

        self.guardrails = judge_guardrails(estimands, agenda.guardrails, method)
        self._winners = [winner for winner, loser in self.real_differences if loser == LOGGER]
        self.safe = [name for name in self._winners if self._holds_guardrails(name)]
        self.deploy = self.safe[0] if self.safe else None

        self.by: str | None = None
        self.groups: Groups = {}
        if agenda.grouping is not None:
            self.by = agenda.grouping.column
            self.groups = evaluate_groups(estimands, agenda.grouping, method)

    def _merit(self, name: str) -> float:
        value = self.estimates[name].value
        if math.isnan(value):
            return -math.inf
        return -value if self.minimize else value

    def _is_win(self, pair: tuple[str, str]) -> bool:
        """Return whether the first really beats the second, with only the work that settles it."""
        a, b = (self._sides[name] for name in pair)
        if worse_verdict(a, b) != "supported" or not may_exclude_zero(a, b, self._pair_level):
            return False
        low, high = difference(a, b, self._pair_level).interval
        return high < 0 if self.minimize else low > 0

    def _beaten(self) -> dict[str, list[str]]:
        beaten: dict[str, list[str]] = {name: [] for name in self.ranking}
        for winner, loser in self.real_differences:
            beaten[winner].append(loser)
        return beaten

    def _holds_guardrails(self, name: str) -> bool:
        return all(results[name].status == "held" for results in self.guardrails.values())

    @property
    def policies(self) -> list[str]:
        """The ranking without the logger."""
        return [name for name in self.ranking if name != LOGGER]

    def guardrails_with(self, name: str, status: Status) -> list[str]:
        """Return the columns whose guardrail has this status under a policy."""
        return [column for column, by in self.guardrails.items() if by[name].status == status]

    def difference(self, a: str, b: str) -> Estimate:
        """Return the value of `a` less that of `b`. Errors that they share cancel."""
        for name in (a, b):
            if name not in self._sides:
                raise unknown("policy", name, self._sides)
        found = estimated_difference([(x, self._sides[x]) for x in (a, b)], self._pair_level)
        return replace(found, level=self.level)

    def gain(self, name: str) -> Estimate:
        """Return a policy's improvement on the logger. Positive is good, with `minimize` too."""
        if name in self._sides and LOGGER not in self._sides:
            return refused(NO_LOGGER, self.level)
        return self.difference(LOGGER, name) if self.minimize else self.difference(name, LOGGER)

    def conclusion(self) -> str:
        sentences = [f"Lower {self.outcome} is better."] if self.minimize else []
        if self.best is None:
            sentences.append("No policy clearly beats all the others.")
        else:
            on_what = f" on {self.outcome}" if self.guardrails else ""
            sentences.append(f"{self.best!r} clearly beats all the others{on_what}.")
        passed_over = itertools.takewhile(lambda name: name != self.deploy, self._winners)
        sentences += map(self._objection, passed_over)
        if self.deploy is not None:
            sentences.append(
                f"{self.deploy!r} is safe to deploy, given its assumptions: it beats the logger by "
                f"{span(self.gain(self.deploy).interval)}"
                + (", and every guardrail holds." if self.guardrails else ".")
            )
        elif self._winners:
            sentences.append("None is safe to deploy on this log alone.")
        else:
            sentences.append(
                "None is shown to beat the logger, so none is safe to deploy on this log alone."
            )
        return " ".join(sentences)

    def _objection(self, name: str) -> str:
        broken = self.guardrails_with(name, "broken")
        columns = " and ".join(map(repr, broken or self.guardrails_with(name, "not shown")))
        fault = "breaks" if broken else "is not shown to hold"
        return f"{name!r} beats the logger, but {fault} the guardrail on {columns}."

    def rows(self) -> Rows:
        """Return the ranking as text, under a row of headings."""
        interval = f"{100 * self.level:g}% interval"
        rows = [("policy", "value", interval, "verdict", "method", "really beats")]
        for name, beaten in self._beaten().items():
            e = self.estimates[name]
            rows.append(
                (name, e.rounded(), str(e.interval), e.verdict, e.method, ", ".join(beaten))
            )
        return rows

    def guardrail_rows(self) -> Rows:
        """Return each policy's change in each guardrail as text, under a row of headings."""
        rows = [("guardrail", "policy", "status", "change", "interval", "verdict")]
        for (column, results), name in itertools.product(self.guardrails.items(), self.policies):
            result, change = results[name], results[name].difference
            figures = (change.rounded(), str(change.interval), verdict_and_cause(change))
            rows.append((f"{column} {result.limit}", name, result.status, *figures))
        return rows

    def group_rows(self) -> Rows:
        """Return each policy's groups as text, under a row of headings."""
        rows: list[tuple[str, ...]] = []
        for name in self.policies:
            headings, *lines = group_rows(self.by or "", of_policy(self.groups, name))
            rows = rows or [("policy", *headings)]
            rows += [(name, *line) for line in lines]
        return rows

    def warnings(self) -> list[str]:
        return [
            f"{name}: {w.code}: {w.message}"
            for name, e in self.estimates.items()
            for w in e.warnings
            if w.serious or w.code in ("unused-option", "new-observations")
        ]

    def to_dict(self) -> dict[str, Any]:
        real, differences = set(self.real_differences), []
        for pair in progress(list(itertools.combinations(self.ranking, 2)), "Comparing pairs"):
            a, b = (self._sides[name] for name in pair)
            value, interval, _ = difference(a, b, self._pair_level)
            brief = {"value": value, "interval": interval, "verdict": worse_verdict(a, b)}
            differences.append({"a": pair[0], "b": pair[1], **brief, "real": pair in real})
        gains = {name: _brief(self.gain(name)) for name in self.policies}
        names = ("estimates", "ranking", "best", "safe", "deploy", "level")
        asked = ("outcome", "minimize", "guardrails", "by", "groups")
        summary = {name: getattr(self, name) for name in (*names, *asked)}
        return dict(plain(summary | {"differences": differences, "gains": gains}))

    def __repr__(self) -> str:
        lines = aligned(self.rows())
        if self.guardrails:
            lines += ["", *aligned(self.guardrail_rows())]
        if self.by is not None:
            lines += ["", groups_heading(self.by, self.level), *aligned(self.group_rows())]
        return "\n".join([*lines, "", self.conclusion(), *self.warnings()])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _sides(agenda: Agenda, method: Method) -> dict[str, Result]:
    """Return each policy's result, and then the logger's if it has a value."""
    asked = progress(agenda.estimands.items(), "Evaluating policies")
    sides = {name: evaluate(estimand, method) for name, estimand in asked}
    logger = loggers_value(next(iter(agenda.estimands.values())))
    return sides if logger is None else sides | {LOGGER: logger}


def _brief(estimate: Estimate) -> dict[str, Any]:
    return {"value": estimate.value, "interval": estimate.interval, "verdict": estimate.verdict}
