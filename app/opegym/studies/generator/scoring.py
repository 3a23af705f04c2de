"""Scoring estimators on generated problems."""

import pandas as pd

from opegym.studies.generator import FAMILIES
from opegym.studies.generator.problem import Kind, Traits
from opegym.studies.runner import Row, scored
from opegym_evaluators.results.estimate import Estimate

GENERATOR, UNREVEALABLE = "generator", "generator, unrevealable"
TABLES = "tables"  # All of them can be answered, so they would flatter the total.
SPOILED, ALL = "spoiled", "all"
CASES = [{"scenario": name, "source": family.source} for name, family in FAMILIES.items()]


def first_warning(estimate: Estimate) -> str:
    """Return the code of the first serious warning, or an empty string."""
    return next((notice.code for notice in estimate.warnings if notice.serious), "")


def graded(estimate: Estimate, truth: float, kind: Kind, traits: Traits) -> Row:
    """Return an estimate as a row. `beyond` is how far the truth lies outside its interval."""
    return {
        "kind": kind,
        "chosen": estimate.method,
        "warning": first_warning(estimate),
        **scored(estimate, truth),
        "beyond": max(estimate.interval.low - truth, truth - estimate.interval.high, 0.0),
        "traits": " ".join(f"{name}={value}" for name, value in traits.items()),
    }


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return shares by family, by source and in total. Unrevealable logs have only their own row."""
    apart = table.kind == "unrevealable"
    fair = table[~apart].assign(kind="")
    groups = [
        fair.sort_values("source", kind="stable"),
        fair.assign(scenario=fair.source) if fair.source.nunique() > 1 else fair[:0],
        fair[fair.source != TABLES].assign(scenario=GENERATOR, source=""),
        table[apart].assign(scenario=UNREVEALABLE, source=""),
    ]
    rows = pd.concat(groups).assign(answerable=table.kind == "answerable")
    return _shares(rows, ["scenario", "source", "kind", "method"])


def summarise_spoiled(table: pd.DataFrame) -> pd.DataFrame:
    """Return shares by spoiler and strength, by spoiler and in total, with unrevealable logs apart."""
    table = table.assign(scenario=table.spoiler, answerable=False)
    apart = table.kind == "unrevealable"
    fair = table[~apart]
    by_spoiler = [
        part for _, rows in fair.groupby("spoiler") for part in (rows, rows.assign(strength=ALL))
    ]
    totals = [
        fair.assign(scenario=SPOILED, spoiler=ALL, strength=ALL),
        table[apart].assign(scenario=f"{SPOILED}, unrevealable", spoiler=ALL, strength=ALL),
    ]
    keys = ["scenario", "source", "kind", "spoiler", "strength", "method"]
    summary = _shares(pd.concat(by_spoiler + totals), keys)
    return summary.drop(columns=["answerable", "right_among_answerable"])


def _shares(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return the shares of each kind of result, for each combination of `keys`.

    A result is `far_wrong` if the truth lies outside its interval by more than the interval's width.
    """
    wrong = rows.supported & ~rows.covered
    grouped = rows.assign(
        wrong=wrong,
        far_wrong=wrong & (rows.beyond > rows.width),
        answered=rows.answerable & rows.supported & rows.covered,
    ).groupby(keys, sort=False)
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
