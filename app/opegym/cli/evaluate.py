"""`opegym evaluate`."""

from typing import Annotated, Any

import typer

import opegym
from opegym.cli import flags, inputs
from opegym.cli.output import say, say_json, say_notes
from opegym.cli.paths import check_outputs
from opegym_evaluators.decisions.episodes_needed import check_goal
from opegym_evaluators.results import Estimate, plain


@flags.with_flags(
    goal=flags.GOAL, model=flags.MODEL, reading=flags.READING, estimating=flags.ESTIMATING
)
def evaluate(
    goal: dict[str, Any],
    model: dict[str, Any],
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
) -> None:
    if goal:
        check_goal(goal.get("width"), goal.get("threshold"), prefix="--")
    check_outputs([report], inputs=[path, inputs.policy_file(policy), model.get("normalize")])
    options = inputs.evaluation_options(estimating)
    log = inputs.open_or_scan(path, reading, estimating)
    target = inputs.open_policy(policy, log.info, **model)
    if report is None:
        estimate = opegym.evaluate(log, target, **options)
    else:
        page = opegym.report(log, target, name=policy, **options)
        page.save(report)
        assert isinstance(page.result, Estimate)
        estimate = page.result
    tails = {}
    if risk is not None:
        options = {name: x for name, x in options.items() if name not in ("method", "by")}
        returns = opegym.return_distribution(log, target, **options)
        tails = {"quantile": returns.value_at_risk(risk), "cvar": returns.cvar(risk)}
    answer = opegym.episodes_needed(estimate, **goal) if goal else None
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
