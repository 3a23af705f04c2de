"""An estimate beside the truth, and the summaries of many such rows."""

from typing import Any

import numpy as np
import pandas as pd

from opegym_evaluators.results import Estimate

Row = dict[str, Any]


def scored(estimate: Estimate, truth: float) -> Row:
    """Return an estimate beside the truth, as a row. `warning` is the first serious one's code."""
    return {
        "truth": truth,
        "value": estimate.value,
        "low": estimate.interval.low,
        "high": estimate.interval.high,
        "error": estimate.value - truth,
        "width": estimate.interval.width,
        "covered": truth in estimate.interval,
        "supported": estimate.verdict == "supported",
        "chosen": estimate.method,
        "warning": next((notice.code for notice in estimate.warnings if notice.serious), ""),
    }


def accuracy(table: pd.DataFrame, keys: list[str], **more: tuple[str, str]) -> pd.DataFrame:
    """Return a summary of `scored` rows for each combination of `keys`, with any `more` aggregates.

    A result is far wrong if the truth lies outside its interval by more than the interval's width.
    """
    wrong = table.supported & ~table.covered & table.width.notna()
    far = wrong & (np.maximum(table.low - table.truth, table.truth - table.high) > table.width)
    table = table.assign(squared=table.error**2, absolute=table.error.abs(), wrong=wrong, far=far)
    summary = table.groupby(keys, sort=False).agg(
        logs=("covered", "size"),
        bias=("error", "mean"),
        rmse=("squared", "mean"),
        median_error=("absolute", "median"),
        coverage=("covered", "mean"),
        width=("width", "mean"),
        supported=("supported", "mean"),
        supported_and_wrong=("wrong", "mean"),
        far_wrong_among_supported=("far", "mean"),
        **more,
    )
    summary["wrong_among_supported"] = summary.supported_and_wrong / summary.supported
    summary["far_wrong_among_supported"] /= summary.supported
    return summary.assign(rmse=np.sqrt(summary.rmse)).reset_index()


def standings(table: pd.DataFrame, by: str = "track") -> pd.DataFrame:
    """Return the benchmark's measures for each estimator, as means over the problems of each `by`.

    Each has its standard error beside it. The problems are fixed, so that comes from replications.
    """
    keys = list(dict.fromkeys([by, "estimator", "problem"]))
    logs = table.groupby([*keys, "replication"], sort=False)
    measured = pd.DataFrame([_measures(rows) for _, rows in logs], logs.size().index)
    by_problem = measured.groupby(keys, sort=False)
    means, errors = by_problem.mean(), by_problem.sem()
    means["rmse"] **= 0.5
    errors["rmse"] /= 2 * means.rmse.where(means.rmse > 0, 1)
    groups, variances = (x.groupby([by, "estimator"], sort=False) for x in (means, errors**2))
    errors = variances.sum(min_count=1) ** 0.5 / groups.count()
    errors = errors.where(variances.count() == groups.count())  # An unknown variance is not 0.
    return groups.mean().join(errors.add_suffix("_se")).reset_index()


def _measures(rows: pd.DataFrame) -> Row:
    """Return the measures of one estimator on one log, in units of the range of the true values.

    An error counts as at most 1, and a missing value as 1 and last, so that refusing never pays.
    """
    scale, ranks = np.ptp(rows.truth), rows.value.rank(na_option="top")
    claims = rows[rows.supported & rows.width.notna()]
    # Values without intervals can be neither caught out nor cleared.
    judged = len(rows) if len(claims) or not rows.supported.any() else np.nan
    return {
        "rmse": ((rows.error / scale) ** 2).clip(upper=1).fillna(1).mean(),
        "coverage": claims.covered.mean(),
        "width": claims.width.mean() / scale,
        "answered": rows.supported.mean(),
        "confidently_wrong": (~claims.covered).sum() / judged,
        "rank_correlation": ranks.corr(rows.truth.rank()) if ranks.nunique() > 1 else 0.0,
        "regret": (rows.truth.max() - rows.truth[ranks == ranks.max()].min()) / scale,
        "failed": (rows.chosen == "failed").mean(),
        "seconds": rows.seconds.sum(),
    }
