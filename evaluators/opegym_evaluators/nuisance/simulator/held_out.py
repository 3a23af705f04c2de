"""Each logged step as forecast by the member that did not learn from it."""

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_evaluators.nuisance.simulator.dynamics import Dynamics, Outcome
from opegym_evaluators.nuisance.simulator.transitions import Transitions


class HeldOut:
    """Two `outcomes` for each row, drawn with opposite noise so that their mean has little."""

    def __init__(
        self, transitions: Transitions, dynamics: Dynamics, rng: np.random.Generator
    ) -> None:
        self._transitions = transitions
        noise = rng.standard_normal((len(transitions), dynamics.noise_width))
        self.outcomes = [advance_held_out(transitions, dynamics, sign * noise) for sign in (1, -1)]

    @property
    def reward_errors(self) -> FloatArray:
        first, second = self.outcomes
        return np.asarray(self._transitions.reward - (first.mean_reward + second.mean_reward) / 2)

    @property
    def end_chance(self) -> FloatArray:
        first, second = self.outcomes
        return (first.end_chance + second.end_chance) / 2

    @property
    def noise_share(self) -> float:
        """The largest share of a feature's variance that one step's noise adds."""
        features = self._transitions.observations.features
        first, second = (features(outcome.following) for outcome in self.outcomes)
        noise = np.square(first - second).mean(axis=0) / 4
        return float((noise / np.maximum(first.var(axis=0), 1e-12)).max())

    def surprises(self) -> Array:
        """Return the errors in the reward, ending and next observation, and 0 where one is unknown.

        Each is in units of its outcome's own standard deviation.
        """
        transitions, features = self._transitions, self._transitions.observations.features
        moved = (transitions.following_known & ~transitions.ends)[:, None]
        following = features(np.where(moved, transitions.following, transitions.observation))
        forecast = sum(features(outcome.following) for outcome in self.outcomes) / 2
        change = following - features(transitions.observation)
        errors = [
            self.reward_errors,
            transitions.ends - self.end_chance,
            (following - forecast) * moved,
        ]
        spreads = np.hstack(
            [
                transitions.reward.std(),
                transitions.ends.std(),
                np.minimum(change.std(axis=0), following.std(axis=0)),
            ]
        )
        return np.asarray(np.column_stack(errors) / np.where(spreads > 0, spreads, np.inf))


def advance_held_out(
    transitions: Transitions,
    dynamics: Dynamics,
    noise: Array,
    rows: Array | None = None,
    observation: Array | None = None,
) -> Outcome:
    """Take the logged action on each of the rows, from its own observation unless one is given."""
    rows = np.arange(len(transitions)) if rows is None else rows
    observation = transitions.observation[rows] if observation is None else observation
    whole = Outcome(np.empty(observation.shape), *np.empty((3, len(rows))))
    for member in np.unique(transitions.fold[rows]):
        own = transitions.fold[rows] == member
        action, step = transitions.action[rows[own]], transitions.step[rows[own]]
        part = dynamics.advance(member, observation[own], action, step, noise[own])
        for column, values in zip(whole, part, strict=True):
            column[own] = values
    return whole
