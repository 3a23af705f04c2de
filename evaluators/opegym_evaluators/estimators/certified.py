"""`certified`: bounds that hold for any logger and any stopping time."""

from opegym_core.errors import NotApplicableError
from opegym_evaluators.checks.assumptions import no_confounding, observed_state
from opegym_evaluators.checks.visits import allowed_for_cells
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.fits.per_step import per_step_model
from opegym_evaluators.intervals.certified import pointwise_bound, pointwise_work, uniform_bound
from opegym_evaluators.results import Score
from opegym_evaluators.sample import Question

_MOST_POINTWISE_WORK = 3e8


def estimate_certified(question: Question) -> Score:
    """Return Σ_t γ^t Σ_{s,a} d_t(s, a) r̂_t(s, a) in the per-step model, within two proven bounds.

    The estimator is that of Madhow, Qiao, Yin and Wang. The bounds share the error probability, and
    come from confidence sequences for each cell: docs/adaptive.md has the proofs.
    """
    returns = question.returns
    if not returns.is_declared or returns.rewards.width == 0:
        raise NotApplicableError(
            "'certified' needs the range that rewards can take: pass reward_range=(low, high). "
            "'adaptive' works without it."
        )
    if question.sample.horizon is None:
        raise NotApplicableError(
            "'certified' needs a horizon: pass horizon= to read_log, or use 'adaptive'."
        )
    model, delta = per_step_model(question), 1 - question.options.level
    assumes = [f"Rewards lie in {returns.rewards}."]
    if not question.sample.ends_early:
        assumes.append("Only the horizon ends an episode.")
    if question.options.learned or pointwise_work(question) > _MOST_POINTWISE_WORK:
        bounds = {"uniform_bound": uniform_bound(model, delta)}
    else:
        bounds = {"uniform_bound": uniform_bound(model, delta / 2)}
        bounds["pointwise_bound"] = pointwise_bound(model, delta / 2)
        assumes.append("The target was fixed before the log was collected.")
    return Score(
        model.value,
        bounds=tuple(bounds.values()),
        proven=True,
        assumes=tuple(assumes),
        diagnostics={**bounds, "unvisited_mass": model.unvisited_mass},
    )


CERTIFIED = Method(
    "certified",
    estimate_certified,
    (no_confounding, observed_state, allowed_for_cells),
    allows_learned_target=True,
    gives_bounds=True,
)
