"""A target's value in the simulator, its held-out correction, and how much the log supports it."""

from collections.abc import Callable

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, ratio, totals
from opegym_evaluators.data import Estimand, cached
from opegym_evaluators.nuisance.simulator.fit import simulator_for
from opegym_evaluators.nuisance.simulator.refusals import require_simulator
from opegym_evaluators.nuisance.simulator.region import ExitTracker, Visits
from opegym_evaluators.nuisance.simulator.rollouts import rollout_count, simulate
from opegym_evaluators.nuisance.simulator.training import MEMBERS, Examples, Hyperparameters, train
from opegym_evaluators.results import BiasBound

_FOLLOWED_ROLLOUTS, _CHECKED_VISITS = 400, 6000
_VALUES = Hyperparameters("Learning the target's values", (64, 64), 80, members=1, batch=512)


class SimulatedValue:
    """The target's `rollouts`, each row's term of the `corrections`, and where they left the log.

    `leaving_share` is the discounted share of rollouts that leave the log's region, and
    `outside_share` that of the steps which come after. `outside_bias` is how far the value could
    move if those steps went otherwise.
    """

    def __init__(self, estimand: Estimand) -> None:
        require_simulator(estimand)
        self._estimand, self.fit = estimand, simulator_for(estimand)
        tracker = ExitTracker(self.fit.region, rollout_count(estimand), estimand.gamma)
        self.rollouts = rollouts = simulate(estimand, self.fit, tracker.see)
        self.improbable_share = tracker.improbable_share

        visits, followed = self._checked_visits()
        inside, neighbours = self.fit.region.locate(visits)
        tracker.mark(visits.select(~inside))
        lengths = rollouts.lengths[followed]
        left_at = np.minimum(tracker.exits(followed), lengths)
        spans = np.cumsum([0, *estimand.gamma ** np.arange(len(rollouts.to_go))])
        self.outside_share = float(1 - spans[left_at].sum() / spans[lengths].sum())
        left = left_at < lengths
        self.leaving_share = float((left * estimand.gamma**left_at).mean())
        self.outside_bias = self._bias_outside(followed[left], left_at[left], len(followed))

        occupancy = estimand.gamma ** visits.step.astype(np.float64)
        occupancy *= inside * spans[rollouts.lengths].mean() / occupancy.sum()
        self.corrections = self._corrections(visits, occupancy, neighbours)
        self.rollouts = rollouts.abridged()

    def _checked_visits(self) -> tuple[Visits, IntArray]:
        """Return a sample of the visits, and the rollouts that it follows. Neighbours are slow."""
        rng, rollouts = np.random.default_rng(self._estimand.options.seed), self.rollouts
        count, visits = len(rollouts.lengths), rollouts.visits
        share = max(_FOLLOWED_ROLLOUTS / count, _CHECKED_VISITS / len(visits.step))
        followed = rng.random(count) < share
        candidates = rng.permutation(np.flatnonzero(followed[visits.episode]))
        return visits.select(candidates[:_CHECKED_VISITS]), np.flatnonzero(followed)

    def _bias_outside(self, rollout: IntArray, step: IntArray, followed: int) -> BiasBound:
        """Return the bias if, past the region, rollouts earned the least or most that any did."""
        estimand, to_go = self._estimand, self.rollouts.to_go
        logged = estimand.log.reward.copy()
        for rows in reversed(list(estimand.log.rows_by_step(skip_last=True))):
            logged[rows] += estimand.gamma * logged[rows + 1]
        low, high = estimand.returns.remaining(step)
        # A declared reward that the log never shows may be waiting there.
        unseen = np.subtract(estimand.returns.rewards, estimand.data.summary.rewards)
        low = np.maximum(low, min(logged.min(), to_go.min()) + unseen[0])
        high = np.minimum(high, max(logged.max(), to_go.max()) + unseen[1])
        simulated, weight = to_go[step, rollout], estimand.gamma**step / followed
        below, above = np.maximum(simulated - low, 0), np.maximum(high - simulated, 0)
        return BiasBound(float(weight @ below), float(weight @ above))

    def _corrections(self, visits: Visits, occupancy: FloatArray, neighbours: IntArray) -> Array:
        """Return each row's term of Σ w · (r + γV(s′) − E[r̂ + γV(ŝ′)]).

        This is the correction of double reinforcement learning (Kallus and Uehara, 2020). For the
        marginal ratio w, each visit shares its `occupancy` among its `neighbours` in the log, by
        their sampling weights. V is taken at the visit's step, which may not be the row's.
        """
        fit, transitions, value = self.fit, self.fit.transitions, self._fit_values()
        visit, nth = np.nonzero(neighbours >= 0)
        rows, next_step = neighbours[visit, nth], visits.step[visit] + 1
        weight, ends = transitions.weight[rows], transitions.ends[rows]
        share = ratio(occupancy, totals(visit, weight, len(occupancy)))[visit]

        moved = transitions.following_known[rows] & ~ends
        following = np.where(moved[:, None], transitions.following[rows], transitions.state[rows])
        real = moved * value(following, next_step)
        simulated = sum(
            (1 - outcome.end_chance[rows]) * value(outcome.following[rows], next_step)
            for outcome in fit.held_out
        ) / len(fit.held_out)
        going_on = transitions.following_weight[rows] * ~transitions.at_horizon[rows]
        future = np.where(ends, weight, going_on) * (real - simulated)
        residuals = weight * fit.reward_residuals[rows] + self._estimand.gamma * future
        return totals(rows, share * residuals, len(transitions))

    def _fit_values(self) -> Callable[[Array, IntArray], FloatArray]:
        """Return the target's value function of the state and step, fitted on the rollouts."""
        rollouts, visits, steps = self.rollouts, self.rollouts.visits, len(self.rollouts.to_go)

        def inputs(state: Array, step: IntArray) -> Array:
            times = np.column_stack([4 * step / steps - 2, np.log((steps - step + 1) / steps) + 1])
            return np.hstack([self.fit.transitions.states.features(state), times], dtype=np.float32)

        to_go = rollouts.to_go[visits.step, visits.episode]
        fold, ones = visits.episode % len(rollouts.starts) % MEMBERS, np.ones(len(to_go))
        outputs = (to_go[:, None], np.empty((len(to_go), 0), dtype=np.int64), ())
        examples = Examples(inputs(visits.state, visits.step), fold, ones, ones[:, None], *outputs)
        rng = np.random.default_rng(self._estimand.options.seed)
        network = train(examples, _VALUES, rng, self.fit.device)

        def value(state: Array, step: IntArray) -> FloatArray:
            predicted = network.predict(0, inputs(state, step)).mean[:, 0, 0]
            return np.asarray(np.clip(predicted, to_go.min(), to_go.max()) * (step < steps))

        return value


@cached
def simulated_value(estimand: Estimand) -> SimulatedValue:
    """Return the target's rollouts in the log's simulator, and what the log says of them."""
    return SimulatedValue(estimand)
