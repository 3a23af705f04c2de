"""Does anything that the observation omits predict the linear Q-function's errors?

If nothing does, Q is the target's own, even where a column that does not matter has a memory.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.policies.columns import by_row
from opegym_evaluators.data import Estimand, cached, common, mid_ranks
from opegym_evaluators.data.correlation import Correlation, Residuals, clearest
from opegym_evaluators.nuisance.features import indicators, standardised
from opegym_evaluators.nuisance.linear.fit import LinearFit
from opegym_evaluators.nuisance.linear.pooling import fit_linear
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.premises.change import Change
from opegym_evaluators.premises.hidden_state import WHOLE_STATE, follows_the_past, for_target
from opegym_evaluators.premises.partial import EXPLAINED
from opegym_evaluators.premises.past import Window, windows
from opegym_evaluators.premises.private_information import (
    NO_CONFOUNDER,
    check_habit,
    check_private_information,
)
from opegym_evaluators.results import Finding, passed, tested

_LEADING_AXES, _MOST_ACTIONS = 3, 4
# Misfit alone seldom correlates the errors and the propensities this much. It is mostly under 0.1.
_SHARED_MISFIT = 0.2
_ROUNDING = 1e-4  # Of the largest reward.


class Foreseen(NamedTuple):
    """How the errors follow the `past`, and how what the `logger` or `target` knows moves the value."""

    past: Correlation
    logger: Change
    target: Change
    #: How the errors follow the propensities on all rows, of which the target may weigh few.
    propensities: Correlation
    #: What the basis leaves of each reward, on the rows that were tested.
    reward_errors: FloatArray


@cached
def foreseen(estimand: Estimand) -> Foreseen:
    """Return those correlations, once the basis is taken out of both sides on other episodes."""
    data, fit = estimand.data, fit_linear(estimand)
    rows = np.intersect1d(data.spaced_rows, data.thinned_rows, assume_unique=True)
    log, action = data.log, common(fit.moves.action[rows], _MOST_ACTIONS)
    kinds, signals = _signals(fit, rows, action)
    past: list[Window] = list(windows(signals, log.step[rows]))
    recorded = (
        np.ones(log.steps) if log.propensity is None else np.nan_to_num(log.propensity, nan=1)
    )
    columns = [log.reward[rows], -np.log(recorded[rows].clip(1e-6)), *(x.sums for x in past)]
    left = fit.unexplained(rows, np.column_stack(columns))
    errors = np.column_stack([fit.terms.residual[rows], left[:, 0]]) * (
        fit.moves.weight[rows, None] > 0
    )
    errors *= np.abs(errors) > _ROUNDING * np.abs(log.reward).max()
    # The rows count as they do in the fit, which leaves the others a misfit of their own.
    later, by_window = (
        (log.step[rows, None] > 0) * np.sqrt(fit.moves.regression_weight[rows, None]),
        [],
    )
    residuals = Residuals(errors * later, fit.blocks(rows), action)
    for window, sums in zip(past, np.hsplit(left[:, 2:], max(len(past), 1)), strict=False):
        # Where the present all but tells the past, what is left of it is only misfit.
        is_new = sums.var(axis=0) > EXPLAINED * window.sums.var(axis=0) + 1e-12
        found = residuals.correlations(sums * later * is_new)
        by_window += [x._replace(lags=window.lags, signal=kinds[x.column]) for x in found]
    # The ratios stand for the usual chances of an action, and a row's own would weigh it otherwise.
    terms = fit.terms.weight[rows] * errors[:, 0] / data.weights.sum() * log.steps / len(rows)
    noise = float(np.linalg.norm(terms)) * (len(rows) / log.steps) ** 0.5
    by_logger, by_target = (
        Change(float(moved.sum()), float(np.linalg.norm(moved)), noise)
        for moved in (terms * left[:, 1], terms * (fit.moves.nearness[rows] - 1))
    )
    anywhere = Residuals(errors, fit.blocks(rows), action).correlations(left[:, 1:2])
    reward_errors = totals(rows, errors[:, 1], log.steps)
    return Foreseen(clearest(by_window), by_logger, by_target, clearest(anywhere), reward_errors)


def _signals(fit: LinearFit, rows: IntArray, action: IntArray) -> tuple[list[str], FloatArray]:
    """Return what each row may leave behind, standardised, with the kind of each column."""
    moves, log, width = fit.moves, fit.moves.log, fit.q.layout.encoding.width
    inputs = moves.logged[rows]
    taken = (
        indicators(action)[:, 1:] if moves.actions > 1 else inputs[:, width + fit.q.layout.clock :]
    )
    if moves.actions > 2:  # Actions are often amounts.
        taken = np.column_stack([moves.action[rows], taken])
    parts = {
        "observation": inputs[:, :width] @ fit.q.basis.axes[:width, :_LEADING_AXES],
        "action": taken[:, : 2 * _MOST_ACTIONS],
        "reward": mid_ranks(log.reward[rows], 0 * rows)[:, None],
    }
    kinds = [kind for kind, columns in parts.items() for _ in columns.T]
    return kinds, standardised(np.hstack(list(parts.values())))


@cached
def check_state(estimand: Estimand) -> Finding:
    """Return the check that the past says nothing of the errors."""
    if estimand.data.longest == 1:
        return passed("hidden-state", "Episodes of one step have no past.")
    finding = replace(follows_the_past(foreseen(estimand).past), assumes=(WHOLE_STATE,))
    return for_target(estimand, finding, foreseen(estimand).reward_errors)


def check_logger(estimand: Estimand) -> Iterator[Finding]:
    """Yield the check that the logger knew no more of the errors than the log does."""
    data = estimand.data
    if not has_true_propensities(data):
        yield check_private_information(data)
        yield check_habit(data)
        return
    found, anywhere = foreseen(estimand).logger, foreseen(estimand).propensities
    yield tested(
        "logger-saw-more",
        found.p_value,
        fails=found.is_clear or (anywhere.matters and anywhere.size > _SHARED_MISFIT),
        message="The recorded propensities predict the regression's errors, so the logger may have "
        "seen more than the log shows. Use 'wdr', or add what it saw to the observation.",
        assumes=(NO_CONFOUNDER,),
        bias_bound=found.bias_bound,
    )


def check_target_choices(estimand: Estimand) -> Finding:
    """Return the check that the rows on which the target would act otherwise do not move the value.

    They do if a target given by row knows more than the state. For any other, that is mere misfit.
    """
    found = foreseen(estimand).target
    return tested(
        "target-saw-more",
        found.p_value,
        fails=found.is_clear and by_row(estimand.target.policy) is not None,
        message="The target's choices predict the regression's errors, so it acts on something "
        "that the observation omits. Add that to observation=.",
        bias_bound=found.bias_bound,
    )
