"""Which episodes choose the policy, and which score it."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray
from opegym_core.data import spaces
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Batch
from opegym_evaluators.improve.routes import ONE_STEP, TABLE
from opegym_evaluators.nuisance.pooling import homogeneity_p
from opegym_evaluators.nuisance.recorded import audit_propensities
from opegym_evaluators.premises.drift import check_drift, logger_adapts
from opegym_evaluators.premises.hidden_state import check_hidden_state
from opegym_evaluators.premises.private_information import (
    check_private_information,
    logger_memory_p,
)

_SPLIT_STREAM = 1_936_747_625  # So that the parts are not those of a fit's own folds.
_LEAST_LATE_SHARE = 0.2
_SCORED_UNITS_AN_ACTION = 250
#: By the number of folds, of which one is scored.
_SHARES = {2: "half", 3: "two thirds", 4: "three quarters"}
_AT_RANDOM = "The policy was learned on a random {} of the {}, and scored on the rest."
_BY_TIME = "The policy was learned on the earlier episodes, and scored on the later ones."
_INTERLEAVED = (
    "The logger may have learned, yet the log cannot be cut in time. What the logger took from "
    "the scored episodes is assumed to say little about their luck."
)


class Split(NamedTuple):
    learning: Batch
    scoring: Batch
    #: How the log was split, in words.
    description: str
    #: What the honesty of the split rests on.
    assumes: tuple[str, ...] = ()
    by_time: bool = False


def split(whole: Batch, seed: int, route: str = TABLE) -> Split:
    """Return two parts that share no unit.

    A learner's later actions reflect its earlier rewards, so scoring on earlier episodes than
    those that were learned from would score the policy on the luck that chose it.
    """
    units = whole.clusters
    kind = "episodes" if units.declared is None else "units"
    if units.count < 2:
        raise OpegymError(
            f"Learning a policy and scoring it take separate {kind}, and the log has only one."
        )
    adapts = logger_adapts(whole)
    if adapts and whole.info.ordered:
        earlier = np.arange(whole.episodes) < whole.episodes // 2
        later = ~np.isin(units.of_episodes, units.of_episodes[earlier])
        if later.mean() >= _LEAST_LATE_SHARE:
            return Split(_part(whole, earlier), _part(whole, later), _BY_TIME, by_time=True)
    folds = _folds_for_one_step(whole) if route == ONE_STEP else min(_SHARES)
    scored = units.folds(folds, seed + _SPLIT_STREAM) == 1
    parts = _part(whole, ~scored), _part(whole, scored)
    return Split(*parts, _AT_RANDOM.format(_SHARES[folds], kind), (_INTERLEAVED,) * adapts)


def _folds_for_one_step(whole: Batch) -> int:
    """Finding rules takes more rows than scoring them, so scoring keeps only what it needs."""
    needed = _SCORED_UNITS_AN_ACTION * spaces.size(whole.info.action_space)
    return int(np.clip(whole.clusters.count // needed, min(_SHARES), max(_SHARES)))


def _part(whole: Batch, episodes: BoolArray) -> Batch:
    """Return some episodes, which take from the whole log what kind of log it is.

    Part of a log has less power to show a fault, and must not pass for clean on that account.
    """
    part = whole.transformed(lambda log: log[episodes])
    part.discrete = whole.discrete
    facts = [audit_propensities, check_private_information, check_drift, check_hidden_state]
    for fact in [*facts, *[homogeneity_p, logger_memory_p] * whole.discrete]:
        part.cache[fact,] = fact(whole)
    return part
