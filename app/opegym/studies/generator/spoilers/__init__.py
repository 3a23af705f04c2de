"""Spoilers put an ordinary fault into any family's problem, and keep its true value known.

To add one, write a function of a problem, an amount and a random generator, and list it in
`SPOILERS`. It returns the spoiled problem, or None if it does not suit this one. Its table declares
only what an unsuspecting user would. If the table shows no trace of the fault, its kind must be
"unrevealable". Set the amounts once, in the problem's own units, and never by how the checks fare.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from opegym.studies.generator import FAMILIES
from opegym.studies.generator.problem import Problem, Rng
from opegym.studies.generator.spoilers import late_effects, tables
from opegym_core.errors import OpegymError

SPOILED = "spoiled"
STRENGTHS = ("slight", "moderate", "gross")
_DRAWS = 100  # Of one family, before the next takes its turn.
# The panels have late effects and drop-out of their own.
_SPOILABLE = tuple(name for name, family in FAMILIES.items() if "panels" not in family.source)


@dataclass(frozen=True)
class Spoiler:
    """`amounts` has one for each of the `STRENGTHS`. `families` are those that it can suit."""

    spoil: Callable[[Problem, float, Rng], Problem | None]
    amounts: tuple[float, float, float]
    families: Sequence[str] = _SPOILABLE


def _without(families: Sequence[str], *names: str) -> list[str]:
    return [name for name in families if name not in names]


_PEOPLE = ("200-people", "40-people")
_ONE_STEP = (*_PEOPLE, "nonlinear-outcomes", "catalogue", "pending", "sampled-rows")
_LISTED_ACTIONS = _without(_SPOILABLE, "masks", "dose", "slate")
_SEVERAL_STEPS = _without(_LISTED_ACTIONS, *_ONE_STEP)
_WORLDS = _without(_SEVERAL_STEPS, "dosing", "drop-out")
_TWO_ACTIONS = _without(_LISTED_ACTIONS, "final-outcome", "many-actions", "river", "catalogue")
# These loggers nearly always see hidden state, so their logs need the propensities.
_ADJUSTABLE = _without(_TWO_ACTIONS, "private-tip", "noisy-features", "hidden-type", "dosing")

SPOILERS = {
    "delayed-actions": Spoiler(late_effects.delay, (1, 2, 3), _without(_WORLDS, "many-actions")),
    "accumulating-effect": Spoiler(late_effects.accumulate, (0.25, 1, 4), _WORLDS),
    "dropped-episodes": Spoiler(tables.drop, (0.01, 0.05, 0.25)),
    "cut-episodes": Spoiler(tables.cut, (0.02, 0.1, 0.4), _SEVERAL_STEPS),
    "repeated-people": Spoiler(tables.repeat, (0.1, 0.3, 1), _without(_SPOILABLE, *_PEOPLE)),
    "copied-rows": Spoiler(tables.copy, (0.05, 0.3, 1)),
    "reversed-rows": Spoiler(tables.reverse, (0.05, 0.3, 1), _without(_SEVERAL_STEPS, "drop-out")),
    "chance-of-treatment": Spoiler(tables.chance_of_treatment, (0.05, 0.3, 1), _TWO_ACTIONS),
    "unused-confounder": Spoiler(
        partial(tables.confound, listed=False),
        (0.05, 0.2, 1),
        [*_without(_ONE_STEP, "catalogue"), "rare-rewards"],
    ),
    "unlisted-confounder": Spoiler(tables.confound, (0.05, 0.2, 1), _ADJUSTABLE),
    "many-labels": Spoiler(tables.split, (20, 200, 1000), _ADJUSTABLE),
    "forbidden-action": Spoiler(tables.forbid, (0.01, 0.05, 0.25), _LISTED_ACTIONS),
    "drifting-rewards": Spoiler(tables.drift, (0.05, 0.2, 1)),
    "fitted-target": Spoiler(
        tables.fit_target, (5, 50, 500), _without(_LISTED_ACTIONS, "dosing", "many-actions")
    ),
}
CASES = [
    {"source": SPOILED, "spoiler": name, "strength": strength}
    for name in SPOILERS
    for strength in STRENGTHS
]


def draw(name: str, strength: str, turn: int, rng: Rng) -> tuple[str, Problem]:
    """Return the family whose `turn` it is, and a spoiled problem of it."""
    # Each case has its own order, so that a few replications of them all meet every family.
    shuffler = np.random.default_rng(zlib.crc32(f"{name} {strength}".encode()))
    for family in np.roll(shuffler.permutation(SPOILERS[name].families), -turn).tolist():
        if (problem := spoiled(name, strength, family, rng)) is not None:
            return family, problem
    raise OpegymError(f"The spoiler {name!r} suits no family's problems.")


def spoiled(name: str, strength: str, family: str, rng: Rng) -> Problem | None:
    """Return a problem of this family that was answerable until it was spoiled, if any suits."""
    spoiler = SPOILERS[name]
    amount = spoiler.amounts[STRENGTHS.index(strength)]
    for _ in range(_DRAWS):
        clean = FAMILIES[family].draw(rng)
        if clean.kind == "answerable" and (problem := spoiler.spoil(clean, amount, rng)):
            return problem
    return None
