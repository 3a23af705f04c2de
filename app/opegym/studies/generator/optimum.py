"""The most that a policy can earn in a `World`, if it remembers all that it has seen and done."""

import numpy as np

from opegym.studies.generator.world import World
from opegym_core.arrays import FloatArray, IntArray

# A backup's cost is the square of the beliefs, in each place, so a world of many places gets few.
_MOST_BELIEFS, _FEWEST_BELIEFS = 400, 60


def best_value(world: World) -> float:
    """Return the optimal value, or where the state is hidden that of a nearly optimal policy.

    That policy comes from point-based value iteration (Pineau, Gordon and Thrun, 2003) on the true
    tables. It sees places and readings, so one that sees a gauge's features may earn a little more.
    """
    if world.hidden == 1:
        return float(world.start @ world.optimal_q().max(axis=1))
    count = max(int(_MOST_BELIEFS / world.places**0.5), _FEWEST_BELIEFS)
    spread = np.random.default_rng(0).dirichlet(np.full(world.hidden, 0.5), count)
    beliefs = np.vstack([np.eye(world.hidden), spread])
    readings = world.readings.reshape(world.places, world.hidden, -1)
    rewards = world.rewards.reshape(world.places, world.hidden, -1)
    moves = _moves_by_place(world)
    # The value of each plan from the current step on, by (place, plan, hidden part).
    plans = np.zeros((world.places, *beliefs.shape))
    for _ in range(world.horizon):
        plans = np.array(
            [
                _backup(beliefs, rewards[place], chances, readings[reached], plans[reached])
                for place, (reached, chances) in enumerate(moves)
            ]
        )
    first = world.start.reshape(world.places, world.hidden, 1) * readings
    return float((plans @ first).max(axis=1).sum())


def _moves_by_place(world: World) -> list[tuple[IntArray, FloatArray]]:
    """Return where each place leads, and the chances by (hidden, action, next place, next hidden)."""
    transitions, cells, moves = world.transitions(), world.hidden * world.actions, []
    for place in range(world.places):
        rows = transitions[place * cells : (place + 1) * cells].toarray()
        chances = rows.reshape(world.hidden, world.actions, world.places, world.hidden)
        reached = np.flatnonzero(chances.any(axis=(0, 1, 3)))
        moves.append((reached, chances[:, :, reached]))
    return moves


def _backup(
    beliefs: FloatArray,
    rewards: FloatArray,
    chances: FloatArray,
    readings: FloatArray,
    plans: FloatArray,
) -> FloatArray:
    """Return the best plan for each belief: an action, and a later plan for each observation."""
    # The axes are action, next place, reading, later plan and hidden part.
    later = np.einsum("hapn,pnr,pkn->aprkh", chances, readings, plans, optimize=True)
    chosen = (beliefs @ later.swapaxes(3, 4)).argmax(axis=4)
    followed = np.take_along_axis(later, chosen[..., None], axis=3).sum(axis=(1, 2))
    by_action = rewards.T[:, None] + followed
    action = (by_action * beliefs).sum(axis=2).argmax(axis=0)
    return np.asarray(by_action[action, np.arange(len(beliefs))])
