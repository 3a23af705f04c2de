"""Which episodes choose the policy, and which are held out to score it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Batch, Dataset
from opegym_evaluators.data.dataset import scrambled
from opegym_evaluators.improve.routes import ONE_STEP, TABLE
from opegym_evaluators.nuisance.counted import homogeneity_p
from opegym_evaluators.nuisance.propensities import audit_propensities
from opegym_evaluators.premises.drift import check_drift, logger_adapts
from opegym_evaluators.premises.hidden_state import check_hidden_state
from opegym_evaluators.premises.private_information import (
    check_private_information,
    logger_memory_p,
)

#: It says which episodes of any batch to keep, and can be sent to a worker.
Selection = Callable[[Log], BoolArray]
_SPLIT_STREAM = 1_936_747_625  # So that the two sides are not a fit's own folds.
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


class Holdout(NamedTuple):
    learning: Selection
    scoring: Selection
    #: How the log was split, in words.
    description: str
    #: What the honesty of the split rests on.
    assumes: tuple[str, ...] = ()
    by_time: bool = False


def hold_out(whole: Dataset, seed: int, route: str = TABLE) -> Holdout:
    """Return two sides that share no unit.

    A learner's later actions reflect its earlier rewards, so scoring on earlier episodes than
    those that were learned from would score the policy on the luck that chose it.
    """
    sample, clusters, in_shards = whole.subsample, whole.clusters, whole is not whole.subsample
    kind = "episodes" if clusters.declared is None else "units"
    if clusters.count < 2:
        raise OpegymError(
            f"Learning a policy and scoring it take separate {kind}, and the log has only one."
        )
    adapts = logger_adapts(sample)
    if adapts and whole.info.ordered:
        middle = _starts(sample.log, in_shards)[sample.episodes // 2]
        earlier = partial(_starts_before, middle, in_shards)
        later = apart_from(whole, earlier)
        if later(sample.log).mean() >= _LEAST_LATE_SHARE:
            return Holdout(earlier, later, _BY_TIME, by_time=True)
    # Finding rules takes more rows than scoring them, so scoring keeps only what it needs.
    enough = clusters.count // (_SCORED_UNITS_AN_ACTION * spaces.size(whole.info.action_space))
    folds = int(np.clip(enough * (route == ONE_STEP), min(_SHARES), max(_SHARES)))
    scored: Selection = partial(_hashed_to_one_of, folds, seed + _SPLIT_STREAM)
    if not in_shards:  # Here the sides can have their exact shares.
        scored = partial(_given, clusters.folds(folds, seed + _SPLIT_STREAM) == 1)
    if not 0 < scored(sample.log).mean() < 1:
        raise OpegymError(f"The shards hold too few {kind} to split. Open them with read_log.")
    description = _AT_RANDOM.format(_SHARES[folds], kind)
    return Holdout(partial(_all_but, scored), scored, description, (_INTERLEAVED,) * adapts)


def apart_from(whole: Dataset, selection: Selection) -> Selection:
    """Return the selection of the episodes that share no cluster with these."""
    if whole.clusters.declared is None:
        return partial(_all_but, selection)
    return partial(_of_other_units, np.concatenate(whole.sum(_units, selection)))


def side(whole: Dataset, selection: Selection) -> Dataset:
    """Return the selected episodes, which take from the whole log what kind of log it is.

    Half of a log has less power to show a fault, and must not pass for clean on that account.
    """
    data = whole.transformed(partial(_select, selection))
    data.discrete = data.subsample.discrete = whole.discrete
    facts = [audit_propensities, check_private_information, check_drift, check_hidden_state]
    for fact in [*facts, *[homogeneity_p, logger_memory_p] * whole.discrete]:
        data.subsample.cache[fact,] = fact(whole.subsample)
    return data


def _starts(log: Log, in_shards: bool) -> IntArray:
    """Return each episode's first row, as the whole log numbers it."""
    return (
        log.source_row[log.first_rows]
        if in_shards and log.source_row is not None
        else log.first_rows
    )


def _starts_before(row: int, in_shards: bool, log: Log) -> BoolArray:
    return _starts(log, in_shards) < row


def _hashed_to_one_of(folds: int, seed: int, log: Log) -> BoolArray:
    """Return the clusters of one fold. Each decides for itself, so all batches agree."""
    cluster = scrambled(_starts(log, True) if log.unit is None else log.unit)
    salt = np.random.default_rng(seed).integers(2**63, dtype=np.uint64)
    return np.asarray(scrambled(cluster ^ salt) % np.uint64(folds) == 0)


def _units(batch: Batch, selection: Selection) -> list[Array]:
    return [np.unique(np.asarray(batch.log.unit)[selection(batch.log)])]


def _of_other_units(units: Array, log: Log) -> BoolArray:
    return ~np.isin(np.asarray(log.unit), units)


def _given(episodes: BoolArray, _: Log) -> BoolArray:
    return episodes


def _all_but(selection: Selection, log: Log) -> BoolArray:
    return ~selection(log)


def _select(selection: Selection, log: Log) -> Log:
    return log[selection(log)]
