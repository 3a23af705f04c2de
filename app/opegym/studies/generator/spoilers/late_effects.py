"""Spoilers that give a `World` a memory of past actions, which the log's observation omits."""

from dataclasses import replace

import numpy as np

from opegym.studies.generator.problem import Problem, Rng
from opegym.studies.generator.sequential import pose
from opegym.studies.generator.world import World
from opegym.studies.generator.world_oracle import WorldOracle
from opegym_core.arrays import FloatArray, IntArray

_MOST_QUEUES = 256  # The hidden states multiply by their number.


def delay(problem: Problem, steps: float, rng: Rng) -> Problem | None:
    """Return a problem whose actions are carried out `steps` later. Until then, the first one is."""
    if not isinstance(problem.oracle, WorldOracle):
        return None
    world = problem.oracle.world
    queues = world.actions ** int(steps)
    if world.horizon <= steps or queues > _MOST_QUEUES:
        return None
    # A queue is a number with a digit for each waiting action, the oldest first.
    oldest, rest = np.divmod(np.arange(queues * world.actions).reshape(queues, -1), queues)
    return _posed(problem, world, _with_memory(world, rest, oldest, np.zeros(queues)), rng)


def accumulate(problem: Problem, deviations: float, rng: Rng) -> Problem | None:
    """Return a problem in which each use of the commonest action costs a little at each later step.

    To use it throughout an episode costs so many standard `deviations` of the returns.
    """
    if not isinstance(problem.oracle, WorldOracle) or problem.oracle.world.horizon == 1:
        return None
    world, log = problem.oracle.world, problem.log
    uses, action = np.indices((world.horizon, world.actions))
    following = np.minimum(uses + (action == np.bincount(log.action).argmax()), world.horizon - 1)
    cost = deviations * log.returns().std() * len(log) / log.step.sum()
    return _posed(problem, world, _with_memory(world, following, action, -cost * uses[:, 0]), rng)


def _with_memory(world: World, following: IntArray, done: IntArray, bonus: FloatArray) -> World:
    """Return the world with a hidden memory that starts at 0, and pays its `bonus` at each step.

    `following` and `done` give the next memory and the action carried out, by (memory, action).
    """
    size, gauge = len(bonus), world.gauge
    shape = (world.states * size, world.actions, -1)
    return replace(
        world,
        start=np.kron(world.start, np.eye(size)[0]),
        successors=(world.successors[:, done] * size + following[..., None]).reshape(shape),
        chances=world.chances[:, done].reshape(shape),
        pays=(world.pays[:, done] + bonus[:, None, None]).reshape(shape),
        ends=world.ends[:, done].reshape(shape),
        emissions=world.emissions.repeat(size, axis=0),
        hidden=world.hidden * size,
        gauge=gauge and replace(gauge, levels=gauge.levels.repeat(size)),
    )


def _posed(problem: Problem, old: World, new: World, rng: Rng) -> Problem:
    """Return a problem in the new world, whose logger and target were made for the old one."""
    posed = pose(
        rng,
        new,
        {},
        preferences=old.optimal_q().repeat(new.states // old.states, axis=0),
        sees_state=bool(problem.traits["sees_state"]),
        recorded=bool(problem.traits["propensities"]),
    )
    return replace(posed, kind="spoiled")
