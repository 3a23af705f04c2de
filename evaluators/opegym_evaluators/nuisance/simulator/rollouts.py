"""A target's episodes in the simulator. Every target meets the same starts and the same noise."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.policies.base import Policy, Situations
from opegym_core.progress import progress
from opegym_evaluators.data import Estimand
from opegym_evaluators.nuisance.simulator.fit import SimulatorFit
from opegym_evaluators.nuisance.simulator.refusals import steps_to_run
from opegym_evaluators.nuisance.simulator.region import Visits
from opegym_evaluators.nuisance.simulator.training import MEMBERS
from opegym_evaluators.nuisance.simulator.transitions import as_matrix

_FEWEST_STARTS, _MOST_STARTS, _STEPS_A_MEMBER = 200, 8000, 50_000
_KEPT_NUMBERS = 4_000_000
SHOWN_ROLLOUTS = 12


class Rollouts(NamedTuple):
    """Each member runs each of the `starts` once. Rollouts are numbered member by member."""

    starts: IntArray  # The logged episodes whose first states they take.
    to_go: FloatArray  # By (step, rollout): the discounted return from there on.
    lengths: IntArray
    running: BoolArray  # Whether it had not ended when the steps ran out.
    visits: Visits  # An even sample of their steps, in order of step.

    @property
    def returns(self) -> FloatArray:
        """By (member, start)."""
        return np.asarray(self.to_go[0].reshape(MEMBERS, -1))

    def abridged(self) -> "Rollouts":
        """Return what is worth keeping for each of many targets: the returns, and a few paths."""
        shown = np.linspace(0, len(self.lengths) - 1, SHOWN_ROLLOUTS).astype(np.int64)
        visits = self.visits.select(np.isin(self.visits.episode, shown))
        return self._replace(to_go=self.to_go[:1].copy(), visits=visits)


def rollout_count(estimand: Estimand) -> int:
    """Return how many rollouts the members run between them."""
    starts = _STEPS_A_MEMBER // steps_to_run(estimand)
    return MEMBERS * min(max(starts, _FEWEST_STARTS), _MOST_STARTS)


def simulate(estimand: Estimand, fit: SimulatorFit, watch: Callable[[Visits], None]) -> Rollouts:
    """Return the target's rollouts in every member, having shown each step to `watch`."""
    log, policy, steps = estimand.log, estimand.target.policy, steps_to_run(estimand)
    observations, actions = log.info.observation_space, log.info.action_space
    # The target has a stream of its own, so that what it draws never shifts the world's noise.
    world, choices = np.random.default_rng(estimand.options.seed).spawn(2)
    count = rollout_count(estimand)
    start_count = count // MEMBERS
    starts = _starts(estimand.data.weights, start_count, world)
    state = np.tile(fit.transitions.state[log.first_rows[starts]], (MEMBERS, 1))
    memory, running = policy.initial_memory(count), np.ones(count, dtype=bool)
    rewards, lengths = np.zeros((steps, count)), np.zeros(count, dtype=np.int64)
    stride = math.ceil(steps * count * (observations.width + actions.width + 2) / _KEPT_NUMBERS)
    phase, kept = world.integers(stride, size=count), []

    for step in progress(range(steps), "Simulating the target"):
        observation, allowed = fit.transitions.observe(state)
        now, seen = np.full(count, step), observations.decode(observation)
        situations = Situations(seen, now, memory, actions, allowed)
        if allowed is not None and isinstance(policy, Policy) and policy.obeys_masks:
            # With no allowed action it takes a forbidden one, and so is seen to leave the log.
            allowed[~policy.probability_rows(situations).any(axis=1)] = True
        drawn = policy.draw_actions(situations, choices)
        memory = np.asarray(policy.remember(memory, seen, actions.decode(drawn)))
        action = as_matrix(drawn)
        visits = Visits(np.arange(count), now, state, action).select(running)
        watch(visits)
        kept.append(visits.select(phase[running] == step % stride))
        lengths += running

        # Members share their noise, so that they differ only by what they learned.
        noise = world.standard_normal((start_count, fit.dynamics.noise_width))
        uniform = world.random(start_count)
        # The members go in one batch, so a start runs until it has ended for all of them.
        live = np.tile(running.reshape(MEMBERS, -1).any(axis=0), MEMBERS)
        rows, start = np.flatnonzero(live), np.flatnonzero(live) % start_count
        outcome = fit.dynamics.advance(None, state[rows], action[rows], now[rows], noise[start])
        ends = uniform[start] < outcome.end_chance
        rewards[step, rows] = running[rows] * outcome.reward(ends)
        running[rows] &= ~ends
        state[running] = outcome.following[running[rows]]
        if not running.any():
            break

    for step in reversed(range(steps - 1)):
        rewards[step] += estimand.gamma * rewards[step + 1]
    visits = Visits(*map(np.concatenate, zip(*kept, strict=True)))
    return Rollouts(starts, rewards, lengths, running, visits)


def _starts(weights: FloatArray, count: int, rng: np.random.Generator) -> IntArray:
    """Return so many episodes, each as nearly in proportion to its weight as can be."""
    order = rng.permutation(len(weights))
    if np.ptp(weights) == 0:
        return np.resize(order, count)
    edges = np.cumsum(weights[order])
    evenly_spaced = (np.arange(count) + rng.random()) * edges[-1] / count
    return np.asarray(order[np.searchsorted(edges, evenly_spaced)])
