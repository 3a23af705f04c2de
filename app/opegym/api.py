"""The front door: thin functions that resolve names and models, then call the layers below."""

from collections.abc import Mapping
from typing import Any, TypeVar, Unpack

from opegym.logs import read_log as read_log
from opegym.targets import named_policy as named_policy
from opegym.targets import target_policy as target_policy
from opegym_agents.resolve import resolve_in
from opegym_agents.simulating import simulated_value
from opegym_core import limits
from opegym_core.arrays import generator
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, number, whole_number
from opegym_core.files.shards import ShardedLog
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.columns import as_table
from opegym_envs import describe
from opegym_envs.base import NoTablesError
from opegym_envs.truth import TrueValue, policy_value
from opegym_evaluators import evaluation
from opegym_evaluators.data import Batch, Dataset, Estimand
from opegym_evaluators.data.labelling import labelled
from opegym_evaluators.data.shards import Shards
from opegym_evaluators.decisions.agenda import Agenda, estimate, read_agenda
from opegym_evaluators.decisions.comparison import Comparison
from opegym_evaluators.decisions.gain import BASELINE, LOGGER
from opegym_evaluators.decisions.risk import ReturnDistribution
from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.estimators.exploration import Exploration, explore
from opegym_evaluators.nuisance.latent.fit import LatentFit
from opegym_evaluators.options import Keywords, MethodName, Options, checked_options
from opegym_evaluators.results import Estimate

AnyLog = TypeVar("AnyLog", bound=Log | ShardedLog)


def true_value(
    env: describe.AnyEnv,
    policy: object,
    *,
    gamma: float = 1.0,
    episodes: int = 3000,
    seed: int | None = 0,
) -> TrueValue:
    """Return a policy's expected discounted return, from the environment's tables or by running it.

    Parameters
    ----------
    env : gymnasium.Env or gymnasium.vector.VectorEnv
        Any environment. If it has no tables, it may be reset and stepped.
    policy : policy
        A policy as for `evaluate`, or a `StatePolicy`.
    gamma : float, default 1.0
        The discount, from 0 to 1.
    episodes : int, default 3000
        How many episodes to simulate, if there are no tables.
    seed : int or None, default 0
        The seed of the simulation.

    Returns
    -------
    TrueValue
        The value had nobody dropped out, as a float whose `standard_error` is 0 if it is exact.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> fix_if_hot = [[1, 0], [0, 1]]
    >>> round(opegym.true_value(gym.make("Maintenance-POMDP-v0"), fix_if_hot), 2)
    -13.08
    >>> value = opegym.true_value(gym.make("CartPole-v1"), "uniform")
    >>> round(value), round(value.standard_error, 1)
    (22, 0.2)
    """
    gamma, episodes = number("gamma", gamma, 0, 1), whole_number("episodes", episodes, 2)
    rng = generator(seed)
    try:
        return policy_value(env, resolve_in(env, policy), gamma)
    except NoTablesError:
        return simulated_value(env, policy, gamma, episodes, rng)


