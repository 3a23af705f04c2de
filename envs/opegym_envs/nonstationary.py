"""Nonstationary-MDP-v0: what is a policy worth, if a learner collected the log?"""

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, numbers
from opegym_core.errors import OpegymError, number, whole_number
from opegym_core.models.tabular import TabularModel
from opegym_envs.tabular import TabularEnv
from opegym_envs.vector import vector_maker

# By phase, state and action.
_NEXT_IS_ONE = (((0.6, 0.8), (0.9, 0.4)), ((0.7, 0.1), (0.3, 0.8)), ((0.1, 0.7), (0.5, 0.9)))
_MEAN_REWARDS = (((-0.2, -0.4), (0.5, 0.4)), ((0.1, 0.3), (-0.3, -0.1)), ((-0.1, 0.2), (0.3, -0.2)))


class NonstationaryEnv(TabularEnv):
    """Two states and two actions, with tables that cycle through phases as the steps go by.

    `next_is_one` and `mean_rewards` have shape (phases, 2, 2). Uniform noise of half-width
    `reward_noise` is added, and rewards stay in [-1, 1].
    """

    def __init__(
        self,
        *,
        horizon: int = 10,
        reward_noise: float = 0.5,
        start_in_one: float = 0.5,
        next_is_one: object = _NEXT_IS_ONE,
        mean_rewards: object = _MEAN_REWARDS,
        observe_step: bool = False,
        render_mode: str | None = None,
        **unexpected: object,
    ) -> None:
        steps = np.arange(whole_number("horizon", horizon, 1, limits.HORIZON))
        ones, means = _phases("next_is_one", next_is_one), _phases("mean_rewards", mean_rewards)
        ones = ones[steps % len(ones)]
        model = TabularModel(
            start=[1 - number("start_in_one", start_in_one, 0, 1), start_in_one],
            transitions=np.stack([1 - ones, ones], axis=-1),
            rewards=means[steps % len(means)],
            reward_noise=number("reward_noise", reward_noise, 0, 1 - np.abs(means).max()),
            noise="uniform",
        )
        policies = {
            "optimal": optimal_table(model),
            "always-0": [[1, 0], [1, 0]],
            "always-1": [[0, 1], [0, 1]],
        }
        super().__init__(model, policies, observe_step, render_mode, **unexpected)
        self.reward_range = (-1.0, 1.0)


def optimal_table(model: TabularModel) -> FloatArray:
    """Return the best by-step policy of an MDP with a horizon, by backward induction."""
    assert model.horizon is not None
    best = np.zeros((model.horizon, model.states), dtype=np.int64)
    value = np.zeros(model.states)
    for step in reversed(range(model.horizon)):
        layer = model.layer(step)
        q = model.mean_rewards[layer] + model.transitions[layer] @ (value * ~model.terminal)
        best[step], value = q.argmax(axis=1), q.max(axis=1)
    return np.eye(model.actions)[best]


def _phases(name: str, table: object) -> FloatArray:
    array = numbers(name, table)
    if array.shape[1:] != (2, 2):
        raise OpegymError(f"{name} must have shape (phases, 2, 2); found {array.shape}.")
    return array


make_vector = vector_maker(NonstationaryEnv)
