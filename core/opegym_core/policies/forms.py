"""The forms of a policy that say what to do for any observation, and the policy for each."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, is_distribution, numbers
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Product, Space
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import (
    AS_A_DOSE,
    encode_actions,
    is_slate,
    refuse_short_slate,
    slate_in,
)
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, Situations, described
from opegym_core.policies.choices import (
    ChoicePolicy,
    Choices,
    DosePolicy,
    Everywhere,
    FixedDosePolicy,
    FixedDoses,
)
from opegym_core.policies.classifier import ClassifierPolicy, is_model
from opegym_core.policies.densities import Density, is_frozen, on_bound
from opegym_core.policies.functions import entry_for, function_policy, listed
from opegym_core.policies.tables import (
    ONE_EACH,
    ConstantPolicy,
    StatePolicy,
    TablePolicy,
    action_named,
    constant,
    from_table,
    index_of,
)

# Up to here a row over all slates is cheap, and lets the evaluators look the target up.
_MOST_SLATES_IN_A_ROW = 100_000


def from_form(given: object, observations: Space, actions: Space) -> BasePolicy:
    """Return the policy for an action, an array, a dict, a function, "uniform" or a `Policy`."""
    if isinstance(given, StatePolicy):
        raise OpegymError(
            "This policy acts on the hidden state, which a log does not show, so it cannot be "
            "a target. Give a policy that acts on observations."
        )
    if isinstance(given, type):
        raise OpegymError(f"Expected a policy; found the class {given.__name__}. Call it first.")
    if isinstance(actions, Box):
        return _continuous(given, observations, actions)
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
    if is_slate(actions) and (slates := _slates(given, actions)) is not None:
        return slates
    if is_model(given):
        return ClassifierPolicy(given, observations, actions)
    if isinstance(given, Mapping):
        return _keyed(given, observations, actions)
    if callable(given):
        return function_policy(given, observations, actions)
    return from_table(given, observations, actions)


def _keyed(table: Mapping[Any, Any], observations: Space, actions: Space) -> BasePolicy:
    """Return the policy for a dict by observation, or for {action: p} where that is clear."""
    words = "The target looks up what to do by the observation."
    if all(isinstance(value, Real) for value in table.values()):
        text_actions = isinstance(actions, spaces.Finite) and isinstance(actions.labels[0], str)
        by_action = text_actions or observations == spaces.CONSTANT or observations.counts is None
        may_be = _are_actions(table, actions) and is_distribution(list(table.values()))
        if by_action or (may_be and not _are_actions(table.values(), actions)):
            return constant(listed([table.items()], actions).rows(actions)[0], actions)
        if may_be:
            words = (
                "The target is read as {observation: action}. For probabilities of actions, give a "
                "list."
            )
    spaces.table_shape(observations)
    policy = function_policy(partial(_entry, table, observations), observations, actions)
    return described(policy, words)


def _are_actions(values: Iterable[object], actions: Space) -> bool:
    return all(index_of(value, actions) is not None for value in values)


def _entry(table: Mapping[Any, Any], observations: Space, observation: Any) -> Any:
    found = entry_for(table, observations, observation)
    return {found: 1} if np.isscalar(found) else found


def _slates(given: object, actions: Product) -> Policy | None:
    """Return the policy for "uniform", one slate or {slate: probability}, and otherwise None."""
    count = math.prod(actions.counts or ())
    is_few = count <= _MOST_SLATES_IN_A_ROW
    if isinstance(given, str):
        uniform = ConstantPolicy(np.full(count, 1 / count)) if is_few else _UniformSlates(actions)
        words = "The target fills each slot uniformly at random, so a slate may repeat an item."
        return described(uniform, words) if given == "uniform" else None
    if (slate := slate_in(given, actions)) is not None:
        if len(slate) == count and not isinstance(given, Mapping) and is_distribution(slate):
            return None
        # The command line gives every item as text.
        spelt = [{str(x): x for x in getattr(part, "labels", ())} for part in actions.parts]
        items = [labels.get(item, item) for item, labels in zip(slate, spelt, strict=True)]
        encoded = encode_actions([items], actions)
        choices = Choices.certain(encoded)
        words = f"The target always takes {spaces.in_words(actions, encoded[0])}."
    elif isinstance(given, Mapping) and _lists_slates(given):
        choices = listed([given.items()], actions)
        words = "The target draws one of the given slates, whatever is observed."
    else:
        refuse_short_slate(given, actions)
        return None
    if is_few:
        return ConstantPolicy(choices.rows(actions)[0], words)
    return ChoicePolicy(Everywhere(choices), actions, words)


def _lists_slates(given: Mapping[Any, Any]) -> bool:
    pairs = given.items()
    return bool(given) and all(isinstance(key, tuple) and isinstance(p, Real) for key, p in pairs)


class _UniformSlates(Policy):
    uses_step = False
    builds_rows = False

    def __init__(self, actions: Product) -> None:
        self._actions, self._counts = actions, actions.counts or ()

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        count = spaces.size(self._actions)
        instead = "Use 'wpdis' with recorded propensities."
        limits.check_table("The target's probabilities", len(step) * count, instead)
        return np.full((len(step), count), 1 / count)

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        return np.full(len(action), 1 / math.prod(self._counts))

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        return rng.integers(self._counts, size=(len(situations.step), len(self._counts)))


def _continuous(given: object, observations: Space, actions: Box) -> BasePolicy:
    """Return the policy for an action, a distribution, a function, a dict or "uniform"."""
    if isinstance(given, ContinuousPolicy):
        return given
    if isinstance(given, str):
        if given == "uniform":
            return _UniformOnBox(actions)
        given = action_named(given, actions)
    if is_frozen(given):
        words = "The target draws its action from one distribution, whatever is observed."
        return DosePolicy(Everywhere(Density.of(given, 1, actions)), actions, words)
    if isinstance(given, Mapping) and spaces.is_finite(observations):
        entry = partial(entry_for, given, observations)
        return described(function_policy(entry, observations, actions), ONE_EACH)
    if callable(given):
        return function_policy(given, observations, actions)
    if isinstance(given, Real | list | tuple | np.ndarray):
        doses = numbers("The policy's action", given)
        if doses.size == actions.width:
            return _constant_dose(doses.ravel(), actions)
        if doses.shape == observations.counts and actions.width == 1:
            each = actions.encode(doses.ravel())
            return FixedDosePolicy(partial(_doses_at, each, observations), actions, ONE_EACH)
    raise OpegymError(
        f"The actions are continuous ({actions}), so the policy must be a Stable-Baselines3 "
        "model, an action to always take, an action for each row, a frozen scipy.stats "
        "distribution, a function that returns the action, or 'uniform'; "
        f"found {type(given).__name__}."
    )


def _doses_at(doses: Array, space: Space, situations: Situations) -> FixedDoses:
    return FixedDoses(doses[spaces.to_index(space, space.encode(situations.observation))])


def _constant_dose(dose: FloatArray, actions: Box) -> BasePolicy:
    row, low, high = actions.encode(dose[None]), actions.low or -np.inf, actions.high or np.inf
    if (row < low).any() or (row > high).any():
        raise OpegymError(f"The action must be from {low} to {high}; found {dose.tolist()}.")
    words = f"The target always takes the action {', '.join(f'{part:g}' for part in dose)}."
    return FixedDosePolicy(Everywhere(FixedDoses(row)), actions, words)


class _UniformOnBox(ContinuousPolicy):
    description = "The target draws its action uniformly between the actions' bounds."

    def __init__(self, actions: Box) -> None:
        if (
            actions.low is None
            or actions.high is None
            or np.isinf(actions.low + actions.high).any()
        ):
            raise OpegymError(
                "A uniform policy needs actions with finite bounds. For a dose from low to high, "
                "give scipy.stats.uniform(low, high - low)."
            )
        self._actions = actions
        self._low, self._high = np.array(actions.low), np.array(actions.high)

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        shape = (len(memory), self._actions.width)
        return np.asarray(self._actions.decode(rng.uniform(self._low, self._high, shape)))

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        is_atom = on_bound(self._actions, action).any(axis=1)
        return np.where(is_atom, 0.0, 1 / np.prod(self._high - self._low))
