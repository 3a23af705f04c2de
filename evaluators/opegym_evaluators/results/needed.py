"""How many episodes a width or a decision would take."""

from dataclasses import dataclass
from typing import Any, Literal

from opegym_evaluators.results.estimate import Verdict
from opegym_evaluators.results.formatting import labelled, plain
from opegym_evaluators.results.precision import Gap

Status = Literal["enough", "more", "never", "unknown"]
_MOST_SHOWN = 5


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
