"""The front door: thin functions that resolve names and models, then call the layers below."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opegym.targets import named_policy as named_policy
from opegym.targets import target_policy as target_policy
from opegym_agents.resolve import resolve_in
from opegym_core import limits
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, number
from opegym_core.policies.base import BasePolicy
from opegym_envs import describe
from opegym_envs.truth import policy_value
from opegym_evaluators.results.estimate import Estimate

if TYPE_CHECKING:
    from opegym.reporting.report import Report
    from opegym_core.files.shards import ShardedLog
    from opegym_evaluators.data import Dataset, Estimand
    from opegym_evaluators.decisions.agenda import Agenda
    from opegym_evaluators.decisions.comparison import Comparison
    from opegym_evaluators.decisions.risk import ReturnDistribution
    from opegym_evaluators.estimators.exploration import Exploration
    from opegym_evaluators.nuisance.latent.fit import LatentFit
    from opegym_evaluators.options import Options


def read_log(source: object, **columns: Any) -> Log:
    """Read a table with one row for each decision as a log.

    A keyword such as `action="item_id"` names the column that plays a part. A column that already
    has the keyword's name needs no keyword, and False ignores it. Only the action and the reward
    are required. Other columns are kept, so that they can describe a target policy.

    Parameters
    ----------
    source : path, data frame or Log
        A CSV, TSV, JSON, JSON Lines, Parquet, Feather or Excel file, a folder of Parquet files, or a
        pandas, Polars or Arrow table.
    episode : str, optional
        The episode's id. Without it, end flags or a step that starts again split the rows, and
        without those each row is an episode.
    step : str, optional
        A number or date that orders an episode's rows. By default they are in file order.
    observation, next_observation : str or list of str, optional
        What was seen before and after the action. Without an observation, all steps look the same.
    action : str or list of str
        The action that was taken.
    reward : str
        The reward that followed. On a saved log, any other numeric column can take its place.
    unit : str or False, optional
        The id of each episode's person, where one may have several episodes. False says that the
        episodes are independent. It is never guessed from a column's name.
    weight : str, optional
        How many episodes each one stands for, such as 1 / its sampling rate. It is never guessed
        from a column's name.
    pending : bool or str, optional
        True says that an empty reward has yet to arrive. A column flags such rows instead.
    terminated, truncated, done : str, optional
        Flags for an episode that ended, was cut short, or did either. Without flags, each episode's
        last row ends it. D4RL's `terminals` and `timeouts` need no keyword.
    propensity : str or list of str, optional
        The logger's probability, or density, of the action taken. Without it, methods that need
        propensities estimate them. A slate may have a column for each slot.
    policy_version : str, optional
        A value that changes whenever the logger does.
    env_index : str, optional
        Which parallel environment ran the episode.
    prior_observation : str, optional
        A reading from before the episode, which the method "proximal" needs.
    hidden_state : str, optional
        What the logger saw besides the observation. Only bandit replay reads it.
    action_mask : str, list of str or dict, optional
        Which actions were allowed: a column of lists, which hold the allowed labels or a flag for
        each action in sorted order, or a column of flags for each action, as a list or as
        {action: column}.
    horizon : int, optional
        The time limit of an episode, in steps. Without an episode column, it also splits rows that
        run on past it.
    actions, observations : int or sequence of labels, optional
        All possible values, or their number, in case the table does not show them all. For a slate,
        `actions` are the items that every slot may hold.
    reward_range : (float, float), optional
        The least and greatest reward that one step can pay.
    ordered : bool, optional
        False says that the episodes are not in the order of collection.
    encoding : str, optional
        The encoding of a text file, if it is not UTF-8.
    decimal : str, optional
        The decimal mark of a text file, for numbers such as 1,234 that could be read in two ways.
    skip_damaged : bool, default False
        Whether to leave out a folder's damaged shards, with a warning, instead of raising.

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
    from opegym_core.files.reading.read import read

    return read(source, **columns)


