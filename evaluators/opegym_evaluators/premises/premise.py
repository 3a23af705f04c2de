"""The premises that a method may declare, and those that every method takes for granted."""

import enum
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_core.data.log import NO_TIME_LIMIT
from opegym_core.errors import NotApplicableError
from opegym_core.files.reading.layout import ABSENT_COLUMN
from opegym_core.files.scanning.survey import UNORDERED
from opegym_core.policies.base import Policy
from opegym_evaluators.data import Batch, Estimand, effective_count, logged_returns, margin
from opegym_evaluators.data.choices import target_choices
from opegym_evaluators.nuisance.counted import pools_steps
from opegym_evaluators.nuisance.densities import fitted_densities
from opegym_evaluators.nuisance.fitted_logger import batches, fit_logger
from opegym_evaluators.nuisance.propensities import (
    action_design_effect,
    audit_propensities,
    has_true_propensities,
    propensity_source,
)
from opegym_evaluators.premises.censoring import check_censoring
from opegym_evaluators.premises.drift import (
    check_changing_dynamics,
    check_drift,
    check_reward_drift,
)
from opegym_evaluators.premises.hidden_state import check_hidden_state
from opegym_evaluators.premises.overlap import LEAST_SAMPLE_SIZE, overlap
from opegym_evaluators.premises.private_information import (
    NO_CONFOUNDER,
    check_logger_memory,
    check_private_information,
    logger_memory_p,
)
from opegym_evaluators.premises.units import check_independence, check_unit_count
from opegym_evaluators.results import (
    Finding,
    Score,
    assumed,
    passed,
    tested,
    untested,
)

_BANDS = [0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9]
_TOLERATED_RATIO = 1.25  # Every classifier is a little off, and a large log would show it.
_UNSAMPLED = (
    "No rows were left out for their action or outcome. If they were sampled at known rates, name "
    "the column of inverse rates with read_log(weight=)."
)
_WEIGHTED = "Each episode was kept with a chance in inverse proportion to its weight."
_CAP = "Keep more of the kind that weighs most, or evaluate that kind apart."
_NOT_SORTED = (
    "A scan cannot put the rows in order of time. Sort the files, or open the log with read_log. If "
    "their order means nothing, say so with ordered=False."
)
_FILL_IN = "Add the column to every file. Leave its cells empty only where nobody knew the value."
_ENOUGH_TO_TEST, _MOST_THINNING = 2000, 5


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


_FEWEST_EPISODES = 20
_NO_MASKS = (
    "The target obeys action masks, but the log has none, so it is valued as if every action were "
    "allowed. Record the masks, or name their column with action_mask=."
)
_NO_HINT = 0.1
_NO_ROBUST_ESTIMATE = (
    "The target is known only at the logged actions, so no outcome model can correct an error in "
    "fitted propensities. Give the whole policy, or record the propensities."
)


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
        yield from _known_propensities(estimand)
    if Premise.OVERLAP in listed:
        if not data.has_drop_out:  # Those who dropped out are weighed for.
            yield check_finished(estimand, score)
        yield from overlap(estimand, score)
    if Premise.NO_CONFOUNDING in listed:
        yield check_hidden_state(data)
        yield check_private_information(data)
    if Premise.OBSERVED_STATE in listed and data.longest > 1:
        yield replace(check_hidden_state(data), assumes=("The observation is the whole state.",))
    if Premise.CONSTANT_DYNAMICS in listed and data.longest > 1 and pools_steps(estimand):
        yield check_changing_dynamics(data)
    if Premise.FIXED_LOGGER in listed:
        yield check_drift(data)


def _known_propensities(estimand: Estimand) -> Iterator[Finding]:
    data, source = estimand.data, propensity_source(estimand)
    if source == "recorded":
        yield check_recorded(data)
        return
    fitted, continuous = source == "fitted", data.info.action_space.counts is None
    if fitted and continuous:
        yield check_calibration(data, *fitted_densities(data, estimand.options).in_bands())
    elif fitted:
        action = spaces.to_index(data.info.action_space, data.log.action)
        yield check_calibration(data, fit_logger(data, estimand.options).probabilities, action)
    if fitted and not _has_robust_estimate(estimand):
        yield untested("miscalibrated-propensities", _NO_ROBUST_ESTIMATE)
    if data.discrete or not has_true_propensities(data):
        yield check_private_information(data)
    else:
        yield assumed("logger-saw-more", NO_CONFOUNDER)
    if data.longest > 1:
        yield check_logger_memory(data)
        # A hidden state is harmless if the logger clearly did not act on it.
        if logger_memory_p(data) < _NO_HINT:
            yield check_hidden_state(data)
    if fitted and not continuous and batches(data) is not None:
        yield passed("adaptive-log", "The propensities are fitted for each version of the logger.")
    else:
        yield check_drift(data)


def _has_robust_estimate(estimand: Estimand) -> bool:
    """Return whether Q can be averaged over the target, or it has one action on each row."""
    if isinstance(estimand.target.policy, Policy) or np.isin(estimand.target.taken, (0, 1)).all():
        return True
    try:
        target_choices(estimand)
    except NotApplicableError:
        return False
    return True


