"""Maintenance-POMDP-v0: what is a repair policy worth, if the logger could see inside?"""

import numpy as np

from opegym_core.errors import number
from opegym_core.models.tabular import TabularModel
from opegym_core.policies.tables import StatePolicy
from opegym_envs.tabular import TabularEnv
from opegym_envs.vector import vector_maker


class MaintenanceEnv(TabularEnv):
    """A machine is working (0) or broken (1), and reads normal (0) or hot (1). Leave (0) or fix (1).

    The `expert` sees the state. The example is from Mannor, Tennenholtz, Shalit and Efroni.
    """

    state_names = ("working", "broken")
    observation_names = ("normal", "hot")

    def __init__(
        self,
        *,
        horizon: int = 12,
        start_broken: float = 0.1,
        break_probability: float = 0.1,
        fix_success: float = 1.0,
        hot_if_working: float = 0.1,
        hot_if_broken: float = 0.9,
        fix_cost: float = 1.0,
        broken_cost: float = 10.0,
        expert_fixes_working: float = 0.1,
        expert_fixes_broken: float = 0.9,
        reward_noise: float = 0.0,
        observe_step: bool = False,
        render_mode: str | None = None,
        **unexpected: object,
    ) -> None:
        def coin(name: str, chance: float) -> list[float]:
            return [1 - number(name, chance, 0, 1), chance]

        fix, broken = number("fix_cost", fix_cost), number("broken_cost", broken_cost)
        model = TabularModel(
            start=coin("start_broken", start_broken),
            transitions=[
                [coin("break_probability", break_probability), [1, 0]],
                [[0, 1], coin("fix_success", fix_success)[::-1]],
            ],
            rewards=0 - np.array([[0, fix], [broken, broken + fix]]),
            emissions=[
                coin("hot_if_working", hot_if_working),
                coin("hot_if_broken", hot_if_broken),
            ],
            horizon=horizon,
            reward_noise=number("reward_noise", reward_noise, 0),
        )
        expert = [
            coin("expert_fixes_working", expert_fixes_working),
            coin("expert_fixes_broken", expert_fixes_broken),
        ]
        policies = {
            "expert": StatePolicy(expert),
            "fix-if-hot": [[1, 0], [0, 1]],
            "always-fix": [[0, 1], [0, 1]],
            "never-fix": [[1, 0], [1, 0]],
        }
        super().__init__(model, policies, observe_step, render_mode, **unexpected)


make_vector = vector_maker(MaintenanceEnv)
