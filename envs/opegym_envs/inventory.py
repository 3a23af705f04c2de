"""Inventory-LeadTime-v0: what is an ordering rule worth, if the log omits the orders in transit?"""

from types import ModuleType
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.errors import flag, number, whole_number
from opegym_core.policies.tables import StatePolicy
from opegym_envs.features import Columns, FeatureEnv, LinearRule
from opegym_envs.rendering import Gauge
from opegym_envs.vector import vector_maker

_CAPACITY, _LARGEST_ORDER, _PRICE, _COST = 20.0, 6.0, 4.0, 2.0


class InventoryEnv(FeatureEnv):
    """A stock meets a demand that follows a season. An order arrives `lead_time` days later.

    Action k orders k times `order_size`. Demand that is not met is lost.
    """

    def __init__(
        self,
        *,
        horizon: int = 20,
        lead_time: int = 2,
        actions: int = 3,
        holding_cost: float = 0.25,
        lumpy: bool = False,
        render_mode: str | None = None,
        **unexpected: object,
    ) -> None:
        self._lead_time = whole_number("lead_time", lead_time, 0, 100)
        actions = whole_number("actions", actions, 2, 1000)
        gauges = [Gauge("stock", 0, _CAPACITY), Gauge("season", -3, 3)]
        gauges += [Gauge(f"due on day +{day}", 0, _LARGEST_ORDER) for day in range(lead_time)]
        super().__init__(gauges, 2, actions, horizon, render_mode, unexpected)
        self.order_size = size = _LARGEST_ORDER / (actions - 1)
        self._holding_cost, self._lumpy = number("holding_cost", holding_cost), flag("lumpy", lumpy)
        pace = 1 / size / (1 + lead_time)  # A shortfall is made up over the days until it arrives.
        position = [-1 / size, 1 / size] + [-1 / size] * lead_time
        self.policies = {
            "planner": StatePolicy(
                LinearRule(actions, (5 + 2.5 * lead_time) / size, position, 1.5)
            ),
            "clerk": LinearRule(actions, 9 * pace, [-pace, pace], sharpness=1),
            "never-order": LinearRule(actions, 0, [0, 0]),
            "up-to-7": LinearRule(actions, 7 * pace, [-pace, pace]),
            "up-to-11": LinearRule(actions, 11 * pace, [-pace, pace]),
        }

    def start(self, count: int, rng: np.random.Generator) -> Columns:
        in_transit = np.zeros((self._lead_time, count))
        return rng.uniform(0, 12, count), rng.normal(size=count), *in_transit

    def luck(self, count: int, rng: np.random.Generator) -> Columns:
        demand = rng.gamma(5, 0.5, count)
        if self._lumpy:
            demand *= 3 * (rng.random(count) < 1 / 3)
        return demand, 0.6 * rng.normal(size=count)

    def advance(
        self, state: Columns, action: Any, luck: Columns, observation: Array, xp: ModuleType
    ) -> tuple[Columns, Any, Any, Any]:
        (demand, weather), season = luck, state[1]
        order = self.order_size * action
        following = [*state, order]
        available = state[0] + following.pop(2)
        # Half of x + abs(x) is max(x, 0), for floats and arrays alike.
        excess = available - _CAPACITY
        available -= 0.5 * (excess + abs(excess))
        surplus = available - demand * xp.exp(0.3 * season)
        observation[0] = following[0] = left = 0.5 * (surplus + abs(surplus))
        observation[1] = following[1] = 0.8 * season + weather
        reward = _PRICE * (available - left) - _COST * order - self._holding_cost * left
        return following, reward, False, False


make_vector = vector_maker(InventoryEnv)
