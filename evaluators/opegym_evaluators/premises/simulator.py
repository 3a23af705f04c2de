"""Can a learned simulator be trusted with a target? That its members agree is no evidence."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray, ratio
from opegym_evaluators.data import Batch, Estimand, cached, margin
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.nuisance.simulator.fit import (
    NEGLIGIBLE_STEP_EFFECT,
    TOLERABLE_GAP,
    SimulatorFit,
    clear_gap,
    simulator_for,
    without_jumps,
)
from opegym_evaluators.nuisance.simulator.value import simulated_value
from opegym_evaluators.premises.drift import SAME_EVERY_STEP
from opegym_evaluators.premises.hidden_state import (
    FAINT,
    LATE_EFFECTS,
    WHOLE_STATE,
    check_errors,
    check_hidden_state,
    for_target,
)
from opegym_evaluators.premises.partial import (
    TOO_FEW_ROWS,
    errors_on_propensities,
    errors_on_the_past,
)
from opegym_evaluators.premises.private_information import NO_CONFOUNDER, check_private_information
from opegym_evaluators.results import BiasBound, Finding, Score, tested, untested

_MOST_OUTSIDE, _MOST_IMPROBABLE = 0.2, 0.05  # Shares of the simulated steps.
_MOST_LEAVING = 0.25  # Of the rollouts. What lies just past the log may be a cliff.
_NEGLIGIBLE_SHARE, _ROUNDING = 1e-3, 1e-6
_TRUNCATIONS_END = (
    "Truncations before the horizon are part of the task. If they only cut the recording, give those "
    "episodes neither end flag."
)
_LITTLE_NOISE = 0.1  # Of an outcome's variance.


def covered_region(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield whether the target stays where the log has been, and the bias bound where it leaves."""
    found = simulated_value(estimand)
    yield tested(
        "no-overlap",
        found.outside_share,
        fails=found.outside_share > _MOST_OUTSIDE or found.leaving_share > _MOST_LEAVING,
        message=f"In {found.leaving_share:.0%} of its rollouts the target leaves the observations "
        f"and actions that the log covers, and {found.outside_share:.0%} of its steps come after "
        "that. Log with a policy nearer the target.",
        bias_bound=found.outside_bias,
        lasting=1.0,
        assumes=(
            "Outside the log's region, an episode earns no more and no less than some logged or "
            "simulated one did, but for one reward from any declared reward_range.",
        ),
    )
    yield tested(
        "low-sample-size",
        found.improbable_share,
        fails=found.improbable_share > _MOST_IMPROBABLE,
        message=f"At {found.improbable_share:.0%} of the simulated steps, the target takes an action "
        "that the logger all but never took there. Log with more exploration.",
    )
    assert score.influence is not None
    rollouts, tolerance = found.rollouts, margin(score.influence, estimand.options.level)
    yield tested(
        "impossible-value",
        excess := abs(rollouts.returns.mean() - score.value),
        fails=excess > tolerance + _ROUNDING * abs(score.value),
        message=f"The rollouts earn {rollouts.returns.mean():.6g}, outside the possible returns. "
        "The nearest possible value is shown. Log with a policy nearer the target.",
    )
    if estimand.data.horizon is None:
        # An episode that is cut off might have gone on to earn as much again.
        running = float(rollouts.running.mean() * estimand.gamma ** rollouts.lengths.max())
        lost = running * (abs(score.value) + rollouts.returns.std())
        yield tested(
            "endless-episodes",
            running,
            fails=running > _NEGLIGIBLE_SHARE and lost > tolerance / 2,
            message=f"{rollouts.running.mean():.1%} of the simulated episodes outlast the longest "
            "in the log, and are cut there. Declare horizon=, or use a smaller gamma.",
        )


