"""UCB-VI and SARSA, with separate tables for each step of the episode."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opegym_agents.learners import loops
from opegym_agents.learners.history import History
from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray
from opegym_core.data import spaces
from opegym_core.data.log import Log, LogInfo
from opegym_core.errors import OpegymError, flag, number
from opegym_core.policies.base import Learner
from opegym_envs.tabular import TabularEnv


class TabularLearner(Learner):
    """It goes on learning from one `collect` to the next. Its `version` counts its episodes."""

    _tables: loops.Tables

    def __init__(
        self, rule: int, bonus: float, rate: float, epsilon: float, keep_policies: bool
    ) -> None:
        self._settings = (rule, bonus, rate, epsilon)
        self._keep = flag("keep_policies", keep_policies)
        self._info: LogInfo | None = None
        self._steps: list[tuple[int, int, float]] = []

    @property
    def policies(self) -> History:
        """Each episode's policy. `collect(env, learner.policies, n)` draws the shadow log."""
        if self._info is None or not self._keep:
            raise OpegymError("No policies are kept: run collect first, with keep_policies=True.")
        return History(
            self._history[: self.version], self._tables.epsilon, self._info.observation_space
        )

    @property
    def greedy_policy(self) -> FloatArray:
        """The best by-step table so far, without exploration. Evaluate it with `learned=True`."""
        if self._info is None:
            raise OpegymError("Nothing is learned yet: run collect first.")
        tables = self._tables._replace(q=self._tables.q.copy(), bonus=0.0)
        tables = tables._replace(rule=loops.UCB) if tables.rule == loops.THOMPSON else tables
        best = np.zeros((1, *tables.q.shape), dtype=bool)
        loops.plan(tables, 1, np.random.default_rng(0), best[0], self._value)
        return History(best, 0, self._info.observation_space)[0]

    def prepare(self, info: LogInfo, episodes: int) -> None:
        if info.horizon is None:
            raise OpegymError(
                "This learner needs a time limit: gym.make(id, max_episode_steps=...)."
            )
        shape = (info.horizon, spaces.size(info.observation_space), spaces.size(info.action_space))
        next_states = 0 if self._settings[0] == loops.SARSA else shape[1]
        cells, kept = np.prod(shape, dtype=float), self.version + episodes if self._keep else 1
        limits.check_table(
            "The learner's tables", cells * max(next_states, 1), "SARSA needs fewer."
        )
        what = "The episodes' policies, in 8-byte words,"
        limits.check_table(what, kept * cells / 8, "Pass keep_policies=False.")
        if self._info is None:
            scale = float(max(map(abs, info.reward_range or (1,)))) or 1.0
            q, visits, reward_sums = np.zeros((3, *shape))
            moves = np.zeros((*shape, next_states))
            self._tables = loops.Tables(*self._settings, scale, q, visits, reward_sums, moves)
            self._history: BoolArray = np.zeros((0, *shape), dtype=bool)
            self._value = np.zeros((shape[0] + 1, shape[1]))
        elif shape != self._tables.q.shape:
            raise OpegymError(
                f"This learner has (steps, observations, actions) = {self._tables.q.shape}; "
                f"the environment has {shape}. Use a new learner."
            )
        self._info = info
        earlier = self._history[: self.version * self._keep]
        self._history = np.concatenate(
            [earlier, np.zeros((kept - len(earlier), *shape), dtype=bool)]
        )

    def act(self, observation: Any, step: int, rng: np.random.Generator) -> tuple[Any, float]:
        assert self._info is not None
        seen, actions = self._info.observation_space, self._info.action_space
        best = self._history[self.version % len(self._history)]
        if step == 0:
            self._steps = []
            loops.plan(self._tables, self.version + 1, rng, best, self._value)
        state = int(spaces.to_index(seen, seen.encode(seen.stack([observation])))[0])
        action, chance = loops.choose(best, step, state, self._tables.epsilon, rng.random())
        self._cell = (state, action)
        return actions.unstack(spaces.values_at(actions, np.array([action])))[0], chance

    def learn(self, observation: Any, action: Any, reward: float, ended: bool) -> None:
        self._steps.append((*self._cell, reward))
        if ended:
            states, actions, rewards = map(np.array, zip(*self._steps, strict=True))
            loops.learn(self._tables, states, actions, rewards, 0, len(rewards))
            self.version += 1

    def run_compiled(
        self, env: TabularEnv, episodes: int, rng: np.random.Generator, keep_state: bool
    ) -> Log:
        """Return prepared episodes, run in the environment's tables without stepping it."""
        assert self._info is not None
        model, space = env.model, self._info.observation_space

        def edges(table: FloatArray) -> FloatArray:
            sums = np.cumsum(table.reshape(-1, table.shape[-1]), axis=1)
            return np.asarray(sums / sums[:, -1:])

        values = model.reward_values
        sampled = loops.Model(
            edges(model.transitions),
            np.zeros((0, 0)) if model.emissions is None else edges(model.emissions),
            model.rewards.reshape(-1, model.rewards.shape[-1])
            if values is None
            else edges(model.rewards),
            np.zeros(0) if values is None else values,
            model.reward_noise.copy(),
            model.noise == "gaussian",
            model.terminal,
        )
        state, observation, info = env.start_many(episodes, rng)
        starts = np.column_stack([state, env.emission_of(observation)])
        history = self._history[self.version * self._keep :]
        whole, real, (lengths, final, absorbed) = loops.simulate(
            self._tables, sampled, self.version, starts, history, rng
        )
        self.version += episodes
        return Log(
            info=self._info,
            observation=spaces.from_index(space, whole[1]),
            action=whole[2],
            reward=real[0],
            propensity=real[1],
            policy_version=np.repeat(np.arange(self.version - episodes, self.version), lengths),
            hidden_state=whole[0] if keep_state else None,
            lengths=lengths,
            terminated=(absorbed == 1) | (lengths == env.horizon),
            truncated=(lengths == self._info.horizon) & (lengths != env.horizon),
            final_observation=spaces.from_index(space, final),
            final_known=np.ones(episodes, dtype=bool),
            prior_observation=info.get("prior_observation"),
        )


