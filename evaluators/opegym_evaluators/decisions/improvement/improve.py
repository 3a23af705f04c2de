"""The whole path: route → split → learn on one part → score on the other."""

from dataclasses import replace

from opegym_core.errors import OpegymError
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_evaluators.decisions.gain import Evaluator
from opegym_evaluators.decisions.improvement.result import Improvement
from opegym_evaluators.decisions.improvement.routes import (
    HIDDEN_STATE,
    ONE_STEP,
    TABLE,
    Route,
    choose_route,
)
from opegym_evaluators.decisions.improvement.scoring import score
from opegym_evaluators.decisions.improvement.settings import Settings
from opegym_evaluators.decisions.improvement.splitting import split
from opegym_evaluators.decisions.improvement.tables import plan_in_tables
from opegym_evaluators.options import Options
from opegym_evaluators.sample import Sample

_REFUSED = {
    "fit": "A fit has seen the whole log, and would flatter the gain.",
    "learned": "The policy is always scored on episodes that it was not learned from.",
}
#: What each learner reads. Scoring must not report these as having no effect.
_READ_IN_LEARNING = {
    TABLE: {"pool"},
    HIDDEN_STATE: {"hidden_states"},
    ONE_STEP: {"propensity", "propensity_model", "q_model", "folds"},
}


def improve(
    whole: Sample, options: Options, settings: Settings, route_name: str, evaluator: Evaluator
) -> Improvement:
    """Return a policy for the log, with its value and its gain on episodes that it never saw."""
    for name in sorted(options.given & _REFUSED.keys()):
        raise OpegymError(f"improve takes no {name}=. {_REFUSED[name]}")
    route = choose_route(whole, options, route_name, list(settings.given))
    parts = split(whole, options.seed)
    policy = _learn(route, parts.learning, options, settings)

    options = replace(options, given=options.given - _READ_IN_LEARNING[route.name])
    estimate, gain = score(policy, whole, parts, options, route.plan, evaluator)
    explanation = f"{route.reason}. {parts.description}"
    sizes = parts.learning.episodes, parts.scoring.episodes
    return Improvement(policy, estimate, gain, route.name, explanation, *sizes)


def _learn(route: Route, learning: Sample, options: Options, settings: Settings) -> LearnedPolicy:
    if route.name == ONE_STEP:
        from opegym_evaluators.decisions.improvement.one_step import learn_from_scores

        return learn_from_scores(learning, options, settings)
    if route.name == HIDDEN_STATE:
        from opegym_evaluators.decisions.improvement.hidden_state import plan_with_hidden_state

        return plan_with_hidden_state(learning, options)
    return plan_in_tables(learning, options, route.weighted)
