"""Which methods are valid for a log. This is all of `auto`'s judgement, and only it names a method.

False propensities are already set aside, and steps are pooled only where they agree. Each method's
own checks then say whether the log covers the target.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

from opegym_core.data.spaces import Product, is_finite
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import CLEARLY, HINT, Estimand
from opegym_evaluators.data.history import recalling
from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.estimators.drl import require_no_memory
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.estimators.recalling import Recalling
from opegym_evaluators.inference.certified import pointwise_work
from opegym_evaluators.nuisance.latent.readings import moves_smoothly, state_is_continuous
from opegym_evaluators.nuisance.latent.value import latent_fit_for
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.nuisance.regression.items import has_many_described_items
from opegym_evaluators.nuisance.simulator.fit import SimulatorFit
from opegym_evaluators.nuisance.simulator.refusals import require_simulator
from opegym_evaluators.premises.drift import logger_adapts
from opegym_evaluators.premises.hidden_state import acts_late, check_hidden_state
from opegym_evaluators.premises.overlap import weights_fail, weights_in_hand
from opegym_evaluators.premises.private_information import (
    check_habit,
    check_private_information,
    has_memory_of_its_own,
    logger_remembers,
)
from opegym_evaluators.premises.regressor import check_basis
from opegym_evaluators.premises.td_errors import foreseen

_QUICK_FIT = 500_000  # Steps.
_MOST_PROXY_OBSERVATIONS = 40
_LONGEST_WITH_FEATURES = 100  # Longer episodes with features are seldom those of a few states.
_MOST_FQE_ACTIONS = 50  # Its cost grows with their cube.
_FEW_STEPS, _EVEN_WEIGHTS = 3, 0.1
_CHEAP_CERTIFICATE = 1e8

#: What a policy for the log can be planned on: a table of counts, one whose rows count for their
#: inverse propensities, a hidden state, or features.
State = Literal["counted", "weighted", "hidden", "features"]


class Diagnosis:
    """What the checks that need no estimate say of a log. Each is made only if a row asks."""

    def __init__(self, estimand: Estimand) -> None:
        self.estimand, self.data, self.options = estimand, estimand.data, estimand.options
        self.one_step = self.data.longest == 1
        self.slates = self.one_step and self.data.log.slot_propensity is not None
        self.features = not estimand.has_tables or self.data.sparse

    @property
    def adapts(self) -> bool:
        return logger_adapts(self.data)

    @property
    def recorded(self) -> bool:
        return has_true_propensities(self.data)

    @property
    def hidden_state(self) -> str:
        return check_hidden_state(self.data).outcome

    @property
    def hidden_state_p(self) -> float:
        statistic = check_hidden_state(self.data).statistic
        return 1.0 if statistic is None else statistic

    @property
    def saw_more(self) -> bool:
        return check_private_information(self.data).outcome == "failed"

    @property
    def clean(self) -> bool:
        return self.hidden_state != "failed" and not self.saw_more

    @property
    def near_miss(self) -> bool:
        """One clean log in a hundred fails the test for hidden state, but not badly."""
        return self.hidden_state_p >= CLEARLY and not self.saw_more

    @property
    def weights_suffice(self) -> bool:
        """Whether true weights are so even, or episodes so short, that a model's premise buys little."""
        if self.one_step or not self.recorded or not self.data.whole.summary.finished:
            return False
        size = weights_in_hand(self.estimand).effective_sample_size
        return self.data.longest <= _FEW_STEPS or size >= _EVEN_WEIGHTS * self.data.episodes

    @property
    def has_own_q(self) -> bool:
        return self.options.q_model is not None or self.options.q is not None

    @property
    def logger_has_memory(self) -> bool:
        """Whether it remembers, unless that is a mere habit on a state that is plainly no few labels."""
        if not has_memory_of_its_own(self.data):
            return False
        return check_habit(self.data).outcome != "passed" or not moves_smoothly(self.data)

    @property
    def weights_serve(self) -> bool:
        """Whether the log or the user gives weights, and enough episodes carry them."""
        given = self.recorded or not self.options.given.isdisjoint(
            {"propensity", "propensity_model"}
        )
        return given and not weights_fail(self.estimand)

    @property
    def stabilises(self) -> bool:
        """Whether a learner's weights on one step with features are left for us to tame."""
        suits = self.one_step and not self.estimand.has_tables and self.options.clip is None
        return suits and self.recorded and self.adapts

    @cached_property
    def basis_fails(self) -> bool:
        try:
            require_no_memory(self.estimand, "drl")
            return any(x.outcome == "failed" for x in check_basis(self.estimand))
        except NotApplicableError:
            return True

    @cached_property
    def simulator_refusal(self) -> str:
        try:
            require_simulator(self.estimand)
        except NotApplicableError as refusal:
            return str(refusal).rstrip(".")
        return ""

    @property
    def hints_at_a_state(self) -> bool:
        """With features, a logger's memory can be too faint to see where the state's effect is not."""
        if not self.features:
            return self.hidden_state_p < HINT or logger_remembers(self.data)
        fits = is_finite(self.data.info.action_space) and not self.basis_fails
        if not fits or self.data.longest > _LONGEST_WITH_FEATURES or self.weights_serve:
            return False
        return foreseen(self.estimand).past.matters and not moves_smoothly(self.data)

    @cached_property
    def fit_finds_a_state(self) -> bool:
        """A logger that seems to remember may only have habits, which the hidden-state model allows."""
        if self.data.steps > _QUICK_FIT or self.data.longest < 3 or self.recorded:
            return False
        if not self.hints_at_a_state:
            return False
        try:
            fit = latent_fit_for(self.estimand)
        except NotApplicableError:
            return False
        # A poor fit spends its states on a learner's runs of actions, or on late effects.
        misleads = self.adapts or self.features
        return fit.structure.logger_sees_state and (fit.choice.is_adequate or not misleads)

    @property
    def may_hide_a_state(self) -> bool:
        """Whether the past matters, and the features may be emissions of a few states."""
        if not is_finite(self.data.info.action_space):
            return False
        if not (suspect := self.logger_has_memory or self.basis_fails or self.fit_finds_a_state):
            found = foreseen(self.estimand).past
            suspect = found.matters and (found.signal != "action" or logger_remembers(self.data))
        return suspect and not state_is_continuous(self.data)

    def suits(self, name: str) -> bool:
        """Return whether a method that a row lists is worth trying on this log."""
        data, info = self.data, self.data.info
        if name in ("model", "adaptive") or (name == "drl" and not self.features):
            return (name == "adaptive") == (self.adapts or self.options.learned)
        if name in ("decoupled", "proximal-history"):
            has_parts = isinstance(info.observation_space, Product)
            small = data.numbering.states <= _MOST_PROXY_OBSERVATIONS
            return (name == "decoupled") == has_parts and small and not self.adapts
        if name == "simulator":
            return self.basis_fails and not self.simulator_refusal
        if name == "latent" and self.features and not self.one_step and not self.may_hide_a_state:
            return False
        if name in ("latent", "fqe") and self.features:
            few_actions = math.prod(info.action_space.counts or ()) <= _MOST_FQE_ACTIONS
            short = data.longest <= _LONGEST_WITH_FEATURES and data.steps <= _QUICK_FIT
            return (few_actions or not self.one_step) and (short or name == "fqe")
        return name != "certified" or pointwise_work(self.estimand) <= _CHEAP_CERTIFICATE