class UCBVI(TabularLearner):
    """A logger that learns by optimistic value iteration (Azar, Osband and Munos, 2017).

    It needs a discrete environment with a time limit, and goes on learning from one `collect` to
    the next.

    Parameters
    ----------
    bonus : float, default 1.0
        The exploration bonus is `bonus` · √(ln(episode + 1) / visits), in units of the environment's
        largest reward. 0 gives the greedy variant.
    thompson : bool, default False
        Whether the bonus is instead a fresh normal draw over √(3 · visits).
    keep_policies : bool, default True
        Whether to keep each episode's policy. False saves memory.

    Attributes
    ----------
    greedy_policy : ndarray of shape (steps, observations, actions)
        The best policy so far, without exploration. Evaluate it with `learned=True`.
    policies : sequence of policies
        Each episode's policy, which `collect` can run afresh.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env, learner = gym.make("Nonstationary-MDP-v0"), opegym.UCBVI()
    >>> log = opegym.collect(env, learner, 1000, seed=0)
    >>> len(learner.policies)
    1000
    >>> opegym.true_value(env, learner.greedy_policy) > opegym.true_value(env, "always-1")
    True
    """

    def __init__(
        self, bonus: float = 1.0, *, thompson: bool = False, keep_policies: bool = True
    ) -> None:
        rule = loops.THOMPSON if flag("thompson", thompson) else loops.UCB
        super().__init__(rule, number("bonus", bonus, 0), 0.0, 0.0, keep_policies)


class SARSA(TabularLearner):
    """A logger that learns by on-policy temporal differences from Q = 0, and acts ε-greedily.

    It needs a discrete environment with a time limit, and goes on learning from one `collect` to
    the next.

    Parameters
    ----------
    step_size : float, default 0.1
        The learning rate, from 0 to 1.
    epsilon : float, default 0.1
        The probability of a uniformly random action. Actions that tie for best share the rest.
    keep_policies : bool, default True
        Whether to keep each episode's policy. False saves memory.

    Attributes
    ----------
    greedy_policy : ndarray of shape (steps, observations, actions)
        The best policy so far, without exploration. Evaluate it with `learned=True`.
    policies : sequence of policies
        Each episode's policy, which `collect` can run afresh.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env, learner = gym.make("Nonstationary-MDP-v0"), opegym.SARSA(epsilon=0.2)
    >>> log = opegym.collect(env, learner, 1000, seed=0)
    >>> opegym.true_value(env, learner.greedy_policy) > opegym.true_value(env, "uniform")
    True
    """

    def __init__(
        self, *, step_size: float = 0.1, epsilon: float = 0.1, keep_policies: bool = True
    ) -> None:
        rate, epsilon = number("step_size", step_size, 0, 1), number("epsilon", epsilon, 0, 1)
        super().__init__(loops.SARSA, 0.0, rate, epsilon, keep_policies)


#: What `collect` makes for these names.
LEARNERS: dict[str, Callable[[], TabularLearner]] = {
    "ucb-vi": UCBVI,
    "greedy": lambda: UCBVI(0),
    "thompson": lambda: UCBVI(thompson=True),
    "sarsa": SARSA,
}
