"""Opening a user's table as a log. This loads no evaluator."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from opegym.replay_buffers import from_replay_buffer
from opegym_core.data.log import Log
from opegym_core.data.spaces import Label
from opegym_core.files.reading.declarations import check_keywords
from opegym_core.files.reading.read import read
from opegym_core.files.shards import ShardedLog

#: False ignores a column that has the keyword's own name.
Column = str | Literal[False] | None
Columns = Column | Sequence[str]


class Keywords(TypedDict, total=False):
    """How to understand a table. `read_log` describes each."""

    episode: Column
    step: Column
    observation: Columns
    observation_except: Columns
    next_observation: Columns
    action: Columns
    reward: Column
    unit: Column
    weight: Column
    count: Column
    pending: str | bool | None
    terminated: str | bool | None
    truncated: str | bool | None
    done: Column
    propensity: Columns
    policy_version: Column
    env_index: Column
    prior_observation: Column
    hidden_state: Column
    action_mask: Columns | Mapping[Any, str]
    horizon: int | None
    actions: int | Sequence[Label] | None
    observations: int | Sequence[Label] | None
    action_features: Any
    doses: bool
    reward_range: tuple[float, float] | None
    ordered: bool | None
    encoding: str
    decimal: str | None
    skip_damaged: bool


def read_log(source: object, **columns: Unpack[Keywords]) -> Log:
    """Return a table with one row for each decision as a log.

    A keyword such as `action="item_id"` names the column that plays a role. A column that already
    has the keyword's name needs no keyword, and False ignores it. Only the action and the reward
    are required. Other columns are kept, so that they can describe a target policy.

    Parameters
    ----------
    source : path, data frame or Log
        A CSV, TSV, JSON, JSON Lines, Parquet, Feather or Excel file, a folder of Parquet files, or a
        pandas, Polars or Arrow table. The logs of D4RL, d3rlpy, Stable-Baselines3, RLlib, Vowpal
        Wabbit and Open Bandit Pipeline need no keywords.
    episode : str, optional
        The episode's id. Without it, end flags or a step that starts again split the rows, and
        without those each row is an episode.
    step : str, optional
        A number or date that orders an episode's rows. By default an unused column of dates does,
        or else the file. False keeps the file's order.
    observation, next_observation : str or list of str, optional
        What was seen before and after the action. Without an observation, all steps look the same.
        `observation=False` declares that the logger saw none of the columns.
    observation_except : str or list of str, optional
        In place of `observation`: all the other columns are observed. List ids, other outcomes,
        targets and whatever else came after the action. A column that has a role, or a role's name,
        is left out by itself.
    action : str or list of str
        The action that was taken.
    reward : str
        The reward that followed. On a saved log, any other numeric column can take its place.
    unit : str or False, optional
        The id of each episode's person, where one may have several episodes. False says that the
        episodes are independent. It is never guessed from a column's name.
    weight : str or False, optional
        How many episodes each one stands for, such as 1 / its sampling rate. False says that none
        was left out for how it went. It is never guessed from a column's name.
    count : str, optional
        How often each episode occurred, in a table that lists equal ones once. The reward is that of
        each, and no mean or total. The log holds the single episodes in a random order, up to 20
        million steps. It is never guessed from a column's name.
    pending : bool or str, optional
        True says that an empty reward has yet to arrive. A column flags such rows instead.
    terminated, truncated, done : str or bool, optional
        Flags for an episode that ended, was cut short, or did either. Without flags, say what
        happened to episodes that stop before the horizon: `terminated=True` if they ended, and
        `truncated=True` if they dropped out. D4RL's `terminals` and `timeouts` need no keyword.
    propensity : str or list of str, optional
        The logger's probability, or density, of the action taken. Without it, methods that need
        propensities estimate them. A slate may have a column for each slot.
    policy_version : str, optional
        A value that changes whenever the logger does.
    env_index : str, optional
        Which parallel environment ran the episode.
    prior_observation : str, optional
        An observation from before the episode, which the method "proximal" needs.
    hidden_state : str, optional
        What the logger saw besides the observation. Only bandit replay reads it.
    action_mask : str, list of str or dict, optional
        Which actions were allowed: a column of lists, which hold the allowed labels or a flag for
        each action in their order, or a column of flags for each action, as a list or as
        {action: column}.
    horizon : int, optional
        The time limit of an episode, in steps. Without an episode column, it also splits rows that
        run on past it.
    actions, observations : int or sequence of labels, optional
        All possible values, or their number, in case the table does not show them all. Their order
        is the one that lists and arrays follow, which is otherwise sorted. For a slate, `actions`
        are the items that every slot may hold.
    action_features : data frame or path, optional
        A table with a row for each action, whose columns describe it. The labels are in the column
        that is named like the log's, or else in the index or a file's first column. Actions that
        the log never shows join the others, unless `actions` lists them all.
    doses : bool, default False
        Whether actions that are whole numbers are amounts, with values between them, and not labels.
    reward_range : (float, float), optional
        The least and greatest reward that one step can pay.
    ordered : bool, optional
        False says that the episodes are not in the order of collection.
    encoding : str, optional
        The encoding of a text file, if it is not UTF-8.
    decimal : str, optional
        The decimal mark of a text file, for numbers such as 1,234 that could be read in two ways.
    skip_damaged : bool, default False
        Whether to leave out a folder's damaged shards, instead of raising. Results allow for them.

    Returns
    -------
    Log
        The episodes. Its `info.notes` say how the table was understood.

    Examples
    --------
    >>> import pandas as pd
    >>> import opegym
    >>> visits = pd.DataFrame(
    ...     {"patient": [1, 1, 2], "care": ["wait", "treat", "treat"], "outcome": [0, 1, 3]}
    ... )
    >>> log = opegym.read_log(visits, episode="patient", action="care", reward="outcome")
    >>> log
    <Log of 2 episodes, 3 steps>
    >>> log.returns().tolist()
    [1.0, 3.0]
    """
    return read(from_replay_buffer(source) or source, **columns)


def scan_log(path: str | os.PathLike[str], **columns: Unpack[Keywords]) -> ShardedLog:
    """Return a log whose Parquet files stay on disk, so that it may be larger than memory.

    A table of your own is gone through once here, to find its labels and check its rows. Each
    episode's rows must be together, though they may run on from one file into the next. A table
    with `count=` may be in any format, and must fit in memory. Its copies need not, and may have up
    to 2 billion steps.

    Parameters
    ----------
    path : str or path-like
        A folder of shards, such as a recorder writes, a folder of your own Parquet parts or
        partitions, or one Parquet file.
    **columns
        The keywords of `read_log`, such as `action="item_id"`, `unit="customer"` or `skip_damaged`.

    Returns
    -------
    ShardedLog
        A log for `evaluate`, `compare`, `report`, `return_distribution`, `observation_table` and
        `fit_latent`. Sums go through it shard by shard, and models are fitted on a random subsample.

    Examples
    --------
    >>> import tempfile
    >>> import gymnasium as gym
    >>> import opegym
    >>> env = gym.make("Nonstationary-MDP-v0")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for shard in range(2):
    ...         opegym.collect(env, "uniform", 1000, seed=shard).save(f"{folder}/{shard}.parquet")
    ...     estimate = opegym.evaluate(opegym.scan_log(folder), "optimal")
    >>> opegym.true_value(env, "optimal") in estimate.interval
    True
    """
    check_keywords(columns)  # `ShardedLog` has keywords of its own, which are internal.
    return ShardedLog(path, **columns)
