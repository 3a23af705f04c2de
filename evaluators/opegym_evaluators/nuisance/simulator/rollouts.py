"""A target's episodes in the simulator. Every target meets the same starts and the same noise."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.policies.base import Situations
from opegym_core.progress import progress
from opegym_evaluators.data import Estimand
from opegym_evaluators.nuisance.simulator.coding import as_matrix
from opegym_evaluators.nuisance.simulator.dynamics import Dynamics
from opegym_evaluators.nuisance.simulator.forecasts import MEMBERS
from opegym_evaluators.nuisance.simulator.refusals import steps_to_run

_FEWEST_STARTS, _MOST_STARTS, _STEPS_A_MEMBER = 200, 8000, 50_000
_KEPT_NUMBERS = 4_000_000
SHOWN_ROLLOUTS = 12


class Visits(NamedTuple):
    """Some steps of some rollouts."""

    rollout: IntArray
    step: IntArray
    observation: Array
    action: Array

    def select(self, chosen: Array) -> "Visits":
        return Visits(*(column[chosen] for column in self))


class Rollouts(NamedTuple):
    """Each member runs each of the `starts` once. Rollouts are numbered member by member."""

    starts: IntArray  # The logged episodes whose first observations they take.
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
        visits = self.visits.select(np.isin(self.visits.rollout, shown))
        return self._replace(to_go=self.to_go[:1].copy(), visits=visits)


def rollout_count(estimand: Estimand) -> int:
    starts = _STEPS_A_MEMBER // steps_to_run(estimand)
    return MEMBERS * min(max(starts, _FEWEST_STARTS), _MOST_STARTS)


def simulate(estimand: Estimand, dynamics: Dynamics, watch: Callable[[Visits], None]) -> Rollouts:
    """Run the target in every member, and show each step to `watch`."""
    log, policy, steps = estimand.log, estimand.target.policy, steps_to_run(estimand)
    observations, actions = log.info.observation_space, log.info.action_space
    # The target has a stream of its own, so that what it draws never shifts the world's noise.
    world, choices = np.random.default_rng(estimand.options.seed).spawn(2)
    count = rollout_count(estimand)
    start_count = count // MEMBERS
    starts = np.resize(world.permutation(len(log)), start_count)
    observation = np.tile(as_matrix(log.observation[log.first_rows[starts]]), (MEMBERS, 1))
    memory, running = policy.initial_memory(count), np.ones(count, dtype=bool)
    rewards, lengths = np.zeros((steps, count)), np.zeros(count, dtype=np.int64)
    stride = math.ceil(steps * count * (observations.width + actions.width + 2) / _KEPT_NUMBERS)
    phase, kept = world.integers(stride, size=count), []

    for step in progress(range(steps), "Simulating the target"):
        now, seen = np.full(count, step), observations.decode(dynamics.as_seen(observation))
        drawn = policy.draw_actions(Situations(seen, now, memory, actions), choices)
        memory = np.asarray(policy.remember(memory, seen, actions.decode(drawn)))
        visits = Visits(np.arange(count), now, observation, as_matrix(drawn)).select(running)
        watch(visits)
        kept.append(visits.select(phase[running] == step % stride))
        lengths += running

        # Members share their noise, so that they differ only by what they learned.
        noise = world.standard_normal((start_count, dynamics.noise_width))
        luck = world.random(start_count)
        # The members go in one batch, so a start runs until it has ended for all of them.
        live = np.tile(running.reshape(MEMBERS, -1).any(axis=0), MEMBERS)
        rows, start = np.flatnonzero(live), np.flatnonzero(live) % start_count
        outcome = dynamics.advance(None, observation[rows], drawn[rows], now[rows], noise[start])
        ends = luck[start] < outcome.end_chance
        rewards[step, rows] = running[rows] * np.where(
            ends, outcome.end_reward, outcome.usual_reward
        )
        running[rows] &= ~ends
        observation[running] = outcome.following[running[rows]]
        if not running.any():
            break

    for step in reversed(range(steps - 1)):
        rewards[step] += estimand.gamma * rewards[step + 1]
    visits = Visits(*map(np.concatenate, zip(*kept, strict=True)))
    return Rollouts(starts, rewards, lengths, running, visits)
