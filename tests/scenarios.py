"""Logs of known kinds, each with a target and its true value."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from opegym import api
from opegym.studies import problems
from opegym.studies.problems import Env, random_mdp, random_table
from opegym_agents.collecting import collect
from opegym_core.data.log import Log, concatenate
from opegym_core.models.tabular import TabularModel
from opegym_core.policies.base import Policy
from opegym_core.policies.tables import StatePolicy

Rng = np.random.Generator
Problem = tuple[Log, object, float]


def _anonymous(log: Log, **changes: Any) -> Log:
    """Return the log without its hidden state, or an environment that an estimator could look up."""
    info = dataclasses.replace(log.info, environment=None, environment_keywords=None)
    return dataclasses.replace(log, info=info, hidden_state=None, **changes)


def _logged(
    rng: Rng, env: Env, logger: object, episodes: int, target: object = None, **changes: Any
) -> Problem:
    log = collect(env, logger, episodes, seed=rng, oracle=changes.pop("oracle", False))
    if target is None:
        spaces = log.info.observation_space, log.info.action_space
        target = random_table(rng, *(count for space in spaces for count in space.counts or ()))
    policy = api.target_policy(log, target)
    return _anonymous(log, **changes), policy, api.true_value(env, policy)


def _random(
    rng: Rng, horizon: int, episodes: int, by_step: bool = False, **changes: Any
) -> Problem:
    logger = random_table(rng, 4, 3, concentration=5)
    return _logged(rng, random_mdp(rng, 4, 3, horizon, by_step), logger, episodes, **changes)


class _Habitual(Policy):
    """Repeats its last action half the time: memory in the logger, but no confounder."""

    def probabilities(self, observation, step, memory):
        return 0.5 * np.eye(2)[memory] + 0.25

    def remember(self, memory, observation, action):
        return np.asarray(action)


def _memoryless(rng: Rng, recorded: bool) -> Problem:
    """Return a problem in which a fresh coin u moves the logger and the reward. The state is 2s + u."""
    moves = np.repeat(random_table(rng, 4, 2, 2), 2, axis=-1) / 2
    rewards = rng.uniform(-0.5, 0.5, (4, 2)) + np.array([0, 1, 0, 1])[:, None]
    model = TabularModel(
        start=[0.25] * 4,
        transitions=moves,
        rewards=rewards,
        reward_noise=0.5,
        emissions=np.eye(2).repeat(2, 0),
        horizon=3,
    )
    logger = StatePolicy([[0.75, 0.25], [0.25, 0.75]] * 2)
    return _logged(rng, gym.make("Tabular-v0", model=model), logger, 2000, oracle=recorded)


def _confounded_learner(rng: Rng, recorded: bool) -> Problem:
    """Return a problem whose logger sees the state, and leans towards the actions that paid best."""
    env, lean, logs = problems.strong_proxy_maintenance(3), np.zeros(2), list[Log]()
    for version in range(15):
        fixes = 0.5 + 0.3 * np.tanh(lean)
        logger = StatePolicy(np.column_stack([1 - fixes, fixes]))
        log = collect(env, logger, 200, seed=rng, oracle=True)
        logs.append(dataclasses.replace(log, policy_version=np.full(log.steps, version)))
        assert log.hidden_state is not None
        advantage = (log.action - fixes[log.hidden_state]) * log.reward
        lean += np.bincount(log.hidden_state, advantage, 2) / 400
    target = random_table(rng, 2, 2)
    unrecorded = {} if recorded else {"propensity": None, "policy_version": None}
    return _anonymous(concatenate(logs), **unrecorded), target, api.true_value(env, target)


def _features(rng: Rng, recorded: bool) -> Problem:
    log, truth = problems.feature_log(rng, 1500, recorded)
    return log, api.target_policy(log, "treat"), truth


def _ours(
    name: str, logger: str, episodes: int, targets: list[str], oracle: bool = False
) -> Callable[[Rng], Problem]:
    return lambda rng: _logged(
        rng, gym.make(name), logger, episodes, str(rng.choice(targets)), oracle=oracle
    )


SCENARIOS = {
    "clean": lambda rng: _random(rng, 5, 1000),
    "long-horizon": lambda rng: _random(rng, 100, 200),
    "wrong-propensities": lambda rng: _random(rng, 5, 1000, propensity=np.full(5000, 1 / 3)),
    "maintenance": _ours(
        "Maintenance-POMDP-v0", "expert", 3000, ["fix-if-hot", "never-fix", "uniform"]
    ),
    "memoryless-with-propensities": lambda rng: _memoryless(rng, True),
    "memoryless-unrecorded": lambda rng: _memoryless(rng, False),
    "ucb-vi": _ours("Nonstationary-MDP-v0", "ucb-vi", 1000, ["optimal", "uniform"]),
    "confounded-learner": lambda rng: _confounded_learner(rng, True),
    "features": lambda rng: _features(rng, True),
    "habitual-logger": lambda rng: _logged(
        rng, random_mdp(rng, 3, 2, 5), _Habitual(), 1000, propensity=None
    ),
    "random-hidden-state": lambda rng: _logged(
        rng, problems.random_pomdp(rng, int(rng.integers(2, 4)), 6), "logger", 3000
    ),
    "tiny": lambda rng: _random(rng, 5, 10),
    "no-overlap": lambda rng: _logged(
        rng, random_mdp(rng, 4, 3, 5), [0.5, 0.5, 0], 1000, [0.2, 0.2, 0.6]
    ),
}
