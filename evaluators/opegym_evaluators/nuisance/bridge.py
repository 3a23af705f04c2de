"""The recursion behind `proximal`, `proximal-history` and `decoupled`.

An observation has a known component z and an emission o of the hidden state. A proxy x comes from
the past, so given the state and action it says nothing about o or what follows. With M[o, x] the
logged counts for (z, action) and m the target's distribution of emissions, any w with M w = m
reweights logged steps to the target's distribution of hidden states. Weights may be negative,
and are never clipped. This is Theorem 1 of Tennenholtz, Mannor and Shalit, linear in the horizon.
"""

import math
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_evaluators.data import UNKNOWN, Batch, places
from opegym_evaluators.nuisance.latent.counts import sums

NO_PROXY = -1


class Design(NamedTuple):
    """How a log is read: each state's z and o, the proxy, and whether steps are pooled."""

    known: IntArray
    emission: IntArray
    #: The proxy that each state leaves. None stands for the state, action and reward class together.
    trace: IntArray | None
    uses_prior: bool
    pooled: bool

    def proxies(self, batch: Batch) -> IntArray:
        """Return each row's proxy. A first step's is the prior observation, or NO_PROXY."""
        cells, prior, numbering = batch.cells, batch.log.prior_observation, batch.numbering
        if self.trace is None:
            proxy = np.roll(cells.pair * (len(numbering.reward_edges) + 1) + cells.reward_class, 1)
        else:
            proxy = np.roll(self.trace[cells.state], 1)
        proxy[batch.log.first_rows] = (
            places(numbering.priors, prior) if self.uses_prior and prior is not None else NO_PROXY
        )
        return proxy


class Counts(NamedTuple):
    """Weighted sums by (version of the log, step or 0, z, action, o, proxy), and one more axis."""

    start: FloatArray  # Only by (version, state).
    rewards: FloatArray  # The rows, their rewards, and the rows up to each edge of the rewards.
    moves: FloatArray  # The rows by next state, and then those that end.


def count(data: Batch, design: Design, blocks: int, edges: FloatArray | None) -> Counts:
    """Return the counts of the whole log that `data` stands for, then of all its blocks but each."""
    values = np.setdiff1d(design.proxies(data), [NO_PROXY])
    layers = 1 if design.pooled else data.longest
    sizes = (design.known.max() + 1, data.numbering.actions, design.emission.max() + 1, len(values))
    shape = (blocks, layers, *map(int, sizes))
    width = max(data.numbering.states + 1, 2 if edges is None else len(edges) + 2)
    limits.check_table("The proxy's table", math.prod(shape) * width, "Try 'latent'.")
    complete = data.whole.sum(_complete_rows) if data.is_censored else None
    by_block = data.whole.sum(_count, design, values, shape, edges, complete)
    wholes = [table.sum(axis=0, keepdims=True) for table in by_block]
    return Counts(*(np.concatenate([a, a - b]) for a, b in zip(wholes, by_block, strict=True)))


def reweighted(counts: Counts, changes: FloatArray) -> Counts:
    """Return a version of the log for each row of `changes`, by which its blocks' weights exceed 1."""
    return Counts(*(x[:1] + np.tensordot(changes, x[:1] - x[1:], axes=1) for x in counts))


def _strata(batch: Batch) -> list[tuple[IntArray, BoolArray]]:
    """Return each row's stratum and whether it is complete: for its reward, and for its move."""
    log, cells = batch.log, batch.cells
    arrived = np.ones(log.steps, dtype=bool) if log.pending is None else ~log.pending
    cell = log.step * cells.states * cells.actions + cells.pair
    paid = cell * (len(batch.numbering.reward_edges) + 2) + (cells.reward_class + 1) * arrived
    return [(cell, arrived), (2 * paid + (cells.outcome == cells.states), cells.outcome != UNKNOWN)]


def _complete_rows(batch: Batch) -> tuple[FloatArray, ...]:
    """Return the weight of all rows and of the complete ones, by stratum, for both kinds."""
    weight = batch.weights[batch.log.episode]
    return tuple(sums(key, np.column_stack([weight, weight * ok])) for key, ok in _strata(batch))


