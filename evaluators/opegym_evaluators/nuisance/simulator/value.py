"""A target's value in the simulator, and how much of it the log supports."""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_evaluators.data import Estimand, cached
from opegym_evaluators.nuisance.simulator.correction import corrections
from opegym_evaluators.nuisance.simulator.exits import Watch
from opegym_evaluators.nuisance.simulator.fit import simulator_for
from opegym_evaluators.nuisance.simulator.refusals import require_simulator
from opegym_evaluators.nuisance.simulator.rollouts import Visits, rollout_count, simulate
from opegym_evaluators.results import BiasBound

_FOLLOWED_ROLLOUTS, _CHECKED_VISITS = 400, 6000


class SimulatedValue:
    """The target's `rollouts`, each episode's part of the `corrections`, and where they left the log.

    `leaving_share` is the discounted share of rollouts that leave the log's region, and
    `outside_share` that of the steps which come after. `outside_room` is how far the value could
    move if those steps went otherwise.
    """

    def __init__(self, estimand: Estimand) -> None:
        require_simulator(estimand)
        self._estimand, self.fit = estimand, simulator_for(estimand)
        region, count = self.fit.region, rollout_count(estimand)
        watch = Watch(region, count, estimand.gamma)
        self.rollouts = rollouts = simulate(estimand, self.fit.dynamics, watch.see)
        self.improbable_share = watch.improbable_share

        visits, followed = self._checked_visits()
        inside, neighbours = region.locate(visits.observation, visits.action, visits.step)
        watch.mark(visits.select(~inside))
        lengths = rollouts.lengths[followed]
        left_at = np.minimum(watch.exits(followed), lengths)
        spans = np.cumsum([0, *estimand.gamma ** np.arange(len(rollouts.to_go))])
        self.outside_share = float(1 - spans[left_at].sum() / spans[lengths].sum())
        left = left_at < lengths
        self.leaving_share = float((left * estimand.gamma**left_at).mean())
        self.outside_room = self._room(followed[left], left_at[left], len(followed))

        weight = estimand.gamma ** visits.step.astype(np.float64)
        weight *= inside * spans[rollouts.lengths].mean() / weight.sum()
        self.corrections = corrections(estimand, self.fit, rollouts, visits, weight, neighbours)
        self.rollouts = rollouts.abridged()

    def _checked_visits(self) -> tuple[Visits, IntArray]:
        """Finding neighbours is slow, so follow some of the rollouts, at some of their steps."""
        rng, rollouts = np.random.default_rng(self._estimand.options.seed), self.rollouts
        count, visits = len(rollouts.lengths), rollouts.visits
        share = max(_FOLLOWED_ROLLOUTS / count, _CHECKED_VISITS / len(visits.step))
        followed = rng.random(count) < share
        candidates = rng.permutation(np.flatnonzero(followed[visits.rollout]))
        return visits.select(candidates[:_CHECKED_VISITS]), np.flatnonzero(followed)

    def _room(self, rollout: IntArray, step: IntArray, followed: int) -> BiasBound:
        """Past the log's region, allow for the least and most that any episode went on to earn."""
        estimand, to_go = self._estimand, self.rollouts.to_go
        least, most = _logged_to_go(estimand)
        low, high = estimand.returns.remaining(step)
        # A declared reward that the log never shows may be waiting there.
        unseen = np.subtract(estimand.returns.rewards, estimand.data.summary.rewards)
        low = np.maximum(low, min(least, to_go.min()) + unseen[0])
        high = np.minimum(high, max(most, to_go.max()) + unseen[1])
        simulated, weight = to_go[step, rollout], estimand.gamma**step / followed
        below, above = np.maximum(simulated - low, 0), np.maximum(high - simulated, 0)
        return BiasBound(float(weight @ below), float(weight @ above))

    def start_terms(self, blocks: int) -> FloatArray:
        """Return the influence of each block's start states, and of their rollouts' noise."""
        by_start = self.rollouts.returns.mean(axis=0)
        block = self._estimand.data.clusters.blocks(blocks)[self.rollouts.starts]
        return totals(block, by_start - by_start.mean(), blocks) / len(by_start)


def _logged_to_go(estimand: Estimand) -> tuple[float, float]:
    log, to_go = estimand.log, estimand.log.reward.copy()
    for rows in reversed(list(log.rows_by_step(skip_last=True))):
        to_go[rows] += estimand.gamma * to_go[rows + 1]
    return float(to_go.min()), float(to_go.max())


@cached
def simulated_value(estimand: Estimand) -> SimulatedValue:
    return SimulatedValue(estimand)
