"""`opegym compare`."""

import os
import re
from typing import Annotated, Any

import typer

import opegym
from opegym.cli import flags, inputs
from opegym.cli.output import say, say_json, say_notes
from opegym.cli.paths import check_outputs, check_picture
from opegym_core.errors import OpegymError
from opegym_evaluators.decisions.episodes_needed import check_goal


@flags.with_flags(
    goal=flags.GOAL, model=flags.MODEL, reading=flags.READING, estimating=flags.DECIDING
)
def compare(
    goal: dict[str, Any],
    model: dict[str, Any],
    reading: dict[str, Any],
    estimating: dict[str, Any],
    path: flags.LogPath,
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]POLICY", help=f"Repeat for each policy. {flags.POLICY_HELP}"),
    ] = None,
    checkpoints: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]FOLDER",
            help="A folder of Stable-Baselines3 CheckpointCallback files. Repeat for each run.",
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
) -> None:
    singles, runs = ([_name_and_rest(x) for x in texts or ()] for texts in (policy, checkpoints))
    if not singles and not runs:
        raise OpegymError("Give the policies to compare, with --policy or --checkpoints.")
    if not runs and (plot is not None or prefix is not None):
        raise OpegymError("--plot and --prefix apply to --checkpoints FOLDER.")
    check_picture(plot)
    if goal:
        check_goal(goal.get("width"), goal.get("threshold"), prefix="--")
    baseline = estimating.get("baseline")
    texts = [baseline or "", *(text for _, text in singles)]
    files = [*map(inputs.policy_file, texts), *(folder for _, folder in runs)]
    check_outputs([report, plot], inputs=[path, *files, model.get("normalize")])
    options = inputs.evaluation_options(estimating)

    log = inputs.open_or_scan(path, reading, estimating)

    def opened(text: str) -> object:
        return inputs.open_policy(
            text, log.info, **(model if text.lower().endswith(".zip") else {})
        )

    named: list[tuple[str, object]] = []
    for name, folder in runs:
        named += opegym.load_checkpoints(folder, prefix=prefix, name=name, **model).items()
    named += [(name or text, opened(text)) for name, text in singles]
    advice = "Name each as NAME=POLICY or NAME=FOLDER."
    policies = flags.distinct(named, "Two policies are named {!r}. " + advice)
    if baseline is not None:
        options["baseline"] = baseline if baseline in (*policies, "logger") else opened(baseline)

    if report is None:
        found = opegym.compare(log, policies, **options)
    else:
        page = opegym.report(log, policies=policies, **options)
        page.save(report)
        found = page.comparison
    if plot is not None:
        opegym.plot_checkpoints(found, plot)
    answers = {x: opegym.episodes_needed(found.gain(x), **goal) for x in found.policies if goal}
    if as_json:
        asked = {"episodes_needed": {x: answers[x].to_dict() for x in answers}} if goal else {}
        say_json(found.to_dict() | asked | {"log_notes": log.info.notes})
        return
    say(found)
    for name in found.policies if baseline is not None else ():
        say(f"\n{name!r} against {found.against}:")
        say(f"  gain   {found.gain(name).headline()}\n  ratio  {found.ratio(name).headline()}")
    say_notes(log.info.notes)
    for name, answer in answers.items():
        say(f"\nThe gain of {name!r} on {found.against}:\n{answer}")


def _name_and_rest(text: str) -> tuple[str, str]:
    """Return the two sides of NAME=REST. A path or a rule may hold an equals sign of its own."""
    sides = re.split(r"(?<![=<>!])=(?!=)", text, maxsplit=1)
    is_in_a_rule = " if " in sides[0] and " if " not in sides[-1] and " else " in sides[-1]
    if len(sides) == 1 or is_in_a_rule or os.path.exists(text):  # noqa: PTH110
        return "", text
    return sides[0], sides[1]
