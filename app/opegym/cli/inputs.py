"""From what a user types to logs, environments and policies."""

import ast
import contextlib
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import gymnasium as gym

import opegym
from opegym.cli.flags import SWITCHES, distinct, guardrails, literal
from opegym_core.data.columns import find_column, named_columns
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Box
from opegym_core.errors import OpegymError
from opegym_core.files.folders import header, shard_files
from opegym_core.files.formats import POLICY_SUFFIXES
from opegym_core.files.reading.declarations import names_in
from opegym_core.files.reading.policies import read_policy
from opegym_core.files.shards import ShardedLog
from opegym_core.policies.actions import may_be_action
from opegym_core.policies.expressions import Expression, is_rule
from opegym_core.policies.rules import as_shift

T = TypeVar("T")
_MOST_STEPS_IN_MEMORY = 5_000_000


def open_log(path: str, reading: dict[str, Any]) -> Log:
    return _open_with(opegym.read_log, path, reading)


def _open_with(opener: Callable[..., T], path: str, reading: dict[str, Any]) -> T:
    keywords = dict(reading)
    for name in reading.keys() & {"action", "observation", "next_observation"}:
        keywords[name] = _several(reading[name])
    if "observation_except" in reading:
        keywords["observation_except"] = list(filter(None, _several(reading["observation_except"])))
    for name in reading.keys() & {"actions", "observations"}:
        labels = [literal(part.strip()) for part in reading[name].split(",")]
        keywords[name] = labels[0] if len(labels) == 1 and isinstance(labels[0], int) else labels
    if "action_mask" in reading:
        keywords["action_mask"] = _columns_by_action(reading["action_mask"])
    for switch, (name, value) in SWITCHES.items():
        if keywords.pop(switch, False):
            if name in reading:
                raise OpegymError(f"Give --{name} or --{switch.replace('_', '-')}, not both.")
            keywords[name] = value
    if "pending_column" in reading:
        keywords["pending"] = keywords.pop("pending_column")
    given = reading.get("propensity")
    if not isinstance(given, list) or not any("," in text for text in given):
        return opener(path, **keywords)
    try:
        return opener(path, **keywords | {"propensity": _several(given)})
    except OpegymError:
        with contextlib.suppress(OpegymError):  # The comma may be part of one column's name.
            return opener(path, **keywords)
        raise


def _several(texts: list[str]) -> list[str]:
    return [part.strip() for text in texts for part in text.split(",")]


def _columns_by_action(texts: list[str]) -> list[str] | dict[str, str]:
    """Return columns, or the column of each action if they are all written as ACTION=COLUMN."""
    names = _several(texts)
    if not all("=" in name for name in names):
        return names
    pairs = [name.partition("=") for name in names]
    stripped = ((action.strip(), column.strip()) for action, _, column in pairs)
    return distinct(stripped, "Two columns are given for the action {!r}.")


def open_or_scan(
    path: str, reading: dict[str, Any], estimating: dict[str, Any]
) -> Log | ShardedLog:
    """Return a scanned log if that is asked for, or if opegym's own shards or counted rows are many.

    The outcomes and predictions that `estimating` names are never among "all other columns".
    """
    if "observation_except" in reading:
        named = [estimating.get("outcome", ""), estimating.get("dropout_model", "")]
        named += guardrails(estimating.get("guardrail", []))
        for model in ("propensity_model", "q_model"):
            named += names_in(_columns_by_action(estimating.get(model, [])))
        reward = reading.get("reward", "reward")
        named = [name for name in named if name != reward]
        reading = reading | {"observation_except": [*reading["observation_except"], *named]}
    asked = bool(estimating.keys() & {"scheduler", "workers"})
    may_scan = not estimating.get("in_memory")
    if may_scan and "count" in reading and Path(path).exists():
        scanned = _open_with(opegym.scan_log, path, reading)
        return (
            scanned if asked or scanned.steps > _MOST_STEPS_IN_MEMORY else open_log(path, reading)
        )
    if asked or (may_scan and _steps_in(Path(path)) > _MOST_STEPS_IN_MEMORY):
        return _open_with(opegym.scan_log, path, reading)
    return open_log(path, reading)


def _steps_in(folder: Path) -> int:
    steps = 0
    for shard in shard_files(folder):
        with contextlib.suppress(OpegymError):  # It is not ours, or reading the folder reports it.
            steps += header(shard)[1]
    return steps


