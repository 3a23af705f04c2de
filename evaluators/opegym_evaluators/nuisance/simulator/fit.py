"""The simulator of one log, fitted once for every target."""

from functools import cached_property

import numpy as np

from opegym_core.arrays import ratio
from opegym_core.data import spaces
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Batch, Estimand, cached, combine, common, indicator
from opegym_evaluators.nuisance.simulator.backtest import Backtest, backtest
from opegym_evaluators.nuisance.simulator.dynamics import SHORT_EPISODES, Dynamics
from opegym_evaluators.nuisance.simulator.held_out import HeldOut
from opegym_evaluators.nuisance.simulator.region import Region
from opegym_evaluators.nuisance.simulator.transitions import Transitions

_STEP_CLASSES, _ACTION_CLASSES = 8, 4
CLEAR_SCORE = 4.0
#: The step matters if it explains more than this share of an outcome's variance.
NEGLIGIBLE_STEP_EFFECT = 0.01


class SimulatorFit:
    """The `dynamics`, their forecasts of `held_out` steps, and the `region` where they hold.

    Unless `pool` says, the networks read the step if episodes are short, or if it proves to matter.
    """

    def __init__(self, data: Batch, pool: bool | None, seed: int, device: str) -> None:
        self.data, self.transitions, self.device = data, Transitions(data, seed), device
        self._fit_seed, self._region_seed, self._backtest_seed = np.random.SeedSequence(seed).spawn(
            3
        )
        self._learn(clock=self.transitions.longest <= SHORT_EPISODES if pool is None else not pool)
        if pool is None and self.step_effect > NEGLIGIBLE_STEP_EFFECT and not self.dynamics.clock:
            self._learn(clock=True)

    def _learn(self, clock: bool) -> None:
        rng = np.random.default_rng(self._fit_seed)
        self.dynamics = Dynamics(self.transitions, clock, rng, self.device)
        self.held_out = HeldOut(self.transitions, self.dynamics, rng)
        self.step_effect = _step_effect(self.data, self.transitions, self.held_out)

    @cached_property
    def region(self) -> Region:
        rng = np.random.default_rng(self._region_seed)
        return Region(self.transitions, self.dynamics.clock, rng, self.device)

    @cached_property
    def backtest(self) -> Backtest:
        """The logged episodes, replayed by members that did not learn from them."""
        rng = np.random.default_rng(self._backtest_seed)
        return backtest(self.transitions, self.dynamics, self.held_out, rng)


def _step_effect(data: Batch, transitions: Transitions, held_out: HeldOut) -> float:
    """Return the largest share of an outcome's variance that errors by step and action explain."""
    if data.info.action_space.counts is None:
        action = 1 * (transitions.action[:, 0] > np.median(transitions.action[:, 0]))
    else:
        action = common(spaces.to_index(data.info.action_space, data.log.action), _ACTION_CLASSES)
    stage = np.where(
        transitions.at_horizon,
        _STEP_CLASSES,
        transitions.step * _STEP_CLASSES // transitions.longest,
    )
    surprises, group = held_out.surprises(), combine(stage, action)
    explained = np.zeros(surprises.shape[1])
    for rows in (np.flatnonzero(group == each) for each in np.unique(group)):
        by_episode = indicator(transitions.episode[rows], data.episodes) @ surprises[rows]
        total = by_episode.sum(axis=0)
        clear = ratio(np.abs(total), np.linalg.norm(by_episode, axis=0)) > CLEAR_SCORE
        explained += clear * total**2 / len(rows)
    return float(explained.max()) / len(transitions)


@cached
def _fit_simulator(data: Batch, pool: bool | None, seed: int, device: str) -> SimulatorFit:
    return SimulatorFit(data, pool, seed, device)


def simulator_for(estimand: Estimand) -> SimulatorFit:
    """Return the fit that the user gave, or else the log's own."""
    options, given = estimand.options, estimand.options.fit
    if given is None:
        return _fit_simulator(estimand.data, options.pool, options.seed, options.device)
    if not isinstance(given, SimulatorFit):
        raise OpegymError(f"fit must come from fit_simulator(log); found {type(given).__name__}.")
    ours, theirs = estimand.log, given.data.log
    columns = ("lengths", "finished", "reward", "action", "observation")
    same_rows = all(np.array_equal(getattr(ours, x), getattr(theirs, x)) for x in columns)
    if not same_rows or estimand.data.horizon != given.data.horizon:
        raise OpegymError(
            "The simulator in fit= was learned from another log. Fit one on this log."
        )
    return given
