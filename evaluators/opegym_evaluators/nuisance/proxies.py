"""Three choices of proxy for the hidden state, and the bridge's solution for each."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import UNKNOWN, Batch, Estimand, cached, combine, count_visits, rank
from opegym_evaluators.nuisance import bridge
from opegym_evaluators.nuisance.bridge import Design, Proxy

_BLOCKS = 100
MISFIT_LEVEL = 0.001


def proximal_design(data: Batch) -> Design:
    """The proxy is the previous observation, as in the theorem."""
    states = np.arange(data.numbering.states)
    return Design(data, 0 * states, states, Proxy(tuple(states)), pooled=False)


def history_design(data: Batch) -> Design:
    """The proxy is the previous observation, action and reward class."""
    return replace(proximal_design(data), proxy=Proxy(None), pooled=True)


def decoupled_design(data: Batch, part: int | None = None) -> Design:
    """One part of the observation is the reading, by default the last that is not a clock."""
    index, space = data.numbering.index, data.info.observation_space
    visits = count_visits(data)
    parts = spaces.from_index(space, index).reshape(len(index), -1)
    candidates = [p for p in range(parts.shape[1]) if (parts[visits.state, p] != visits.step).any()]
    if len(candidates) < 2 or (part is not None and part >= parts.shape[1]):
        raise NotApplicableError(
            "'decoupled' needs an observation of several parts, one of them a reading of the hidden "
            f"state (the last, or number proxy=); found {space}. Try 'latent' or 'proximal-history'."
        )
    part = candidates[-1] if part is None else part
    known = np.unique(np.delete(parts, part, axis=1), axis=0, return_inverse=True)[1].ravel()
    reading = np.unique(parts[:, part], return_inverse=True)[1]
    return Design(data, known, reading, Proxy(tuple(known)), pooled=True)


class ProxyFit:
    """The design that suits the log, the number of hidden `states`, and the jackknife's tallies.

    `misfit_p` is the p-value that so many states explain the log. If steps are pooled, `steps_p`
    is that for all steps at once.
    """

    def __init__(
        self, data: Batch, method: str, pool: bool | None, states: int | None, part: int | None
    ) -> None:
        if method == "proximal":
            design = replace(proximal_design(data), pooled=bool(pool))
        elif method == "decoupled":
            design = replace(decoupled_design(data, part), pooled=pool is not False)
        else:
            # A prior reading is another kind of proxy than a whole previous step, so they never pool.
            proxy = Proxy(None, uses_prior=pool is False)
            design = replace(history_design(data), proxy=proxy, pooled=pool is not False)
        _require_proxy(design)
        most = min(states or design.shape.readings, design.shape.readings)
        self.steps_p = _misfit_p(design, most, by_step=True) if design.pooled else 1.0
        self.steps_differ = (
            self.steps_p < MISFIT_LEVEL <= _misfit_p(replace(design, pooled=False), most)
        )
        if self.steps_differ and pool is None and len(data.numbering.priors):
            design = replace(design, proxy=Proxy(design.proxy.trace), pooled=False)
            self.steps_differ = False
        self.design = design
        self.states, self.misfit_p = _hidden_states(design, states)
        self.reward_edges = _reward_edges(data) if method == "proximal" else None
        blocks = min(_BLOCKS, data.clusters.term_count)
        self.tallies = bridge.tally(design, blocks, self.reward_edges).whole_and_leaving_out_each()


_fit = cached(ProxyFit)


class Solution(NamedTuple):
    fit: ProxyFit
    #: Each payoff's mean by (version of the log, step). The first version is the whole log.
    payoffs: FloatArray
    #: Over the tables that the target uses: the weakest test that their rank reaches `fit.states`.
    rank_test_p: float
    strength: float
    unreached_start: float


@cached
def solve(estimand: Estimand, method: str) -> Solution:
    options, data = estimand.options, estimand.data
    fit = _fit(data, method, options.pool, options.hidden_states, options.proxy)
    steps = estimand.returns.steps if fit.design.pooled else data.summary.longest
    payoffs, used = bridge.run(fit.design, fit.tallies, estimand.target.tables, fit.states, steps)
    tests = [rank.beyond_rank(table, fit.states - 1) for table in fit.tallies.counts[0][used]]
    strength = min(statistic / max(freedom, 1) for statistic, freedom in tests)
    unreached = bridge.unreached_start(fit.design, fit.tallies, fit.states, used)
    return Solution(fit, payoffs, max(rank.p_value(*test) for test in tests), strength, unreached)


def _reward_edges(data: Batch) -> FloatArray:
    if data.numbering.reward_values is not None:
        return data.numbering.reward_values
    deciles = np.quantile(data.numbering.reward_sample, np.arange(1, 10) / 10)
    return np.append(deciles, data.summary.rewards[1])


def _require_proxy(design: Design) -> None:
    if not len(design.data.numbering.priors) and not (design.pooled and len(design.seen)):
        raise NotApplicableError(
            "This method needs a reading from before the first step (the column prior_observation). "
            "Without one, 'latent' works, and so does 'proximal-history' with steps pooled."
        )
    if not len(design.seen):
        raise NotApplicableError(
            "Episodes of one step have no history. Try 'proximal' or 'bounds'."
        )


def _misfit_p(design: Design, states: int, by_step: bool = False) -> float:
    """Return the p-value that so many states explain all that links the past to what follows."""
    (proxy, step, state, action, reward, outcome), counts = design.seen.keys, design.seen.counts
    group = combine(outcome == UNKNOWN, step * (not design.pooled), design.known[state], action)
    past, ahead = combine(proxy, step * by_step), combine(design.reading[state], reward, outcome)
    return rank.rank_at_most_p(rank.count_tables(group, past, ahead, counts), states)


def _hidden_states(design: Design, given: int | None) -> tuple[int, float]:
    """Return the given number of states or the fewest that the log allows, and its p-value."""
    readings = design.shape.readings
    if readings < (given or 2):
        raise NotApplicableError(
            f"The reading takes {readings} value(s), too few to tell {given or 2} hidden states "
            "apart. 'latent' can also use actions and rewards, and 'bounds' needs no reading."
        )
    for states in [given] if given else range(2, readings + 1):
        if (p_value := _misfit_p(design, states)) >= MISFIT_LEVEL:
            break
    return states, p_value
