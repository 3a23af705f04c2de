"""Held-out episodes' actions replayed in the simulator, beside what really happened."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_evaluators.nuisance.simulator.dynamics import Dynamics
from opegym_evaluators.nuisance.simulator.held_out import HeldOut, advance_held_out
from opegym_evaluators.nuisance.simulator.transitions import Transitions

_LONGEST_STRETCH = 10
_TOLERABLE_NOISE = 0.01  # Of a feature's variance, over a stretch.


class Backtest(NamedTuple):
    """For each episode, its return and whether it ended of itself, as logged and as replayed.

    The replay goes back to the logged observation every `stretch` steps. Logged actions answer the
    real noise and not the simulator's, so a longer replay would fail even a perfect simulator.
    """

    stretch: int
    logged_returns: FloatArray
    replayed_returns: FloatArray
    logged_endings: FloatArray
    forecast_endings: FloatArray  # The sum of each step's chance, from its logged observation.


def backtest(
    transitions: Transitions, dynamics: Dynamics, held_out: HeldOut, rng: np.random.Generator
) -> Backtest:
    stretch = int(np.clip(_TOLERABLE_NOISE / max(held_out.noise_share, 1e-12), 1, _LONGEST_STRETCH))
    observation, reward = transitions.observation.copy(), np.empty(len(transitions))
    goes_on = np.roll(transitions.step, -1) > 0
    for place in range(stretch):
        rows = np.flatnonzero(transitions.step % stretch == place)
        noise = rng.standard_normal((len(rows), dynamics.noise_width))
        outcome = advance_held_out(transitions, dynamics, noise, rows, observation[rows])
        reward[rows] = np.where(transitions.ends[rows], outcome.end_reward, outcome.usual_reward)
        observation[rows[goes_on[rows]] + 1] = outcome.following[goes_on[rows]]
    by_step = (transitions.reward, reward, transitions.ends, held_out.end_chance)
    episodes = int(transitions.episode[-1]) + 1
    return Backtest(stretch, *(totals(transitions.episode, values, episodes) for values in by_step))
