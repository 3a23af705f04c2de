"""`opegym evaluate`."""

from typing import Annotated, Any

import typer

from opegym import api
from opegym.cli import flags, inputs
from opegym.cli.output import say, say_json
from opegym_evaluators.estimate import plain


@flags.with_flags(reading=flags.READING, estimating=flags.ESTIMATING)
def evaluate(
    reading: dict[str, Any],
    estimating: dict[str, Any],
    path: flags.LogPath,
    policy: Annotated[str, typer.Option(help=flags.POLICY_HELP)],
    as_json: flags.Json = False,
    risk: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="Also give the quantile and CVaR of the worst SHARE of returns."
        ),
    ] = None,
    deterministic: flags.Deterministic = False,
    normalize: flags.Normalize = None,
) -> None:
    """Estimate a policy's value from a log."""
    log = inputs.open_log(path, reading)
    target = inputs.open_policy(policy, log.info, deterministic, normalize)
    options = inputs.evaluation_options(estimating)
    estimate, tails = api.evaluate(log, target, **options), {}
    if risk is not None:
        options.pop("method", None)
        returns = api.return_distribution(log, target, **options)
        tails = {"quantile": returns.quantile(risk), "cvar": returns.cvar(risk)}
    if as_json:
        say_json(estimate.to_dict() | plain(tails) | {"log_notes": log.info.notes})
        return
    say(estimate)
    for name, tail in tails.items():
        say(f"  {name:<8} at {risk:g}, {tail.headline()}")
    for note in log.info.notes:
        say(f"  {'file':<8} {note}")
