"""`opegym improve`."""

from contextlib import suppress
from typing import Annotated, Any, cast

import typer

import opegym
from opegym import improving
from opegym.cli import flags, inputs
from opegym.cli.output import say, say_json, say_notes
from opegym.cli.paths import check_outputs
from opegym_core.errors import OpegymError
from opegym_core.files.learned import check_policy_name
from opegym_core.policies.learned.cap import Budget

_ESTIMATING = {name: flag for name, flag in flags.DECIDING.items() if name != "learned"}


@flags.with_flags(reading=flags.READING, estimating=_ESTIMATING)
def improve(
    reading: dict[str, Any],
    estimating: dict[str, Any],
    path: flags.LogPath,
    depth: Annotated[
        int | None,
        typer.Option(metavar="N", help="Learn rules, as trees of this depth. Default 2."),
    ] = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ACTION=SHARE",
            help="For a one-step log: the largest share of rows that may get an action, as in "
            "coupon=0.2 or coupon=20%. Repeat the flag for more actions. With --cost, it is the most "
            "that a batch of rows may cost, as in 50/500.",
        ),
    ] = None,
    cost: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ACTION=COST",
            help="What an action costs, as a number or an observation column. For a count, give "
            "coupon=1. Repeat the flag for more actions.",
        ),
    ] = None,
    route: Annotated[
        str, typer.Option(metavar="TEXT", help="auto, table, hidden-state, one-step or regime.")
    ] = "auto",
    save: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the policy as JSON, for --policy.")
    ] = None,
    as_json: flags.Json = False,
    report: flags.ReportPath = None,
) -> None:
    """Learn a policy from a log, and estimate what it gains on the logger or a baseline."""
    baseline = estimating.pop("baseline", None)
    check_outputs([save, report], inputs=[path, baseline and inputs.policy_file(baseline)])
    if save is not None:
        check_policy_name(save)
    limit = _total(budget or [], cost) if cost else _shares(budget or [])
    log = inputs.open_or_scan(path, reading, estimating)
    options = inputs.evaluation_options(estimating)
    if baseline not in (None, "logger"):
        options["baseline"] = inputs.open_policy(str(baseline), log.info)
    found = improving.improve(log, depth=depth, budget=limit, route=cast(Any, route), **options)
    if report is not None:
        opegym.report(log, found, **options).save(report)
    if save is not None:
        found.policy.save(save)
    if as_json:
        say_json(found.to_dict() | {"log_notes": log.info.notes})
        return
    say(found)
    say_notes(log.info.notes)
    if save is not None:
        say(f"Wrote the policy to {save}.")


def _total(budget: list[str], costs: list[str]) -> Budget:
    by_action = flags.distinct(map(_cost, costs), "--cost names {!r} twice.")
    try:
        ((total, rows),) = (text.split("/") for text in budget)
        limit = float(total), int(rows)
    except ValueError:
        raise OpegymError("With --cost, give one --budget TOTAL/ROWS, as in 50/500.") from None
    return Budget(by_action, total=limit[0], rows=limit[1])


def _cost(text: str) -> tuple[str, str | float]:
    action, _, cost = map(str.strip, text.rpartition("="))
    if not action:
        raise OpegymError(f"Expected --cost ACTION=COST, as in coupon=2.5; found {text!r}.")
    with suppress(ValueError):
        return action, float(cost)
    return action, cost


def _shares(budget: list[str]) -> dict[str, float] | None:
    return flags.distinct(map(_share, budget), "--budget names {!r} twice.") or None


def _share(text: str) -> tuple[str, float]:
    action, _, share = map(str.strip, text.rpartition("="))
    with suppress(ValueError):
        if action:
            return action, float(share.removesuffix("%")) / (100 if share.endswith("%") else 1)
    raise OpegymError(
        f"Expected --budget ACTION=SHARE, as in coupon=0.2, or --cost as well; found {text!r}."
    )
