"""The target: was it fixed before the log was seen?"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import Array, FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Doubt, Policy
from opegym_core.policies.columns import by_row
from opegym_core.policies.tables import ConstantPolicy
from opegym_evaluators.data import STRICT, Estimand, cached, combine, examples
from opegym_evaluators.nuisance.optimism.cells import NEGLIGIBLE
from opegym_evaluators.nuisance.optimism.measure import optimism
from opegym_evaluators.nuisance.propensities import fit_propensities, propensity_source
from opegym_evaluators.results import NO_BIAS, Finding, Score, tested, towards
from opegym_evaluators.results.score import assumed

_FIXED = "The target was not fitted on these episodes, nor chosen by how it fares in them."
_TRAINED = (
    "The target was trained on this log, which flatters it. Use cross_validate, 'adaptive', or "
    "other episodes."
)
_FOLLOWS_NOISE = (
    "The target favours the actions that were lucky in this log, as one that was fitted on it does. "
    "{} Give its training to cross_validate, or evaluate it on other episodes. If it never saw "
    "these, say learned=False."
)
_FOLLOWS_ACTION = (
    "The target's column follows the logged action, given the observation, so it is no policy that "
    "could choose in the logger's place. Compute it without the action, or say how it changes the "
    "action with opegym.Shift. If it reads a column that "
    "the logger read too, add that to observation=."
)
_NO_MASKS = (
    "The target obeys action masks, but the log has none, so it is valued as if every action were "
    "allowed. Record the masks, or name their column with action_mask=."
)
_CLASSES = 7  # A prime, so that few shifts of an action's number leave its class as it was.


def check_target(estimand: Estimand, score: Score, allows_learned: bool) -> Iterator[Finding]:
    """Yield any sign that the target depends on this log, or will not act on it as it is meant to."""
    policy = estimand.target.policy
    faults = [*policy.doubts]
    if estimand.options.learned and not allows_learned:
        faults.append(Doubt("learned-target", _TRAINED))
    obeys_masks = isinstance(policy, Policy) and policy.obeys_masks
    if obeys_masks and "action_mask" in estimand.data.whole.summary.lacks:
        faults.append(Doubt("missing-masks", _NO_MASKS))
    for code, message in faults:
        yield tested(code, None, fails=True, message=message)
    if not estimand.options.learned:
        yield _check_fixed(estimand, score)
    if by_row(policy) is not None:
        with suppress(NotApplicableError):  # Such as a target that gives no action of its own.
            yield _check_precedes_action(estimand)


def _check_fixed(estimand: Estimand, score: Score) -> Finding:
    """Return the check that the target does not follow the log's noise. A hint widens the interval."""
    policy = estimand.target.policy
    is_known = "learned" in estimand.options.given or policy.predates_log
    can_test = estimand.data.info.action_space.counts is not None and not policy.has_memory
    if is_known or isinstance(policy, ConstantPolicy) or not can_test:
        return assumed("learned-target", _FIXED)
    errors, is_clear = optimism(estimand)
    excess = max(abs(errors) - NEGLIGIBLE, 0)
    bias = excess * float(np.linalg.norm(0 if score.influence is None else score.influence))
    # What a method allows for a learner's luck is the same luck.
    bias = max(bias - min(score.biases.get("adaptive-log", NO_BIAS)), 0)
    effect = (
        "That flatters it." if is_clear else "That may be chance, but the interval allows for it."
    )
    return tested(
        "learned-target",
        errors,
        fails=is_clear,
        notable=excess > 1,
        message=_FOLLOWS_NOISE.format(effect),
        assumes=(_FIXED,),
        bias_bound=towards(-bias * float(np.sign(errors))),
    )


@cached
def _check_precedes_action(estimand: Estimand) -> Finding:
    """Return the check that no action is logged more often than it should be, given the target's.

    Among the rows where the target takes one action, 1 / propensity adds up to at most their number
    for each logged action, unless the target knew that action. Less is a matter of overlap.
    """
    data, log, space = estimand.data, estimand.log, estimand.data.info.action_space
    wanted = _classes(space, estimand.target.draw(estimand.rng_for_actions()))[0]
    logged, volume = _classes(space, log.action)
    weight, cluster = data.weights[log.episode], data.clusters.of_episodes[log.episode]
    inverse = ratio(np.ones(log.steps), volume * fit_propensities(estimand).on_rows(data))
    # Recorded propensities may be rounded, and a model's may be further off.
    allowed = 1.25 if propensity_source(estimand) == "fitted" else 1.05
    part, surpluses = combine(wanted, cluster), []
    group, expected = wanted[examples(part)], allowed * totals(part, weight, 0)
    for each in np.unique(logged):
        counts = inverse * (logged == each)
        terms = totals(part, weight * counts, 0) - expected
        by_chance = totals(wanted, weight**2 * counts * (counts - 1), 0)
        variance = np.maximum(totals(group, terms**2, 0), by_chance)
        surpluses.append(ratio(totals(group, terms, 0), np.sqrt(variance)))
    most = float(np.max(surpluses))
    fails = most > -ndtri(STRICT / np.size(surpluses))
    return tested("target-saw-more", most, fails=fails, message=_FOLLOWS_ACTION)


def _classes(space: Space, action: Array) -> tuple[IntArray, FloatArray]:
    """Return each action's class, and the number or the volume of the actions in that class."""
    if space.counts is not None:
        index = spaces.to_index(space, action.astype(np.int64))
        rest = index % _CLASSES
        return rest, np.ceil((spaces.size(space) - rest) / _CLASSES)
    doses = action.reshape(len(action), -1)
    edges = np.quantile(doses[:, 0], np.linspace(0, 1, _CLASSES + 1))
    rank = np.searchsorted(edges[1:-1], doses[:, 0])
    volume = np.diff(edges)[rank] * np.prod(np.ptp(doses[:, 1:], axis=0))
    # A dose that was clipped has a probability, and no density.
    is_inside = ((doses > doses.min(axis=0)) & (doses < doses.max(axis=0))).all(axis=1)
    return rank, volume * is_inside
