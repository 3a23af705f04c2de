"""Reading the pickles in Stable-Baselines3's files without running them.

A pickle is a list of calls. They are first only noted down. Those that stand for arrays, spaces,
statistics and known classes are then carried out by the code here, and any other is refused.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

#: An instance of these is no more than its attributes.
_DATA_CLASSES = (
    *(spaces.Box, spaces.Dict, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete),
    *(RunningMeanStd, VecNormalize),
)
#: Acting needs neither these attributes of theirs, nor these keywords of a policy.
_UNUSED = ("_np_random", "metadata", "reset_infos")
OPTIMIZER = ("optimizer_class", "optimizer_kwargs")


class UnknownCodeError(Exception):
    """The pickle needs a class or function that is not known to be harmless."""


class _Call:
    """A call that was not made. Each name in a pickle gets a subclass of its own."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "_Call":
        call = super().__new__(cls)
        call.arguments = arguments
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "_Call":
        return type(self)(*arguments)


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        module = module.replace("numpy.core.", "numpy._core.")  # Its name before NumPy 2.
        return type("Call", (_Call,), {"name": f"{module}.{name}"})


def unpickle(data: bytes, trust: bool, classes: Collection[type] = ()) -> Any:
    """Return a pickle's value. Without `trust`, it may name `classes`, but never calls them."""
    if trust:
        return pickle.loads(data)
    return _value(_Reader(io.BytesIO(data)).load(), classes)


def _value(noted: Any, classes: Collection[type]) -> Any:
    if isinstance(noted, dict):
        return {key: _value(x, classes) for key, x in noted.items() if key not in OPTIMIZER}
    if isinstance(noted, list | tuple):
        return type(noted)(_value(item, classes) for item in noted)
    if isinstance(noted, type) and issubclass(noted, _Call):
        return _named(noted.name, classes)
    if not isinstance(noted, _Call):
        return noted
    if noted.name.startswith("numpy."):
        return _numpy_value(noted)
    kind: Any = _named(noted.name, _DATA_CLASSES)
    instance = kind.__new__(kind)
    state = {name: None if name in _UNUSED else _value(x, ()) for name, x in noted.state.items()}
    if hasattr(kind, "__setstate__"):
        instance.__setstate__(state)
    else:
        vars(instance).update(state)
    return instance


def _named(name: str, classes: Iterable[type]) -> type:
    for known in classes:
        if name == f"{known.__module__}.{known.__qualname__}":
            return known
    raise UnknownCodeError(name)


def _numpy_value(call: _Call) -> Any:
    match call.name, call.arguments, call.state:
        case "numpy.dtype", _, _:
            return _number_type(call)
        case "numpy._core.multiarray.scalar", (dtype, data), _:
            return np.frombuffer(data, _number_type(dtype))[0]
        case "numpy._core.multiarray._reconstruct", _, (_, shape, dtype, by_column, data):
            return _array(data, dtype, shape, "F" if by_column else "C")
        case "numpy._core.numeric._frombuffer", (data, dtype, shape, "K", axes), _:
            return _array(data, dtype, shape, "C").transpose(axes)
        case "numpy._core.numeric._frombuffer", (data, dtype, shape, order, *_), _:
            return _array(data, dtype, shape, order)
    raise UnknownCodeError(call.name)


def _array(data: bytes, dtype: _Call, shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(data, _number_type(dtype)).reshape(shape, order=order).copy()


def _number_type(call: _Call) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(str(call.arguments[0]))
    if dtype.kind not in "biuf":
        raise UnknownCodeError(f"an array of {dtype}")
    return dtype.newbyteorder(call.state[1])