def scan_log(
    path: str | os.PathLike[str], *, skip_damaged: bool = False, **columns: Any
) -> "ShardedLog":
    """Open Parquet files without loading them, so that a log may be larger than memory.

    A table of your own is gone through once here, to find its labels and check its rows. Each
    episode's rows must be together, though they may run on from one file into the next.

    Parameters
    ----------
    path : str or path-like
        A folder of shards, such as a recorder writes, a folder of your own Parquet parts or
        partitions, or one Parquet file.
    skip_damaged : bool, default False
        Whether to leave out damaged shards, with a warning, instead of raising.
    **columns
        The keywords of `read_log`, such as `action="item_id"` or `unit="customer"`.

    Returns
    -------
    ShardedLog
        A log that `evaluate` and `compare` go through shard by shard.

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
    from opegym_core.files.reading.read import check_keywords
    from opegym_core.files.shards import ShardedLog

    check_keywords(columns)  # `ShardedLog` has keywords of its own, which are internal.
    return ShardedLog(path, skip_damaged, **columns)


def from_sb3(model: Any, *, deterministic: bool = False, normalize: Any = None) -> BasePolicy:
    """Return a Stable-Baselines3 model as a policy.

    `evaluate` and `collect` also take a model as it is, so this is needed only for its options.
    Loading a file unpickles it, so load only files that you trust.

    Parameters
    ----------
    model : Stable-Baselines3 model or path
        The model, or the file that it was saved to.
    deterministic : bool, default False
        By default the policy acts as `model.predict` does, so a DQN keeps exploring. True gives
        another policy, the one that `evaluate_policy` runs.
    normalize : VecNormalize, path or False, optional
        The statistics that the model was trained under, if the model no longer has them. False
        says that it was trained on raw observations.

    Returns
    -------
    policy
        A target for `evaluate`, or a logger for `collect`.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> from stable_baselines3 import PPO
    >>> env = gym.make("CartPole-v1")
    >>> model = PPO("MlpPolicy", env, seed=0, device="cpu")
    >>> greedy = opegym.from_sb3(model, deterministic=True)
    >>> set(opegym.collect(env, greedy, 3, seed=0).propensity.tolist())
    {1.0}
    """
    from opegym_agents.sb3.frozen import freeze

    return freeze(model, deterministic=deterministic, normalize=normalize)


def true_value(env: describe.AnyEnv, policy: object, *, gamma: float = 1.0) -> float:
    """Return a policy's expected discounted return, computed from the environment's own model.

    Parameters
    ----------
    env : gymnasium.Env
        One of opegym's environments, or FrozenLake, CliffWalking or Taxi.
    policy : policy
        A policy as for `evaluate`, or a `StatePolicy`.
    gamma : float, default 1.0
        The discount, from 0 to 1.

    Returns
    -------
    float
        The value. It is exact for tabular environments. For the bandit it is the mean over a
        million fixed contexts.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> fix_if_hot = [[1, 0], [0, 1]]
    >>> round(opegym.true_value(gym.make("Maintenance-POMDP-v0"), fix_if_hot), 2)
    -13.08
    """
    return policy_value(env, resolve_in(env, policy), number("gamma", gamma, 0, 1))


def evaluate(
    log: "Log | ShardedLog",
    policy: object,
    *,
    method: str = "auto",
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    by: str | None = None,
    **options: Any,
) -> Estimate:
    """Estimate a policy's expected discounted return from a log, or say why the log cannot tell.

    Parameters
    ----------
    log : Log or ShardedLog
        The episodes, from `collect`, a recorder, `read_log` or `scan_log`.
    policy : policy
        The target. It is an action, dose or slate to always take, "uniform", a table of shape
        (observations, actions), perhaps with a leading axis for the step, an action for each
        observation, a dict by label, a function of one observation, a rule over the whole data frame,
        columns of the log, actions or probabilities for each row of the table, {"probability": column}
        for its probability of the logged action, a frozen scipy.stats distribution of the dose, a
        `Policy`, a Stable-Baselines3 model, a scikit-learn classifier, or a name from the log's
        environment. The result's `assumptions` say how it was read.
    method : str, default "auto"
        "auto" tests the log and chooses. The weighted methods are "is", "pdis", "wis", "wpdis", "dr"
        and "wdr", and the direct ones are "model", "fqe" and "simulator". "adaptive" and "certified"
        allow for a logger that learned. "latent", "weighted-model", "proximal", "proximal-history",
        "decoupled" and "bounds" allow for one that saw hidden state. "pseudo-inverse" is for slates.
        docs/methods.md says what each needs.
    gamma : float, default 1.0
        The discount, from 0 to 1.
    level : float, default 0.95
        The confidence level of the interval.
    seed : int, default 0
        The seed of the random parts of the fits and of resampling.
    minimize : bool, default False
        Whether lower is better, as for a cost. Values keep their own sign and units.
    outcome : str, optional
        A numeric column of the log to value in place of the reward.
    by : str, optional
        An observation or extra column, read at each episode's first step. It must be known before
        the first action. The result's `groups` then hold each group's `share`, `value` and `gain`
        on the logger. A number with more than 12 values is cut at its quartiles.
    **options
        Any of the other parameters below.

    Returns
    -------
    Estimate
        The `value` and its `interval`, with a `verdict` of "supported", "doubtful" or
        "unidentified", and the `explanation`, `warnings` and `assumptions` behind it.

    Other Parameters
    ----------------
    propensity : {"recorded", "estimated"}, optional
        Which propensities to weight by. By default the recorded ones serve if they are believable.
    pool : bool, optional
        Whether all steps share one model. By default they do, unless a test shows that they differ.
    learned : bool, default False
        Whether the target was trained on this log, which makes the usual estimates optimistic.
    reward_range : (float, float), optional
        The least and greatest reward of one step. It defaults to the log's declared range, or else
        to the observed one.
    clip : float, optional
        The largest importance weight. The interval allows for the mass that is lost.
    interval : {"influence", "bootstrap"}, default "influence"
        Whether the interval comes from the influence function or from refits on resampled episodes.
    resamples : int, default 400
        The number of bootstrap resamples.
    unvisited : {"backoff", "zero"}, default "backoff"
        What the counted model does with a cell that the log never visits. "backoff" gives it the
        average of its state's visited cells, and "zero" makes it pay nothing and end the episode.
    q : array-like, optional
        For "dr" and "wdr", a Q-table that is shaped like a policy's table and was not fitted on this
        log. By default Q is cross-fitted.
    propensity_model : scikit-learn classifier, optional
        The model of the logger when observations are features. The default is the better of
        regularised logistic regression and shallow boosted trees, by held-out log loss, calibrated.
    q_model : scikit-learn regressor, optional
        The model of Q when observations are features. For one step, the default is the best of a
        linear, a smooth and a boosted model by held-out loss. For several, it is ridge regression on
        the inputs and on radial basis functions, for each action.
    folds : int, default 5
        The number of folds of episodes for cross-fitting those models. 1 fits in sample.
    bandwidth : float, optional
        For a dose that the target fixes, the kernel's half-width. By default the log sets it.
    hidden_states : int, optional
        For "latent", the number of hidden states. By default BIC chooses it.
    fit : LatentFit or Simulator, optional
        A result of `fit_latent` or `fit_simulator` to reuse. "auto" then takes that fit's method.
    device : str, default "cpu"
        For "simulator", where PyTorch runs, such as "cuda".
    proxy : int, optional
        For "decoupled", the index of the part of the observation that reads the hidden state. It
        defaults to the last part.
    odds_ratio : float, optional
        For "bounds", the most by which hidden state can multiply the logger's odds of an action.
        Without it, the bounds assume only that rewards stay in their range.
    confounder : {"persistent", "memoryless"}, default "persistent"
        For "bounds", whether the confounder may last or is drawn afresh at each step.
    scheduler : str, optional
        For a log from `scan_log`, the address of a Dask scheduler to use instead of local threads.
    workers : int, optional
        For a log from `scan_log`, the number of local threads.

    Raises
    ------
    OpegymError
        If an argument is invalid, or if the method that you name cannot use this log.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env = gym.make("Nonstationary-MDP-v0")
    >>> log = opegym.collect(env, "uniform", 2000, seed=0)
    >>> estimate = opegym.evaluate(log, "optimal")
    >>> print(estimate.method, estimate.verdict)
    model supported
    >>> opegym.true_value(env, "optimal") in estimate.interval
    True
    """
    from opegym_evaluators import evaluation
    from opegym_evaluators.decisions.agenda import estimate

    options |= {"gamma": gamma, "level": level, "seed": seed, "minimize": minimize}
    if outcome is None and by is None:
        return evaluation.evaluate(estimands(log, {"": policy}, options)[""], method).estimate
    return estimate(_agenda(log, {"the target": policy}, options, outcome, by=by), method)


def compare(
    log: "Log | ShardedLog",
    policies: Mapping[str, object],
    *,
    method: str = "auto",
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    guardrails: Mapping[str, tuple[str, float]] | None = None,
    by: str | None = None,
    **options: Any,
) -> "Comparison":
    """Rank named policies and the logger from one set of fits, and say which differences are real.

    The intervals of all differences hold together at `level`, by Bonferroni's correction. A
    difference is real if it is supported and its interval excludes 0.

    Parameters
    ----------
    log : Log or ShardedLog
        The episodes.
    policies : dict of str to policy
        The targets, each in any form that `evaluate` takes. The name "logger" is reserved.
    guardrails : dict of str to (str, float), optional
        Other outcomes that must not get worse, such as `{"complaints": ("lower", 0.01)}`: a numeric
        column, the direction that is better ("lower" or "higher"), and the margin by which it may
        be worse than under the logger.
    method, gamma, level, seed, minimize, outcome, by, **options
        These are as for `evaluate`, and apply to every policy.

    Returns
    -------
    Comparison
        It has `estimates` by name, with the log's mean return as "logger", their `ranking`,
        `difference(a, b)`, `gain(name)` on the logger and `to_dict()`. `best` names the one that
        really beats all the others, or is None. `safe` lists those that really beat the logger and
        hold every guardrail, and `deploy` is the first of them. `guardrails[column][name].status`
        is "held", "broken" or "not shown", and `groups[label].gain[name]` is a group's gain.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 2000, seed=0)
    >>> comparison = opegym.compare(log, {"new": "optimal", "old": "always-0"})
    >>> list(comparison.ranking)
    ['new', 'logger', 'old']
    >>> comparison.deploy
    'new'
    >>> opegym.compare(log, {"new": "optimal", "old": "always-0"}, minimize=True).deploy
    'old'
    """
    from opegym_evaluators.decisions.comparison import Comparison

    options |= {"gamma": gamma, "level": level, "seed": seed, "minimize": minimize}
    agenda = _agenda(log, _named(policies), options, outcome, guardrails, by)
    return Comparison(agenda, method)


def report(
    log: "Log | ShardedLog",
    policy: object = None,
    *,
    policies: Mapping[str, object] | None = None,
    name: str | None = None,
    method: str = "auto",
    minimize: bool = False,
    outcome: str | None = None,
    guardrails: Mapping[str, tuple[str, float]] | None = None,
    by: str | None = None,
    **options: Any,
) -> "Report":
    """Evaluate one policy or compare several, and present the result as a page with figures.

    Parameters
    ----------
    log : Log or ShardedLog
        The episodes.
    policy : policy, optional
        One target, in any form that `evaluate` takes.
    policies : dict of str to policy, optional
        Named targets to compare. Give either this or `policy`.
    name : str, optional
        What the page calls `policy`.
    method, minimize, outcome, guardrails, by, **options
        These are as for `compare`. The options include `gamma`, `level` and `seed`.

    Returns
    -------
    Report
        Its `result` is that of `evaluate` or `compare`, `figures` holds Matplotlib figures by name,
        and `save(path)` writes the HTML page. The page opens with a recommendation in plain words,
        which `comparison` backs: that of the policies with the logger, even if there is one.

    Examples
    --------
    >>> import tempfile
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 2000, seed=0)
    >>> page = opegym.report(log, "optimal")
    >>> print(page.result.verdict)
    supported
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     page.save(f"{folder}/report.html")
    """
    from opegym.reporting.report import Report

    if (policy is None) == (policies is None):
        raise OpegymError("Give either one policy or a dict of policies=.")
    options |= {"minimize": minimize}
    if policies is not None:
        agenda = _agenda(log, _named(policies), options, outcome, guardrails, by)
        return Report(agenda, method, ranked=True)
    name = name or (policy if isinstance(policy, str) else "the target policy")
    name = "the target 'logger'" if name == "logger" else name  # That is the log's own policy.
    agenda = _agenda(log, {name: policy}, options, outcome, guardrails, by)
    return Report(agenda, method, ranked=False)


def _agenda(
    log: "Log | ShardedLog",
    policies: Mapping[str, object],
    options: Mapping[str, Any],
    outcome: str | None,
    guardrails: Mapping[str, tuple[str, float]] | None = None,
    by: str | None = None,
) -> "Agenda":
    from opegym_evaluators.decisions.agenda import read_agenda

    return read_agenda(estimands(log, policies, options), outcome, guardrails, by)


def _named(policies: Mapping[str, object]) -> Mapping[str, object]:
    if (
        not isinstance(policies, Mapping)
        or not policies
        or not all(isinstance(n, str) for n in policies)
    ):
        raise OpegymError(f"policies must be a dict from names to policies; found {policies!r}.")
    if "logger" in policies:
        raise OpegymError("The name 'logger' stands for the log's own policy. Choose another.")
    if len(policies) > limits.POLICIES:
        raise limits.too_many("policies", len(policies), limits.POLICIES, "Compare a shortlist.")
    return policies


def estimands(
    log: "Log | ShardedLog", policies: Mapping[str, object], options: Mapping[str, Any]
) -> dict[str, "Estimand"]:
    """Return one question for each policy. They share the log's checks and fits."""
    from opegym_evaluators.data.estimand import Estimand

    data, checked = checked_data(log, options)
    return {name: Estimand(data, target_policy(log, x), checked) for name, x in policies.items()}


