"""Which learner suits a log. The judgement of the log itself is `auto`'s."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError, unknown
from opegym_core.policies.actions import is_slate
from opegym_core.policies.tables import ConstantPolicy
from opegym_evaluators.auto.table import Plan, plan
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.nuisance.latent.readings import views, without_outliers
from opegym_evaluators.nuisance.recorded import has_true_propensities
from opegym_evaluators.options import Options
from opegym_evaluators.premises.hidden_state import check_hidden_state

TABLE, HIDDEN_STATE, ONE_STEP = ROUTES = ("table", "hidden-state", "one-step")
_COMPARE = "Write down some candidates, and give them to compare."
_SIMULATE = (
    "Fit a simulator with opegym.fit_simulator on half of the episodes, train a Stable-Baselines3 "
    "agent in it, and evaluate that agent on the other half."
)
FEATURES = (
    "improve cannot learn from episodes of several steps whose observations are features, and "
    f"neither a few labels nor readings of a few hidden states. {_SIMULATE}"
)
_ROWS_A_CELL, _ROWS_A_CELL_IN_EPISODES = 20, 2
_MOST_JOINT_ACTIONS = 100  # An action of several parts that takes more values is a slate.
# Past this many combinations of several columns, a few rules pool better and read better.
_MOST_COMBINATIONS = 24
_GLIDING = 0.2  # A correlation between one step and the next.


class Route(NamedTuple):
    name: str
    reason: str
    #: `auto`'s methods for the whole log.
    plan: Plan
    #: Whether a table's rows must count for their inverse propensities.
    weighted: bool = False
    is_forced: bool = False


def choose_route(whole: Batch, options: Options, asked: str, for_one_step: Sequence[str]) -> Route:
    """Return the route. `for_one_step` names the settings given that only that route reads."""
    if asked not in ("auto", *ROUTES):
        raise unknown("route", asked, ["auto", *ROUTES])
    _require_separate_actions(whole)
    longest = whole.summary.longest
    if for_one_step and (longest > 1 or asked in (TABLE, HIDDEN_STATE)):
        found = f"episodes of up to {longest:,} steps" if longest > 1 else f"the route {asked!r}"
        raise OpegymError(
            f"Only the route 'one-step', for episodes of one step, can honour "
            f"{' and '.join(for_one_step)}; found {found}."
        )
    if asked == ONE_STEP and longest > 1:
        raise NotApplicableError(
            f"The route 'one-step' needs episodes of one step; found up to {longest:,}."
        )
    if asked == TABLE and not fits_a_table(whole):
        raise NotApplicableError("The route 'table' needs observations that are a few labels.")

    steps = _plan_for_any_table(whole, options)
    weighted = steps.state != "counted" and has_true_propensities(whole)
    if asked != "auto":
        return Route(asked, f"The route {asked!r} was asked for", steps, weighted, is_forced=True)
    if longest == 1:
        name, reason = _for_one_step(whole, steps, for_one_step)
    else:
        name, reason = _for_several_steps(whole, steps, options.seed)
    return Route(name, reason, steps, weighted)


def _plan_for_any_table(whole: Batch, options: Options) -> Plan:
    actions = spaces.size(whole.info.action_space)
    return plan(Estimand(whole, ConstantPolicy(np.full(actions, 1 / actions)), options))


def _for_one_step(whole: Batch, steps: Plan, settings: Sequence[str]) -> tuple[str, str]:
    if not fits_a_table(whole) or whole.sparse:
        return ONE_STEP, "Episodes have one step, and the log does not fit in a table of counts"
    if settings:
        return ONE_STEP, f"Episodes have one step, and a table cannot honour {settings[0]}"
    if whole.is_censored:
        return ONE_STEP, "Episodes have one step, and some outcomes have yet to arrive"
    if whole.info.observation_space.width > 1 and whole.numbering.states > _MOST_COMBINATIONS:
        return ONE_STEP, "Episodes have one step, and the columns combine in many ways"
    return TABLE, _table_reason(whole, steps)


def _for_several_steps(whole: Batch, steps: Plan, seed: int) -> tuple[str, str]:
    if steps.state == "hidden":
        return HIDDEN_STATE, steps.reason
    may_be_hidden = any(method.allows_for_confounding for method in steps.fallbacks)
    if may_be_hidden and check_hidden_state(whole).outcome == "failed":
        return HIDDEN_STATE, "The features are not the whole state, and may be readings of one"
    if fits_a_table(whole):
        return TABLE, _table_reason(whole, steps)
    # Features that show a few states almost exactly fail no check for hidden state.
    if may_be_hidden and not _features_glide(whole, seed):
        return HIDDEN_STATE, "The features may be readings of a few states"
    raise NotApplicableError(FEATURES)


def _features_glide(whole: Batch, seed: int) -> bool:
    """A reading's place within its cell is fresh noise, but a continuous state's carries over.

    On a small log, the fit's own test is too weak to refuse such a state.
    """
    view = next(views(whole, seed))
    if view.points is None:
        return False
    points, later = without_outliers(view.points), np.flatnonzero(whole.log.step)
    within = points - pd.DataFrame(points).groupby(view.reading).transform("mean").to_numpy()
    return bool((within[later] * within[later - 1]).sum() > _GLIDING * (within[later] ** 2).sum())


def _table_reason(whole: Batch, steps: Plan) -> str:
    return steps.reason if whole.discrete else "The observations recur often enough for a table"


def fits_a_table(whole: Batch) -> bool:
    """A table can plan where it is too thin to be scored in, or where its masks vary.

    Over several steps no other learner can take such a log, so there it takes fewer rows.
    """
    if whole.discrete or not whole.finite:
        return whole.discrete
    rows_a_cell = _ROWS_A_CELL if whole.summary.longest == 1 else _ROWS_A_CELL_IN_EPISODES
    return whole.numbering.states * whole.numbering.actions * rows_a_cell <= whole.steps


def _require_separate_actions(whole: Batch) -> None:
    actions = whole.info.action_space
    if is_slate(actions):
        is_small = spaces.is_finite(actions) and spaces.size(actions) <= _MOST_JOINT_ACTIONS
        if whole.log.slot_propensity is not None or not is_small:
            raise NotApplicableError(f"improve cannot learn a slate. {_COMPARE}")
    elif not spaces.is_finite(actions):
        raise NotApplicableError(
            f"improve chooses among separate actions, and cannot learn a dose; found {actions}. "
            + (_COMPARE if whole.summary.longest == 1 else _SIMULATE)
        )
