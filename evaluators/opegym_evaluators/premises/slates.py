"""May a slate be weighed slot by slot?"""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from opegym_core.arrays import FloatArray, ratio, totals
from opegym_evaluators.data import STRICT, Estimand, effective_count
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.outcomes import linear_model
from opegym_evaluators.nuisance.propensities import action_design_effect, clear_excess
from opegym_evaluators.nuisance.slates import slate_weights, slots_of
from opegym_evaluators.nuisance.support import Uncovered
from opegym_evaluators.premises.independence import LEAST_SAMPLE_SIZE, check_unit_count
from opegym_evaluators.premises.overlap import check_coverage, clear_gap, excess_weight
from opegym_evaluators.results import Finding, Score, passed, tested

_WHOLE = "Record the whole slate's propensity, and use 'wdr'."


def true_slot_propensities(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the check that each propensity is the logger's chance of that item in that slot."""
    data, excess = estimand.data.thinned, 0.0
    slots = slots_of(data)
    for item, propensity in zip(slots.items.T, slots.propensity.T, strict=True):
        sums = np.column_stack([totals(item, propensity**-power, 0) for power in range(3)])
        excess = max(excess, clear_excess(sums[None], action_design_effect(data, propensity, item)))
    yield tested(
        "wrong-propensities",
        excess,
        fails=excess > 0,
        message=f"An item filled a slot {excess:.2f} times as often as its propensities allow. Check "
        "that each column holds the probability of that item in that slot, whatever the others hold.",
        assumes=("The recorded propensities are the probabilities that the logger really used.",),
    )


def covered_slots(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the checks that in every slot, the logger often enough shows what the target would."""
    data, found = estimand.data, slate_weights(estimand)
    ratios = found.ratios * fit_weights(data, estimand.options)[:, None]
    size = min(map(effective_count, ratios.T))
    yield tested(
        "low-sample-size",
        size,
        fails=size < LEAST_SAMPLE_SIZE,
        message=f"In one slot, only about {size:.0f} rows show what the target would. Collect more, "
        "or log with a policy nearer the target.",
        diagnostics={"effective_sample_size": size},
    )
    if data.clusters.declared is not None:
        yield check_unit_count(min(effective_count(data.clusters.sums(x)) for x in ratios.T))
    gaps = [clear_gap(*data.clusters.mean(column)) for column in ratios.T]
    yield from excess_weight(min(gaps))
    share = max(*gaps, 0.0)
    yield check_coverage(estimand, Uncovered(share, share))


def separate_slots(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the checks that the reward adds up over the slots, and the weights allow for their links."""
    found, options = slate_weights(estimand), estimand.options
    model = linear_model(estimand.data, options.folds, options.seed)
    interaction = _in_pairs(estimand, estimand.log.reward - model.held_out)
    yield tested(
        "slots-interact",
        interaction,
        fails=2 * ndtr(-interaction) < STRICT,
        message=f"The target's items earn more, or less, together than apart. {_WHOLE}",
        assumes=("A slate's reward is a sum over its slots, whatever the other slots hold.",),
    )
    if found.slots.inverse_moments is not None:
        same = "The logger's way of combining items does not depend on the observation."
        yield passed(
            "slots-depend", "The weights allow for how items go together.", assumes=(same,)
        )
        return
    linked = _in_pairs(estimand, np.ones(len(found.weight)))
    yield tested(
        "slots-depend",
        linked,
        fails=found.slots.depend or 2 * ndtr(-linked) < STRICT,
        message=f"One slot's item limits another's, in a way that the log cannot show. {_WHOLE}",
        assumes=("The logger filled each slot independently of the others.",),
    )


def _in_pairs(estimand: Estimand, values: FloatArray) -> float:
    """Return Σ value · (ρ_j − 1)(ρ_k − 1) over rows and pairs of slots, in standard errors."""
    found, units = slate_weights(estimand), estimand.data.clusters
    centred = found.ratios - 1
    values = values * fit_weights(estimand.data, estimand.options)
    terms = units.sums(values * sum(centred[:, j] * centred[:, k] for j, k in found.slots.pairs))
    # A rare pair may be absent from the log, which would then understate the variance.
    squares = (centred**2).mean(axis=0)
    expected = values @ values * sum(squares[j] * squares[k] for j, k in found.slots.pairs)
    return float(ratio(abs(terms.sum()), np.sqrt(max(terms @ terms, expected))))
