"""Does the log cover the target? What the counted model says."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opegym_evaluators.checks.overlap import no_overlap
from opegym_evaluators.checks.units import shared_cells
from opegym_evaluators.fits.per_step import per_step_model
from opegym_evaluators.fits.rollout import Rollout, first_order_errors, roll_out
from opegym_evaluators.fits.support import MOST_UNCOVERED
from opegym_evaluators.results import Allowance, Finding, Interval, Score, tested
from opegym_evaluators.sample import Question, is_shunned, margin

_MOST_UNVISITED_MASS = 0.25  # In steps an episode. Past it, the backoff decides the value.
_MOST_ENDLESS_MASS = 1e-3


def visited_cells(question: Question, score: Score, weighted: bool = False) -> Iterator[Finding]:
    """The log shows what follows each observation and action that the target would meet."""
    rollout = roll_out(question, weighted)
    yield tested(
        "endless-episodes",
        rollout.endless,
        fails=rollout.endless > _MOST_ENDLESS_MASS,
        message=f"In the fitted model, {rollout.endless:.1%} of the target's episodes still run "
        f"after {len(rollout.stages):,} steps. Declare horizon=, or use gamma below 1.",
    )
    yield from shared_cells(question, score, weighted)
    mass = rollout.unvisited_mass
    if mass > MOST_UNCOVERED and (finding := _leaves_the_log(question, weighted)) is not None:
        yield finding
    elif mass > 0:
        allowance, assumes = _worst_cases(question, rollout), question.returns.assumes
        yield _unvisited(mass, mass > _MOST_UNVISITED_MASS, allowance=allowance, assumes=assumes)
    else:
        yield _unvisited(mass, False)


def visited_weighted_cells(question: Question, score: Score) -> Iterator[Finding]:
    """Likewise, in the model whose rows count for their inverse propensities."""
    return visited_cells(question, score, weighted=True)


def allowed_for_cells(question: Question, score: Score) -> Iterator[Finding]:
    """A proven bound already allows for unvisited cells, so they only earn a note."""
    yield _unvisited(per_step_model(question).unvisited_mass, False)


def _unvisited(mass: float, fails: bool, **effects: Any) -> Finding:
    message = (
        f"The target would take {mass:.2g} steps an episode on observations and actions that "
        "the log never shows together. The interval allows for them; explore more to narrow it."
    )
    return tested(
        "unvisited-cells", mass, fails=fails, notable=mass > 0, message=message, **effects
    )


def _worst_cases(question: Question, rollout: Rollout) -> Allowance:
    """Return how far the value moves if each unvisited cell pays the least or the most that it could."""
    (low, high), below, above = question.returns.rewards, 0.0, 0.0
    for step, unvisited in enumerate(rollout.unvisited):
        q, (least, most) = rollout.values[step].q, rollout.value_range_after(step)
        below += float((unvisited * np.maximum(q - low - least, 0)).sum())
        above += float((unvisited * np.maximum(high + most - q, 0)).sum())
    return Allowance(below, above)


def _leaves_the_log(question: Question, weighted: bool) -> Finding | None:
    """Return a bound if the target takes actions that the logger shuns."""
    # Stopping at the first unvisited cell counts each episode once.
    covered = roll_out(question, weighted, False)
    shunned = 0.0
    for step, stage in enumerate(covered.stages):
        state_visits = covered.counts(step).known.sum(axis=1, keepdims=True)
        shunned += (
            covered.unvisited[step] * is_shunned(state_visits, stage.policy.probabilities)
        ).sum()
    if shunned <= MOST_UNCOVERED:
        return None
    lost = np.array([mass.sum() for mass in covered.unvisited])
    worst, best = question.returns.remaining(np.arange(len(lost)))
    # The covered part is uncertain, and so is the share that leaves it.
    noise, share = first_order_errors(question, covered), covered.unvisited_mass
    share_error = np.sqrt(max(share * (1 - share), 0) / question.sample.units.count)
    room = margin(noise.influence, question.options.level, float(noise.unseen_variance.sum()))
    room += 2 * question.returns.possible.width * share_error
    bound = Interval(covered.value + lost @ worst - room, covered.value + lost @ best + room)
    return no_overlap(question, share, bound)
