"""`proximal`, `proximal-history` and `decoupled`: one recursion, three choices of proxy."""

from dataclasses import replace

import numpy as np

from opegym_core import spaces
from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.errors import NotApplicableError
from opegym_evaluators import validity
from opegym_evaluators.cells import UNKNOWN, Cells, combine, few_values
from opegym_evaluators.confounded import bridge, rank
from opegym_evaluators.confounded.bridge import NO_PROXY, Design
from opegym_evaluators.estimate import Notice
from opegym_evaluators.question import Answer, Question

BLOCKS = 100
_RANK_LEVEL, _MISFIT_LEVEL = 0.01, 0.001
# As with weak instruments, intervals fail well before the rank test does.
_STRONG_STATISTIC = 10


def proximal_design(cells: Cells) -> Design:
    """The proxy is the previous observation, as in the theorem."""
    states = np.arange(cells.states)
    return Design(cells, 0 * states, states, _previous(cells, cells.state), pooled=False)


def history_design(cells: Cells) -> Design:
    """The proxy is the previous observation, action and reward class."""
    proxy = _previous(cells, combine(cells.pair, cells.reward_class))
    return replace(proximal_design(cells), proxy=proxy, pooled=True)


def decoupled_design(cells: Cells, part: int | None = None) -> Design:
    """One part of the observation is the reading, by default the last that is not a clock."""
    log, space = cells.log, cells.log.info.observation_space
    parts = spaces.from_index(space, cells.index).reshape(cells.states, -1)
    candidates = [p for p in range(parts.shape[1]) if (parts[cells.state, p] != log.step).any()]
    if len(candidates) < 2 or (part is not None and part >= parts.shape[1]):
        raise NotApplicableError(
            "'decoupled' needs an observation of several parts, one of them a reading of the hidden "
            f"state (the last, or number proxy=); found {space}. Try 'latent' or 'proximal-history'."
        )
    part = candidates[-1] if part is None else part
    known = np.unique(np.delete(parts, part, axis=1), axis=0, return_inverse=True)[1].ravel()
    reading = np.unique(parts[:, part], return_inverse=True)[1]
    return Design(cells, known, reading, _previous(cells, known[cells.state]), pooled=True)


def _previous(cells: Cells, values: IntArray) -> IntArray:
    previous, prior = np.roll(values, 1), cells.log.prior_observation
    previous[cells.log.first_rows] = (
        NO_PROXY if prior is None else np.unique(prior, return_inverse=True)[1]
    )
    return previous


def estimate_proximal(question: Question) -> Answer:
    design = proximal_design(question.evidence.cells)
    return _estimate(question, replace(design, pooled=bool(question.options.pool)), True)


def estimate_proximal_history(question: Question) -> Answer:
    design = history_design(question.evidence.cells)
    if question.options.pool is not False:
        # A prior reading is another kind of proxy than a whole previous step.
        later = np.where(question.log.step > 0, design.proxy, NO_PROXY)
        return _estimate(question, replace(design, proxy=later), False, unpooled=design)
    return _estimate(question, replace(design, pooled=False), False)


def estimate_decoupled(question: Question) -> Answer:
    design = decoupled_design(question.evidence.cells, question.options.proxy)
    design = replace(design, pooled=question.options.pool is not False)
    answer = _estimate(question, design, False, unpooled=design)
    if answer.diagnostics["rank_test_p"] > _RANK_LEVEL:
        reason = next(warning for warning in answer.warnings if warning.code == "weak-proxy")
        answer.warnings.remove(reason)
        answer.assumptions += question.range_assumptions()
        answer.give_up(question.possible_returns, reason)
    return answer


