"""Many policies and a baseline, from one set of fits, with paired intervals."""

import html
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opegym_core.errors import unknown
from opegym_core.progress import progress
from opegym_evaluators.decisions.agenda import Agenda
from opegym_evaluators.decisions.difference import difference, may_exclude_zero
from opegym_evaluators.decisions.gain import (
    BASELINE,
    LOGGER,
    NO_LOGGER,
    estimated_difference,
    estimated_ratio,
    for_each_policy,
    held_together,
    loggers_value,
    refused,
    worse_verdict,
)
from opegym_evaluators.decisions.groups import Groups, evaluate_groups, of_policy
from opegym_evaluators.decisions.guardrails import Status, judge_guardrails
from opegym_evaluators.estimators.base import Result
from opegym_evaluators.evaluation import Method, evaluate
from opegym_evaluators.inference.joint import joint_level
from opegym_evaluators.results import Estimate, plain
from opegym_evaluators.results.estimate import group_rows, groups_heading, verdict_and_cause
from opegym_evaluators.results.formatting import aligned, span

Rows = Sequence[tuple[str, ...]]


class Family(NamedTuple):
    """So many intervals that hold together, and the level that each needs for that."""

    size: int
    level: float


class Comparison:
    """`estimates` by name, and their `ranking`. The one named `baseline` is by default the logger's.

    The intervals of all differences hold together at `level`. If a baseline was given, the gains
    on it need hold only among themselves, and are narrower. A difference
    is real if it is supported and excludes 0. Better is higher, or lower with `minimize`. `best` is
    really better than all others. `safe` lists the policies that are really better than the baseline
    and hold every guardrail, and `deploy` is the first of those. `guardrails` has the results by
    column and policy, and `groups` has each group's values and gains by policy.
    """

    def __init__(self, agenda: Agenda, method: Method) -> None:
        estimands, first = agenda.estimands, next(iter(agenda.estimands.values()))
        self.level, self.minimize = first.options.level, first.options.minimize
        self.outcome = first.data.info.outcome
        self.baseline = agenda.baseline_name or LOGGER
        self._sides = _sides(agenda, method)
        self.estimates = {name: side.estimate for name, side in self._sides.items()}
        every = list(itertools.combinations(sorted(self._sides), 2))
        self._of_pairs = self._of_gains = self._family(every)
        if agenda.baseline_name is not None:
            self._of_gains = self._family([pair for pair in every if self.baseline in pair])
        self.ranking = sorted(self.estimates, key=self._merit, reverse=True)
        pairs = progress(list(itertools.combinations(self.ranking, 2)), "Comparing pairs")
        self.real_differences = list(filter(self._is_win, pairs))
        first_ranked, *rest = self.ranking
        beats_all = self._beaten()[first_ranked] == rest
        self.best = first_ranked if rest and beats_all else None

        self.guardrails = judge_guardrails(estimands, agenda.guardrails, method, agenda.baseline)
        self._winners = [name for name, loser in self.real_differences if loser == self.baseline]
        self.safe = [name for name in self._winners if self._holds_guardrails(name)]
        self.deploy = self.safe[0] if self.safe else None

        self.by: str | None = None
        self.groups: Groups = {}
        if agenda.grouping is not None:
            self.by = agenda.grouping.column
            self.groups = evaluate_groups(estimands, agenda.grouping, method, agenda.baseline)

    def _family(self, pairs: Sequence[tuple[str, str]]) -> Family:
        names = sorted(self._sides)
        sides, place = [self._sides[name] for name in names], {x: i for i, x in enumerate(names)}
        places = [(place[a], place[b]) for a, b in pairs]
        clusters, scores = sides[0].estimand.data.clusters, [side.score for side in sides]
        return Family(len(pairs), joint_level(clusters, scores, places, self.level))

    def _family_of(self, pair: tuple[str, str]) -> Family:
        return self._of_gains if self.baseline in pair else self._of_pairs

    @property
    def against(self) -> str:
        """The baseline, as a sentence names it."""
        is_plain = self.baseline in (LOGGER, BASELINE)
        return f"the {self.baseline}" if is_plain else repr(self.baseline)

    def _merit(self, name: str) -> float:
        value = self.estimates[name].value
        if math.isnan(value):
            return -math.inf
        return -value if self.minimize else value

    def _is_win(self, pair: tuple[str, str]) -> bool:
        """Return whether the first really beats the second, with only the work that settles it."""
        a, b = (self._sides[name] for name in pair)
        level = self._family_of(pair).level
        if worse_verdict(a, b) != "supported" or not may_exclude_zero(a, b, level):
            return False
        low, high = difference(a, b, level).interval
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
        """The ranking without the baseline."""
        return [name for name in self.ranking if name != self.baseline]

    def guardrails_with(self, name: str, status: Status) -> list[str]:
        """Return the columns whose guardrail has this status under a policy."""
        return [column for column, by in self.guardrails.items() if by[name].status == status]

    def difference(self, a: str, b: str) -> Estimate:
        """Return the value of `a` less that of `b`. Errors that they share cancel."""
        return self._contrast(estimated_difference, (a, b))

    def gain(self, name: str) -> Estimate:
        """Return a policy's improvement on the baseline. Positive is good, with `minimize` too."""
        if name in self._sides and self.baseline not in self._sides:
            return refused(NO_LOGGER, self.level)
        pair = (name, self.baseline)
        return self._contrast(estimated_difference, pair[::-1] if self.minimize else pair)

    def ratio(self, name: str) -> Estimate:
        """Return a policy's value over the baseline's, such as 1.08 for a rise of 8%."""
        if name in self._sides and self.baseline not in self._sides:
            return refused(NO_LOGGER, self.level)
        return self._contrast(estimated_ratio, (name, self.baseline))

    def _contrast(self, of_sides: Callable[..., Estimate], pair: tuple[str, str]) -> Estimate:
        for name in pair:
            if name not in self._sides:
                raise unknown("policy", name, self._sides)
        size, level = self._family_of(pair)
        return held_together(of_sides([(x, self._sides[x]) for x in pair], level), self.level, size)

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
                f"{self.deploy!r} is safe to deploy, given its assumptions: it beats {self.against} by "
                f"{span(self.gain(self.deploy).interval)}"
                + (", and every guardrail holds." if self.guardrails else ".")
            )
        elif self._winners:
            sentences.append("None is safe to deploy on this log alone.")
        else:
            sentences.append(
                f"None is shown to beat {self.against}, so none is safe to deploy on this log alone."
            )
        return " ".join(sentences)

    def _objection(self, name: str) -> str:
        broken = self.guardrails_with(name, "broken")
        columns = " and ".join(map(repr, broken or self.guardrails_with(name, "not shown")))
        fault = "breaks" if broken else "is not shown to hold"
        return f"{name!r} beats {self.against}, but {fault} the guardrail on {columns}."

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
            value, interval, _ = difference(a, b, self._family_of(pair).level)
            brief = {"value": value, "interval": interval, "verdict": worse_verdict(a, b)}
            differences.append({"a": pair[0], "b": pair[1], **brief, "real": pair in real})
        gains = {name: _brief(self.gain(name)) for name in self.policies}
        ratios = {name: _brief(self.ratio(name)) for name in self.policies}
        names = ("estimates", "ranking", "best", "safe", "deploy", "level", "baseline")
        asked = ("outcome", "minimize", "guardrails", "by", "groups")
        summary = {name: getattr(self, name) for name in (*names, *asked)}
        return dict(plain(summary | {"differences": differences, "gains": gains, "ratios": ratios}))

    def __repr__(self) -> str:
        lines = aligned(self.rows())
        if self.guardrails:
            lines += ["", *aligned(self.guardrail_rows())]
        if self.by is not None:
            lines += [
                "",
                groups_heading(self.by, self.level, self.against),
                *aligned(self.group_rows()),
            ]
        return "\n".join([*lines, "", self.conclusion(), *self.warnings()])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _sides(agenda: Agenda, method: Method) -> dict[str, Result]:
    """Return each policy's result, and then the baseline's if it has a value."""
    sides = for_each_policy(evaluate, agenda.estimands, method)
    if agenda.baseline is not None:
        return sides | {agenda.baseline_name or BASELINE: evaluate(agenda.baseline, method)}
    logger = loggers_value(next(iter(agenda.estimands.values())))
    return sides if logger is None else sides | {LOGGER: logger}


def _brief(estimate: Estimate) -> dict[str, Any]:
    return {"value": estimate.value, "interval": estimate.interval, "verdict": estimate.verdict}
