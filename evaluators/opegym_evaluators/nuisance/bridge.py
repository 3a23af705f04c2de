"""The recursion behind `proximal`, `proximal-history` and `decoupled`.

An observation has a known part z and a reading o of the hidden state. A proxy x comes from the
past, so given the state and action it says nothing about o or what follows. With M[o, x] the
logged counts for (z, action) and m the target's distribution of readings, any w with M w = m
reweights logged steps to the target's distribution of hidden states. Weights may be negative,
and are never clipped. This is Theorem 1 of Tennenholtz, Mannor and Shalit, linear in the horizon.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_evaluators.data import UNKNOWN, Batch, CountTable, places

NO_PROXY = -1


class Shape(NamedTuple):
    layers: int
    knowns: int
    actions: int
    readings: int
    proxies: int


class Proxy(NamedTuple):
    """What each step leaves as the next one's proxy. The first step's is the prior observation."""

    #: By state. None stands for the state, action and reward class together.
    trace: tuple[int, ...] | None
    uses_prior: bool = True

    def on_rows(self, part: Batch) -> IntArray:
        cells, prior, numbering = part.cells, part.log.prior_observation, part.numbering
        if self.trace is None:
            left = cells.pair * (len(numbering.reward_edges) + 1) + cells.reward_class
        else:
            left = np.array(self.trace)[cells.state]
        proxy = np.roll(left, 1)
        proxy[part.log.first_rows] = (
            places(numbering.priors, prior) if self.uses_prior and prior is not None else NO_PROXY
        )
        return proxy


@dataclass(frozen=True)
class Design:
    """How a log is read: each state's (z, o), the proxy, and whether steps are pooled."""

    data: Batch
    known: IntArray
    reading: IntArray
    proxy: Proxy
    pooled: bool

    @property
    def seen(self) -> CountTable:
        """Rows that have a proxy, by (proxy, step, state, action, reward class, outcome)."""
        return self.data.cached_sum(_seen, self.proxy)

    @cached_property
    def proxy_values(self) -> IntArray:
        return np.unique(self.seen.keys[0])

    @property
    def shape(self) -> Shape:
        layers = 1 if self.pooled else self.data.summary.longest
        knowns, readings = int(self.known.max()) + 1, int(self.reading.max()) + 1
        actions = self.data.numbering.actions
        return Shape(layers, knowns, actions, readings, len(self.proxy_values))


def _seen(part: Batch, proxy: Proxy) -> CountTable:
    cells, x = part.cells, proxy.on_rows(part)
    keys = (x, part.log.step, cells.state, cells.action, cells.reward_class, cells.outcome)
    return CountTable.of([key[x != NO_PROXY] for key in keys])


class Tallies(NamedTuple):
    """Sums over the rows, with a leading axis for versions of the log, then the design's shape."""

    start: FloatArray  # Only (versions, states).
    counts: FloatArray
    payoffs: FloatArray  # One more axis, for the payoffs.
    moves: FloatArray  # One more axis, for the next state or the ending.

    def whole_and_leaving_out_each(self) -> "Tallies":
        """Turn tallies of blocks into those of the whole log, then of all blocks but one."""
        sums = [(table, table.sum(axis=0, keepdims=True)) for table in self]
        return Tallies(*(np.concatenate([whole, whole - table]) for table, whole in sums))


def tally(design: Design, blocks: int, edges: FloatArray | None = None) -> Tallies:
    """Sum episodes into blocks. The payoffs are the reward, and whether it falls up to each edge."""
    shape, outcomes = (blocks, *design.shape), design.data.numbering.states + 1
    entries = math.prod(shape) * max(outcomes, 1 if edges is None else len(edges) + 1)
    limits.check_table("The proxy's table", entries, "Try 'latent'.")
    keys = (design.known, design.reading, design.proxy, design.proxy_values)
    return design.data.sum(_tally, *keys, shape, edges)


