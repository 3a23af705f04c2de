"""Can a fitted Q-function be trusted?"""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from opegym_core.arrays import ratio
from opegym_evaluators.data import STRICT, Estimand
from opegym_evaluators.nuisance.fitted_q import MOST_IMPOSSIBLE, FittedQ, fit_whole
from opegym_evaluators.premises.drift import SAME_EVERY_STEP, changing_dynamics
from opegym_evaluators.premises.independence import LEAST_SAMPLE_SIZE
from opegym_evaluators.results import Finding, Score, tested, untested

_LEAST_EFFICIENCY = 0.2
_EXPLAINED = 0.05  # Rewards with less variance left are all but a function of the features.


def sound_regressor(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the checks that the regressor can represent the target's Q-function."""
    fit, steps = fit_whole(estimand), estimand.data.steps
    yield tested(
        "diverged",
        fit.impossible_share,
        fails=fit.impossible_share > MOST_IMPOSSIBLE,
        message="Fitted Q-values left the possible range. Try another q_model=, or in long "
        "episodes a smaller gamma.",
        assumes=(
            "The regressor can represent the target's Q-function, also where the log is thin.",
        ),
    )
    if fit.pooled:
        yield _same_every_step(estimand, fit)
    if (size := fit.effective_steps) is None:
        yield untested("low-sample-size", "It needs the default regressor: leave out q_model=.")
        return
    yield tested(
        "low-sample-size",
        size,
        # Over many backups a small error in each compounds, so there the weights must be nearly even.
        fails=size < max(LEAST_SAMPLE_SIZE, _LEAST_EFFICIENCY * steps * fit.pooled),
        message=f"The estimate rests on about {size:,.0f} of {steps:,} steps, so it leans on the "
        "regressor where the log is thin. Log with a policy nearer the target.",
    )


def _same_every_step(estimand: Estimand, fit: FittedQ) -> Finding:
    """Return whether what the features leave unexplained of a reward follows the step."""
    if fit.reward_residual is None:
        reason = "It needs the default regressor. Leave out q_model=, or use pool=False."
        return untested("changing-dynamics", reason, assumes=(SAME_EVERY_STEP,))
    log, used = estimand.log, ~np.isnan(fit.reward_residual)
    residual, step = fit.reward_residual[used], log.step[used]
    if residual.var() <= _EXPLAINED * log.reward.var() + 1e-6 * np.abs(log.reward).max() ** 2:
        return changing_dynamics(1.0, fails=False)
    weight = estimand.data.weights[log.episode[used]]
    products = weight * residual * (step - np.average(step, weights=weight))
    p_value = float(2 * ndtr(-ratio(abs(products.sum()), np.sqrt(products @ products))))
    return changing_dynamics(p_value, fails=p_value < STRICT)
