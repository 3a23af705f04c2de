"""Which methods are valid for a log. This is all of `auto`'s judgement, on one screen.

False propensities are already set aside, and steps are pooled only where they agree. The runner
then checks that the log covers the target, and `auto` that the methods agree.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opegym_core.data.spaces import Product
from opegym_evaluators.checks.drift import drift_p, logger_adapts
from opegym_evaluators.checks.hidden_state import hidden_state_p
from opegym_evaluators.checks.private_information import check_private_information, logger_memory_p
from opegym_evaluators.fits.latent.value import latent_fit_for
from opegym_evaluators.fits.recorded import has_true_propensities
from opegym_evaluators.sample import LEVEL, Question

_FEW_OBSERVATIONS, _MOST_LATENT_OBSERVATIONS = 8, 40
_QUICK_FIT = 500_000  # Steps.
_CLEARLY, _HINT = 1e-4, 0.05


class Plan(NamedTuple):
    reason: str
    methods: Sequence[str]  # Likeliest to be precise first.
    fallback: str | None = None  # For when none of those is supported.


def plan(question: Question) -> Plan:
    sample = question.sample
    if not question.has_tables:
        return Plan(
            "The log or the target does not fit in a table of counts", ["wdr", "wpdis"], "fqe"
        )

    hides_state, adapts = hidden_state_p(sample) < LEVEL, logger_adapts(sample)
    saw_more = check_private_information(sample).outcome == "failed"
    clearly_adapts = adapts and drift_p(sample) < _CLEARLY
    plain = "adaptive" if adapts else "model"
    if not (hides_state or saw_more):
        if question.options.learned:
            return Plan("The target was learned from this log", ["adaptive"])
        if not clearly_adapts and _hidden_state_explains_logger(question):
            return Plan("The logger acted on a state that the log omits", ["latent"], plain)
        if adapts:
            return Plan("The logger changed as it went", ["adaptive"])
        return Plan("The log shows no hidden state and no drift in the logger", ["model", "wdr"])

    # One log in a hundred fails the test by chance, so a near miss keeps its value, as doubtful.
    fallback = plain if hidden_state_p(sample) >= _CLEARLY and not saw_more else None
    modelled = (
        hides_state and not clearly_adapts and sample.numbering.states <= _MOST_LATENT_OBSERVATIONS
    )
    latent = ["latent"] if modelled else []
    if has_true_propensities(sample):
        reason = "The log omits part of the state, but its propensities keep weights valid"
        return Plan(reason, [*latent, "wdr", "wpdis"], fallback)

    proxy = (
        "decoupled" if isinstance(sample.info.observation_space, Product) else "proximal-history"
    )
    reason = "The log omits part of the state and has no true propensities"
    return Plan(reason, [*latent, proxy] if modelled else [], fallback or "bounds")


def _hidden_state_explains_logger(question: Question) -> bool:
    """A logger's mere habits need more hidden states than there are observations."""
    sample, states = question.sample, question.sample.numbering.states
    quick = sample.in_memory and sample.steps <= _QUICK_FIT
    small = max(states, sample.numbering.actions) <= _FEW_OBSERVATIONS
    if not (quick and small and sample.census.longest >= 3) or has_true_propensities(sample):
        return False
    if logger_memory_p(sample) < LEVEL:
        return latent_fit_for(question).hidden_states <= states
    # A mere hint needs more from the fit: fewer states than observations explain the whole log.
    return hidden_state_p(sample) < _HINT and 1 < latent_fit_for(question).hidden_states < states
