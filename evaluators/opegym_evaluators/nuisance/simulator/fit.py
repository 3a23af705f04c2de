"""The simulator of one log, fitted once for every target, and its errors on held-out rows."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import OpegymError
from opegym_evaluators.data import (
    CLASSES,
    Batch,
    Estimand,
    cached,
    combine,
    common,
    indicator,
    mean_and_influence,
)
from opegym_evaluators.nuisance.own_models import OwnModel
from opegym_evaluators.nuisance.simulator.dynamics import SHORT_EPISODES, Dynamics
from opegym_evaluators.nuisance.simulator.refusals import require_learnable
from opegym_evaluators.nuisance.simulator.region import Region
from opegym_evaluators.nuisance.simulator.transitions import Transitions, arrived
from opegym_evaluators.options import Options

_STEP_CLASSES = 8
_PAIRS = 2
_JUMP_SHARE = 0.1  # Of the steps.
_LONGEST_REPLAY = 10
_TOLERABLE_NOISE = 0.01  # Of a feature's variance, over a replay.
_ROWS = ("lengths", "finished", "reward", "action", "observation")
_DECLARATIONS = ("pending", "action_mask", "unit", "weight")
_CLEAR_SCORE = 4.0
TOLERABLE_GAP = 0.1  # Of the logged returns' standard deviation, and of the logged endings.
#: The step matters if it explains more than this share of an outcome's variance.
NEGLIGIBLE_STEP_EFFECT = 0.01


class Backtest(NamedTuple):
    """For each episode, its known rewards and whether it ended of itself, as logged and replayed."""

    logged_returns: FloatArray
    replayed_returns: FloatArray
    logged_endings: FloatArray
    predicted_endings: FloatArray  # The sum of each step's chance, from its logged state.


class SimulatorFit:
    """The `dynamics`, their predictions of `held_out` rows, and the `region` where they hold.

    Unless `pool` says, the networks read the step if episodes are short, or if it proves to matter.
    """

    def __init__(self, data: Batch, options: Options) -> None:
        require_learnable(data)
        pool, seed = options.pool, options.seed
        self.data, self.transitions, self.device = data, Transitions(data, options), options.device
        self._fit_seed, self._region_seed, self._replay_seed = np.random.SeedSequence(seed).spawn(3)
        clock = self.transitions.longest <= SHORT_EPISODES if pool is None else not pool
        self._learn(clock, blind=False)
        # The state that marks an ending, such as perfect rest, may be too fine to simulate.
        ends = self.transitions.ends
        gaps = totals(self.transitions.episode, self._end_chance - ends, len(data.log))
        blind = abs(clear_gap(data, gaps)) > TOLERABLE_GAP * ends.sum() / len(data.log)
        timed = clock or (pool is None and self.step_effect > NEGLIGIBLE_STEP_EFFECT)
        if blind or timed != clock:
            self._learn(timed, blind)

    def _learn(self, clock: bool, blind: bool) -> None:
        transitions, rng = self.transitions, np.random.default_rng(self._fit_seed)
        self.dynamics = Dynamics(transitions, clock, blind, rng, self.device)
        rows = np.arange(len(transitions))
        noise = rng.standard_normal((_PAIRS, len(rows), self.dynamics.noise_width))
        # Antithetic draws, so that their mean has little noise.
        self.held_out = [
            self.dynamics.held_out(rows, transitions.state, x) for y in noise for x in (y, -y)
        ]
        self._end_chance = np.mean([each.end_chance for each in self.held_out], axis=0)
        residuals = transitions.reward - np.mean([x.mean_reward for x in self.held_out], axis=0)
        self.reward_residuals: FloatArray = residuals * arrived(self.data.log)
        self.step_effect = self._step_effect()

    @cached_property
    def region(self) -> Region:
        rng = np.random.default_rng(self._region_seed)
        return Region(self.transitions, self.dynamics.clock, rng, self.device)

    def residuals(self) -> Array:
        """Return the held-out errors in the reward, ending and following state, and 0 where unknown.

        Each is in units of its outcome's own standard deviation.
        """
        transitions, features = self.transitions, self.transitions.states.features
        moved = (transitions.following_known & ~transitions.ends)[:, None]
        following = features(np.where(moved, transitions.following, transitions.state))
        predicted = sum(features(each.following) for each in self.held_out) / len(self.held_out)
        moves, change = (following - predicted) * moved, following - features(transitions.state)
        errors = np.column_stack(
            [self.reward_residuals, transitions.ends - self._end_chance, moves]
        )
        of_moves = np.minimum(change.std(axis=0), following.std(axis=0))
        return ratio(
            errors, np.hstack([transitions.reward.std(), transitions.ends.std(), of_moves])
        )

    @cached_property
    def backtest(self) -> Backtest:
        """The logged episodes, replayed by members that did not learn from them.

        The replay goes back to the logged state every few steps. Logged actions answer the real
        noise and not the simulator's, so a longer replay would fail even a perfect simulator.
        """
        transitions, rng = self.transitions, np.random.default_rng(self._replay_seed)
        first, second = (transitions.states.features(each.following) for each in self.held_out[:2])
        noise_share = np.square(first - second).mean(axis=0) / 4 / first.var(axis=0).clip(1e-12)
        period = int(np.clip(_TOLERABLE_NOISE / max(noise_share.max(), 1e-12), 1, _LONGEST_REPLAY))
        state, reward = transitions.state.copy(), np.empty(len(transitions))
        goes_on, known = np.roll(transitions.step, -1) > 0, arrived(self.data.log)
        for phase in range(period):
            rows = np.flatnonzero(transitions.step % period == phase)
            noise = rng.standard_normal((len(rows), self.dynamics.noise_width))
            outcome = self.dynamics.held_out(rows, state[rows], noise)
            reward[rows] = outcome.reward(transitions.ends[rows])
            state[rows[goes_on[rows]] + 1] = outcome.following[goes_on[rows]]
        by_row = (known * transitions.reward, known * reward, transitions.ends, self._end_chance)
        return Backtest(*(totals(transitions.episode, x, len(self.data.log)) for x in by_row))

    def _step_effect(self) -> float:
        """Return the largest share of an outcome's variance that errors by step and action explain."""
        transitions, actions = self.transitions, self.data.info.action_space
        if actions.counts is None:
            action = 1 * (transitions.action[:, 0] > np.median(transitions.action[:, 0]))
        else:
            action = common(spaces.to_index(actions, self.data.log.action), CLASSES)
        stage = transitions.step * _STEP_CLASSES // transitions.longest
        group = combine(np.where(transitions.at_horizon, _STEP_CLASSES, stage), action)
        residuals = self.residuals()
        residuals[:, 2:] = without_jumps(residuals[:, 2:])
        residuals *= transitions.weight[:, None]
        explained = np.zeros(residuals.shape[1])
        for rows in (np.flatnonzero(group == each) for each in np.unique(group)):
            cluster = transitions.cluster[rows]
            by_cluster = indicator(cluster, cluster.max() + 1) @ residuals[rows]
            total = by_cluster.sum(axis=0)
            clear = ratio(np.abs(total), np.linalg.norm(by_cluster, axis=0)) > _CLEAR_SCORE
            explained += clear * total**2 / transitions.weight[rows].sum()
        return float(explained.max() / transitions.weight.sum())


