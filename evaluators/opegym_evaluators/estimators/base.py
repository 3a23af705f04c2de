"""The protocol that built-in and users' estimators follow alike: what one gets, and what it is."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, ratio
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.data import Batch, Dataset, Estimand, cached, count_visits, entries
from opegym_evaluators.data.estimand import Query
from opegym_evaluators.data.kernel import Kernel
from opegym_evaluators.data.visits import Folding, Visits
from opegym_evaluators.nuisance.censoring import Censoring, fit_censoring
from opegym_evaluators.nuisance.propensities import Propensities, fit_propensities
from opegym_evaluators.nuisance.q_functions import QFunction, fit_q_function
from opegym_evaluators.nuisance.rollout import roll_out
from opegym_evaluators.nuisance.weights import log_importance, plain_weights, step_ratios
from opegym_evaluators.options import History
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.results import Check, Estimate, Score


class Nuisances:
    """The target, and the models of the logger, of drop-out and of Q, as an `Estimator` gets them.

    Each method takes a `Batch` and returns a new array, with a number for each row. A model is fitted when it
    is first needed, and is shared by all the methods and targets of a call. No row is predicted by
    a regression that learned from its own unit.

    Attributes
    ----------
    gamma : float
        The discount.
    """

    def __init__(self, estimand: Estimand) -> None:
        self.estimand, self.gamma, self._query = estimand, estimand.gamma, estimand.query

    def __getstate__(self) -> dict[str, Any]:
        """Return the fitted models without the rows, which is all that a remote worker needs."""
        return {name: value for name, value in vars(self).items() if name != "estimand"}

    def target(self, batch: Batch) -> FloatArray:
        """Return the target's probability, or density, of each logged action."""
        return self._on(batch).target.taken.copy()

    def propensity(self, batch: Batch) -> FloatArray:
        """Return the logger's probability, or density, of each logged action."""
        return self.propensities.on_rows(self._on(batch).data).copy()

    def observed(self, batch: Batch) -> FloatArray:
        """Return 0 where a reward is pending or the episode dropped out, and elsewhere 1 / chance."""
        return np.ones(batch.steps) if self.censoring is None else self.censoring.weights(batch)

    def ratio(self, batch: Batch) -> FloatArray:
        """Return each step's own ratio: `target` / `propensity` · `observed`."""
        return step_ratios(self._on(batch), self.propensities, self.censoring)

    def cumulative_ratio(self, batch: Batch) -> FloatArray:
        """Return the product of an episode's ratios up to and including each step."""
        return plain_weights(log_importance(self._on(batch), self.propensities, self.censoring))

    def marginal_ratio(self, batch: Batch) -> FloatArray:
        """Return how much more often the target than the log has each (step, observation, action).

        It comes from the counted model, so it needs discrete observations that are the whole state.
        """
        visits, ratios = self._marginal_ratios
        return ratios[entries(batch, visits)]

    def q_and_v(self, batch: Batch) -> tuple[FloatArray, FloatArray]:
        """Return Q(o, a) of each logged action, and V(o), its mean over the target's actions."""
        q, v = self.q_function.on_rows(self._on(batch))
        return q.copy(), v.copy()

    @property
    def premises(self) -> set[Premise]:
        """Those on which the models that have been asked for rest, whether or not they are listed."""
        found = set()
        if "propensities" in vars(self) or self.has_q_alone:
            found |= {Premise.KNOWN_PROPENSITIES, Premise.OVERLAP}
        if "_marginal_ratios" in vars(self):
            found |= {Premise.NO_CONFOUNDING, Premise.OBSERVED_STATE, Premise.FIXED_LOGGER}
        return found

    @property
    def weighs_for_drop_out(self) -> bool:
        return vars(self).get("censoring") is not None

    @property
    def has_q(self) -> bool:
        return "q_function" in vars(self)

    @property
    def has_q_alone(self) -> bool:
        """Whether Q has been asked for, and no ratio that could correct it."""
        return self.has_q and vars(self).keys().isdisjoint({"propensities", "_marginal_ratios"})

    def with_kernel(self, kernel: Kernel) -> "Nuisances":
        """Return the same models, with the target's fixed dose spread by another kernel."""
        estimand = self.estimand
        return self.for_estimand(Estimand(estimand.data, estimand.policy, estimand.options, kernel))

    def for_estimand(self, estimand: Estimand) -> "Nuisances":
        """Return the same models, for a target that is much like this one."""
        other = Nuisances(estimand)
        vars(other).update(vars(self) | vars(other))
        return other

    @cached_property
    def propensities(self) -> Propensities:
        return fit_propensities(self.estimand)

    @cached_property
    def censoring(self) -> Censoring | None:
        data = self.estimand.data
        return fit_censoring(data, self.estimand.options) if data.is_censored else None

    @cached_property
    def q_function(self) -> QFunction:
        return fit_q_function(self.estimand)

    @cached_property
    def _marginal_ratios(self) -> tuple[Visits, FloatArray]:
        estimand, data = self.estimand, self.estimand.data.whole
        if not estimand.has_tables or estimand.target.policy.has_memory or data.is_censored:
            raise NotApplicableError(
                "Marginal ratios need discrete observations, a target without memory, and no "
                "drop-out or pending rewards. Cumulative ratios need none of these."
            )
        visits = count_visits(data, Folding(estimand.options.folds, estimand.options.seed))
        occupancy = np.zeros(len(visits.step))
        for step, stage in enumerate(roll_out(estimand, False).stages):
            now = visits.step == step
            discounted = stage.occupancy[0, visits.state[now], visits.action[now]]
            occupancy[now] = ratio(discounted, self.gamma**step)
        return visits, ratio(occupancy * data.analysed_episodes, visits.analysis_weight)

    def _on(self, batch: Batch) -> Estimand:
        if not isinstance(batch, Batch):
            raise OpegymError(f"nuisances take the batch itself; found {type(batch).__name__}.")
        if "estimand" in vars(self) and batch is self.estimand.data:
            return self.estimand
        return _estimand_on(batch, self._query)


