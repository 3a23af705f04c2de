"""The premises that a method may declare, and those that every method takes for granted."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import replace

from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.nuisance.counted import pools_steps
from opegym_evaluators.premises.adjustment import check_propensities, check_recorded
from opegym_evaluators.premises.drift import (
    check_changing_dynamics,
    check_drift,
)
from opegym_evaluators.premises.hidden_state import WHOLE_STATE, check_hidden_state, for_target
from opegym_evaluators.premises.independence import (
    check_episode_count,
)
from opegym_evaluators.premises.overlap import overlap
from opegym_evaluators.premises.private_information import (
    check_private_information,
)
from opegym_evaluators.results import (
    Finding,
    Score,
)


class Premise(enum.Enum):
    """What an `Estimator` takes to be true of a log. opegym tests each premise that it lists.

    Attributes
    ----------
    KNOWN_PROPENSITIES
        The propensities are the logger's. Estimated ones are only if it was fixed and saw no more.
    OVERLAP
        The logger often enough does what the target would, and the episodes have finished.
    NO_CONFOUNDING
        The observation is all that the logger saw.
    OBSERVED_STATE
        The observation is the whole state, so that its dynamics can be modelled.
    CONSTANT_DYNAMICS
        If steps are pooled, they have the same rewards and transitions.
    FIXED_LOGGER
        The logger did not learn, so the episodes are independent.
    """

    KNOWN_PROPENSITIES = enum.auto()
    OVERLAP = enum.auto()
    NO_CONFOUNDING = enum.auto()
    OBSERVED_STATE = enum.auto()
    CONSTANT_DYNAMICS = enum.auto()
    FIXED_LOGGER = enum.auto()


def check_log(data: Batch) -> list[Finding]:
    """Return the checks that need no target."""
    checks = [check_episode_count, check_hidden_state, check_changing_dynamics, check_drift]
    checks += [check_private_information] + [check_recorded] * bool(data.summary.known_propensities)
    return [check(data) for check in checks]


def check_premises(
    premises: Iterable[Premise], estimand: Estimand, score: Score
) -> Iterator[Finding]:
    """Yield what the checks of these premises find."""
    data, listed = estimand.data, set(premises)
    if Premise.KNOWN_PROPENSITIES in listed:
        yield from check_propensities(estimand)
    if Premise.OVERLAP in listed:
        yield from overlap(estimand, score)
    if Premise.OBSERVED_STATE in listed and data.longest > 1:
        yield for_target(estimand, replace(check_hidden_state(data), assumes=(WHOLE_STATE,)))
    if Premise.NO_CONFOUNDING in listed:
        yield check_hidden_state(data)
        yield check_private_information(data)
    if Premise.CONSTANT_DYNAMICS in listed and data.longest > 1 and pools_steps(estimand):
        yield check_changing_dynamics(data)
    if Premise.FIXED_LOGGER in listed:
        yield check_drift(data)
