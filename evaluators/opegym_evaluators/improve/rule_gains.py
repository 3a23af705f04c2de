"""What each rule of a tree gains: the mean doubly robust score of the rows that meet it."""

from dataclasses import dataclass, replace

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.learned.tree import TreePolicy
from opegym_evaluators.data import Batch, Estimand, mean_and_influence
from opegym_evaluators.decisions.gain import ValueAndGain, held_together, refused
from opegym_evaluators.estimators.base import Nuisances
from opegym_evaluators.inference.folds import rotated_estimand, with_dependence
from opegym_evaluators.inference.infer import student_interval, with_reach
from opegym_evaluators.inference.joint import shared_level
from opegym_evaluators.results import Estimate, Score
from opegym_evaluators.results.score import effective_count

_FEWEST_UNITS = 10
_TOO_FEW = f"Under {_FEWEST_UNITS} held-out units show what the policy or the baseline does here."


@dataclass(frozen=True)
class ScoredRule:
    """One rule of a tree, and what the held-out episodes show of the rows that it is for.

    Attributes
    ----------
    condition, action : str
        Which rows the rule is for, and what it does there, as the policy prints them.
    share : float
        The weighted share of those episodes that meet the condition.
    value, gain : Estimate
        The value there, and the improvement on the baseline. With folds, these are of the folds'
        policies, which may have other rules.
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
    words, options, ours = tree.to_pandas().to_numpy(), held_out.options, Nuisances(held_out)
    if len(words) == 1:
        return [ScoredRule(words[0, 0], words[0, 1], 1.0, *whole)]
    other = rotated_estimand(held_out)
    rivals = Nuisances(other or held_out), baseline and Nuisances(baseline)
    sums = held_out.data.whole.sum(_sums, tree, ours, *rivals)
    family, folded = 2 * len(words), held_out.target.policy.folded
    level, rules = shared_level(options.level, family), []

    def estimate(like: Estimate, score: Score) -> Estimate:
        interval = student_interval(score, level)
        precision = like.precision and with_reach(like.precision, score, interval, level)
        found = replace(like, value=score.value, interval=interval, precision=precision)
        found = replace(found, method="dr", level=level, diagnostics={})
        return held_together(found, options.level, family)

    for (condition, action), (members, *shown, own, less, moved) in zip(words, sums, strict=True):
        is_known = whole.gain.verdict != "unidentified"
        value = gain = refused(_TOO_FEW, options.level) if is_known else whole.gain
        if is_known and min(map(effective_count, shown)) >= _FEWEST_UNITS:
            of_value, of_gain, luck = (
                mean_and_influence(x, members) for x in (own, own - less, moved)
            )
            scores = [Score(*of_value), Score(*of_gain)]
            if folded is not None:
                shared = (luck[1], of_gain[1], folded.folds, options.minimize)
                scores = [with_dependence(score, *shared) for score in scores]
            value = estimate(whole.value, scores[0])
            gain = estimate(whole.gain, scores[1] * (-1 if options.minimize else 1))
        share = float(members.sum() / sums[:, 0].sum())
        rules.append(ScoredRule(condition, action, share, value, gain))
    return rules


def _sums(
    batch: Batch, tree: TreePolicy, ours: Nuisances, rotated: Nuisances, theirs: Nuisances | None
) -> FloatArray:
    """Return sums by (rule, column, influence term), of the columns that are listed below."""
    reward, (q, v), ratio = batch.log.reward, ours.q_and_v(batch), ours.ratio(batch)
    their_q, their_v = (q, q) if theirs is None else theirs.q_and_v(batch)
    their_ratio = ours.observed(batch) if theirs is None else theirs.ratio(batch)
    columns = [
        np.ones(batch.steps),
        ratio,
        their_ratio,
        v + ratio * (reward - q),
        their_v + their_ratio * (reward - their_q),
        (rotated.ratio(batch) - ratio) * (reward - q),
    ]
    shape = (len(tree.to_pandas()), batch.clusters.term_count)
    cell = tree.apply(batch.log.observation) * shape[1] + batch.clusters.term
    sums = (totals(cell, batch.analysis_weights * x, shape[0] * shape[1]) for x in columns)
    return np.stack([each.reshape(shape) for each in sums], axis=1)
