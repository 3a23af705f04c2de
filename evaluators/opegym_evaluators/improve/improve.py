"""The whole path: route → split → learn on one side → score on the other."""

from dataclasses import replace

from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.schema import Schema
from opegym_evaluators.data import Batch, Dataset, Estimand
from opegym_evaluators.decisions.agenda import Agenda
from opegym_evaluators.evaluation import AUTO, Method
from opegym_evaluators.improve.conclusion import budget_used, conclusion
from opegym_evaluators.improve.models import model_policy
from opegym_evaluators.improve.provenance import provenance_of
from opegym_evaluators.improve.regimes import at_most_enough, needed_history, plan_regime
from opegym_evaluators.improve.result import Improvement
from opegym_evaluators.improve.routes import (
    HIDDEN_STATE,
    ONE_STEP,
    REGIME,
    TABLE,
    Route,
    Settings,
    choose_route,
    fits_a_table,
)
from opegym_evaluators.improve.scores import fit_scores
from opegym_evaluators.improve.scoring import score
from opegym_evaluators.improve.splitting import hold_out, side
from opegym_evaluators.improve.tables import plan_in_tables
from opegym_evaluators.improve.trees import tree_policy

_REFUSED = {
    "fit": "A fit has seen the whole log, and would flatter the gain.",
    "learned": "The policy is always scored on episodes that it was not learned from.",
}
#: What each learner reads. Scoring must not report these as having no effect.
_READ_IN_LEARNING = {
    TABLE: {"pool"},
    HIDDEN_STATE: {"hidden_states"},
    ONE_STEP: {"propensity", "propensity_model", "folds"},
    REGIME: {"pool", "folds"},
}


def improve(logged: Dataset, agenda: Agenda, settings: Settings, method: Method) -> Improvement:
    """Return a policy for the log, with its value and its gain on episodes that it never saw.

    The agenda's one target takes every action alike, and stands in for whatever will be learned.
    `logged` is the log with its own reward, whichever outcome the agenda asks about.
    """
    (uniform,) = agenda.estimands.values()
    whole, options = uniform.data.whole, uniform.options
    for name in sorted(options.given & _REFUSED.keys()):
        raise OpegymError(f"improve takes no {name}=. {_REFUSED[name]}")
    route = choose_route(uniform, settings)
    budget = settings.largest_shares(Schema.of(whole.info))
    holdout = hold_out(whole, options.seed, route.name)
    learning = side(whole, holdout.learning).subsample
    offered = learning.whole.episodes
    if route.name == REGIME:
        learning = at_most_enough(learning, options.seed)
    try:
        policy = _learn(route, learning, uniform, settings)
    except NotApplicableError as refusal:
        if route.name != HIDDEN_STATE or settings.route == HIDDEN_STATE:
            raise
        name, way = (
            (TABLE, "in a table of counts") if fits_a_table(whole) else (REGIME, "by regression")
        )
        reason = f"{route.reason}. {refusal} So the policy is planned {way}"
        route = route._replace(name=name, reason=reason)
        learning = at_most_enough(learning, options.seed) if name == REGIME else learning
        policy = _learn(route, learning, uniform, settings)

    policy.provenance = provenance_of(logged, holdout.scoring)
    # On the scored episodes the policy is fixed, as learned=False says.
    options = replace(options, given=options.given - _READ_IN_LEARNING[route.name] | {"learned"})
    learned = Estimand(whole, policy, options)
    # Half of a log may miss a late effect that the whole shows.
    if route.name == REGIME and method == AUTO and (history := needed_history(learned)):
        learned = learned.with_options(replace(options, history=history))
    scored = score(learned, agenda, holdout, method)
    sentences = [f"{route.reason}.", holdout.description, budget_used(scored.estimand, budget)]
    if learning.episodes < offered:
        sentences.insert(2, f"Learning read a sample of its {offered:,} episodes.")
    return Improvement(
        policy=policy,
        estimate=scored.value,
        gain=scored.gain,
        rules=scored.rules,
        guardrails=scored.guardrails,
        by=None if agenda.grouping is None else agenda.grouping.column,
        groups=scored.groups,
        route=route.name,
        explanation=" ".join(filter(None, sentences)),
        learned_on=learning.episodes,
        scored_on=scored.estimand.data.whole.episodes,
        _conclusion=conclusion(policy, learned, scored, budget),
    )


def _learn(route: Route, data: Batch, whole: Estimand, settings: Settings) -> LearnedPolicy:
    options = whole.options
    if route.name == TABLE:
        return plan_in_tables(data, options, route.weighted)
    if route.name == REGIME:
        return plan_regime(data, replace(options, history=needed_history(whole)), settings)
    if route.name == ONE_STEP:
        scores = fit_scores(data, options, settings.largest_shares(Schema.of(data.info)))
        if settings.model is None:
            return tree_policy(scores, settings.depth)
        return model_policy(scores, settings.model, options.seed)

    from opegym_evaluators.improve.hidden_state import plan_with_hidden_state
    from opegym_evaluators.nuisance.latent.fit import fit_latent

    fit = fit_latent(data, options.hidden_states, options.seed)
    if not (data.discrete or settings.route == HIDDEN_STATE or fit.choice.is_adequate):
        raise NotApplicableError("A few hidden states do not explain the log.")
    return plan_with_hidden_state(data, options)
