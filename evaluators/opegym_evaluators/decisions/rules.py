"""Which methods are valid for a log. This is all of `auto`'s judgement, on one screen.

False propensities are already set aside, and steps are pooled only where they agree. The runner
then checks that the log covers the target, and `auto` that the methods agree.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opegym_core.data.declarations import declared
from opegym_core.data.spaces import Product
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Estimand
from opegym_evaluators.data.excerpt import on_excerpt
from opegym_evaluators.nuisance.latent.value import latent_fit_for
from opegym_evaluators.nuisance.recorded import has_true_propensities
from opegym_evaluators.nuisance.simulator.fit import SimulatorFit
from opegym_evaluators.nuisance.simulator.refusals import require_simulator
from opegym_evaluators.premises.drift import logger_adapts
from opegym_evaluators.premises.hidden_state import check_hidden_state
from opegym_evaluators.premises.overlap import weights_fail
from opegym_evaluators.premises.private_information import (
    check_private_information,
    logger_remembers,
)
from opegym_evaluators.results import Finding, untested

_QUICK_FIT = 500_000  # Steps.
_MOST_PROXY_OBSERVATIONS = 40
_LONGEST_WITH_FEATURES = 100  # Longer episodes with features are seldom those of a few states.
_MOST_FQE_ACTIONS = 50  # Its cost grows with their cube.
_CLEARLY, _HINT = 1e-4, 0.05
_LATENT_NEEDS_MEMORY = untested(
    "methods-disagree",
    "A hidden-state model fits the log, and 'latent' cannot run on shards. Open it with read_log.",
)


class Plan(NamedTuple):
    reason: str
    methods: Sequence[str]  # Likeliest to be precise first.
    fallbacks: Sequence[str] = ()  # Tried in turn while nothing is supported.
    #: The method to show if none is supported, where that is not the first.
    last_resort: str | None = None
    #: A check that the plan calls for and that cannot be made, whichever method is chosen.
    missing_check: Finding | None = None


def plan(estimand: Estimand) -> Plan:
    data = estimand.data
    if data.in_memory and data.log.slot_propensity is not None and data.summary.longest == 1:
        return Plan("The log has slates with a propensity for each slot", ["pseudo-inverse"])
    if not estimand.has_tables or data.sparse:
        return _plan_for_features(estimand)

    hidden_state, adapts = check_hidden_state(data), logger_adapts(data)
    p_value = 1.0 if hidden_state.statistic is None else hidden_state.statistic
    saw_more = check_private_information(data).outcome == "failed"
    plain = "adaptive" if adapts else "model"
    if hidden_state.outcome != "failed" and not saw_more:
        if estimand.options.learned:
            return Plan("The target was learned from this log", ["adaptive"])
        if _fit_finds_a_state(estimand, p_value):
            reason = "The logger acted on a state that the log omits"
            missing = None if data.in_memory else _LATENT_NEEDS_MEMORY
            return Plan(reason, ["latent", "wdr"], missing_check=missing)
        if adapts:
            return Plan("The logger changed as it went", ["adaptive"], ["wdr"])
        if data.is_censored or data.clusters.declared is not None:
            # Cross-fitting by unit and weighing for those who left both assume less than counts do.
            kind = "lost some outcomes" if data.is_censored else "has repeated people"
            return Plan(f"The log {kind}", ["wdr", "model"])
        if hidden_state.outcome == "untested":
            return Plan("The log cannot show whether it omits part of the state", ["model", "wdr"])
        if data.summary.longest == 1:
            return Plan("Episodes have one step, and the logger shows no drift", ["model", "wdr"])
        return Plan("The log shows no hidden state and no drift in the logger", ["model", "wdr"])

    # One log in a hundred fails the test by chance, so a near miss keeps its value, as doubtful.
    near_miss = plain if p_value >= _CLEARLY and not saw_more else None
    if has_true_propensities(data):
        reason = "The log omits part of the state, but its propensities keep weights valid"
        if hidden_state.outcome != "failed":
            return Plan(reason, ["weighted-model", "wdr", "wpdis"])
        return Plan(reason, ["wdr", "wpdis", "latent"], [plain] * bool(near_miss), near_miss)

    reason = "The log omits part of the state and has no true propensities"
    has_parts = isinstance(data.info.observation_space, Product)
    proxies = ["decoupled" if has_parts else "proximal-history"]
    if adapts or data.numbering.states > _MOST_PROXY_OBSERVATIONS:
        proxies = []
    last_resort = near_miss or "bounds"
    return Plan(reason, ["latent", "wdr", *proxies], [last_resort], last_resort)


def _plan_for_features(estimand: Estimand) -> Plan:
    data, reason = estimand.data, "The log or the target does not fit in a table of counts"
    short = data.summary.longest <= _LONGEST_WITH_FEATURES and data.steps <= _QUICK_FIT
    latent = ["latent"] * short
    if data.summary.longest == 1:
        few_actions = math.prod(data.info.action_space.counts or ()) <= _MOST_FQE_ACTIONS
        return Plan(reason, ["wdr", "wpdis"], [*latent, "fqe"] * few_actions)
    has_own_q = estimand.options.q_model is not None or estimand.options.q is not None
    if data.in_memory and not has_own_q and weights_fail(estimand):
        reason += ", and weights cannot serve"
        try:
            require_simulator(estimand)
        except NotApplicableError as refusal:
            reason += f". {str(refusal).rstrip('.')}"
        else:
            return Plan(reason, ["wpdis"], [*latent, "simulator"], "simulator")
    # Over many steps, weights that fail their checks say less than a regression does.
    return Plan(reason, ["wdr", "wpdis"], [*latent, "fqe"], "fqe")


def method_of_fit(fit: object) -> str:
    """Return the method that reads what the user gave as `fit=`."""
    return "simulator" if isinstance(fit, SimulatorFit) else "latent"


def _fit_finds_a_state(estimand: Estimand, p_value: float) -> bool:
    """A logger that seems to remember may only have habits, which the hidden-state model allows."""
    data = estimand.data
    if data.steps > _QUICK_FIT or data.summary.longest < 3 or has_true_propensities(data):
        return False
    if p_value >= _HINT and not logger_remembers(data):
        return False
    try:
        in_memory = on_excerpt(estimand)
        if declared(in_memory.log):
            return False
        fit = latent_fit_for(in_memory)
    except NotApplicableError:
        return False
    # A learner's actions go together too, and a poor fit spends its states on that.
    return fit.structure.logger_sees_state and (fit.choice.is_adequate or not logger_adapts(data))
