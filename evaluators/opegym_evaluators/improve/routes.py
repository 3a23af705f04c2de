"""Which learner suits a log and a user's settings. The judgement of the log itself is `auto`'s."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError, number, unknown, whole_number
from opegym_core.policies.actions import is_slate
from opegym_core.policies.learned.cap import Budget, Cap, Cost, action_index
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.tables import ConstantPolicy
from opegym_evaluators.auto.table import Plan, plan
from opegym_evaluators.data import Batch, Dataset, Estimand
from opegym_evaluators.nuisance.latent.readings import state_is_continuous
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.nuisance.regression.items import has_many_described_items
from opegym_evaluators.premises.hidden_state import acts_late, check_hidden_state

TABLE, HIDDEN_STATE, ONE_STEP, REGIME = ROUTES = ("table", "hidden-state", "one-step", "regime")
_COMPARE = "Write down some candidates, and give them to compare."
_ROWS_A_CELL, _ROWS_A_CELL_IN_EPISODES = 20, 2
_MOST_JOINT_ACTIONS = 100  # An action of several parts that takes more values is a slate.
# Past this many combinations of several columns, a few rules pool better and read better.
_MOST_COMBINATIONS = 24
_ALL_BUT_ONE = 1 - 1e-6
_MOST_DEPTH = 8  # A deeper tree has more rules than a person would read.


@dataclass(frozen=True)
class Settings:
    """What a user asks of the policy, as `improve` describes it."""

    route: str = "auto"
    model: Any = None
    depth: int = 2
    budget: Mapping[Any, float] | Budget | None = None
    #: The names of those that the user set, and that only some routes read.
    given: tuple[str, ...] = ()

    def caps(self, schema: Schema) -> list[Cap]:
        """Return the budget's limits. A share is what one row may cost, if the action costs 1."""
        if isinstance(self.budget, Budget):
            return [self.budget.in_terms_of(schema)]
        shares = (self.budget or {}).items()
        return [Cap((Cost(action_index(schema, a), 1.0),), 1, x) for a, x in shares if x < 1]

    def cap(self, schema: Schema) -> Cap | None:
        """Return the limit that no batch may pass, which a share is not."""
        return self.caps(schema)[0] if isinstance(self.budget, Budget) else None

    def largest_shares(self, schema: Schema) -> FloatArray:
        """Return the largest share of each action. Under a `Budget` it is just below 1 if it costs."""
        shares = np.ones(len(schema.action_labels))
        for cap in self.caps(schema):
            actions = [cost.action for cost in cap.costs]
            most = _ALL_BUT_ONE if isinstance(self.budget, Budget) else cap.total
            shares[actions] = np.minimum(most, shares[actions])
        if shares.sum() < 1 - 1e-9:
            raise OpegymError(
                f"The budget's shares sum to {shares.sum():.3g}, but every row needs an action."
            )
        return shares


def _predicts(model: Any) -> bool:
    from sklearn.base import BaseEstimator, is_classifier, is_regressor

    return isinstance(model, BaseEstimator) and bool(is_regressor(model) or is_classifier(model))


def checked_settings(route: str, model: Any, depth: object, budget: object) -> Settings:
    """Return the settings, or raise for a bad value."""
    if route not in ("auto", *ROUTES):
        raise unknown("route", route, ["auto", *ROUTES])
    if model is not None and not _predicts(model):
        raise OpegymError(
            f"model must be a scikit-learn regressor or classifier, such as Ridge(); found {model!r}."
        )
    if model is not None and depth is not None:
        raise OpegymError("depth is that of the default tree. Give model= or depth=, not both.")
    limit = budget if isinstance(budget, Budget | None) else _checked_shares(budget)
    levels = Settings.depth if depth is None else whole_number("depth", depth, 0, _MOST_DEPTH)
    values = {"model": model, "depth": depth, "budget": budget}
    given = tuple(name for name, value in values.items() if value is not None)
    return Settings(route, model, levels, limit, given)


def _checked_shares(budget: object) -> dict[Any, float]:
    count = "For a count or a sum of costs, give opegym.Budget('coupon', total=50, rows=500)."
    if not isinstance(budget, Mapping) or not budget:
        raise OpegymError(
            "budget must give the largest share of rows for an action, such as "
            f"{{'coupon': 0.2}}; found {budget!r}. {count}"
        )
    try:
        return {key: number(f"The budget of {key!r}", x, 0, 1) for key, x in budget.items()}
    except OpegymError as error:
        raise OpegymError(f"{error} {count}") from None


class Route(NamedTuple):
    name: str
    reason: str
    #: Whether a table's rows must count for their inverse propensities.
    weighted: bool


