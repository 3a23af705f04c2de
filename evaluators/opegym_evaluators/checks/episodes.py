"""Are there enough episodes, and did they finish?"""

import math
from collections.abc import Iterator

from opegym_evaluators.results import Finding, Score, tested
from opegym_evaluators.sample import Question, Sample, logged_returns, margin

_FEWEST_EPISODES = 20


def check_episode_count(sample: Sample) -> Finding:
    count = sample.units.count
    advice = f"Collect at least {_FEWEST_EPISODES - count} more."
    kind = "episodes" if sample.units.declared is None else "units"
    message = f"{count} {kind} are too few to judge an interval by. {advice}"
    return tested("few-episodes", count, fails=count < _FEWEST_EPISODES, message=message)


def accounted_episodes(question: Question, score: Score) -> Iterator[Finding]:
    """Unfinished episodes are too few to matter, unless they dropped out and are weighed for."""
    if question.sample.member_count == question.sample.census.finished:
        yield from finished_episodes(question, score)


def finished_episodes(question: Question, score: Score) -> Iterator[Finding]:
    """Long episodes are the likeliest to be cut off, so leaving those out is a bias."""
    sample, fails = question.sample, False
    unfinished = sample.episodes - sample.census.finished
    if unfinished and (sample.ends_early or sample.info.from_table):
        errors = logged_returns(sample, question.gamma)[1]
        bias = unfinished / sample.episodes * math.sqrt(sample.census.finished * errors @ errors)
        fails = (
            score.influence is None or bias > margin(score.influence, question.options.level) / 4
        )
    yield tested(
        "unfinished-episodes",
        unfinished,
        fails=fails,
        notable=unfinished > 0,
        message=f"{unfinished:,} of {sample.episodes:,} episodes have no ending and are left out of the "
        "weighted returns. If they ran into a time limit, declare horizon=; otherwise let them finish.",
    )
