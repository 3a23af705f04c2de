"""Random worlds with the marks of real ones: few and nearly certain moves, resets, traps, endings.

Two are in the style of the classic POMDPs and of clinical simulators, with no noise in the rewards.
"""

from dataclasses import replace

import numpy as np

from opegym.studies.generator.chance import coin, log_uniform, pick
from opegym.studies.generator.noise import Noise, everyday_noise, rare_heavy_noise
from opegym.studies.generator.problem import Rng, Traits
from opegym.studies.generator.world import Gauge, World
from opegym_core.arrays import FloatArray, IntArray

_MOVES = 3  # From each observed state: where the action leads, and two slips.


def random_world(
    rng: Rng, n_observed: int, hidden: int, actions: int, horizon: int
) -> tuple[World, Traits]:
    """Return a world whose hidden part has no emission yet."""
    slip = pick(rng, 0.02, 0.1, 0.2, 0.3)
    resets, absorbing = coin(rng, 0.35), coin(rng, 0.25)
    timing = pick(rng, "each-step", "on-arrival", "at-end") if horizon > 2 else "each-step"
    # Beside many observed states, the hidden part is a lasting type. Alone, it is what the actions move.
    drift = "lasting" if n_observed > 1 else pick(rng, "lasting", "stages", "stages", "shuffled")
    states = n_observed * hidden

    next_observed = _observed_moves(rng, n_observed, actions, resets, absorbing)
    next_hidden = _hidden_moves(rng, hidden, actions, drift, slip)
    if n_observed == 1 and resets:
        next_hidden[:, -1] = (1 - slip) * np.eye(hidden)[0] + slip * np.eye(hidden)
    if n_observed == 1 and absorbing:
        next_hidden[-1, : actions - resets] = np.eye(hidden)[-1]
    # The axes are observed state, hidden part, action, move and next hidden part.
    shape = (n_observed, hidden, actions, _MOVES, hidden)
    arrivals = next_observed[:, None, :, :, None] * hidden + np.arange(hidden)
    joint = np.array([1 - slip, slip / 2, slip / 2])[:, None] * next_hidden[:, :, None, :]
    successors = np.broadcast_to(arrivals, shape).reshape(states, actions, -1)
    chances = np.broadcast_to(joint, shape).reshape(states, actions, -1)

    merit = _merit(rng, n_observed, hidden, actions)
    pays = np.broadcast_to(merit[..., None], chances.shape)
    if timing == "on-arrival":
        prizes = np.where(rng.random(states) < 0.3, rng.uniform(1, 5, states), 0)
        prizes[rng.integers(states)] = 5
        moved = successors != np.arange(states)[:, None, None]
        pays = prizes[successors] * moved - 0.25 * rng.integers(3, size=(actions, 1))
    first_observed = rng.dirichlet(np.full(n_observed, pick(rng, 0.2, 5.0)))
    first_hidden = rng.dirichlet(np.full(hidden, 5.0))
    if drift == "stages" and coin(rng, 0.5):
        first_hidden = np.eye(hidden)[0]
    world = World(
        start=np.outer(first_observed, first_hidden).ravel(),
        successors=successors,
        chances=chances,
        pays=pays,
        ends=np.zeros(chances.shape, dtype=bool),
        emissions=np.ones((states, 1)),
        hidden=hidden,
        horizon=horizon,
        noise=_noise(rng, timing),
    )
    traits: Traits = {"slip": slip, "resets": resets, "absorbing": absorbing, "rewards": timing}
    if hidden > 1:
        traits["hidden_moves"] = drift
    return _paid_at_end(rng, world, merit) if timing == "at-end" else world, traits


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
        emissions=np.ones((stages, 1)),
        hidden=stages,
        horizon=stages + log_uniform(rng, 1, 8),
        noise=Noise(),
    )
    return world, {"slip": slip, "success": success, "resets": True, "rewards": "on-arrival"}


def treatment_world(rng: Rng, n_observed: int, hidden: int, actions: int) -> tuple[World, Traits]:
    """Return a world in which any step may end the episode, well or badly.

    It is likelier to end well under the treatment that suits the hidden type, which never changes.
    """
    moves, hazard, benefit = 4, rng.uniform(0.25, 0.45), rng.uniform(0.4, 0.65)
    suits = np.eye(actions)[rng.permutation(actions)[:hidden]]
    recovery = rng.uniform(0.1, 0.3, (n_observed, 1, 1)) + benefit * suits
    recovery = recovery.reshape(-1, actions, 1)
    next_observed = rng.integers(n_observed, size=(n_observed, 1, actions, moves + 2))
    successors = (next_observed * hidden + np.arange(hidden)[:, None, None]).reshape(
        -1, actions, moves + 2
    )
    going_on = np.full((*recovery.shape[:2], moves), (1 - hazard) / moves)
    world = World(
        start=np.tile(rng.dirichlet(np.full(hidden, 10.0)), n_observed) / n_observed,
        successors=successors,
        chances=np.dstack([going_on, hazard * recovery, hazard * (1 - recovery)]),
        pays=np.broadcast_to([0.0] * moves + [1.0, pick(rng, 0.0, -1.0)], successors.shape),
        ends=np.broadcast_to(np.arange(moves + 2) >= moves, successors.shape),
        emissions=np.ones((n_observed * hidden, 1)),
        hidden=hidden,
        horizon=log_uniform(rng, 4, 15),
        noise=Noise(),
    )
    return world, {"benefit": round(benefit, 2), "rewards": "at-end", "hidden_moves": "lasting"}


