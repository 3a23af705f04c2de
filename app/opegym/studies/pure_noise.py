"""Problems in which no action affects any reward, so that every policy is worth the same."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from opegym.studies.generator import one_step, sequential
from opegym.studies.generator.chance import log_uniform, pick
from opegym.studies.generator.noise import everyday_noise
from opegym.studies.generator.problem import Problem, Rng, Traits
from opegym.studies.generator.random_worlds import random_world, with_labels
from opegym.studies.generator.world import World
from opegym.studies.problems import flat
from opegym_agents.collecting import collect
from opegym_agents.learners.tabular import SARSA, UCBVI
from opegym_core.arrays import Array
from opegym_core.data.log import Log


def _indifferent(rng: Rng, world: World, traits: Traits) -> Problem:
    """Return a problem whose actions all act as the last. The logger prefers what used to be best."""

    def alike(by_branch: Array) -> Any:
        return np.repeat(by_branch[:, -1:], world.actions, axis=1)

    same = replace(
        world,
        successors=alike(world.successors),
        chances=alike(world.chances),
        pays=alike(world.pays),
        ends=alike(world.ends),
        noise=everyday_noise(rng, exact=0),
    )
    preferences = world.optimal_q()
    return sequential.pose(rng, same, traits, preferences=preferences, sees_state=1, recorded=0.4)


def tables(rng: Rng) -> Problem:
    states, actions = log_uniform(rng, 2, 100), pick(rng, 2, 3, 6)
    return _indifferent(rng, *random_world(rng, states, 1, actions, log_uniform(rng, 1, 12)))


def hidden_state(rng: Rng) -> Problem:
    """Return a problem whose logger sees a state that sets the reward, so some actions look better."""
    hidden, actions = pick(rng, 2, 2, 3), pick(rng, 2, 2, 3)
    world, traits = random_world(rng, 1, hidden, actions, log_uniform(rng, 4, 12))
    world, seen = with_labels(rng, world)
    return _indifferent(rng, world, traits | seen)


def features(rng: Rng) -> Problem:
    """Return a problem in which the outcome and the logger's choice follow the same features."""
    count, actions = log_uniform(rng, 2, 12), pick(rng, 2, 2, 3, 5)
    slopes = rng.normal(size=(count, actions)) / count**0.5
    population = one_step.Population(
        features=count,
        contexts=special.ndtri,
        outcomes=lambda x: np.repeat(x @ slopes[:, :1] + np.sin(2 * x[:, :1]), actions, axis=1),
        logger_scores=lambda x: 0.4 * x @ slopes,
        target_scores=lambda x: x @ slopes,
        noise=everyday_noise(rng, exact=0),
    )
    return one_step.pose(rng, population, {"features": count})


def learning_logger(rng: Rng) -> Log:
    """Return the log of a logger that chases its own luck. Every policy is worth 0."""
    env = flat(pick(rng, 1, 5, 10), states=pick(rng, 1, 2, 5))
    learner: Any = pick(rng, UCBVI, SARSA)()
    return collect(env, learner, pick(rng, 1000, 3000), seed=rng)


DRAWS: dict[str, Callable[[Rng], Log]] = {
    "noise-tables": lambda rng: tables(rng).log,
    "noise-hidden-state": lambda rng: hidden_state(rng).log,
    "noise-features": lambda rng: features(rng).log,
    "noise-learning-logger": learning_logger,
}
