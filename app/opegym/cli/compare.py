"""`opegym compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from opegym import api
from opegym.cli import flags, inputs
from opegym.cli.output import say, say_json, say_notes
from opegym_core.errors import OpegymError


@flags.with_flags(reading=flags.READING, estimating=flags.ESTIMATING)
def compare(
    reading: dict[str, Any],
    estimating: dict[str, Any],
    path: flags.LogPath,
    policy: Annotated[
        list[str],
        typer.Option(metavar="[NAME=]POLICY", help=f"Repeat for each policy. {flags.POLICY_HELP}"),
    ],
    as_json: flags.Json = False,
    report: flags.ReportPath = None,
    deterministic: flags.Deterministic = False,
    normalize: flags.Normalize = None,
) -> None:
    """Rank policies and the logger, and say which is safe to deploy."""
    log, policies = inputs.open_or_scan(path, reading, estimating), {}
    for text in policy:
        name, _, given = (
            ("", "", text) if Path(text).exists() or "=" not in text else text.partition("=")
        )
        if (name or given) in policies:
            raise OpegymError(
                f"Two policies are named {name or given!r}. Name each as NAME=POLICY."
            )
        model_flags = (
            (deterministic, normalize) if given.lower().endswith(".zip") else (False, None)
        )
        policies[name or given] = inputs.open_policy(given, log.info, *model_flags)
    found = api.report(log, policies=policies, **inputs.evaluation_options(estimating))
    if report is not None:
        found.save(report)
    if as_json:
        say_json(found.result.to_dict() | {"log_notes": log.info.notes})
    else:
        say(found.result)
        say_notes(log.info.notes)
