"""Other outcomes that a policy must not make worse than the logger or a baseline does, beyond a margin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, number
from opegym_core.progress import progress
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.decisions.gain import (
    asked_of,
    held_together,
    values_and_gains,
)
from opegym_evaluators.decisions.outcome import outcome_name
from opegym_evaluators.evaluation import Method, resolved
from opegym_evaluators.inference.joint import shared_level
from opegym_evaluators.nuisance.fitted_logger import share_logger_fits
from opegym_evaluators.results import Estimate

Direction = Literal["lower", "higher"]
Status = Literal["held", "broken", "not shown"]
_OF_THE_MAIN_OUTCOME = frozenset({"reward_range", "q", "fit", "minimize"})


class Guardrail(NamedTuple):
    better: Direction
    margin: float


@dataclass(frozen=True)
class GuardrailResult:
    """One policy on one guardrail. `difference` is its `value` less the logger's, or the baseline's.

    The `status` is "held" if the difference is supported and its whole interval is no worse than
    the `margin`, "broken" if all of that interval is worse, and otherwise "not shown".
    """

    status: Status
    better: Direction
    margin: float
    value: Estimate
    difference: Estimate

    @property
    def limit(self) -> str:
        """The rule in words."""
        move = "rise" if self.better == "lower" else "fall"
        return f"may {move} by at most {self.margin:g}" if self.margin else f"may not {move}"


def read_guardrails(log: Log, given: object) -> dict[str, Guardrail]:
    """Return the guardrails by their columns' names in the log, or raise for a bad one."""
    example = 'such as {"complaints": ("lower", 0.01)}'
    if not isinstance(given, Mapping):
        raise OpegymError(f"guardrails must be a dict, {example}; found {given!r}.")
    guardrails = {}
    for column, rule in given.items():
        is_pair = isinstance(rule, Sequence) and len(rule) == 2 and isinstance(rule[0], str)
        if not is_pair or rule[0] not in ("lower", "higher"):
            raise OpegymError(
                f"The guardrail {column!r} needs the direction that is better, 'lower' or 'higher', "
                f"and a margin, {example}; found {rule!r}."
            )
        margin = number(f"The margin of the guardrail {column!r}", rule[1], 0)
        name = outcome_name(log, column)
        if name in guardrails:
            raise OpegymError(f"Two guardrails name the column {name!r}.")
        guardrails[name] = Guardrail(rule[0], margin)
    return guardrails


def judge_guardrails(
    estimands: Mapping[str, Estimand],
    guardrails: Mapping[str, tuple[Guardrail, Dataset]],
    method: Method,
    baseline: Estimand | None = None,
) -> dict[str, dict[str, GuardrailResult]]:
    """Return the results by column and policy. The differences' intervals hold together."""
    first = next(iter(estimands.values()))
    asked = first.options
    family = len(guardrails) * len(estimands)
    level = shared_level(asked.level, family)
    options = replace(asked.without(_OF_THE_MAIN_OUTCOME), level=level)
    method = resolved(method, asked)  # A fit is of one outcome. On others its method fits anew.
    judged: dict[str, dict[str, GuardrailResult]] = {}
    for column, (guardrail, data) in progress(guardrails.items(), "Judging guardrails"):
        share_logger_fits(first.data, data.subsample)
        # Without `minimize`, a gain is the policy's value less the logger's.
        found = values_and_gains(asked_of(data, estimands, options), method, baseline)
        judged[column] = {
            name: GuardrailResult(
                _status(guardrail, difference),
                guardrail.better,
                guardrail.margin,
                held_together(value, asked.level, family),
                held_together(difference, asked.level, family),
            )
            for name, (value, difference) in found.items()
        }
    return judged


def _status(guardrail: Guardrail, difference: Estimate) -> Status:
    if difference.verdict != "supported":
        return "not shown"
    low, high = difference.interval
    least_harm, most_harm = (low, high) if guardrail.better == "lower" else (-high, -low)
    if most_harm <= guardrail.margin:
        return "held"
    return "broken" if least_harm > guardrail.margin else "not shown"
