"""Treatment-Dropout-v0: what is a dosing rule worth, if the sickest patients stop coming?"""

from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from opegym_core.arrays import Array
from opegym_core.errors import flag, number, whole_number
from opegym_envs.base import DROPS_OUT
from opegym_envs.features import Columns, FeatureEnv, LinearRule
from opegym_envs.rendering import Gauge
from opegym_envs.vector import vector_maker

_GAUGES = (Gauge("severity", -3, 5), Gauge("toxicity", 0, 3), Gauge("age", -1, 1))


class TreatmentEnv(FeatureEnv):
    """At each visit a dose lowers severity and raises toxicity. The sickest may die, or drop out.

    Death terminates the episode. Dropping out truncates it: the patient lives on, unrecorded.
    """

    metadata: ClassVar[dict[str, Any]] = {**FeatureEnv.metadata, DROPS_OUT: True}  # type: ignore[misc]

    def __init__(
        self,
        *,
        horizon: int = 12,
        doses: int = 3,
        potency: float = 0.8,
        persistence: float = 0.85,
        deadly: bool = True,
        dropout: float = 0.015,
        reward_noise: float = 0.5,
        render_mode: str | None = None,
        **unexpected: object,
    ) -> None:
        doses = whole_number("doses", doses, 2, 1000)
        super().__init__(_GAUGES, 3, doses, horizon, render_mode, unexpected)
        self._top_dose = top = doses - 1.0
        self._potency = number("potency", potency, 0, 100)
        self._persistence = number("persistence", persistence, 0, 0.99)
        self._deadly, self._dropout = flag("deadly", deadly), number("dropout", dropout, 0, 0.99)
        self._reward_noise = number("reward_noise", reward_noise, 0)
        self.policies = {
            "clinician": LinearRule(doses, 0.4 * top, [0.3 * top, -0.2 * top, 0], 2 / top),
            "never-treat": LinearRule(doses, 0, [0, 0, 0]),
            "full-dose": LinearRule(doses, top, [0, 0, 0]),
            "treat-if-severe": LinearRule(doses, 0.3 * top, [0.4 * top, -0.3 * top, 0]),
        }

    def start(self, count: int, rng: np.random.Generator) -> Columns:
        return rng.normal(0.5, 1, count), rng.exponential(0.3, count), rng.uniform(-1, 1, count)

    def luck(self, count: int, rng: np.random.Generator) -> Columns:
        flare, sensitivity, noise = rng.normal(size=(3, count))
        # A score passes a logistic threshold with the probability expit(score).
        fatal = 5 + rng.logistic(size=count)
        never = np.full(count, np.inf)
        patience = never
        if self._dropout:
            patience = rng.logistic(np.log(1 / self._dropout - 1), size=count)
        drawn = 0.2 + 0.4 * flare, np.exp(0.3 * sensitivity), 3 + self._reward_noise * noise
        return *drawn, fatal if self._deadly else never, patience

    def advance(
        self, state: Columns, action: Any, luck: Columns, observation: Array, xp: ModuleType
    ) -> tuple[Columns, Any, Any, Any]:
        severity, toxicity, age = state
        flare, sensitivity, mood, fatal, patience = luck
        dose, leaves = action / self._top_dose, severity + toxicity > patience
        relief = self._potency * dose * (0.5 + 0.5 * xp.tanh(severity))
        observation[0] = severity = self._persistence * severity + 0.1 * age - relief + flare
        observation[1] = toxicity = 0.7 * toxicity + dose * (0.4 + 0.2 * age) * sensitivity
        observation[2] = age
        reward = mood - xp.log1p(xp.exp(severity)) - toxicity * toxicity
        return (severity, toxicity, age), reward, severity + toxicity > fatal, leaves


make_vector = vector_maker(TreatmentEnv)
