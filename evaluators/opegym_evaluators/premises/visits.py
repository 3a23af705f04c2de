"""Does the log cover the target? What a model's visits say, be its states counted or hidden."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.data import Estimand, margin
from opegym_evaluators.nuisance.model_errors import first_order_errors
from opegym_evaluators.nuisance.per_step import per_step_model
from opegym_evaluators.nuisance.rollout import Rollout, roll_out
from opegym_evaluators.nuisance.support import MOST_UNCOVERED, Uncovered, ruled_out_cells
from opegym_evaluators.premises.gaps import gaps_in_table, ruled_out_mass
from opegym_evaluators.premises.independence import shared_cells
from opegym_evaluators.premises.overlap import check_coverage, missed_by_rows
from opegym_evaluators.results import NO_BIAS, BiasBound, Finding, Interval, Score, tested

_MOST_UNVISITED_MASS = 0.25  # In steps an episode. Past it, the backoff decides the value.
_MOST_ENDLESS_MASS = 1e-3
_FEWEST_VISITS, _MOST_THIN_SHARE, _LEAST_HIDDEN_SAMPLE_SIZE = 2, 0.02, 20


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
    mass, by_step = rollout.unvisited_mass, ruled_out_mass(estimand.data, rollout)
    ruled_out = float(sum(x.sum() for x in by_step))
    if ruled_out > MOST_UNCOVERED and (finding := _leaves_the_log(estimand, weighted)) is not None:
        yield finding
        return
    bias = _worst_cases(estimand, rollout, by_step)
    gaps = gaps_in_table(estimand, rollout) if mass else None
    # A cell may be visited, and yet be ruled out on the rows of some whom the log does not tell apart.
    if weighted and (unseen := missed_by_rows(estimand).share - ruled_out) > 0:
        bias = bias.plus(BiasBound(1, 1).times(unseen * estimand.returns.possible.width))
        mass, ruled_out = mass + unseen, ruled_out + unseen
    missed = Uncovered(mass, ruled_out)
    yield check_coverage(estimand, missed, bias, most=_MOST_UNVISITED_MASS, gaps=gaps)


def allowed_for_cells(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield a note on unvisited cells, which a proven bound already allows for."""
    missed = Uncovered(per_step_model(estimand).unvisited_mass)
    yield replace(check_coverage(estimand, missed, NO_BIAS, most=math.inf), assumes=())


def visited_hidden_states(
    estimand: Estimand, occupancy: FloatArray, visits: FloatArray
) -> Iterator[Finding]:
    """Yield the checks that in each hidden state the logger often enough did what the target would.

    The target's `occupancy` and the log's `visits` are by (observed state, hidden state, action).
    """
    thin = float(occupancy[visits < _FEWEST_VISITS].sum())
    missed = Uncovered(*(float(occupancy[x].sum()) for x in (visits < 1, ruled_out_cells(visits))))
    bias = BiasBound(1, 1).times(missed.share * estimand.returns.rewards.width / 2)
    yield check_coverage(
        estimand, missed, bias, most=math.inf, diagnostics={"unvisited_mass": thin}
    )
    size = float(occupancy.sum() / (occupancy**2 / np.maximum(visits, _FEWEST_VISITS)).sum())
    yield tested(
        "low-sample-size",
        size,
        fails=thin > _MOST_THIN_SHARE * occupancy.sum() or size < _LEAST_HIDDEN_SAMPLE_SIZE,
        message="The target often takes actions that the logger hardly ever took in that hidden "
        f"state, which leaves the worth of about {size:.0f} episodes. Let the logger explore more.",
    )


def _worst_cases(estimand: Estimand, rollout: Rollout, ruled_out: list[FloatArray]) -> BiasBound:
    """Return how far the value moves if each unvisited cell pays the least or the most that it could.

    One that luck left out leads to states like the log's. One that is ruled out may lead anywhere.
    """
    (low, high), below, above = estimand.returns.rewards, 0.0, 0.0
    worst, best = estimand.returns.remaining(np.arange(len(ruled_out)))
    for step, (unvisited, never) in enumerate(zip(rollout.unvisited, ruled_out, strict=True)):
        q, (least, most) = rollout.values[step].q, rollout.value_range_after(step)
        ends = (
            np.where(never > 0, worst[step], low + least),
            np.where(never > 0, best[step], high + most),
        )
        below += float((unvisited * np.maximum(q - ends[0], 0)).sum())
        above += float((unvisited * np.maximum(ends[1] - q, 0)).sum())
    return BiasBound(below, above)


def _leaves_the_log(estimand: Estimand, weighted: bool) -> Finding | None:
    """Return a bound if the target takes actions that the logger rules out."""
    # Stopping at the first unvisited cell counts each episode once.
    covered = roll_out(estimand, weighted, False)
    ruled_out = float(sum(x.sum() for x in ruled_out_mass(estimand.data, covered)))
    if ruled_out <= MOST_UNCOVERED:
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
    missed, gaps = Uncovered(share, ruled_out), gaps_in_table(estimand, covered)
    return check_coverage(estimand, missed, gaps=gaps, bound=(bound, lasting))
