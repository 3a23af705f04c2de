"""`opegym improve`."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from opegym import improving
from opegym.cli import flags, inputs
from opegym.cli.output import say, say_json, say_notes
from opegym.cli.paths import check_outputs
from opegym_core.errors import OpegymError
from opegym_core.files.learned import check_policy_name

_ESTIMATING = {name: flag for name, flag in flags.ESTIMATING.items() if name != "learned"}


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
            "coupon=0.2 or coupon=20%. Repeat the flag for more actions.",
        ),
    ] = None,
    guardrail: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN:BETTER:MARGIN",
            help="An outcome that must not get worse, as for compare: complaints:lower:0.01.",
        ),
    ] = None,
    route: Annotated[
        str, typer.Option(metavar="TEXT", help="auto, table, hidden-state, one-step or regime.")
    ] = "auto",
    save: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the policy as JSON, for --policy.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Learn a policy from a log, and estimate what it gains on the logger."""
    check_outputs([save], inputs=[path])
    if save is not None:
        check_policy_name(save)
    shares = flags.distinct(map(_share, budget or ()), "--budget names {!r} twice.") or None
    log = inputs.open_or_scan(path, reading, estimating)
    options = inputs.evaluation_options(estimating)
    options.update(route=route, guardrails=flags.guardrails(guardrail) if guardrail else None)
    found = improving.improve(log, depth=depth, budget=shares, **options)
    if save is not None:
        found.policy.save(save)
    if as_json:
        say_json(found.to_dict() | {"log_notes": log.info.notes})
        return
    say(found)
    say_notes(log.info.notes)
    if save is not None:
        say(f"Wrote the policy to {save}.")


def _share(text: str) -> tuple[str, float]:
    action, _, share = map(str.strip, text.rpartition("="))
    with suppress(ValueError):
        if action:
            return action, float(share.removesuffix("%")) / (100 if share.endswith("%") else 1)
    raise OpegymError(f"Expected --budget ACTION=SHARE, as in coupon=0.2; found {text!r}.")
