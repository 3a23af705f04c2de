"""Input that can be read in several ways is used only if all those that fit give the same policy."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array
from opegym_core.errors import OpegymError
from opegym_core.policies.base import BasePolicy, Policy, Situations


class TwoReadingsError(OpegymError):
    """The input fits readings that differ."""


class Reading(NamedTuple):
    """What the input may mean, how to write only that, and a function that raises if it does not fit."""

    meaning: str
    spelling: str
    read: Callable[[], Any]
    #: Whether it may be what the user meant even if it raises, as a column with one bad cell may.
    stands: bool = False


def only_reading(readings: Sequence[Reading], agree: Callable[[Any, Any], bool]) -> Any:
    """Return the result of the first reading that fits, if all others that fit `agree` with it."""
    fitting, failed = [], []
    for reading in readings:
        try:
            fitting.append((reading, reading.read()))
        except TwoReadingsError:
            raise
        except OpegymError as error:
            # The error itself would hold the callers' frames, and so their log, in a cycle.
            failed.append((reading, type(error)(str(error))))
    standing = [(reading, error) for reading, error in failed if reading.stands]
    if not fitting:
        if len(told := standing or failed) == 1:
            raise told[0][1]
        raise OpegymError(" ".join(f"As {reading.meaning}: {error}" for reading, error in told))
    (first, result), *others = fitting
    rivals = [reading for reading, other in others if not agree(result, other)]
    rivals += [reading for reading, _ in standing]
    if rivals:
        raise two_readings(*((x.meaning, x.spelling) for x in (first, *rivals)))
    return result


def two_readings(*readings: tuple[str, str]) -> TwoReadingsError:
    """Return the error that names each meaning, and how to write it."""
    ways = " ".join(f"For {meaning}, {spelling}." for meaning, spelling in readings)
    return TwoReadingsError(f"The policy can be read in more than one way. {ways}")


def act_alike(one: BasePolicy, other: BasePolicy, batches: Iterable[Situations]) -> bool:
    """Return whether both policies have an answer in all these situations, and the same one."""
    try:
        pairs = ((answer(one, situations), answer(other, situations)) for situations in batches)
        return all(a.shape == b.shape and np.allclose(a, b) for a, b in pairs)
    except OpegymError:
        return False


def answer(policy: BasePolicy, situations: Situations) -> Array:
    """Return its probability of each action, its fixed dose, or the logged action's density."""
    if isinstance(policy, Policy):
        return policy.probability_rows(situations)
    if getattr(policy, "deterministic", False) or situations.logged is None:
        return policy.draw_actions(situations, np.random.default_rng(0))
    log, rows = situations.logged
    return policy.action_probability(situations, log.action[rows])
