"""A finite MDP or POMDP as tables, and a policy's exact value in it."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, distributions, numbers
from opegym_core.data import spaces
from opegym_core.errors import OpegymError, whole_number
from opegym_core.models.recursion import Dynamics, forward
from opegym_core.policies.tables import StatePolicy
from opegym_core.policies.tabulated import StepTable, TabulatedPolicy

_LONGEST_RUN = 100_000


class TabularModel:
    """The tables of a finite MDP or POMDP, which `gym.make("Tabular-v0", model=...)` runs.

    The shapes are for S states, A actions and O observations. For dynamics that change,
    `transitions` and `rewards` both get a leading axis for the step.

    Parameters
    ----------
    start : array-like of shape (S,)
        The probability of starting in each state.
    transitions : array-like of shape (S, A, S)
        The probability of each next state.
    rewards : array-like of shape (S, A), (S, A, S) or (S, A, K)
        The mean reward, which may depend on the next state. With `reward_values`, it is instead the
        probability of each of the K values.
    horizon : int, optional
        The number of steps. It may be left out if there are terminal states or tables for each step.
    terminal : sequence of int, optional
        The states that end an episode when they are entered.
    emissions : array-like of shape (S, O), optional
        The probability of each observation, which makes the model a POMDP. The shape (S, *nvec)
        gives a `MultiDiscrete` observation.
    prior_emissions : array-like of shape (S, P), optional
        The probability of each observation from before the start. It defaults to `emissions`.
    reward_values : array-like of shape (K,), optional
        The values that a reward can take.
    reward_noise : float or array-like of shape (S, A), default 0
        The standard deviation of Gaussian noise on the reward, or the half-width of uniform noise.
    noise : {"gaussian", "uniform"}, default "gaussian"
        The distribution of that noise.

    Attributes
    ----------
    states, actions, observations : int
        The sizes S, A and O.
    transitions : ndarray of shape (steps or 1, S, A, S)
        The transition probabilities, always with an axis for the step.
    mean_rewards : ndarray of shape (steps or 1, S, A)
        The expected reward.
    reward_range : (float, float) or None
        The least and greatest reward, or None if Gaussian noise leaves it unbounded.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> coin = opegym.TabularModel(start=[1], transitions=[[[1], [1]]], rewards=[[0, 1]], horizon=3)
    >>> opegym.true_value(gym.make("Tabular-v0", model=coin), "uniform")
    1.5
    """

    def __init__(
        self,
        *,
        start: object,
        transitions: object,
        rewards: object,
        horizon: int | None = None,
        terminal: Sequence[int] = (),
        emissions: object = None,
        prior_emissions: object = None,
        reward_values: object = None,
        reward_noise: object = 0.0,
        noise: Literal["gaussian", "uniform"] = "gaussian",
    ) -> None:
        self.start = distributions("start", start)
        self.states = states = len(self.start)
        _expect("start", self.start, (states,))
        moves = distributions("transitions", transitions)
        self.actions = moves.shape[-2] if moves.ndim > 2 else 1
        self.by_step = moves.ndim == 4
        cells = (*moves.shape[:1] * self.by_step, states, self.actions)
        _expect("transitions", moves, (*cells, states))
        #: Always (steps or 1, S, A, S); `layer` gives the index for a step.
        self.transitions = moves.reshape(-1, states, self.actions, states)

        self.terminal = np.zeros(states, dtype=bool)
        self.terminal[[whole_number("A terminal state", s, 0, states - 1) for s in terminal]] = True
        if self.start[self.terminal].any():
            raise OpegymError("start gives probability to a terminal state.")
        self.horizon = self._checked_horizon(horizon)
        self._set_rewards(rewards, reward_values, cells)
        self._set_noise(reward_noise, noise)
        self._set_emissions(emissions, prior_emissions)

    def _checked_horizon(self, horizon: int | None) -> int | None:
        if horizon is not None:
            most = len(self.transitions) if self.by_step else limits.HORIZON
            return whole_number("horizon", horizon, 1, most)
        if not self.by_step and not self.terminal.any():
            raise OpegymError("Episodes would never end: give a horizon or terminal states.")
        return len(self.transitions) if self.by_step else None

    def _set_rewards(self, rewards: object, values: object, cells: tuple[int, ...]) -> None:
        shape = (*self.transitions.shape[:3], -1)
        self.reward_values = None if values is None else numbers("reward_values", values).ravel()
        if self.reward_values is None:
            table = numbers("rewards", rewards)
            _expect("rewards", table, cells, (*cells, self.states))
            self.rewards = table.reshape(shape)
            by_next = self.rewards.shape[-1] > 1
            means = (self.rewards * self.transitions).sum(-1) if by_next else self.rewards[..., 0]
        else:
            table = distributions("rewards", rewards)
            _expect("rewards", table, (*cells, len(self.reward_values)))
            self.rewards = table.reshape(shape)
            means = self.rewards @ self.reward_values
        self.mean_rewards: FloatArray = means

    def _set_noise(self, reward_noise: object, noise: str) -> None:
        scale = numbers("reward_noise", reward_noise)
        _expect("reward_noise", scale, (), (self.states, self.actions))
        if scale.min() < 0:
            raise OpegymError(f"reward_noise must not be negative; found {scale.min():g}.")
        if noise not in ("gaussian", "uniform"):
            raise OpegymError(f"noise must be 'gaussian' or 'uniform'; found {noise!r}.")
        self.reward_noise = np.broadcast_to(scale, (self.states, self.actions))
        self.noise = noise

    def _set_emissions(self, emissions: object, prior: object) -> None:
        self.emissions: FloatArray | None = None
        self.observation_space = spaces.grid(self.states)
        if emissions is not None:
            table = np.atleast_2d(numbers("emissions", emissions))
            _expect("emissions", table, (self.states, *table.shape[1:]))
            self.emissions = distributions("emissions", table.reshape(self.states, -1))
            self.observation_space = spaces.grid(*table.shape[1:])
        self.observations = spaces.size(self.observation_space)
        self.prior_emissions = self.emissions
        if prior is not None:
            self.prior_emissions = distributions("prior_emissions", prior)
            width = self.prior_emissions.shape[-1]
            _expect("prior_emissions", self.prior_emissions, (self.states, width))

    def layer(self, step: int) -> int:
        """Return the index of a step's tables."""
        return step if self.by_step else 0

    @property
    def reward_range(self) -> tuple[float, float] | None:
        """The least and greatest reward, or None if Gaussian noise leaves it unbounded."""
        spread = float(self.reward_noise.max())
        if spread and self.noise == "gaussian":
            return None
        values = self.rewards if self.reward_values is None else self.reward_values
        return float(values.min()) - spread, float(values.max()) + spread

    def __repr__(self) -> str:
        return (
            f"<TabularModel of {self.states} states, {self.observations} observations, "
            f"{self.actions} actions, horizon {self.horizon}>"
        )