def clear_gap(data: Batch, gaps: FloatArray) -> float:
    """Return the episodes' mean gap, or 0 if chance explains it."""
    sums = data.clusters.sums
    mean, influence = mean_and_influence(sums(data.weights * gaps), sums(data.weights))
    return mean if abs(mean) > _CLEAR_SCORE * np.linalg.norm(influence) else 0.0


def without_jumps(residuals: Array) -> Array:
    """Return the residuals, with each column's largest cut down to the size of the rest."""
    limit = np.quantile(np.abs(residuals), 1 - _JUMP_SHARE, axis=0)
    return np.asarray(np.clip(residuals, -limit, limit))


@cached
def _fit(data: Batch, pool: bool | None, seed: int, device: str, own: OwnModel) -> SimulatorFit:
    return SimulatorFit(data, Options(pool=pool, seed=seed, device=device, dropout_model=own.value))


def simulator_for(estimand: Estimand) -> SimulatorFit:
    """Return the fit that the user gave, or else the log's own."""
    options, given = estimand.options, estimand.options.fit
    if given is None:
        own = OwnModel(options, "dropout_model")
        return _fit(estimand.data, options.pool, options.seed, options.device, own)
    if not isinstance(given, SimulatorFit):
        raise OpegymError(f"fit must come from fit_simulator(log); found {type(given).__name__}.")
    ours, theirs = estimand.log, given.data.log
    same = all(np.array_equal(getattr(ours, x), getattr(theirs, x)) for x in _ROWS + _DECLARATIONS)
    if not same or estimand.data.horizon != given.data.horizon:
        raise OpegymError(
            "The simulator in fit= was learned from another log. Fit one on this log."
        )
    return given
