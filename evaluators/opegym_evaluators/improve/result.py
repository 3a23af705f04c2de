"""What `improve` returns."""

import html
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opegym_core.policies.learned.base import MOST_ROWS_PRINTED, LearnedPolicy
from opegym_core.policies.learned.cap import Cap
from opegym_evaluators.decisions.gain import is_real
from opegym_evaluators.decisions.guardrails import GuardrailResult
from opegym_evaluators.improve.curve import CurvePoint
from opegym_evaluators.improve.rule_gains import ScoredRule
from opegym_evaluators.results import Estimate, plain
from opegym_evaluators.results.estimate import Group, group_rows, groups_heading, summary
from opegym_evaluators.results.formatting import INTERNAL, aligned, labelled, wrapped


@dataclass(frozen=True, repr=False)
class Improvement:
    """A policy that was learned from a log, and what held-out episodes show of it.

    Attributes
    ----------
    policy : LearnedPolicy
        It is returned even if it is not `safe`.
    estimate : Estimate
        Its value on held-out episodes. With folds, that is the mean value of the policies that
        were learned without each fold, and `policy` is learned in the same way from all episodes.
    gain : Estimate
        Its improvement on the baseline, which by default is the logger. Positive is good, with
        `minimize` too.
    safe : bool
        Whether the gain is supported, its whole interval is above 0, and every guardrail holds.
    curve : tuple
        With a budget, the `gain` on spending nothing at each size of `budget`, its interval from
        `low` to `high`, and the gain from spending the same `at_random`. `report` draws it.
    rules : tuple
        For a tree, each rule's `condition` and `action` in words, its `share` of those episodes,
        and its `value` and `gain` there. All their intervals hold together.
    guardrails : mapping
        By column, the `status` ("held", "broken" or "not shown"), the policy's `value` and its
        `difference` from the baseline's, in those episodes.
    by, groups
        The column given as `by`, and by label each group's `share`, `value` and `gain` there.
    route : str
        "table", "hidden-state", "one-step" or "regime".
    explanation : str
        Why that route was taken, how the log was split, and how much of each budget is used.
    learned_on, scored_on : int
        The numbers of episodes that taught `policy`, and that were scored.
    """

    policy: LearnedPolicy
    estimate: Estimate
    gain: Estimate
    curve: tuple[CurvePoint, ...]
    rules: tuple[ScoredRule, ...]
    guardrails: Mapping[str, GuardrailResult]
    by: str | None
    groups: Mapping[Hashable, Group[Estimate]]
    route: str
    explanation: str
    learned_on: int
    scored_on: int
    _conclusion: str = field(metadata=INTERNAL)
    _against: str = field(metadata=INTERNAL)
    _outcome: str = field(metadata=INTERNAL)
    _caps: tuple[Cap, ...] = field(metadata=INTERNAL)

    @property
    def safe(self) -> bool:
        return is_real(self.gain) and all(x.status == "held" for x in self.guardrails.values())

    def conclusion(self) -> str:
        """Return what the log shows and what to do next, in a few sentences."""
        return self._conclusion

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that is valid JSON, with the policy as the rows of its table."""
        table = self.policy.to_pandas()
        rows = {"columns": list(map(str, table)), "rows": table.astype(object).to_numpy().tolist()}
        names = ("safe", "estimate", "gain", "route", "explanation", "learned_on", "scored_on")
        fields = {
            name: getattr(self, name)
            for name in (*names, "curve", "rules", "guardrails", "by", "groups")
        }
        fields |= {"conclusion": self.conclusion(), "policy": {"kind": self.policy.kind, **rows}}
        return dict(plain(fields))

    def __str__(self) -> str:
        gain, value = self.gain, self.estimate
        episodes = f"{self.learned_on:,} episodes to learn from, {self.scored_on:,} to score on"
        details = [
            ("gain", summary(gain)),
            ("value", summary(value)),
            *(
                ("guards", f"{name} {x.limit}: {x.status}. Its change is {summary(x.difference)}")
                for name, x in self.guardrails.items()
            ),
            ("route", f"{self.route}, with {episodes}. {self.explanation}"),
            *(
                ("warning" if w.serious else "note", f"{w.code}: {w.message}")
                for w in gain.warnings
            ),
            *(("assumes", assumption) for assumption in gain.assumptions),
        ]
        lines = [wrapped(self.conclusion()), *labelled(details), "", self._policy_text()]
        if self.by is not None:
            heading = wrapped(groups_heading(self.by, gain.level, self._against))
            lines += ["", heading, *aligned(group_rows(self.by, self.groups))]
        return "\n".join(lines)

    def _policy_text(self) -> str:
        if not 0 < len(self.rules) <= MOST_ROWS_PRINTED:
            return str(self.policy)
        together = f"The rules' intervals hold together at {100 * self.gain.level:g}%."
        heading = wrapped(f"{self.policy.heading()} {together}")
        groups: dict[Hashable, Group[Estimate]] = {
            f"{r.condition}: {r.action}": Group(r.share, r.value, r.gain) for r in self.rules
        }
        return "\n".join([heading, *aligned(group_rows("rule", groups))])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"
