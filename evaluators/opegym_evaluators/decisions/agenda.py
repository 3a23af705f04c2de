"""What a decision asks of a log: its outcome, guardrails and groups. All are read before any fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.data.outcomes import with_outcomes_marked
from opegym_evaluators.decisions.grouping import Grouping, read_grouping
from opegym_evaluators.decisions.guardrails import Guardrail, read_guardrails
from opegym_evaluators.decisions.outcome import with_outcome


@dataclass(frozen=True)
class Agenda:
    """The `questions` are about the main outcome, one for each policy."""

    estimands: Mapping[str, Estimand]
    guardrails: Mapping[str, Guardrail] = field(default_factory=dict)
    grouping: Grouping | None = None


def read_agenda(
    estimands: Mapping[str, Estimand],
    outcome: object = None,
    guardrails: object = None,
    by: object = None,
) -> Agenda:
    """Return the agenda for questions that are about the log's own reward."""
    if outcome is None and guardrails is None and by is None:
        return Agenda(estimands)
    whole = next(iter(estimands.values())).data
    log = whole.require_memory()
    main = log if outcome is None else with_outcome(log, outcome)
    watched = {} if guardrails is None else read_guardrails(log, guardrails)
    outcomes = [log.info.outcome, main.info.outcome, *watched]
    grouping = None if by is None else read_grouping(log, by, outcomes)
    if main is not log or watched:
        extras = with_outcomes_marked(log, outcomes).extras
        data = Batch(replace(main, extras=extras))
        data.given = whole.given if main is log else main
        estimands = {n: Estimand(data, q.target.policy, q.options) for n, q in estimands.items()}
        watched = {n: g._replace(log=replace(g.log, extras=extras)) for n, g in watched.items()}
    return Agenda(estimands, watched, grouping)
