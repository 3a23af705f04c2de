"""What two targets' values can differ by, from how seldom they act differently.

This needs no model of the log, so it serves every method, also those that give only bounds.
"""

import hashlib
from contextlib import suppress

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_core.policies.tables import ConstantPolicy
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_evaluators.data import Estimand, cached

_MOST_ENTRIES = 250_000  # Every pair of policies reads both tables.


def disagreement(a: Estimand, b: Estimand) -> FloatArray | None:
    """Return the greatest chance at each step that the targets act differently, if it is known.

    It is over all observations, since the targets may part where the log never went.
    """
    ours, theirs = _whole_table(a), _whole_table(b)
    if ours is None or theirs is None:
        return None
    total_variation = np.abs(ours - theirs).sum(axis=2).max(axis=1) / 2
    return np.broadcast_to(total_variation, a.returns.steps)


def widest_gaps(a: Estimand, b: Estimand) -> FloatArray | None:
    """Return the most that the values from each step on can differ by, and then a last 0.

    Run on the same luck, the targets earn the same until they first act differently, and after that
    at most the range of returns apart. That holds whatever the logger saw or learned.
    """
    chances, returns = disagreement(a, b), a.returns
    if chances is None or a.data.horizon is None or returns.possible.width == 0:
        return None
    least, most = returns.extremes
    gaps = np.zeros(returns.steps + 1)
    for step in reversed(range(returns.steps)):
        apart, together = most[step] - least[step], a.gamma * gaps[step + 1]
        gaps[step] = chances[step] * max(apart, together) + (1 - chances[step]) * together
    return gaps


def alike_on_the_log(a: Estimand, b: Estimand) -> bool:
    """Return whether the targets act in exactly the same way on every logged row."""
    return _fingerprint(a) == _fingerprint(b)


@cached
def _whole_table(estimand: Estimand) -> FloatArray | None:
    """Return the probabilities by (step or 0, observation or 0, action), if they fit a table."""
    policy, info = estimand.target.policy, estimand.data.info
    if isinstance(policy, ConstantPolicy):
        return policy.row[None, None]
    if not isinstance(policy, Policy) or not estimand.data.finite:
        return None
    steps = estimand.returns.steps if policy.uses_step else 1
    entries = steps * spaces.size(info.observation_space) * spaces.size(info.action_space)
    if policy.has_memory or policy.obeys_masks or entries > _MOST_ENTRIES:
        return None
    # A user's function may fail in any way on an observation that cannot occur.
    with suppress(Exception):
        tables = TabulatedPolicy(policy, info.observation_space, info.action_space)
        return np.concatenate([tables.at(step).probabilities for step in range(steps)])
    return None


@cached
def _fingerprint(estimand: Estimand) -> list[bytes]:
    return estimand.sum(_digest)


def _digest(estimand: Estimand) -> list[bytes]:
    """Return a hash of the target's draws, and of its probabilities, which may only nearly agree."""
    digest = hashlib.sha256(estimand.target.draw(np.random.default_rng(0)).tobytes())
    with suppress(NotApplicableError):
        digest.update(estimand.target.taken.tobytes())
    return [digest.digest()]
