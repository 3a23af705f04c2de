"""A bounded random sample of a log in shards, for the fits and checks that need rows side by side.

Whether an episode is in it follows from its unit's id and its own number alone, so neither the
parts nor the workers have a say.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data.log import Log, concatenate
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data.caching import cached
from opegym_evaluators.data.clusters import Clusters, scrambled
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.data.estimand import Estimand
from opegym_evaluators.results import Finding, untested

MOST_STEPS = 100_000  # The regressions and the tests on features use no more in memory either.
_MOST_NUMBERS = 10_000_000
_ENOUGH_UNITS = 1000  # If so many do not fit whole, each gives some of its episodes.
_FEWEST_EPISODES = 20
_OVERSHOOT = 1.5


class _Shares(NamedTuple):
    """The chance of keeping a unit, and then each of its episodes."""

    units: float
    episodes: float


@cached
def excerpt(data: Batch) -> Batch:
    """Return the sample in memory, with the whole log's folds. A log in memory is its own."""
    if data.in_memory:
        return data
    shares = _shares(data)
    found = data.sum(_kept_episodes, shares)
    episodes = sum(len(log) for log, _ in found)
    if episodes < min(_FEWEST_EPISODES, data.episodes):
        raise NotApplicableError(
            "The episodes are so long that a sample of the shards holds too few of them. Open the "
            "log with read_log."
        )
    log, term = concatenate([log for log, _ in found]), np.concatenate([x for _, x in found])
    declared = None if log.unit is None else Clusters.of(log.unit).declared
    return data.holding(log, Clusters(data.clusters.count, 0, episodes, declared, term))


@cached
def on_excerpt(estimand: Estimand) -> Estimand:
    """Return the same question about the excerpt."""
    if estimand.data.in_memory:
        return estimand
    return Estimand(excerpt(estimand.data), estimand.target.policy, estimand.options)


def check_on_excerpt(name: str, data: Batch, check: Callable[[Batch], Finding]) -> Finding:
    """Make a check that needs rows in memory, and say so if it saw only some."""
    try:
        rows = excerpt(data)
    except NotApplicableError as refusal:
        return untested(name, str(refusal))
    finding = check(rows)
    if rows.steps == data.steps:
        return finding
    said = f"The check for {finding.name} ran on a random {rows.steps:,} of {data.steps:,} steps."
    return replace(finding, reason=f"{finding.reason} {said}", assumes=(*finding.assumes, said))


def _shares(data: Batch) -> _Shares:
    most = min(MOST_STEPS, _MOST_NUMBERS // max(data.info.observation_space.width, 1))
    share = most / data.steps
    if share >= 1 or data.clusters.declared is None:
        return _Shares(1.0, share)
    whole_units = _Shares(max(share, _ENOUGH_UNITS / data.clusters.count), 1.0)
    steps = data.sum(_kept_steps, whole_units)
    return whole_units._replace(episodes=most / steps if steps > _OVERSHOOT * most else 1.0)


def _kept(part: Batch, shares: _Shares) -> BoolArray:
    log = part.log
    kept = _uniform(part.first_episode + np.arange(len(log)), salt=1) <= shares.episodes
    return kept if log.unit is None else kept & (_uniform(log.unit, salt=2) <= shares.units)


def _uniform(ids: Array, salt: int) -> Array:
    """Return a number from 0 to 1 for each id, which tells nothing of its influence term."""
    return np.asarray(scrambled(scrambled(ids) + np.uint64(salt)) / 2.0**64)


def _kept_steps(part: Batch, shares: _Shares) -> int:
    return int(part.log.lengths[_kept(part, shares)].sum())


def _kept_episodes(part: Batch, shares: _Shares) -> list[tuple[Log, IntArray]]:
    kept = _kept(part, shares)
    return [(part.log[kept], part.clusters.term[kept])] if kept.any() else []
