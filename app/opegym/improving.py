"""From a log to a better policy."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

from opegym import api
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, flag
from opegym_core.files.learned import from_document, is_learned
from opegym_core.files.reading.records import read_document
from opegym_core.files.shards import ShardedLog
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.cap import Budget
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.table import LearnedTable
from opegym_core.policies.shift import Shift
from opegym_core.progress import progress
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.data.labelling import Labelling
from opegym_evaluators.decisions.agenda import read_agenda
from opegym_evaluators.decisions.gain import BASELINE, LOGGER
from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.evaluation import resolved
from opegym_evaluators.improve.cross_validation import folds_for, held_out_target
from opegym_evaluators.improve.improve import improve as improve_on
from opegym_evaluators.improve.provenance import without_what_taught
from opegym_evaluators.improve.result import Improvement
from opegym_evaluators.improve.routes import checked_settings, uniform_policy
from opegym_evaluators.improve.scoring import score
from opegym_evaluators.improve.splitting import split_log
from opegym_evaluators.options import Keywords, MethodName
from opegym_evaluators.results import Estimate


def improve(
    log: Log | ShardedLog,
    *,
    baseline: object = None,
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    guardrails: Mapping[str, tuple[str, float]] | None = None,
    by: str | None = None,
    depth: int | None = None,
    model: Any = None,
    budget: Mapping[Any, float] | Budget | None = None,
    route: Literal["auto", "table", "hidden-state", "one-step", "regime"] = "auto",
    method: MethodName | Estimator = "auto",
    **options: Unpack[Keywords],
) -> Improvement:
    """Return a policy that is learned from a log, and its gain on held-out episodes.

    With one step, the gain is cross-validated as by `cross_validate`, and the policy is learned from
    all rows. With several, it is learned on one half of the episodes and scored on the other.

    Parameters
    ----------
    log : Log or ShardedLog
        Episodes with discrete actions. Shards are learned from by a subsample, and scored in full.
    baseline : policy, optional
        What gains and guardrails are measured against, in any form that `evaluate` takes. The
        default is the logger.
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
    budget : mapping or Budget, optional
        For a one-step log: the largest share of rows that may get an action, by its label, or a
        count or sum of costs for a batch.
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
        The `policy`, its `estimate`, its `gain` on the baseline, and whether it is `safe`. For
        a tree, `rules` has each rule's own gain. With a budget, `curve` has the gain at other budgets.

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
    data, checked = api.checked_data(log, {**options, **shared})
    settings = checked_settings(route, model, depth, budget)
    if checked.encoder is not None:
        raise OpegymError(
            "improve takes no encoder=, since a policy's file could not hold it. Record the "
            "features as the observation."
        )

    is_logger = baseline is None or (isinstance(baseline, str) and baseline == LOGGER)
    others = {} if is_logger else {BASELINE: api.target_policy(log, baseline)}
    others = without_what_taught(data, others, may_leave_out=False)[1]

    def improved(data: Dataset, others: Mapping[str, BasePolicy]) -> Improvement:
        targets = {"": uniform_policy(data), **others}
        asked = {name: Estimand(data, target, checked) for name, target in targets.items()}
        agenda = read_agenda(asked, outcome, guardrails, by)
        agenda = agenda.against(BASELINE) if others else agenda
        return improve_on(data, agenda, settings, resolved(method, checked))

    # The rules for one step compare numbers, and so serve values that the log lacks.
    may_label = (data.longest > 1 or route == "table") and not checked.has_models
    if not may_label or (labelling := Labelling.of(data)) is None:
        return improved(data, others)
    seeing_labels = {name: labelling.target(policy) for name, policy in others.items()}
    found = improved(data.transformed(labelling), seeing_labels)
    if isinstance(policy := found.policy, LearnedTable):
        seen = labelling.restored(policy.seen_rows).astype(float)
        return replace(found, policy=replace(policy, schema=Schema.of(data.info), seen=seen))
    # Any other policy finds a column's labels itself, but cannot know a whole image.
    return found if labelling.space.width == labelling.original.width else improved(data, others)