def faithful_simulator(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield whether the simulator reproduces the returns and endings of held-out episodes."""
    fit = simulator_for(estimand)
    test, data, log = fit.backtest, estimand.data, estimand.log
    logged_return, replayed_return, logged_endings, predicted_endings = (
        float(np.average(by_episode, weights=data.weights)) for by_episode in test
    )
    cut_early = bool((fit.transitions.ends[log.last_rows] & ~log.terminated).any())
    return_gap = clear_gap(data, test.replayed_returns - test.logged_returns)
    ending_gap = clear_gap(data, test.predicted_endings - test.logged_endings)
    deviation = np.average((test.logged_returns - logged_return) ** 2, weights=data.weights) ** 0.5
    # Where all returns are much alike, a gap is judged by their size instead.
    spread = max(deviation, 0.1 * np.average(np.abs(test.logged_returns), weights=data.weights))
    gaps = np.abs([return_gap, ending_gap])
    tolerances = np.array([spread, logged_endings]) * TOLERABLE_GAP
    worst = float(ratio(gaps, tolerances).max())
    yield tested(
        "failed-backtest",
        worst,
        fails=worst > 1,
        message=f"Replayed in the simulator, held-out episodes earn {replayed_return:.4g} "
        f"and end {predicted_endings * len(log):,.0f} times. In the log they earn "
        f"{logged_return:.4g} and end {logged_endings * len(log):,.0f} times. Collect "
        "more episodes, or add to the observation what the rewards depend on.",
        assumes=(_TRUNCATIONS_END,) * cut_early,
    )
    if not fit.dynamics.clock:
        yield tested(
            "changing-dynamics",
            fit.step_effect,
            fails=fit.step_effect > NEGLIGIBLE_STEP_EFFECT,
            message="The simulator's errors follow the step, so pooling the steps is wrong. Fit "
            "it with pool=False.",
            assumes=(SAME_EVERY_STEP,),
        )


def unforeseeable_errors(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield whether the past or the logger knows more of what happens next than the simulator.

    Networks blur the rare jumps of a smooth system, and anything that marks those steps predicts
    their errors. So a sign that shows only there is judged by what it does to the target's value.
    """
    data = estimand.data
    (past, past_at_jumps), (logger, logger_at_jumps) = _check_errors(data, simulator_for(estimand))
    terms = simulated_value(estimand).corrections[:, None]
    scaled = ratio(terms, terms.std())
    if past_at_jumps:
        found = errors_on_the_past(data.thinned, scaled[data.thinned_rows], False)
        bias = found.size * float(terms.std()) * len(terms)
        if not (found.matters and found.size > FAINT):
            past = tested(
                "hidden-state",
                past.statistic,
                fails=False,
                notable=True,
                message="The past predicts what happens at rare steps, such as collisions. The "
                "interval allows for as large an effect on the value as the log leaves open.",
                bias_bound=BiasBound(bias, bias),
            )
    yield for_target(estimand, past)
    misfit = logger.outcome == "failed" and (past_at_jumps or logger_at_jumps)
    yield _check_logger(data, scaled) if misfit else logger


@cached
def _check_errors(data: Batch, fit: SimulatorFit) -> list[tuple[Finding, bool]]:
    """Return the checks of the past and of the logger, and whether each fails only at rare jumps."""
    residuals, found = fit.residuals(), []
    usual = without_jumps(residuals)
    for check in (_check_past, _check_logger):
        finding = check(data, residuals)
        smooth = finding.outcome == "failed" and not data.discrete and _determined(usual[:, 2:])
        found.append((finding, smooth and check(data, usual).outcome == "passed"))
    return found


def _determined(residuals: FloatArray) -> bool:
    noise = residuals.var(axis=0)
    return bool(noise.any() and np.median(noise[noise > 0]) < _LITTLE_NOISE)


def _check_past(data: Batch, residuals: FloatArray) -> Finding:
    """Return the common check of hidden state, or for features the same on the simulator's errors.

    The common check's regression is coarse. Where outcomes are all but determined, it takes its own
    misfit for a hidden state, and it overlooks an unseen speed. There the simulator's errors decide.
    """
    common = check_hidden_state(data)
    if data.summary.longest == 1:
        return common
    too_coarse = common.outcome == "failed" and _determined(residuals)
    if not data.discrete and (too_coarse or common.outcome == "passed"):
        advice = f"Add what it omits, such as speeds. {LATE_EFFECTS}"
        common = check_errors(data, residuals, advice, of_belief=False)
    return replace(common, assumes=(WHOLE_STATE,))


def _check_logger(data: Batch, residuals: FloatArray) -> Finding:
    if data.discrete or not has_true_propensities(data):
        return check_private_information(data)
    found = errors_on_propensities(data, residuals[data.thinned_rows])
    if not found.ran:
        return untested("logger-saw-more", TOO_FEW_ROWS)
    return tested(
        "logger-saw-more",
        found.p_value,
        fails=found.matters,
        message="The recorded propensities predict the simulator's errors, so the logger saw more "
        "than the log shows. Use 'wdr', or add what it saw to the observation.",
        assumes=(NO_CONFOUNDER,),
    )
