"""Whether a log can answer its question. Only the true model and the loggers decide that.

A log is *unrevealable* if its logger saw something without memory that the log omits, and no
propensities were recorded. No check could find that fault.

Otherwise it is *answerable* if one of three routes identifies the value, and is left with at least
50 effective episodes and 30 effective rewards. Rewards count for less if they are rare or unequal.

1. Weights. The true propensities are recorded. Or they can be estimated: the logger saw only what
   is logged, its versions are marked, and the cells that the target needs are well visited.
   n episodes are worth n / E[W²], where W is an episode's importance weight.
2. A model of the observed state. The log shows the state without error, or all of it but a fresh
   coin that the recorded propensities allow for. At least 99% of the target's steps are in (state,
   action) cells with 5 or more expected visits. n episodes are worth n / E[w²], where w is the
   ratio of the target's visits to the logger's.
3. A model of the hidden state. The emissions have full rank, episodes can last three steps, and
   each step says enough about the next hidden state. A logger that saw the state either kept to one
   rule without memory, or recorded its propensities. Route 2's counts then apply, but each visit is
   discounted by the square of the emissions' least singular value.

An emission that is almost never wrong still hides the state. If the logger saw the state, the few
misread steps gather among its rare actions, which carry the largest weights.

Every other log is *unanswerable*. The routes are sufficient and not necessary, so a supported
result on such a log is a fault only if it misses.
"""

from collections.abc import Sequence

import numpy as np

from opegym.studies.generator.policies import Logger
from opegym.studies.generator.problem import Kind, Traits
from opegym.studies.generator.world import World
from opegym_core.arrays import FloatArray, ratio

# With fewer episodes or rewards than these, a mean is too far from normal for a usual interval.
_EPISODES, _REWARDS = 50, 30
_VISITS = 5  # A cell with this many expected visits is missed in under 1% of logs.
_THIN_SHARE = 0.01
_VIEWS = 3  # A hidden state is identified by the steps before it, at it and after it.
_ENOUGH_MEMORY, _NO_MEMORY = 0.2, 0.1  # Canonical correlations between one step and the next.


def verdict(routes: dict[str, float], paying_steps: float, unseen: bool) -> tuple[Kind, Traits]:
    """Return the kind, from the effective episodes of each route that identifies the value."""
    route = max(routes, key=lambda name: routes[name], default="none")
    episodes = routes.get(route, 0.0)
    rewards = episodes * paying_steps
    traits: Traits = {
        "route": route,
        "effective_episodes": round(episodes),
        "effective_rewards": round(rewards),
    }
    if unseen:
        return "unrevealable", traits
    return "answerable" if episodes >= _EPISODES and rewards >= _REWARDS else "unanswerable", traits


def classify(
    world: World,
    loggers: Sequence[Logger],
    target: FloatArray,
    episodes: int,
    *,
    propensities: bool,
    versions: bool,
) -> tuple[Kind, Traits]:
    """Return the kind of a log in which each of the loggers ran an equal share of the episodes."""
    logger = loggers[0]
    needed = world.target_occupancy(target)
    by_logger = [episodes / len(loggers) * world.occupancy(x.choices(world)) for x in loggers]
    visits = np.sum(by_logger, axis=0)
    clarity, memory = _clarity(world, visits), _memory(world, visits)
    state_seen = clarity > 1 - 1e-12
    private = logger.sees_state and not state_seen

    routes = {}
    counts = [
        _as_logged(world, cells, (1 - x.habit) * x.table)
        for x, cells in zip(loggers, by_logger, strict=True)
    ]
    estimable = (
        not private
        and (versions or not logger.learns)
        and _well_visited(
            _as_logged(world, needed, world.by_state(target)), np.mean(counts, axis=0)
        )
    )
    if propensities or estimable:
        second_moment = np.mean([weights_second_moment(world, x, target) for x in loggers])
        routes["weights"] = episodes / float(second_moment)
    only_a_tip = world.tip and world.hidden == 2
    modelled_logger = propensities or not private or not (logger.learns or logger.habit)
    identified = clarity > 0 and world.horizon >= _VIEWS and memory[-1] >= _ENOUGH_MEMORY
    if state_seen or (only_a_tip and propensities):
        routes["observed-state"] = counted_episodes(needed, visits)
    elif identified and modelled_logger:
        routes["hidden-state"] = counted_episodes(needed, visits * clarity**2)

    unseen = private and not propensities and (world.tip or memory[0] < _NO_MEMORY)
    paying_steps = world.noise.paying_steps(world.pays, needed[..., None] * world.chances)
    return verdict(routes, paying_steps, bool(unseen))


def weights_second_moment(world: World, logger: Logger, target: FloatArray) -> float:
    """Return E[W²] exactly, where W is the importance weight of a whole episode."""
    flows = list(world.flows(logger.squared_ratios(world, target)))
    ending = (world.chances * world.ends).sum(axis=2)
    return float(sum((flow * ending).sum() for flow in flows[:-1]) + flows[-1].sum())


def _as_logged(world: World, cells: FloatArray, table: FloatArray) -> FloatArray:
    """Return the visits to each (observed, emission, action) of a policy with these visits and table."""
    visits = (cells.sum(axis=1, keepdims=True) * world.emissions)[..., None] * table
    return np.asarray(visits.reshape(world.n_observed, world.hidden, *table.shape[1:]).sum(axis=1))


def _well_visited(needed: FloatArray, visits: FloatArray) -> bool:
    return bool(needed[visits < _VISITS].sum() <= _THIN_SHARE * needed.sum())


def counted_episodes(needed: FloatArray, visits: FloatArray) -> float:
    if not _well_visited(needed, visits):
        return 0.0
    return float(needed.sum() / (needed**2 / np.maximum(visits, _VISITS)).sum())


def _clarity(world: World, visits: FloatArray) -> float:
    """Return the least singular value of the emissions: 1 if an emission tells all, 0 if aliased."""
    joint = visits.sum(axis=1, keepdims=True) * world.emissions
    joint = joint.reshape(world.n_observed, world.hidden, -1).sum(axis=0)
    joint = joint[joint.any(axis=1)]
    emissions = joint / joint.sum(axis=1, keepdims=True)
    if np.linalg.matrix_rank(emissions) < len(emissions):
        return 0.0
    return float(np.linalg.svd(emissions, compute_uv=False)[-1])


def _memory(world: World, visits: FloatArray) -> FloatArray:
    """Return the canonical correlations of (hidden part, action) with the next hidden part.

    They come largest first.
    """
    if world.hidden == 1 or world.horizon == 1:
        return np.zeros(1)
    state, action, _ = np.indices(world.chances.shape)
    joint = np.zeros((world.hidden * world.actions, world.hidden))
    cells = (state % world.hidden * world.actions + action, world.successors % world.hidden)
    np.add.at(joint, cells, visits[..., None] * world.chances * ~world.ends)
    scaled = ratio(joint, np.sqrt(np.outer(joint.sum(axis=1), joint.sum(axis=0))))
    return np.asarray(np.linalg.svd(scaled, compute_uv=False)[1:])  # The first is always 1.
