"""The learned dynamics: what follows a state and an action."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from opegym_core.arrays import Array, FloatArray, IntArray, ratio
from opegym_evaluators.nuisance.simulator.training import MEMBERS, Examples, Hyperparameters, train
from opegym_evaluators.nuisance.simulator.transitions import Transitions

_HIDDEN, _SMALL_HIDDEN = (96, 96, 96), (64, 64)
_FEWEST_UPDATES, _MOST_UPDATES = 160, 3000
_ROWS_AN_UPDATE, _UPDATES_A_STEP = 20, 25  # Errors compound, so long episodes need closer fits.
_UPDATES_A_COLUMN, _FEWEST_COLUMNS = 200, 5
_WALL_EPISODES, _WALL_MARGIN = 5, 1e-3
_STEPS_BEFORE_AN_ENDING = 3
_COMPONENTS = 3
_ATOM_SHARE = 0.05  # Of the following states.
_OUTLIER = 4.0  # Deviations.
SHORT_EPISODES = 50


class Outcome(NamedTuple):
    """One draw of the following state, and the predicted ending and reward, given it."""

    following: Array
    end_chance: FloatArray
    usual_reward: FloatArray
    end_reward: FloatArray

    @property
    def mean_reward(self) -> FloatArray:
        return self.usual_reward + self.end_chance * (self.end_reward - self.usual_reward)

    def reward(self, ends: Array) -> FloatArray:
        """Return the expected reward, given whether each episode ends."""
        return np.where(ends, self.end_reward, self.usual_reward)


class Dynamics:
    """One ensemble predicts the change in the state and the reward, and another the endings.

    The change is a mixture of Gaussians, and a column may instead land on its atom. A third ensemble
    predicts any mask from the observation that it goes with. With a `clock`, all also read the step.
    """

    def __init__(
        self,
        transitions: Transitions,
        clock: bool,
        blind: bool,
        rng: np.random.Generator,
        device: str,
    ) -> None:
        self._transitions, self.clock, self._rng, self._device = transitions, clock, rng, device
        real, ends = transitions.states.real, transitions.ends
        self._atoms = _atoms(transitions)
        self.noise_width: int = transitions.state.shape[1] + len(self._atoms) + 1
        self._least, self._most = _walls(transitions)
        self._whole = (transitions.seen[:, real] % 1 == 0).all(axis=0)
        # An ending is a matter of the following state, if the log kept those and it is not `blind`.
        self._sees_following = not blind and bool(transitions.following_known[ends].all())

        inputs = self._inputs(transitions.state, transitions.action, transitions.step)
        columns = max(inputs.shape[1], _FEWEST_COLUMNS)
        most = min(
            _UPDATES_A_STEP * transitions.longest, _UPDATES_A_COLUMN * columns, _MOST_UPDATES
        )
        updates = min(len(transitions) // _ROWS_AN_UPDATE, most)
        self._learn_moves(inputs, max(updates, _FEWEST_UPDATES))
        self._has_endings = bool(ends.any())
        if self._has_endings:
            self._learn_endings(inputs, max(updates // 3, _FEWEST_UPDATES))
        if transitions.masks is not None:
            self._learn_masks(inputs, max(updates // 3, _FEWEST_UPDATES))

    def advance(
        self, member: int | None, state: Array, action: Array, step: IntArray, noise: Array
    ) -> Outcome:
        """Return what follows, by one member or, with None, by each for an equal run of the rows.

        `noise` is standard normal, with a column for each of the state's, each atom and the mixture.
        """
        transitions, inputs = self._transitions, self._inputs(state, action, step)
        states = transitions.states
        log_shares, mean, deviation, log_chances = self._moves.predict(member, inputs)
        drawn = np.arange(len(state)), _draw(log_shares, noise[:, -1])
        following, shocks = np.empty(state.shape), noise[:, states.real] @ self._mixing
        moved = state[:, states.real] + mean[drawn][:, 1:] + deviation[drawn][:, 1:] * shocks
        moved = np.where(self._whole, np.rint(moved), moved)
        following[:, states.real] = np.clip(moved, self._least, self._most)
        columns = [*states.labelled, *range(state.shape[1], self.noise_width - 1)]
        labels = [_draw(x[drawn], noise[:, i]) for i, x in zip(columns, log_chances, strict=True)]
        for column, values, label in zip(states.labelled, states.values, labels, strict=False):
            following[:, column] = values[label]
        for (column, atom), label in zip(self._atoms, labels[len(states.counts) :], strict=True):
            following[label == 1, column] = atom
        if transitions.masks is not None:
            (logs,) = self._masks.predict(member, self._mask_inputs(inputs, following)).log_chances
            following[:, -1] = _draw(logs[:, 0], noise[:, state.shape[1] - 1])

        # Cutting a prediction at the rewards' very range would bias it where they sit at an end.
        low, high = self._rewards
        reward = np.clip(mean[:, 0, 0], 2 * low - high, 2 * high - low)
        if not self._has_endings:
            return Outcome(following, np.zeros(len(reward)), reward, reward)
        log_odds, end_reward = self._predict_ending(member, self._ending_inputs(inputs, following))
        chance = expit(self._slope * log_odds + self._intercept) * (step + 1 != transitions.horizon)
        return Outcome(following, chance, reward, np.clip(end_reward, *self._end_rewards))

    def held_out(self, rows: IntArray, state: Array, noise: Array) -> Outcome:
        """Return what follows the rows' actions in these states, by members that held them out."""
        transitions = self._transitions
        outcome = Outcome(np.empty(state.shape), *np.empty((3, len(rows))))
        for member in np.unique(transitions.fold[rows]):
            own = transitions.fold[rows] == member
            action, step = transitions.action[rows[own]], transitions.step[rows[own]]
            predicted = self.advance(member, state[own], action, step, noise[own])
            for column, values in zip(outcome, predicted, strict=True):
                column[own] = values
        return outcome

    def _learn_moves(self, inputs: Array, updates: int) -> None:
        """Fit the following state and the usual reward, and the correlations of the noise."""
        transitions, states = self._transitions, self._transitions.states
        moved = transitions.following_weight * (self._sees_following | ~transitions.ends)
        change = (transitions.following - transitions.state)[:, states.real]
        paid = transitions.reward_weight * ~transitions.ends
        at_atom = np.zeros(transitions.state.shape, dtype=bool)
        for column, atom in self._atoms:
            at_atom[:, column] = transitions.following[:, column] == atom
        free, counts = ~at_atom[:, states.real], states.counts + (2,) * len(self._atoms)
        weight = np.column_stack([paid, moved[:, None] * free, *[moved] * len(counts)])
        labels = [states.labels(transitions.following), at_atom[:, [i for i, _ in self._atoms]]]
        outputs = (np.column_stack([transitions.reward, change]), np.hstack(labels), counts)
        examples = Examples(inputs, transitions.fold, transitions.weight, weight, *outputs)
        settings = Hyperparameters(
            "Learning the dynamics", _HIDDEN, updates, components=_COMPONENTS
        )
        self._moves = train(examples, settings, self._rng, self._device)
        self._rewards = (transitions.reward.min(), transitions.reward.max())

        errors = np.empty(change.shape)
        for member in range(MEMBERS):
            rows = transitions.fold == member
            log_shares, mean, deviation, _ = self._moves.predict(member, inputs[rows])
            scores = ratio(change[rows, None] - mean[..., 1:], deviation[..., 1:])
            losses = free[rows, None] * (scores**2 / 2 + np.log(deviation[..., 1:].clip(1e-300)))
            likeliest = (log_shares - losses.sum(axis=2)).argmax(axis=1)
            errors[rows] = scores[np.arange(len(scores)), likeliest]
        self._mixing = _mixing((errors * free)[moved > 0], moved[moved > 0])

    def _learn_endings(self, inputs: Array, updates: int) -> None:
        """Fit the chance of an ending, calibrated on held-out rows, and the reward if it comes."""
        from sklearn.linear_model import LogisticRegression

        transitions = self._transitions
        weight = transitions.following_weight if self._sees_following else transitions.weight
        rows = np.flatnonzero(weight * ~transitions.at_horizon)
        inputs, weight = self._ending_inputs(inputs, transitions.following)[rows], weight[rows]
        ends, fold = transitions.ends[rows], transitions.fold[rows]
        reward, paid = transitions.reward[rows], transitions.reward_weight[rows] * ends
        near = np.any([np.roll(ends, -back) for back in range(_STEPS_BEFORE_AN_ENDING + 1)], axis=0)
        emphasis = weight * (1 + near / near.mean() / 2 + ends / ends.mean() / 4)
        outputs = (reward[:, None], 1 * ends[:, None], (2,))
        examples = Examples(inputs, fold, emphasis, np.column_stack([paid, weight]), *outputs)
        settings = Hyperparameters("Learning the endings", _SMALL_HIDDEN, updates)
        self._endings = train(examples, settings, self._rng, self._device)
        self._end_rewards = (reward[paid > 0].min(), reward[paid > 0].max())

        log_odds = np.empty((len(rows), 1))
        for member in np.unique(fold):
            log_odds[fold == member, 0] = self._predict_ending(member, inputs[fold == member])[0]
        self._slope, self._intercept = 1.0, 0.0
        if not ends.all():
            calibration = LogisticRegression(tol=1e-8).fit(log_odds, ends, sample_weight=weight)
            self._slope, self._intercept = calibration.coef_.item(), calibration.intercept_.item()

    def _learn_masks(self, inputs: Array, updates: int) -> None:
        """Fit the following mask. Drawn apart from its observation, it might contradict it."""
        transitions, states = self._transitions, self._transitions.states
        inputs, weight = self._mask_inputs(inputs, transitions.following), transitions.weight
        outputs = (inputs[:, :0], states.labels(transitions.following)[:, -1:], states.counts[-1:])
        known = transitions.following_weight[:, None]
        examples = Examples(inputs, transitions.fold, weight, known, *outputs)
        settings = Hyperparameters("Learning the allowed actions", _SMALL_HIDDEN, updates)
        self._masks = train(examples, settings, self._rng, self._device)

    def _predict_ending(self, member: int | None, inputs: Array) -> tuple[Array, Array]:
        """Return the log-odds of an ending before calibration, and the reward if it comes."""
        _, reward, _, (log_chances,) = self._endings.predict(member, inputs)
        return log_chances[:, 0, 1] - log_chances[:, 0, 0], reward[:, 0, 0]

    def _inputs(self, state: Array, action: Array, step: IntArray) -> Array:
        transitions, longest = self._transitions, self._transitions.longest
        columns = [transitions.states.features(state), transitions.actions.features(action)]
        if self.clock:
            marked = np.arange(longest) if longest <= SHORT_EPISODES else [longest - 1]
            columns += [4 * step[:, None] / longest - 2, step[:, None] == marked]
        return np.hstack(columns, dtype=np.float32)

    def _ending_inputs(self, inputs: Array, following: Array) -> Array:
        if not self._sees_following:
            return inputs
        return np.hstack([inputs, self._transitions.states.features(following)])

    def _mask_inputs(self, inputs: Array, following: Array) -> Array:
        states = self._transitions.states
        return np.hstack([inputs, states.features(following)[:, : -states.counts[-1]]])


