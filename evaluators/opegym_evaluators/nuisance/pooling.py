"""Whether one model serves every step."""

from opegym_evaluators.data import (
    LEVEL,
    UNKNOWN,
    Batch,
    CountTable,
    Estimand,
    cached_on_population,
    combine,
    independence_p,
)


def pools_steps(estimand: Estimand) -> bool:
    pool = estimand.options.pool
    return steps_agree(estimand.data) if pool is None else pool


def steps_agree(data: Batch) -> bool:
    return homogeneity_p(data.resampled_from or data) >= LEVEL


@cached_on_population
def homogeneity_p(data: Batch) -> float:
    """Return the p-value that reward and next state ignore the step, given state and action."""
    if data.summary.longest == 1:
        return 1.0
    cells = data.cells
    tally = CountTable.of((data.log.step, cells.pair, cells.reward_class, cells.outcome))
    (step, pair, reward, outcome), counts = tally.keys, tally.counts
    known = outcome != UNKNOWN
    moves = independence_p(pair[known], step[known], combine(reward, outcome)[known], counts[known])
    # The horizon's step has a reward but no outcome, so it is compared with the rest apart.
    last_rewards = independence_p(pair, known, reward, counts)
    return min(1.0, moves / 0.75, last_rewards / 0.25)
