"""Three choices of proxy for the hidden state, the tests of their rank, and the bridge's solution."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, renumber
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import STRICT, UNKNOWN, Batch, CountTable, Estimand, cached, combine
from opegym_evaluators.data.independence import matched_chi_square_p
from opegym_evaluators.nuisance import bridge
from opegym_evaluators.nuisance.bridge import NO_PROXY, Design
from opegym_evaluators.nuisance.latent.counts import design_effect, sums

_BLOCKS = 100
_LEAST_MARGIN = 50  # Rows or columns with fewer counts are too rare for a χ² test.


class Variant(NamedTuple):
    """One choice of proxy. `design` gives its first choice for a log, `pool=` and `proxy=`."""

    design: Callable[[Batch, bool | None, int | None], Design]
    gives_distribution: bool = False
    #: Whether there is no value at all without full rank.
    needs_full_rank: bool = False


class ProxyFit:
    """The design that suits the log, the number of hidden `states`, and the jackknife's counts.

    `misfit_p` is the p-value that so many states explain the log. If steps are pooled, `steps_p`
    is that for all steps at once.
    """

    def __init__(
        self,
        data: Batch,
        variant: Variant,
        pool: bool | None,
        states: int | None,
        proxy: int | None,
    ) -> None:
        if data.masks is not None:
            raise NotApplicableError(
                "The allowed actions vary within one observation, so the logger acted on a reading of the "
                "present step, which proxy methods rule out. Use 'latent'."
            )
        design = variant.design(data, pool, proxy)
        emissions, has_priors = int(design.emission.max()) + 1, len(data.numbering.priors) > 0
        if not has_priors and not (design.pooled and data.steps > data.episodes):
            raise NotApplicableError(
                "This method needs a reading from before the first step (the column prior_observation). "
                "Without one, 'latent' works, and so does 'proximal-history' with steps pooled."
            )
        if not design.uses_prior and data.steps == data.episodes:
            raise NotApplicableError(
                "Episodes of one step have no history. Try 'proximal' or 'bounds'."
            )
        if emissions < (states or 2):
            raise NotApplicableError(
                f"The reading takes {emissions} value(s), too few to tell {states or 2} hidden states "
                "apart. 'latent' can also use actions and rewards, and 'bounds' needs no reading."
            )
        most, by_step = states or emissions, design._replace(pooled=False)
        self.steps_p = _rank_p(_tables(data, design, by_step=True), most) if design.pooled else 1.0
        self.steps_differ = self.steps_p < STRICT <= _rank_p(_tables(data, by_step), most)
        if self.steps_differ and pool is None and has_priors:
            design, self.steps_differ = by_step._replace(uses_prior=True), False
        tables = _tables(data, design)
        for self.states in [states] if states else range(2, emissions + 1):
            self.misfit_p = _rank_p(tables, self.states)
            if self.misfit_p >= STRICT:
                break
        self.design, self.reward_edges = (
            design,
            _reward_edges(data) if variant.gives_distribution else None,
        )
        blocks = min(_BLOCKS, data.clusters.term_count)
        self.counts = bridge.count(data, design, blocks, self.reward_edges)


_fit = cached(ProxyFit)


def by_observation(data: Batch, pool: bool | None, proxy: int | None) -> Design:
    """Return the design whose proxy is the observation before, as in the theorem."""
    states = np.arange(data.numbering.states)
    return Design(0 * states, states, states, uses_prior=True, pooled=bool(pool))


def by_history(data: Batch, pool: bool | None, proxy: int | None) -> Design:
    """Return the design whose proxy is the whole step before. A prior observation cannot pool with it."""
    states = np.arange(data.numbering.states)
    return Design(0 * states, states, None, uses_prior=pool is False, pooled=pool is not False)


def by_component(data: Batch, pool: bool | None, proxy: int | None) -> Design:
    """Return the design whose emission is one component, by default the last that is not a clock."""
    space = data.info.observation_space
    values = spaces.from_index(space, data.numbering.index).reshape(data.numbering.states, -1)
    candidates = [n for n, x in enumerate(values.T) if (x[data.cells.state] != data.log.step).any()]
    if len(candidates) < 2 or (proxy is not None and proxy >= values.shape[1]):
        raise NotApplicableError(
            "'decoupled' needs an observation of several parts, one of them a reading of the hidden "
            f"state (the last, or number proxy=); found {space}. Try 'latent' or 'proximal-history'."
        )
    proxy = candidates[-1] if proxy is None else proxy
    known = combine(*np.delete(values, proxy, axis=1).T)
    return Design(
        known, combine(values[:, proxy]), known, uses_prior=True, pooled=pool is not False
    )


def _reward_edges(data: Batch) -> FloatArray:
    if data.numbering.reward_values is not None:
        return data.numbering.reward_values
    deciles = np.quantile(data.numbering.reward_sample, np.arange(1, 10) / 10)
    return np.append(deciles, data.whole.summary.rewards[1])


class Solution(NamedTuple):
    fit: ProxyFit
    #: By (version of the log, step): the mean reward, then the chance of each class of reward.
    means: FloatArray
    #: Over the tables that the target uses: the weakest test that their rank reaches `fit.states`.
    rank_test_p: float
    strength: float
    unreached_start: float


@cached
def solve(estimand: Estimand, variant: Variant) -> Solution:
    """Return the target's means, in the whole log and without each block, and the proxy's strength."""
    options, data = estimand.options, estimand.data
    fit = _fit(data, variant, options.pool, options.hidden_states, options.proxy)
    means, used = target_means(estimand, fit, fit.counts)
    # Clusters, unequal weights and pending rewards leave a table worth fewer rows than it counts.
    tables = (
        fit.counts.rewards[0, ..., 0][used] * _effective_share(data) / design_effect(data).total
    )
    tests = [_beyond_rank(table, fit.states - 1) for table in tables]
    return Solution(
        fit,
        means,
        max(matched_chi_square_p(statistic, freedom, 2 * freedom) for statistic, freedom in tests),
        min(statistic / max(freedom, 1) for statistic, freedom in tests),
        bridge.unreached_start(fit.design, fit.counts, fit.states, used),
    )


def _effective_share(data: Batch) -> float:
    """Return what the rewards that have arrived are worth, once each cell's stand in for all its rows."""
    if data.log.pending is None:
        return 1.0
    rows = np.bincount(data.cells.pair)
    arrived = np.maximum(np.bincount(data.cells.pair, ~data.log.pending), 1)
    return float(rows.sum() / (rows**2 / arrived).sum())


