"""What true propensities show of what the logger saw."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import totals
from opegym_evaluators.data import Batch, Spreads, cached, combine
from opegym_evaluators.nuisance.propensities import has_true_propensities, situation_keys

ROUNDING = 0.01  # Log-propensities closer than this are the same one, rounded.
_ROUNDED_TOTAL = 0.05
_DECAY = 0.15  # How far a schedule of exploration may move them within one version.
_ENOUGH_REPEATS = 30
_RECURRING_SHARE = 0.5


class Spread(NamedTuple):
    """How far log-propensities differ between rows that are alike, and how many rows repeat one."""

    widest: float
    repeats: int
    #: Of the propensities of the actions that were taken in one situation.
    largest_total: float

    def fits_one_rule(self) -> bool:
        """Return whether one rule could give them. A switch between sets of actions shows in the total."""
        return self.widest <= ROUNDING and self.largest_total < 1 + _ROUNDED_TOTAL

    def shows_one_rule(self) -> bool:
        return self.fits_one_rule() and self.repeats >= _ENOUGH_REPEATS


@cached
def propensity_spread(data: Batch, *names: str) -> Spread:
    """Return the spread among rows that share the observation, the action and the named keys."""
    assert data.log.propensity is not None
    keys = [*situation_keys(data, *names), data.cells.action]
    spreads = Spreads.of(keys, np.log(data.log.propensity))
    total = totals(combine(*spreads.keys[:-1]), np.exp(spreads.sums[0]), 0)
    return Spread(spreads.widest, data.steps - len(spreads), float(total.max()))


def policy_is_constant(data: Batch) -> bool:
    """Return whether the propensities show one rule, of the step and observation, all through."""
    if not has_true_propensities(data):
        return False
    if not data.discrete:
        return _spread_by_action(data).shows_one_rule()
    return propensity_spread(data, "step").shows_one_rule()


def _spread_by_action(data: Batch) -> Spread:
    """Return the spread among rows that share the action, since features never recur."""
    sums = data.summary.inverse_propensities.sum(axis=0)
    count, first, second = sums[sums[:, 0] > 0].T
    # If even one row differed by `widest`, the squared relative deviations would add up to this.
    squares = count * np.maximum(count * second / first**2 - 1, 0)
    widest = float(np.sqrt(squares.max(initial=0)))
    return Spread(widest, int((count - 1).sum()), float((count / first).sum()))


def propensities_follow_the_log(data: Batch) -> bool:
    """Return whether they show that the logger, which may learn or remember, saw only the log."""
    if not (data.discrete and has_true_propensities(data)):
        return False
    return (
        policy_is_constant(data)
        or propensity_spread(data, "version", "step", "previous action").shows_one_rule()
        or ("policy_version" not in data.summary.lacks and _constant_in_each_version(data))
        or _constant_after_each_history(data)
    )


def _constant_after_each_history(data: Batch) -> bool:
    """Return whether one history has one propensity. Many must recur, since first steps say little."""
    spread = propensity_spread(data, "version", "history")
    return spread.shows_one_rule() and spread.repeats >= _RECURRING_SHARE * data.steps


def _constant_in_each_version(data: Batch) -> bool:
    """Return whether each version has one rule, although a short one never meets a step twice."""
    across_steps = propensity_spread(data, "version")
    steady = across_steps.widest <= _DECAY and across_steps.repeats >= _ENOUGH_REPEATS
    return steady and propensity_spread(data, "version", "step").fits_one_rule()
