"""Groups of flags that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar, get_args

import typer

from opegym_core.errors import OpegymError
from opegym_core.files.reading.declarations import ROLES
from opegym_evaluators.options import MethodName

T = TypeVar("T")
Command = Callable[..., None]
Flags = dict[str, tuple[Any, str]]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
LogPath = Annotated[
    str,
    typer.Argument(
        metavar="LOG",
        help="A CSV, JSON, Parquet, Feather or Excel file, or a folder of Parquet files.",
    ),
]
POLICY_HELP = (
    "A rule, such as \"treat if age > 60 and ward in ('A', 'B') else wait\" or, to change the logged "
    'action, "dose + 0.4". Odd names of columns go in `backticks`. Or a name, an action, dose or slate '
    "to always take, columns of the log (separated by commas), ACTION:COLUMN for the chance of an "
    "action, probability:COLUMN for that of the logged one, a table in a CSV, JSON or .npy file, a "
    "policy that improve saved, or a Stable-Baselines3 .zip file."
)
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="A keyword of the environment."),
]
ReportPath = Annotated[
    str | None, typer.Option("--report", metavar="PAGE", help="Write a self-contained HTML page.")
]

_SEVERAL = "Repeat the flag, or separate names by commas."
_PREDICTIONS = f"out-of-fold predictions, as ACTION=COLUMN or in the actions' order. {_SEVERAL}"
_NAME_COLUMNS = (
    *ROLES,
    "unit",
    "weight",
    "count",
    "observation_except",
    "pending_column",
    "outcome",
    "by",
)
MODEL: Flags = {
    "deterministic": (bool, "Whether to run an SB3 model without sampling."),
    "normalize": (str, "An SB3 model's VecNormalize file."),
    "trust": (
        bool,
        "Whether a policy file's code may run, as a custom SB3 class or a forest needs.",
    ),
}
GOAL: Flags = {
    "width": (
        float,
        "Also say how many episodes an interval this wide would take. In a comparison, it is that "
        "of each gain on the logger.",
    ),
    "threshold": (
        float,
        "Also say how many episodes would give an 80% chance of an interval that excludes NUMBER. "
        "In a comparison, 0 asks whether each policy beats the logger.",
    ),
}
READING: Flags = {
    "action": (list[str], "The column of actions."),
    "reward": (str, "The column of rewards."),
    "observation": (list[str], f"The columns that the policy sees. {_SEVERAL}"),
    "observation_except": (
        list[str],
        "Observe all columns without a role but these, such as ids and later outcomes. "
        f"{_SEVERAL} Give '' to leave out none.",
    ),
    "no_observation": (bool, "Whether the logger is known to have seen none of the columns."),
    "next_observation": (list[str], "The columns of what it sees next."),
    "propensity": (
        list[str],
        "The column with the probability of the action taken, or one for each slot of a slate.",
    ),
    "unit": (str, "The column that says whose episode it is, where a person may have several."),
    "unbiased_sample": (bool, "Whether no episode was left out for how it went."),
    "independent": (bool, "Whether every episode is known to belong to another person."),
    "weight": (str, "The column with how many episodes each one stands for."),
    "count": (
        str,
        "The column with how often each episode occurred, if equal ones are listed once.",
    ),
    "pending": (bool, "Whether an empty reward is an outcome that has yet to arrive."),
    "pending_column": (str, "The column that marks outcomes that have yet to arrive."),
    "action_mask": (
        list[str],
        "The column that lists the allowed actions, or a column of flags for each action, "
        f"perhaps as ACTION=COLUMN. {_SEVERAL}",
    ),
    "episode": (str, "The column of episode ids."),
    "step": (str, "The column of step numbers or times."),
    "file_order": (bool, "Whether the rows are in order as they stand, whatever their dates."),
    "terminated": (str, "The column that marks a real ending."),
    "truncated": (str, "The column that marks a time limit."),
    "done": (str, "The column that marks any ending."),
    "ended": (bool, "Whether episodes that stop before the horizon have ended."),
    "dropped_out": (bool, "Whether episodes that stop before the horizon have dropped out."),
    "policy_version": (str, "The column that changes when the logger does."),
    "prior_observation": (str, "The column with an observation from before the episode."),
    "env_index": (str, "The column that tells parallel environments apart."),
    "horizon": (int, "The most steps that an episode can have."),
    "actions": (str, "All actions, as a count or separated by commas."),
    "action_features": (
        str,
        "A file with a row for each action: its label, and what describes it.",
    ),
    "doses": (bool, "Whether whole-number actions are amounts, and not labels."),
    "observations": (str, "All observations, as a count or separated by commas."),
    "reward_range": (tuple[float, float], "The least and greatest possible reward."),
    "ordered": (bool, "Whether the episodes are in the order of collection."),
    "skip_damaged": (bool, "In a folder, leave out shards that cannot be read."),
    "encoding": (str, "A text file's encoding, if not UTF-8."),
    "decimal": (str, "A text file's decimal mark, where that is ambiguous."),
}
#: The flags of `READING` that stand for True or False as a keyword of `read_log`.
SWITCHES = {
    "independent": ("unit", False),
    "unbiased_sample": ("weight", False),
    "no_observation": ("observation", False),
    "file_order": ("step", False),
    "ended": ("terminated", True),
    "dropped_out": ("truncated", True),
}
ESTIMATING: Flags = {
    "method": (
        str,
        f"auto (the default) picks a valid one of {', '.join(get_args(MethodName)[1:])}. "
        "MODULE:NAME imports an Estimator of your own.",
    ),
    "minimize": (bool, "Whether a lower outcome is better, as for a cost."),
    "outcome": (str, "A numeric column to value in place of the reward."),
    "by": (str, "Give each group's value and gain, by this column at an episode's first step."),
    "gamma": (float, "The discount. Default 1."),
    "level": (float, "The interval's level. Default 0.95."),
    "seed": (int, "The seed for resampling and fitting. Default 0."),
    "propensities": (str, "'recorded' or 'estimated'. By default, recorded if the log has them."),
    "propensity_model": (list[str], f"The logger's probabilities, in columns of {_PREDICTIONS}"),
    "q_model": (list[str], f"Each action's return, in columns of {_PREDICTIONS}"),
    "dropout_model": (str, "The column of out-of-fold chances of dropping out after a row."),
    "pool": (bool, "Whether steps share one model. By default, unless they differ."),
    "history": (list[str], "The past to add to the state: N steps, COLUMN=N or COLUMN=total."),
    "learned": (bool, "Whether the policy was fitted on this log. By default, tested."),
    "clip": (float, "The largest weight to allow."),
    "interval": (str, "'influence' (the default) or 'bootstrap'."),
    "resamples": (int, "The number of bootstrap resamples."),
    "hidden_states": (int, "The number of hidden states. By default it is estimated."),
    "proxy": (int, "For 'decoupled': which part of the observation reads the hidden state."),
    "odds_ratio": (float, "For 'bounds': how far hidden state can shift the logger's odds."),
    "confounder": (str, "For 'bounds': 'persistent' (the default) or 'memoryless'."),
    "folds": (int, "How many folds of episodes cross-fit models. Default 5."),
    "bandwidth": (float, "For a dose that the target fixes: the kernel's half-width."),
    "device": (str, "For 'simulator': where PyTorch runs, such as cpu. By default a GPU, if any."),
    "in_memory": (bool, "Load a large folder of shards whole, to fit models on all of it."),
    "scheduler": (str, "For a folder of shards: a Dask scheduler's address."),
    "workers": (int, "For a folder of shards: how many local threads to use."),
    "unvisited": (str, "What a model does with unvisited cells: 'backoff' or 'zero'."),
}


DECIDING: Flags = ESTIMATING | {
    "baseline": (
        str,
        "What gains and guardrails are measured against, in place of the logger: any policy, or in "
        "a comparison the name of one.",
    ),
    "guardrail": (
        list[str],
        "An outcome that must not get worse, such as complaints:lower:0.01. BETTER is lower or "
        "higher, and MARGIN is how much worse than under the baseline it may be. Repeat for each.",
    ),
}
_METAVARS = {"action_features": "FILE", "baseline": "POLICY", "guardrail": "COLUMN:BETTER:MARGIN"}


def with_flags(**groups: Flags) -> Callable[[Command], Command]:
    """Return a decorator that adds each group's flags. Those that were set arrive in a dict a group."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            for group, flags in groups.items():
                values = {name: given.pop(name) for name in flags}
                given[group] = {name: value for name, value in values.items() if value is not None}
            command(**given)

        parameters = [
            p for p in inspect.signature(command).parameters.values() if p.name not in groups
        ]
        parameters += [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=typer.Option(
                    None, help=text, show_default=False, metavar=_metavar(name, kind)
                ),
                annotation=kind | None,
            )
            for flags in groups.values()
            for name, (kind, text) in flags.items()
        ]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def _metavar(name: str, kind: type) -> str | None:
    if name in _NAME_COLUMNS or name.endswith("_model"):
        return "COLUMN"
    if name in _METAVARS:
        return _METAVARS[name]
    return {int: "N", float: "NUMBER", str: "TEXT", tuple[float, float]: "LOW HIGH"}.get(kind)


