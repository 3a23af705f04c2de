"""Scoring estimators on generated problems."""

import math
from collections.abc import Callable, Mapping

import pandas as pd

from opegym import api
from opegym.studies.generator import FAMILIES
from opegym.studies.generator.problem import Kind, Problem, Rng, Traits
from opegym.studies.runner import Case, Row, scored
from opegym_core.errors import OpegymError
from opegym_evaluators.results.estimate import Estimate
from opegym_evaluators.results.interval import Interval

GENERATOR, UNREVEALABLE = "generator", "generator, unrevealable"
TABLES = "tables"  # All of them can be answered, so they would flatter the total.
CASES = [{"scenario": name, "source": family.source} for name, family in FAMILIES.items()]


def abstention(method: str) -> Estimate:
    return Estimate(math.nan, Interval(-math.inf, math.inf), method, "unidentified", 0.95)


def auto(problem: Problem) -> Estimate:
    """Return what a user would get. A refusal counts as a result that is not supported."""
    try:
        return api.evaluate(problem.log, problem.target)
    except OpegymError:
        return abstention("refused")


def replicate(
    case: Case, rng: Rng, estimators: Mapping[str, Callable[[Problem], Estimate]]
) -> list[Row]:
    problem = FAMILIES[case["scenario"]].draw(rng)
    return [
        {"method": name} | graded(estimator(problem), problem.truth, problem.kind, problem.traits)
        for name, estimator in estimators.items()
    ]


def graded(estimate: Estimate, truth: float, kind: Kind, traits: Traits) -> Row:
    """Return an estimate as a row. `beyond` is how far the truth lies outside its interval."""
    return {
        "kind": kind,
        "chosen": estimate.method,
        **scored(estimate, truth),
        "beyond": max(estimate.interval.low - truth, truth - estimate.interval.high, 0.0),
        "traits": " ".join(f"{name}={value}" for name, value in traits.items()),
    }


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return shares by family, by source and in total. Unrevealable logs have only their own row.

    A result is `far_wrong` if the truth lies outside its interval by more than the interval's width.
    """
    wrong = table.supported & ~table.covered
    answerable = table.kind == "answerable"
    table = table.assign(
        answerable=answerable,
        wrong=wrong,
        far_wrong=wrong & (table.beyond > table.width),
        answered=answerable & table.supported & table.covered,
    )
    apart = table.kind == "unrevealable"
    fair = table[~apart].assign(kind="")
    groups = [
        fair.sort_values("source", kind="stable"),
        fair.assign(scenario=fair.source) if fair.source.nunique() > 1 else fair[:0],
        fair[fair.source != TABLES].assign(scenario=GENERATOR, source=""),
        table[apart].assign(scenario=UNREVEALABLE, source=""),
    ]
    grouped = pd.concat(groups).groupby(["scenario", "source", "kind", "method"], sort=False)
    shares = grouped[
        ["answerable", "supported", "wrong", "far_wrong", "answered", "covered"]
    ].mean()
    summary = {
        "logs": grouped.size(),
        "answerable": shares.answerable,
        "supported": shares.supported,
        "covered": shares.covered,
        "supported_and_wrong": shares.wrong,
        "wrong_among_supported": shares.wrong / shares.supported,
        "far_wrong_among_supported": shares.far_wrong / shares.supported,
        "right_among_answerable": shares.answered / shares.answerable,
    }
    return pd.DataFrame(summary).reset_index()
