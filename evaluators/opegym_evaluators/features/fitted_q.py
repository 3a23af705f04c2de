"""`fqe`, and its cross-fitted Q for `dr` and `wdr`. Backups take the target's expectation."""

from functools import reduce

import numpy as np

from opegym_core.arrays import FloatArray, ratio
from opegym_core.errors import NotApplicableError
from opegym_evaluators import validity
from opegym_evaluators.estimate import Notice
from opegym_evaluators.features.iterated import iterate
from opegym_evaluators.features.linear import Basis, LinearQ, Sums
from opegym_evaluators.features.transitions import Transitions
from opegym_evaluators.question import Answer, Question

_SUBSAMPLES = 8
_MOST_OVERSHOOT = 0.25
_LEAST_SAMPLE_SIZE, _LEAST_EFFICIENCY = 50, 0.2


def cross_fitted(question: Question) -> tuple[FloatArray, FloatArray]:
    """Return Q(o, a) and V(o) for each row, from models that never saw its episode."""
    data, log, options = Transitions(question), question.log, question.options
    splits = question.evidence.splits(options.folds, options.seed)
    q, v = np.zeros((2, log.steps))
    if options.q_model is None:
        basis = Basis(data)
        parts = [Sums.of(data, basis, test) for _, test in splits]
        whole = reduce(Sums.plus, parts)
    for fold, (train, test) in enumerate(splits):
        rows = np.flatnonzero(test[log.episode])
        if options.q_model is None:
            q[rows], v[rows] = LinearQ(
                data, basis, whole.plus(parts[fold], -1) if len(splits) > 1 else whole
            ).predict(rows)
        else:
            q[rows], v[rows] = (values[rows] for values in iterate(data, options.q_model, train))
    # Any baseline is valid, but one that diverged only adds noise.
    return (0 * q, 0 * v) if _diverged(question, v) else (q, v)


def _diverged(question: Question, values: FloatArray) -> bool:
    low, high = question.possible_returns
    room = _MOST_OVERSHOOT * max(high - low, 1e-9 * abs(high))
    return bool(np.mean((values < min(low, 0) - room) | (values > max(high, 0) + room)) > 0.02)


def estimate_with_features(question: Question) -> Answer:
    if question.target.policy.has_memory:
        raise NotApplicableError("'fqe' needs a target without memory. Use 'wpdis' or 'wdr'.")
    data, answer = Transitions(question), Answer(0.0)
    values = _linear(data, answer) if question.options.q_model is None else _iterated(data, answer)
    validity.require_no_confounding(question, answer)
    validity.require_fixed_logger(question, answer)
    answer.diagnostics["pooled"] = data.pooled
    answer.assumptions.append(
        "The regressor can represent the target's Q-function, also where the log is thin."
    )
    answer.assumptions += [validity.WHOLE_STATE] * (question.evidence.longest > 1) + [
        validity.SAME_EVERY_STEP
    ] * data.pooled
    if _diverged(question, values):
        answer.diagnostics["formula_value"], answer.interval = (
            answer.value,
            question.possible_returns,
        )
        answer.value = float(np.clip(answer.value, *question.possible_returns))
        message = (
            "Fitted Q-values left the possible range. Try another q_model=, or a smaller gamma."
        )
        answer.warnings.insert(0, Notice("diverged", message))
    return answer


def _linear(data: Transitions, answer: Answer) -> FloatArray:
    log, basis = data.log, Basis(data)
    sums = Sums.of(data, basis, np.ones(len(log), dtype=bool))
    fit = LinearQ(data, basis, sums)
    values = fit.predict(np.arange(log.steps))[1]
    first = values[log.first_rows]
    weight, influence, residual = fit.row_terms()
    answer.value = float(first.mean())
    answer.influence = np.clip(
        np.add.reduceat(influence, log.first_rows) + (first - answer.value) / len(log), -1e70, 1e70
    )
    coarse = float(LinearQ(data, basis, sums, coarse=True).predict(log.first_rows)[1].mean())
    answer.slack = (abs(coarse - answer.value),) * 2

    scaled = ratio(weight, np.abs(weight).max())
    size = float(ratio(np.square([scaled.sum()]), float(scaled @ scaled))[0])
    answer.diagnostics |= {"effective_steps": size, "coarser_model_value": coarse}
    # Over many backups a small error in each compounds, so there the weights must be nearly even.
    if size < max(_LEAST_SAMPLE_SIZE, _LEAST_EFFICIENCY * log.steps * data.pooled):
        answer.warnings.append(
            Notice(
                "extrapolation",
                f"The estimate rests on about {size:,.0f} of {log.steps:,} steps, so it leans on the "
                "regressor where the log is thin. Log with a policy nearer the target.",
            )
        )
    _check_residuals(data, residual, answer)
    return values


def _check_residuals(data: Transitions, residual: FloatArray, answer: Answer) -> None:
    """What the features leave unexplained of a reward should not follow the step before, or the step."""
    log = data.log
    later = np.flatnonzero(data.usable & (log.step > 0))
    if (
        len(later) < 30
        or residual[later].var() < 0.05 * log.reward.var() + 1e-6 * np.abs(log.reward).max() ** 2
    ):
        return

    def follows(values: FloatArray) -> bool:
        products = residual[later] * (values - values.mean())
        return bool(abs(products.sum()) > 3.5 * np.sqrt(products @ products))

    if follows(residual[later - 1]) or follows(
        log.action[later - 1].reshape(len(later), -1)[:, 0].astype(float)
    ):
        message = (
            "The step before predicts the reward, so the observation is not the whole state. "
            "Add its history, or record propensities."
        )
        answer.warnings.append(Notice("hidden-state", message))
    if data.pooled and follows(log.step[later].astype(float)):
        answer.warnings.append(validity.changing_dynamics("Use pool=False."))


def _iterated(data: Transitions, answer: Answer) -> FloatArray:
    """Refits on disjoint parts of the log show the regressor's own variance, and its bias on less data."""
    log, model = data.log, data.question.options.q_model
    values = iterate(data, model, np.ones(len(log), dtype=bool))[1]
    answer.value, answer.influence = float(values[log.first_rows].mean()), np.zeros(len(log))
    answer.blocks = blocks = min(_SUBSAMPLES, len(log))
    parts = [np.arange(len(log)) % blocks == block for block in range(blocks)]
    refits = np.array(
        [iterate(data, model, part)[1][log.first_rows[part]].mean() for part in parts]
    )
    answer.influence[:blocks] = (refits - refits.mean()) / np.sqrt(blocks * max(blocks - 1, 1))
    answer.slack = (abs(refits.mean() - answer.value),) * 2
    return values
