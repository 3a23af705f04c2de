"""`opegym compare`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from opegym import api
from opegym.checkpoints import load_checkpoints, plot_checkpoints
from opegym.cli import flags, inputs, needed
from opegym.cli.output import say, say_json, say_notes
from opegym.cli.paths import check_outputs
from opegym.next_data import episodes_needed
from opegym_core.data.log import LogInfo
from opegym_core.errors import OpegymError


@flags.with_flags(reading=flags.READING, estimating=flags.ESTIMATING)
def compare(
    reading: dict[str, Any],
    estimating: dict[str, Any],
    path: flags.LogPath,
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]POLICY", help=f"Repeat for each policy. {flags.POLICY_HELP}"),
    ] = None,
    guardrail: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN:BETTER:MARGIN",
            help="An outcome that must not get worse, such as complaints:lower:0.01. BETTER is lower "
            "or higher, and MARGIN is how much worse than under the logger it may be. Repeat for each.",
        ),
    ] = None,
    checkpoints: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]FOLDER",
            help="A folder of Stable-Baselines3 CheckpointCallback files. Repeat for each run. "
            "Loading them unpickles them, so they must come from someone you trust.",
        ),
    ] = None,
    prefix: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Which checkpoints to take, if a folder holds several runs."
        ),
    ] = None,
    plot: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Plot the checkpoints' values against training step, as .png, .svg or .pdf.",
        ),
    ] = None,
    as_json: flags.Json = False,
    report: flags.ReportPath = None,
    width: needed.Width = None,
    threshold: needed.Threshold = None,
    deterministic: flags.Deterministic = False,
    normalize: flags.Normalize = None,
) -> None:
    """Rank policies and the logger, and say which is safe to deploy."""
    if not policy and not checkpoints:
        raise OpegymError("Give the policies to compare, with --policy or --checkpoints.")
    if not checkpoints and (plot is not None or prefix is not None):
        raise OpegymError("--plot and --prefix apply to --checkpoints FOLDER.")
    if plot is not None:
        from opegym import plots

        plots.picture_format(plot)  # Refuse a bad name before the long work.
    files = [inputs.policy_file(given) for _, given in map(_name_and_rest, policy or [])]
    folders = [folder for _, folder in map(_name_and_rest, checkpoints or [])]
    plans_ahead = needed.is_asked(width, threshold)
    check_outputs([report, plot], inputs=[path, *files, *folders, normalize])
    guardrails = _guardrails(guardrail) if guardrail else None
    log, policies = inputs.open_or_scan(path, reading, estimating), {}
    for name, target in (
        *_from_folders(checkpoints or [], prefix, deterministic, normalize),
        *_one_by_one(policy or [], log.info, deterministic, normalize),
    ):
        if name in policies:
            raise OpegymError(
                f"Two policies are named {name!r}. Name each as NAME=POLICY or NAME=FOLDER."
            )
        policies[name] = target
    options = inputs.evaluation_options(estimating)
    found = api.report(log, policies=policies, guardrails=guardrails, **options)
    if report is not None:
        found.save(report)
    if plot is not None:
        plot_checkpoints(found.comparison, plot)
    answers = {
        name: episodes_needed(found.comparison.gain(name), width=width, threshold=threshold)
        for name in (found.comparison.policies if plans_ahead else ())
    }
    if as_json:
        by_policy = {name: answer.to_dict() for name, answer in answers.items()}
        asked = {"episodes_needed": by_policy} if plans_ahead else {}
        say_json(found.result.to_dict() | asked | {"log_notes": log.info.notes})
        return
    say(found.result)
    say_notes(log.info.notes)
    for name, answer in answers.items():
        say(f"\nThe gain of {name!r} on the logger:\n{answer}")


def _guardrails(texts: list[str]) -> dict[str, tuple[str, float]]:
    """Split COLUMN:BETTER:MARGIN from the right, since a column's name may hold a colon."""
    guardrails: dict[str, tuple[str, float]] = {}
    for text in texts:
        try:
            column, better, margin = text.rsplit(":", 2)
            rule = (better, float(margin))
        except ValueError:
            raise OpegymError(
                f"Expected COLUMN:BETTER:MARGIN, such as complaints:lower:0.01; found {text!r}."
            ) from None
        if column in guardrails:
            raise OpegymError(f"Two guardrails name the column {column!r}.")
        guardrails[column] = rule
    return guardrails


def _from_folders(
    texts: list[str], prefix: str | None, deterministic: bool, normalize: str | None
) -> Iterator[tuple[str, object]]:
    for name, folder in map(_name_and_rest, texts):
        yield from load_checkpoints(
            folder, deterministic=deterministic, prefix=prefix, normalize=normalize, name=name
        ).items()


def _one_by_one(
    texts: list[str], info: LogInfo, deterministic: bool, normalize: str | None
) -> Iterator[tuple[str, object]]:
    for name, given in map(_name_and_rest, texts):
        is_model = given.lower().endswith(".zip")
        model_flags = (deterministic, normalize) if is_model else (False, None)
        yield name or given, inputs.open_policy(given, info, *model_flags)


def _name_and_rest(text: str) -> tuple[str, str]:
    """Split NAME=REST. A path may hold an equals sign of its own."""
    if "=" not in text or Path(text).exists():
        return "", text
    name, _, rest = text.partition("=")
    return name, rest
