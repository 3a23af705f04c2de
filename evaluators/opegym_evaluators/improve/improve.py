"""The whole path: route → split → learn without each fold → score them → learn from all."""

from dataclasses import replace
from functools import cached_property, partial

from opegym_core.errors import NotApplicableError
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.schema import Schema
from opegym_evaluators.data import Batch, Dataset, Estimand
from opegym_evaluators.decisions.agenda import Agenda
from opegym_evaluators.evaluation import AUTO, Method
from opegym_evaluators.improve.conclusion import budget_used, conclusion
from opegym_evaluators.improve.cross_validation import folds_for, held_out_target
from opegym_evaluators.improve.curve import CurvePoint, budget_curve
from opegym_evaluators.improve.items import item_policy
from opegym_evaluators.improve.models import model_policy
from opegym_evaluators.improve.provenance import provenance_of
from opegym_evaluators.improve.regimes import at_most_enough, needed_history, plan_regime
from opegym_evaluators.improve.result import Improvement
from opegym_evaluators.improve.routes import (
    HIDDEN_STATE,
    ONE_STEP,
    REGIME,
    TABLE,
    Settings,
    choose_route,
    fits_a_table,
)
from opegym_evaluators.improve.scores import Scorer, Scores, fit_scores
from opegym_evaluators.improve.scoring import score
from opegym_evaluators.improve.splitting import Split, side, split_log
from opegym_evaluators.improve.tables import plan_in_tables
from opegym_evaluators.improve.trees import tree_policy
from opegym_evaluators.nuisance.regression.items import has_many_described_items

#: What each learner reads. Scoring must not report these as having no effect.
_READ_IN_LEARNING = {
    TABLE: {"pool"},
    HIDDEN_STATE: {"hidden_states"},
    ONE_STEP: {"propensity", "propensity_model", "folds"},
    REGIME: {"pool", "folds"},
}


def improve(logged: Dataset, agenda: Agenda, settings: Settings, method: Method) -> Improvement:
    """Return a policy for the log, with its value and its gain as held-out episodes show them.

    The agenda's one target takes every action alike, and stands in for whatever will be learned.
    `logged` is the log with its own reward, whichever outcome the agenda asks about.
    """
    (uniform,) = agenda.estimands.values()
    whole, options = uniform.data.whole, uniform.options
    folds = folds_for(whole, options, method, "improve")
    # Planning over several steps is slow, and a log that is too large for memory has rows to spare.
    is_cheap = whole.longest == 1 and not uniform.data.is_partial
    learner = _Learner(uniform, settings)
    split = split_log(whole, folds if is_cheap else 1, options.seed)
    policies = [learner.without(split, fold) for fold in range(split.folds)]
    rows = uniform.log
    target = held_out_target([each._in_batches_like(rows) for each in policies], split, whole)
    policy = policies[0] if split.folds == 1 else learner.from_all()
    policy.provenance = provenance_of(logged, split, target)

    route, caps = learner.route, learner.caps
    options = replace(options, given=options.given - _READ_IN_LEARNING[route.name])
    learned = Estimand(whole, target, options)
    # Half of a log may miss a late effect that the whole shows.
    if route.name == REGIME and method == AUTO and (history := needed_history(learned)):
        learned = learned.with_options(replace(options, history=history))
    scored = score(learned, agenda, split, method, policy._in_batches_like(rows))
    against = "the logger" if agenda.baseline is None else "the baseline"
    sentences = [
        f"{route.reason}.",
        split.description,
        "The policy that is returned was learned on all episodes." * (split.folds > 1),
        budget_used(Estimand(scored.estimand.data, policy, options), caps) if caps else "",
    ]
    return Improvement(
        policy=policy,
        estimate=scored.value,
        gain=scored.gain,
        curve=learner.curve() if caps and options.folds > 1 and not split.by_time else (),
        rules=scored.rules,
        guardrails=scored.guardrails,
        by=None if agenda.grouping is None else agenda.grouping.column,
        groups=scored.groups,
        route=route.name,
        explanation=" ".join(filter(None, sentences)),
        learned_on=learner.episodes,
        scored_on=scored.estimand.data.whole.episodes,
        _conclusion=conclusion(policy, learned, scored, caps, against),
        _against=against,
        _outcome=whole.info.outcome,
        _caps=tuple(caps),
    )


