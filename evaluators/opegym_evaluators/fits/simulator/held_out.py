"""Each logged step as forecast by the member that did not learn from it."""

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_evaluators.fits.simulator.dynamics import Dynamics, Outcome
from opegym_evaluators.fits.simulator.transitions import Transitions


class HeldOut:
    """Two `outcomes` for each row, drawn with opposite noise so that their mean has little."""

    def __init__(self, data: Transitions, dynamics: Dynamics, rng: np.random.Generator) -> None:
        self._data = data
        noise = rng.standard_normal((len(data), dynamics.noise_width))
        self.outcomes = [advance_held_out(data, dynamics, sign * noise) for sign in (1, -1)]

    @property
    def reward_errors(self) -> FloatArray:
        first, second = self.outcomes
        return np.asarray(self._data.reward - (first.mean_reward + second.mean_reward) / 2)

    @property
    def end_chance(self) -> FloatArray:
        first, second = self.outcomes
        return (first.end_chance + second.end_chance) / 2

    @property
    def noise_share(self) -> float:
        """The largest share of a feature's variance that one step's noise adds."""
        features = self._data.observations.features
        first, second = (features(outcome.following) for outcome in self.outcomes)
        noise = np.square(first - second).mean(axis=0) / 4
        return float((noise / np.maximum(first.var(axis=0), 1e-12)).max())

    def surprises(self) -> Array:
        """Return the errors in the reward, ending and next observation, and 0 where one is unknown.

        Each is in units of its outcome's own standard deviation.
        """
        data, features = self._data, self._data.observations.features
        moved = (data.following_known & ~data.ends)[:, None]
        following = features(np.where(moved, data.following, data.observation))
        forecast = sum(features(outcome.following) for outcome in self.outcomes) / 2
        change = following - features(data.observation)
        errors = [self.reward_errors, data.ends - self.end_chance, (following - forecast) * moved]
        spreads = np.hstack(
            [
                data.reward.std(),
                data.ends.std(),
                np.minimum(change.std(axis=0), following.std(axis=0)),
            ]
        )
        return np.asarray(np.column_stack(errors) / np.where(spreads > 0, spreads, np.inf))


def advance_held_out(
    data: Transitions,
    dynamics: Dynamics,
    noise: Array,
    rows: Array | None = None,
    observation: Array | None = None,
) -> Outcome:
    """Take the logged action on each of the rows, from its own observation unless one is given."""
    rows = np.arange(len(data)) if rows is None else rows
    observation = data.observation[rows] if observation is None else observation
    whole = Outcome(np.empty(observation.shape), *np.empty((3, len(rows))))
    for member in np.unique(data.fold[rows]):
        own = data.fold[rows] == member
        action, step = data.action[rows[own]], data.step[rows[own]]
        part = dynamics.advance(member, observation[own], action, step, noise[own])
        for column, values in zip(whole, part, strict=True):
            column[own] = values
    return whole
