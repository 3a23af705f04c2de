"""`proximal`, `proximal-history` and `decoupled`: one recursion, three choices of proxy."""

from functools import partial
from typing import Any

import numpy as np

from opegym_evaluators.data import Estimand
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.nuisance.proxies import solve
from opegym_evaluators.premises.assumptions import fixed_logger
from opegym_evaluators.premises.episodes import finished_episodes
from opegym_evaluators.premises.proxies import strong_proxy_for
from opegym_evaluators.results import Score


def estimate_by_proxy(estimand: Estimand, method: str) -> Score:
    """Return Σ_t γ^t E[w_t r_t], where w_t solves M_t w_t = m_t for the target's readings m_t.

    M_t is the logged table of readings against the proxy (Tennenholtz, Mannor and Shalit, 2020,
    Theorem 1). The influence terms come from a jackknife over blocks of episodes.
    """
    fit, payoffs, *_ = solve(estimand, method)
    returns = payoffs[..., 0] @ estimand.gamma ** np.arange(payoffs.shape[1])
    value, *left_out = np.nan_to_num(returns, nan=1e100).clip(-1e100, 1e100)
    influence = (np.mean(left_out) - np.array(left_out)) * np.sqrt(1 - 1 / len(left_out))
    diagnostics: dict[str, Any] = {"hidden_states": fit.states, "pooled": fit.design.pooled}
    if fit.reward_edges is not None:
        diagnostics["reward_distribution"] = {
            "up_to": fit.reward_edges,
            "probabilities": payoffs[0, :, 1:],
        }
    return Score(float(value), influence, diagnostics=diagnostics)


def _record(name: str, needs: str, *options: str) -> Method:
    estimator = partial(estimate_by_proxy, method=name)
    assumptions = (strong_proxy_for(name), fixed_logger, finished_episodes)
    return Method(
        name,
        estimator,
        assumptions,
        ("pool", "hidden_states", *options),
        on_shards=True,
        honours=("unit", "weight", "pending"),
        needs=needs,
        under_confounding="Yes",
    )


PROXY_METHODS = (
    _record(
        "proximal",
        "A `prior_observation`, as many readings as states, a strong proxy, "
        "and a logger that ignores the reading",
    ),
    _record(
        "proximal-history",
        "What `proximal` needs, but no `prior_observation` if steps can be pooled",
    ),
    _record(
        "decoupled",
        "An observation (z, o) in which only o reads the hidden part, and a logger that ignores o",
        "proxy",
    ),
)
