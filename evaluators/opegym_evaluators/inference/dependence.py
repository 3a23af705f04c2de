"""What cross-validation adds to an interval, since each fold's policy learned from the other folds.

Where no action is better, the policies follow noise, and the plain interval covers about 83%.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data.log import Log
from opegym_core.policies.base import BasePolicy
from opegym_evaluators.data import Estimand, cached, logged_returns
from opegym_evaluators.data.estimand import Partwise
from opegym_evaluators.results import Score, towards

# Efron and Stein's bound is loose for a policy that takes the best-looking action. With this share
# of it, the trust study's cross-validated intervals cover at their level.
_SHARE_OF_THE_BOUND = 0.25
# In standard errors of the gain. A lucky action wins in every fold, so no disagreement shows that
# luck. Of two equal actions, the winner's one-sided 2.5% point is 2.24, and not 1.96.
_WINNERS_CURSE = 0.3


def with_dependence(
    score: Score, disagreement: FloatArray, of_gain: FloatArray, folds: int, minimize: bool
) -> Score:
    """Return the score with the covariance of its folds, and a bound on the luck that they share.

    `disagreement` is the change in its influence terms if each fold gets the next one's policy.
    Those two policies differ by one fold of data, as Efron and Stein's inequality needs.
    """
    covariance = _SHARE_OF_THE_BOUND * (folds - 1) / 2 * float(disagreement @ disagreement)
    luck = _WINNERS_CURSE * float(np.linalg.norm(of_gain))
    score = replace(score, extra_variance=score.extra_variance + covariance)
    return score.with_bias("cross-validation", towards(luck if minimize else -luck))


def allowing_for_folds(
    estimand: Estimand, score: Score, score_of: Callable[[Estimand], Score]
) -> Score:
    """Return `with_dependence` of the score, if the target is cross-validated."""
    if (folded := estimand.target.policy.folded) is None or score.influence is None:
        return score
    data, options = estimand.data.whole, estimand.options
    own = other = score.influence
    if (rotated := _rotated_estimand(estimand)) is not None:
        other = np.asarray(score_of(rotated).inflated(score.inflation).influence)
    logger = score.inflation * logged_returns(data, estimand.gamma)[1]
    own, other, logger = data.clusters.aligned(own, other, logger)
    return with_dependence(score, other - own, own - logger, folded.folds, options.minimize)


@cached
def _rotated_estimand(estimand: Estimand) -> Estimand | None:
    """Return the estimand that gives each fold the next one's policy, if that changes anything."""
    if (folded := estimand.target.policy.folded) is None or folded.agree:
        return None
    policy = estimand.policy
    rotated = (
        Partwise(partial(_rotated, policy)) if isinstance(policy, Partwise) else folded.rotated
    )
    return Estimand(estimand.data, rotated, estimand.options, estimand.target.kernel)


def _rotated(policy: Partwise, log: Log) -> BasePolicy:
    folded = policy.read(log).folded
    assert folded is not None
    return folded.rotated
