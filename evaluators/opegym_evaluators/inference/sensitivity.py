"""Three bounds on a value under confounding. Each is a lower bound on `sign` times the return.

Γ limits how far the logger's real odds of an action can be from the logged odds p / (1 − p).
Then p over the real probability lies between α = p + (1 − p)/Γ and β = p + (1 − p)Γ.
Episodes carry weights, so that the bootstrap needs no copies of the log.
"""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_evaluators.data import UNKNOWN, Estimand, cached, entries, logged_returns
from opegym_evaluators.nuisance.fitted_logger import Fitted
from opegym_evaluators.nuisance.propensities import (
    Counted,
    estimated_source,
    fit_propensities,
)
from opegym_evaluators.nuisance.support import (
    MOST_UNCOVERED_FOR_BOUNDS,
    avoided_share,
    untried_mass,
)
from opegym_evaluators.nuisance.weights import log_products, plain_weights
from opegym_evaluators.results import Interval

Bound = Callable[[float, int, FloatArray], float]
LARGEST_ODDS_RATIO = 1000.0


class Sensitivity:
    """An episode that ends stays in a state that pays 0, and any action may end one.

    Where the log stops showing what the target would meet, because an episode is unfinished or
    the logger never tried an action, the rest of the episode earns the least that it could.
    """

    def __init__(self, estimand: Estimand) -> None:
        self._estimand, self.log = estimand, estimand.log
        if self.log.info.action_space.counts is None:
            raise NotApplicableError(
                "Bounds need discrete actions. Record densities and use 'wpdis'."
            )
        self._logger = fit_propensities(estimand, estimated_source(estimand.data))
        self._sampling = estimand.data.weights
        self._taken = estimand.target.taken
        low, high = estimand.returns.rewards
        self._floor = {1: low, -1: -high}
        pending = False if self.log.pending is None else self.log.pending
        #: By sign. A reward that is pending may be the least that a step can pay.
        self._reward = {x: np.where(pending, self._floor[x], x * self.log.reward) for x in (1, -1)}
        self._worst = {1: estimand.returns.extremes[0], -1: -estimand.returns.extremes[1]}
        self._steps = estimand.returns.steps
        self._discount = estimand.gamma ** np.arange(self._steps + 1)
        self.cache: dict[Hashable, Any] = {}

    def bound(self, kind: str) -> Bound | None:
        """Return the bound of this kind. The persistent one needs the logger to try the target's actions."""
        if kind == "memoryless":
            return self.memoryless
        covered = avoided_share(self._estimand, self._logger) <= MOST_UNCOVERED_FOR_BOUNDS
        return self.persistent if covered else None

    def _counted(self, weight: FloatArray) -> Counted:
        """Return the logger's frequencies when the episodes have these weights."""
        assert isinstance(self._logger, Counted)
        visits = self._logger.visits
        entry = entries(self._estimand.data, visits)
        return Counted(visits, totals(entry, weight[self.log.episode], len(visits.rows)))

    def _propensities(self, weight: FloatArray) -> FloatArray:
        logger = self._counted(weight) if isinstance(self._logger, Counted) else self._logger
        return logger.on_rows(self._estimand.data)

    @cached_property
    def _by_step(self) -> dict[int, list[IntArray]]:
        """By sign: each step's rows, in order of reward."""
        edges = np.cumsum(np.bincount(self.log.step, minlength=self._steps))[:-1]
        orders = {sign: np.lexsort((x, self.log.step)) for sign, x in self._reward.items()}
        return {sign: np.split(order, edges) for sign, order in orders.items()}

    def assumption_free(self, odds_ratio: float, sign: int, weight: FloatArray) -> float:
        """Return the value if episodes that stray from the target earn the least from then on."""
        return float(weight @ self._until_straying[sign] / weight.sum())

    @cached_property
    def _until_straying(self) -> dict[int, FloatArray]:
        """By episode: what the target would have earned with it, and then the least that it could."""
        log = self.log
        agreeing = plain_weights(log_products(log, self._taken))
        straying = self._on_arrival(agreeing, np.ones(len(log))) - agreeing
        found = {}
        for sign, worst in self._worst.items():
            by_row = agreeing * self._reward[sign] + straying * worst[log.step]
            unfinished = ~log.finished * (self._discount * worst)[log.lengths]
            found[sign] = np.add.reduceat(self._discount[log.step] * by_row, log.first_rows)
            found[sign] += agreeing[log.last_rows] * unfinished
        return found

    def _on_arrival(self, weights: FloatArray, first: FloatArray) -> FloatArray:
        """Return each row's weight before its action."""
        before = np.roll(weights, 1)
        before[self.log.first_rows] = first
        return before

    @cached_property
    def _coverage(self) -> tuple[FloatArray, FloatArray]:
        """By row: the target's chance of the logged action, and of those that the logger never tries."""
        target, logger, untried = self._estimand.target, self._logger, np.zeros(self.log.steps)
        if not isinstance(target.policy, Policy):
            return self._taken, untried
        data = self._estimand.data
        if isinstance(logger, Fitted):
            untried = (target.probabilities * logger.avoided).sum(axis=1)
            return self._taken * (logger.on_rows(data) >= logger.never), untried
        return self._taken, untried_mass(self._estimand, self._counted(self._sampling))

    def _weights(
        self, factor: float, p: FloatArray, weight: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each row's weight if the odds against its action are `factor` times the logged ones.

        Also return, by step, the weight that has ended and the weight that the log has lost.
        """
        log, (taken, untried) = self.log, self._coverage
        rows = plain_weights(log_products(log, taken * (1 + (1 / p - 1) * factor)))
        rows *= weight[log.episode]
        last, size = rows[log.last_rows], self._steps + 1
        ended, lost = (totals(log.lengths, last * x, size) for x in (log.finished, ~log.finished))
        lost += totals(log.step, self._on_arrival(rows, weight) * untried, size)
        return rows, np.cumsum(ended)[:-1], np.cumsum(lost)[:-1]

    def persistent(self, odds_ratio: float, sign: int, weight: FloatArray) -> float:
        """Return the least weighted mean of each step's reward, whatever the confounder remembers."""
        p = self._propensities(weight)
        extremes = (self._weights(factor, p, weight) for factor in (1 / odds_ratio, odds_ratio))
        least, most = (np.concatenate([*weights, [0]]) for weights in extremes)
        means = np.empty(self._steps)
        for steps, places, reward in self._in_order_of_reward(sign):
            low, high = least[places], most[places]
            # The lowest rewards get their highest weights, up to the best cut.
            mass = low.sum(axis=1, keepdims=True) + np.cumsum(high - low, axis=1)
            earned = np.vecdot(low, reward)[:, None] + np.cumsum((high - low) * reward, axis=1)
            lowest = ratio(earned, mass).min(axis=1, where=mass > 0, initial=np.inf)
            means[steps] = np.where(np.isfinite(lowest), lowest, reward[:, 0])
        return float(self._discount[:-1] @ means)

    @cached
    def _in_order_of_reward(self, sign: int) -> list[tuple[IntArray, IntArray, FloatArray]]:
        """Return steps that have about as many rows, and by (step, rank) their weights' places and rewards.

        The places are among all that `_weights` returns, and one past them pads the shorter steps.
        """
        each, floor = np.arange(self._steps), self._floor[sign]
        if_lost = np.where(each > 0, min(floor, 0), floor)
        reward = np.concatenate([self._reward[sign], 0 * each, if_lost, [0]])
        step = np.concatenate([self.log.step, each, each])
        # The lost weight comes first, since its reward also serves a step with no weight at all.
        order = np.lexsort((reward[:-1], np.arange(len(step)) < len(step) - len(each), step))
        sizes = np.bincount(step)
        firsts, size_class, found = sizes.cumsum() - sizes, np.ceil(np.log2(sizes)), []
        for steps in (each[size_class == x] for x in np.unique(size_class)):
            rank = np.arange(sizes[steps].max())
            places = order.take(firsts[steps, None] + rank, mode="clip")
            places[rank >= sizes[steps, None]] = len(step)
            found.append((steps, places, reward[places]))
        return found

    def memoryless(self, odds_ratio: float, sign: int, weight: FloatArray) -> float:
        """Return the robust backward recursion's value, for a confounder drawn afresh at each step."""
        estimand, log = self._estimand, self.log
        cells, tables = estimand.data.cells, estimand.target.tables
        if tables.has_memory:
            raise NotApplicableError(
                "The memoryless bound needs a target without memory. Use the persistent one."
            )
        size = cells.states * cells.actions
        limits.check_table("The memoryless bound", size * self._steps, "Use the persistent one.")
        space = log.info.observation_space
        all_states = log.info.observations_declared and cells.states == spaces.size(space)
        value = np.zeros(cells.states + 1)
        for step in reversed(range(self._steps)):
            rows = self._by_step[sign][step]
            worst_state = value[:-1].min() if all_states else self._worst[sign][step + 1]
            ahead = np.where(
                cells.outcome[rows] == UNKNOWN, worst_state, value[cells.outcome[rows]]
            )
            y = self._reward[sign][rows] + estimand.gamma * ahead
            row_weight, share = weight[log.episode[rows]], 1 / (1 + odds_ratio)
            mass, mean, tail = _lower_tails(cells.pair[rows], y, row_weight, size, share)
            by_state = mass.reshape(cells.states, -1)
            p = ratio(by_state, by_state.sum(axis=1, keepdims=True)).ravel()
            alpha = p + (1 - p) / odds_ratio
            worst = self._floor[sign] + estimand.gamma * min(worst_state, 0)
            q = np.where(mass > 0, alpha * mean + (1 - alpha) * tail, worst).reshape(by_state.shape)
            value[:-1] = (tables.at(step).probabilities[0] * q).sum(axis=1)
        return float(np.average(value[cells.state[log.first_rows]], weights=weight))

    def episode_shares(self, kind: str) -> FloatArray:
        """Return Σw² / (Σw)² over each step's rows: the share of a bound that one episode carries."""
        log, steps = self.log, self._steps
        if kind == "persistent":
            rows, ended, lost = self._weights(1, self._propensities(self._sampling), self._sampling)
            total = totals(log.step, rows, steps) + ended + lost
            return totals(log.step, ratio(rows, total[log.step]) ** 2, steps)
        shares = np.zeros(steps)
        if kind == "memoryless":
            cells, tables = self._estimand.data.cells, self._estimand.target.tables
            mass = totals(
                cells.state[log.first_rows], self._sampling / self._sampling.sum(), cells.states
            )
            for step, in_step in enumerate(self._by_step[1]):
                pair, outcome = cells.pair[in_step], cells.outcome[in_step]
                occupancy = (mass[:, None] * tables.at(step).probabilities[0]).ravel()
                weight, known = self._sampling[log.episode[in_step]], outcome != UNKNOWN
                rows = occupancy[pair] * weight / totals(pair, weight, 0)[pair]
                shares[step] = rows @ rows
                mass = totals(outcome[known], rows[known], cells.states + 1)[:-1]
        return shares

    def both_ends(
        self, bound: Bound, odds_ratio: float, counts: IntArray | None = None
    ) -> Interval:
        weight = self._sampling * (1 if counts is None else counts)
        return Interval(bound(odds_ratio, 1, weight), -bound(odds_ratio, -1, weight))

    def breakdown(self, bound: Bound, sign: int = 1, precision: float = 1e-4) -> float:
        """Return the least Γ at which the bound reaches the logger's mean return; inf past 1,000."""
        from scipy.optimize import brentq

        logged = sign * logged_returns(self._estimand.data, self._estimand.gamma)[0]

        def lead(log_odds: float) -> float:
            return bound(float(np.exp(log_odds)), sign, self._sampling) - logged

        if lead(0.0) <= 0:
            return 1.0
        largest = float(np.log(LARGEST_ODDS_RATIO))
        if lead(largest) > 0:
            return np.inf
        return float(np.exp(brentq(lead, 0, largest, xtol=precision)))


def _lower_tails(
    cell: IntArray, y: FloatArray, weight: FloatArray, size: int, share: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each cell's mass, mean, and mean over its lowest `share`, splitting the boundary atom."""
    order = np.lexsort((y, cell))
    cell, y, weight = cell[order], y[order], weight[order]
    mass = totals(cell, weight, size)
    before = np.cumsum(weight) - weight - (np.cumsum(mass) - mass)[cell]
    in_tail = np.clip(share * mass[cell] - before, 0, weight)
    mean = ratio(totals(cell, weight * y, size), mass)
    return mass, mean, ratio(totals(cell, in_tail * y, size), share * mass)
