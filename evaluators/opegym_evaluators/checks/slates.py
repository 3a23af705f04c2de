"""May a slate be weighed slot by slot?"""

from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals
from opegym_evaluators.checks.improbable import LEAST_SAMPLE_SIZE
from opegym_evaluators.checks.units import check_unit_count
from opegym_evaluators.fits.censoring import fit_weights
from opegym_evaluators.fits.outcomes import linear_model
from opegym_evaluators.fits.recorded import clear_excess
from opegym_evaluators.fits.slates import slate_weights, slots_of
from opegym_evaluators.fits.support import MOST_UNCOVERED
from opegym_evaluators.results import Allowance, Finding, Score, passed, tested
from opegym_evaluators.sample import Question, effective_count, margin
from opegym_evaluators.sample.clustering import action_design_effect

_CLEAR = 3.3  # Standard errors.
_MEAN_WEIGHT_LEVEL = 0.999
_WHOLE = "Record the whole slate's propensity, and use 'wdr'."


def true_slot_propensities(question: Question, score: Score) -> Iterator[Finding]:
    """Each slot's propensity is the logger's probability of that item in that slot."""
    sample, excess = question.sample.thinned, 0.0
    slots = slots_of(sample)
    for item, propensity in zip(slots.items.T, slots.propensity.T, strict=True):
        sums = np.column_stack([totals(item, propensity**-power, 0) for power in range(3)])
        excess = max(
            excess, clear_excess(sums[None], action_design_effect(sample, propensity, item))
        )
    yield tested(
        "wrong-propensities",
        excess,
        fails=excess > 0,
        message=f"An item filled a slot {excess:.2f} times as often as its propensities allow. Check "
        "that each column holds the probability of that item in that slot, whatever the others hold.",
        assumes=("The recorded propensities are the probabilities that the logger really used.",),
    )


def covered_slots(question: Question, score: Score) -> Iterator[Finding]:
    """In every slot, the logger often enough shows what the target would."""
    sample, found = question.sample, slate_weights(question)
    ratios = found.ratios * fit_weights(sample, question.options)[:, None]
    size = min(map(effective_count, ratios.T))
    yield tested(
        "low-sample-size",
        size,
        fails=size < LEAST_SAMPLE_SIZE,
        message=f"In one slot, only about {size:.0f} rows show what the target would. Collect more, "
        "or log with a policy nearer the target.",
        diagnostics={"effective_sample_size": size},
    )
    if sample.units.declared is not None:
        yield check_unit_count(min(effective_count(sample.units.terms(x)) for x in ratios.T))
    means = [sample.units.mean(column) for column in ratios.T]
    gaps = [abs(1 - x) for x, errors in means if abs(1 - x) > margin(errors, _MEAN_WEIGHT_LEVEL)]
    gap = max(gaps, default=0.0)
    room = gap * question.returns.possible.width
    yield tested(
        "mean-weight",
        gap,
        fails=gap > MOST_UNCOVERED,
        message=f"A slot's weights are off their total by {gap:.1%}: the log misses some of what "
        "the target shows, or the propensities are wrong. Check them, and explore more.",
        allowance=Allowance(room, room),
    )


def separate_slots(question: Question, score: Score) -> Iterator[Finding]:
    """The reward adds up over the slots, and the weights allow for how the logger links them."""
    found, options = slate_weights(question), question.options
    model = linear_model(question.sample, options.folds, options.seed)
    interaction = _in_pairs(question, question.log.reward - model.held_out)
    yield tested(
        "slots-interact",
        interaction,
        fails=interaction > _CLEAR,
        message=f"The target's items earn more, or less, together than apart. {_WHOLE}",
        assumes=("A slate's reward is a sum over its slots, whatever the other slots hold.",),
    )
    if found.slots.inverse_moments is not None:
        same = "The logger's way of combining items does not depend on the observation."
        yield passed(
            "slots-depend", "The weights allow for how items go together.", assumes=(same,)
        )
        return
    linked = _in_pairs(question, np.ones(len(found.weight)))
    yield tested(
        "slots-depend",
        linked,
        fails=found.slots.depend or linked > _CLEAR,
        message=f"One slot's item limits another's, in a way that the log cannot show. {_WHOLE}",
        assumes=("The logger filled each slot independently of the others.",),
    )


def _in_pairs(question: Question, values: FloatArray) -> float:
    """Return Σ value · (ρ_j − 1)(ρ_k − 1) over rows and pairs of slots, in standard errors."""
    found, units = slate_weights(question), question.sample.units
    centred = found.ratios - 1
    values = values * fit_weights(question.sample, question.options)
    terms = units.terms(values * sum(centred[:, j] * centred[:, k] for j, k in found.slots.pairs))
    # A rare pair may be absent from the log, which would then understate the variance.
    squares = (centred**2).mean(axis=0)
    expected = values @ values * sum(squares[j] * squares[k] for j, k in found.slots.pairs)
    return float(ratio(abs(terms.sum()), np.sqrt(max(terms @ terms, expected))))
