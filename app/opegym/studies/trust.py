"""How often is a supported result wrong?

`only` selects a `scenario`, or a `source`: "designed" for the benchmark's problems, "questions" for
shifts, baselines, budgets and the like, or one of the generator's. Spoiled cases also have a
`spoiler` and a `strength`.
"""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opegym import plots
from opegym.studies import questions
from opegym.studies.entrants import REFUSED, Entrant, attempts
from opegym.studies.generator import CASES, FAMILIES, spoilers
from opegym.studies.runner import Case, Study
from opegym.studies.scoring import Row, accuracy, scored
from opegym.studies.suite import benchmark_problems
from opegym_core.errors import OpegymError

DESIGNED, GENERATOR, ALL = "designed", "generator", "all"
_TABLES = "tables"  # All of them can be answered, so they would flatter the total.
_HEADLINE = [
    *("scenario", "source", "strength", "method", "logs", "answerable", "supported", "rmse"),
    *("wrong_among_supported", "far_wrong_among_supported", "right_among_answerable"),
]


def replicate(case: Case, rng: np.random.Generator, estimator: Entrant | None = None) -> list[Row]:
    """Return the results of `auto`, and beside a user's estimator also of two usual rivals."""
    if case["source"] == questions.QUESTIONS:
        return questions.rows(case["scenario"], rng)
    entrants: dict[str, Entrant] = {"auto": "auto"}
    if estimator is not None:
        entrants |= {"wpdis": "wpdis", "wdr": "wdr", "yours": estimator}
    if case["source"] == DESIGNED:
        fixed = benchmark_problems()[case["scenario"]]
        asked = fixed.log(int(rng.integers(2**32))), fixed.targets, fixed.truths
        about: Row = {"kind": fixed.track}
    else:
        if "spoiler" in case:
            family, drawn = spoilers.draw(
                case["spoiler"], case["strength"], case["replication"], rng
            )
        else:
            family, drawn = case["scenario"], FAMILIES[case["scenario"]].draw(rng)
        traits = " ".join(f"{name}={value}" for name, value in drawn.traits.items())
        about = {"scenario": family, "kind": drawn.kind, "traits": traits}
        try:
            asked = drawn.log, {"": drawn.target}, {"": drawn.truth}
        except OpegymError:  # A spoiled table may be refused as soon as it is read.
            return [about | {"method": name} | scored(REFUSED, drawn.truth) for name in entrants]
    return [
        about | {"method": name} | row
        for name, entrant in entrants.items()
        for row in attempts(entrant, *asked)
    ]


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return rows by scenario or spoiler, by source and in total. Unrevealable logs stand apart."""
    if "spoiler" in table:
        table = table.assign(scenario=table.spoiler.fillna(table.scenario))
    known = table.kind.isin(["answerable", "unanswerable", "unrevealable"])
    table = table.assign(
        strength=table.strength.fillna(ALL) if "strength" in table else ALL,
        answerable=(1.0 * (table.kind == "answerable")).where(known),
        failed=table.chosen == "failed",
        right=(1.0 * (table.supported & table.covered)).where(table.kind == "answerable"),
    )
    pooled = table.assign(strength=ALL, error=np.nan)  # Errors of unlike problems do not add up.
    apart = table.kind == "unrevealable"
    generated = ~apart & ~table.source.isin(
        [DESIGNED, _TABLES, spoilers.SPOILED, questions.QUESTIONS]
    )
    groups = [
        table[~apart],
        table[~apart & (table.strength != ALL)].assign(strength=ALL),
        pooled[~apart].assign(scenario=table.source),
        pooled[generated].assign(scenario=GENERATOR, source=""),
        pooled[apart].assign(scenario="unrevealable"),
    ]
    shares = {"answerable": ("answerable", "mean"), "right_among_answerable": ("right", "mean")}
    shares["failed"] = ("failed", "mean")
    return accuracy(pd.concat(groups), ["scenario", "source", "strength", "method"], **shares)


def headline(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the main columns. Single strengths would crowd out other sources, so they show alone."""
    if not (summary.source == spoilers.SPOILED).all():
        summary = summary[summary.strength == ALL].drop(columns="strength")
    return summary.filter([*_HEADLINE, "failed"] if summary.failed.any() else _HEADLINE)


def plot(summary: pd.DataFrame) -> Figure:
    measures = ["supported", "supported_and_wrong"]
    if (summary.source == spoilers.SPOILED).all() and summary.method.nunique() == 1:
        return plots.dots(summary, "scenario", measures, "strength")
    return plots.dots(summary[summary.strength == ALL], "scenario", measures, "method")


_FIXED = [{"scenario": name, "source": DESIGNED} for name in benchmark_problems()]
STUDY = Study(
    [*_FIXED, *CASES, *spoilers.CASES, *questions.CASES], 100, replicate, summarise, plot, headline
)
