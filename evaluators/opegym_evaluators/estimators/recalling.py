"""A method that `auto` gives as much of the past as its own check of the state asks for."""

from collections.abc import Callable
from contextlib import suppress

from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.estimators.base import Estimator, Nuisances, Result
from opegym_evaluators.options import TOTAL, History, checked_history
from opegym_evaluators.premises.hidden_state import PAST_THAT_MATTERS
from opegym_evaluators.premises.private_information import has_memory_of_its_own
from opegym_evaluators.results import Score

_ROUNDS = 3
_SHORT, _MOST_COLUMNS = 8, 60  # Episodes whose whole history can be the state.


class Recalling(Estimator):
    """The `method`, on a state that grows until the past adds nothing to it."""

    def __init__(self, method: Estimator) -> None:
        self.method, self.name = method, method.name
        self.allows_for_drop_out = method.allows_for_drop_out

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        return self.method.estimate(data, nuisances)

    def search(self, estimand: Estimand, run: Callable[[History], Result]) -> Result:
        """Return the first result that passes the check of the state, or else the one without history."""
        history: History = ()
        found = first = run(history)
        # No history is enough if the logger saw a state that lasts.
        if not _wanted(first) or has_memory_of_its_own(estimand.data):
            return first
        with suppress(NotApplicableError):
            for _ in range(_ROUNDS):
                found = run(history := _joined(history, _wanted(found)))
                if not _wanted(found):
                    return found
            data = estimand.data
            if (
                data.longest <= _SHORT
                and data.longest * data.info.observation_space.width <= _MOST_COLUMNS
            ):
                found = run(checked_history(data.longest - 1))
        return first if _wanted(found) else found


def _wanted(result: Result) -> History:
    return checked_history(result.estimate.diagnostics.get(PAST_THAT_MATTERS, 0))


def _joined(history: History, more: History) -> History:
    """Return both histories. Where lags that are already there are asked for, they reach one further."""
    lags = {name: reach for name, reach in history if isinstance(reach, int)}
    lags |= {
        name: max(reach, lags.get(name, 0) + 1) for name, reach in more if isinstance(reach, int)
    }
    totals = dict.fromkeys(each for each in (*history, *more) if each[1] == TOTAL)
    return (*lags.items(), *totals)
