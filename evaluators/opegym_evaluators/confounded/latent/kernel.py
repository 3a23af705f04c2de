"""The forward-backward pass, for eight starts at once: they fill the processor's vector lanes."""

import numpy as np
from numba import njit

from opegym_core.arrays import FloatArray, IntArray

LANES = 8
_u = np.uint64  # Unsigned indices need no check for wrapping round.


@njit(cache=True, fastmath=True, error_model="numpy", nogil=True)
def expected_counts(
    symbol: IntArray,
    lengths: IntArray,
    weight: FloatArray,
    action_of: IntArray,
    start: FloatArray,
    moves: FloatArray,
    emitted: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return the log-likelihood, and expected counts shaped like the last three arguments.

    Those are (states, lanes), (actions, states, states, lanes) and (symbols, states, lanes).
    """
    states = len(start)
    # Flat local copies let the compiler see that nothing overlaps and that rows are LANES long.
    first, move, emit = start.copy().ravel(), moves.copy().ravel(), emitted.copy().ravel()
    first_count, move_count, emit_count = (
        np.zeros(first.size),
        np.zeros(move.size),
        np.zeros(emit.size),
    )
    width = states * LANES
    forward, scales = np.empty(lengths.max() * width), np.empty(lengths.max() * LANES)
    backward, ahead = np.empty(width), np.empty(width)
    likelihood, product, total = np.zeros(LANES), np.empty(LANES), np.empty(LANES)
    row = 0
    for episode in range(len(lengths)):
        length, times = lengths[episode], weight[episode]
        for lane in range(LANES):
            product[lane] = 1.0
        for step in range(length):
            here, seen = _u(step * width), _u(symbol[row + step] * width)
            for lane in range(LANES):
                total[lane] = 1e-100
            for j in range(states):
                to = _u(j * LANES)
                if step == 0:
                    for lane in range(LANES):
                        ahead[to + _u(lane)] = first[to + _u(lane)]
                else:
                    for lane in range(LANES):
                        ahead[to + _u(lane)] = 0.0
                    table = action_of[symbol[row + step - 1]] * states * width
                    for i in range(states):
                        before, link = (
                            _u((step - 1) * width + i * LANES),
                            _u(table + i * width) + to,
                        )
                        for lane in range(LANES):
                            ahead[to + _u(lane)] += (
                                forward[before + _u(lane)] * move[link + _u(lane)]
                            )
                for lane in range(LANES):
                    ahead[to + _u(lane)] *= emit[seen + to + _u(lane)]
                    total[lane] += ahead[to + _u(lane)]
            least = 1.0
            for lane in range(LANES):
                product[lane] *= total[lane]
                least = min(least, product[lane])
                total[lane] = 1.0 / total[lane]
                scales[_u(step * LANES + lane)] = total[lane]
            for j in range(states):
                to = _u(j * LANES)
                for lane in range(LANES):
                    forward[here + to + _u(lane)] = ahead[to + _u(lane)] * total[lane]
            if least < 1e-150 or step == length - 1:  # Logarithms are dear, so take few.
                for lane in range(LANES):
                    likelihood[lane] += times * np.log(product[lane])
                    product[lane] = 1.0

        for place in range(width):
            backward[place] = times
        for step in range(length - 1, -1, -1):
            here, seen, scale = _u(step * width), _u(symbol[row + step] * width), _u(step * LANES)
            for j in range(states):
                to = _u(j * LANES)
                for lane in range(LANES):
                    at = to + _u(lane)
                    emit_count[seen + at] += forward[here + at] * backward[at]
                    ahead[at] = backward[at] * emit[seen + at] * scales[scale + _u(lane)]
            if step == 0:
                break
            table = action_of[symbol[row + step - 1]] * states * width
            for i in range(states):
                before = _u((step - 1) * width + i * LANES)
                for lane in range(LANES):
                    total[lane] = 0.0
                for j in range(states):
                    to, link = _u(j * LANES), _u(table + i * width + j * LANES)
                    for lane in range(LANES):
                        onward = move[link + _u(lane)] * ahead[to + _u(lane)]
                        total[lane] += onward
                        move_count[link + _u(lane)] += forward[before + _u(lane)] * onward
                for lane in range(LANES):
                    backward[_u(i * LANES + lane)] = total[lane]
        for place in range(width):
            first_count[place] += forward[place] * backward[place]
        row += length
    return (
        likelihood,
        first_count.reshape(start.shape),
        move_count.reshape(moves.shape),
        emit_count.reshape(emitted.shape),
    )
