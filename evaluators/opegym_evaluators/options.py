"""Every option of `evaluate`, checked in one place."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

import numpy as np

from opegym_core import limits
from opegym_core.errors import OpegymError, flag, number, number_range, unknown, whole_number

#: A test holds these equal to the built-in methods, which lie in a higher layer.
MethodName = Literal[
    "auto",
    "is",
    "pdis",
    "wis",
    "wpdis",
    "dr",
    "wdr",
    "model",
    "weighted-model",
    "drl",
    "fqe",
    "adaptive",
    "certified",
    "proximal",
    "proximal-history",
    "decoupled",
    "latent",
    "simulator",
    "pseudo-inverse",
    "similar-items",
    "bounds",
]


TOTAL = "total"
#: Columns by name, each with how many steps back it is recalled, or with `TOTAL` for its running total.
History = tuple[tuple[str, int | str], ...]


class Keywords(TypedDict, total=False):
    """The options that are not named parameters of `evaluate`, which describes each."""

    propensity: Literal["recorded", "estimated"] | None
    pool: bool | None
    learned: bool | None
    reward_range: tuple[float, float] | None
    clip: float | None
    interval: Literal["influence", "bootstrap"]
    resamples: int
    unvisited: Literal["backoff", "zero"]
    hidden_states: int | None
    fit: object
    device: str
    proxy: int | None
    odds_ratio: float | None
    confounder: Literal["persistent", "memoryless"]
    propensity_model: object
    q_model: object
    dropout_model: object
    q: object
    encoder: object
    history: int | Mapping[str, int | str | Sequence[int | str]] | None
    folds: int
    bandwidth: float | None
    scheduler: str | None
    workers: int | None


_CHOICES = {
    "propensity": ("recorded", "estimated"),
    **{x: get_args(Keywords.__annotations__[x]) for x in ("interval", "confounder", "unvisited")},
}
_FLAGS = ("pool", "learned", "minimize")
_LEAST_COUNTS = {"seed": 0, "resamples": 20, "proxy": 0, "folds": 1, "workers": 1}
_MOST_COUNTS = {"resamples": limits.RESAMPLES, "workers": limits.WORKERS}
_ACTION_STREAM = 1_869_636_967  # Any number that users are unlikely to seed with.


@dataclass(frozen=True)
class Options:
    """docs/api.md describes each. None leaves the choice to the log."""

    gamma: float = 1.0
    level: float = 0.95
    seed: int = 0
    propensity: str | None = None
    pool: bool | None = None
    #: Unless it is among those `given`, False is only a presumption, which is tested.
    learned: bool = False
    minimize: bool = False
    reward_range: tuple[float, float] | None = None
    clip: float | None = None
    interval: str = "influence"
    resamples: int = 400
    unvisited: str = "backoff"
    hidden_states: int | None = None
    fit: object = None
    device: str = "auto"
    proxy: int | None = None
    odds_ratio: float | None = None
    confounder: str = "persistent"
    propensity_model: Any = None
    q_model: Any = None
    dropout_model: Any = None
    q: object = None
    encoder: object = None
    history: History | None = None
    folds: int = 5
    bandwidth: float | None = None
    scheduler: str | None = None
    workers: int | None = None
    #: The options that the user set, so that one which nothing reads can be named.
    given: frozenset[str] = frozenset()

    @property
    def has_models(self) -> bool:
        return any(x is not None for x in (self.propensity_model, self.q_model, self.dropout_model))

    def rng_for_actions(self) -> np.random.Generator:
        """Return the generator of the target's actions on logged rows.

        A simulated log often came from `default_rng(seed)`, whose draws would follow its features.
        """
        return np.random.default_rng([self.seed, _ACTION_STREAM])

    def without(self, names: frozenset[str]) -> "Options":
        """Return these options with some back at their defaults."""
        defaults = {name: getattr(Options, name) for name in names}
        return dataclasses.replace(self, **defaults, given=self.given - names)


NAMES = [field.name for field in dataclasses.fields(Options) if field.name != "given"]


def checked_options(given: Mapping[str, Any]) -> Options:
    """Return the options, or raise for an unknown name or a bad value."""
    values = {}
    for name, value in given.items():
        if name not in NAMES:
            raise unknown("option", name, NAMES)
        if value is not None:
            values[name] = _checked(name, value)
    return Options(**values, given=frozenset(values))


def _checked(name: str, value: Any) -> Any:
    if name in _CHOICES and (not isinstance(value, str) or value not in _CHOICES[name]):
        raise unknown(f"{name} option", value, _CHOICES[name])
    if name in _FLAGS:
        return flag(name, value)
    if name in _LEAST_COUNTS:
        return whole_number(name, value, _LEAST_COUNTS[name], _MOST_COUNTS.get(name, math.inf))
    if name == "hidden_states":
        return whole_number(name, value, 1, limits.HIDDEN_STATES)
    if name == "history":
        return checked_history(value)
    if name == "reward_range":
        return number_range(name, value)
    if name == "level" and not 0 < number(name, value) < 1:
        raise OpegymError(f"level must be between 0 and 1, such as 0.95; found {value!r}.")
    if name == "bandwidth" and not number(name, value) > 0:
        raise OpegymError(f"bandwidth must be above 0; found {value!r}.")
    if name == "gamma":
        return number(name, value, 0, 1)
    return number(name, value, 1) if name in ("clip", "odds_ratio") else value


def checked_history(given: Any) -> History:
    """Return a history from a number of steps, or from a dict by column of such numbers and "total"."""
    if not isinstance(given, Mapping):
        given = dict.fromkeys(
            ("observation", "action", "reward"), whole_number("history", given, 0)
        )
    found: list[tuple[str, int | str]] = []
    for name, reaches in given.items():
        for reach in reaches if isinstance(reaches, list | tuple) else [reaches]:
            what = f"The history of {name!r}, unless it is {TOTAL!r},"
            found.append((str(name), TOTAL if reach == TOTAL else whole_number(what, reach, 0)))
    return tuple(each for each in found if each[1])