def with_labels(rng: Rng, world: World, aliased: bool = False) -> tuple[World, Traits]:
    """Return the world with a noisy label of the hidden part. If `aliased`, neighbours share one."""
    count = (world.hidden + 1) // 2 if aliased else world.hidden + pick(rng, 0, 0, 1, 4)
    usual = np.arange(world.hidden) // 2 if aliased else np.arange(world.hidden)
    accuracy = pick(rng, 0.5, 0.65, 0.65, 0.65, 0.8, 0.8, 0.9)
    errors = rng.dirichlet(np.full(count, 3.0), world.hidden)
    emissions = accuracy * np.eye(count)[usual] + (1 - accuracy) * errors
    emissions = np.tile(emissions, (world.n_observed, 1))
    return replace(world, emissions=emissions), {"accuracy": accuracy, "aliased": aliased}


def with_features(rng: Rng, world: World) -> tuple[World, Traits]:
    """Return the world with features of the hidden part. `gap` is in deviations of their noise."""
    gap, count = pick(rng, 1.2, 1.2, 1.5, 1.5, 2.0, 2.0, 2.5, 7.0), pick(rng, 1, 1, 2, 2, 4, 8)
    levels = gap * np.arange(world.hidden, dtype=float)
    axes = np.linalg.qr(rng.normal(size=(count, count))).Q.astype(np.float64)
    gauge = Gauge(np.tile(levels, world.n_observed), levels[1:] - gap / 2, axes)
    return replace(world, gauge=gauge, emissions=gauge.emissions()), {"gap": gap, "features": count}


def with_tip(rng: Rng, world: World) -> World:
    """Return the world with a fresh coin at each step, which makes one action or another pay more."""

    def doubled(by_branch: FloatArray) -> FloatArray:
        return np.tile(np.repeat(by_branch, 2, axis=0), 2)

    favoured = np.eye(world.actions)[rng.choice(world.actions, 2, replace=False)]
    bonus = rng.uniform(0.5, 1.5) * np.tile(favoured, (world.states, 1))
    successors = np.concatenate([2 * world.successors, 2 * world.successors + 1], axis=2)
    return replace(
        world,
        start=np.repeat(world.start, 2) / 2,
        successors=np.repeat(successors, 2, axis=0),
        chances=doubled(world.chances) / 2,
        pays=doubled(world.pays) + bonus[..., None],
        ends=np.tile(np.repeat(world.ends, 2, axis=0), 2),
        emissions=np.repeat(world.emissions, 2, axis=0),
        hidden=2 * world.hidden,
        tip=True,
    )


def _observed_moves(
    rng: Rng, n_observed: int, actions: int, resets: bool, absorbing: bool
) -> IntArray:
    """Return where each move leads. Observed states lie on a ring, and lead to those nearby."""
    here = np.arange(n_observed)[:, None, None]
    reach = max(2, n_observed // 10)
    moves = (here + rng.integers(-reach, reach + 1, (n_observed, actions, _MOVES))) % n_observed
    if resets:
        moves[:, -1, 0] = 0
    if absorbing:
        traps = rng.choice(n_observed, 1 + n_observed // 20, replace=False)
        moves[traps] = here[traps]
    return moves


def _hidden_moves(rng: Rng, hidden: int, actions: int, drift: str, slip: float) -> FloatArray:
    """Return the chance of each next hidden part, by (hidden part, action)."""
    stay = np.repeat(np.eye(hidden)[:, None], actions, axis=1)
    if drift == "lasting":
        leak = pick(rng, 0.0, 0.03, 0.1)
        return (1 - leak) * stay + leak * rng.dirichlet(np.ones(hidden), (hidden, actions))
    if drift == "stages":  # The first action advances. Each other one wraps round from one stage.
        intended = np.repeat(np.arange(hidden)[:, None], actions, axis=1)
        intended[:, 0] = np.minimum(intended[:, 0] + 1, hidden - 1)
        intended[-1, 1] = 0
        intended[rng.integers(hidden, size=actions - 2), np.arange(2, actions)] = 0
    else:
        intended = np.column_stack([rng.permutation(hidden) for _ in range(actions)])
    return np.asarray((1 - slip) * np.eye(hidden)[intended] + slip * stay)


def _merit(rng: Rng, n_observed: int, hidden: int, actions: int) -> FloatArray:
    """Return how good each (state, action) is. Each hidden value has an action that suits it."""
    suits = np.eye(actions)[rng.permutation(max(hidden, actions))[:hidden] % actions]
    by_hidden = rng.normal(0, 0.5, (hidden, 1)) + rng.uniform(0.3, 1.5) * suits
    by_observed = rng.normal(0, 0.3, (n_observed, 1, 1)) + rng.normal(
        0, 0.3, (n_observed, 1, actions)
    )
    return np.asarray(np.round(4 * (by_observed + by_hidden)) / 4).reshape(-1, actions)


def _noise(rng: Rng, timing: str) -> Noise:
    if coin(rng, 0.04):
        return rare_heavy_noise(rng)
    return Noise() if timing == "at-end" else everyday_noise(rng)


def _paid_at_end(rng: Rng, world: World, merit: FloatArray) -> World:
    """Return the world with two ending branches: a success, likelier with merit, and a failure."""
    hazard = rng.uniform(1.5, 3) / max(world.horizon, 6)
    success = 1 / (1 + np.exp(-2 * (merit - merit.mean())))
    endings = hazard * np.stack([success, 1 - success], axis=2)
    outcomes = np.broadcast_to([1.0, pick(rng, 0.0, -1.0)], endings.shape)
    return replace(
        world,
        successors=np.dstack([world.successors, np.zeros(endings.shape, dtype=np.int64)]),
        chances=np.dstack([(1 - hazard) * world.chances, endings]),
        pays=np.dstack([np.zeros(world.chances.shape), outcomes]),
        ends=np.dstack([world.ends, np.ones(endings.shape, dtype=bool)]),
    )
