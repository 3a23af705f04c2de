"""A target's optimism: the part of its actions' lead that the rest of the log does not confirm."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from opegym_core.arrays import Array, FloatArray, ratio
from opegym_core.errors import NotApplicableError
from opegym_core.policies.columns import by_row
from opegym_core.policies.tables import TablePolicy
from opegym_evaluators.data import Estimand, cached, combine, examples, mid_ranks, sum_to_go
from opegym_evaluators.data.kernel import Neighbours
from opegym_evaluators.nuisance.optimism.cells import CLEAR, Curse, Optimism, actions, winners_curse
from opegym_evaluators.nuisance.optimism.features import beyond_a_model, lead
from opegym_evaluators.nuisance.propensities import fit_propensities
from opegym_evaluators.nuisance.rollout import roll_out

_MOST_COLUMNS = 100


@cached
def optimism(estimand: Estimand) -> Optimism:
    """Return the greatest optimism that the rewards or the returns show."""
    data = estimand.data
    # Luck belongs to the very items that it takes.
    if isinstance(estimand.target.kernel, Neighbours):
        return optimism(Estimand(data, estimand.policy, estimand.options))
    if data.steps > 500_000 and _hardly_prefers(estimand):  # The test would double the wait.
        return Optimism()
    part = estimand if data.glimpse is data else estimand.query.on(data.glimpse)
    columns = _columns(part, estimand)
    read = _labels_read(part, columns)
    if read is None:
        return beyond_a_model(estimand, part, columns, _paid(part))
    if not read:
        return Optimism()
    curses = list(_curses(part, columns, read))
    # More rows only make a clear lead clearer, whether it is the target's or another action's.
    if part is not estimand and any(curse.may_be_followed for curse in curses):
        curses = list(_curses(estimand, _columns(estimand, estimand), read))
    return max((curse.optimism for curse in curses), key=lambda x: (x.is_clear, abs(x.errors)))


def _hardly_prefers(estimand: Estimand) -> bool:
    """Return whether the target is a table so near uniform that little luck could reach its value."""
    if not isinstance(policy := estimand.target.policy, TablePolicy):
        return False
    return bool(policy.table.max(axis=2).mean() < 1 / policy.table.shape[2] + 0.2)


def _columns(estimand: Estimand, whole: Estimand) -> list[Array]:
    """Return what the target may have read, as numbers. Of a wide observation, a sample serves."""
    log, source = estimand.log, by_row(estimand.target.policy)
    columns = [log.step]
    for table in (log.observation.reshape(log.steps, -1), log.action_mask):
        if table is not None:
            columns += [1 * x for x in table.T[:: 1 + table.shape[1] // _MOST_COLUMNS]]
    if source is None or log.extras is None:
        return columns
    others = [name for name in log.extras.column_names if name not in source.columns]
    for _, column in log.extras.select(others).to_pandas(ignore_metadata=True).items():
        with suppress(TypeError):  # Such as a column of lists.
            is_number = column.dtype.kind == "f"
            values = column.to_numpy() if is_number else column.factorize(sort=True)[0]
            # A later outcome would explain the very noise that the target followed.
            columns += [] if _follows_the_action(estimand, whole, values) else [values]
    return columns


def _follows_the_action(estimand: Estimand, whole: Estimand, column: Array) -> bool:
    """Return whether the target's weights move a column's mean, as they cannot for an earlier one."""
    try:
        chance = fit_propensities(whole).on_rows(estimand.data)
    except NotApplicableError:
        return False
    weight, rank = (
        ratio(estimand.target.taken, chance),
        mid_ranks(np.nan_to_num(column), np.zeros(len(column), np.int64)),
    )
    return abs(lead(estimand.data, weight - weight.mean(), rank - rank.mean())) > CLEAR


def _labels_read(estimand: Estimand, columns: list[Array]) -> list[int] | None:
    """Return the fewest columns of labels that decide what the target does, or None if none do."""
    action, taken = actions(estimand.data), estimand.target.taken

    def decide(chosen: list[int]) -> bool:
        pair = combine(action, *(columns[i] for i in chosen))
        repeats = pair.max() < 0.9 * len(pair)  # Rows that are all alone would show nothing.
        return bool(repeats and np.abs(taken - taken[examples(pair)][pair]).max() < 1e-6)

    labels = [i for i, column in enumerate(columns) if (column == column.round()).all()]
    labels.sort(key=lambda i: np.ptp(columns[i]))
    for chosen in ([], *([i] for i in labels)):
        if decide(chosen):
            return chosen
    if not decide(labels):
        return None
    for each in labels[::-1]:
        if decide(rest := [i for i in labels if i != each]):
            labels = rest
    return labels


def _paid(estimand: Estimand) -> list[FloatArray]:
    """Return what a target may have been fitted to: each row's reward, and its return from there."""
    data, log = estimand.data, estimand.log
    if data.longest == 1:
        return [log.reward]
    return [log.reward, sum_to_go(log, log.reward)]


def _curses(estimand: Estimand, columns: list[Array], read: list[int]) -> Iterator[Curse]:
    """Yield the curse in each outcome, and for a table also in what a planner would maximise."""
    data, log, cell = estimand.data, estimand.log, combine(*(columns[i] for i in read))
    for outcome in _paid(estimand):
        yield winners_curse(estimand, cell, outcome, data.weights[log.episode])
    if data.longest > 1 and estimand.counts_serve:
        with suppress(NotApplicableError):
            yield winners_curse(estimand, cell, *_advantages(estimand))


def _advantages(estimand: Estimand) -> tuple[FloatArray, FloatArray]:
    """Return r + γV(s′) − V(s) in the counted model, and each row's share of the target's visits."""
    rollout, log, cells = roll_out(estimand, False), estimand.log, estimand.data.cells
    values = np.array([each.v[0] for each in rollout.values[: estimand.data.longest + 1]])
    now = values[np.minimum(log.step, len(values) - 1), cells.state]
    ahead = values[np.minimum(log.step + 1, len(values) - 1), cells.outcome % cells.states]
    ahead *= (cells.outcome >= 0) & (cells.outcome < cells.states)
    visits = np.sum([stage.mass[0] for stage in rollout.stages], axis=0)
    mass = ratio(visits, np.bincount(cells.state, minlength=cells.states))[cells.state]
    return log.reward + estimand.gamma * ahead - now, mass
