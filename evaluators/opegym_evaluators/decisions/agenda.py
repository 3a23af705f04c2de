"""What a decision asks of a log: its outcome, guardrails and groups. All are read before any fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opegym_core.errors import OpegymError
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.decisions.gain import asked_of
from opegym_evaluators.decisions.groups import Grouping, evaluate_groups, of_policy, read_grouping
from opegym_evaluators.decisions.guardrails import Guardrail, read_guardrails
from opegym_evaluators.decisions.outcome import for_outcome, outcome_name
from opegym_evaluators.evaluation import Method, evaluate
from opegym_evaluators.results import Estimate


@dataclass(frozen=True)
class Agenda:
    """The `estimands` are about the main outcome, one for each policy.

    Gains are on the `baseline`, or on the logger if there is none. `baseline_name` is its name in a
    comparison, if the user chose it.
    """

    estimands: Mapping[str, Estimand]
    guardrails: Mapping[str, tuple[Guardrail, Dataset]] = field(default_factory=dict)
    grouping: Grouping | None = None
    baseline: Estimand | None = None
    baseline_name: str | None = None

    def against(self, name: str) -> "Agenda":
        """Return the agenda with one of its policies, or the logger, as the baseline of the others."""
        others = {other: x for other, x in self.estimands.items() if other != name}
        if not others:
            raise OpegymError(
                f"{name!r} is the baseline, so there is no policy to compare with it."
            )
        return replace(
            self, estimands=others, baseline=self.estimands.get(name), baseline_name=name
        )


def read_agenda(
    estimands: Mapping[str, Estimand],
    outcome: object = None,
    guardrails: object = None,
    by: object = None,
) -> Agenda:
    """Return the agenda for estimands that are about the log's own reward."""
    if outcome is None and guardrails is None and by is None:
        return Agenda(estimands)
    first = next(iter(estimands.values()))
    rows, data = first.log, first.data.whole
    main = rows.info.outcome if outcome is None else outcome_name(rows, outcome)
    watched = {} if guardrails is None else read_guardrails(rows, guardrails)
    outcomes = [rows.info.outcome, main, *watched]
    grouping = None if by is None else read_grouping(data, by, outcomes)
    if main != rows.info.outcome or watched:
        changed = for_outcome(data, main, outcomes)
        if main == rows.info.outcome:  # A fit of the log still serves.
            changed.subsample.given = first.data.given
        estimands = asked_of(changed, estimands, first.options)
    by_column = {name: (x, for_outcome(data, name, outcomes)) for name, x in watched.items()}
    return Agenda(estimands, by_column, grouping)


def estimate(agenda: Agenda, method: Method) -> Estimate:
    """Return the estimate of an agenda's one target, for the whole log and for each of its groups."""
    ((policy, estimand),) = agenda.estimands.items()
    whole = evaluate(estimand, method).estimate
    if agenda.grouping is None:
        return whole
    groups = evaluate_groups(agenda.estimands, agenda.grouping, method)
    return replace(whole, by=agenda.grouping.column, groups=of_policy(groups, policy))
