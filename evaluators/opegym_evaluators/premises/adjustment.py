"""Adjustment: do the weights balance the actions?"""

from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_evaluators.data import Batch, Estimand, cached
from opegym_evaluators.data.choices import target_choices
from opegym_evaluators.nuisance.features import cells_of, observed_columns, standardised
from opegym_evaluators.nuisance.fitted_logger import batches
from opegym_evaluators.nuisance.propensities import (
    audit_propensities,
    fit_propensities,
    has_true_propensities,
    propensity_source,
)
from opegym_evaluators.premises.balance import WeightedRows
from opegym_evaluators.premises.drift import (
    check_drift,
)
from opegym_evaluators.premises.hidden_state import check_hidden_state
from opegym_evaluators.premises.private_information import (
    NO_CONFOUNDER,
    check_logger_memory,
    check_private_information,
    logger_memory_p,
)
from opegym_evaluators.results import (
    Finding,
    assumed,
    passed,
    tested,
    untested,
)

_PRODUCT_ENTRIES = 10_000_000
_NO_HINT = 0.1
_LONE_LABELS = (
    "Most labels of {!r} occur once, so nothing can adjust for them. Give it as a number or in "
    "groups, or leave it out of the observation."
)
_NO_ROBUST_ESTIMATE = (
    "The target is known only at the logged actions, so no outcome model can correct an error in "
    "fitted propensities. Give the whole policy, or record the propensities."
)


def check_propensities(estimand: Estimand) -> Iterator[Finding]:
    """Yield the checks that the propensities are the logger's, whether recorded or estimated."""
    data, source = estimand.data, propensity_source(estimand)
    if source == "recorded":
        yield check_recorded(data)
        return
    fitted, continuous = source == "fitted", data.info.action_space.counts is None
    if fitted and not _has_robust_estimate(estimand):
        yield untested("imbalance", _NO_ROBUST_ESTIMATE)
    elif fitted:  # Counted propensities balance every observation exactly.
        yield check_balance(estimand)
    if data.discrete or not has_true_propensities(data):
        yield check_private_information(data)
    else:
        yield assumed("logger-saw-more", NO_CONFOUNDER)
    if data.longest > 1:
        yield check_logger_memory(data)
        # A hidden state is harmless if the logger clearly did not act on it.
        if logger_memory_p(data) < _NO_HINT:
            yield check_hidden_state(data)
    if fitted and not continuous and batches(data) is not None:
        yield passed("adaptive-log", "The propensities are fitted for each version of the logger.")
    else:
        yield check_drift(data)


def _has_robust_estimate(estimand: Estimand) -> bool:
    """Return whether Q can be averaged over the target, or it has one action on each row."""
    if isinstance(estimand.target.policy, Policy) or np.isin(estimand.target.taken, (0, 1)).all():
        return True
    try:
        target_choices(estimand)
    except NotApplicableError:
        return False
    return True


def check_recorded(data: Batch) -> Finding:
    """Return the check that no action is more frequent than its recorded propensities allow."""
    fault, excess, _ = audit_propensities(data)
    if fault is not None:
        return Finding("wrong-propensities", "failed", excess, fault.message, fault)
    if data.info.action_space.counts is None:
        return passed("wrong-propensities", "Wrong densities would show in the mean weight.")
    return tested("wrong-propensities", excess, fails=False, message="")


@cached
def check_balance(estimand: Estimand) -> Finding:
    """Return the check that balancing the observation's columns exactly would not move the value."""
    log, found = estimand.log, WeightedRows.of(estimand, fit_propensities(estimand))
    if not (columns := observed_columns(log)):
        return passed("imbalance", "There is no observation to balance.")
    cells, numbers = {}, []
    for name, (space, values) in columns.items():
        is_text = isinstance(space, spaces.Finite) and isinstance(space.labels[0], str)
        cells[name] = cells_of(values, labels=is_text)
        if is_text and 2 * len(np.unique(values)) > len(values):
            return untested("imbalance", _LONE_LABELS.format(name))
        if not is_text or cells[name].max() == 1:
            numbers.append(np.nan_to_num(values - np.nan_to_num(np.nanmedian(values))))
    shift = found.shift_by([*cells.values(), log.step], _with_products(numbers, found))
    worst = list(cells)[found.worst_of(list(cells.values()))]
    return tested(
        "imbalance",
        shift.z,
        fails=shift.is_clear,
        message="After weighting, the rows with the target's actions still differ from the whole "
        "log, in a way that the outcome model misses too. That moves the value by about "
        f"{abs(shift.size):.2g}. The worst single column is {worst!r}. Pass a better "
        "propensity_model= or q_model=, give labels as text, or record the propensities.",
        bias_bound=shift.bias_bound,
    )


def _with_products(numbers: list[FloatArray], found: WeightedRows) -> FloatArray | None:
    """Return the standardised numbers, and the products of the pairs that memory and rows allow."""
    if not numbers:
        return None
    log, columns = found.data.log, standardised(np.column_stack(numbers).astype(np.float64))
    count = int(np.sqrt(2 * min(_PRODUCT_ENTRIES / log.steps, log.steps / 25)))
    predictive = np.argsort(-np.abs(log.reward @ columns), kind="stable")[:count]
    left, right = predictive[np.array(np.triu_indices(len(predictive)))]
    inner = columns.clip(-3, 3)
    return np.hstack([columns, inner[:, left] * inner[:, right]])