def dataset(
    log: "Log | ShardedLog", scheduler: str | None = None, workers: int | None = None
) -> "Dataset":
    """Return a log in memory or in shards as estimators read it."""
    from opegym_evaluators.data import Batch

    if isinstance(log, Log):
        if scheduler or workers:
            raise OpegymError(
                "scheduler and workers share out shards: open a folder with scan_log."
            )
        return Batch(log)
    from opegym_core.files.shards import ShardedLog
    from opegym_evaluators.data.shards import Shards

    if not isinstance(log, ShardedLog):
        raise OpegymError(f"Expected a Log, as from read_log(path); found {type(log).__name__}.")
    return Shards(log, scheduler, workers)


def checked_data(
    log: "Log | ShardedLog", options: Mapping[str, Any]
) -> tuple["Dataset", "Options"]:
    """Return the log as a dataset, and the options once they are shown to suit it."""
    from opegym_evaluators.options import checked_options

    checked = checked_options(options)
    data = dataset(log, checked.scheduler, checked.workers)
    if min(checked.folds, len(log)) > limits.FOLDS:  # Past one for each episode, more add nothing.
        raise limits.too_many("folds", checked.folds, limits.FOLDS, "The default of 5 is enough.")
    return data, checked


def exploration(
    log: Log, policy: object, *, gamma: float = 1.0, level: float = 0.95
) -> "Exploration":
    """Measure how well a log explores the cells (step, state, action) that a policy needs.

    The quantities are those of Madhow, Qiao, Yin and Wang (2022), "Offline Policy Evaluation for
    Reinforcement Learning with Adaptively Collected Data", for a model with tables for each step.

    Parameters
    ----------
    log : Log
        Episodes with discrete observations and actions.
    policy : policy
        The target, as for `evaluate`.
    gamma : float, default 1.0
        The discount, from 0 to 1.
    level : float, default 0.95
        The confidence level in the predicted errors.

    Returns
    -------
    Exploration
        `visits` counts each cell's visits, and `unvisited_mass` is the target's occupancy of cells
        without any. `d_m` is the least share of episodes in a visited cell, and `mean_d_m` in any
        cell. `theorem_1_mse` plus `start_mse` predicts the squared error if the logger did not
        adapt. `theorem_3_scale` and `theorem_5_scale` show how error scales, and are not bounds.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 1000, seed=0)
    >>> explored = opegym.exploration(log, "optimal")
    >>> explored.visits.shape, explored.unvisited_mass
    ((10, 2, 2), 0.0)
    """
    from opegym_evaluators.estimators.exploration import explore

    return explore(estimands(log, {"": policy}, {"gamma": gamma, "level": level})[""])


