"""`opegym inspect`."""

from typing import Any

import numpy as np

from opegym.cli import flags, inputs
from opegym.cli.output import say, say_facts, say_json
from opegym_core.data.log import Log
from opegym_core.errors import listing
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.estimate import plain


@flags.with_flags(reading=flags.READING)
def inspect(reading: dict[str, Any], path: flags.LogPath, as_json: flags.Json = False) -> None:
    """Show how a log was understood, and what its checks find."""
    log = inputs.open_or_scan(path, reading, {})
    facts = summary(log)
    if as_json:
        say_json(plain(facts | {"notes": log.info.notes}))
        return
    say_facts(("log", path), facts)
    for note in log.info.notes:
        say(note)


def summary(log: Log | ShardedLog) -> dict[str, Any]:
    from opegym_evaluators.evidence import Evidence
    from opegym_evaluators.returns import logged_returns

    evidence, info = Evidence(log), log.info
    census, propensities = evidence.census, "none"
    if census.known_propensities:
        problem = evidence.propensity_problem
        found = "recorded, {:.3g} to {:.3g}".format(*census.propensities)
        propensities = found if problem is None else f"not believed. {problem.message}"
    extras = log.extras if isinstance(log, Log) else None
    facts = {
        "environment": info.environment,
        "episodes": len(log),
        "unfinished_episodes": len(log) - evidence.finished,
        "steps": log.steps,
        "episode_lengths": f"{np.flatnonzero(census.by_length[:, 0])[0]:,} to {evidence.longest:,}",
        "horizon": evidence.horizon,
        "observations": str(info.observation_space),
        "actions": str(info.action_space),
        "rewards": "{:.6g} to {:.6g}".format(*evidence.observed_rewards),
        "mean_return": logged_returns(evidence, 1.0)[0] if evidence.finished else None,
        "propensities": propensities,
        "other_columns": None if extras is None else listing(extras.column_names),
    }
    if evidence.discrete and evidence.longest > 1:
        facts["hidden_state"] = _finding(evidence.hides_state, evidence.hidden_state_p)
        facts["changing_dynamics"] = _finding(not evidence.homogeneous, evidence.homogeneity_p)
    if evidence.discrete:
        facts["logger_drift"] = _finding(evidence.adapts, evidence.drift_p)
    return facts


def _finding(found: bool, p_value: float) -> str:
    size = "< 1e-10" if p_value < 1e-10 else f"= {p_value:.2g}"
    return f"{'found' if found else 'no sign'} (p {size})"
