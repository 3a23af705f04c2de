"""What `improve` returns."""

import html
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opegym_core.policies.learned.base import MOST_ROWS_PRINTED, LearnedPolicy
from opegym_evaluators.decisions.gain import is_real
from opegym_evaluators.results import Estimate, plain
from opegym_evaluators.results.estimate import Group, group_rows
from opegym_evaluators.results.formatting import aligned, span


@dataclass(frozen=True, repr=False)
class Improvement:
    """A policy that was learned on one part of a log, and how it does on the other.

    Attributes
    ----------
    policy : LearnedPolicy
        The policy, exactly as it was scored. It is returned even if it is not `safe`.
    estimate : Estimate
        Its value, from the episodes that played no part in learning it.
    gain : Estimate
        Its improvement on the logger in those episodes. Positive is good, with `minimize` too.
    safe : bool
        Whether the gain is supported, and its whole interval is above 0.
    rules : mapping
        For a tree, by each rule in words: its `share` of those episodes, and its `value` and `gain`
        there. All their intervals hold together.
    route : str
        "table", "hidden-state" or "one-step".
    explanation : str
        Why that route was taken, and how the log was split.
    learned_on, scored_on : int
        The number of episodes in each part.
    """

    policy: LearnedPolicy
    estimate: Estimate
    gain: Estimate
    rules: Mapping[str, Group[Estimate]]
    route: str
    explanation: str
    learned_on: int
    scored_on: int

    @property
    def safe(self) -> bool:
        return is_real(self.gain)

    def conclusion(self) -> str:
        """Return what the log shows, in a sentence or two."""
        gain, nothing = self.gain, "Nothing is shown to beat the logger"
        if self.safe:
            return (
                f"The learned policy beats the logger by {span(gain.interval)}, so it is safe to "
                "deploy, given its assumptions."
            )
        if gain.verdict != "supported":
            return (
                f"{nothing}: the gain is {gain.verdict}, as the warnings explain. Do not deploy "
                "the learned policy on this log alone."
            )
        if gain.interval.high < 0:
            return f"{nothing}: the learned policy is worse. Keep the logger."
        return (
            f"{nothing}: the learned policy's gain may be anything from {span(gain.interval)}. "
            "Keep the logger, or collect more episodes."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that is valid JSON, with the policy as the rows of its table."""
        table = self.policy.to_pandas()
        rows = {"columns": list(map(str, table)), "rows": table.astype(object).to_numpy().tolist()}
        names = ("safe", "estimate", "gain", "route", "explanation", "learned_on", "scored_on")
        summary = {name: getattr(self, name) for name in names}
        summary |= {"rules": self.rules}
        summary |= {"conclusion": self.conclusion(), "policy": {"kind": self.policy.kind, **rows}}
        return dict(plain(summary))

    def __str__(self) -> str:
        gain, value = self.gain, self.estimate
        episodes = f"{self.learned_on:,} episodes to learn from, {self.scored_on:,} to score on"
        details = [
            ("gain", gain.headline().replace(": value ", ": ").replace("the value", "it")),
            ("value", value.headline().replace(": value ", ": ").replace("the value", "it")),
            ("route", f"{self.route}, with {episodes}. {self.explanation}"),
            *(
                ("warning" if w.serious else "note", f"{w.code}: {w.message}")
                for w in gain.warnings
            ),
            *(("assumes", assumption) for assumption in gain.assumptions),
        ]
        lines = [
            textwrap.fill(
                text,
                100,
                initial_indent=f"  {label:<8} ",
                subsequent_indent=" " * 11,
                break_on_hyphens=False,
            )
            for label, text in details
        ]
        return "\n".join([textwrap.fill(self.conclusion(), 100), *lines, "", self._policy_text()])

    def _policy_text(self) -> str:
        if not 0 < len(self.rules) <= MOST_ROWS_PRINTED:
            return str(self.policy)
        together = f"The rules' intervals hold together at {100 * self.gain.level:g}%."
        heading = textwrap.fill(f"{self.policy.heading()} {together}", 100)
        return "\n".join([heading, *aligned(group_rows("rule", dict(self.rules.items())))])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"
