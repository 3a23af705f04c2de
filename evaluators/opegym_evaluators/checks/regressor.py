"""Can a fitted Q-function be trusted?"""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from opegym_core.arrays import FloatArray, ratio
from opegym_evaluators.checks.changing_dynamics import SAME_EVERY_STEP, changing_dynamics
from opegym_evaluators.fits.fitted_q import MOST_IMPOSSIBLE, FittedQ, fit_whole
from opegym_evaluators.results import Finding, Score, tested, untested
from opegym_evaluators.sample import Question

_LEAST_SAMPLE_SIZE, _LEAST_EFFICIENCY = 50, 0.2
_RESIDUAL_LEVEL = 2 * ndtr(-3.5)  # Strict, since a regressor's own misfit also leaves patterns.


def sound_regressor(question: Question, score: Score) -> Iterator[Finding]:
    """The regressor can represent the target's Q-function, also where the log is thin."""
    fit, steps = fit_whole(question), question.sample.steps
    yield tested(
        "diverged",
        fit.impossible_share,
        fails=fit.impossible_share > MOST_IMPOSSIBLE,
        message="Fitted Q-values left the possible range. Try another q_model=, or a smaller gamma.",
        assumes=(
            "The regressor can represent the target's Q-function, also where the log is thin.",
        ),
    )
    if fit.data.pooled:
        reason = "The test needs the default regressor, and rewards that it does not explain."
        yield untested("changing-dynamics", reason, assumes=(SAME_EVERY_STEP,))
    if (size := fit.effective_steps) is None:
        yield untested("extrapolation", "The test needs the default regressor.")
        return
    yield tested(
        "extrapolation",
        size,
        # Over many backups a small error in each compounds, so there the weights must be nearly even.
        fails=size < max(_LEAST_SAMPLE_SIZE, _LEAST_EFFICIENCY * steps * fit.data.pooled),
        message=f"The estimate rests on about {size:,.0f} of {steps:,} steps, so it leans on the "
        "regressor where the log is thin. Log with a policy nearer the target.",
    )
    yield from _patterns_in_residuals(fit)


def _patterns_in_residuals(fit: FittedQ) -> Iterator[Finding]:
    """What the features leave unexplained of a reward should not follow the step before, or the step."""
    log, residual = fit.data.log, fit.reward_residual
    assert residual is not None
    later = np.flatnonzero(fit.data.usable & (log.step > 0))
    negligible = 0.05 * log.reward.var() + 1e-6 * np.abs(log.reward).max() ** 2
    if len(later) < 30 or residual[later].var() < negligible:
        return

    def follows_p(values: FloatArray) -> float:
        products = residual[later] * (values - values.mean())
        return float(2 * ndtr(-ratio(abs(products.sum()), np.sqrt(products @ products))))

    action_before = log.action[later - 1].reshape(len(later), -1)[:, 0].astype(float)
    p_value = min(follows_p(residual[later - 1]), follows_p(action_before))
    message = (
        "The step before predicts the reward, so the observation is not the whole state. "
        "Add its history, or record propensities."
    )
    yield tested("hidden-state", p_value, fails=p_value < _RESIDUAL_LEVEL, message=message)
    if fit.data.pooled:
        p_value = follows_p(log.step[later].astype(float))
        yield changing_dynamics(p_value, fails=p_value < _RESIDUAL_LEVEL)
