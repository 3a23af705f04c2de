"""The recursion behind `proximal`, `proximal-history` and `decoupled`.

An observation has a known part z and a reading o of the hidden state. A proxy x comes from the
past, so given the state and action it says nothing about o or what follows. With M[o, x] the
logged counts for (z, action) and m the target's distribution of readings, any w with M w = m
reweights logged steps to the target's distribution of hidden states. Weights may be negative,
and are never clipped. This is Theorem 1 of Tennenholtz, Mannor and Shalit, linear in the horizon.
"""

from dataclasses import dataclass

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.tabulated import TabulatedPolicy
from opegym_evaluators.cells import UNKNOWN, Cells

NO_PROXY = -1


@dataclass(frozen=True)
class Design:
    """How a log is read: each state's (z, o), and each row's proxy."""

    cells: Cells
    known: IntArray
    reading: IntArray
    proxy: IntArray
    pooled: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """(layers, z, actions, o, x)."""
        layers = 1 if self.pooled else int(self.cells.log.lengths.max())
        z, o, x = (int(key.max()) + 1 for key in (self.known, self.reading, self.proxy))
        return layers, z, self.cells.actions, o, x


@dataclass(frozen=True)
class Tallies:
    """Sums over the rows, with a leading axis for versions of the log, then the design's shape."""

    start: FloatArray  # Only (versions, states).
    counts: FloatArray
    payoffs: FloatArray  # One more axis, for the payoffs.
    moves: FloatArray  # One more axis, for the next state or the ending.

    def whole_and_leaving_out_each(self) -> "Tallies":
        """Turn tallies of blocks into those of the whole log, then of all blocks but one."""
        sums = [(table, table.sum(axis=0, keepdims=True)) for table in vars(self).values()]
        return Tallies(*(np.concatenate([whole, whole - table]) for table, whole in sums))


def tally(design: Design, payoffs: FloatArray, blocks: int, weight: FloatArray) -> Tallies:
    """Sum weighted episodes into `blocks` blocks. `payoffs` has a column for each quantity to value."""
    cells, log, shape = design.cells, design.cells.log, (blocks, *design.shape)
    size, outcomes = int(np.prod(shape)), cells.states + 1
    limits.check_table("The proxy's table", size * max(outcomes, payoffs.shape[1]), "Try 'latent'.")
    rows = design.proxy != NO_PROXY
    state, mass, outcome = cells.state[rows], weight[log.episode[rows]], cells.outcome[rows]
    keys = (log.episode[rows] % blocks, log.step[rows] * (not design.pooled), design.known[state])
    cell = np.asarray(
        np.ravel_multi_index(
            (*keys, cells.action[rows], design.reading[state], design.proxy[rows]), shape
        )
    )
    first = np.arange(len(log)) % blocks * cells.states + cells.state[log.first_rows]
    moved = outcome != UNKNOWN
    return Tallies(
        totals(first, weight, blocks * cells.states).reshape(blocks, -1),
        totals(cell, mass, size).reshape(shape),
        np.stack(
            [totals(cell, mass * payoff, size).reshape(shape) for payoff in payoffs[rows].T], -1
        ),
        totals((cell * outcomes + outcome)[moved], mass[moved], size * outcomes).reshape(
            *shape, -1
        ),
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
    pay = np.einsum(
        "blzapx,blzaoxk->blzapok", _right_inverse(tallies.counts, rank), tallies.payoffs
    )
    move = np.einsum(
        "blzapx,blzaoxn->blzapon",
        _right_inverse(tallies.moves.sum(-1), rank),
        tallies.moves[..., :-1],
    )
    layers, knowns, actions, readings, _ = design.shape
    mass = ratio(tallies.start, tallies.start.sum(axis=1, keepdims=True))[:, None]
    used, means = np.zeros((layers, knowns, actions), dtype=bool), []
    for step in range(steps):
        layer, table = 0 if design.pooled else step, policy.at(step)
        limits.check_table(
            "The target's memory", table.probabilities.size * table.next_memories, "Try 'latent'."
        )
        split = np.zeros((*mass.shape[:2], knowns, readings))
        split[:, :, design.known, design.reading] = mass
        choice = np.zeros(
            (len(table.probabilities), knowns, readings, actions, table.next_memories)
        )
        choice[:, design.known, design.reading] = (
            table.probabilities[..., None] * np.eye(table.next_memories)[table.next_memory]
        )
        flow = np.einsum("bmzp,mzoaf->bfzapo", split, choice)
        used[layer] |= np.abs(flow[0]).sum(axis=(0, 3, 4)) > 1e-9
        means.append(np.einsum("bfzapo,bzapok->bk", flow, pay[:, layer]))
        mass = np.einsum("bfzapo,bzapon->bfn", flow, move[:, layer])
    return np.stack(means, axis=1), used