def _tally(
    part: Batch,
    known: IntArray,
    reading: IntArray,
    proxy: Proxy,
    proxy_values: IntArray,
    shape: tuple[int, ...],
    edges: FloatArray | None,
) -> Tallies:
    cells, log, x = part.cells, part.log, proxy.on_rows(part)
    (blocks, layers, *_), rows = shape, x != NO_PROXY
    block = part.clusters.blocks(blocks)[log.episode]
    state, reward, outcome = cells.state[rows], log.reward[rows], cells.outcome[rows]
    keys = (block[rows], log.step[rows] * (layers > 1), known[state], cells.action[rows])
    cell = np.ravel_multi_index((*keys, reading[state], places(proxy_values, x[rows])), shape)

    def table(values: Array, last: IntArray | int = 0, width: int = 1) -> FloatArray:
        sums = totals(np.asarray(cell * width + last), values, math.prod(shape) * width)
        return sums.reshape(*shape, width)

    ones, payoffs = np.ones(len(state)), [table(reward)]
    if edges is not None:
        payoffs.append(table(ones, np.searchsorted(edges, reward), len(edges)))
    first = (block * cells.states + cells.state)[log.first_rows]
    return Tallies(
        totals(first, np.ones(len(log)), blocks * cells.states).reshape(blocks, -1),
        table(ones)[..., 0],
        np.concatenate(payoffs, axis=-1),
        table(outcome != UNKNOWN, np.maximum(outcome, 0), cells.states + 1),
    )


def _right_inverse(counts: FloatArray, rank: int) -> FloatArray:
    """Return D^-½ (M D^-½)⁺ with `rank` singular values, where D holds M's column sums."""
    scale = ratio(np.ones(1), np.sqrt(np.maximum(counts.sum(axis=-2, keepdims=True), 0)))
    left, singular, right = np.linalg.svd(counts * scale, full_matrices=False)
    kept = (np.arange(singular.shape[-1]) < rank) & (singular > 1e-12 * singular[..., :1])
    inverse = (left * ratio(kept.astype(np.float64), singular)[..., None, :]) @ right
    return np.asarray(inverse * scale)


def unreached_start(design: Design, tallies: Tallies, rank: int, used: BoolArray) -> float:
    """Return how far M w = m is from solved at the first step, in total variation.

    Pooled tables have no first steps, so nothing else shows that these fit the same hidden states.
    """
    counts, start = tallies.counts[0, 0], np.zeros((design.shape.knowns, design.shape.readings))
    start[design.known, design.reading] = tallies.start[0] / tallies.start[0].sum()
    reached = np.einsum("zp,zapx,zaox->zao", start, _right_inverse(counts, rank), counts)
    gaps = np.abs(reached - start[:, None]).sum(axis=2) / 2
    return float((gaps * used[0]).max(axis=1).sum())


def run(
    design: Design, tallies: Tallies, policy: TabulatedPolicy, rank: int, steps: int
) -> tuple[FloatArray, BoolArray]:
    """Return each payoff's mean by (version, step), and which (layer, z, action) the target uses."""
    # "p" is the reading whose mass is given, and "o" the reading on the reweighted logged step.
    inverse = _right_inverse(tallies.counts, rank)
    moving_inverse = _right_inverse(tallies.moves.sum(-1), rank)
    pay = np.einsum("blzapx,blzaoxk->blzapok", inverse, tallies.payoffs)
    move = np.einsum("blzapx,blzaoxn->blzapon", moving_inverse, tallies.moves[..., :-1])
    layers, knowns, actions, readings, _ = design.shape
    mass = ratio(tallies.start, tallies.start.sum(axis=1, keepdims=True))[:, None]
    used, means = np.zeros((layers, knowns, actions), dtype=bool), []
    for step in range(steps):
        layer, table = 0 if design.pooled else step, policy.at(step)
        entries = table.probabilities.size * table.next_memories
        limits.check_table("The target's memory", entries, "Try 'latent'.")
        split = np.zeros((*mass.shape[:2], knowns, readings))
        split[:, :, design.known, design.reading] = mass
        choice = np.zeros((mass.shape[1], knowns, readings, actions, table.next_memories))
        choice[:, design.known, design.reading] = table.joint()
        flow = np.einsum("bmzp,mzoaf->bfzapo", split, choice)
        used[layer] |= np.abs(flow[0]).sum(axis=(0, 3, 4)) > 1e-9
        means.append(np.einsum("bfzapo,bzapok->bk", flow, pay[:, layer]))
        mass = np.einsum("bfzapo,bzapon->bfn", flow, move[:, layer])
    return np.stack(means, axis=1), used
