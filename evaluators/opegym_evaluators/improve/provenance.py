"""Knowing the log that taught a policy when it comes again, and leaving those episodes out.

Short discrete episodes recur in any log, so one episode proves nothing. Long runs of rows, each
with its action and reward in its place, do.
"""

import base64
import copy
import hashlib
from collections.abc import Mapping
from functools import partial

import numpy as np

from opegym_core.arrays import Array, BoolArray
from opegym_core.data import spaces
from opegym_core.data.log import Log, source_rows
from opegym_core.policies.base import BasePolicy, Doubt
from opegym_core.policies.learned.base import Provenance
from opegym_core.policies.learned.schema import Schema
from opegym_evaluators.data import Batch, Dataset
from opegym_evaluators.data.dataset import scrambled
from opegym_evaluators.improve.splitting import Selection, Split, apart_from, first_rows, side

_BLOCKS = 16
_SCORED = "It is scored only on the {:,} of {:,} episodes that played no part in that."
_TAUGHT = Doubt(
    "learned-target",
    "improve learned the target from these episodes, which flatters it. Use the estimate and gain "
    "that improve gave, or new episodes.",
)


def provenance_of(data: Dataset, split: Split, target: BasePolicy) -> Provenance:
    """Return what a policy keeps of this log. Of one that is too large for memory, all counts as seen."""
    rows, sample, in_folds = max(data.sum(_last_row)) + 1, data.subsample, split.folds > 1
    starts = first_rows(sample.log)[
        split.scored(sample.log) & (not (sample.is_partial or in_folds))
    ]
    return Provenance(
        stand_ins={_key(sample): target} if in_folds else {},
        rows=rows,
        digests=tuple(f"{digest:x}" for digest in data.sum(_digests, rows, _BLOCKS).tolist()),
        held_out=base64.b64encode(np.packbits(np.bincount(starts) > 0).tobytes()).decode(),
    )


def without_what_taught(
    data: Dataset, policies: Mapping[str, BasePolicy], may_leave_out: bool, by_row: bool = True
) -> tuple[Dataset, dict[str, BasePolicy]]:
    """Return the episodes that taught none of the policies, and the policies, which say so.

    On its very log, a cross-validated policy gives way to those of its folds, if a target that is
    known only `by_row` can serve. If no episodes are left, the log stays whole, and the policies that
    it taught are in doubt.
    """
    if by_row:
        policies = {name: _stand_in(data, policy) or policy for name, policy in policies.items()}
    taught = {
        name: selection
        for name, policy in policies.items()
        if (selection := _taught(data, policy.provenance))
    }
    marked = {name: copy.copy(policies[name]) for name in taught}
    others = apart_from(data, partial(_any_of, tuple(taught.values()))) if taught else None
    if others is None or not (may_leave_out and others(data.subsample.log).any()):
        for policy in marked.values():
            policy.doubts += (_TAUGHT,)
        return data, {**policies, **marked}
    rest = side(data, others)
    for policy in marked.values():
        policy.description += " " + _SCORED.format(rest.episodes, data.episodes)
        policy.predates_log = True
    return rest, {**policies, **marked}


def _stand_in(data: Dataset, policy: BasePolicy) -> BasePolicy | None:
    """Return the folds' target if the log has the same rows, labels and units as it was made on."""
    known: Provenance | None = policy.provenance
    return known.stand_ins.get(_key(data.subsample)) if known and known.stand_ins else None


def _key(data: Batch) -> str:
    """Return a digest of all that the folds' policies and their folds rest on."""
    log = data.log
    parts = [source_rows(log), log.observation, log.action, log.reward, data.clusters.term]
    digest = hashlib.sha256(repr(Schema.of(log.info)).encode())
    for part in parts if log.action_mask is None else [*parts, log.action_mask]:
        digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()


def _taught(data: Dataset, known: Provenance | None) -> Selection | None:
    """Return the episodes that taught a policy, if most of the blocks in both logs are the same."""
    if known is None or not spaces.is_finite(data.info.action_space):
        return None
    ours = data.sum(_digests, known.rows, len(known.digests))
    theirs = np.array([int(digest, 16) for digest in known.digests], dtype=np.uint64)
    in_both, same = (ours > 0) & (theirs > 0), ours == theirs
    if 2 * (same & in_both).sum() <= in_both.sum():
        return None
    return partial(_may_have_taught, known, in_both & same, theirs > 0)


def _may_have_taught(known: Provenance, same: BoolArray, seen: BoolArray, log: Log) -> BoolArray:
    """Return the episodes that were not held out. In a block that has changed, any may have moved."""
    starts = first_rows(log)
    block = np.minimum(starts * len(same) // known.rows, len(same) - 1)
    bits = np.unpackbits(np.frombuffer(base64.b64decode(known.held_out) + b"\0", dtype=np.uint8))
    is_held_out: BoolArray = bits.take(starts, mode="clip").astype(bool)
    return (starts < known.rows) & seen[block] & ~(is_held_out & same[block])


def _any_of(selections: tuple[Selection, ...], log: Log) -> BoolArray:
    return np.asarray(np.any([selection(log) for selection in selections], axis=0))


def _last_row(batch: Batch) -> list[int]:
    return [int(source_rows(batch.log).max())]


def _digests(batch: Batch, rows: int, blocks: int) -> Array:
    """Return a digest for each block of the first rows. It is a sum, so that batches add up."""
    log, place = batch.log, source_rows(batch.log)
    labels = scrambled(np.array([str(label) for label in Schema.of(log.info).action_labels]))
    action = labels[spaces.to_index(log.info.action_space, log.action)]
    with np.errstate(over="ignore"):  # A file of text need not keep a number's last digits.
        reward = (log.reward + 0.0).astype(np.float32).view(np.uint32)
    hashes = scrambled(scrambled(scrambled(place) ^ action) ^ reward)
    digests, within = np.zeros(blocks, dtype=np.uint64), place < rows
    np.add.at(digests, place[within] * blocks // rows, hashes[within])
    return digests