def evaluation_options(estimating: dict[str, Any]) -> dict[str, Any]:
    """Return the flags as `evaluate`'s options."""
    options = {name: value for name, value in estimating.items() if name != "in_memory"}
    if "propensities" in options:  # The flag --propensity already names a column.
        options["propensity"] = options.pop("propensities")
    if "guardrail" in options:
        options["guardrails"] = guardrails(options.pop("guardrail"))
    if "history" in options:
        options["history"] = _history(options["history"])
    if ":" in options.get("method", ""):
        options["method"] = imported_estimator(estimating["method"])
        if not isinstance(options["method"], opegym.Estimator):
            raise OpegymError(f"--method {estimating['method']} must name an Estimator.")
    for name in options.keys() & {"propensity_model", "q_model"}:
        options[name] = columns = _columns_by_action(options[name])
        if isinstance(columns, dict):
            options[name] = {literal(action): column for action, column in columns.items()}
    return options


def _history(texts: list[str]) -> Any:
    """Return a number of steps, or each column's reaches."""
    if len(texts) == 1 and "=" not in texts[0]:
        return literal(texts[0])
    pairs = [text.rpartition("=") for text in texts]
    return {name: [literal(x) for each, _, x in pairs if each == name] for name, _, _ in pairs}


def imported_estimator(name: str) -> Any:
    """Return what MODULE:NAME names, or an instance if that is a class."""
    sys.path.insert(0, "")  # A user's module is usually in the working folder.
    try:
        found = pkgutil.resolve_name(name)
        return found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise OpegymError(f"Cannot import the estimator {name!r}: {error}") from error


def make_env(name: str, keywords: dict[str, Any]) -> gym.Env[Any, Any]:
    try:
        return gym.make(name, **keywords)
    except (gym.error.Error, TypeError, KeyError, ImportError) as error:
        raise OpegymError(f"Cannot make {name}: {error}") from error


def policy_file(text: str) -> str | None:
    """Return the file that `open_policy` would read, if any."""
    return text if Path(text).suffix.lower() in (".zip", *POLICY_SUFFIXES) else None


def open_policy(
    text: str,
    info: LogInfo,
    deterministic: bool = False,
    normalize: str | None = None,
    trust: bool = False,
) -> object:
    """Return a file's policy, or else a dict, a rule, a name or a list of columns."""
    path = Path(text).expanduser()
    if path.suffix.lower() == ".zip":
        return opegym.from_sb3(path, deterministic=deterministic, normalize=normalize, trust=trust)
    if deterministic or normalize:
        raise OpegymError("--deterministic and --normalize apply to a Stable-Baselines3 .zip file.")
    if path.suffix.lower() in POLICY_SUFFIXES:
        names = (info.observation_name, info.action_name)
        return read_policy(path, info.observation_space, info.action_space, names, trust)
    if text.startswith("{"):
        try:
            return ast.literal_eval(text)
        except (SyntaxError, ValueError, TypeError) as error:
            raise OpegymError(f"Cannot read the policy {text!r} as a dict: {error}") from error
    actions = info.action_space
    seen = [name for name, _ in named_columns(info.observation_space, info.observation_name)]
    if is_rule(text, list(dict.fromkeys([*info.columns, *seen, "step", "action"])), actions):
        rule = Expression(text, actions)
        is_shift = actions.width == 1 and find_column(list(set(rule.names)), info.action_name)
        return as_shift(rule, info) if is_shift else rule
    for name in re.split("[,:]", text):
        if find_column(seen, name) and not may_be_action(name.strip(), actions):
            raise OpegymError(
                f"The policy's column {name!r} is part of the observation. Leave it out of that, "
                f"as with --observation-except. If the logger did see it, write the rule `{name}`."
            )
    if isinstance(actions, Box) and (
        ("," in text and actions.width == 1) or _is_distribution(text)
    ):
        raise OpegymError(
            f"Cannot read the policy {text!r}. For a dose, --policy takes a number, a column of "
            "doses, 'uniform' or a file. A distribution needs Python, as in "
            "opegym.evaluate(log, scipy.stats.norm(2.5, 0.5)), or a column of its density at each "
            "logged dose, as in --policy density:COLUMN."
        )
    return [name.strip() for name in text.split(",")] if "," in text else text


def _is_distribution(text: str) -> bool:
    """Return whether the text names one. Brackets do not tell, since a column may be called dose(mg)."""
    if "(" not in text:
        return False
    from scipy import stats

    name = text.partition("(")[0].rpartition(".")[2]
    return isinstance(getattr(stats, name, None), stats.rv_continuous)
