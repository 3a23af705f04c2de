"""Eight numbers that compiled code loads, adds and multiplies as one, in the processor's vector lanes.

Numba unrolls a loop this short instead of vectorising it, which is several times slower.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from opegym_evaluators.nuisance.latent.sweep import LANES

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _LanesType(types.Type):
    pass


_LANES = _LanesType("lanes")
register_model(_LanesType)(partial(models.PrimitiveModel, be_type=_VECTOR))


def _address(context: Any, builder: Any, kind: Any, array: Any, row: Any) -> Any:
    assert kind.layout == "C" and kind.dtype == types.float64
    data = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [row])


def _load(_: Any, array: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, *arguments), align=8)

    return _LANES(array, types.intp), generate


def _store(_: Any, array: Any, row: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, array, *arguments[:2]), align=8)

    return types.void(array, types.intp, _LANES), generate


def _any_less(_: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *arguments), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(_LANES, _LANES), generate


#: `load(array, row)` and `store(array, row, lanes)` count the rows of LANES through all other axes.
load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
any_less: Any = intrinsic(_any_less)


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=("contract",))

    apply: Any = intrinsic(lambda _, left, right: (_LANES(_LANES, _LANES), generate))

    def choose(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if left == right == _LANES else None

    overload(symbol, strict=False)(choose)


_define(operator.add, "fadd")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
