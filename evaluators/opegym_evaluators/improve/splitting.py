"""Which episodes teach each policy, and which are held out to score it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data.log import Log, source_rows
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Batch, Dataset
from opegym_evaluators.data.dataset import scrambled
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
_SPLIT_STREAM = 1_936_747_625  # So that the two halves are not a fit's own folds.
_LEAST_LATE_SHARE = 0.2
_IN_FOLDS = (
    "Each of {} folds of the {} is scored under a policy that was learned on the others. The "
    "figures are the mean over those policies."
)
_AT_RANDOM = "The policy was learned on a random half of the {}, and scored on the rest."
_BY_TIME = "The policy was learned on the earlier episodes, and scored on the later ones."
_INTERLEAVED = (
    "The logger may have learned, yet the log cannot be cut in time. What the logger took from "
    "the scored episodes is assumed to say little about their luck."
)


class Split(NamedTuple):
    """A log's parts. The first so many `folds` are scored, each under a policy from all other episodes."""

    fold_of: Callable[[Log], IntArray]
    folds: int
    #: How the log was split, in words.
    description: str
    #: What the honesty of the split rests on.
    assumes: tuple[str, ...] = ()
    by_time: bool = False

    def scored(self, log: Log) -> BoolArray:
        return self.fold_of(log) < self.folds

    def teaches(self, fold: int, log: Log) -> BoolArray:
        return np.asarray(self.fold_of(log) != fold)


def split_log(whole: Dataset, count: int, seed: int) -> Split:
    """Return so many folds that share no unit. One fold is a half of the log.

    A learner's later actions reflect its earlier rewards, so scoring on earlier episodes than
    those that were learned from would score the policy on the luck that chose it. Its log gets
    one fold, which comes last.
    """
    sample, clusters = whole.subsample, whole.clusters
    kind = "episodes" if clusters.declared is None else "units"
    if clusters.count < 2:
        raise OpegymError(
            f"Learning a policy and scoring it take separate {kind}, and the log has only one."
        )
    adapts, starts = logger_adapts(sample), first_rows(sample.log)
    if adapts and whole.info.ordered:
        earlier: Selection = partial(_starts_before, starts[sample.episodes // 2])
        if not sample.is_partial:  # A slice of a log may have its episodes in another order.
            earlier = partial(_among, starts[: sample.episodes // 2])
        later = apart_from(whole, earlier)
        if later(sample.log).mean() >= _LEAST_LATE_SHARE:
            return Split(partial(_zero_if, later), 1, _BY_TIME, by_time=True)
    count = min(count, clusters.term_count)
    parts, seed = (count, seed) if count > 1 else (2, seed + _SPLIT_STREAM)
    fold_of: Callable[[Log], IntArray] = partial(_hashed, parts, seed)
    if not sample.is_partial:  # These are exact shares, and the folds of the nuisance models too.
        by_row = np.zeros(starts.max() + 1, dtype=np.int16)
        by_row[starts] = sample.clusters.folds(parts, seed)
        fold_of = partial(_looked_up, by_row)
    if len(np.unique(fold_of(sample.log))) < parts:
        raise OpegymError(f"The shards hold too few {kind} to split. Open them with read_log.")
    description = _IN_FOLDS.format(count, kind) if count > 1 else _AT_RANDOM.format(kind)
    return Split(fold_of, count, description, (_INTERLEAVED,) * adapts)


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


def first_rows(log: Log) -> IntArray:
    """Return each episode's first row, as the whole log numbers it."""
    return source_rows(log)[log.first_rows]


def _starts_before(row: int, log: Log) -> BoolArray:
    return first_rows(log) < row


def _among(rows: IntArray, log: Log) -> BoolArray:
    return np.isin(first_rows(log), rows)


def _looked_up(by_row: Array, log: Log) -> IntArray:
    return by_row[first_rows(log)].astype(np.int64)


def _hashed(folds: int, seed: int, log: Log) -> IntArray:
    """Return each episode's fold. Each cluster decides for itself, so all batches agree."""
    cluster = scrambled(first_rows(log) if log.unit is None else log.unit)
    salt = np.random.default_rng(seed).integers(2**63, dtype=np.uint64)
    return (scrambled(cluster ^ salt) % np.uint64(folds)).astype(np.int64)


def _zero_if(selection: Selection, log: Log) -> IntArray:
    return np.where(selection(log), 0, 1)


def _units(batch: Batch, selection: Selection) -> list[Array]:
    return [np.unique(np.asarray(batch.log.unit)[selection(batch.log)])]


def _of_other_units(units: Array, log: Log) -> BoolArray:
    return ~np.isin(np.asarray(log.unit), units)


def _all_but(selection: Selection, log: Log) -> BoolArray:
    return ~selection(log)


def _select(selection: Selection, log: Log) -> Log:
    return log[selection(log)]