def evaluate(
    log: Log | ShardedLog,
    policy: object,
    *,
    method: MethodName | Estimator = "auto",
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    by: str | None = None,
    **options: Unpack[Keywords],
) -> Estimate:
    """Return an estimate of a policy's expected discounted return, or why the log cannot tell.

    Parameters
    ----------
    log : Log or ShardedLog
        The episodes, from `collect`, a recorder, `read_log` or `scan_log`. Every method takes a
        scanned log, and the result's `assumptions` say what rests on a subsample of it.
    policy : policy
        The target. It is an action, dose or slate to always take, "uniform", a table of shape
        (observations, actions), perhaps with a leading axis for the step, an action for each
        observation, a dict by label, a function of one observation, a rule over the whole data frame,
        columns of the log, actions or probabilities for each row of the table, {"probability": column}
        for its probability of the logged action, a frozen scipy.stats distribution of the dose, a `Shift`
        of the logged action, a `Policy`, a Stable-Baselines3 model, a scikit-learn classifier, or a
        name from the log's environment. The result's `assumptions` say how it was read.
    method : str or Estimator, default "auto"
        "auto" tests the log and chooses. The weighted methods are "is", "pdis", "wis", "wpdis", "dr"
        and "wdr", and the direct ones are "model", "fqe" and "simulator". "drl" is doubly robust
        over many steps with features. "adaptive" and "certified"
        allow for a logger that learned. "latent", "weighted-model", "proximal", "proximal-history",
        "decoupled" and "bounds" allow for one that saw hidden state. "pseudo-inverse" is for slates,
        and "similar-items" for many items with features. docs/methods.md says what each needs. An
        instance of your own `Estimator` serves as any does.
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
    history : int or dict, optional
        The past that joins the observation in the state: the observation, action and reward of so many
        steps, or by column a number of steps, "total" for its running total, or a list of both, as in
        {"action": 2}. The target still sees only its observation. By default "auto" adds what matters.
    learned : bool, optional
        Whether the target was fitted on this log, which makes the usual estimates optimistic. By
        default that is tested, and False is believed. A policy from `improve` is scored on the
        episodes that did not teach it, unless this is True.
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
    propensity_model : model, function or columns, optional
        The logger's probability of every action, in place of recorded propensities. A model with
        `fit` and `predict` or `predict_proba` is copied and cross-fitted. A function of a data frame
        must have been fitted on other episodes. Columns of the log, as {action: column} or a list,
        must hold out-of-fold predictions. docs/your-own-models.md describes the three forms. With
        features, the default is the better of a logistic and a boosted model by held-out loss.
    q_model : model, function or columns, optional
        For "dr", "wdr" and "fqe", the target's return from each action onwards, in the same forms.
        "fqe" takes only a model. With features and one step, the default is the best of a linear, a
        smooth and a boosted model by held-out loss. For several steps, it is "drl"'s regression.
    dropout_model : model, function or column, optional
        The chance that an episode drops out after a row, in the same forms, with one column.
    encoder : function, optional
        For images, a function from a batch of observations to features, such as an SB3 policy's
        `features_extractor`. The models read those, and the target its own observation. Only
        weights from recorded propensities are then supported.
    folds : int, default 5
        The number of folds of episodes for cross-fitting those models. 1 fits in sample.
    bandwidth : float, optional
        For a dose that the target fixes, the kernel's half-width. By default the log sets it.
    hidden_states : int, optional
        For "latent", the number of hidden states. By default BIC chooses it.
    fit : LatentFit or Simulator, optional
        A result of `fit_latent` or `fit_simulator` to reuse. "auto" then takes that fit's method.
    device : str, default "auto"
        For "simulator", where PyTorch runs, such as "cpu". By default that is a CUDA GPU if there is one.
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
    given = dict(options, gamma=gamma, level=level, seed=seed, minimize=minimize)
    if outcome is None and by is None:
        return evaluation.evaluate(estimands(log, {"": policy}, given, method)[""], method).estimate
    return estimate(
        agenda(log, {"the target": policy}, given, outcome, by=by, method=method), method
    )


def compare(
    log: Log | ShardedLog,
    policies: Mapping[str, object],
    *,
    baseline: object = None,
    method: MethodName | Estimator = "auto",
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    guardrails: Mapping[str, tuple[str, float]] | None = None,
    by: str | None = None,
    **options: Unpack[Keywords],
) -> Comparison:
    """Return a ranking of named policies and a baseline, which says which differences are real.

    The intervals of all differences hold together at `level`. A difference is real if it is supported
    and its interval excludes 0.

    Parameters
    ----------
    log : Log or ShardedLog
        The episodes.
    policies : dict of str to policy
        The targets, each in any form that `evaluate` takes. The name "logger" is reserved.
    baseline : policy or str, optional
        What gains and guardrails are measured against, in place of the logger: one of the names in
        `policies`, "logger", or any other policy, which is then named "baseline". The gains on it
        need hold together only among themselves, so one policy's gain is a plain interval at `level`.
    guardrails : dict of str to (str, float), optional
        Other outcomes that must not get worse, such as `{"complaints": ("lower", 0.01)}`: a numeric
        column, the direction that is better ("lower" or "higher"), and the margin by which it may
        be worse than under the baseline.
    method, gamma, level, seed, minimize, outcome, by, **options
        These are as for `evaluate`, and apply to every policy.

    Returns
    -------
    Comparison
        It has `estimates` by name, by default with the log's mean return as "logger", their `ranking`,
        `difference(a, b)`, `gain(name)` and `ratio(name)` to the baseline, and `to_dict()`.
        `best` names the one that really beats all the others, or is None. `safe` lists those that
        really beat the baseline and hold every guardrail, and `deploy` is the first of them.
        `guardrails[column][name].status` is "held", "broken" or "not shown", and
        `groups[label].gain[name]` is a group's gain.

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
    >>> opegym.compare(log, {"new": "optimal"}, baseline="always-0").gain("new").interval.low > 0
    True
    """
    given = dict(options, gamma=gamma, level=level, seed=seed, minimize=minimize)
    return Comparison(
        agenda(log, named(policies), given, outcome, guardrails, by, baseline, method), method
    )


def agenda(
    log: Log | ShardedLog,
    policies: Mapping[str, object],
    options: Mapping[str, Any],
    outcome: str | None,
    guardrails: Mapping[str, tuple[str, float]] | None = None,
    by: str | None = None,
    baseline: object = None,
    method: evaluation.Method = evaluation.AUTO,
) -> Agenda:
    """Return what a decision asks: each policy's estimand, the guardrails, groups and baseline."""
    name = baseline if isinstance(baseline, str) and baseline in (*policies, LOGGER) else None
    if baseline is not None and name is None:
        if BASELINE in policies:
            raise OpegymError(f"A policy is named {BASELINE!r}, and so is baseline=. Rename it.")
        name, policies = BASELINE, {**policies, BASELINE: baseline}
    asked = read_agenda(estimands(log, policies, options, method), outcome, guardrails, by)
    return asked if name is None else asked.against(name)


