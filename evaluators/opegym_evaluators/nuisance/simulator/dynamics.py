"""The learned dynamics: what follows an observation and an action."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from opegym_core.arrays import Array, FloatArray, IntArray, ratio
from opegym_evaluators.nuisance.simulator.forecasts import Examples, Recipe
from opegym_evaluators.nuisance.simulator.training import train
from opegym_evaluators.nuisance.simulator.transitions import Transitions

_HIDDEN, _HIDDEN_FOR_ENDINGS = (96, 96, 96), (64, 64)
_FEWEST_UPDATES, _MOST_UPDATES = 600, 9000
_ROWS_AN_UPDATE, _UPDATES_A_STEP = 3, 150  # Errors compound, so long episodes need closer fits.
_WALL_EPISODES, _WALL_MARGIN = 5, 1e-3
_STEPS_BEFORE_AN_ENDING = 3
_OUTLIER = 4.0  # Deviations.
SHORT_EPISODES = 50


class Outcome(NamedTuple):
    """One draw of the next observation, and the forecast of an ending and the reward, given it."""

    following: Array
    end_chance: FloatArray
    usual_reward: FloatArray
    end_reward: FloatArray

    @property
    def mean_reward(self) -> FloatArray:
        return self.usual_reward + self.end_chance * (self.end_reward - self.usual_reward)


class Dynamics:
    """One ensemble forecasts the change in the observation and the reward, and another the endings.

    With a `clock`, both also read the step.
    """

    def __init__(
        self, transitions: Transitions, clock: bool, rng: np.random.Generator, device: str
    ) -> None:
        self._transitions, self.clock = transitions, clock
        coding, real = transitions.observations, transitions.observations.real
        self._least, self._most = _walls(transitions)
        self._logged_range = (transitions.seen.min(axis=0), transitions.seen.max(axis=0))
        self._whole = (transitions.seen[:, real] % 1 == 0).all(axis=0)
        self._rewards = (transitions.reward.min(), transitions.reward.max())
        inputs = self.inputs(transitions.observation, transitions.action, transitions.step)

        # An ending is a matter of the next observation, if the log kept those.
        self._sees_following = bool(transitions.following_known[transitions.ends].all())
        moved = (transitions.following_known & (self._sees_following | ~transitions.ends))[:, None]
        change = np.where(moved, (transitions.following - transitions.observation)[:, real], np.nan)
        numbers = np.column_stack([change, np.where(transitions.ends, np.nan, transitions.reward)])
        labels = np.where(moved, coding.labels(transitions.following), -1)
        updates = min(
            len(transitions) // _ROWS_AN_UPDATE,
            _UPDATES_A_STEP * transitions.longest,
            _MOST_UPDATES,
        )
        recipe = Recipe("Learning the dynamics", _HIDDEN, max(updates, _FEWEST_UPDATES))
        examples = Examples(inputs, transitions.fold, numbers, labels, coding.counts)
        self._moves = train(examples, recipe, rng, device)
        errors = np.empty(change.shape)
        for member, rows in enumerate(transitions.held_out()):
            mean, deviation, _ = self._moves.forecast(member, inputs[rows])
            errors[rows] = ratio(change[rows] - mean[:, :-1], deviation[:, :-1])
        self._mixing = _mixing(errors[moved[:, 0]])
        self._endings = None
        if transitions.ends.any():
            inputs = self._ending_inputs(inputs, transitions.following)
            known = ~transitions.at_horizon & (
                transitions.following_known | (not self._sees_following)
            )
            updates = max(recipe.updates // 3, _FEWEST_UPDATES)
            self._endings = _Endings(
                transitions, inputs, np.flatnonzero(known), updates, rng, device
            )

    @property
    def noise_width(self) -> int:
        return int(self._transitions.observation.shape[1])

    def as_seen(self, observation: Array) -> Array:
        """Return observations cut to the logged ranges, past which a policy may not be defined."""
        return np.asarray(np.clip(observation, *self._logged_range))

    def inputs(self, observation: Array, action: Array, step: IntArray) -> Array:
        transitions = self._transitions
        parts = [
            transitions.observations.features(observation),
            transitions.actions.features(action),
        ]
        if self.clock:
            marked = (
                np.arange(transitions.longest)
                if transitions.longest <= SHORT_EPISODES
                else [transitions.longest - 1]
            )
            parts += [4 * step[:, None] / transitions.longest - 2, step[:, None] == marked]
        return np.hstack(parts, dtype=np.float32)

    def advance(
        self, member: int | None, observation: Array, action: Array, step: IntArray, noise: Array
    ) -> Outcome:
        """Return what follows, by one member or, with None, by each for an equal run of the rows.

        `noise` is standard normal, with a column for each of the observation's.
        """
        coding, inputs = self._transitions.observations, self.inputs(observation, action, step)
        mean, deviation, log_chances = self._moves.forecast(member, inputs)
        following, shocks = np.empty(observation.shape), noise[:, coding.real] @ self._mixing
        moved = observation[:, coding.real] + mean[:, :-1] + deviation[:, :-1] * shocks
        moved = np.where(self._whole, np.rint(moved), moved)
        following[:, coding.real] = np.clip(moved, self._least, self._most)
        for column, values, chances in zip(
            coding.labelled, coding.values, log_chances, strict=True
        ):
            edges = np.cumsum(np.exp(chances[:, :-1]), axis=1)
            following[:, column] = values[(ndtr(noise[:, [column]]) > edges).sum(axis=1)]

        # Cutting a forecast at the rewards' very range would bias it where they sit at an end.
        low, high = self._rewards
        reward = np.clip(mean[:, -1], 2 * low - high, 2 * high - low)
        if self._endings is None:
            return Outcome(following, np.zeros(len(reward)), reward, reward)
        chance, end_reward = self._endings.forecast(member, self._ending_inputs(inputs, following))
        return Outcome(
            following, chance * (step + 1 != self._transitions.horizon), reward, end_reward
        )

    def _ending_inputs(self, inputs: Array, following: Array) -> Array:
        if not self._sees_following:
            return inputs
        return np.hstack([inputs, self._transitions.observations.features(following)])


class _Endings:
    """The chance that an episode ends, calibrated on held-out rows, and the reward if it does."""

    def __init__(
        self,
        transitions: Transitions,
        inputs: Array,
        rows: IntArray,
        updates: int,
        rng: np.random.Generator,
        device: str,
    ) -> None:
        inputs, ends, fold = inputs[rows], transitions.ends[rows], transitions.fold[rows]
        self._rewards = (
            transitions.reward[transitions.ends].min(),
            transitions.reward[transitions.ends].max(),
        )
        near = np.any([np.roll(ends, -back) for back in range(_STEPS_BEFORE_AN_ENDING + 1)], axis=0)
        emphasis = 1 + near / near.mean() / 2 + ends / ends.mean() / 4
        reward = np.where(ends, transitions.reward[rows], np.nan)[:, None]
        examples = Examples(inputs, fold, reward, 1 * ends[:, None], (2,), emphasis)
        recipe = Recipe("Learning the endings", _HIDDEN_FOR_ENDINGS, updates)
        self._networks = train(examples, recipe, rng, device)

        log_odds = np.empty(len(rows))
        for member in np.unique(fold):
            log_odds[fold == member] = self._raw(member, inputs[fold == member])[0]
        self._slope, self._intercept = 1.0, 0.0
        if not ends.all():
            from sklearn.linear_model import LogisticRegression

            calibration = LogisticRegression(tol=1e-8).fit(log_odds[:, None], ends)
            self._slope, self._intercept = calibration.coef_.item(), calibration.intercept_.item()

    def _raw(self, member: int | None, inputs: Array) -> tuple[Array, Array]:
        reward, _, (log_chances,) = self._networks.forecast(member, inputs)
        return log_chances[:, 1] - log_chances[:, 0], reward[:, 0]

    def forecast(self, member: int | None, inputs: Array) -> tuple[FloatArray, FloatArray]:
        log_odds, reward = self._raw(member, inputs)
        return expit(self._slope * log_odds + self._intercept), np.clip(reward, *self._rewards)


def _mixing(errors: Array) -> Array:
    """Return the matrix that gives independent noise the correlations of the standardised errors."""
    errors = np.clip(errors, -_OUTLIER, _OUTLIER)
    # The identity counts as one more row, so that the matrix has full rank.
    products = errors.T @ errors + np.eye(errors.shape[1])
    sizes = np.sqrt(np.diag(products))
    return np.linalg.cholesky(products / np.outer(sizes, sizes)).T


def _walls(transitions: Transitions) -> tuple[Array, Array]:
    """Return where real columns are clipped.

    An extreme that many episodes reach is a wall, such as a top speed. Past any other, a rollout
    must be free to go, so that it is seen to leave the log. It is only kept finite.
    """
    real = transitions.observations.real
    least, most = transitions.seen[:, real].min(axis=0), transitions.seen[:, real].max(axis=0)
    span, limits = most - least, []
    for extreme, outwards in ((least, -span), (most, span)):
        touches = np.abs(transitions.observation[:, real] - extreme) <= _WALL_MARGIN * span
        touches[transitions.step == 0] = (
            False  # Where all episodes start says nothing of where they can go.
        )
        episodes = np.array([len(np.unique(transitions.episode[rows])) for rows in touches.T])
        limits.append(np.where(episodes >= _WALL_EPISODES, extreme, extreme + outwards))
    return limits[0], limits[1]
