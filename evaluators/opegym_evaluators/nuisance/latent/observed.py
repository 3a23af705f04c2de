"""Which component of an observation is an observed state, which follows from the one before.

A noisy emission can follow anything. A state has few successors, so most pairs of states never occur.
"""

import numpy as np
from scipy import sparse

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_evaluators.data import combine, examples, indicator
from opegym_evaluators.nuisance.latent.counts import evidence

FEW_VALUES = 12  # With no more, a few hidden states could stand in for the observed ones.
_FEWEST_STATES = 5
_LIKELY_REPEAT, _LIKELIER_REPEAT = 0.25, 4
_WELL_VISITED, _LEAST_RULED_OUT = 30, 0.3
_MOST_LABELS, _CUTS, _SWEEPS = 2000, 30, 3


class Moves:
    """The log's pairs of consecutive rows."""

    def __init__(self, log: Log) -> None:
        self.later = np.flatnonzero(log.step)
        self.action = spaces.to_index(log.info.action_space, log.action)[self.later - 1]

    def origins(self, values: IntArray) -> IntArray:
        """Return a number for each move, by the value and the action that it starts from."""
        return combine(values[self.later - 1], self.action)

    def is_state(self, values: IntArray) -> bool:
        if values.max() < FEW_VALUES:
            return self.are_sparse(values)
        after_the_same, at_random = self.repeats(values)
        return after_the_same > min(_LIKELY_REPEAT, _LIKELIER_REPEAT * at_random)

    def repeats(self, values: IntArray) -> tuple[float, float]:
        """Return the chance that two rows have one value: after the same origin, and at all."""
        origin, arrival = self.origins(values), values[self.later]

        def pairs(groups: IntArray) -> float:
            sizes = np.bincount(groups).astype(np.float64)
            return float(sizes @ (sizes - 1))

        after_the_same = pairs(combine(origin, arrival)) / max(pairs(origin), 1)
        return after_the_same, pairs(arrival) / len(arrival) ** 2

    def are_sparse(self, values: IntArray) -> bool:
        """Return whether a well-visited origin rules out many of the values."""
        origin, arrival = self.origins(values), values[self.later]
        visits, count = np.bincount(origin), values.max() + 1
        successors = np.bincount(origin[examples(combine(origin, arrival))])
        visits = visits * (visits >= min(_WELL_VISITED, visits.max()))
        ruled_out = np.average(1 - successors / count, weights=visits)
        return bool(count >= _FEWEST_STATES and ruled_out > _LEAST_RULED_OUT)

    def evidence(self, values: IntArray, after: IntArray) -> float:
        """Return the log-probability of the values, given the action and `after` of the row before."""
        origin = self.origins(after)
        pair = combine(origin, values[self.later])
        outcomes = np.full(origin.max() + 1, values.max() + 1.0)
        return evidence(np.bincount(pair).astype(np.float64), origin[examples(pair)], outcomes)


def split_label(moves: Moves, label: IntArray) -> tuple[IntArray, IntArray] | None:
    """Return each row's observed state and emission, if one label holds both, as a numbered grid does.

    The labels of one state are reached from the same origins, and lead to the same labels.
    """
    count = int(label.max()) + 1
    if not FEW_VALUES <= count <= _MOST_LABELS:
        return None
    from scipy.cluster import hierarchy

    tree = hierarchy.linkage(_distances(moves, label, count), "average")
    best, most = None, moves.evidence(label, label)
    for size in np.unique(np.geomspace(_FEWEST_STATES, count * 0.75, _CUTS).round()):
        cut = combine(hierarchy.fcluster(tree, size, "maxclust"))
        state = _reassigned(moves, label, cut)
        state, emission = state[label], _rank_within(state)[label]
        # A hidden state that steers the moves makes them depend on the emission too.
        of_states = max(moves.evidence(state, after) for after in (state, label))
        if (found := of_states + moves.evidence(emission, emission)) > most:
            best, most = (state, emission), found
    return best


def _distances(moves: Moves, label: IntArray, count: int) -> FloatArray:
    """Return how unlike each pair of labels is in where it comes from and goes to."""
    from scipy.spatial.distance import squareform

    arriving = _counts(label[moves.later], moves.origins(label), count)
    leaving = _counts(label[moves.later - 1], combine(label[moves.later], moves.action), count)
    roots = sparse.hstack([arriving, leaving], format="csr").sqrt()
    products = (roots @ roots.T).toarray()
    lengths = np.sqrt(products.diagonal()) + 1e-9
    return np.asarray(squareform(1 - products / np.outer(lengths, lengths), checks=False).clip(0))


def _reassigned(moves: Moves, label: IntArray, state: IntArray) -> IntArray:
    """Return for each label the state that best explains its own moves. Rare labels need that."""
    labels, before, after = len(state), label[moves.later - 1], label[moves.later]
    for _ in range(_SWEEPS):
        states, on_rows = int(state.max()) + 1, state[label]
        fit = np.zeros((labels, states))
        ends = ((after, moves.origins(on_rows)), (before, combine(state[after], moves.action)))
        for own, neighbour in ends:
            counts = _counts(own, neighbour, labels)
            by_state = indicator(state, states) @ counts
            # Dirichlet smoothing, written so that the unseen neighbours need no entry.
            sizes = totals(state[own], np.ones(len(own)), states)
            fit += (counts @ (by_state * counts.shape[1]).log1p().T).toarray()
            fit -= np.outer(counts.sum(axis=1), np.log1p(sizes))
        state, previous = combine(fit.argmax(axis=1)), state
        if (state == previous).all():
            break
    return state


def _counts(row: IntArray, column: IntArray, rows: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(row)), (row, column)), (rows, column.max() + 1))


def _rank_within(state: IntArray) -> IntArray:
    """Return each label's rank among those of its state."""
    sizes = np.bincount(state)
    return np.asarray(np.argsort(state, kind="stable").argsort() - (sizes.cumsum() - sizes)[state])
