"""Maintenance-Sensors-v0: the maintenance problem, seen through two noisy sensors."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.errors import number
from opegym_core.policies.tables import StatePolicy
from opegym_envs.features import Columns, FeatureEnv, LinearRule
from opegym_envs.rendering import Gauge
from opegym_envs.vector import vector_maker

_GAUGES = (Gauge("temperature", -3, 6), Gauge("vibration", -3, 6), Gauge("broken", 0, 1))


class SensorsEnv(FeatureEnv):
    """A machine that breaks unseen runs hotter and shakes more. Leave it (0) or fix it (1)."""

    def __init__(
        self,
        *,
        horizon: int = 12,
        start_broken: float = 0.1,
        break_probability: float = 0.1,
        fix_success: float = 1.0,
        heat: float = 2.5,
        shake: float = 1.0,
        fix_cost: float = 1.0,
        broken_cost: float = 10.0,
        reward_noise: float = 0.0,
        render_mode: str | None = None,
        **unexpected: object,
    ) -> None:
        super().__init__(_GAUGES, 2, 2, horizon, render_mode, unexpected)
        self._start_broken = number("start_broken", start_broken, 0, 1)
        self._break_probability = number("break_probability", break_probability, 0, 1)
        self._fix_success = number("fix_success", fix_success, 0, 1)
        self._heat, self._shake = number("heat", heat, 0, 100), number("shake", shake, 0, 100)
        self._fix_cost = number("fix_cost", fix_cost)
        self._broken_cost = number("broken_cost", broken_cost)
        self._reward_noise = number("reward_noise", reward_noise, 0)
        self.policies = {
            "expert": StatePolicy(LinearRule(2, 0, [0, 0, 1], sharpness=math.log(9))),
            "operator": LinearRule(2, 0, [0.3, 0.1], sharpness=2),
            "always-fix": LinearRule(2, 1, [0, 0]),
            "never-fix": LinearRule(2, 0, [0, 0]),
            "fix-if-hot": LinearRule(2, 0.5 - heat / 2, [1, 0]),
        }

    def start(self, count: int, rng: np.random.Generator) -> Columns:
        broken = rng.random(count) < self._start_broken
        return rng.normal(self._heat * broken), rng.normal(self._shake * broken), broken

    def luck(self, count: int, rng: np.random.Generator) -> Columns:
        chance = rng.random(count)
        breaks, stays_broken = chance < self._break_probability, chance >= self._fix_success
        return breaks.astype(float), stays_broken.astype(float), *rng.normal(size=(3, count))

    def advance(
        self, state: Columns, action: Any, luck: Columns, observation: Array, xp: ModuleType
    ) -> tuple[Columns, Any, Any, Any]:
        breaks, stays_broken, temperature, vibration, noise = luck
        broken = state[2]
        reward = self._reward_noise * noise - self._fix_cost * action - self._broken_cost * broken
        if_left, if_fixed = broken + (1.0 - broken) * breaks, broken * stays_broken
        broken = if_left + action * (if_fixed - if_left)
        observation[0] = temperature = temperature + self._heat * broken
        observation[1] = vibration = vibration + self._shake * broken
        return (temperature, vibration, broken), reward, False, False


make_vector = vector_maker(SensorsEnv)
