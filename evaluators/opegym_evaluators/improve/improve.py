"""The whole path: route → split → learn on one part → score on the other."""

from dataclasses import replace

from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_evaluators.data import Batch
from opegym_evaluators.evaluation import Method
from opegym_evaluators.improve.conclusion import circumstances_of
from opegym_evaluators.improve.one_step import budget_in_words, learn_from_scores
from opegym_evaluators.improve.result import Improvement
from opegym_evaluators.improve.routes import (
    FEATURES,
    HIDDEN_STATE,
    ONE_STEP,
    TABLE,
    Route,
    choose_route,
    fits_a_table,
)
from opegym_evaluators.improve.scoring import score
from opegym_evaluators.improve.settings import Settings
from opegym_evaluators.improve.splitting import split
from opegym_evaluators.improve.tables import plan_in_tables
from opegym_evaluators.options import Options

_REFUSED = {
    "fit": "A fit has seen the whole log, and would flatter the gain.",
    "learned": "The policy is always scored on episodes that it was not learned from.",
}
#: What each learner reads. Scoring must not report these as having no effect.
_READ_IN_LEARNING = {
    TABLE: {"pool"},
    HIDDEN_STATE: {"hidden_states"},
    ONE_STEP: {"propensity", "propensity_model", "folds"},
}


def improve(
    whole: Batch, options: Options, settings: Settings, route_name: str, method: Method
) -> Improvement:
    """Return a policy for the log, with its value and its gain on episodes that it never saw."""
    for name in sorted(options.given & _REFUSED.keys()):
        raise OpegymError(f"improve takes no {name}=. {_REFUSED[name]}")
    route = choose_route(whole, options, route_name, settings.given)
    parts = split(whole, options.seed, route.name)
    policy, route = _learn(route, whole, parts.learning, options, settings)

    options = replace(options, given=options.given - _READ_IN_LEARNING[route.name])
    estimate, gain, rules = score(policy, whole, parts, options, route.plan, method)
    explanation = f"{route.reason}. {parts.description}"
    explanation = f"{explanation} {budget_in_words(policy, parts.scoring, settings)}".rstrip()
    sizes = parts.learning.episodes, parts.scoring.episodes
    circumstances = circumstances_of(policy, whole, settings)
    return Improvement(
        policy, estimate, gain, rules, route.name, explanation, *sizes, circumstances
    )


def _learn(
    route: Route, whole: Batch, learning: Batch, options: Options, settings: Settings
) -> tuple[LearnedPolicy, Route]:
    """Return the policy, and the route that gave it."""
    if route.name == ONE_STEP:
        return learn_from_scores(learning, options, settings), route
    if route.name == TABLE:
        return plan_in_tables(learning, options, route.weighted), route
    try:
        return _learn_with_hidden_state(learning, options, route), route
    except NotApplicableError as refusal:
        if route.is_forced:
            raise
        if not fits_a_table(whole):
            raise NotApplicableError(FEATURES) from refusal
        reason = f"{route.reason}. {refusal} So the policy is planned in a table of counts"
        return _learn(route._replace(name=TABLE, reason=reason), whole, learning, options, settings)


def _learn_with_hidden_state(learning: Batch, options: Options, route: Route) -> LearnedPolicy:
    from opegym_evaluators.improve.hidden_state import plan_with_hidden_state
    from opegym_evaluators.nuisance.latent.fit import fit_latent

    fit = fit_latent(learning, options.hidden_states, options.seed)
    if not (learning.discrete or route.is_forced or fit.choice.is_adequate):
        raise NotApplicableError("A few hidden states do not explain the log.")
    return plan_with_hidden_state(learning, options)
