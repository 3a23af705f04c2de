"""The forms of a policy that say what to do for any observation, and the policy for each."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import repeat
from numbers import Real
from typing import Any

import numpy as np

from opegym_core.arrays import Array, is_distribution, numbers
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Product, Space
from opegym_core.errors import NotApplicableError, OpegymError, unknown
from opegym_core.policies.actions import are_values, by_slot, is_slate, may_be_action, spelt
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, Situations, described
from opegym_core.policies.choices import FixedDoses, Uniform, policy_class
from opegym_core.policies.classifier import ClassifierPolicy, is_model
from opegym_core.policies.densities import is_frozen
from opegym_core.policies.entries import (
    as_array,
    from_array,
    from_each,
    from_frozen,
    refuse_miscounted,
)
from opegym_core.policies.expressions import Expression
from opegym_core.policies.functions import function_policy
from opegym_core.policies.readings import Reading, TwoReadingsError, act_alike, only_reading
from opegym_core.policies.rules import of_observation
from opegym_core.policies.shift import Shift
from opegym_core.policies.tables import ConstantPolicy, StatePolicy, TablePolicy, by_observation

NO_OBSERVATION_COLUMN = (
    "The policy depends on the observation, but the log has no observation column. "
    "Name yours with observation= (--observation on the command line)."
)
_FORMS = (
    "A policy may be an action to always take, a probability for each action, an action for each "
    "observation, a table of probabilities by observation and action, a dict, a function, a Policy, "
    "a classifier, a Stable-Baselines3 model or a name. For a log it may also be columns, or "
    "values for each row."
)
_DOSE_FORMS = (
    "The actions are continuous, so the policy must be a Stable-Baselines3 model, an action to "
    "always take, an action for each row, a frozen scipy.stats distribution, a function that "
    "returns the action, or 'uniform'."
)
_EVERYWHERE = (
    "the same probabilities or action everywhere",
    "give the action alone, or a function such as lambda observation: [0.0, 1.0]",
)
_FOR_EACH = (
    "what to do for each observation",
    "give {observation: {action: 1}, ...}, or a table such as np.eye(2)[actions]",
)
# Up to here a row over all slates is cheap, and lets the evaluators look the target up.
_MOST_SLATES_IN_A_ROW = 100_000
# A description names at most this many entries.
_MOST_NAMED = 6


def from_form(
    given: object, observations: Space, actions: Space, name: str = "observation"
) -> BasePolicy:
    """Return the policy for an action, an array, a dict, a function, "uniform" or a `Policy`.

    `name` is the log's own name for its observation.
    """
    _refuse_unfit(given, observations, actions)
    if isinstance(given, BasePolicy):
        return given
    if is_frozen(given):
        words = "The target draws its action from one distribution, whatever is observed."
        return _everywhere(from_frozen(given, 1, actions), actions, words)
    if is_model(given):
        return ClassifierPolicy(given, observations, actions, name)
    if isinstance(given, Expression):
        return of_observation(given, observations, actions, name)
    if callable(given):
        return function_policy(given, observations, actions)
    try:
        readings = _readings(given, observations, actions)
        policy: BasePolicy = only_reading(readings, partial(_agree, observations, actions))
    except OpegymError as error:
        if isinstance(error, NotApplicableError | TwoReadingsError) or isinstance(given, str):
            raise
        forms = _DOSE_FORMS if isinstance(actions, Box) else _FORMS
        raise OpegymError(f"{error} {forms}") from error
    return policy


def _refuse_unfit(given: object, observations: Space, actions: Space) -> None:
    if isinstance(given, StatePolicy):
        raise OpegymError(
            "This policy acts on the hidden state, which a log does not show, so it cannot be "
            "a target. Give a policy that acts on observations."
        )
    if isinstance(given, Shift):
        raise OpegymError("A Shift changes a logged action, so it can only be a target for a log.")
    if isinstance(given, Policy) and isinstance(actions, Box):
        raise OpegymError(f"{_DOSE_FORMS} Found {type(given).__name__}.")
    if isinstance(given, ContinuousPolicy) and not isinstance(actions, Box):
        raise OpegymError(f"The policy takes continuous actions, but the actions are {actions}.")
    if isinstance(given, TablePolicy) and given.observation_space.width != observations.width:
        raise OpegymError(
            f"The policy's observations are {given.observation_space}, but here they are "
            f"{observations}. Has a wrapper changed them?"
        )


def _agree(observations: Space, actions: Space, one: BasePolicy, other: BasePolicy) -> bool:
    index = np.arange(spaces.size(observations))
    zeros = np.zeros_like(index)
    everywhere = Situations(spaces.values_at(observations, index), zeros, zeros, actions)
    return act_alike(one, other, [everywhere])


def _readings(given: Any, observations: Space, actions: Space) -> list[Reading]:
    """Return the readings of text, a dict, an array or an action that its shape allows."""
    if isinstance(given, str):
        if not (readings := text_readings(given, actions)):
            raise unknown("policy", given, ["uniform", *getattr(actions, "labels", ())[:10_000]])
        return readings
    if isinstance(given, Mapping):
        return _dict_readings(given, observations, actions)
    if isinstance(given, list | tuple):
        slots = actions.parts if is_slate(actions) else ()
        given = list(map(spelt, given, slots if len(slots) == len(given) else repeat(actions)))
    array = as_array(given)
    constant = Reading(*_EVERYWHERE, partial(_constant, given, actions))
    if array.shape == observations.counts and actions.width == 1:
        each = Reading(*_FOR_EACH, partial(_one_each, array, observations, actions))
        return [constant, each] if array.shape == actions.counts else [each]
    if array.ndim > 1 and not isinstance(actions, Box):
        return [Reading(*_FOR_EACH, partial(_table, array, observations, actions))]
    return [constant]


def text_readings(text: str, actions: Space) -> list[Reading]:
    """Return the readings of text as "uniform" and as an action."""
    action = spelt(text, actions.parts[0] if is_slate(actions) else actions)
    readings = []
    if text == "uniform":
        spelling = "give a list of them"
        readings.append(Reading("equal probabilities", spelling, partial(_uniform, actions)))
    if may_be_action(text, actions):
        spelling = f"give { {action: 1} }"
        readings.append(Reading("the action", spelling, partial(_constant, action, actions)))
    return readings


def _dict_readings(given: Mapping[Any, Any], observations: Space, actions: Space) -> list[Reading]:
    constant = Reading(*_EVERYWHERE, partial(_constant, given, actions))
    keyed = Reading(*_FOR_EACH, partial(_keyed, given, observations, actions))
    values = list(given.values())
    are_numbers = not isinstance(actions, Box) and all(isinstance(x, Real) for x in values)
    has_keys = observations != spaces.CONSTANT and any(are_values(observations, [x]) for x in given)
    if by_slot(given, actions) or (are_numbers and not has_keys):
        return [constant]
    if are_numbers and is_distribution(values) and are_values(actions, given):
        return [constant, keyed] if are_values(actions, values) else [constant]
    return [keyed]


def _everywhere(distribution: Any, actions: Space, words: str) -> BasePolicy:
    """Return the policy with one distribution in every situation."""
    is_many = is_slate(actions) and math.prod(actions.counts or ()) > _MOST_SLATES_IN_A_ROW
    if isinstance(actions, Box) or is_many:
        return policy_class(distribution, actions)(partial(_repeated, distribution), actions, words)
    return ConstantPolicy(distribution.rows(actions)[0], words)


def _repeated(distribution: Any, situations: Situations) -> Any:
    return distribution.take(np.zeros_like(situations.step))


def _uniform(actions: Space) -> BasePolicy:
    words = "The target takes every action with equal probability."
    if is_slate(actions):
        words = "The target fills each slot uniformly at random, so a slate may repeat an item."
    elif isinstance(actions, Box):
        words = "The target draws its action uniformly between the actions' bounds."
        if not actions.low or not actions.high or np.isinf(actions.low + actions.high).any():
            raise OpegymError(
                "A uniform policy needs actions with finite bounds. For a dose from low to high, "
                "give scipy.stats.uniform(low, high - low)."
            )
    return _everywhere(Uniform(actions), actions, words)


def _constant(given: object, actions: Any) -> BasePolicy:
    """Return the policy that does this whatever is observed, with words that name its actions."""
    one = from_each([given], actions)
    if isinstance(one, FixedDoses):
        dose, low, high = one.doses[0], actions.low or -np.inf, actions.high or np.inf
        if (dose < low).any() or (dose > high).any():
            raise OpegymError(f"The action must be from {low} to {high}; found {dose.tolist()}.")
        words = f"The target always takes the action {', '.join(f'{part:g}' for part in dose)}."
        return _everywhere(one, actions, words)
    taken = np.flatnonzero(one.probabilities[0])
    names = [spaces.in_words(actions, x) for x in one.actions[0, taken[:_MOST_NAMED]]]
    if len(taken) == 1:
        return _everywhere(one, actions, f"The target always takes {names[0]}.")
    pairs = zip(names, one.probabilities[0, taken], strict=False)
    shares = _first_of([f"{name} with probability {p:.3g}" for name, p in pairs], len(taken))
    return _everywhere(one, actions, f"On every row the target takes {shares}.")


def _first_of(named: list[str], count: int) -> str:
    return ", ".join(named) + (f" and {count - len(named):,} more" if count > len(named) else "")


def _one_each(array: Array, observations: Space, actions: Space) -> BasePolicy:
    each, first = from_array(array.ravel(), actions), array.ravel()[:_MOST_NAMED].tolist()
    seen = spaces.from_index(observations, np.arange(len(first)))
    pairs = zip(first, seen, strict=True)
    named = [f"{action!r} for {spaces.in_words(observations, row)}" for action, row in pairs]
    words = f"The target takes one action for each observation: {_first_of(named, array.size)}."
    return described(by_observation(each, observations, actions), words)


def _table(array: Array, observations: Space, actions: Space) -> BasePolicy:
    table = numbers("The policy's table", array)
    refuse_miscounted(table.ravel()[: table.shape[-1]], actions)
    if not spaces.is_finite(observations):
        raise NotApplicableError(
            f"The policy has shape {table.shape}, which is neither a probability for each action "
            "nor a value for each row. A table by observation needs discrete observations; found "
            f"{observations}."
        )
    policy = TablePolicy(table, observations, spaces.size(actions))
    axes = f"{'step, ' * policy.uses_step}observation ({observations}) and action ({actions})"
    return described(policy, f"The target is a table of probabilities by {axes}.")


def _keyed(table: Mapping[Any, Any], observations: Space, actions: Space) -> BasePolicy:
    spaces.table_shape(observations)  # Refuses continuous observations.
    if observations == spaces.CONSTANT and list(table) != [0]:
        raise OpegymError(NO_OBSERVATION_COLUMN)
    entry, example = partial(_entry, table, observations), next(iter(table.values()), None)
    words = "The target looks up what to do by the observation."
    return function_policy(entry, observations, actions, example, words)


def _entry(table: Mapping[Any, Any], observations: Space, observation: Any) -> Any:
    """Return the dict's value for one observation. One of several parts is keyed by a tuple."""
    parts = observation.values() if isinstance(observation, dict) else observation
    key = tuple(parts) if isinstance(observations, Product) else observation
    if key not in table:
        raise OpegymError(f"The policy has no entry for the observation {key!r}.")
    return table[key]