def _draw(log_chances: Array, noise: Array) -> Array:
    """Return the index of the value that each row's standard normal noise selects."""
    edges = np.cumsum(np.exp(log_chances[:, :-1]), axis=1)
    return np.asarray((ndtr(noise)[:, None] > edges).sum(axis=1))


def _mixing(errors: Array, weight: FloatArray) -> Array:
    """Return the matrix that gives independent noise the correlations of the standardised errors."""
    errors = np.clip(errors, -_OUTLIER, _OUTLIER) * np.sqrt(weight[:, None])
    # The identity counts as one more row, so that the matrix has full rank.
    products = errors.T @ errors + np.eye(errors.shape[1])
    sizes = np.sqrt(np.diag(products))
    return np.linalg.cholesky(products / np.outer(sizes, sizes)).T


def _atoms(transitions: Transitions) -> list[tuple[int, float]]:
    """Return each real column that often lands on one exact value, such as no force, and that atom."""
    following, found = transitions.following[transitions.following_known], []
    for column in transitions.states.real:
        values, counts = np.unique(following[:, column], return_counts=True)
        if (values % 1).any() and counts.max() > max(_ATOM_SHARE * len(following), 1):
            found.append((column, float(values[counts.argmax()])))
    return found


def _walls(transitions: Transitions) -> tuple[Array, Array]:
    """Return where real columns are clipped.

    An extreme that many episodes reach is a wall, such as a top speed. Past any other, a rollout
    must be free to go, so that it is seen to leave the log. It is only kept finite.
    """
    states, real = transitions.states, transitions.states.real
    span, limits = (states.most - states.least)[real], []
    for extreme, outwards in ((states.least[real], -span), (states.most[real], span)):
        touches = np.abs(transitions.state[:, real] - extreme) <= _WALL_MARGIN * span
        # Where all episodes start says nothing of where they can go.
        touches[transitions.step == 0] = False
        episodes = np.array([len(np.unique(transitions.episode[rows])) for rows in touches.T])
        limits.append(np.where(episodes >= _WALL_EPISODES, extreme, extreme + outwards))
    return limits[0], limits[1]
