"""The front door: thin functions that resolve names and models, then call the layers below."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from opegym import studies
from opegym_agents.resolve import resolve, resolve_in
from opegym_core import limits
from opegym_core.data.log import Log, LogInfo
from opegym_core.errors import OpegymError, number
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.columns import from_columns
from opegym_envs import ENVIRONMENTS, describe
from opegym_envs.truth import policy_value
from opegym_evaluators.estimate import Estimate

if TYPE_CHECKING:
    from opegym.reporting.report import Report
    from opegym.studies.runner import StudyResult
    from opegym_core.files.shards import ShardedLog
    from opegym_evaluators.adaptive.exploration import Exploration
    from opegym_evaluators.classical.risk import ReturnDistribution
    from opegym_evaluators.comparison import Comparison
    from opegym_evaluators.confounded.latent.fit import LatentFit
    from opegym_evaluators.question import Question


def read_log(source: object, **columns: Any) -> Log:
    """Read a folder of shards, a Parquet, CSV, TSV or JSON Lines file, or a pandas, Polars or Arrow table.

    Keywords name your columns, as in `action="item_id"` or `observation=["age", "sex"]`; False
    ignores a column that has the standard name. `horizon`, `reward_range`, and the full sets of
    `actions` and `observations` declare what the file does not say. `ordered=False` says that
    the episodes are not in the order of collection. `encoding` and `decimal` apply to text.
    """
    from opegym_core.files.reading.read import read

    return read(source, **columns)


def scan_log(path: str | os.PathLike[str], *, skip_damaged: bool = False) -> "ShardedLog":
    """Open a folder of shards without loading it, for `evaluate` and `compare` to go shard by shard."""
    from opegym_core.files.shards import ShardedLog

    return ShardedLog(path, skip_damaged)


def from_sb3(model: Any, *, deterministic: bool = False, normalize: Any = None) -> BasePolicy:
    """Return a Stable-Baselines3 model, or the path of a saved one, as a policy.

    By default it acts as `model.predict` does; `deterministic=True` is another policy, the one
    that `evaluate_policy` runs. `normalize` is the `VecNormalize` that the model was trained
    under, or its saved file, if the model no longer has it. Loading either file unpickles it.
    """
    from opegym_agents.sb3.frozen import freeze

    return freeze(model, deterministic=deterministic, normalize=normalize)


def true_value(env: describe.AnyEnv, policy: object, *, gamma: float = 1.0) -> float:
    """Return a policy's expected discounted return.

    It is exact for tabular environments, Gymnasium's toy-text ones included. For the bandit it
    is the mean over a million fixed contexts.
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
    **options: Any,
) -> Estimate:
    """Estimate a policy's expected discounted return from a log, or say why the log cannot tell.

    `policy` is a table, a dict by label, a function, a `Policy`, a Stable-Baselines3 model,
    a scikit-learn classifier, "uniform", a name from the log's environment, an action to always
    take, or columns of the log. docs/api.md lists the options.
    """
    from opegym_evaluators.evaluation import answer

    options |= {"gamma": gamma, "level": level, "seed": seed}
    return answer(questions(log, {"": policy}, options)[""], method).estimate


def compare(
    log: "Log | ShardedLog",
    policies: Mapping[str, object],
    *,
    method: str = "auto",
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    **options: Any,
) -> "Comparison":
    """Rank named policies and the logger from one set of fits, and say which differences are real."""
    from opegym_evaluators.comparison import Comparison

    options |= {"gamma": gamma, "level": level, "seed": seed}
    return Comparison(questions(log, _named(policies), options), method)


