"""Does the fitted model explain the log? Its forecasts of each step against what happened."""

import numpy as np
from scipy.special import ndtr

from opegym_core.arrays import FloatArray, IntArray, renumber
from opegym_evaluators.fits.latent.parameters import indicator
from opegym_evaluators.fits.latent.posterior import Posterior
from opegym_evaluators.fits.latent.symbols import UNSEEN
from opegym_evaluators.sample import combine
from opegym_evaluators.sample.rank import p_value

LEVEL = 0.01
_LEAST_EXPECTED = 5
_REWARD_BINS = 4
#: A misfit by either of these shows that the model lacks memory.
BY_THE_PAST = ("the step before", "the two steps before")


def misfit(posterior: Posterior) -> tuple[float, str]:
    """Return the least p-value, allowing for their number, and what the model fails to follow."""
    symbols, tables = posterior.family.symbols, posterior.tables
    cells, log = symbols.cells, symbols.cells.log
    reward_class, reward_chances = _reward_classes(posterior)
    acting = tables["reading"][:, :, None] * tables["logger"]
    chances = (acting[..., None] * reward_chances[:, None]).reshape(len(acting), -1)
    outcome = cells.pair * reward_chances.shape[-1] + reward_class

    def back(values: IntArray, steps: int) -> IntArray:
        return np.where(log.step >= steps, np.roll(values, steps), -1)

    groupings = {
        "the step": log.step if log.lengths.max() <= 24 else log.step * 24 // log.lengths.max(),
        BY_THE_PAST[0]: combine(back(outcome, 1)),
        BY_THE_PAST[1]: combine(back(cells.pair, 1), back(cells.pair, 2)),
        "the order of the episodes": log.episode * 4 // len(log),
    }
    tests = {
        name: _forecast_p(group, outcome, posterior.predicted, chances)
        for name, group in groupings.items()
    }
    if "ending" in tables:
        ending = symbols.ending[symbols.of_row]
        seen, ends = (
            ending != UNSEEN,
            (acting.sum(axis=1)[..., None] * tables["ending"]).reshape(len(acting), -1),
        )
        tests["when episodes end"] = _forecast_p(
            groupings["the step"][seen],
            (2 * cells.action + ending)[seen],
            posterior.predicted[seen],
            ends,
        )
    worst = min(tests, key=tests.__getitem__)
    return min(1.0, tests[worst] * len(tests)), worst


def _reward_classes(posterior: Posterior) -> tuple[IntArray, FloatArray]:
    symbols, tables = posterior.family.symbols, posterior.tables
    if not symbols.gaussian:
        return symbols.reward_class[symbols.of_row], tables["reward"]
    reward = symbols.cells.log.reward / symbols.scale
    edges = np.quantile(reward, np.arange(1, _REWARD_BINS) / _REWARD_BINS)
    below = ndtr((edges - tables["mean"][..., None]) / tables["deviation"][..., None])
    return np.searchsorted(edges, reward), np.diff(below, prepend=0, append=1)


def _forecast_p(
    group: IntArray, outcome: IntArray, belief: FloatArray, chances: FloatArray
) -> float:
    """Pearson's test by group, with each group's rare outcomes taken together. It is conservative."""
    groups, group = renumber(group)
    expected = indicator(group, len(groups)) @ belief @ chances
    found = np.bincount(group * chances.shape[1] + outcome, minlength=expected.size).reshape(
        expected.shape
    )
    rare = expected < _LEAST_EXPECTED
    rest = (expected * rare).sum(axis=1)
    statistic = ((found - expected)[~rare] ** 2 / expected[~rare]).sum()
    statistic += (
        ((found * rare).sum(axis=1) - rest) ** 2 / np.maximum(rest, _LEAST_EXPECTED)
    ).sum()
    return p_value(float(statistic), max(int((~rare).sum() + (rest >= 1).sum()) - len(groups), 0))
