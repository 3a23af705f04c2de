"""A bandit learner's options, checked."""

from dataclasses import dataclass, fields
from typing import Any

from opegym_core.errors import OpegymError, flag, number, unknown

CONSTRAINTS = ("none", "naive", "known", "estimated", "soft")
_RANGES = {"alpha": (0, 1e12), "delta": (1e-300, 1), "noise": (1e-12, 1e12), "norm": (0, 1e12)}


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


def checked_settings(given: dict[str, Any]) -> Settings:
    names = [field.name for field in fields(Settings)]
    for name in given.keys() - names:
        raise unknown(
            "option", name, [*names, "behavior", "observed", "matrices", "values", "floor"]
        )
    return Settings(**given)
