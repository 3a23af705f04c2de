"""`certified`: bounds that hold for any logger and any stopping time."""

from collections.abc import Iterator

from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.estimators.base import Estimator, Nuisances, require_plain_episodes
from opegym_evaluators.inference.certified import pointwise_bound, pointwise_work, uniform_bound
from opegym_evaluators.nuisance.per_step import per_step_model
from opegym_evaluators.nuisance.support import MOST_UNCOVERED
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.premises.visits import allowed_for_cells
from opegym_evaluators.results import Finding, Score

_MOST_POINTWISE_WORK = 3e8


class Certified(Estimator):
    """Σ_t γ^t Σ_{s,a} d_t(s, a) r̂_t(s, a) in the per-step model, within two proven bounds.

    The estimator is that of Madhow, Qiao, Yin and Wang. The bounds share the error probability, and
    come from confidence sequences for each cell: docs/adaptive.md has the proofs.
    """

    name, options = "certified", ()
    premises = (Premise.NO_CONFOUNDING, Premise.OBSERVED_STATE)
    allows_learned_target = gives_bounds = on_subsample = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        require_plain_episodes(data, "The method 'certified'", pending=False)
        estimand = nuisances.estimand
        returns = estimand.returns
        if not returns.is_declared or returns.rewards.width == 0:
            raise NotApplicableError(
                "'certified' needs the range that rewards can take: pass reward_range=(low, high). "
                "'adaptive' works without it."
            )
        if not _has_horizon(estimand):
            raise NotApplicableError(
                "'certified' needs a horizon, and the log does not show how long the target's episodes "
                "can last. Pass horizon= to read_log, give the environment a time limit, or use 'adaptive'."
            )
        model, delta = per_step_model(estimand), 1 - estimand.options.level
        assumes = [f"Rewards lie in {returns.rewards}.", *returns.assumes_of_episodes]
        if not model.knows_all_states:
            assumes.append(
                "Episodes start in, and the logged actions lead to, only observations that the log shows."
            )
        if estimand.options.learned or pointwise_work(estimand) > _MOST_POINTWISE_WORK:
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

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        yield from allowed_for_cells(nuisances.estimand, score)


def _has_horizon(estimand: Estimand) -> bool:
    """Return whether a horizon is declared, or the log's own can be listed as an assumption.

    Episodes of one length may be the logger's doing. Unless they are marked as truncated or have
    one step, that length says nothing of a target that leaves the log.
    """
    data = estimand.data
    if data.horizon is None:
        return False
    truncated = data.summary.by_length[-1, 2] > 0
    if data.info.horizon is not None or truncated or data.horizon == 1:
        return True
    return per_step_model(estimand).unvisited_mass <= MOST_UNCOVERED
