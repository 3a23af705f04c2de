"""Can the linear Q-function and its ratios be trusted? Their errors multiply, and no interval shows that."""

from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import ratio, totals
from opegym_evaluators.data import STRICT, Estimand, margin
from opegym_evaluators.nuisance.fitted_q import MOST_IMPOSSIBLE, impossible_share
from opegym_evaluators.nuisance.linear.fit import LinearFit
from opegym_evaluators.nuisance.linear.pooling import fit_linear
from opegym_evaluators.premises.drift import changing_dynamics
from opegym_evaluators.premises.independence import LEAST_SAMPLE_SIZE
from opegym_evaluators.premises.partial import avoided_actions
from opegym_evaluators.results import BiasBound, Finding, Score, tested

_TOLERABLE_MISFIT = 0.1  # Of the possible returns' range.
_MOST_UNSEEN = 4.0  # The prior's variance, over the noise's.
_MOST_NEGATIVE = 0.5  # True ratios are never negative. This is their sum, over that of all.
_ROUNDING = 1e-3
_MOST_AVOIDED = 0.01  # Of the target's steps.
_NEARER = "Log with a policy nearer the target."


def check_basis(estimand: Estimand) -> Iterator[Finding]:
    """Yield the checks that the basis can represent the target's Q-function."""
    fit, possible = fit_linear(estimand), estimand.returns.possible
    impossible = impossible_share(estimand, fit.terms.backed_up)
    yield tested(
        "diverged",
        impossible,
        fails=impossible > MOST_IMPOSSIBLE or not fit.q.is_stable,
        message=f"The fitted Q-values or ratios are unstable. {_NEARER} In long episodes, try a "
        "smaller gamma.",
    )
    # The ratios may be as wrong as they are large, and this is all that they could then add.
    reach = np.abs(fit.terms.weight) @ np.abs(fit.terms.residual) / estimand.data.weights.sum()
    bias = float(np.sqrt(fit.misfit) * reach)
    spread = estimand.data.discounted_sums(estimand.log.reward, estimand.gamma).std()
    yield tested(
        "poor-fit",
        fit.misfit,
        fails=bias > _TOLERABLE_MISFIT * (spread or possible.width),
        message="Neighbouring rows have like residuals, so the regression misses part of the "
        "dynamics, as it does in most control tasks. Use 'simulator'.",
        assumes=(
            "What the log shows of rewards and transitions changes smoothly between its rows.",
        ),
        bias_bound=BiasBound(bias, bias),
    )


def check_pooling(estimand: Estimand) -> Iterator[Finding]:
    """Yield the check that steps which share their rows have the same dynamics."""
    if (fit := fit_linear(estimand)).q.layout.pooled:
        found = fit.step_effect
        yield changing_dynamics(
            found.p_value, fails=found.matters and found.p_value < STRICT and not fit.is_best
        )


def check_ratios(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the checks that the log has been where the target goes."""
    fit, data = fit_linear(estimand), estimand.data
    assert score.influence is not None
    # Where the fit is all but exact, the ratios have nothing to correct.
    rounding = _ROUNDING * estimand.returns.rewards.width
    size, is_noisy = effective_steps(fit), fit.terms.residual.std() > rounding
    yield tested(
        "low-sample-size",
        size,
        fails=size < (LEAST_SAMPLE_SIZE if is_noisy else 1),
        message=f"The estimate rests on about {size:,.0f} of {data.steps:,} steps. {_NEARER}",
    )
    avoided, weight = _avoided_share(estimand, fit), fit.terms.weight
    negative = float(ratio(-weight[weight < 0].sum(), abs(weight.sum()))) * bool(is_noisy)
    unseen = float(ratio(fit.q.unseen_variance, score.influence @ score.influence + rounding**2))
    message = (
        f"At {avoided:.0%} of its steps the target takes an action that the logger all but never "
        "takes there. Let the logger try it."
        if avoided > _MOST_AVOIDED
        else f"The target goes where the log has not been, so the value is extrapolated. {_NEARER}"
    )
    yield tested(
        "no-overlap",
        max(avoided, negative),
        fails=avoided > _MOST_AVOIDED or negative > _MOST_NEGATIVE or unseen > _MOST_UNSEEN,
        message=message,
        diagnostics={"negative_weight": negative},
    )
    if data.horizon is None:
        # An episode that is cut off might have gone on to earn as much again.
        running = abs(float(fit.q.running[min(data.longest, fit.q.layout.steps)]))
        yield tested(
            "endless-episodes",
            running,
            fails=running * abs(score.value) > margin(score.influence, estimand.options.level) / 2,
            message=f"{running:.1%} of the target's episodes outlast the longest in the log. "
            "Declare horizon=, or use a smaller gamma.",
        )


def effective_steps(fit: LinearFit) -> float:
    """Return how many equal weights would be as precise as the ratios. A layer counts as its noise does."""
    weight, noise = fit.terms.weight, np.array(fit.q.noises) + 1e-300
    sums, squares = (totals(fit.layer, x, len(noise) + 1)[:-1] for x in (weight, weight**2))
    return float(ratio(noise @ sums**2, noise @ squares))


def _avoided_share(estimand: Estimand, fit: LinearFit) -> float:
    """Return the share of the target's steps at which it takes an action that the logger avoids."""
    if fit.moves.actions == 1:
        return 0.0
    data, log = estimand.data, estimand.log
    # A row stands for as much of the target as the row before it does.
    arriving = np.roll(fit.terms.weight, 1).clip(0)
    arriving[log.first_rows] = data.weights
    rows, avoided = avoided_actions(data)
    mass = np.vecdot(fit.moves.chances[rows], avoided)
    return float(ratio(arriving[rows] @ mass, arriving[rows].sum()))
