"""Which learner suits a log. The judgement of the log itself is `auto`'s."""

from typing import NamedTuple

import numpy as np

from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError, unknown
from opegym_core.policies.actions import is_slate
from opegym_core.policies.tables import ConstantPolicy
from opegym_evaluators.decisions.rules import Plan, plan
from opegym_evaluators.fits.recorded import has_true_propensities
from opegym_evaluators.options import Options
from opegym_evaluators.sample import Question, Sample

TABLE, HIDDEN_STATE, ONE_STEP = ROUTES = ("table", "hidden-state", "one-step")
_COMPARE = "Write down some candidates, and give them to compare."
_FEATURES = (
    "improve cannot learn from episodes of several steps whose observations are features, and not "
    "a few labels. Fit a simulator with opegym.fit_simulator on half of the episodes, train a "
    "Stable-Baselines3 agent in it, and evaluate that agent on the other half."
)
_MOST_MASKED_STATES = 1000


class Route(NamedTuple):
    name: str
    reason: str
    #: `auto`'s methods for the whole log.
    plan: Plan
    #: Whether a table's rows must count for their inverse propensities.
    weighted: bool = False


def choose_route(whole: Sample, options: Options, asked: str, for_one_step: list[str]) -> Route:
    """Return the route. `for_one_step` names the settings given that only that route reads."""
    if asked not in ("auto", *ROUTES):
        raise unknown("route", asked, ["auto", *ROUTES])
    _require_learnable(whole)
    actions = spaces.size(whole.info.action_space)
    steps = plan(Question(whole, ConstantPolicy(np.full(actions, 1 / actions)), options))
    is_one_step = whole.census.longest == 1
    if asked != "auto":
        name, reason = asked, f"The route {asked!r} was asked for"
    elif is_one_step:
        name, reason = _for_one_step(whole, steps, for_one_step)
    else:
        # A near miss of the test for hidden state leaves a table as `auto`'s last resort.
        hidden = "latent" in steps.methods and steps.last_resort not in ("model", "adaptive")
        name, reason = HIDDEN_STATE if hidden else TABLE, steps.reason

    if name != ONE_STEP and for_one_step:
        found = "the route" if is_one_step else "episodes of several steps, which take the route"
        raise OpegymError(
            f"{' and '.join(for_one_step)} can be honoured only by the route 'one-step'; found "
            f"{found} {name!r}."
        )
    if name == ONE_STEP and not is_one_step:
        raise NotApplicableError(
            f"The route 'one-step' needs episodes of one step; found up to {whole.census.longest:,}."
        )
    if name != ONE_STEP and not _fits_a_table(whole):
        raise NotApplicableError(f"The route {name!r} needs a few labels as observations.")
    unweighted_serves = {"model", "adaptive"} & set(steps.methods)
    weighted = asked == "auto" and not unweighted_serves and has_true_propensities(whole)
    return Route(name, reason, steps, weighted)


def _for_one_step(whole: Sample, steps: Plan, settings: list[str]) -> tuple[str, str]:
    if not whole.discrete or whole.sparse:
        return ONE_STEP, "Episodes have one step, and the log does not fit in a table of counts"
    if settings:
        return ONE_STEP, f"Episodes have one step, and {' and '.join(settings)} was given"
    if whole.is_censored:
        return ONE_STEP, "Episodes have one step, and some outcomes have yet to arrive"
    return TABLE, steps.reason


def _fits_a_table(whole: Sample) -> bool:
    """Masks that vary keep a log from being `discrete`, but a table's ranking can follow them."""
    masked = whole.finite and whole.masks is not None
    return whole.discrete or (masked and whole.numbering.states <= _MOST_MASKED_STATES)


def _require_learnable(whole: Sample) -> None:
    actions = whole.info.action_space
    if not spaces.is_finite(actions) and not is_slate(actions):
        instead = _COMPARE if whole.census.longest == 1 else _FEATURES.partition(". ")[2]
        raise NotApplicableError(
            f"improve chooses among separate actions, and cannot learn a dose; found {actions}. "
            f"{instead} Or round the doses to a few levels, and read those as labels."
        )
    if whole.log.slot_propensity is not None or not spaces.is_finite(actions):
        raise NotApplicableError(f"improve cannot learn a slate. {_COMPARE}")
    if whole.census.longest > 1 and not _fits_a_table(whole):
        raise NotApplicableError(_FEATURES)
