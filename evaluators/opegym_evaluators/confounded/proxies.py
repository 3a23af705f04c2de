"""`proximal`, `proximal-history` and `decoupled`: one recursion, three choices of proxy."""

from dataclasses import replace

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators import validity
from opegym_evaluators.cells import UNKNOWN
from opegym_evaluators.confounded import bridge, rank
from opegym_evaluators.confounded.bridge import Design
from opegym_evaluators.estimate import Notice
from opegym_evaluators.evidence import Evidence
from opegym_evaluators.merging import TERMS, combine
from opegym_evaluators.question import Answer, Question

BLOCKS = 100
_RANK_LEVEL, _MISFIT_LEVEL = 0.01, 0.001
# As with weak instruments, intervals fail well before the rank test does.
_STRONG_STATISTIC = 10


def proximal_design(evidence: Evidence) -> Design:
    """The proxy is the previous observation, as in the theorem."""
    states = np.arange(evidence.numbering.states)
    return Design(evidence, 0 * states, states, states, pooled=False)


def history_design(evidence: Evidence) -> Design:
    """The proxy is the previous observation, action and reward class."""
    return replace(proximal_design(evidence), trace=None, pooled=True)


def decoupled_design(evidence: Evidence, part: int | None = None) -> Design:
    """One part of the observation is the reading, by default the last that is not a clock."""
    index, visits, space = (
        evidence.numbering.index,
        evidence.visits,
        evidence.info.observation_space,
    )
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
    return Design(evidence, known, reading, known, pooled=True)


def estimate_proximal(question: Question) -> Answer:
    design = proximal_design(question.evidence)
    return _estimate(question, replace(design, pooled=bool(question.options.pool)), True)


def estimate_proximal_history(question: Question) -> Answer:
    design = history_design(question.evidence)
    if question.options.pool is not False:
        # A prior reading is another kind of proxy than a whole previous step.
        return _estimate(question, replace(design, uses_prior=False), False, unpooled=design)
    return _estimate(question, replace(design, pooled=False), False)


def estimate_decoupled(question: Question) -> Answer:
    design = decoupled_design(question.evidence, question.options.proxy)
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
    evidence, answer = question.evidence, Answer(0.0)
    _require_proxy(design)
    most = min(question.options.hidden_states or design.shape[3], design.shape[3])
    if design.pooled and _misfit_p(design, most, by_step=True) < _MISFIT_LEVEL <= _misfit_p(
        replace(design, pooled=False), most
    ):
        if question.options.pool is None and unpooled and len(evidence.numbering.priors):
            design = replace(unpooled, pooled=False)
        else:
            answer.warnings.append(
                validity.changing_dynamics("Log a prior reading, and use pool=False.")
            )
    states = _hidden_states(question, design, answer)
    if design.pooled:
        answer.assumptions.append(validity.SAME_EVERY_STEP)

    edges = evidence.numbering.reward_values if distribution else None
    if distribution and edges is None:
        deciles = np.quantile(evidence.numbering.reward_sample, np.arange(1, 10) / 10)
        edges = np.append(deciles, evidence.observed_rewards[1])
    blocks = min(BLOCKS, evidence.episodes)
    tallies = bridge.tally(design, blocks, edges).whole_and_leaving_out_each()
    steps = question.steps if design.pooled else question.evidence.longest
    means, used = bridge.run(design, tallies, question.target.tables, states, steps)
    values = np.nan_to_num(means[..., 0] @ question.gamma ** np.arange(steps), nan=1e100).clip(
        -1e100, 1e100
    )

    # The jackknife over blocks. Each block's term stands on its first episode.
    answer.value, answer.influence, answer.blocks = (
        float(values[0]),
        np.zeros(min(evidence.episodes, TERMS)),
        blocks,
    )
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
        validity.NO_OTHER_CONFOUNDER,
    ]
    if question.evidence.horizon is None:
        answer.assumptions += question.range_assumptions()
    validity.require_fixed_logger(question, answer)
    _check_strength(tallies.counts[0], used, states, answer)
    return answer


def _require_proxy(design: Design) -> None:
    if not len(design.evidence.numbering.priors) and not (design.pooled and len(design.seen)):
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