def literal(text: str) -> Any:
    """Return a number, list, true or false for text that spells one, and other text as it is."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def keywords(settings: list[str] | None) -> dict[str, Any]:
    """Return repeated NAME=VALUE flags as a dict."""
    pairs = [setting.partition("=") for setting in settings or ()]
    for name, equals, _ in pairs:
        if not equals:
            raise OpegymError(f"Expected NAME=VALUE; found {name!r}.")
    return {name.strip().replace("-", "_"): literal(value) for name, _, value in pairs}


def distinct(pairs: Iterable[tuple[str, T]], message: str) -> dict[str, T]:
    """Return the pairs as a dict, or raise `message` with a name that comes twice."""
    found: dict[str, T] = {}
    for name, value in pairs:
        if name in found:
            raise OpegymError(message.format(name))
        found[name] = value
    return found


def guardrails(texts: list[str]) -> dict[str, tuple[str, float]]:
    """Return each COLUMN:BETTER:MARGIN, split from the right since a name may hold a colon."""
    rules = []
    for text in texts:
        try:
            column, better, margin = text.rsplit(":", 2)
            rules.append((column, (better, float(margin))))
        except ValueError:
            raise OpegymError(
                f"Expected COLUMN:BETTER:MARGIN, such as complaints:lower:0.01; found {text!r}."
            ) from None
    return distinct(rules, "Two guardrails name the column {!r}.")