def fit_latent(log: Log, *, hidden_states: int | None = None, seed: int = 0) -> "LatentFit":
    """Fit the hidden-state model that the method "latent" uses, to look at, reuse or train in.

    Parameters
    ----------
    log : Log
        Episodes of three or more steps, with discrete actions. Observations may be real-valued.
    hidden_states : int, optional
        The number of hidden states. By default BIC chooses it.
    seed : int, default 0
        The seed of the fit's random starts.

    Returns
    -------
    LatentFit
        Its `model` is a `TabularModel` and its `logger` a `StatePolicy`. It also has `hidden_states`,
        `bic`, and the p-value `fit_p` of a test of fit. Pass it to `evaluate` as `fit=`.

    Examples
    --------
    The expert sees whether the machine is broken, and the log shows only a noisy reading.

    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Maintenance-POMDP-v0"), "expert", 2000, seed=0)
    >>> fit = opegym.fit_latent(log)
    >>> fit.hidden_states
    2
    >>> round(opegym.true_value(gym.make("Tabular-v0", model=fit.model), "uniform"))
    -17
    """
    from opegym_evaluators.nuisance.latent.fit import LatentFit
    from opegym_evaluators.options import checked_options

    options = checked_options({"hidden_states": hidden_states, "seed": seed})
    return LatentFit(dataset(log).subsample, options.hidden_states, options.seed)


