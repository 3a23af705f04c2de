"""The forward-backward pass, for eight starts at once: they fill the processor's vector lanes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from opegym_core.arrays import FloatArray, IntArray

LANES = 8


def _lane_operation(accumulate: bool) -> Any:
    """Return f(out, i, a, j, b, k), which sets or adds a[j] * b[k] to out[i] for rows of LANES.

    Numba unrolls a loop this short instead of vectorising it, which is several times slower.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row = ir.VectorType(ir.DoubleType(), LANES).as_pointer()
        out, a, b = (
            builder.gep(
                builder.bitcast(context.make_array(kind)(context, builder, array).data, row),
                [index],
            )
            for kind, array, index in zip(
                signature.args[::2], arguments[::2], arguments[1::2], strict=True
            )
        )
        result = builder.fmul(builder.load(a, align=8), builder.load(b, align=8))
        builder.store(
            builder.fadd(builder.load(out, align=8), result) if accumulate else result, out, align=8
        )

    def operation(_: Any, out: Any, i: Any, a: Any, j: Any, b: Any, k: Any) -> Any:
        assert out.layout == a.layout == b.layout == "C"
        return types.void(out, types.intp, a, types.intp, b, types.intp), generate

    return intrinsic(operation)


_multiply, _add_product = _lane_operation(False), _lane_operation(True)


@njit(cache=True, error_model="numpy", nogil=True)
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
    k = len(start)
    start_count, move_count, emit_count = (
        np.zeros(start.shape),
        np.zeros(moves.shape),
        np.zeros(emitted.shape),
    )
    forward, scales = np.empty((lengths.max(), k, LANES)), np.empty((lengths.max(), LANES))
    backward, ahead = np.empty((k, LANES)), np.empty((k, LANES))
    likelihood, product, total, one = (
        np.zeros(LANES),
        np.ones(LANES),
        np.empty(LANES),
        np.ones(LANES),
    )
    first = 0
    for episode in range(len(lengths)):
        length, times = lengths[episode], weight[episode]
        for step in range(length):
            seen = symbol[first + step] * k
            if step:
                table = action_of[symbol[first + step - 1]] * k * k
                for j in range(k):
                    _multiply(ahead, j, forward, (step - 1) * k, moves, table + j)
                    for i in range(1, k):
                        _add_product(
                            ahead, j, forward, (step - 1) * k + i, moves, table + i * k + j
                        )
            for j in range(k):
                if not step:
                    _multiply(ahead, j, start, j, one, 0)
                _multiply(ahead, j, ahead, j, emitted, seen + j)
            _multiply(total, 0, ahead, 0, one, 0)
            for j in range(1, k):
                _add_product(total, 0, ahead, j, one, 0)
            _multiply(product, 0, product, 0, total, 0)
            tiny = False
            for lane in range(LANES):
                scales[step, lane] = 1.0 / (total[lane] + 1e-200)
                tiny |= product[lane] < 1e-150
            for j in range(k):
                _multiply(forward, step * k + j, ahead, j, scales, step)
            # Logarithms are dear, so the product runs on until it is tiny or the weight changes.
            last = step == length - 1
            if tiny or (last and (episode == len(lengths) - 1 or weight[episode + 1] != times)):
                for lane in range(LANES):
                    likelihood[lane] += times * np.log(product[lane] + 1e-300)
                    product[lane] = 1.0

        backward[:] = times
        for step in range(length - 1, 0, -1):
            seen, table = symbol[first + step] * k, action_of[symbol[first + step - 1]] * k * k
            for j in range(k):
                _add_product(emit_count, seen + j, forward, step * k + j, backward, j)
                _multiply(total, 0, emitted, seen + j, scales, step)
                _multiply(ahead, j, backward, j, total, 0)
            for i in range(k):
                _multiply(backward, i, moves, table + i * k, ahead, 0)
                for j in range(1, k):
                    _add_product(backward, i, moves, table + i * k + j, ahead, j)
                for j in range(k):
                    _add_product(
                        move_count, table + i * k + j, forward, (step - 1) * k + i, ahead, j
                    )
        for j in range(k):
            _add_product(emit_count, symbol[first] * k + j, forward, j, backward, j)
            _add_product(start_count, j, forward, j, backward, j)
        first += length
    return likelihood, start_count, move_count * moves, emit_count
