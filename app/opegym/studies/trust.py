"""How often is a supported result wrong?

On the designed scenarios, `auto` stands beside fixed methods with textbook intervals. On the
generator's problems it runs alone. `only` selects a `scenario`, which may be a family, or a
`source`: "designed", "development", "held-out", "tables", "panels", "held-out panels" or "spoiled".
Spoiled cases also have a `spoiler` and a `strength`.
"""

import math
from contextlib import suppress
from typing import cast

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opegym import api, plots
from opegym.studies.generator import FAMILIES, Problem, scoring, spoilers
from opegym.studies.runner import Case, OwnEstimator, Row, Study, accuracy, scored
from opegym.studies.scenarios import SCENARIOS
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.data.estimand import Estimand
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.evaluation import evaluate
from opegym_evaluators.premises.private_information import UNTESTABLE
from opegym_evaluators.results import Estimate, Interval, around

OVERALL = "overall"
DESIGNED = "designed"
_VALID = "valid: "
_REFUSED = Estimate(math.nan, Interval(-math.inf, math.inf), "refused", "unidentified", 0.95)
_HEADLINE = [
    "scenario",
    "kind",
    "method",
    "logs",
    "answerable",
    "supported",
    "wrong_among_supported",
    "far_wrong_among_supported",
    "right_among_answerable",
    "width_over_best",
]


def _textbook(estimand: Estimand, method: str) -> Estimate:
    """Return the formula's value ± 1.96 standard errors. With no check, it passes as supported."""
    estimator = METHODS[method if estimand.has_tables or method != "model" else "fqe"]
    found = estimator.estimate(estimand.data, Nuisances(estimand))
    assert found.influence is not None
    interval = around(found.value, 1.96 * math.sqrt(found.influence @ found.influence))
    return Estimate(found.value, interval, method, "supported", 0.95)


def _users(estimator: OwnEstimator, log: Log, policy: object) -> Estimate:
    """Return the result of a user's estimator or function, or a refusal."""
    try:
        if isinstance(estimator, Estimator | type):
            return api.evaluate(log, policy, method=cast(Estimator, estimator))
        found = estimator(log, policy)
    except NotApplicableError:
        found = None
    if isinstance(found, Estimate):
        return found
    if found is None:
        return _REFUSED
    if np.shape(found) != (3,):
        raise OpegymError(
            f"An estimator must return an Estimate, (value, low, high) or None; found {found!r}."
        )
    return Estimate(float(found[0]), Interval(*map(float, found[1:])), "yours", "supported", 0.95)


def replicate(
    case: Case, rng: np.random.Generator, estimator: OwnEstimator | None = None
) -> list[Row]:
    if "spoiler" in case:
        family, problem = spoilers.draw(case["spoiler"], case["strength"], case["replication"], rng)
        return [{"scenario": family} | row for row in _generated(problem, estimator)]
    if case["scenario"] in SCENARIOS:
        return _designed(case, rng, estimator)
    return _generated(FAMILIES[case["scenario"]].draw(rng), estimator)


def _generated(problem: Problem, estimator: OwnEstimator | None) -> list[Row]:
    found = dict.fromkeys(["auto"] if estimator is None else ["auto", "yours"], _REFUSED)
    policy = None
    with suppress(OpegymError):  # A spoiled table may be refused as soon as it is read.
        policy = None if estimator is None else api.target_policy(problem.log, problem.target)
        found["auto"] = api.evaluate(problem.log, problem.target)
    if estimator is not None and policy is not None:
        found["yours"] = _users(estimator, problem.log, policy)
    return [
        {"method": name} | scoring.graded(estimate, problem.truth, problem.kind, problem.traits)
        for name, estimate in found.items()
    ]


