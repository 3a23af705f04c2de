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
from opegym_evaluators.results import Finding, untested
from opegym_evaluators.sample.caching import cached
from opegym_evaluators.sample.question import Question
from opegym_evaluators.sample.sample import Sample
from opegym_evaluators.sample.units import Units, scrambled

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
def excerpt(sample: Sample) -> Sample:
    """Return the sample in memory, with the whole log's folds. A log in memory is its own."""
    if sample.in_memory:
        return sample
    shares = _shares(sample)
    found = sample.sum_over_parts(_kept_episodes, shares)
    episodes = sum(len(log) for log, _ in found)
    if episodes < min(_FEWEST_EPISODES, sample.episodes):
        raise NotApplicableError(
            "The episodes are so long that a sample of the shards holds too few of them. Open the "
            "log with read_log."
        )
    log, term = concatenate([log for log, _ in found]), np.concatenate([x for _, x in found])
    declared = None if log.unit is None else Units.of(log.unit).declared
    return sample.holding(log, Units(sample.units.count, 0, episodes, declared, term))


@cached
def on_excerpt(question: Question) -> Question:
    """Return the same question about the excerpt."""
    if question.sample.in_memory:
        return question
    return Question(excerpt(question.sample), question.target.policy, question.options)


def check_on_excerpt(name: str, sample: Sample, check: Callable[[Sample], Finding]) -> Finding:
    """Make a check that needs rows in memory, and say so if it saw only some."""
    try:
        rows = excerpt(sample)
    except NotApplicableError as refusal:
        return untested(name, str(refusal))
    finding = check(rows)
    if rows.steps == sample.steps:
        return finding
    said = f"The check for {finding.name} ran on a random {rows.steps:,} of {sample.steps:,} steps."
    return replace(finding, reason=f"{finding.reason} {said}", assumes=(*finding.assumes, said))


def _shares(sample: Sample) -> _Shares:
    most = min(MOST_STEPS, _MOST_NUMBERS // max(sample.info.observation_space.width, 1))
    share = most / sample.steps
    if share >= 1 or sample.units.declared is None:
        return _Shares(1.0, share)
    whole_units = _Shares(max(share, _ENOUGH_UNITS / sample.units.count), 1.0)
    steps = sample.sum_over_parts(_kept_steps, whole_units)
    return whole_units._replace(episodes=most / steps if steps > _OVERSHOOT * most else 1.0)


def _kept(part: Sample, shares: _Shares) -> BoolArray:
    log = part.log
    kept = _uniform(part.first_episode + np.arange(len(log)), salt=1) <= shares.episodes
    return kept if log.unit is None else kept & (_uniform(log.unit, salt=2) <= shares.units)


def _uniform(ids: Array, salt: int) -> Array:
    """Return a number from 0 to 1 for each id, which tells nothing of its influence term."""
    return np.asarray(scrambled(scrambled(ids) + np.uint64(salt)) / 2.0**64)


def _kept_steps(part: Sample, shares: _Shares) -> int:
    return int(part.log.lengths[_kept(part, shares)].sum())


def _kept_episodes(part: Sample, shares: _Shares) -> list[tuple[Log, IntArray]]:
    kept = _kept(part, shares)
    return [(part.log[kept], part.units.term[kept])] if kept.any() else []
