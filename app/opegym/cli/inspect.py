"""`opegym inspect`."""

from functools import reduce
from typing import Any

import numpy as np

from opegym.api import dataset
from opegym.cli import flags, inputs
from opegym.cli.output import say, say_facts, say_json, say_table
from opegym_core.data.log import Log
from opegym_core.errors import listing
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.data import Dataset, logged_returns
from opegym_evaluators.data.labelling import labelled
from opegym_evaluators.data.summary import merged
from opegym_evaluators.nuisance.propensities import audit_propensities
from opegym_evaluators.premises.premise import check_log
from opegym_evaluators.results import Check, plain, short


@flags.with_flags(reading=flags.READING)
def inspect(reading: dict[str, Any], path: flags.LogPath, as_json: flags.Json = False) -> None:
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


def _people(log: Log) -> tuple[int, list[float], list[int]]:
    """Return a log's count of drop-outs, and the extremes of its weights and allowed actions."""
    mask = log.action_mask
    weights = [] if log.weight is None else [log.weight.min(), log.weight.max()]
    allowed = [] if mask is None or mask.ndim != 2 else [*np.unique(np.count_nonzero(mask, axis=1))]
    return int(log.dropped_out.sum()), weights, allowed


def _about_people(log: Log | ShardedLog, data: Dataset) -> dict[str, Any]:
    """Return the facts on units, weights and missing outcomes, for a log that has any."""
    # The dataset leaves out episodes of weight 0, and these facts are of the user's own rows.
    parts = [log] if isinstance(log, Log) else (part.load() for part in log.parts)
    dropped_out, weights, allowed = reduce(merged, map(_people, parts))
    has_units = data.info.independent or data.subsample.log.unit is not None
    facts = {
        "units": has_units and data.clusters.count,
        "weights": weights and f"{min(weights):.6g} to {max(weights):.6g}",
        "pending_outcomes": data.summary.pending,
        "dropped_out_episodes": dropped_out,
        "allowed_actions": allowed and f"{min(allowed):,} to {max(allowed):,} in a row",
    }
    return {name: fact for name, fact in facts.items() if fact}


def summary(log: Log | ShardedLog) -> tuple[dict[str, Any], list[Check]]:
    """Return the facts about a log, and the checks that need no target."""
    data, info = labelled(dataset(log), {})[0], log.info
    summary, propensities = data.summary, "none"
    if summary.known_propensities:
        problem = audit_propensities(data.subsample).fault
        found = "recorded, {:.3g} to {:.3g}".format(*summary.propensities)
        propensities = found if problem is None else f"not believed. {problem.message}"
    elif (slots := data.subsample.log.slot_propensity) is not None:
        propensities = f"recorded for each slot, {slots.min():.3g} to {slots.max():.3g}"
    extras = data.subsample.log.extras
    is_labelled = data.info.observation_space != info.observation_space
    as_labels = f", read as {data.numbering.states:,} labels" if is_labelled else ""
    facts = {
        "environment": info.environment,
        "episodes": len(log),
        "unfinished_episodes": data.episodes - summary.finished,
        **_about_people(log, data),
        "steps": log.steps,
        "episode_lengths": f"{np.flatnonzero(summary.by_length[:, 0])[0]:,} to {summary.longest:,}",
        "horizon": data.horizon,
        "observations": str(info.observation_space) + as_labels,
        "actions": str(info.action_space),
        "rewards": "{:.6g} to {:.6g}".format(*summary.rewards),
        "mean_return": logged_returns(data, 1.0)[0] if summary.finished else None,
        "propensities": propensities,
        "other_columns": None if extras is None else listing(extras.column_names),
    }
    return facts, [finding.check for finding in check_log(data.subsample)]
