"""Three bounds on a value under confounding. Each is a lower bound on `sign` times the return.

Γ limits how far the logger's real odds of an action can be from the logged odds p / (1 − p).
Then p over the real probability lies between α = p + (1 − p)/Γ and β = p + (1 − p)Γ.
Episodes carry weights, so that the bootstrap needs no copies of the log.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.fits.propensities import Counted, estimated_source, fit_propensities
from opegym_evaluators.fits.support import MOST_UNCOVERED_FOR_BOUNDS, uncovered_share
from opegym_evaluators.fits.weights import log_products, plain_weights
from opegym_evaluators.results import Interval
from opegym_evaluators.sample import UNKNOWN, Question, entries

Bound = Callable[[float, int, FloatArray], float]
LARGEST_ODDS_RATIO = 1000.0


class Sensitivity:
    """The finished episodes of a log. One that ends early stays in a state that pays 0."""

    def __init__(self, question: Question) -> None:
        whole, finished = question.log, question.log.finished
        self._question = question
        self._logger = fit_propensities(question, estimated_source(question.sample))
        self._rows = slice(None) if finished.all() else finished[whole.episode]
        self.log = whole if finished.all() else whole[finished]
        self.ones = np.ones(len(self.log))
        self._taken = question.target.taken[self._rows]
        low, high = question.returns.rewards
        early = question.sample.ends_early
        self._floor = {1: min(low, 0) if early else low, -1: min(-high, 0) if early else -high}
        self._steps = question.returns.steps
        self._discount = question.gamma ** np.arange(self._steps)

    def bound(self, kind: str) -> Bound | None:
        """Return the bound of this kind. The persistent one needs the logger to try the target's actions."""
        if kind == "memoryless":
            return self.memoryless
        covered = uncovered_share(self._question, self._logger) <= MOST_UNCOVERED_FOR_BOUNDS
        return self.persistent if covered else None

    def _propensities(self, weight: FloatArray) -> FloatArray:
        logger, sample = self._logger, self._question.sample
        if isinstance(logger, Counted):
            entry = entries(sample, logger.visits)[self._rows]
            logger = Counted(
                logger.visits, totals(entry, weight[self.log.episode], len(logger.counts))
            )
        return logger.on_rows(sample)[self._rows]

    @cached_property
    def _by_step(self) -> list[IntArray]:
        """Each step's rows, in order of reward."""
        order = np.lexsort((self.log.reward, self.log.step))
        return np.split(order, np.cumsum(np.bincount(self.log.step, minlength=self._steps))[:-1])

    def assumption_free(self, odds_ratio: float, sign: int, weight: FloatArray) -> float:
        """Episodes that stray from the target could have earned anything from then on."""
        earned, strayed = self._agreement
        return float(weight @ (sign * earned + strayed * self._floor[sign]) / weight.sum())

    @cached_property
    def _agreement(self) -> tuple[FloatArray, FloatArray]:
        """By episode: what the target would have earned with it, and the discounted steps apart."""
        log = self.log
        agreeing = plain_weights(log_products(log, self._taken))
        discounted = agreeing * self._discount[log.step]
        left = np.cumsum(self._discount[::-1])[::-1]
        after_end = agreeing[log.last_rows] * np.append(left, 0)[log.lengths]
        earned = np.add.reduceat(discounted * log.reward, log.first_rows)
        together = np.add.reduceat(discounted, log.first_rows)
        return earned, left[0] - together - after_end

    def persistent(self, odds_ratio: float, sign: int, weight: FloatArray) -> float:
        """The least weighted mean of each step's reward, whatever the confounder remembers."""
        log, p = self.log, self._propensities(weight)
        lows, highs = (
            plain_weights(log_products(log, self._taken * (1 + (1 / p - 1) * factor)))
            * weight[log.episode]
            for factor in (1 / odds_ratio, odds_ratio)
        )
        ended = [
            np.cumsum(totals(log.lengths, w[log.last_rows], self._steps + 1)) for w in (lows, highs)
        ]
        total = 0.0
        for step, by_reward in enumerate(self._by_step):
            rows = by_reward[::sign]
            reward = sign * log.reward[rows]
            place = int(np.searchsorted(reward, 0))
            low, high = (
                np.insert(w[rows], place, done[step])
                for w, done in zip((lows, highs), ended, strict=True)
            )
            reward = np.insert(reward, place, 0)
            # The lowest rewards get their highest weights, up to the best cut.
            mass = low.sum() + np.cumsum(high - low)
            earned = low @ reward + np.cumsum((high - low) * reward)
            means = earned[mass > 0] / mass[mass > 0]
            total += self._discount[step] * (means.min() if len(means) else self._floor[sign])
        return float(total)

    def memoryless(self, odds_ratio: float, sign: int, weight: FloatArray) -> float:
        """Robust backward recursion, valid only if the confounder is drawn afresh at each step."""
        question, log = self._question, self.log
        cells, tables = question.sample.cells, question.target.tables
        if tables.has_memory:
            raise NotApplicableError(
                "The memoryless bound needs a target without memory. Use the persistent one."
            )
        size = cells.states * cells.actions
        limits.check_table("The memoryless bound", size * self._steps, "Use the persistent one.")
        pair, outcome = cells.pair[self._rows], cells.outcome[self._rows]
        value = np.zeros(cells.states + 1)
        for step in reversed(range(self._steps)):
            rows = self._by_step[step]
            ahead = np.where(outcome[rows] == UNKNOWN, 0, value[outcome[rows]])
            y = sign * log.reward[rows] + question.gamma * ahead
            row_weight, share = weight[log.episode[rows]], 1 / (1 + odds_ratio)
            mass, mean, tail = _lower_tails(pair[rows], y, row_weight, size, share)
            by_state = mass.reshape(cells.states, -1)
            p = ratio(by_state, by_state.sum(axis=1, keepdims=True)).ravel()
            alpha = p + (1 - p) / odds_ratio
            worst = self._floor[sign] * self._discount[: self._steps - step].sum()
            if cells.states == spaces.size(log.info.observation_space):
                reachable = value if question.sample.ends_early else value[:-1]
                worst = self._floor[sign] + question.gamma * reachable.min()
            q = np.where(mass > 0, alpha * mean + (1 - alpha) * tail, worst).reshape(by_state.shape)
            value[:-1] = (tables.at(step).probabilities[0] * q).sum(axis=1)
        return float(np.average(value[cells.state[self._rows][log.first_rows]], weights=weight))

    def both_ends(
        self, bound: Bound, odds_ratio: float, weight: FloatArray | None = None
    ) -> Interval:
        weight = self.ones if weight is None else weight
        return Interval(bound(odds_ratio, 1, weight), -bound(odds_ratio, -1, weight))

    def breakdown(self, bound: Bound, sign: int = 1, precision: float = 1e-4) -> float:
        """Return the least Γ at which the bound reaches the logger's mean return; inf past 1,000."""
        from scipy.optimize import brentq

        logged = sign * float(self.log.returns(self._question.gamma).mean())

        def lead(log_odds: float) -> float:
            return bound(float(np.exp(log_odds)), sign, self.ones) - logged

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
