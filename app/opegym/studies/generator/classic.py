"""Worlds in the style of the classic POMDPs and of clinical simulators. Rewards have no noise."""

import numpy as np

from opegym.studies.generator.chance import coin, log_uniform, pick
from opegym.studies.generator.noise import Noise
from opegym.studies.generator.problem import Rng, Traits
from opegym.studies.generator.world import World


def prize_world(rng: Rng) -> tuple[World, Traits]:
    """Return a chain of hidden stages, along which the first action advances.

    The second action claims a prize. At the last stage it may succeed, which resets the chain.
    A third action, if there is one, steps back.
    """
    stages, actions = pick(rng, 2, 3, 3, 4, 4), pick(rng, 2, 2, 2, 3)
    slip, success = pick(rng, 0.05, 0.1, 0.2, 0.3), pick(rng, 0.4, 0.6, 0.8)
    stage = np.arange(stages)
    # Each action has two branches: it works, or nothing changes.
    successors = np.tile(stage[:, None, None], (1, actions, 2))
    successors[:, 0, 0] = np.minimum(stage + 1, stages - 1)
    successors[-1, 1, 0] = 0
    successors[:, 2:, 0] = np.maximum(stage - 1, 0)[:, None]
    chances = np.tile([1 - slip, slip], (stages, actions, 1))
    chances[-1, 1] = success, 1 - success
    pays = np.zeros(chances.shape)
    pays[:, 1] = -pick(rng, 0.0, 0.0, 1.0)
    pays[-1, 1, 0] = 10
    world = World(
        start=np.eye(stages)[0] if coin(rng, 0.5) else np.full(stages, 1 / stages),
        successors=successors,
        chances=chances,
        pays=pays,
        ends=np.zeros(chances.shape, dtype=bool),
        readings=np.ones((stages, 1)),
        hidden=stages,
        horizon=stages + log_uniform(rng, 1, 8),
        noise=Noise(),
    )
    return world, {"slip": slip, "success": success, "resets": True, "rewards": "on-arrival"}


def treatment_world(rng: Rng, places: int, hidden: int, actions: int) -> tuple[World, Traits]:
    """Return a world in which any step may end the episode, well or badly.

    It is likelier to end well under the treatment that suits the hidden type, which never changes.
    """
    moves, hazard, benefit = 4, rng.uniform(0.25, 0.45), rng.uniform(0.4, 0.65)
    suits = np.eye(actions)[rng.permutation(actions)[:hidden]]
    recovery = rng.uniform(0.1, 0.3, (places, 1, 1)) + benefit * suits
    recovery = recovery.reshape(-1, actions, 1)
    next_place = rng.integers(places, size=(places, 1, actions, moves + 2))
    successors = (next_place * hidden + np.arange(hidden)[:, None, None]).reshape(
        -1, actions, moves + 2
    )
    going_on = np.full((*recovery.shape[:2], moves), (1 - hazard) / moves)
    world = World(
        start=np.tile(rng.dirichlet(np.full(hidden, 10.0)), places) / places,
        successors=successors,
        chances=np.dstack([going_on, hazard * recovery, hazard * (1 - recovery)]),
        pays=np.broadcast_to([0.0] * moves + [1.0, pick(rng, 0.0, -1.0)], successors.shape),
        ends=np.broadcast_to(np.arange(moves + 2) >= moves, successors.shape),
        readings=np.ones((places * hidden, 1)),
        hidden=hidden,
        horizon=log_uniform(rng, 4, 15),
        noise=Noise(),
    )
    return world, {"benefit": round(benefit, 2), "rewards": "at-end", "hidden_moves": "lasting"}
