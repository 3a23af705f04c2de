"""Does the hidden-state model explain the log, and does the log pin it down?"""

from collections.abc import Iterator

import numpy as np

from opegym_evaluators.checks.changing_dynamics import SAME_EVERY_STEP
from opegym_evaluators.checks.private_information import NO_OTHER_CONFOUNDER
from opegym_evaluators.fits.latent import adequacy
from opegym_evaluators.fits.latent.value import LatentValue, latent_value
from opegym_evaluators.results import Finding, Score, tested
from opegym_evaluators.sample import Question

_FEWEST_VISITS, _MOST_THIN_MASS = 20, 0.05
_FARTHEST_RIVAL = 2.5  # In standard errors.


def few_hidden_states(question: Question, score: Score) -> Iterator[Finding]:
    found = latent_value(question)
    fit = found.fit
    yield tested(
        "poor-fit",
        fit.fit_p,
        fails=fit.fit_p < adequacy.LEVEL,
        message=f"The fitted model misses how outcomes depend on {fit.worst_fitted} (p = {fit.fit_p:.2g}). "
        "Try other hidden_states=, or use 'bounds'.",
        assumes=(
            f"{fit.hidden_states} hidden states explain the observations, the rewards "
            "and the logger's actions.",
            NO_OTHER_CONFOUNDER,
            SAME_EVERY_STEP,
        ),
    )
    yield _ambiguity(found)
    thin = float(found.occupancy[fit.posterior.visits < _FEWEST_VISITS].sum())
    yield tested(
        "unvisited-cells",
        thin,
        fails=thin > _MOST_THIN_MASS,
        message=f"The target would take {thin:.2g} steps an episode with actions that the logger hardly "
        "ever took in that hidden state. Let the logger explore more.",
        diagnostics={"unvisited_mass": thin},
    )


def _ambiguity(found: LatentValue) -> Finding:
    states, symbols = found.fit.hidden_states, found.fit.family.symbols
    if symbols.gaussian and states > max(2 * symbols.observations, 4):
        message = (
            f"{states} states for {symbols.observations} observations rest on rewards being "
            "Gaussian, and may only mimic another shape. Log a better reading, or use 'bounds'."
        )
        return tested("ambiguous-fit", states, fails=True, message=message)
    gap = np.abs(found.rivals - found.value).max()
    return tested(
        "ambiguous-fit",
        gap,
        fails=gap > _FARTHEST_RIVAL * found.standard_error,
        message=f"Models that fit equally well give values from {found.rivals.min():.4g} to "
        f"{found.rivals.max():.4g}. Collect more episodes, or log a better reading of the state.",
    )
