"""From a log to a better policy."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

from opegym.api import checked_data
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, flag
from opegym_core.files.learned import from_document, is_learned
from opegym_core.files.reading.records import read_document
from opegym_core.files.shards import ShardedLog
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.table import LearnedTable
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.data.labelling import Labelling
from opegym_evaluators.decisions.agenda import read_agenda
from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.evaluation import resolved
from opegym_evaluators.improve.improve import improve as improve_on
from opegym_evaluators.improve.result import Improvement
from opegym_evaluators.improve.routes import checked_settings, uniform_policy
from opegym_evaluators.options import Keywords, MethodName


def improve(
    log: Log | ShardedLog,
    *,
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    guardrails: Mapping[str, tuple[str, float]] | None = None,
    by: str | None = None,
    depth: int | None = None,
    model: Any = None,
    budget: Mapping[Any, float] | None = None,
    route: Literal["auto", "table", "hidden-state", "one-step", "regime"] = "auto",
    method: MethodName | Estimator = "auto",
    **options: Unpack[Keywords],
) -> Improvement:
    """Return a policy that is learned on some of a log's episodes, and its gain on the others.

    Parameters
    ----------
    log : Log or ShardedLog
        Episodes with discrete actions. Shards are learned from by a subsample, and scored in full.
    gamma, level, minimize, outcome
        As in `evaluate`.
    guardrails, by
        As in `compare`, on the held-out episodes. They judge the policy and do not shape it.
    seed : int, default 0
        For the split and the fits. Trying seeds until a gain shows makes that gain dishonest.
    depth : int, optional
        The greatest depth of a tree. The default is 2. On a log of several steps, giving it asks
        for a tree for each run of steps.
    model : scikit-learn regressor or classifier, optional
        For a one-step log: what to fit in place of the tree.
    budget : mapping, optional
        For a one-step log: the largest share of rows that may get an action, by its label.
    route : {"auto", "table", "hidden-state", "one-step", "regime"}, default "auto"
        How to learn. By default the log's checks decide. Forcing a route changes the policy, and
        never how it is judged.
    method : str or Estimator, default "auto"
        The method of `evaluate` that scores the policy.
    **options
        Those of `evaluate`, except `fit`, `learned` and `encoder`.

    Returns
    -------
    Improvement
        The `policy`, its `estimate`, its `gain` on the logger, and whether it is `safe`. For
        a tree, `rules` has each rule's own gain.

    Raises
    ------
    OpegymError
        For bad input, for a setting that the route cannot honour, and for a log of doses or slates.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env = gym.make("FrozenLake-v1", is_slippery=False)
    >>> found = opegym.improve(opegym.collect(env, "uniform", 5000, seed=0))
    >>> found.route, found.safe
    ('table', True)
    >>> round(opegym.true_value(env, found.policy), 2)
    1.0
    """
    shared = {"gamma": gamma, "level": level, "seed": seed, "minimize": minimize}
    data, checked = checked_data(log, {**options, **shared})
    settings = checked_settings(route, model, depth, budget)
    if checked.encoder is not None:
        raise OpegymError(
            "improve takes no encoder=, since a policy's file could not hold it. Record the "
            "features as the observation."
        )

    def improved(data: Dataset) -> Improvement:
        uniform = {"": Estimand(data, uniform_policy(data), checked)}
        agenda = read_agenda(uniform, outcome, guardrails, by)
        return improve_on(data, agenda, settings, resolved(method, checked))

    # The rules for one step compare numbers, and so serve values that the log lacks.
    may_label = (data.longest > 1 or route == "table") and not checked.has_models
    if not may_label or (labelling := Labelling.of(data)) is None:
        return improved(data)
    found = improved(data.transformed(labelling))
    if isinstance(policy := found.policy, LearnedTable):
        seen = labelling.restored(policy.seen_rows).astype(float)
        return replace(found, policy=replace(policy, schema=Schema.of(data.info), seen=seen))
    # Any other policy finds a column's labels itself, but cannot know a whole image.
    return found if labelling.space.width == labelling.original.width else improved(data)


def load_policy(path: str | os.PathLike[str], *, trust: bool = False) -> LearnedPolicy:
    """Return the policy that `improve` learned and `policy.save` wrote.

    Loading runs no code from the file. A table, controller, tree or regime is plain data, and a
    scikit-learn model is built only from parts that are known to be harmless.

    Parameters
    ----------
    path : str or path-like
        The JSON file.
    trust : bool, default False
        Whether to build a model from any parts that the file names, as a forest or boosted trees
        need. A crafted file could then run code.

    Returns
    -------
    LearnedPolicy
        A policy that acts exactly as the one that was saved.

    Raises
    ------
    OpegymError
        If the file is missing, damaged, of a later format, or no such policy, or if its model
        needs `trust`, or rates rows otherwise than when it was saved, as it may under another
        scikit-learn.

    Examples
    --------
    >>> import tempfile
    >>> import opegym
    >>> import pandas as pd
    >>> table = pd.DataFrame({"action": ["call", "mail"] * 100, "reward": [0, 1] * 100})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     opegym.improve(opegym.read_log(table)).policy.save(f"{folder}/policy.json")
    ...     policy = opegym.load_policy(f"{folder}/policy.json")
    >>> policy.act(table[:2]).tolist()
    ['mail', 'mail']
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise OpegymError(f"There is no file {path}.")
    document = read_document(file) if file.suffix.lower() == ".json" else None
    if not is_learned(document):
        raise OpegymError(f"{path} is not a policy that opegym saved, as a .json file.")
    return from_document(document, path, trust=flag("trust", trust))
