"""A learned policy's value, gain, groups and guardrails, on the episodes that it never saw."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import BasePolicy
from opegym_evaluators.auto.table import Plan, plan
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.decisions.agenda import Agenda
from opegym_evaluators.decisions.gain import values_and_gains
from opegym_evaluators.decisions.groups import evaluate_groups, of_policy, read_grouping
from opegym_evaluators.decisions.guardrails import GuardrailResult, judge_guardrails
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.estimators.weighted import Weighted
from opegym_evaluators.evaluation import AUTO, Method, run
from opegym_evaluators.improve.cross_validation import scored_alike
from opegym_evaluators.improve.rule_gains import ScoredRule, gains_of_rules
from opegym_evaluators.improve.splitting import Split, side
from opegym_evaluators.inference.joint import shared_level
from opegym_evaluators.results import (
    Estimate,
    Finding,
    Notice,
    Score,
    tested,
    untested,
    with_finding,
)
from opegym_evaluators.results.estimate import Group

_NAME = "the policy"
_MISSED_CONFOUNDING = (
    "The logger acted on the hidden state, which the fit to the scored half misses. "
    "Collect more episodes."
)


class Scored(NamedTuple):
    estimand: Estimand
    baseline: Estimand | None
    value: Estimate
    gain: Estimate
    rules: tuple[ScoredRule, ...]
    groups: dict[Hashable, Group[Estimate]]
    guardrails: dict[str, GuardrailResult]


def score(
    whole: Estimand, agenda: Agenda, split: Split, asked: Method, policy: BasePolicy | None = None
) -> Scored:
    """Return the held-out results of the `whole` log's target, for all that the agenda asks.

    If the `policy` is a tree, each of its rules gets figures too.
    """
    data, method = _scored(whole.data.whole, split), _method_for(whole, asked)
    held_out, groups = Estimand(data, whole.policy, whole.options), {}
    baseline = scored_alike(agenda.baseline, held_out)
    value, gain = found = values_and_gains({_NAME: held_out}, method, baseline)[_NAME]
    rules = gains_of_rules(policy, held_out, baseline, found)
    if agenda.grouping is not None:  # A group of the whole log may have no held-out episode.
        grouping = read_grouping(held_out.data.whole, agenda.grouping.column, ())
        groups = of_policy(evaluate_groups({_NAME: held_out}, grouping, method, baseline), _NAME)
    values = [value, *(x.value for x in rules), *(x.value for x in groups.values())]
    audit = _Audit(whole, split, method, values)

    against = f"The logger's value is its mean over the {data.episodes:,} scored episodes"
    against += ", which came last in the log." if split.by_time else "."
    return Scored(
        held_out,
        baseline,
        audit(value),
        audit(gain, *[against] * (baseline is None and split.folds == 1)),
        tuple(replace(x, value=audit(x.value), gain=audit(x.gain)) for x in rules),
        {label: Group(x.share, audit(x.value), audit(x.gain)) for label, x in groups.items()},
        _guardrails(whole, held_out, replace(agenda, baseline=baseline), split, asked),
    )


def _scored(whole: Dataset, split: Split) -> Dataset:
    return whole if split.folds > 1 else side(whole, split.scored)


def _method_for(whole: Estimand, asked: Method) -> Method:
    """Return the method asked for. Over several steps, "auto" keeps to its plan for the whole log."""
    return plan(whole) if asked == AUTO and whole.data.longest > 1 and whole.has_tables else asked


def _guardrails(
    main: Estimand, held_out: Estimand, agenda: Agenda, split: Split, asked: Method
) -> dict[str, GuardrailResult]:
    """Return the results by column. Each outcome may show faults of the log that the others do not."""
    level, guardrails, judged = main.options.level, agenda.guardrails, {}
    options = main.options.without(frozenset({"reward_range", "q"}))
    options = replace(options, level=shared_level(level, len(guardrails)))
    for column, (guardrail, data) in guardrails.items():
        whole, one = Estimand(data, main.policy, options), {_NAME: held_out.with_options(options)}
        method, scored = _method_for(whole, asked), {column: (guardrail, _scored(data, split))}
        found = judge_guardrails(one, scored, method, agenda.baseline)[column][_NAME]
        audit = _Audit(whole, split, method, [found.value])
        value, change = (replace(audit(x), level=level) for x in (found.value, found.difference))
        status = found.status if change.verdict == "supported" else "not shown"
        judged[column] = replace(found, status=status, value=value, difference=change)
    return judged


class _WithoutQ(Weighted):
    """Doubly robust with Q = 0. It makes a weighted method's checks, and no outcome model is fitted."""

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        return Weighted.estimate(replace(self, doubly_robust=False), data, nuisances)


class _Audit:
    """The faults that a supported method finds in the whole log, where its value is flattered."""

    def __init__(
        self, whole: Estimand, split: Split, asked: Method, values: list[Estimate]
    ) -> None:
        self._data, self._assumes, self._faults = whole.data.whole, split.assumes, list[Finding]()
        name = next((x.method for x in values if x.verdict == "supported"), None)
        if name is None or split.folds > 1:  # Folds are scored, and so checked, on the whole log.
            return
        method = asked if isinstance(asked, Estimator) else METHODS[name]
        if not isinstance(asked, Estimator):  # As `auto` would run it, which may add history.
            chosen = asked if isinstance(asked, Plan) else plan(whole)
            method = next((x for x in chosen.methods + chosen.fallbacks if x.name == name), method)
        if isinstance(method, Weighted):
            method = replace(_WithoutQ(**vars(method)), doubly_robust=True)
        try:
            self._faults += faults_of(run(whole, method).estimate, values[0])
        except NotApplicableError as refusal:
            self._faults += [untested("faults of the whole log", str(refusal))]

    def __call__(self, estimate: Estimate, *assumes: str) -> Estimate:
        """Return a held-out estimate with those faults, and a precision that counts the whole log."""
        for fault in self._faults:
            others = tuple(check for check in estimate.checks if check.name != fault.name)
            estimate = with_finding(replace(estimate, checks=others), fault)
        data, precision = self._data, estimate.precision
        if precision is not None:
            units = None if data.clusters.declared is None else data.clusters.count
            share = precision.episodes / data.episodes
            precision = replace(precision, episodes=data.episodes, units=units, scored_share=share)
        assumptions = (*estimate.assumptions, *self._assumes, *assumes)
        return replace(estimate, assumptions=assumptions, precision=precision)


def faults_of(whole: Estimate, held_out: Estimate) -> Iterable[Finding]:
    """Yield each premise that fails on the whole log. Its value there is flattered, and no evidence."""
    failed = [c for c in whole.checks if c.outcome == "failed" and c.name != "impossible-value"]
    in_whole, in_half = (x.diagnostics.get("logger_sees_state") for x in (whole, held_out))
    if in_whole and not in_half:
        failed.append(tested("poor-fit", None, fails=True, message=_MISSED_CONFOUNDING).check)
    for check in failed:
        reason = f"In the whole log: {check.reason}"
        yield Finding(check.name, "failed", check.statistic, reason, Notice(check.name, reason))