def cross_validate(
    log: Log | ShardedLog,
    train: Callable[[Log], object],
    *,
    baseline: object = None,
    method: MethodName | Estimator = "auto",
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    by: str | None = None,
    **options: Unpack[Keywords],
) -> Estimate:
    """Return the mean value of the policies that `train` learns, each on episodes that it never saw.

    The log is cut into `folds` that share no unit, and each is scored under the policy that was
    trained on the others. The interval allows for what the folds share. A policy that is trained on
    the whole log is not scored itself, and is usually a little better than these.

    Episodes of several steps get folds only under a weighted `method`, such as "wdr". Otherwise
    `train` is called once, on half of the log, and the other half scores it. So it is with
    `folds=1`, with slates, with a `Shift`, and with a logger that learned, whose earlier half is the
    one to train on.

    Parameters
    ----------
    log : Log or ShardedLog
        The episodes. Shards are trained on by a subsample, and scored in full.
    train : function
        It takes part of the log, as a `Log`, and returns a policy in any form that `evaluate`
        takes for the whole log. `part.to_table()` gives your own columns. All that is fitted or
        chosen by the rewards must happen inside it. The part keeps the log's own reward, so with
        `outcome`, train on that column yourself.
    baseline : policy or "logger", optional
        If given, the result is the gain on it. Positive is then good, with `minimize` too.
    method, gamma, level, seed, minimize, outcome, by, **options
        As in `evaluate`, except `fit` and `learned`.

    Returns
    -------
    Estimate
        The value, or the gain on the `baseline`. Its `assumptions` say how the log was cut.

    Examples
    --------
    >>> import numpy as np
    >>> import opegym
    >>> rng = np.random.default_rng(0)
    >>> store, offer = rng.integers(5, size=2000), rng.integers(2, size=2000)
    >>> sales = rng.normal(offer == store % 2)
    >>> table = {"store": store, "offer": offer, "sales": sales}
    >>> log = opegym.read_log(table, observation="store", action="offer", reward="sales")
    >>> def best_in_each_store(part):
    ...     means = part.to_table().pivot_table("sales", "store", "offer")
    ...     return means.idxmax(axis=1).to_dict()
    >>> 1 in opegym.cross_validate(log, best_in_each_store).interval
    True
    >>> 0.4 in opegym.cross_validate(log, best_in_each_store, baseline=0).interval
    True
    """
    if not callable(train):
        raise OpegymError(f"train must be a function of a Log; found {type(train).__name__}.")
    given = dict(options, gamma=gamma, level=level, seed=seed, minimize=minimize)
    data, checked = api.checked_data(log, given)
    chosen, rows = resolved(method, checked), data.subsample.log
    split = split_log(data, folds_for(data, checked, chosen, "cross_validate"), checked.seed)
    trained = [train(rows[split.teaches(0, rows)])]
    if isinstance(trained[0], Shift) and split.folds > 1:  # It has no answer for a row alone.
        split = split_log(data, 1, checked.seed)
        trained = [train(rows[split.teaches(0, rows)])]
    trained += [
        train(rows[split.teaches(k, rows)]) for k in progress(range(1, split.folds), "Training")
    ]
    if any(each is None for each in trained):
        raise OpegymError("train must return a policy; it returned None.")
    trained = [each.policy if isinstance(each, Improvement) else each for each in trained]
    policies = [api.target_policy(log, each) for each in trained]
    target = {"the policy": held_out_target(policies, split, data)}
    agenda = api.agenda(log, target, given, outcome, by=by, baseline=baseline, method=method)
    scored = score(agenda.estimands["the policy"], agenda, split, chosen)
    found = scored.value if baseline is None else scored.gain
    assumptions = tuple(dict.fromkeys((split.description, *found.assumptions)))
    column = None if agenda.grouping is None else agenda.grouping.column
    return replace(found, assumptions=assumptions, by=column, groups=scored.groups)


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