def _estimate(
    question: Question, design: Design, distribution: bool, unpooled: Design | None = None
) -> Answer:
    log, answer = question.log, Answer(0.0)
    _require_proxy(design)
    most = min(question.options.hidden_states or design.shape[3], design.shape[3])
    if design.pooled and _misfit_p(design, most, by_step=True) < _MISFIT_LEVEL <= _misfit_p(
        replace(design, pooled=False), most
    ):
        if question.options.pool is None and unpooled and log.prior_observation is not None:
            design = replace(unpooled, pooled=False)
        else:
            answer.warnings.append(
                validity.changing_dynamics("Log a prior reading, and use pool=False.")
            )
    states = _hidden_states(question, design, answer)
    if design.pooled:
        answer.assumptions.append(validity.SAME_EVERY_STEP)

    edges, payoffs = None, log.reward[:, None]
    if distribution:
        values = few_values(log.reward)
        edges = np.quantile(log.reward, np.arange(1, 11) / 10) if values is None else values
        payoffs = np.column_stack([payoffs, np.eye(len(edges))[np.searchsorted(edges, log.reward)]])
    blocks = min(BLOCKS, len(log))
    tallies = bridge.tally(design, payoffs, blocks, np.ones(len(log))).whole_and_leaving_out_each()
    steps = question.steps if design.pooled else question.evidence.longest
    means, used = bridge.run(design, tallies, question.target.tables, states, steps)
    values = np.nan_to_num(means[..., 0] @ question.gamma ** np.arange(steps), nan=1e100).clip(
        -1e100, 1e100
    )

    # The jackknife over blocks. Each block's term stands on its first episode.
    answer.value, answer.influence, answer.blocks = float(values[0]), np.zeros(len(log)), blocks
    answer.influence[:blocks] = (values[1:].mean() - values[1:]) * np.sqrt(1 - 1 / blocks)
    answer.diagnostics |= {"hidden_states": states, "pooled": design.pooled}
    if edges is not None:
        answer.diagnostics["reward_distribution"] = {
            "up_to": edges,
            "probabilities": means[0, :, 1:],
        }
    answer.assumptions += [
        f"There are {states} hidden states, and the reading depends on nothing but the present one.",
        "The logger acted on the hidden state, never on the reading or on earlier steps.",
    ]
    if question.evidence.horizon is None:
        answer.assumptions += question.range_assumptions()
    validity.require_fixed_logger(question, answer)
    _check_strength(tallies.counts[0], used, states, answer)
    return answer


def _require_proxy(design: Design) -> None:
    if design.cells.log.prior_observation is None and not (
        design.pooled and design.proxy.max() >= 0
    ):
        raise NotApplicableError(
            "This method needs a reading from before the first step (the column prior_observation). "
            "Without one, 'latent' works, and so does 'proximal-history' with steps pooled."
        )
    if design.proxy.max() < 0:
        raise NotApplicableError(
            "Episodes of one step have no history. Try 'proximal' or 'bounds'."
        )


def _misfit_p(design: Design, states: int, by_step: bool = False) -> float:
    """Return the p-value that so many states explain all that links the past to what follows."""
    cells, rows = design.cells, design.proxy != NO_PROXY
    step = cells.log.step
    layer = (cells.outcome == UNKNOWN) + (0 if design.pooled else 2 * step)
    group = combine(layer, design.known[cells.state], cells.action)
    past = combine(design.proxy, step * by_step)
    ahead = combine(design.reading[cells.state], cells.reward_class, cells.outcome)
    return rank.rank_at_most_p(rank.count_tables(group[rows], past[rows], ahead[rows]), states)


def _hidden_states(question: Question, design: Design, answer: Answer) -> int:
    """Return the given number of states, or else the fewest (two or more) that the log allows."""
    readings, given = design.shape[3], question.options.hidden_states
    if readings < (given or 2):
        raise NotApplicableError(
            f"The reading takes {readings} value(s), too few to tell {given or 2} hidden states "
            "apart. 'latent' can also use actions and rewards, and 'bounds' needs no reading."
        )
    for states in [given] if given else range(2, readings + 1):
        if _misfit_p(design, states) >= _MISFIT_LEVEL:
            return states
    answer.warnings.append(
        Notice(
            "too-few-states",
            f"{states} hidden states cannot explain how the past predicts the future. Try 'latent'.",
        )
    )
    return states


def _check_strength(counts: FloatArray, used: BoolArray, states: int, answer: Answer) -> None:
    tests = [rank.beyond_rank(table, states - 1) for table in counts[used]]
    worst = max(rank.p_value(*test) for test in tests)
    strength = min(statistic / max(freedom, 1) for statistic, freedom in tests)
    answer.diagnostics |= {"rank_test_p": worst, "proxy_strength": strength}
    if worst > _RANK_LEVEL or strength < _STRONG_STATISTIC:
        answer.warnings.append(
            Notice(
                "weak-proxy",
                f"The proxy barely tells {states} hidden states apart (rank test p = {worst:.2g}, "
                f"strength {strength:.2g} where {_STRONG_STATISTIC} is needed), so the matrices are "
                "nearly singular. Try 'latent', or collect many more episodes.",
            )
        )
