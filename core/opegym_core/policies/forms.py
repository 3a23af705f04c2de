"""The forms in which users give a policy, and the `Policy` that each stands for."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, distributions, numbers
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Space
from opegym_core.errors import NotApplicableError, OpegymError, unknown
from opegym_core.policies.actions import (
    AS_A_DOSE,
    action_in_words,
    is_distribution,
    is_slate,
    lies_between,
    miscounted,
    number_in,
    refuse_short_slate,
)
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, described
from opegym_core.policies.choices import Choices
from opegym_core.policies.classifier import ClassifierPolicy
from opegym_core.policies.continuous import continuous_form
from opegym_core.policies.densities import is_frozen
from opegym_core.policies.functions import FunctionPolicy
from opegym_core.policies.keyed import entry_for
from opegym_core.policies.slates import slate_form
from opegym_core.policies.tables import (
    ConstantPolicy,
    StatePolicy,
    TablePolicy,
    by_label,
    by_observation,
    place_of,
)

_FORMS = (
    "A policy may be an action to always take, a probability for each action, an action for each "
    "observation, a table of probabilities by observation and action, a dict, a function, a Policy, "
    "a classifier, a Stable-Baselines3 model or a name. For a log it may also be columns, or "
    "values for each row."
)
# A description lists the probabilities of at most this many actions.
_MOST_NAMED = 6


def from_form(given: object, observations: Space, actions: Space) -> BasePolicy:
    """Return the policy for an action, an array, a dict, a function, "uniform" or a `Policy`."""
    if isinstance(given, StatePolicy):
        raise OpegymError(
            "This policy acts on the hidden state, which a log does not show, so it cannot be "
            "a target. Give a policy that acts on observations."
        )
    if isinstance(given, type):
        raise OpegymError(f"Expected a policy; found the class {given.__name__}. Call it first.")
    if isinstance(given, str) and given != "uniform":
        given = _spelt(given, actions)
        if not isinstance(actions, Box):
            return _always(given, actions)
    if isinstance(actions, Box):
        return continuous_form(given, observations, actions)
    if isinstance(given, ContinuousPolicy):
        raise OpegymError(f"The policy takes continuous actions, but the actions are {actions}.")
    if isinstance(given, TablePolicy) and given.observation_space.width != observations.width:
        raise OpegymError(
            f"The policy's observations are {given.observation_space}, but here they are "
            f"{observations}. Has a wrapper changed them?"
        )
    if isinstance(given, BasePolicy):
        return given
    if is_frozen(given):
        raise OpegymError(f"A density needs continuous actions; found {actions}. {AS_A_DOSE}")
    if is_slate(actions) and (slates := slate_form(given, actions)) is not None:
        return slates
    if isinstance(given, str):
        return _uniform(actions)
    if hasattr(given, "fit") and hasattr(given, "predict"):
        return ClassifierPolicy(given, observations, actions)
    if isinstance(given, Mapping):
        return _keyed(given, observations, actions)
    if callable(given):
        return FunctionPolicy(given, observations, actions)
    if not hasattr(given, "__len__"):
        return _always(given, actions)
    try:
        return _array(given, observations, actions)
    except NotApplicableError:
        raise
    except OpegymError as error:
        raise OpegymError(f"{error} {_FORMS}") from error


def _spelt(text: str, actions: Space) -> object:
    """Return the action that a name stands for. The command line gives numbers as text too."""
    labels = {str(label): label for label in getattr(actions, "labels", ())}
    if text in labels:
        return labels[text]
    number = number_in(text)
    if number is not None and (isinstance(actions, Box) or lies_between(number, actions)):
        return number
    if is_slate(actions) and text in map(str, getattr(actions.parts[0], "labels", ())):
        refuse_short_slate([text], actions)
    raise unknown("policy", text, ["uniform", *labels])


def _constant(row: FloatArray, actions: Space) -> Policy:
    taken = np.flatnonzero(row)
    if len(taken) > _MOST_NAMED:
        words = "The target has the same probability for each action on every row, as given."
        return described(ConstantPolicy(row), words)
    names = [action_in_words(action, actions) for action in spaces.from_index(actions, taken)]
    if len(taken) == 1:
        return described(ConstantPolicy(row), f"The target always takes {names[0]}.")
    shares = [f"{name} with probability {p:.3g}" for name, p in zip(names, row[taken], strict=True)]
    return described(ConstantPolicy(row), f"On every row the target takes {', '.join(shares)}.")


def _uniform(actions: Space) -> Policy:
    count = spaces.size(actions)
    policy = ConstantPolicy(np.full(count, 1 / count))
    if place_of("uniform", actions) is None:
        return described(policy, "The target takes every action with equal probability.")
    return described(
        policy,
        "The target 'uniform' is read as equal probabilities. For the action of that name, give "
        "{'uniform': 1}.",
    )


def _always(action: object, actions: Space) -> Policy:
    if place_of(action, actions) is None:
        found = f"{_FORMS} Found {action!r}, and the actions are {actions}."
        raise OpegymError(f"{found} {AS_A_DOSE}" if lies_between(action, actions) else found)
    return _constant(by_label({np.asarray(action).item(): 1}, actions), actions)


def _array(given: Any, observations: Space, actions: Space) -> Policy:
    """Read numbers as probabilities if they can be, and otherwise as one action an observation."""
    if (named := _labels_by_observation(given, observations, actions)) is not None:
        return _one_each(named, observations, actions)
    table, count = numbers("The policy's table", given), spaces.size(actions)
    chosen = _actions_by_observation(table, observations, actions)
    if table.shape == (count,) and (chosen is None or is_distribution(table)):
        policy = _constant(distributions("The policy's probabilities", table), actions)
        if chosen is None or count == 1:
            return policy
        return described(
            policy,
            "The target is read as a probability for each action, whatever is observed. For one "
            "action for each observation, give a dict or a table of probabilities.",
        )
    if chosen is not None:
        return _one_each(chosen, observations, actions)
    if is_distribution(table):
        raise miscounted(len(table), actions)
    if (
        table.ndim > 1
        and table.shape[-1] > count
        and is_distribution(table[(0,) * (table.ndim - 1)])
    ):
        raise miscounted(table.shape[-1], actions)
    if not spaces.is_finite(observations):
        raise NotApplicableError(
            f"The policy has shape {table.shape}, which is neither a probability for each of the "
            f"{count:,} actions nor a value for each row. A table by observation needs discrete "
            f"observations; found {observations}."
        )
    full = TablePolicy(table, observations, count)
    axes = "step, observation" if full.uses_step else "observation"
    return described(full, f"The target is a table of probabilities by {axes} and action.")


def _one_each(chosen: IntArray, observations: Space, actions: Space) -> Policy:
    policy = by_observation(Choices.certain(chosen.ravel()), observations, actions)
    return described(policy, "The target is read as one action for each observation.")


def _labels_by_observation(given: Any, observations: Space, actions: Space) -> IntArray | None:
    """Return the actions' places, if they are text and there is one for each observation."""
    if not isinstance(actions, spaces.Finite) or not isinstance(actions.labels[0], str):
        return None
    if len(given) not in (observations.counts or ())[:1]:
        return None
    return _actions_by_observation(np.array(given, dtype=object), observations, actions)


