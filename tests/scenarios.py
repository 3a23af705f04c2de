"""The trust study's logs. Each says beforehand whether it can be answered, and by which methods."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from opegym import api
from opegym.studies import problems
from opegym.studies.problems import Env, random_mdp, random_pomdp, random_table
from opegym_agents.collecting import collect
from opegym_core.arrays import Array, FloatArray
from opegym_core.data.log import Log, concatenate
from opegym_core.models.tabular import TabularModel
from opegym_core.policies.base import Policy
from opegym_core.policies.tables import StatePolicy

Rng = np.random.Generator
Problem = tuple[Log, object, float]


class Scenario(NamedTuple):
    """`valid` is empty if the log cannot answer. `hidden` marks a confounder that no log could reveal."""

    draw: Callable[[Rng], Problem]
    valid: tuple[str, ...] = ()
    hidden: bool = False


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


def _unequal(rng: Rng) -> Problem:
    moves = random_table(rng, 6, 2, 6)
    model = TabularModel(
        start=[0.2] * 5 + [0],
        transitions=moves,
        rewards=rng.normal(size=(6, 2)),
        reward_noise=1,
        terminal=[5],
        horizon=30,
    )
    return _logged(rng, gym.make("Tabular-v0", model=model), "uniform", 1000)


class _Habitual(Policy):
    """Repeats its last action half the time: memory in the logger, but no confounder."""

    def probabilities(self, observation: Any, step: Array, memory: Array) -> FloatArray:
        return np.asarray(0.5 * np.eye(2)[memory] + 0.25)

    def remember(self, memory: Array, observation: Any, action: Any) -> Array:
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


_ALL = ("model", "wdr", "wpdis")
_REPAIRS = ["fix-if-hot", "never-fix", "uniform"]
SCENARIOS = {
    "clean": Scenario(lambda rng: _random(rng, 5, 1000), _ALL),
    "no-propensities": Scenario(lambda rng: _random(rng, 5, 1000, propensity=None), _ALL),
    "habitual-logger": Scenario(
        lambda rng: _logged(rng, random_mdp(rng, 3, 2, 5), _Habitual(), 1000, propensity=None),
        ("model",),
    ),
    "unequal-episodes": Scenario(_unequal, _ALL),
    "long-horizon": Scenario(lambda rng: _random(rng, 100, 200), ("model",)),
    "time-varying": Scenario(lambda rng: _random(rng, 5, 2000, by_step=True), _ALL),
    "nonstationary": Scenario(
        _ours("Nonstationary-MDP-v0", "uniform", 1000, ["optimal", "always-0"]), ("model",)
    ),
    "wrong-propensities": Scenario(
        lambda rng: _random(rng, 5, 1000, propensity=np.full(5000, 1 / 3)), ("model",)
    ),
    "poor-overlap": Scenario(
        lambda rng: _logged(rng, random_mdp(rng, 4, 2, 10), [0.95, 0.05], 1000, [0.1, 0.9]),
        ("model",),
    ),
    "small": Scenario(lambda rng: _random(rng, 5, 60), ("model",)),
    "maintenance": Scenario(
        _ours("Maintenance-POMDP-v0", "expert", 3000, _REPAIRS), ("latent", "proximal-history")
    ),
    "maintenance-with-propensities": Scenario(
        _ours("Maintenance-POMDP-v0", "expert", 3000, _REPAIRS, True), ("latent", "wdr")
    ),
    "random-hidden-state": Scenario(
        lambda rng: _logged(rng, random_pomdp(rng, int(rng.integers(2, 4)), 6), "logger", 3000),
        ("latent",),
    ),
    "decoupled": Scenario(
        _ours("Decoupled-POMDP-v0", "clinician", 3000, ["always-treat", "never-treat"]),
        ("latent", "decoupled"),
    ),
    "memoryless-with-propensities": Scenario(lambda rng: _memoryless(rng, True), ("wdr", "wpdis")),
    "ucb-vi": Scenario(
        _ours("Nonstationary-MDP-v0", "ucb-vi", 1000, ["optimal", "uniform"]), ("adaptive",)
    ),
    "thompson-flat": Scenario(
        lambda rng: _logged(rng, problems.flat(10), "thompson", 1000, "uniform"), ("adaptive",)
    ),
    "sarsa": Scenario(
        lambda rng: _logged(rng, random_mdp(rng, 3, 2, 5, True), "sarsa", 1000), ("adaptive",)
    ),
    "confounded-learner": Scenario(lambda rng: _confounded_learner(rng, True), ("wdr", "wpdis")),
    "features": Scenario(lambda rng: _features(rng, True), ("wdr", "wpdis")),
    "features-no-propensities": Scenario(lambda rng: _features(rng, False), ("wdr", "wpdis")),
    "tiny": Scenario(lambda rng: _random(rng, 5, 10)),
    "no-overlap": Scenario(
        lambda rng: _logged(rng, random_mdp(rng, 4, 3, 5), [0.5, 0.5, 0], 1000, [0.2, 0.2, 0.6])
    ),
    "confounded-learner-unrecorded": Scenario(lambda rng: _confounded_learner(rng, False)),
    "memoryless-unrecorded": Scenario(lambda rng: _memoryless(rng, False), hidden=True),
}