def choose_route(uniform: Estimand, settings: Settings) -> Route:
    """Return the route that was asked for, or else the one for the state in `auto`'s plan."""
    data, asked, longest = uniform.data, settings.route, uniform.data.longest
    if settings.given == ("depth",) and asked in ("auto", REGIME) and longest > 1:
        return Route(REGIME, "Episodes have several steps, and depth asks for trees", False)
    if settings.given and (longest > 1 or asked not in ("auto", ONE_STEP)):
        found = f"episodes of up to {longest:,} steps" if longest > 1 else f"the route {asked!r}"
        raise OpegymError(
            f"Only the route 'one-step', for episodes of one step, can honour "
            f"{' and '.join(settings.given)}; found {found}."
        )
    if asked == ONE_STEP and longest > 1:
        raise NotApplicableError(
            f"The route 'one-step' needs episodes of one step; found up to {longest:,}."
        )
    if asked == REGIME and longest == 1:
        raise NotApplicableError("The route 'regime' needs episodes of several steps.")
    if asked == TABLE and not fits_a_table(data):
        raise NotApplicableError("The route 'table' needs observations that are a few labels.")

    auto = plan(uniform)
    if asked != "auto":
        name, reason = asked, f"The route {asked!r} was asked for"
    elif longest == 1:
        name, reason = _for_one_step(data, auto, settings.given)
    else:
        name, reason = _for_several_steps(data, auto)
    return Route(name, reason, auto.state != "counted" and has_true_propensities(data))


def _for_one_step(data: Batch, auto: Plan, settings: Sequence[str]) -> tuple[str, str]:
    if has_many_described_items(data):
        return ONE_STEP, "Episodes have one step, and many items have features"
    if not fits_a_table(data) or data.sparse:
        return ONE_STEP, "Episodes have one step, and the log does not fit in a table of counts"
    if settings:
        return ONE_STEP, f"Episodes have one step, and a table cannot honour {settings[0]}"
    if data.is_censored:
        return ONE_STEP, "Episodes have one step, and some outcomes have yet to arrive"
    if data.info.observation_space.width > 1 and data.numbering.states > _MOST_COMBINATIONS:
        return ONE_STEP, "Episodes have one step, and the columns combine in many ways"
    return TABLE, _table_reason(data, auto)


def _for_several_steps(data: Batch, auto: Plan) -> tuple[str, str]:
    if auto.state == "hidden":
        return HIDDEN_STATE, auto.reason
    if data.discrete and check_hidden_state(data).outcome == "failed" and acts_late(data):
        return REGIME, "Actions take effect late"
    if any(method.allows_for_confounding for method in auto.fallbacks):
        if data.discrete and check_hidden_state(data).outcome == "failed":
            return HIDDEN_STATE, "The observation is not the whole state"
        if not fits_a_table(data) and not state_is_continuous(data):
            return HIDDEN_STATE, "The features may be emissions of a few states"
    if fits_a_table(data):
        return TABLE, _table_reason(data, auto)
    return REGIME, "Episodes have several steps, and the log does not fit in a table of counts"


def _table_reason(data: Batch, auto: Plan) -> str:
    return auto.reason if data.discrete else "The observations recur often enough for a table"


def fits_a_table(data: Dataset) -> bool:
    """Return whether a table can plan, even if it is too thin to be scored in or its masks vary.

    Over several steps the rows are shared among the steps, so there it takes fewer.
    """
    if data.discrete or not data.finite:
        return data.discrete
    rows_a_cell = _ROWS_A_CELL if data.longest == 1 else _ROWS_A_CELL_IN_EPISODES
    return data.numbering.states * data.numbering.actions * rows_a_cell <= data.subsample.steps


def uniform_policy(data: Dataset) -> ConstantPolicy:
    """Return the policy that takes every action alike, or raise if there are no separate actions."""
    actions = data.info.action_space
    if is_slate(actions):
        is_small = spaces.is_finite(actions) and spaces.size(actions) <= _MOST_JOINT_ACTIONS
        if data.subsample.log.slot_propensity is not None or not is_small:
            raise NotApplicableError(f"improve cannot learn a slate. {_COMPARE}")
    elif not spaces.is_finite(actions):
        raise NotApplicableError(
            f"improve chooses among separate actions, and cannot learn a dose; found {actions}. "
            "Round the doses to a few levels, list those in read_log(actions=), and leave out the "
            f"propensities. Or keep the doses: {_COMPARE.lower()}"
        )
    return ConstantPolicy(np.full(spaces.size(actions), 1 / spaces.size(actions)))
