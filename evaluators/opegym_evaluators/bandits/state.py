"""A bandit learner's settings, all that it knows, and its file: arrays with a JSON header."""

import copy
import dataclasses
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data import spaces
from opegym_core.data.spaces import Finite
from opegym_core.errors import OpegymError, flag, number, unknown
from opegym_core.files.atomic import atomic_write
from opegym_evaluators.bandits.beliefs import Belief
from opegym_evaluators.bandits.kernels import GAIN
from opegym_evaluators.bandits.offline import OfflineFit, QueryMoments

FORMAT_VERSION = 1
CONSTRAINTS = ("none", "naive", "known", "estimated", "soft")
_RANGES = {"alpha": (0, 1e12), "delta": (1e-300, 1), "noise": (1e-12, 1e12), "norm": (0, 1e12)}
_QUERIES_AT_ONCE = 512
_ARRAYS = ("table", "forgotten", "tuning", "matrices", "values", "waiting")
_SCALARS = ("features", "has_behavior", "rounds", "waiting_count", "next_refit", "next_pause")


class Keywords(TypedDict, total=False):
    """The `Settings` that `OFUL` and `run_oful` both take as further keywords."""

    restart: bool
    thompson: bool
    alpha: float
    delta: float
    noise: float | None
    norm: float | None


@dataclass(frozen=True)
class Settings:
    """The docstring of `OFUL` describes each option."""

    constraints: str = "soft"
    restart: bool = False
    thompson: bool = False
    alpha: float = 0.25
    delta: float = 0.05
    noise: float | None = None
    norm: float | None = None

    def __post_init__(self) -> None:
        if self.constraints not in CONSTRAINTS:
            raise unknown("constraints", self.constraints, CONSTRAINTS)
        if flag("restart", self.restart) and self.constraints != "estimated":
            raise OpegymError("restart=True applies to constraints='estimated' only.")
        for name in ("restart", "thompson"):
            object.__setattr__(self, name, flag(name, getattr(self, name)))
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name in ("alpha", "delta"):
                object.__setattr__(self, name, number(name, value, low, high))


@dataclass
class State:
    settings: Settings
    arms: Finite
    features: int
    has_behavior: bool
    fit: OfflineFit
    queries: QueryMoments
    rng: np.random.Generator
    table: FloatArray  # As `kernels` lays it out.
    forgotten: FloatArray  # The table at the last restart.
    tuning: FloatArray  # The constants of the bonus, as `kernels` lists them.
    matrices: FloatArray  # The hard constraints M w = b.
    values: FloatArray
    waiting: FloatArray  # Contexts on which the logger has yet to be queried.
    waiting_count: int = 0
    rounds: int = 0
    next_refit: int = 0  # The round at which to recompute the estimates from the sums.
    next_pause: int = 0  # The round at which to query the logger, and perhaps refit.
    solutions: tuple[FloatArray, FloatArray] | None = None  # Of M w = b; a cache, never saved.

    def view(self, name: str, table: FloatArray | None = None) -> FloatArray:
        """Return each arm's "triangle" of A, "weights" ŵ, "response" Σxr or "gram" Σxxᵀ, uncopied."""
        d = self.features
        ends = [0, *itertools.accumulate([d * (d + 1) // 2, d, d, d * d])]
        index = ("triangle", "weights", "response", "gram").index(name)
        part = (self.table if table is None else table)[:, ends[index] : ends[index + 1]]
        return part.reshape(-1, d, d) if name == "gram" else part

    def believe(self, belief: Belief) -> None:
        self.view("triangle")[:] = belief.shape[:, *np.triu_indices(self.features)]
        self.view("weights")[:] = belief.weights
        self.table[:, GAIN] = np.maximum(belief.gain, 0)

    def copy(self) -> "State":
        """Return a state to go back to. Only the three fields that change in place are copied."""
        return dataclasses.replace(
            self, table=self.table.copy(), waiting=self.waiting.copy(), rng=copy.deepcopy(self.rng)
        )


def initial(
    settings: Settings,
    arms: Finite,
    features: int,
    fit: OfflineFit,
    has_behavior: bool,
    rng: np.random.Generator,
) -> State:
    """Return the state of a learner that has played no round."""
    count, observed = fit.b.shape
    table = np.zeros((count, features * (features + 1) // 2 + features * (features + 2) + 3))
    waiting = np.zeros((max(1, min(_QUERIES_AT_ONCE, 2**20 // features**2)), features))
    return State(
        settings,
        arms,
        features,
        has_behavior,
        fit,
        queries=QueryMoments.empty(count, observed, features),
        rng=np.random.default_rng(rng.integers(2**63)),
        table=table,
        forgotten=table.copy(),
        tuning=np.zeros(4),
        matrices=np.zeros((count, 1, features)),
        values=np.zeros((count, 1)),
        waiting=waiting,
    )


def save(state: State, path: str | os.PathLike[str]) -> None:
    header = {
        "format_version": FORMAT_VERSION,
        "settings": dataclasses.asdict(state.settings),
        "arms": spaces.to_json(state.arms),
        "rng": state.rng.bit_generator.state,
        **{name: getattr(state, name) for name in _SCALARS},
    }
    arrays = {name: getattr(state, name) for name in _ARRAYS}
    arrays |= vars(state.fit) | vars(state.queries)
    with atomic_write(path) as file:
        np.savez(file, header=json.dumps(header), **arrays)


def load(path: str | os.PathLike[str]) -> State:
    """Return the state that `save` wrote."""
    try:
        with np.load(Path(path).expanduser(), allow_pickle=False) as file:
            header = json.loads(str(file["header"]))
            if (version := header["format_version"]) <= FORMAT_VERSION:
                return _restored(header, dict(file))
    except Exception as error:  # Damage surfaces from zipfile, zlib and NumPy in many ways.
        raise OpegymError(f"Cannot read {path} as a saved learner: {error}") from error
    raise OpegymError(
        f"{path} has format version {version}, and this opegym reads up to {FORMAT_VERSION}. Upgrade opegym."
    )


def _restored(header: dict[str, Any], arrays: dict[str, Any]) -> State:
    rng = np.random.default_rng(0)
    arms = spaces.from_json(header["arms"])
    rng.bit_generator.state = header["rng"]
    assert isinstance(arms, Finite)
    state = State(
        settings=Settings(**header["settings"]),
        arms=arms,
        fit=OfflineFit(*(arrays[field.name] for field in dataclasses.fields(OfflineFit))),
        queries=QueryMoments(*(arrays[field.name] for field in dataclasses.fields(QueryMoments))),
        rng=rng,
        **{name: arrays[name] for name in _ARRAYS},
        **{name: header[name] for name in _SCALARS},
    )
    # The compiled code trusts these shapes.
    fresh = initial(state.settings, arms, state.features, state.fit, False, copy.deepcopy(rng))
    if (state.table.shape, state.tuning.shape) != (fresh.table.shape, fresh.tuning.shape):
        raise ValueError("its arrays do not match its header")
    return state
