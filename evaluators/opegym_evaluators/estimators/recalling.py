"""A method that `auto` gives as much of the past as its own check of the state asks for."""

import math
from collections.abc import Callable
from contextlib import suppress

from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import STRICT, Batch, Dataset, Estimand
from opegym_evaluators.data.history import MOST_COUNTED
from opegym_evaluators.estimators.base import Estimator, Nuisances, Result
from opegym_evaluators.options import TOTAL, History, checked_history
from opegym_evaluators.premises.hidden_state import PAST_THAT_MATTERS
from opegym_evaluators.premises.private_information import has_memory_of_its_own
from opegym_evaluators.results import Score

_NO_SIGN = 0.2  # A p-value.
_ROUNDS, _LONGEST_COURSE = 3, 30
_SHORT, _MOST_COLUMNS = 8, 60  # Episodes whose whole history can be the state.


class Recalling(Estimator):
    """The `method`, on a state that grows until the past adds nothing to it."""

    def __init__(self, method: Estimator) -> None:
        self.method, self.name = method, method.name

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        return self.method.estimate(data, nuisances)

    def search(self, estimand: Estimand, run: Callable[[History], Result]) -> Result:
        """Return the first result that passes the check of the state, or else the first of all."""
        history = _from_the_start(estimand.data)
        found = first = run(history)
        # No history is enough if the logger saw a state that lasts.
        if not wanted_by(first) or has_memory_of_its_own(estimand.data):
            return first
        with suppress(NotApplicableError):
            for _ in range(_ROUNDS):
                if not _has_an_end(wanted := wanted_by(found)):
                    break
                found = run(history := _joined(history, wanted))
                if not wanted_by(found):
                    break
            data = estimand.data
            width = data.longest * data.info.observation_space.width
            if not _explains(found, first) and data.longest <= _SHORT and width <= _MOST_COLUMNS:
                found = run(checked_history(data.longest - 1))
        return found if _explains(found, first) else first


def _explains(found: Result, first: Result) -> bool:
    """Return whether the check passes with history by more than the loss of power could give."""
    after, before = (x.estimate.diagnostics.get("hidden_state_p", 1.0) for x in (found, first))
    return not wanted_by(found) and after >= min(before / STRICT, _NO_SIGN)


def _has_an_end(wanted: History) -> bool:
    """Return whether a sign is a late effect, or momentum.

    Older observations and rewards tell of a trait that lasts. A summary of them would pass the check
    long before it told all of that trait.
    """
    return all(name == "action" or reach in (1, 2) for name, reach in wanted)


def _from_the_start(data: Batch) -> History:
    """Return the actions' total if one final outcome leaves the check too little power to ask for it."""
    actions = math.prod(data.info.action_space.counts or ())
    is_course = 2 < data.longest <= _LONGEST_COURSE and actions <= MOST_COUNTED
    is_weak = is_course and not data.discrete and data.summary.pays_only_at_the_end
    return (("action", TOTAL),) if is_weak else ()


def wanted_by(result: Result) -> History:
    """Return the history that a result's check of the state asks for."""
    return checked_history(result.estimate.diagnostics.get(PAST_THAT_MATTERS, 0))


def _joined(history: History, more: History) -> History:
    """Return both histories. Where lags that are already there are asked for, they reach one further."""
    lags = {name: reach for name, reach in history if isinstance(reach, int)}
    lags |= {
        name: max(reach, lags.get(name, 0) + 1) for name, reach in more if isinstance(reach, int)
    }
    totals = dict.fromkeys(each for each in (*history, *more) if each[1] == TOTAL)
    return (*lags.items(), *totals)
