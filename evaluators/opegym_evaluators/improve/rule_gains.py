"""What each rule of a tree gains: the mean doubly robust score of the rows that meet it."""

from dataclasses import dataclass, replace

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.learned.tree import TreePolicy
from opegym_evaluators.data import Batch, Estimand, mean_and_influence
from opegym_evaluators.decisions.gain import ValueAndGain, held_together, refused
from opegym_evaluators.estimators.base import Nuisances
from opegym_evaluators.inference.infer import student_interval, with_reach
from opegym_evaluators.inference.joint import shared_level
from opegym_evaluators.results import Estimate, Score, towards
from opegym_evaluators.results.score import effective_count, standard_error

_FEWEST_UNITS = 10
_TOO_FEW = f"Under {_FEWEST_UNITS} held-out units show what the policy or the baseline does here."
_OF_A_SHIFT = "A Shift is not valued rule by rule. Use by= for the gain in a group."


@dataclass(frozen=True)
class ScoredRule:
    """One rule of a tree, and how it does on the rows that it is for.

    Attributes
    ----------
    condition, action : str
        Which rows the rule is for, and what it does there, as the policy prints them.
    share : float
        The weighted share of the scored episodes that meet the condition.
    value, gain : Estimate
        The value there, and the improvement on the baseline. If all rows chose the rule, each
        interval also allows for how much the folds' policies differ from it there.
    """

    condition: str
    action: str
    share: float
    value: Estimate
    gain: Estimate


def gains_of_rules(
    tree: BasePolicy | None, held_out: Estimand, baseline: Estimand | None, whole: ValueAndGain
) -> list[ScoredRule]:
    """Return a tree's rules in order, with the checks of the `whole`. All their intervals hold together."""
    if not isinstance(tree, TreePolicy):
        return []
    words, data, options = tree.to_pandas().to_numpy(), held_out.data.whole, held_out.options
    if len(words) == 1:
        return [ScoredRule(words[0, 0], words[0, 1], 1.0, *whole)]
    own = Estimand(data, tree, options) if held_out.policy.folded else held_out
    is_shift = baseline is not None and baseline.is_shift
    other = None if baseline is None or is_shift else Nuisances(baseline)
    sums = data.sum(_sums, tree, Nuisances(own), Nuisances(held_out), other)
    family, rules = 2 * len(words), []
    level = shared_level(options.level, family)

    def estimate(like: Estimate, score: Score, share: float, units: float) -> Estimate:
        # A rare reward may be missing from a rule's rows, and a bias of the whole may all be there.
        least = np.ptp(data.summary.rewards) / units
        unseen = max(least**2 - (standard_error(score) or 0) ** 2, 0)
        score = replace(score, extra_variance=float(unseen))
        for cause, bound in like.precision.lasting.items() if like.precision else ():
            score = score.with_bias(cause, bound.times(1 / share))
        interval = student_interval(score, level)
        precision = like.precision and with_reach(like.precision, score, interval, level)
        found = replace(like, value=score.value, interval=interval, precision=precision)
        found = replace(found, method="dr", level=level, diagnostics={})
        return held_together(found, options.level, family)

    for (condition, action), (members, *shown, ours, theirs, unseen) in zip(
        words, sums, strict=True
    ):
        is_known = whole.gain.verdict != "unidentified"
        value = gain = refused(_TOO_FEW, options.level) if is_known else whole.gain
        share, units = float(members.sum() / sums[:, 0].sum()), min(map(effective_count, shown))
        if is_known and units >= _FEWEST_UNITS:
            # The rows that chose a rule flatter it, and the folds' policies may have other rules.
            luck = {"cross-validation": towards(float((unseen - ours).sum() / members.sum()))}
            of_value, of_gain = (
                Score(*mean_and_influence(x, members), bias_bounds=luck)
                for x in (ours, ours - theirs)
            )
            value = estimate(whole.value, of_value, share, units)
            gain = estimate(whole.gain, of_gain * (-1 if options.minimize else 1), share, units)
        gain = refused(_OF_A_SHIFT, options.level) if is_shift else gain
        rules.append(ScoredRule(condition, action, share, value, gain))
    return rules


def _sums(
    batch: Batch, tree: TreePolicy, own: Nuisances, held_out: Nuisances, baseline: Nuisances | None
) -> FloatArray:
    """Return by (rule, column, influence term) the sums of 1, of two ratios and of three scores."""

    def scores(nuisances: Nuisances) -> FloatArray:
        q, v = nuisances.q_and_v(batch)
        return v + nuisances.ratio(batch) * (batch.log.reward - q)

    if baseline is None:
        q, ratio = own.q_and_v(batch)[0], own.observed(batch)
        theirs = q + ratio * (batch.log.reward - q)
    else:
        ratio, theirs = baseline.ratio(batch), scores(baseline)
    columns = [np.ones(batch.steps), own.ratio(batch), ratio, scores(own), theirs, scores(held_out)]
    shape = (len(tree.to_pandas()), batch.clusters.term_count)
    cell = tree.apply(batch.log.observation) * shape[1] + batch.clusters.term
    sums = (totals(cell, batch.analysis_weights * x, shape[0] * shape[1]) for x in columns)
    return np.stack([each.reshape(shape) for each in sums], axis=1)
