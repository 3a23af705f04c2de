"""Does the log cover the target? What the counted model says."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opegym_evaluators.data import Estimand, is_shunned, margin
from opegym_evaluators.nuisance.model_errors import first_order_errors
from opegym_evaluators.nuisance.per_step import per_step_model
from opegym_evaluators.nuisance.rollout import Rollout, roll_out
from opegym_evaluators.nuisance.support import MOST_UNCOVERED
from opegym_evaluators.premises.gaps import gaps_in_table
from opegym_evaluators.premises.independence import shared_cells
from opegym_evaluators.premises.overlap import no_overlap
from opegym_evaluators.results import BiasBound, Finding, Interval, Score, tested

_MOST_UNVISITED_MASS = 0.25  # In steps an episode. Past it, the backoff decides the value.
_MOST_ENDLESS_MASS = 1e-3


def visited_cells(estimand: Estimand, score: Score, weighted: bool = False) -> Iterator[Finding]:
    """Yield the checks that the log shows what follows each cell that the target would meet."""
    rollout = roll_out(estimand, weighted)
    yield tested(
        "endless-episodes",
        rollout.endless,
        fails=rollout.endless > _MOST_ENDLESS_MASS,
        message=f"In the fitted model, {rollout.endless:.1%} of the target's episodes still run "
        f"after {len(rollout.stages):,} steps. Declare horizon=, or use gamma below 1.",
    )
    yield from shared_cells(estimand, score, weighted)
    mass = rollout.unvisited_mass
    if mass > MOST_UNCOVERED and (finding := _leaves_the_log(estimand, weighted)) is not None:
        yield finding
    elif mass > 0:
        gaps = gaps_in_table(estimand, rollout)
        yield _unvisited(
            mass,
            mass > _MOST_UNVISITED_MASS,
            bias_bound=_worst_cases(estimand, rollout),
            assumes=estimand.returns.assumes,
            lasting=gaps.lasting_share,
            gaps=gaps.largest,
        )
    else:
        yield _unvisited(mass, False)


def allowed_for_cells(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield a note on unvisited cells, which a proven bound already allows for."""
    yield _unvisited(per_step_model(estimand).unvisited_mass, False)


def _unvisited(mass: float, fails: bool, **effects: Any) -> Finding:
    message = (
        f"The target would take {mass:.2g} steps an episode on observations and actions that "
        "the log never shows together. The interval allows for them; explore more to narrow it."
    )
    return tested(
        "unvisited-cells", mass, fails=fails, notable=mass > 0, message=message, **effects
    )


def _worst_cases(estimand: Estimand, rollout: Rollout) -> BiasBound:
    """Return how far the value moves if each unvisited cell pays the least or the most that it could."""
    (low, high), below, above = estimand.returns.rewards, 0.0, 0.0
    for step, unvisited in enumerate(rollout.unvisited):
        q, (least, most) = rollout.values[step].q, rollout.value_range_after(step)
        below += float((unvisited * np.maximum(q - low - least, 0)).sum())
        above += float((unvisited * np.maximum(high + most - q, 0)).sum())
    return BiasBound(below, above)


def _leaves_the_log(estimand: Estimand, weighted: bool) -> Finding | None:
    """Return a bound if the target takes actions that the logger shuns."""
    # Stopping at the first unvisited cell counts each episode once.
    covered = roll_out(estimand, weighted, False)
    shunned = 0.0
    for step, stage in enumerate(covered.stages):
        state_visits = covered.counts(step).known.sum(axis=1, keepdims=True)
        shunned += (
            covered.unvisited[step] * is_shunned(state_visits, stage.policy.probabilities)
        ).sum()
    if shunned <= MOST_UNCOVERED:
        return None
    lost = np.array([mass.sum() for mass in covered.unvisited])
    worst, best = estimand.returns.remaining(np.arange(len(lost)))
    # The covered part is uncertain, and so is the share that leaves it.
    noise, share = first_order_errors(estimand, covered), covered.unvisited_mass
    share_error = np.sqrt(max(share * (1 - share), 0) / estimand.data.clusters.count)
    error = margin(noise.influence, estimand.options.level, float(noise.unseen_variance.sum()))
    error += 2 * estimand.returns.possible.width * share_error
    bound = Interval(covered.value + lost @ worst - error, covered.value + lost @ best + error)
    lasting = float(lost @ (best - worst))
    return no_overlap(estimand, share, bound, lasting, gaps_in_table(estimand, covered))
