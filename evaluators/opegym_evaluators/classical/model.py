"""`model`: the target's exact value in the counted model (Yin and Wang's estimator, or pooled)."""

from dataclasses import dataclass

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals
from opegym_evaluators import coverage, validity
from opegym_evaluators.cells import UNKNOWN
from opegym_evaluators.classical.counted import CountedModel, Rollout
from opegym_evaluators.estimate import Interval, Notice
from opegym_evaluators.evidence import Evidence
from opegym_evaluators.intervals import margin
from opegym_evaluators.merging import places
from opegym_evaluators.question import Answer, Question

_MOST_UNVISITED_MASS = 0.25
_MOST_ENDLESS_MASS = 1e-3


@dataclass(frozen=True)
class Errors:
    """How each part of the log moves the estimate, to first order."""

    influence: FloatArray
    cell_variance: FloatArray
    #: By cell: the variance that one more extreme outcome would add. It keeps a cell that was
    #: seen once, or always alike, from passing for certain.
    unseen_variance: FloatArray


def roll_out(
    question: Question,
    backoff: bool | None = None,
    left_out: int | None = None,
    most_steps: int | None = None,
) -> Rollout:
    """Run the target in the model counted from all episodes, or from all but one fold."""
    evidence, pooled = question.evidence, question.pooled
    key = (pooled, 1 if left_out is None else question.options.folds, left_out)
    model = evidence.once(("counted", *key), lambda: CountedModel(evidence, *key))
    backoff = question.options.unvisited == "backoff" if backoff is None else backoff
    longest_run = max(2000, 2 * evidence.longest) if pooled else evidence.longest
    horizon = evidence.horizon
    if most_steps is not None and most_steps < evidence.longest:
        horizon, longest_run = None, most_steps
    return Rollout(model, question.target.tables, question.gamma, horizon, longest_run, backoff)


def first_order_errors(question: Question, rollout: Rollout) -> Errors:
    """Each row adds the term D_c (r + γV(s') − its cell's mean) / n_c, with D the occupancy."""
    model = rollout.model
    occupancy, swing = np.zeros(model.size), np.zeros(model.size)
    worth = np.zeros(len(model.origin))
    reward_span = question.rewards[1] - question.rewards[0]
    for stage, cells, following in rollout.layer_cells():
        mass = stage.mass.sum(axis=0).ravel()
        occupancy[cells] += mass
        ahead_span = rollout.gamma * np.ptp(reachable(question, following))
        swing[cells] += mass * min(reward_span + ahead_span, question.possible_returns.width)
        ahead = rollout.flows(stage) * following[:, stage.layer.destination]
        worth[stage.layer.span] += rollout.gamma * ahead.sum(axis=0)
    worth -= totals(model.origin, worth * model.chance, model.size)[model.origin]
    first_values = rollout.values[0][0, :-1]
    influence, cell_variance = question.evidence.total(
        _summed_errors,
        model,
        ratio(occupancy, model.visits),
        worth / model.moves[model.origin],
        (first_values - model.start @ first_values) / question.evidence.episodes,
    )
    return Errors(influence, cell_variance, ratio(swing / 2, model.visits) ** 2)


def _summed_errors(
    part: Evidence,
    model: CountedModel,
    by_reward: FloatArray,
    by_move: FloatArray,
    by_start: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    log, cells, cell = part.log, part.cells, model.cells_of(part)
    moved = cells.outcome != UNKNOWN
    by_row = by_reward[cell] * (log.reward - model.mean_reward[cell])
    by_row[moved] += by_move[places(model.keys, (cell * (cells.states + 1) + cells.outcome)[moved])]
    by_episode = np.add.reduceat(by_row, log.first_rows) + by_start[cells.state[log.first_rows]]
    return part.folded(by_episode), totals(cell, by_row**2, model.size)


def reachable(question: Question, values: FloatArray) -> FloatArray:
    """Leave out the ending's value of 0 if only the horizon ever ends an episode."""
    return values if question.evidence.ends_early else values[:, :-1]


def estimate_model(question: Question) -> Answer:
    rollout = roll_out(question)
    answer = model_answer(question, rollout, first_order_errors(question, rollout))
    validity.require_fixed_logger(question, answer)
    return answer


def model_answer(question: Question, rollout: Rollout, errors: Errors) -> Answer:
    """Return the plug-in value, with room for what unvisited cells could hide."""
    answer = Answer(rollout.value, errors.influence, float(errors.unseen_variance.sum()))
    validity.require_markov(question, answer)
    unvisited = float(sum(stage.unvisited.sum() for stage in rollout.stages))
    answer.diagnostics["unvisited_mass"] = unvisited
    if rollout.endless > _MOST_ENDLESS_MASS:
        answer.warnings.append(
            Notice(
                "endless-episodes",
                f"In the fitted model, {rollout.endless:.1%} of the target's episodes still run "
                f"after {len(rollout.stages):,} steps. Declare horizon=, or use gamma below 1.",
            )
        )
    if unvisited > 0:
        _allow_for_unvisited(question, rollout, answer, unvisited)
    return answer


def _allow_for_unvisited(question: Question, rollout: Rollout, answer: Answer, mass: float) -> None:
    low, high = question.rewards
    below = above = 0.0
    for stage, q, following in zip(
        rollout.stages, rollout.q_values, rollout.values[1:], strict=True
    ):
        ahead = question.gamma * reachable(question, following)
        below += float((stage.unvisited * np.maximum(q - low - ahead.min(), 0)).sum())
        above += float((stage.unvisited * np.maximum(high + ahead.max() - q, 0)).sum())
    answer.slack = (below, above)
    answer.assumptions += question.range_assumptions()
    answer.warnings.append(validity.unvisited_cells(mass, serious=mass > _MOST_UNVISITED_MASS))
    if mass <= coverage.MOST_UNCOVERED or question.options.unvisited == "zero":
        return
    # Stopping at the first unvisited cell counts each episode once.
    covered = roll_out(question, backoff=False)
    shunned = sum(
        (
            stage.unvisited
            * coverage.is_shunned(stage.known.sum(axis=1)[:, None], stage.table.probabilities)
        ).sum()
        for stage in covered.stages
    )
    lost = np.array([stage.unvisited.sum() for stage in covered.stages])
    if shunned > coverage.MOST_UNCOVERED:
        worst, best = question.remaining_returns(np.arange(len(lost)))
        noise = first_order_errors(question, covered)
        share = float(lost.sum())
        # The covered part is uncertain, and so is the share that leaves it.
        room = margin(noise.influence, question.options.level, float(noise.unseen_variance.sum()))
        room += (
            2
            * question.possible_returns.width
            * np.sqrt(max(share * (1 - share), 0) / question.evidence.episodes)
        )
        bound = Interval(covered.value + lost @ worst - room, covered.value + lost @ best + room)
        coverage.give_up(question, answer, bound, share)