def _designed(case: Case, rng: np.random.Generator, estimator: OwnEstimator | None) -> list[Row]:
    scenario = SCENARIOS[case["scenario"]]
    log, target, truth = scenario.draw(rng)
    estimand = api.estimands(log, {"": target}, {})[""]
    believed = {"propensity": None if log.propensity is None else "recorded"}
    credulous = api.estimands(log, {"": target}, believed)[""]
    found = {"auto": evaluate(estimand, "auto").estimate}
    found |= {method: _textbook(credulous, method) for method in ("wpdis", "dr", "model")}
    found |= {_VALID + method: evaluate(estimand, method).estimate for method in scenario.valid}
    if estimator is not None:
        found["yours"] = _users(estimator, log, estimand.target.policy)
    kind = "unrevealable" if scenario.hidden else "answerable" if scenario.valid else "unanswerable"
    return [
        {
            "source": DESIGNED,
            "kind": kind,
            "method": name,
            "chosen": e.method,
            "warning": scoring.first_warning(e),
            "names_confounder": any(UNTESTABLE in said for said in e.assumptions),
        }
        | scored(e, truth)
        for name, e in found.items()
    ]


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the designed scenarios, then the generator's, and then the spoilers'."""
    designed, spoiled = table[table.source == DESIGNED], table[table.source == scoring.SPOILED]
    generated = table[~table.source.isin([DESIGNED, scoring.SPOILED])]
    parts = [_summarise_designed(designed).assign(source=DESIGNED)] if len(designed) else []
    parts += [scoring.summarise(generated)] if len(generated) else []
    parts += [scoring.summarise_spoiled(spoiled)] if len(spoiled) else []
    return pd.concat(parts, ignore_index=True)


def _summarise_designed(table: pd.DataFrame) -> pd.DataFrame:
    """Return rows by scenario, and overall ones that leave out the confounder that no log could reveal."""
    own = ~table.method.str.startswith(_VALID)
    overall = table[own & (table.kind != "unrevealable")].assign(
        scenario=OVERALL, kind="", error=np.nan, width=np.nan
    )
    summary = accuracy(pd.concat([table, overall]), ["scenario", "kind", "method"])
    valid = summary.method.str.startswith(_VALID)
    best = summary[valid].groupby("scenario")[["rmse", "width"]].min().reindex(summary.scenario)
    summary["wrong_among_supported"] = summary.supported_and_wrong / summary.supported
    summary["rmse_over_best"], summary["width_over_best"] = (
        summary[x] / best[x].to_numpy() for x in ("rmse", "width")
    )
    return summary[~valid].drop(columns=["bias", "median_error", "coverage"])


def _over_strengths(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the summary without the rows of single strengths, which would crowd out the rest."""
    return summary[~summary.strength.isin(spoilers.STRENGTHS)] if "strength" in summary else summary


def plot(summary: pd.DataFrame) -> Figure:
    measures = ["supported", "supported_and_wrong"]
    if (summary.source == scoring.SPOILED).all() and summary.method.nunique() == 1:
        return plots.dots(summary, "scenario", measures, "strength")
    return plots.dots(_over_strengths(summary), "scenario", measures, "method")


def headline(summary: pd.DataFrame) -> pd.DataFrame:
    if (summary.source == scoring.SPOILED).all():
        rows = summary.drop(columns="kind").filter(["scenario", "strength", *_HEADLINE[1:]])
        return rows.astype(object).where(rows.notna(), "")
    summary = _over_strengths(summary)
    rows = summary[summary.method.isin(["auto", "yours"]) | (summary.scenario == OVERALL)]
    if (rows.source == DESIGNED).all():
        return rows.drop(columns="source")
    # A family has logs of several kinds, so its source stands in that column.
    rows = rows.assign(kind=rows.kind.where(rows.source.isin([DESIGNED, ""]), rows.source))
    return rows.filter(_HEADLINE).astype(object).where(rows.notna(), "")


STUDY = Study(
    [*({"scenario": name} for name in SCENARIOS), *scoring.CASES, *spoilers.CASES],
    100,
    replicate,
    summarise,
    plot,
    headline,
    defaults={"source": DESIGNED},
)
