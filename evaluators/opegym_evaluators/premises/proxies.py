"""Does the proxy tell the hidden states apart?"""

from collections.abc import Iterator

from opegym_evaluators.data import LEVEL, STRICT, Estimand, combine, places
from opegym_evaluators.nuisance.latent.fit import fit_latent
from opegym_evaluators.nuisance.latent.readings import View
from opegym_evaluators.nuisance.latent.search import SIGNS_OF_A_STATE, Search
from opegym_evaluators.nuisance.proxies import ProxyFit, Variant, solve
from opegym_evaluators.options import Options
from opegym_evaluators.premises.drift import changing_dynamics
from opegym_evaluators.premises.private_information import NO_OTHER_CONFOUNDER
from opegym_evaluators.results import Finding, assumed, tested

_MOST_UNREACHED = 0.1
_STRONG_STATISTIC = 10  # As with weak instruments, intervals fail well before the rank test does.


def strong_proxy(estimand: Estimand, variant: Variant) -> Iterator[Finding]:
    """Yield the checks that a few hidden states explain the log, and that the proxy tells them apart."""
    fit, _, rank_test_p, strength, unreached = solve(estimand, variant)
    if fit.design.pooled:
        advice = "Log a prior reading, and use pool=False."
        yield changing_dynamics(fit.steps_p, fit.steps_differ, advice)
    yield tested(
        "too-few-states",
        fit.misfit_p,
        fails=fit.misfit_p < STRICT,
        message=f"{fit.states} hidden states cannot explain how the past predicts the future. "
        "Try 'latent'.",
        assumes=(
            f"There are {fit.states} hidden states, and the reading depends on nothing "
            "but the present one.",
            "The logger acted on the hidden state, never on the reading or on earlier steps.",
            NO_OTHER_CONFOUNDER,
        ),
    )
    yield tested(
        "too-few-states",
        unreached,
        fails=unreached > _MOST_UNREACHED,
        message="The first observations are no mixture of the hidden states that later steps "
        "show. Try 'latent'.",
    )
    yield from _agrees_with_a_latent_fit(estimand, fit)
    singular = variant.needs_full_rank and rank_test_p > LEVEL
    yield tested(
        "weak-proxy",
        strength,
        fails=rank_test_p > LEVEL or strength < _STRONG_STATISTIC,
        message=f"The proxy barely tells {fit.states} hidden states apart (rank test p = "
        f"{rank_test_p:.2g}, strength {strength:.2g} where {_STRONG_STATISTIC} is needed), so the "
        "matrices are nearly singular. Try 'latent', or collect many more episodes.",
        diagnostics={"rank_test_p": rank_test_p, "proxy_strength": strength},
        assumes=estimand.returns.assumes if singular or estimand.data.horizon is None else (),
        bound=estimand.returns.possible if singular else None,
    )


def _agrees_with_a_latent_fit(estimand: Estimand, proxies: ProxyFit) -> Iterator[Finding]:
    """Yield the checks that need a fitted hidden-state model.

    Only that can tell the emission's sway on the logger from the state's, and see states that no
    emission tells apart.
    """
    data, design, seed = estimand.data, proxies.design, Options.seed
    if data.longest < 3:
        yield assumed(
            "logger-follows-reading", "Episodes this short cannot show what the logger saw."
        )
        return
    knowns = int(design.known.max()) + 1
    if knowns > 1:
        state = places(data.numbering.index, data.glimpse.numbering.index)[data.glimpse.cells.state]
        view = View(combine(design.known[state]), combine(design.emission[state]))
        fit = Search(data.glimpse, view, False, seed).choose(proxies.states).candidate
    else:
        fit = fit_latent(data.glimpse, None, seed).choice.candidate
    yield tested(
        "logger-follows-reading",
        None,
        fails=not fit.structure.factor("choice").extra.isdisjoint(SIGNS_OF_A_STATE),
        message="The logger acted on the reading or on the step before, which this method rules out. "
        "Use 'latent'.",
    )
    observed = int(fit.family.steps.columns["observed"].max()) + 1
    yield tested(
        "too-few-states",
        None,
        fails=observed > 1 and observed * fit.structure.states > knowns * proxies.states,
        message="The log has a hidden part that the observation does not read. Use 'latent'.",
    )