def exact_value(
    model: TabularModel, policy: TabulatedPolicy | StatePolicy, gamma: float = 1.0
) -> float:
    """Return the expected sum of gamma^t * r_t, by forward recursion."""
    emissions = model.emissions
    if isinstance(policy, StatePolicy):
        table = policy.table(model.states, model.observations, model.actions)
        seen = np.eye(model.states) if emissions is None else emissions
        by_state = StepTable(np.einsum("so,soa->sa", seen, table)[None])
        emissions = None

    @functools.lru_cache(maxsize=1)
    def dynamics(layer: int) -> Dynamics:
        running = model.transitions[layer] * ~model.terminal
        return Dynamics(model.mean_rewards[layer], running.reshape(-1, model.states), emissions)

    stages = forward(
        model.start[None],
        lambda step: dynamics(model.layer(step)),
        lambda step: by_state if isinstance(policy, StatePolicy) else policy.at(step),
        range(model.horizon or _LONGEST_RUN),
        gamma,
    )
    value = 0.0
    for step, stage in enumerate(stages):
        value += stage.reward
        if model.horizon is None and step == _LONGEST_RUN - 1:
            raise OpegymError(
                f"Under this policy {stage.mass.sum():.2g} of episodes still run after "
                f"{_LONGEST_RUN:,} steps. Give a horizon, or gamma below 1."
            )
    return value


def _expect(name: str, array: FloatArray, *shapes: tuple[int, ...]) -> None:
    if array.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise OpegymError(f"{name} must have shape {expected}; found {array.shape}.")
