"""What a decision asks of a log: its outcome, guardrails and groups. All are read before any fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opegym_evaluators.decisions.grouping import Grouping, read_grouping
from opegym_evaluators.decisions.guardrails import Guardrail, read_guardrails
from opegym_evaluators.decisions.outcome import with_outcome
from opegym_evaluators.sample import Question, Sample
from opegym_evaluators.sample.outcomes import with_outcomes_marked


@dataclass(frozen=True)
class Agenda:
    """The `questions` are about the main outcome, one for each policy."""

    questions: Mapping[str, Question]
    guardrails: Mapping[str, Guardrail] = field(default_factory=dict)
    grouping: Grouping | None = None


def read_agenda(
    questions: Mapping[str, Question],
    outcome: object = None,
    guardrails: object = None,
    by: object = None,
) -> Agenda:
    """Return the agenda for questions that are about the log's own reward."""
    if outcome is None and guardrails is None and by is None:
        return Agenda(questions)
    whole = next(iter(questions.values())).sample
    log = whole.require_memory()
    main = log if outcome is None else with_outcome(log, outcome)
    watched = {} if guardrails is None else read_guardrails(log, guardrails)
    outcomes = [log.info.outcome, main.info.outcome, *watched]
    grouping = None if by is None else read_grouping(log, by, outcomes)
    if main is not log or watched:
        extras = with_outcomes_marked(log, outcomes).extras
        sample = Sample(replace(main, extras=extras))
        sample.given = whole.given if main is log else main
        questions = {n: Question(sample, q.target.policy, q.options) for n, q in questions.items()}
        watched = {n: g._replace(log=replace(g.log, extras=extras)) for n, g in watched.items()}
    return Agenda(questions, watched, grouping)