class Row(NamedTuple):
    applies: Callable[[Diagnosis], bool]
    reason: str
    state: State
    methods: str  # Likeliest to be precise first.
    fallbacks: str = ""  # Tried in turn while nothing is supported.
    #: Whether the last fallback is shown if nothing is supported. Otherwise the first method is.
    shows_last: bool = False
    #: A method whose interval goes into the diagnostics of the first one's result.
    beside: str = ""


_FEATURES = "The log or the target does not fit in a table of counts"
_SEVERAL = f"{_FEATURES}, and has no true weights that are even enough"
_CONTROL = f"{_FEATURES}, and neither weights nor a regression can serve"
_RECORDED = "The log omits part of the state, but its propensities keep weights valid"
_CONFOUNDED = "The log omits part of the state and has no true propensities"
_ON_A_STATE = "The logger acted on a state that the log omits"
_PROXIES = "latent wdr decoupled proximal-history"

#: A name with a plus is the method with as much history as it needs.
_CANDIDATES = METHODS | {f"{x}+": Recalling(METHODS[x]) for x in ("drl", "adaptive", "simulator")}

# fmt: off
TABLE = (
    Row(lambda x: x.estimand.is_shift, "The target changes the logged action",
        "features", "wdr"),
    Row(lambda x: x.slates, "The log has slates with a propensity for each slot",
        "features", "pseudo-inverse"),
    Row(lambda x: has_many_described_items(x.data), "The log has many items, and their features",
        "features", "wdr", "similar-items", shows_last=True),
    Row(lambda x: x.stabilises, f"{_FEATURES}, and the logger changed as it went",
        "features", "adaptive wdr wpdis", "latent fqe"),
    Row(lambda x: x.features and x.one_step, _FEATURES,
        "features", "wdr wpdis", "latent fqe"),
    Row(lambda x: x.features and x.has_own_q, _FEATURES,
        "features", "wdr wpdis", "latent fqe", shows_last=True),
    # What the logger saw in secret spoils any model of the features, and their past does not mend that.
    Row(lambda x: x.features and x.logger_has_memory, _FEATURES,
        "features", "wdr wpdis", "latent drl+", shows_last=True),
    Row(lambda x: x.features and x.fit_finds_a_state, _ON_A_STATE,
        "features", "latent"),
    Row(lambda x: x.features and x.weights_serve, _FEATURES,
        "features", "wdr wpdis drl+", "latent simulator+"),
    Row(lambda x: x.features and x.basis_fails and not x.simulator_refusal, _CONTROL,
        "features", "wpdis", "latent simulator+", shows_last=True),
    Row(lambda x: x.features and x.basis_fails, _CONTROL + ". {0.simulator_refusal}",
        "features", "drl+ wdr wpdis", "latent"),
    Row(lambda x: x.features, _SEVERAL,
        "features", "drl+", "wdr wpdis latent"),
    Row(lambda x: x.clean and x.options.learned, "The target was learned from this log",
        "counted", "adaptive", "wdr", beside="certified"),
    Row(lambda x: x.clean and x.fit_finds_a_state, _ON_A_STATE,
        "hidden", "latent wdr"),
    Row(lambda x: x.clean and x.adapts, "The logger changed as it went",
        "counted", "adaptive", "wdr", beside="certified"),
    Row(lambda x: x.clean and x.weights_suffice, "The log's propensities are true, and weights assume least",
        "counted", "wdr", "model"),
    # Cross-fitting by unit and weighing for those who left both assume less than counts do.
    Row(lambda x: x.clean and x.data.is_censored, "The log lost some outcomes",
        "counted", "wdr model"),
    Row(lambda x: x.clean and x.data.clusters.declared is not None, "The log has repeated people",
        "counted", "wdr model"),
    Row(lambda x: x.clean and x.hidden_state == "untested",
        "The log cannot show whether it omits part of the state",
        "counted", "model wdr"),
    Row(lambda x: x.clean and x.one_step, "Episodes have one step, and the logger shows no drift",
        "counted", "model wdr"),
    Row(lambda x: x.clean, "The log shows no hidden state and no drift in the logger",
        "counted", "model wdr", "drl+"),
    Row(lambda x: x.recorded and x.hidden_state != "failed", _RECORDED,
        "weighted", "weighted-model wdr", "wpdis"),
    Row(lambda x: acts_late(x.data), "Actions take effect late",
        "weighted", "wdr wpdis drl+ adaptive+"),
    Row(lambda x: x.recorded and x.near_miss, _RECORDED,
        "weighted", "wdr wpdis latent", "model adaptive", shows_last=True),
    Row(lambda x: x.recorded, _RECORDED,
        "hidden", "wdr wpdis latent"),
    Row(lambda x: x.near_miss, _CONFOUNDED,
        "counted", _PROXIES, "model adaptive", shows_last=True),
    Row(lambda x: True, _CONFOUNDED,
        "hidden", _PROXIES, "bounds", shows_last=True),
)
# fmt: on


class Plan(NamedTuple):
    """A `Row` as it applies to one log."""

    reason: str
    state: State
    methods: tuple[Estimator, ...]
    fallbacks: tuple[Estimator, ...]
    shows_last: bool
    beside: tuple[Estimator, ...]


def plan(estimand: Estimand) -> Plan:
    """Return the first row of the table that applies, with those of its methods that suit the log."""
    diagnosis = Diagnosis(recalling(estimand, estimand.options.history))
    row = next(row for row in TABLE if row.applies(diagnosis))
    methods, fallbacks, beside = (
        tuple(_CANDIDATES[name] for name in names.split() if diagnosis.suits(name.rstrip("+")))
        for names in (row.methods, row.fallbacks, row.beside)
    )
    return Plan(row.reason.format(diagnosis), row.state, methods, fallbacks, row.shows_last, beside)


def method_of_fit(fit: object) -> Estimator:
    """Return the method that reads what the user gave as `fit=`."""
    return METHODS["simulator" if isinstance(fit, SimulatorFit) else "latent"]
