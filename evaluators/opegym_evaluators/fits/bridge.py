"""The recursion behind `proximal`, `proximal-history` and `decoupled`.

An observation has a known part z and a reading o of the hidden state. A proxy x comes from the
past, so given the state and action it says nothing about o or what follows. With M[o, x] the
logged counts for (z, action) and m the target's distribution of readings, any w with M w = m
reweights logged steps to the target's distribution of hidden states. Weights may be negative,
and are never clipped. This is Theorem 1 of Tennenholtz, Mannor and Shalit, linear in the horizon.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_evaluators.sample import UNKNOWN, Sample, Tally, cached, places

NO_PROXY = -1


class Shape(NamedTuple):
    layers: int
    knowns: int
    actions: int
    readings: int
    proxies: int


@dataclass(frozen=True)
class Design:
    """How a log is read: each state's (z, o), and the proxy that each step leaves for the next.

    A first step's proxy is the prior observation, if the design `uses_prior`.
    """

    sample: Sample
    known: IntArray
    reading: IntArray
    trace: IntArray | None  # By state. None stands for the state, action and reward class together.
    pooled: bool
    uses_prior: bool = True

    @property
    def seen(self) -> Tally:
        """Rows that have a proxy, by (proxy, step, state, action, reward class, outcome)."""
        trace = None if self.trace is None else tuple(self.trace.tolist())
        return _count_seen(self.sample, trace, self.uses_prior)

    @property
    def shape(self) -> Shape:
        layers = 1 if self.pooled else self.sample.census.longest
        knowns, readings = int(self.known.max()) + 1, int(self.reading.max()) + 1
        proxies = len(np.unique(self.seen.keys[0]))
        return Shape(layers, knowns, self.sample.numbering.actions, readings, proxies)


@cached
def _count_seen(sample: Sample, trace: tuple[int, ...] | None, uses_prior: bool) -> Tally:
    return sample.sum_over_parts(_seen, None if trace is None else np.array(trace), uses_prior)


def _proxies(part: Sample, trace: IntArray | None, uses_prior: bool) -> IntArray:
    cells, prior, numbering = part.cells, part.log.prior_observation, part.numbering
    classes = len(numbering.reward_edges) + 1
    left = cells.pair * classes + cells.reward_class if trace is None else trace[cells.state]
    proxy = np.roll(left, 1)
    has_prior = uses_prior and prior is not None
    proxy[part.log.first_rows] = (
        places(numbering.priors, np.asarray(prior)) if has_prior else NO_PROXY
    )
    return proxy


def _seen(part: Sample, trace: IntArray | None, uses_prior: bool) -> Tally:
    cells, proxy = part.cells, _proxies(part, trace, uses_prior)
    keys = (proxy, part.log.step, cells.state, cells.action, cells.reward_class, cells.outcome)
    return Tally.of([key[proxy != NO_PROXY] for key in keys])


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


def tally(
    design: Design, blocks: int, edges: FloatArray | None = None, weight: FloatArray | None = None
) -> Tallies:
    """Sum episodes into blocks. The payoffs are the reward, and whether it falls up to each edge."""
    shape, outcomes = (blocks, *design.shape), design.sample.numbering.states + 1
    entries = np.prod(shape, dtype=float) * max(outcomes, 1 if edges is None else len(edges) + 1)
    limits.check_table("The proxy's table", entries, "Try 'latent'.")
    keys = (design.known, design.reading, design.trace, design.uses_prior)
    return design.sample.sum_over_parts(
        _tally, *keys, np.unique(design.seen.keys[0]), shape, edges, weight
    )


def _tally(
    part: Sample,
    known: IntArray,
    reading: IntArray,
    trace: IntArray | None,
    uses_prior: bool,
    proxies: IntArray,
    shape: tuple[int, ...],
    edges: FloatArray | None,
    weight: FloatArray | None,
) -> Tallies:
    cells, log, proxy = part.cells, part.log, _proxies(part, trace, uses_prior)
    weight = np.ones(len(log)) if weight is None else weight
    block, rows = part.units.blocks(shape[0])[log.episode], proxy != NO_PROXY
    state, mass, outcome = cells.state[rows], weight[log.episode[rows]], cells.outcome[rows]
    keys = (block[rows], log.step[rows] * (shape[1] > 1), known[state], cells.action[rows])
    cell = np.asarray(
        np.ravel_multi_index((*keys, reading[state], places(proxies, proxy[rows])), shape)
    )

    def table(values: FloatArray, last: IntArray | int = 0, width: int = 1) -> FloatArray:
        return totals(cell * width + last, values, int(np.prod(shape)) * width).reshape(
            *shape, width
        )

    payoffs = [table(mass * log.reward[rows])]
    if edges is not None:
        payoffs.append(table(mass, np.searchsorted(edges, log.reward[rows]), len(edges)))
    first = (block * cells.states + cells.state)[log.first_rows]
    return Tallies(
        totals(first, weight, shape[0] * cells.states).reshape(shape[0], -1),
        table(mass)[..., 0],
        np.concatenate(payoffs, axis=-1),
        table(mass * (outcome != UNKNOWN), np.maximum(outcome, 0), cells.states + 1),
    )


def _right_inverse(counts: FloatArray, rank: int) -> FloatArray:
    """Return D^-½ (M D^-½)⁺ with `rank` singular values, where D holds M's column sums."""
    scale = ratio(np.ones(1), np.sqrt(np.maximum(counts.sum(axis=-2, keepdims=True), 0)))
    left, singular, right = np.linalg.svd(counts * scale, full_matrices=False)
    kept = (np.arange(singular.shape[-1]) < rank) & (singular > 1e-12 * singular[..., :1])
    inverse = (left * ratio(kept.astype(np.float64), singular)[..., None, :]) @ right
    return np.asarray(inverse * scale)


def run(
    design: Design, tallies: Tallies, policy: TabulatedPolicy, rank: int, steps: int
) -> tuple[FloatArray, BoolArray]:
    """Return each payoff's mean by (version, step), and which (layer, z, action) the target uses."""
    # "p" is the reading whose mass is given, and "o" the reading on the reweighted logged step.
    inverse, moving_inverse = (
        _right_inverse(x, rank) for x in (tallies.counts, tallies.moves.sum(-1))
    )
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