def report(
    log: "Log | ShardedLog",
    policy: object = None,
    *,
    policies: Mapping[str, object] | None = None,
    name: str | None = None,
    method: str = "auto",
    **options: Any,
) -> "Report":
    """Evaluate one `policy` or compare named `policies`, for a page and its Matplotlib figures."""
    from opegym.reporting.report import Report
    from opegym_evaluators.comparison import Comparison
    from opegym_evaluators.evaluation import answer

    if (policy is None) == (policies is None):
        raise OpegymError("Give either one policy or a dict of policies=.")
    if policies is not None:
        asked = questions(log, _named(policies), options)
        return Report(asked, Comparison(asked, method))
    name = name or (policy if isinstance(policy, str) else "the target policy")
    asked = questions(log, {name: policy}, options)
    return Report(asked, answer(asked[name], method).estimate)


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


def questions(
    log: "Log | ShardedLog", policies: Mapping[str, object], options: Mapping[str, Any]
) -> dict[str, "Question"]:
    """Return one question for each policy. They share the log's checks and fits."""
    from opegym_evaluators.evidence import Evidence
    from opegym_evaluators.options import checked_options
    from opegym_evaluators.question import Question

    checked = checked_options(options)
    evidence = Evidence(log, checked.scheduler, checked.workers)
    return {
        name: Question(evidence, target_policy(log, x), checked) for name, x in policies.items()
    }


def exploration(
    log: Log, policy: object, *, gamma: float = 1.0, level: float = 0.95
) -> "Exploration":
    """Return visit counts, exploration parameters and predicted errors for the per-step model."""
    from opegym_evaluators.adaptive.exploration import explore

    return explore(questions(log, {"": policy}, {"gamma": gamma, "level": level})[""])


def study(
    name: str,
    *,
    replications: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    only: Mapping[str, Any] | None = None,
    scheduler: str | None = None,
    estimator: Callable[[Log, Any], Any] | None = None,
) -> "StudyResult":
    """Run one of the studies of `opegym study`. The result has `table`, `summary` and `figure`.

    The trust study also runs your `estimator(log, policy)`, which returns an `Estimate`,
    (value, low, high), or None to abstain.
    """
    from opegym.studies.runner import run

    return run(
        studies.find(name, estimator), replications, seed, workers, only, scheduler=scheduler
    )


def fit_latent(log: Log, *, hidden_states: int | None = None, seed: int = 0) -> "LatentFit":
    """Fit the hidden-state model that the method `latent` uses, to look at, reuse or train in."""
    from opegym_evaluators.confounded.latent.fit import LatentFit
    from opegym_evaluators.evidence import Evidence
    from opegym_evaluators.options import checked_options

    options = checked_options({"hidden_states": hidden_states, "seed": seed})
    return LatentFit(Evidence(log), options.hidden_states, options.seed)


def target_policy(log: "Log | ShardedLog", given: object) -> BasePolicy:
    """Return the core policy for anything that `evaluate` accepts."""
    info = log.info
    if isinstance(log, Log) and (columns := from_columns(given, log)) is not None:
        return columns
    if (
        isinstance(given, str)
        and info.environment in ENVIRONMENTS
        and given != "uniform"
        and not given.isdigit()
    ):
        given = named_policy(info, given)
    return resolve(given, info.observation_space, info.action_space)


def return_distribution(
    log: "Log | ShardedLog",
    policy: object,
    *,
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    **options: Any,
) -> "ReturnDistribution":
    """Estimate the distribution of a policy's returns, with its `quantile`, `cvar` and `cdf`."""
    from opegym_evaluators.classical.risk import ReturnDistribution

    options |= {"gamma": gamma, "level": level, "seed": seed}
    return ReturnDistribution(questions(log, {"": policy}, options)[""])


def named_policy(info: LogInfo, name: str) -> object:
    # Only our own ids are made: a foreign one could import any module that a file names.
    if info.environment not in ENVIRONMENTS or info.environment_keywords is None:
        raise OpegymError(
            f"Unknown policy {name!r}. This log names no environment with policies of its own, so "
            "give 'uniform' or the policy itself."
        )
    return describe.named_policy(gym.make(info.environment, **info.environment_keywords), name)
