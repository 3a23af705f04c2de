"""The forward-backward pass (Baum and others, 1970), for eight models at once."""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.compiling import compiled_with
from opegym_evaluators.nuisance.latent.lanes import any_less, load, store
from opegym_evaluators.nuisance.latent.sweep import LANES


@compiled_with(error_model="numpy", nogil=True)
def forward_backward(
    parameters: FloatArray,
    states: int,
    symbols: IntArray,
    emissions: IntArray,
    strides: IntArray,
    moves: IntArray,
    episodes: IntArray,
    weights: FloatArray,
    beliefs: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return the log-likelihood by lane, and the expected count of each parameter.

    `parameters` is (parameters, lanes), and begins with the first state's distribution. Rows that
    are alike share one of the `symbols`. In state j, a symbol's factor f is parameter
    `emissions[symbol, f] + j * strides[f]`, and the move from i to j after it is
    `moves[symbol] + i * states + j`. Each of the `episodes` is a first row, a length and a row of
    `weights`. Unless it is empty, `beliefs` receives (row, predicted or smoothed, state, lane).
    """
    k, longest = states, episodes[:, 1].max()
    zero, one = load(np.zeros(LANES), 0), load(np.ones(LANES), 0)
    tiny = load(np.full(LANES, 1e-150), 0)
    emitted, seen = np.empty((len(moves), k, LANES)), np.zeros((len(moves), k, LANES))
    for symbol in range(len(moves)):
        for j in range(k):
            chance = one
            for f in range(len(strides)):
                chance = chance * load(parameters, emissions[symbol, f] + j * strides[f])
            store(emitted, symbol * k + j, chance)

    counts, likelihood = np.zeros(parameters.shape), np.zeros(LANES)
    forward, scales = np.empty((longest, k, LANES)), np.empty((longest, LANES))
    backward, ahead, pending = np.empty((k, LANES)), np.empty((k, LANES)), np.empty(LANES)
    product, done, keep_beliefs = one, 0, len(beliefs) > 0
    for episode in range(len(episodes)):
        first, length, weight = episodes[episode, 0], episodes[episode, 1], episodes[episode, 2]
        last_of_its_weight = episode == len(episodes) - 1 or episodes[episode + 1, 2] != weight
        # forward[step] sums to 1 once it is multiplied by scales[step].
        scale, move = one, 0
        for step in range(length):
            symbol, total = symbols[first + step], zero
            for j in range(k):
                predicted = zero if step else load(parameters, j)
                for i in range(k if step else 0):
                    flow = load(forward, (step - 1) * k + i) * load(parameters, move + i * k + j)
                    predicted = predicted + flow
                if keep_beliefs:
                    store(beliefs, 2 * (done + step) * k + j, predicted * scale)
                joint = predicted * load(emitted, symbol * k + j) * scale
                store(forward, step * k + j, joint)
                total = total + joint
            scale, product, move = one / total, product * total, moves[symbol]
            store(scales, step, scale)
            # Logarithms are dear, so the product runs on until it is tiny or the weight changes.
            if any_less(product, tiny) or (step == length - 1 and last_of_its_weight):
                store(pending, 0, product)
                for lane in range(LANES):
                    likelihood[lane] += weights[weight, lane] * np.log(pending[lane])
                product = one

        for j in range(k):
            store(backward, j, load(weights, weight) * scale)
        for step in range(length - 1, -1, -1):
            symbol = symbols[first + step]
            for j in range(k):
                smoothed = load(forward, step * k + j) * load(backward, j)
                store(seen, symbol * k + j, load(seen, symbol * k + j) + smoothed)
                if keep_beliefs:
                    store(beliefs, (2 * (done + step) + 1) * k + j, smoothed)
                if step:
                    rescaled = load(emitted, symbol * k + j) * load(scales, step - 1)
                    store(ahead, j, load(backward, j) * rescaled)
                else:
                    store(counts, j, load(counts, j) + smoothed)
            for i in range(k if step else 0):
                move, total = moves[symbols[first + step - 1]] + i * k, zero
                origin = load(forward, (step - 1) * k + i)
                for j in range(k):
                    flow = load(parameters, move + j) * load(ahead, j)
                    store(counts, move + j, load(counts, move + j) + origin * flow)
                    total = total + flow
                store(backward, i, total)
        done += length

    for symbol in range(len(moves)):
        for j in range(k):
            for f in range(len(strides)):
                factor = emissions[symbol, f] + j * strides[f]
                store(counts, factor, load(counts, factor) + load(seen, symbol * k + j))
    return likelihood, counts