def check_episode_count(data: Batch) -> Finding:
    count = data.clusters.count
    advice = f"Collect at least {_FEWEST_EPISODES - count} more."
    kind = "episodes" if data.clusters.declared is None else "units"
    message = f"{count} {kind} are too few to judge an interval by. {advice}"
    return tested("few-episodes", count, fails=count < _FEWEST_EPISODES, message=message)


def check_finished(estimand: Estimand, score: Score) -> Finding:
    """Return the check that few are unfinished. Long ones are likeliest to be, which is a bias."""
    data, fails = estimand.data.whole, False
    unfinished = data.episodes - data.summary.finished
    if unfinished and (data.ends_early or data.info.from_table):
        errors = logged_returns(estimand.data, estimand.gamma)[1]
        bias = (
            unfinished / data.episodes * math.sqrt(estimand.data.summary.finished * errors @ errors)
        )
        fails = (
            score.influence is None or bias > margin(score.influence, estimand.options.level) / 4
        )
    return tested(
        "unfinished-episodes",
        unfinished,
        fails=fails,
        notable=unfinished > 0,
        message=f"{unfinished:,} of {data.episodes:,} episodes have no ending and are left out of the "
        "weighted returns. If they ran into a time limit, declare horizon=; otherwise let them finish.",
    )


def check_target(estimand: Estimand) -> Iterator[Finding]:
    """Yield any sign that the target will not act on this log as its owner means it to."""
    policy = estimand.target.policy
    for code, message in policy.doubts:
        yield tested(code, None, fails=True, message=message)
    obeys_masks = isinstance(policy, Policy) and policy.obeys_masks
    if obeys_masks and "action_mask" in estimand.data.whole.summary.lacks:
        yield tested("missing-masks", None, fails=True, message=_NO_MASKS)


def check_recorded(data: Batch) -> Finding:
    fault, excess = audit_propensities(data)
    if fault is not None:
        return Finding("wrong-propensities", "failed", excess, fault.message, fault)
    if data.info.action_space.counts is None:
        return passed("wrong-propensities", "Wrong densities would show in the mean weight.")
    return tested("wrong-propensities", excess, fails=False, message="")


def check_calibration(data: Batch, probabilities: FloatArray, action: IntArray) -> Finding:
    """Return the check that each action is as frequent as predicted, in bands of that prediction."""
    weight, logged = data.weights[data.log.episode], (np.arange(len(action)), action)
    bands, actions = len(_BANDS) + 1, probabilities.shape[1]
    band = np.searchsorted(_BANDS, probabilities) + bands * np.arange(actions)
    mass = weight[:, None] * probabilities
    expected = totals(band.ravel(), mass.ravel(), bands * actions)
    # Weights may follow the action, so a count varies by the larger of the two sums of squares.
    variance = totals(band.ravel(), (mass * (weight[:, None] - mass)).ravel(), bands * actions)
    if data.is_weighted:
        variance = np.maximum(variance, totals(band[logged], weight**2, bands * actions))
    variance *= action_design_effect(data, probabilities[logged])
    found = totals(band[logged], weight, bands * actions)
    tolerated = np.clip(found, expected / _TOLERATED_RATIO, expected * _TOLERATED_RATIO)
    z = np.abs(found - tolerated) / np.sqrt(variance + 1)
    return tested(
        "miscalibrated-propensities",
        z.max(),
        fails=z.max() >= -ndtri(0.005 / np.count_nonzero(expected)),
        message=f"Where the propensity model expects an action {expected[z.argmax()]:.0f} times, it was "
        f"taken {found[z.argmax()]:.0f} times. Pass a better propensity_model=, or record the propensities.",
    )


def check_table(estimand: Estimand, allows_for_drop_out: bool) -> Iterator[Finding]:
    data = estimand.data
    info, clusters = data.info, data.clusters
    if clusters.declared is not None:
        yield assumed("repeated-units", f"The log's {clusters.count:,} units are independent.")
        yield check_unit_count(effective_count(data.clusters.sums(data.weights)))
    elif info.from_table and not info.independent:
        yield check_independence(data)
    if data.is_weighted or info.from_table:
        yield assumed("sampled-rows", _WEIGHTED if data.is_weighted else _UNSAMPLED)
    if NO_TIME_LIMIT in info.notes:
        yield assumed("unfinished-episodes", NO_TIME_LIMIT)
    if absent := [note for note in info.notes if note.startswith(ABSENT_COLUMN)]:
        yield tested("absent-column", None, fails=True, message=f"{absent[0]} {_FILL_IN}")
    if data.is_weighted:
        yield from _check_weights(data)
    if info.from_table or data.is_censored:
        yield from check_censoring(estimand, allows_for_drop_out)
    if info.from_table and data.longest == 1:
        if info.ordered:
            yield check_reward_drift(data)
        elif UNORDERED in info.notes:
            yield untested("reward-drift", _NOT_SORTED)


def _check_weights(data: Batch) -> Iterator[Finding]:
    size = effective_count(data.weights)
    if size < LEAST_SAMPLE_SIZE:
        message = f"The sampling weights leave {size:.1f} episodes in effect. {_CAP}"
        yield tested("low-sample-size", size, fails=True, message=message)
    # A fault could move the estimate, and yet hide from tests on a much smaller log.
    if (left := data.thinned.episodes) < min(_ENOUGH_TO_TEST, size / _MOST_THINNING):
        reason = f"The sampling weights leave only {left:,} episodes to test the log by. {_CAP}"
        yield untested("sampled-rows", reason)
