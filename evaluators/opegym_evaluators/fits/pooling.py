"""Whether one model serves every step."""

from opegym_evaluators.sample import (
    LEVEL,
    UNKNOWN,
    Question,
    Sample,
    Tally,
    cached_on_population,
    combine,
    independence_p,
)


def pools_steps(question: Question) -> bool:
    pool = question.options.pool
    return steps_agree(question.sample) if pool is None else pool


def steps_agree(sample: Sample) -> bool:
    return homogeneity_p(sample.resampled_from or sample) >= LEVEL


@cached_on_population
def homogeneity_p(sample: Sample) -> float:
    """Return the p-value that reward and next state ignore the step, given state and action."""
    if sample.census.longest == 1:
        return 1.0
    tally = sample.sum_over_parts(_outcomes)
    (step, pair, reward, outcome), counts = tally.keys, tally.counts
    known = outcome != UNKNOWN
    moves = independence_p(pair[known], step[known], combine(reward, outcome)[known], counts[known])
    # The horizon's step has a reward but no outcome, so it is compared with the rest apart.
    last_rewards = independence_p(pair, known, reward, counts)
    return min(1.0, moves / 0.75, last_rewards / 0.25)


def _outcomes(part: Sample) -> Tally:
    cells = part.cells
    return Tally.of((part.log.step, cells.pair, cells.reward_class, cells.outcome))
