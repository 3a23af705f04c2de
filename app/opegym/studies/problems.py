"""Random problems with exact answers."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np

from opegym import api
from opegym_core.arrays import FloatArray
from opegym_core.data.log import Log
from opegym_core.models.tabular import TabularModel
from opegym_core.policies.tables import StatePolicy

Env = gym.Env[Any, Any]


def random_table(rng: np.random.Generator, *shape: int, concentration: float = 1.0) -> FloatArray:
    return rng.dirichlet(np.full(shape[-1], concentration), shape[:-1])


def random_pomdp(rng: np.random.Generator, states: int, horizon: int = 8) -> Env:
    """Return a POMDP with unit reward noise, whose named `logger` acts on the hidden state."""
    observations = states + 1
    model = TabularModel(
        start=random_table(rng, states, concentration=3),
        transitions=0.3 * np.eye(states)[:, None] + 0.7 * random_table(rng, states, 2, states),
        rewards=rng.normal(0, 2, (states, 2)),
        reward_noise=1,
        emissions=0.4 * np.eye(states, observations)
        + 0.6 * random_table(rng, states, observations),
        horizon=horizon,
    )
    logger = (
        0.6 * np.eye(2)[np.arange(states) % 2] + 0.2 + rng.uniform(-0.1, 0.1, (states, 1)) * [1, -1]
    )
    return gym.make("Tabular-v0", model=model, policies={"logger": StatePolicy(logger)})


def strong_proxy_maintenance(horizon: int = 6) -> Env:
    """Return a machine whose repairs often fail, so that one state says much about the next."""
    return gym.make(
        "Maintenance-POMDP-v0",
        horizon=horizon,
        fix_success=0.3,
        start_broken=0.4,
        expert_fixes_working=0.3,
        expert_fixes_broken=0.7,
    )


def random_mdp(
    rng: np.random.Generator, states: int, actions: int, horizon: int, by_step: bool = False
) -> Env:
    """Return an MDP with rewards in [-1, 1]."""
    cells = (horizon,) * by_step + (states, actions)
    model = TabularModel(
        start=random_table(rng, states),
        transitions=random_table(rng, *cells, states),
        rewards=rng.uniform(-0.5, 0.5, cells),
        reward_noise=0.5,
        noise="uniform",
        horizon=horizon,
    )
    return gym.make("Tabular-v0", model=model)


def flat(horizon: int, states: int = 2) -> Env:
    """Return an environment in which every policy is worth 0, so whatever a learner prefers is luck."""
    model = TabularModel(
        start=np.full(states, 1 / states),
        transitions=np.full((states, 2, states), 1 / states),
        rewards=np.zeros((states, 2)),
        reward_noise=1,
        noise="uniform",
        horizon=horizon,
    )
    return gym.make("Tabular-v0", model=model)


def feature_log(rng: np.random.Generator, rows: int, recorded: bool = False) -> tuple[Log, float]:
    """Return a one-step log with features, and the value of always treating.

    Both the logger and the outcome depend on x0², so a model that is linear in x is wrong.
    """
    x, group = rng.uniform(-1.5, 1.5, (rows, 3)), rng.choice(["a", "b", "c"], rows)
    treats = 1 / (1 + np.exp(1 - 1.2 * x[:, 0] ** 2 - 0.5 * x[:, 1] - 0.5 * (group == "a")))
    treated = rng.random(rows) < treats
    outcome = (
        2 * x[:, 0] ** 2
        + x[:, 2]
        + (group == "b")
        + treated * (1 + x[:, 1])
        + rng.normal(size=rows)
    )
    table = {f"x{i}": x[:, i] for i in range(3)} | {
        "group": group,
        "action": np.where(treated, "treat", "wait"),
        "reward": outcome,
    }
    table |= {"propensity": np.where(treated, treats, 1 - treats)} if recorded else {}
    return api.read_log(table, observation=["x0", "x1", "x2", "group"]), 2 * 0.75 + 1 / 3 + 1


def best_without_memory(model: TabularModel) -> float:
    """Return the best value of any policy that uses only the observation and the step.

    It tries every rule at every step, from the last, and drops a plan if another is as good in every
    state. That is exact, and quick for two states and a few observations.
    """
    assert model.emissions is not None
    assert model.horizon is not None
    rules = itertools.product(np.eye(model.actions), repeat=model.observations)
    chances = model.emissions @ np.array(list(rules))  # By (rule, state, action).
    plans = np.zeros((1, model.states))
    for step in reversed(range(model.horizon)):
        layer = model.layer(step)
        later = np.einsum("san,pn->psa", model.transitions[layer] * ~model.terminal, plans)
        values = np.einsum("rsa,psa->rps", chances, model.mean_rewards[layer] + later)
        plans = np.unique(values.reshape(-1, model.states), axis=0)
        as_good = (plans[:, None] >= plans).all(axis=2)
        plans = plans[as_good.sum(axis=0) == 1]
    return float((plans @ model.start).max())
