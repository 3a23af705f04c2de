"""Which methods are valid for a log. This is all of `auto`'s judgement, on one screen.

The evidence has already set false propensities aside, and steps are pooled only where they agree.
Each method then checks that the log covers the target, and `auto` that the methods agree.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opegym_core.data.log import Log
from opegym_core.data.spaces import Product
from opegym_evaluators.confounded.latent.estimate import fit_for
from opegym_evaluators.question import Question

_FEW_OBSERVATIONS, _MOST_LATENT_OBSERVATIONS = 8, 40
_QUICK_FIT = 500_000  # Steps.
_CLEARLY, _HINT = 1e-4, 0.05


class Plan(NamedTuple):
    reason: str
    methods: Sequence[str]  # Likeliest to be precise first.
    fallback: str | None = None  # For when none of those is supported.


def plan(question: Question) -> Plan:
    log = question.evidence
    if not question.has_tables:
        return Plan(
            "The log or the target does not fit in a table of counts", ["wdr", "wpdis"], "fqe"
        )

    plain = "adaptive" if log.adapts else "model"
    if not (log.hides_state or log.logger_saw_more):
        if question.options.learned:
            return Plan("The target was learned from this log", ["adaptive"])
        if not log.clearly_adapts and _hidden_state_explains_logger(question):
            return Plan("The logger acted on a state that the log omits", ["latent"], plain)
        if log.adapts:
            return Plan("The logger changed as it went", ["adaptive"])
        return Plan("The log shows no hidden state and no drift in the logger", ["model", "wdr"])

    # One log in a hundred fails the test by chance, so a near miss keeps its value, as doubtful.
    near_miss = log.hidden_state_p >= _CLEARLY and not log.logger_saw_more
    fallback = plain if near_miss else None
    modelled = (
        log.hides_state
        and not log.clearly_adapts
        and log.numbering.states <= _MOST_LATENT_OBSERVATIONS
    )
    latent = ["latent"] if modelled else []
    if log.has_true_propensities:
        reason = "The log omits part of the state, but its propensities keep weights valid"
        return Plan(reason, [*latent, "wdr", "wpdis"], fallback)

    proxy = "decoupled" if isinstance(log.info.observation_space, Product) else "proximal-history"
    methods = [*latent, proxy] if modelled else []
    return Plan(
        "The log omits part of the state and has no true propensities",
        methods,
        fallback or "bounds",
    )


def _hidden_state_explains_logger(question: Question) -> bool:
    """A logger's mere habits need more hidden states than there are observations."""
    log, states = question.evidence, question.evidence.numbering.states
    quick = isinstance(log.source, Log) and log.steps <= _QUICK_FIT
    small = max(states, log.numbering.actions) <= _FEW_OBSERVATIONS
    if not (quick and small and log.longest >= 3) or log.has_true_propensities:
        return False
    if log.logger_remembers:
        return fit_for(question).hidden_states <= states
    # A mere hint needs more from the fit: fewer states than observations explain the whole log.
    return log.hidden_state_p < _HINT and 1 < fit_for(question).hidden_states < states
