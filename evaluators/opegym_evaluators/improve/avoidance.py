"""Where the logger all but never took an action, so that no held-out row could vouch for it."""

import numpy as np

from opegym_core.arrays import BoolArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_core.policies.learned.model import Guard, frame_of
from opegym_core.policies.learned.questions import Features
from opegym_evaluators.data import Batch
from opegym_evaluators.data.groups import indicator
from opegym_evaluators.nuisance.features import encoder_for
from opegym_evaluators.nuisance.logger import policy_is_constant
from opegym_evaluators.nuisance.propensities import Propensities, Recorded

_NEVER, _NEVER_OF_UNIFORM = 0.01, 0.1
_MOST_REGIONS, _FEWEST_ROWS = 64, 30
_MOST_ROWS_TO_FIT = 20_000
# An action that is absent where so many rows of it were due is not absent by chance.
_DUE = 10


def find_avoided(
    data: Batch, features: Features, propensities: Propensities, actions: IntArray, seed: int
) -> tuple[BoolArray, Guard | None]:
    """Return which of the actions are avoided on each row, and what tells the same of new rows.

    A recorded propensity says nothing of the actions that were not taken, and a smooth model blurs
    a rule such as "never under 18". So a tree sorts the rows into regions by the logger's action.
    """
    from sklearn.tree import DecisionTreeClassifier

    log = data.log
    nowhere = np.zeros((log.steps, len(actions)), dtype=bool)
    took = spaces.to_index(log.info.action_space, log.action)[:, None] == actions
    never = min(_NEVER, _NEVER_OF_UNIFORM / spaces.size(log.info.action_space))
    least = np.where(took, propensities.on_rows(data)[:, None], 1).min(axis=0)
    # A constant rule ignores features, but may give each label an action of its own.
    if isinstance(propensities, Recorded) and not data.discrete and policy_is_constant(data):
        return nowhere, None

    frame = frame_of(features)
    encoded = encoder_for(frame).fit_transform(frame)
    some = np.random.default_rng(seed).permutation(log.steps)[:_MOST_ROWS_TO_FIT]
    tree = DecisionTreeClassifier(
        criterion="entropy",
        max_leaf_nodes=_MOST_REGIONS,
        min_samples_leaf=_FEWEST_ROWS,
        min_impurity_decrease=_DUE / len(some),
        random_state=seed,
    ).fit(encoded[some], np.where(took.any(axis=1), took.argmax(axis=1), -1)[some])
    region = tree.apply(encoded)
    in_region = indicator(region, tree.tree_.node_count)
    allowed = ~nowhere if log.action_mask is None else log.action_mask[:, actions]
    offered, taken = in_region @ allowed, in_region @ took
    # If the action's propensity never falls near 0, its least says how many rows were due.
    usual = ratio(taken.sum(axis=0), offered.sum(axis=0))
    due = offered * np.where(least >= never, least, usual)
    avoided = (taken < never * offered) & (due >= _DUE)
    return (avoided[region], Guard(tree, avoided)) if avoided.any() else (nowhere, None)