def return_distribution(
    log: "Log | ShardedLog",
    policy: object,
    *,
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    **options: Any,
) -> "ReturnDistribution":
    """Estimate the distribution of a policy's returns, by importance weighting of whole episodes.

    Parameters
    ----------
    log : Log
        The episodes.
    policy : policy
        The target, in any form that `evaluate` takes.
    gamma, level, seed, minimize, outcome, **options
        These are as for `evaluate`.

    Returns
    -------
    ReturnDistribution
        Its `quantile(share)`, `value_at_risk(share)`, `cvar(share)` and `cdf(value)` each return an
        `Estimate`. `cvar` is the mean return over the worst `share` of episodes, and `value_at_risk`
        is where that share ends. The worst are the lowest, or with `minimize` the highest.

    Examples
    --------
    Action 1 pays 1 plus standard normal noise, so always taking it has a median return of 1.

    >>> import gymnasium as gym
    >>> import opegym
    >>> env = gym.make("Tabular-v0", model=opegym.TabularModel(
    ...     start=[1], transitions=[[[1], [1]]], rewards=[[0, 1]], reward_noise=1, horizon=1
    ... ))
    >>> returns = opegym.return_distribution(opegym.collect(env, "uniform", 4000, seed=0), [[0, 1]])
    >>> 1 in returns.quantile(0.5).interval
    True
    >>> returns.cvar(0.1).value < 0
    True
    """
    from opegym_evaluators.decisions.risk import ReturnDistribution

    options |= {"gamma": gamma, "level": level, "seed": seed, "minimize": minimize}
    estimand = _agenda(log, {"": policy}, options, outcome).estimands[""]
    return ReturnDistribution(estimand)