def target_means(
    estimand: Estimand, fit: ProxyFit, counts: bridge.Counts
) -> tuple[FloatArray, BoolArray]:
    """Return the target's means in each version of the counts, and the tables that it uses."""
    steps = estimand.returns.steps if fit.design.pooled else counts.moves.shape[1]
    return bridge.run(fit.design, counts, estimand.target.tables, fit.states, steps)


def _beyond_rank(counts: FloatArray, rank: int) -> tuple[float, int]:
    """Return the χ² statistic for dependence beyond `rank`, and its degrees of freedom."""
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    if min(counts.shape) <= rank:
        return 0.0, 0
    scaled = counts / np.sqrt(np.outer(counts.sum(axis=1), counts.sum(axis=0)))
    singular = np.linalg.svd(scaled, compute_uv=False)[rank:]
    return float(counts.sum() * (singular @ singular)), math.prod(n - rank for n in counts.shape)


def _tables(data: Batch, design: Design, by_step: bool = False) -> list[FloatArray]:
    """Return for each (layer, z, action) the counts and their variances, by (past, what follows)."""
    cells, step, proxy = data.cells, data.log.step, design.proxies(data)
    layer, known = step * (not design.pooled), design.known[cells.state]
    keys = (
        combine(cells.outcome == UNKNOWN, layer, known, cells.action),
        combine(proxy, step * by_step),
        combine(design.emission[cells.state], cells.reward_class, cells.outcome),
    )
    rows, clustering = proxy != NO_PROXY, design_effect(data).clusters
    weight = data.weights[data.log.episode[rows]]
    found = CountTable.of([key[rows] for key in keys], weight, weight**2 * clustering)
    (group, *axes), amounts, tables = found.keys, np.column_stack(found.sums), []
    for number in np.unique(group):
        (pasts, down), (futures, across) = (renumber(axis[group == number]) for axis in axes)
        size = len(pasts) * len(futures)
        limits.check_table("The proxy's table", size, "Try 'latent'.")
        table = sums(down * len(futures) + across, amounts[group == number], size)
        table = table.T.reshape(3, len(pasts), -1)
        for least in (_LEAST_MARGIN * clustering, 1):
            table = table[:, table[0].sum(axis=1) >= least][:, :, table[0].sum(axis=0) >= least]
        tables.append(table[1:])
    return tables


def _rank_p(tables: list[FloatArray], rank: int) -> float:
    """Return the p-value that no table's rank, the hidden states that link its axes, exceeds `rank`.

    Above rank 1 a cell's variance no longer follows its margins, so the statistic's mean and
    variance are estimated, and matched to a scaled χ².
    """
    statistic = mean = variance = 0.0
    for counts, variances in tables:
        if min(counts.shape) <= rank:
            continue
        margins = np.outer(counts.sum(axis=1), counts.sum(axis=0))
        left, singular, right = np.linalg.svd(counts / np.sqrt(margins), full_matrices=False)
        rows, columns = (np.eye(len(v)) - v[:, :rank] @ v[:, :rank].T for v in (left, right.T))
        noise = counts.sum() * variances / margins
        statistic += counts.sum() * (singular[rank:] @ singular[rank:])
        mean += rows.diagonal() @ noise @ columns.diagonal()
        variance += 2 * (noise * (rows**2 @ noise @ columns**2)).sum()
    return matched_chi_square_p(statistic, mean, variance)
