"""What data would settle a question: how much more, and of which observations."""

from typing import Unpack

import pandas as pd

from opegym import api
from opegym_core.data.log import Log
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.decisions import episodes_needed as planning
from opegym_evaluators.decisions import observations
from opegym_evaluators.decisions.episodes_needed import EpisodesNeeded
from opegym_evaluators.improve.result import Improvement
from opegym_evaluators.options import Keywords
from opegym_evaluators.results import Estimate


def episodes_needed(
    result: Estimate | Improvement,
    *,
    width: float | None = None,
    threshold: float | None = None,
    power: float = 0.8,
) -> EpisodesNeeded:
    """Return how many episodes in all a narrower interval, or a decision, would take.

    The new episodes are taken to come from the same logger, and to be valued by the same method.

    Parameters
    ----------
    result : Estimate or Improvement
        A value from `evaluate`, or a comparison's `difference(a, b)` or `gain(name)`. For the
        result of `improve`, the answer is about its `gain`.
    width : float, optional
        The wanted distance between the interval's ends. Without it, the goal is a decision.
    threshold : float, optional
        The number that the interval must exclude for a decision. It is 0 by default.
    power : float, default 0.8
        The wanted chance of that decision, if the truth is as estimated.

    Returns
    -------
    EpisodesNeeded
        Its `status` is "more", "enough", "never" if more of the same log would not help, or
        "unknown". For the first two, `episodes` is the number in all, `more` the number to add, and
        `units` the number of people, if the log has them. `least_width` is what no number of
        episodes removes. `explore` lists each `observation` and `action` that the log lacks.
        `verdict` is the result's, and `notes` give the reasons. It has `to_dict()`.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 2000, seed=0)
    >>> estimate = opegym.evaluate(log, "optimal")
    >>> needed = opegym.episodes_needed(estimate, width=estimate.interval.width / 2)
    >>> needed.status, round(needed.episodes, -3)
    ('more', 8000)
    """
    if isinstance(result, Improvement):
        result = result.gain
    return planning.episodes_needed(result, width, threshold, power)


def observation_table(
    log: Log | ShardedLog,
    policy: object,
    *,
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    **options: Unpack[Keywords],
) -> pd.DataFrame:
    """Return each observation's visits, its value under a policy, and its share of the uncertainty.

    The figures come from the counted model. If the log shows hidden state, that model is wrong, and
    all but `visits` are NaN.

    Parameters
    ----------
    log : Log or ShardedLog
        Episodes with discrete observations and actions.
    policy : policy
        The target, as for `evaluate`.
    gamma, level, seed, minimize, outcome, **options
        These are as for `evaluate`.

    Returns
    -------
    pandas.DataFrame
        A row for each observation in the log, indexed by its label. `visits` counts the log's rows,
        and `target_visits` those that the target would have in as many episodes. `value` is the
        target's return from a visit on, averaged over its visits. `uncertainty` is the share of the
        variance of the policy's value. `unvisited` is the chance of going on to an observation and
        action that the log lacks, which no variance shows. `verdict` judges the row's value, and
        `note` says why.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 2000, seed=0)
    >>> table = opegym.observation_table(log, "optimal")
    >>> int(table["visits"].sum()), table["verdict"].tolist()
    (20000, ['supported', 'supported'])
    """
    given = dict(options, gamma=gamma, level=level, seed=seed, minimize=minimize)
    return observations.observation_table(
        api.agenda(log, {"": policy}, given, outcome, method="model").estimands[""]
    )
