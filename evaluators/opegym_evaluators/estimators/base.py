"""The protocol of an estimator, which the built-in methods and users' own follow alike."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.nuisance.nuisances import Nuisances
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.results import Check, Score


class Estimator(ABC):
    """A way to estimate a value. Give an instance of your subclass to `evaluate` as `method=`.

    Write `estimate`, and list its `premises`. opegym tests those, and makes the interval and the
    verdict. Units, weights, groups, guardrails and shards need no code of yours. An option of your
    own is an argument of your constructor. `check_estimator` tests the result.

    Attributes
    ----------
    premises : collection of Premise
        What the estimate rests on. Without one about confounding and one about overlap, no result
        is supported.
    name : str
        The result's `method`. By default it is the name of the class.
    doubly_robust : bool
        Whether a model of Q corrects errors in estimated propensities. If not, the interval of a
        result that rests on fitted ones reaches the estimate of "wdr".
    allows_for_drop_out : bool
        Whether the estimate holds when people leave because of their rewards, as it does under
        `Nuisances.ratio`. If not, opegym checks that they do not.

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
    allows_for_drop_out: bool = False

    #: The options of `evaluate` that it reads, besides those that all do. It never sees the others.
    options: Collection[str] = (
        *("propensity", "propensity_model", "q_model", "dropout_model"),
        *("q", "pool", "folds", "bandwidth"),
    )
    #: Whether its interval holds for a target that was trained on the log.
    allows_learned_target: bool = False
    #: Whether it models what the logger saw in secret, or rules that out by propensities of its own.
    allows_for_confounding: bool = False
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
