"""Are there enough episodes, and did they finish?"""

import math
from collections.abc import Iterator

from opegym_evaluators.data import Batch, Estimand, logged_returns, margin
from opegym_evaluators.results import Finding, Score, tested

_FEWEST_EPISODES = 20


def check_episode_count(data: Batch) -> Finding:
    count = data.clusters.count
    advice = f"Collect at least {_FEWEST_EPISODES - count} more."
    kind = "episodes" if data.clusters.declared is None else "units"
    message = f"{count} {kind} are too few to judge an interval by. {advice}"
    return tested("few-episodes", count, fails=count < _FEWEST_EPISODES, message=message)


def accounted_episodes(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Unfinished episodes are too few to matter, unless they dropped out and are weighed for."""
    if estimand.data.analysed_episodes == estimand.data.summary.finished:
        yield from finished_episodes(estimand, score)


def finished_episodes(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Long episodes are the likeliest to be cut off, so leaving those out is a bias."""
    data, fails = estimand.data, False
    unfinished = data.episodes - data.summary.finished
    if unfinished and (data.ends_early or data.info.from_table):
        errors = logged_returns(data, estimand.gamma)[1]
        bias = unfinished / data.episodes * math.sqrt(data.summary.finished * errors @ errors)
        fails = (
            score.influence is None or bias > margin(score.influence, estimand.options.level) / 4
        )
    yield tested(
        "unfinished-episodes",
        unfinished,
        fails=fails,
        notable=unfinished > 0,
        message=f"{unfinished:,} of {data.episodes:,} episodes have no ending and are left out of the "
        "weighted returns. If they ran into a time limit, declare horizon=; otherwise let them finish.",
    )
