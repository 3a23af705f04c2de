"""A target's episodes in the simulator. Every target meets the same starts and the same noise."""

import math
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.policies.base import Situations
from opegym_core.progress import progress
from opegym_evaluators.fits.simulator.coding import as_matrix
from opegym_evaluators.fits.simulator.dynamics import Dynamics
from opegym_evaluators.fits.simulator.forecasts import MEMBERS
from opegym_evaluators.fits.simulator.refusals import steps_to_run
from opegym_evaluators.sample import Question

_FEWEST_STARTS, _MOST_STARTS, _STEPS_A_MEMBER = 200, 8000, 50_000
_KEPT_NUMBERS = 4_000_000


class Visits(NamedTuple):
    """An even sample of the rollouts' steps, in order of step."""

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
    visits: Visits

    @property
    def returns(self) -> FloatArray:
        """By (member, start)."""
        return np.asarray(self.to_go[0].reshape(MEMBERS, -1))


def roll_out(question: Question, dynamics: Dynamics) -> Rollouts:
    log, policy, steps = question.log, question.target.policy, steps_to_run(question)
    observations, actions = log.info.observation_space, log.info.action_space
    # The target has a stream of its own, so that what it draws never shifts the world's noise.
    world, choices = np.random.default_rng(question.options.seed).spawn(2)
    start_count = min(max(_STEPS_A_MEMBER // steps, _FEWEST_STARTS), _MOST_STARTS)
    starts = np.resize(world.permutation(len(log)), start_count)
    count = MEMBERS * start_count
    observation = np.tile(as_matrix(log.observation[log.first_rows[starts]]), (MEMBERS, 1))
    memory, running = policy.initial_memory(count), np.ones(count, dtype=bool)
    rewards, lengths = np.zeros((steps, count)), np.zeros(count, dtype=np.int64)
    stride = math.ceil(steps * count * (observations.width + actions.width + 2) / _KEPT_NUMBERS)
    phase, kept = world.integers(stride, size=count), []

    for step in progress(range(steps), "Simulating the target"):
        now, seen = np.full(count, step), observations.decode(observation)
        drawn = policy.draw_actions(Situations(seen, now, memory, actions), choices)
        memory = np.asarray(policy.remember(memory, seen, actions.decode(drawn)))
        keep = np.flatnonzero(running & (step % stride == phase))
        kept.append(Visits(keep, now[keep], observation[keep], as_matrix(drawn)[keep]))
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
        observation = observation.copy()  # A policy's memory may hold the old one.
        observation[running] = outcome.following[running[rows]]
        if not running.any():
            break

    for step in reversed(range(steps - 1)):
        rewards[step] += question.gamma * rewards[step + 1]
    visits = Visits(*map(np.concatenate, zip(*kept, strict=True)))
    return Rollouts(starts, rewards, lengths, running, visits)
