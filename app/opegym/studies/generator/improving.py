"""Scoring `improve` on generated problems.

A problem counts if its oracle's `setting` is a table, a hidden state, or features.
That follows from the true model, so `improve` cannot shed a hard log by refusing it. A refusal is a
gain that is not supported, and a policy that gains nothing.

`kind` is the generator's own, which it decided for its target and the whole log. The learned
policy may be harder to score than that target, and may have half of the log.
"""

import math

import numpy as np
import pandas as pd

from opegym.improving import improve
from opegym.studies.generator import FAMILIES
from opegym.studies.generator.problem import Oracle, Problem, Rng
from opegym.studies.runner import Case
from opegym.studies.scoring import Row
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Batch
from opegym_evaluators.improve.result import Improvement
from opegym_evaluators.improve.splitting import split_log

ALL = "all"
_SEED = 0
_ROUNDING = 1e-9


def attempt(log: Log) -> Improvement | OpegymError:
    """Return what a user would get."""
    try:
        return improve(log, seed=_SEED)
    except OpegymError as refusal:
        return refusal


def reported(found: Improvement | OpegymError) -> Row:
    """Return what `improve` said, as a row. `faults` names the checks that did not pass."""
    if isinstance(found, OpegymError):
        refused = {"route": "refused", "supported": False, "safe": False, "faults": str(found)}
        return {"method": "improve"} | refused
    gain = found.gain
    return {
        "method": "improve",
        "route": found.route,
        "chosen": found.estimate.method,
        "supported": gain.verdict == "supported",
        "safe": found.safe,
        "gain": gain.value,
        "low": gain.interval.low,
        "high": gain.interval.high,
        "faults": " ".join(dict.fromkeys(w.code for w in gain.warnings if w.serious)),
    }


def replicate(case: Case, rng: Rng) -> list[Row]:
    return [graded(FAMILIES[case["scenario"]].draw(rng))]


def graded(problem: Problem) -> Row:
    """Return `improve`'s answer beside the truth, or only the setting if it is none of its own."""
    log, oracle = problem.log, problem.oracle
    if oracle is None or oracle.setting == "other":
        return {"method": "improve", "setting": "other" if oracle else "unknown"}
    found = attempt(log)
    if isinstance(found, OpegymError):
        value = logger = float(oracle.logger_values().mean())
        covered = False
    else:
        value, logger = oracle.value(found.policy), _logger_when_scored(log, oracle, found)
        interval = found.gain.interval
        covered = interval.low - _ROUNDING <= value - logger <= interval.high + _ROUNDING
    truths = {"value": value, "logger": logger, "best": oracle.best(), "covered": covered}
    return (
        reported(found)
        | truths
        | {
            "setting": oracle.setting,
            "kind": problem.kind,
            "spread": float(np.nanstd(log.returns())),
            "traits": " ".join(f"{name}={drawn}" for name, drawn in problem.traits.items()),
        }
    )


def _logger_when_scored(log: Log, oracle: Oracle, found: Improvement) -> float:
    """Return the logger's average value over the episodes that the gain is stated against."""
    values = oracle.logger_values()
    if np.ptp(values) == 0 or found.scored_on == len(log):
        return float(values.mean())
    return float(values[split_log(Batch(log), 1, _SEED).scored(log)].mean())


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return shares for each source, by family, by setting and in total."""
    rows = []
    for source, logs in table.groupby("source", sort=False):
        families = dict(list(logs.groupby("scenario", sort=False)))
        counted = _counted(logs)
        groups = families | dict(list(counted.groupby("setting"))) | {ALL: logs}
        rows += [
            {"scenario": name, "source": source, "method": "improve", **_shares(group)}
            for name, group in groups.items()
        ]
    measures = ["supported", "covered", "safe_and_worse", "share_of_best_gain"]
    summary = pd.DataFrame(rows)
    return summary.assign(**{name: math.nan for name in measures if name not in summary})


def _counted(table: pd.DataFrame) -> pd.DataFrame:
    return table[~table.setting.isin(["other", "unknown"])]


def _shares(table: pd.DataFrame) -> Row:
    """Return shares: `supported` and `covered` of the answerable logs, and the rest of all logs.

    `share_of_best_gain` is the mean true gain over the mean best one, among logs whose logger can be
    beaten. Both are in standard deviations of the log's returns, so that no scale outweighs another.
    `share_if_safe` is the same for a user who keeps the logger unless the policy is safe.
    """
    logs = _counted(table)
    sizes = {"logs": len(logs), "left_out": len(table) - len(logs)}
    if logs.empty:
        return sizes
    logs = logs.astype({"supported": bool, "covered": bool, "safe": bool})
    answerable = logs[logs.kind == "answerable"]
    worse = logs.value < logs.logger - _ROUNDING
    beatable = logs[(logs.best > logs.logger + _ROUNDING) & (logs.spread > 0)]
    gain, possible = ((beatable[x] - beatable.logger) / beatable.spread for x in ("value", "best"))
    return sizes | {
        "answerable": len(answerable),
        "refused": (logs.route == "refused").mean(),
        "supported": answerable.supported.mean(),
        "covered": answerable.covered[answerable.supported].mean(),
        "covered_on_all_logs": logs.covered[logs.supported].mean(),
        "safe": logs.safe.mean(),
        "safe_and_worse": (logs.safe & worse).mean(),
        "beatable": len(beatable),
        "share_of_best_gain": gain.mean() / possible.mean(),
        "share_if_safe": (gain * beatable.safe).mean() / possible.mean(),
    }
