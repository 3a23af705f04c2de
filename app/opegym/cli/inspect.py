"""`opegym inspect`."""

from typing import Any

import numpy as np

from opegym.cli import flags, inputs
from opegym.cli.output import say, say_facts, say_json
from opegym_core.errors import listing
from opegym_core.log import Log
from opegym_evaluators.estimate import plain


@flags.with_flags(reading=flags.READING)
def inspect(reading: dict[str, Any], path: flags.LogPath, as_json: flags.Json = False) -> None:
    """Show how a log was understood, and what its checks find."""
    log = inputs.open_log(path, reading)
    facts = summary(log)
    if as_json:
        say_json(plain(facts | {"notes": log.info.notes}))
        return
    say_facts(("log", path), facts)
    for note in log.info.notes:
        say(note)


def summary(log: Log) -> dict[str, Any]:
    from opegym_evaluators.evidence import Evidence

    evidence, info, returns = Evidence(log), log.info, log.returns()
    propensities = "none"
    if log.propensity is not None:
        problem = evidence.propensity_problem
        found = f"recorded, {np.nanmin(log.propensity):.3g} to {np.nanmax(log.propensity):.3g}"
        propensities = found if problem is None else f"not believed. {problem.message}"
    facts = {
        "environment": info.environment,
        "episodes": len(log),
        "unfinished_episodes": len(log) - len(returns),
        "steps": log.steps,
        "episode_lengths": f"{log.lengths.min():,} to {evidence.longest:,}",
        "horizon": evidence.horizon,
        "observations": str(info.observation_space),
        "actions": str(info.action_space),
        "rewards": "{:.6g} to {:.6g}".format(*evidence.observed_rewards),
        "mean_return": float(returns.mean()) if len(returns) else None,
        "propensities": propensities,
        "other_columns": None if log.extras is None else listing(log.extras.column_names),
    }
    if evidence.discrete and evidence.longest > 1:
        facts["hidden_state"] = _finding(evidence.hides_state, evidence.hidden_state_p)
        facts["changing_dynamics"] = _finding(not evidence.homogeneous, evidence.homogeneity_p)
    if evidence.discrete:
        facts["logger_drift"] = _finding(evidence.adapts, evidence.drift_p)
    return facts


def _finding(found: bool, p_value: float) -> str:
    return f"{'found' if found else 'no sign'} (p = {p_value:.2g})"