def _actions_by_observation(table: Array, observations: Space, actions: Space) -> IntArray | None:
    """Return the actions' places, if the table has an action for each observation."""
    if table.shape != observations.counts or not isinstance(actions, spaces.Finite):
        return None
    try:
        return actions.encode(table).reshape(table.shape)
    except (OpegymError, TypeError):
        return None


def _keyed(table: Mapping[Any, Any], observations: Space, actions: Space) -> Policy:
    """Read {observation: {action: p}} or {observation: action}, or {action: p} where that is clear."""
    if not all(isinstance(value, Real) for value in table.values()):
        return _by_observation(table, observations, actions)
    text_actions = isinstance(actions, spaces.Finite) and isinstance(actions.labels[0], str)
    if text_actions or observations == spaces.CONSTANT or observations.counts is None:
        return _constant(by_label(table, actions), actions)
    keys_are_actions = _are_actions(table, actions)
    if not keys_are_actions or not is_distribution(list(table.values())):
        return _by_observation(table, observations, actions)
    if not _are_actions(table.values(), actions):
        return _constant(by_label(table, actions), actions)
    return described(
        _by_observation(table, observations, actions),
        "The target is read as {observation: action}. For probabilities of actions, give a list.",
    )


def _are_actions(values: Iterable[object], actions: Space) -> bool:
    return all(place_of(value, actions) is not None for value in values)


def _by_observation(table: Mapping[Any, Any], observations: Space, actions: Space) -> Policy:
    def entry(observation: Any) -> Any:
        found = entry_for(table, observations, observation)
        return {found: 1} if np.isscalar(found) else found

    spaces.table_shape(observations)
    policy = FunctionPolicy(entry, observations, actions)
    return described(policy, "The target looks up what to do by the observation.")
