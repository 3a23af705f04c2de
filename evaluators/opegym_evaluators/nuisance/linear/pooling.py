"""Which steps share their rows in the linear Q-function."""

from collections.abc import Iterator

import numpy as np

from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import LEVEL, Estimand, cached
from opegym_evaluators.nuisance.linear.fit import LinearFit
from opegym_evaluators.nuisance.transitions import Layout

_SHORT, _LONG, _ROWS_FOR_A_STEP, _MOST_PHASES = 6, 30, 100, 8
_ROWS_FOR_A_BAND, _MOST_BANDS = 400, 8


@cached
def fit_linear(estimand: Estimand) -> LinearFit:
    """Return the fit that shares most rows between steps, unless its errors show that it should not."""
    others = layouts(estimand)
    fit = LinearFit(estimand, next(others))
    for layout in others:
        # Long control tasks fit badly in any layout, for another reason than the step.
        is_control = estimand.data.longest > _LONG and fit.misfit > fit.step_effect.size
        if is_control or (fit.step_effect.p_value >= LEVEL and not fit.misfit):
            break
        try:
            other, guide = LinearFit(estimand, layout), fit.terms.backed_up
        except NotApplicableError:  # It is too large, and the checks judge the fit in hand.
            break
        if other.loss(guide) < fit.loss(guide) or (fit.misfit and not other.misfit):
            fit = other
        else:  # What seemed the step's effect costs less than sharing fewer rows would.
            fit.is_best = True
            break
    return fit


def layouts(estimand: Estimand) -> Iterator[Layout]:
    """Yield the layouts to try, from the one that shares most. Short episodes need not share at all."""
    data, pool, actions = estimand.data, estimand.options.pool, estimand.data.info.action_space
    count = spaces.size(actions) if spaces.is_finite(actions) else 1
    has_rows = np.bincount(data.log.lengths)[-1] >= _ROWS_FOR_A_STEP * count
    if data.longest == 1 or pool is False or (pool is None and has_rows and data.longest <= _SHORT):
        yield Layout.by_step(estimand)
        return
    shared = Layout.shared(estimand)
    if shared is not None and len(shared.layers) <= _MOST_PHASES:
        yield shared
        if pool:
            return
    if not has_rows:
        yield Layout.in_bands(
            estimand, min(1 + data.steps // (_ROWS_FOR_A_BAND * count), _MOST_BANDS)
        )
    if has_rows or data.longest <= data.episodes:
        yield Layout.by_step(estimand)