def _count(
    batch: Batch,
    design: Design,
    values: IntArray,
    shape: tuple[int, ...],
    edges: FloatArray | None,
    complete: tuple[FloatArray, ...] | None,
) -> Counts:
    """Return one batch's counts by block.

    Rows may be left out for their past, as those are whose proxy is not among the `values`. To lose
    them for their emission would distort M, so complete rows stand in for the rest of their stratum.
    """
    cells, log, proxy = batch.cells, batch.log, design.proxies(batch)
    block, rows = batch.clusters.blocks(shape[0]), np.isin(proxy, values)
    weights = [batch.weights[log.episode] * is_complete for _, is_complete in _strata(batch)]
    if complete is not None:
        for weight, (stratum, _), rows_of in zip(weights, _strata(batch), complete, strict=True):
            weight *= ratio(*rows_of.T)[stratum]
    paid, moved = (weight[rows] for weight in weights)
    state, reward, layer = cells.state[rows], log.reward[rows], log.step[rows] * (shape[1] > 1)
    keys = (design.known[state], cells.action[rows], design.emission[state])
    where = (block[log.episode[rows]], layer, *keys, places(values, proxy[rows]))
    cell = np.asarray(np.ravel_multi_index(where, shape))

    def table(amounts: FloatArray, last: IntArray | int = 0, width: int = 1) -> FloatArray:
        return totals(cell * width + last, amounts, math.prod(shape) * width).reshape(*shape, width)

    rewards = [table(paid), table(paid * reward)]
    if edges is not None:
        rewards.append(table(paid, np.searchsorted(edges, reward), len(edges)))
    first = block * cells.states + cells.state[log.first_rows]
    return Counts(
        totals(first, batch.weights, shape[0] * cells.states).reshape(shape[0], -1),
        np.concatenate(rewards, axis=-1),
        table(moved, np.maximum(cells.outcome[rows], 0), cells.states + 1),
    )


def _right_inverse(counts: FloatArray, rank: int) -> FloatArray:
    """Return D^-½ (M D^-½)⁺ with `rank` singular values, where D holds M's column sums."""
    scale = ratio(np.ones(1), np.sqrt(np.maximum(counts.sum(axis=-2, keepdims=True), 0)))
    left, singular, right = np.linalg.svd(counts * scale, full_matrices=False)
    kept = (np.arange(singular.shape[-1]) < rank) & (singular > 1e-12 * singular[..., :1])
    inverse = (left * ratio(kept.astype(np.float64), singular)[..., None, :]) @ right
    return np.asarray(inverse * scale)


def unreached_start(design: Design, counts: Counts, rank: int, used: BoolArray) -> float:
    """Return how far M w = m is from solved at the first step, in total variation.

    Pooled tables have no first steps, so nothing else shows that these fit the same hidden states.
    """
    table = counts.rewards[0, 0, ..., 0]
    start = np.zeros_like(table[:, 0, :, 0])
    start[design.known, design.emission] = counts.start[0] / counts.start[0].sum()
    reached = np.einsum("zp,zapx,zaox->zao", start, _right_inverse(table, rank), table)
    gaps = np.abs(reached - start[:, None]).sum(axis=2) / 2
    return float((gaps * used[0]).max(axis=1).sum())


def run(
    design: Design, counts: Counts, policy: TabulatedPolicy, rank: int, steps: int
) -> tuple[FloatArray, BoolArray]:
    """Return the target's means by (version, step, reward or edge), and the (layer, z, a) it uses."""
    # "p" is the emission whose mass is given, and "o" that of the reweighted logged step.
    inverse = _right_inverse(counts.rewards[..., 0], rank)
    moving_inverse = _right_inverse(counts.moves.sum(-1), rank)
    pay = np.einsum("blzapx,blzaoxk->blzapok", inverse, counts.rewards[..., 1:])
    move = np.einsum("blzapx,blzaoxn->blzapon", moving_inverse, counts.moves[..., :-1])
    _, layers, knowns, actions, emissions, _ = inverse.shape
    mass = ratio(counts.start, counts.start.sum(axis=1, keepdims=True))[:, None]
    used, means = np.zeros((layers, knowns, actions), dtype=bool), []
    for step in range(steps):
        layer, table = 0 if design.pooled else step, policy.at(step)
        entries = table.probabilities.size * table.next_memories
        limits.check_table("The target's memory", entries, "Try 'latent'.")
        split = np.zeros((*mass.shape[:2], knowns, emissions))
        split[:, :, design.known, design.emission] = mass
        choice = np.zeros((mass.shape[1], knowns, emissions, actions, table.next_memories))
        choice[:, design.known, design.emission] = table.joint()
        flow = np.einsum("bmzp,mzoaf->bfzapo", split, choice)
        used[layer] |= np.abs(flow[0]).sum(axis=(0, 3, 4)) > 1e-9
        means.append(np.einsum("bfzapo,bzapok->bk", flow, pay[:, layer]))
        mass = np.einsum("bfzapo,bzapon->bfn", flow, move[:, layer])
    return np.stack(means, axis=1), used
