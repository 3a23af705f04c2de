"""Scoring estimators on generated problems."""

import pandas as pd

from opegym.studies.generator import FAMILIES
from opegym.studies.generator.problem import Kind, Traits
from opegym.studies.runner import Row, scored
from opegym_evaluators.results.estimate import Estimate

GENERATOR, UNREVEALABLE = "generator", "generator, unrevealable"
TABLES = "tables"  # All of them can be answered, so they would flatter the total.
CASES = [{"scenario": name, "source": family.source} for name, family in FAMILIES.items()]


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