class _Learner:
    """Learns by the log's `route`. The last policy was learned from so many `episodes`."""

    def __init__(self, uniform: Estimand, settings: Settings) -> None:
        self._whole, self._options, self._settings = uniform, uniform.options, settings
        self.route, self.episodes = choose_route(uniform, settings), uniform.data.episodes
        schema = Schema.of(uniform.data.info)
        self.caps, self._shares = settings.caps(schema), settings.largest_shares(schema)
        self._rates_items = has_many_described_items(uniform.data) and not settings.given

    def without(self, split: Split, fold: int) -> LearnedPolicy:
        """Return the policy that knows nothing of a fold's rewards."""
        if self.route.name == ONE_STEP and split.folds > 1:
            if self._rates_items:
                return item_policy(self._whole.data, self._options, fold)
            return self._from_scores(self._by_fold[fold])
        return self._learn(side(self._whole.data.whole, partial(split.teaches, fold)).subsample)

    def from_all(self) -> LearnedPolicy:
        """Return the policy that is learned from every episode."""
        if self.route.name == ONE_STEP and not self._rates_items:
            return self._from_scores(self._scores)
        return self._learn(self._whole.data)

    def curve(self) -> tuple[CurvePoint, ...]:
        data, scale = self._whole.data, self._scorer.scale
        return budget_curve(data, self._options, self._scores, self._by_fold, self.caps, scale)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._whole.data, self._options, self._shares)

    @cached_property
    def _scores(self) -> Scores:
        return self._scorer.scores()

    @cached_property
    def _by_fold(self) -> list[Scores]:
        count = min(self._options.folds, self._whole.data.clusters.term_count)
        return [self._scorer.scores(without=fold) for fold in range(count)]

    def _from_scores(self, scores: Scores) -> LearnedPolicy:
        settings, cap = self._settings, self._settings.cap(scores.features.schema)
        if settings.model is None:
            return tree_policy(scores, settings.depth, cap)
        return model_policy(scores, settings.model, self._options.seed, cap)

    def _learn(self, data: Batch) -> LearnedPolicy:
        name, options = self.route.name, self._options
        data = at_most_enough(data, options.seed) if name == REGIME else data
        self.episodes = data.episodes
        if name == TABLE:
            return plan_in_tables(data, options, self.route.weighted)
        if name == ONE_STEP and self._rates_items:
            return item_policy(data, options)
        if name == ONE_STEP:
            return self._from_scores(fit_scores(data, options, self._shares))
        if name == REGIME:
            history = needed_history(self._whole)
            return plan_regime(data, replace(options, history=history), self._settings)
        try:
            return self._with_hidden_state(data)
        except NotApplicableError as refusal:
            if self._settings.route == HIDDEN_STATE:
                raise
            in_table = fits_a_table(self._whole.data.whole)
            name, way = (TABLE, "in a table of counts") if in_table else (REGIME, "by regression")
            reason = f"{self.route.reason}. {refusal} So the policy is planned {way}"
            self.route = self.route._replace(name=name, reason=reason)
            return self._learn(data)

    def _with_hidden_state(self, data: Batch) -> LearnedPolicy:
        from opegym_evaluators.improve.hidden_state import plan_with_hidden_state
        from opegym_evaluators.nuisance.latent.fit import fit_latent

        fit = fit_latent(data, self._options.hidden_states, self._options.seed)
        if not (data.discrete or self._settings.route == HIDDEN_STATE or fit.choice.is_adequate):
            raise NotApplicableError("A few hidden states do not explain the log.")
        return plan_with_hidden_state(data, self._options)
