"""`opegym evaluate`."""

from typing import Annotated, Any

import typer

from opegym import api
from opegym.cli import flags, inputs
from opegym.cli.output import say, say_json


@flags.with_flags(reading=flags.READING, estimating=flags.ESTIMATING)
def evaluate(
    reading: dict[str, Any],
    estimating: dict[str, Any],
    path: flags.LogPath,
    policy: Annotated[str, typer.Option(help=flags.POLICY_HELP)],
    as_json: flags.Json = False,
    deterministic: flags.Deterministic = False,
    normalize: flags.Normalize = None,
) -> None:
    """Estimate a policy's value from a log."""
    log = inputs.open_log(path, reading)
    target = inputs.open_policy(policy, log.info, deterministic, normalize)
    estimate = api.evaluate(log, target, **inputs.evaluation_options(estimating))
    if as_json:
        say_json(estimate.to_dict() | {"log_notes": log.info.notes})
        return
    say(estimate)
    for note in log.info.notes:
        say(f"  {'file':<8} {note}")
