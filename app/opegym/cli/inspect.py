"""`opegym inspect`."""

from typing import Any

import numpy as np

from opegym.cli import flags, inputs
from opegym.cli.output import say, say_facts, say_json, say_table
from opegym_core.data.log import Log
from opegym_core.errors import listing
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.results.check import Check
from opegym_evaluators.results.formatting import plain, short

#: The checks that also stand among the facts, and their keys there.
_SIGNS = {
    "hidden-state": "hidden_state",
    "changing-dynamics": "changing_dynamics",
    "adaptive-log": "logger_drift",
}


@flags.with_flags(reading=flags.READING)
def inspect(reading: dict[str, Any], path: flags.LogPath, as_json: flags.Json = False) -> None:
    """Show how a log was understood, and what its checks find."""
    log = inputs.open_or_scan(path, reading, {})
    facts, checks = summary(log)
    if as_json:
        say_json(plain(facts | {"checks": checks, "notes": log.info.notes}))
        return
    say_facts(("log", path), facts)
    say()
    rows = [
        (c.name, c.outcome, "" if c.statistic is None else short(c.statistic), c.reason)
        for c in checks
    ]
    say_table(("check for", "outcome", "statistic", "reason"), rows)
    for note in log.info.notes:
        say(note)


def _about_people(log: Log | ShardedLog) -> dict[str, Any]:
    """Return the facts on units, weights and missing outcomes, for a log that has any."""
    facts: dict[str, Any] = {}
    if log.info.independent:
        facts["units"] = len(log)
    if not isinstance(log, Log) or not len(log):
        return facts
    if log.unit is not None:
        facts["units"] = len(np.unique(log.unit))
    if log.weight is not None:
        facts["weights"] = f"{log.weight.min():.6g} to {log.weight.max():.6g}"
    if log.pending is not None:
        facts["pending_outcomes"] = int(log.pending.sum())
    if log.dropped_out.any():
        facts["dropped_out_episodes"] = int(log.dropped_out.sum())
    if log.action_mask is not None and log.action_mask.ndim == 2:
        allowed = np.count_nonzero(log.action_mask, axis=1)
        facts["allowed_actions"] = f"{allowed.min():,} to {allowed.max():,} in a row"
    return facts


def summary(log: Log | ShardedLog) -> tuple[dict[str, Any], list[Check]]:
    from opegym.api import dataset
    from opegym_evaluators.data import LEVEL
    from opegym_evaluators.data.returns import logged_returns
    from opegym_evaluators.nuisance.recorded import audit_propensities
    from opegym_evaluators.premises.premise import check_log

    data, info = dataset(log), log.info
    summary, propensities = data.summary, "none"
    if summary.known_propensities:
        problem = audit_propensities(data.subsample).fault
        found = "recorded, {:.3g} to {:.3g}".format(*summary.propensities)
        propensities = found if problem is None else f"not believed. {problem.message}"
    elif isinstance(log, Log) and (slots := log.slot_propensity) is not None:
        propensities = f"recorded for each slot, {slots.min():.3g} to {slots.max():.3g}"
    extras = log.extras if isinstance(log, Log) else None
    facts = {
        "environment": info.environment,
        "episodes": len(log),
        "unfinished_episodes": len(log) - summary.finished,
        **_about_people(log),
        "steps": log.steps,
        "episode_lengths": f"{np.flatnonzero(summary.by_length[:, 0])[0]:,} to {summary.longest:,}",
        "horizon": data.horizon,
        "observations": str(info.observation_space),
        "actions": str(info.action_space),
        "rewards": "{:.6g} to {:.6g}".format(*summary.rewards),
        "mean_return": logged_returns(data, 1.0)[0] if summary.finished else None,
        "propensities": propensities,
        "other_columns": None if extras is None else listing(extras.column_names),
    }
    checks = [finding.check for finding in check_log(data.subsample)]
    for check in checks:
        if check.name in _SIGNS and check.statistic is not None:
            size = "< 1e-10" if check.statistic < 1e-10 else f"= {check.statistic:.2g}"
            sign = "no sign" if check.statistic >= LEVEL else "too faint to matter"
            facts[_SIGNS[check.name]] = (
                f"{'found' if check.outcome == 'failed' else sign} (p {size})"
            )
    return facts, checks
