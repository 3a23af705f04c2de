"""`opegym evaluate`."""

from typing import Annotated, Any

import typer

from opegym import api
from opegym.cli import flags, inputs, needed
from opegym.cli.output import say, say_json, say_notes
from opegym.cli.paths import check_outputs
from opegym.next_data import episodes_needed
from opegym_evaluators.results.estimate import Estimate
from opegym_evaluators.results.formatting import plain


@flags.with_flags(reading=flags.READING, estimating=flags.ESTIMATING)
def evaluate(
    reading: dict[str, Any],
    estimating: dict[str, Any],
    path: flags.LogPath,
    policy: Annotated[str, typer.Option(help=flags.POLICY_HELP)],
    as_json: flags.Json = False,
    report: flags.ReportPath = None,
    risk: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="Also give the quantile and CVaR of the worst SHARE of returns."
        ),
    ] = None,
    width: needed.Width = None,
    threshold: needed.Threshold = None,
    deterministic: flags.Deterministic = False,
    normalize: flags.Normalize = None,
) -> None:
    """Estimate a policy's value from a log."""
    plans_ahead = needed.is_asked(width, threshold)
    check_outputs([report], inputs=[path, inputs.policy_file(policy), normalize])
    log = inputs.open_or_scan(path, reading, estimating)
    target = inputs.open_policy(policy, log.info, deterministic, normalize)
    options = inputs.evaluation_options(estimating)
    found = api.report(log, target, name=policy, **options)
    estimate, tails = found.result, {}
    if report is not None:
        found.save(report)
    if risk is not None:
        options = {name: x for name, x in options.items() if name not in ("method", "by")}
        returns = api.return_distribution(log, target, **options)
        tails = {"quantile": returns.value_at_risk(risk), "cvar": returns.cvar(risk)}
    assert isinstance(estimate, Estimate)
    answer = episodes_needed(estimate, width=width, threshold=threshold) if plans_ahead else None
    if as_json:
        asked = plain(tails) | ({"episodes_needed": answer.to_dict()} if answer else {})
        say_json(estimate.to_dict() | asked | {"log_notes": log.info.notes})
        return
    say(estimate)
    if tails and "by" in estimating:
        say("\nIn the whole log:")
    for name, tail in tails.items():
        say(f"  {name:<8} at {risk:g}, {tail.headline()}")
    say_notes(log.info.notes)
    if answer:
        say(f"\n{answer}")