def named(policies: Mapping[str, object]) -> Mapping[str, object]:
    """Return the policies, or raise unless a comparison can use their names."""
    if (
        not isinstance(policies, Mapping)
        or not policies
        or not all(isinstance(n, str) for n in policies)
    ):
        raise OpegymError(f"policies must be a dict from names to policies; found {policies!r}.")
    if LOGGER in policies:
        raise OpegymError("The name 'logger' stands for the log's own policy. Choose another.")
    if len(policies) > limits.POLICIES:
        raise limits.too_many("policies", len(policies), limits.POLICIES, "Compare a shortlist.")
    return policies


def estimands(
    log: Log | ShardedLog,
    policies: Mapping[str, object],
    options: Mapping[str, Any],
    method: evaluation.Method = evaluation.AUTO,
) -> dict[str, Estimand]:
    """Return one estimand for each policy. They share the log's episodes, checks and fits."""
    targets: Mapping[str, BasePolicy]
    if (encoder := options.get("encoder")) is None:
        data, checked = checked_data(log, options)
        targets = {name: target_policy(log, given) for name, given in policies.items()}
    else:
        from opegym.encoding import encoded

        log, targets = encoded(_checked_log(log), policies, encoder)
        done = dict.fromkeys(("encoder", "scheduler", "workers"))
        data, checked = checked_data(log, {**options, **done})
    if not checked.learned and any(x.provenance for x in targets.values()):
        from opegym_evaluators.improve.cross_validation import scores_folds
        from opegym_evaluators.improve.provenance import without_what_taught

        by_row = scores_folds(data, evaluation.resolved(method, checked))
        # A given fit has seen the whole log.
        data, targets = without_what_taught(data, targets, checked.fit is None, by_row)
    if checked.fit is None and not checked.has_models:  # Those know the log's own observations.
        data, targets = labelled(data, targets)
    if isinstance(log, Log) and data.steps == log.steps:
        targets = {name: as_table(target, data.subsample.log) for name, target in targets.items()}
    return {name: Estimand(data, target, checked) for name, target in targets.items()}


def dataset(
    log: Log | ShardedLog, scheduler: str | None = None, workers: int | None = None
) -> Dataset:
    """Return a log in memory or in shards as estimators read it."""
    if isinstance(log, Log):
        if scheduler or workers:
            raise OpegymError(
                "scheduler and workers share out shards: open a folder with scan_log."
            )
        return Batch(log)
    return Shards(_checked_log(log), scheduler, workers)


def _checked_log(log: AnyLog) -> AnyLog:
    if not isinstance(log, Log | ShardedLog):
        raise OpegymError(f"Expected a Log, as from read_log(path); found {type(log).__name__}.")
    return log


def checked_data(log: Log | ShardedLog, options: Mapping[str, Any]) -> tuple[Dataset, Options]:
    """Return the log as a dataset, and the options once they are shown to suit it."""
    checked = checked_options(options)
    data = dataset(log, checked.scheduler, checked.workers)
    if min(checked.folds, len(log)) > limits.FOLDS:  # Past one for each episode, more add nothing.
        raise limits.too_many("folds", checked.folds, limits.FOLDS, "The default of 5 is enough.")
    return data, checked


def exploration(
    log: Log, policy: object, *, gamma: float = 1.0, level: float = 0.95
) -> Exploration:
    """Return measures of how well a log explores the cells (step, state, action) that a policy needs.

    The quantities are those of Madhow, Qiao, Yin and Wang (2023), "Offline Policy Evaluation for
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
    return explore(estimands(log, {"": policy}, {"gamma": gamma, "level": level}, "model")[""])


def fit_latent(
    log: Log | ShardedLog, *, hidden_states: int | None = None, seed: int = 0
) -> LatentFit:
    """Return the hidden-state model that the method "latent" fits, to look at, reuse or train in.

    Parameters
    ----------
    log : Log or ShardedLog
        Episodes of three or more steps, with discrete actions. Observations may be real-valued. A
        scanned log is fitted on a random subsample.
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
    options = checked_options({"hidden_states": hidden_states, "seed": seed})
    return LatentFit(dataset(log).subsample, options.hidden_states, options.seed)


def return_distribution(
    log: Log | ShardedLog,
    policy: object,
    *,
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    **options: Unpack[Keywords],
) -> ReturnDistribution:
    """Return the distribution of a policy's returns, by importance weighting of whole episodes.

    Parameters
    ----------
    log : Log or ShardedLog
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
    given = dict(options, gamma=gamma, level=level, seed=seed, minimize=minimize)
    return ReturnDistribution(agenda(log, {"": policy}, given, outcome).estimands[""])