@cached
def _estimand_on(batch: Batch, query: Query) -> Estimand:
    return query.on(batch)


class Estimator(ABC):
    """A way to estimate a value. Give an instance of your subclass to `evaluate` as `method=`.

    Write `estimate`, and list its `premises`. opegym tests those, and makes the interval and the
    verdict. Units, weights, groups, guardrails and shards need no code of yours. An option of your
    own is an argument of your constructor. `check_estimator` tests the result.

    Attributes
    ----------
    premises : collection of Premise
        What the estimate rests on, besides the premises of the models that it asks `Nuisances` for.
        Without one about confounding and one about overlap, no result is supported.
    name : str
        The result's `method`. By default it is the name of the class.
    doubly_robust : bool
        Whether Q and the ratios correct each other's errors. If not, the interval of a result that
        rests on a fitted model reaches the estimate of "wdr".

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> class PerDecision(opegym.Estimator):
    ...     premises = (opegym.Premise.KNOWN_PROPENSITIES, opegym.Premise.OVERLAP)
    ...
    ...     def estimate(self, data, nuisances):
    ...         def weighted_returns(batch):
    ...             weighted = nuisances.cumulative_ratio(batch) * batch.log.reward
    ...             return batch.discounted_sums(weighted, nuisances.gamma)
    ...
    ...         return data.mean(weighted_returns)
    >>> log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 2000, seed=0)
    >>> ours = opegym.evaluate(log, [0.4, 0.6], method=PerDecision())
    >>> built_in = opegym.evaluate(log, [0.4, 0.6], method="pdis")
    >>> ours.verdict, abs(ours.value - built_in.value) < 1e-9
    ('supported', True)
    """

    premises: Collection[Premise] = ()
    name: str = ""
    doubly_robust: bool = False

    #: The options of `evaluate` that it reads, besides those that all do. It never sees the others.
    options: Collection[str] = (
        *("propensity", "propensity_model", "q_model", "dropout_model"),
        *("q", "pool", "folds", "bandwidth"),
    )
    #: Whether it holds when people leave because of their rewards, without `Nuisances.observed`.
    allows_for_drop_out: bool = False
    #: Whether it leaves out the episodes that a recording cut. `Premise.OVERLAP` implies that.
    skips_unfinished: bool = False
    #: Whether its interval holds for a target that was trained on the log.
    allows_learned_target: bool = False
    #: Whether it models what the logger saw in secret, or rules that out by propensities of its own.
    allows_for_confounding: bool = False
    #: Whether it tests its errors against the past, the recorded propensities and the target's choices.
    tests_its_state: bool = False
    #: Whether it gives bounds of its own, so that there is nothing to bootstrap.
    gives_bounds: bool = False
    #: Whether it values another policy than the logger, and so must check confounding and overlap.
    off_policy: bool = True
    #: Whether it reads only the subsample of a log in shards.
    on_subsample: bool = False

    @abstractmethod
    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        """Return the value and its influence. Raise `NotApplicableError` for a log that does not suit."""

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterable[Check]:
        """Return any checks of its own. One that has not passed makes the result doubtful."""
        return ()

    def specialised(self, estimand: Estimand) -> "Estimator":
        """Return the estimator that applies, where that depends on the kind of log."""
        return self

    def restated(self, estimand: Estimand) -> Estimand:
        """Return the estimand as its weights, and so its checks, are to see it."""
        return estimand


@dataclass(frozen=True)
class Result:
    """An estimate, with the typed facts behind it that decisions read."""

    estimate: Estimate
    score: Score
    estimand: Estimand
    #: What to run again for the same result, and the `method` within it that ran, on this `history`.
    estimator: Estimator
    method: Estimator
    history: History = ()
    #: The options that the user set and that no method read.
    unread: frozenset[str] = frozenset()
    #: The other methods that `auto` tried.
    alternatives: tuple[Estimator, ...] = ()


def require_plain_episodes(data: Dataset, who: str, *, pending: bool = True) -> None:
    """Raise unless each episode is one unweighted draw, as a sequence of a learner's episodes is."""
    faults = {
        "unit=, since it takes each episode as a fresh draw given those before": (
            data.clusters.declared is not None
        ),
        "weight=, since it counts a learner's visits in the order that they came": data.is_weighted,
        "pending rewards, since it must have the reward of every visit": (
            not pending and data.summary.pending > 0
        ),
    }
    for fault, found in faults.items():
        if found:
            raise NotApplicableError(f"{who} cannot honour {fault}. 'wdr' can.")
