"""The page. Text is escaped by the template, and figures are images, so labels can never run."""

import base64
import io
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Unpack

import jinja2
from matplotlib.figure import Figure

from opegym import api
from opegym.plots import label
from opegym.reporting import figures, simulator_figures
from opegym.reporting.balance import balance
from opegym.reporting.observations import observations
from opegym.reporting.summary import Summary
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.files.atomic import atomic_write
from opegym_core.files.shards import ShardedLog
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_evaluators import evaluation
from opegym_evaluators.data.history import recalling
from opegym_evaluators.decisions.agenda import Agenda
from opegym_evaluators.decisions.comparison import Comparison
from opegym_evaluators.decisions.groups import of_policy
from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.estimators.simulator import Simulated
from opegym_evaluators.improve.cross_validation import scored_alike
from opegym_evaluators.improve.result import Improvement
from opegym_evaluators.nuisance.simulator.value import simulated_value
from opegym_evaluators.options import Keywords, MethodName
from opegym_evaluators.premises.drift import check_drift
from opegym_evaluators.results.estimate import Estimate
from opegym_evaluators.results.formatting import short


class Report:
    """The `result`, its Matplotlib `figures` by name, and `save(path)` for the page.

    The page's recommendation comes from `comparison`, which sets even one policy beside the baseline.
    """

    def __init__(
        self,
        agenda: Agenda,
        method: evaluation.Method,
        *,
        ranked: bool,
        budgeted: Improvement | None = None,
        baseline: object = None,
        learned: Mapping[str, LearnedPolicy],
    ) -> None:
        self._learned = learned
        self._agenda, self._method, self._budgeted = agenda, method, budgeted
        is_label = isinstance(baseline, str | int | float)
        self._baseline = f"“{baseline}”" if is_label else "the baseline that was given"
        name, self._first = next(iter(agenda.estimands.items()))
        self.result: Estimate | Comparison
        if ranked:
            self.result = found = self.comparison
            self._estimates = {name: found.estimates[name] for name in found.ranking}
        else:
            self.result = evaluation.evaluate(self._first, method).estimate
            if agenda.grouping is not None:
                groups = of_policy(self.comparison.groups, name)
                self.result = replace(self.result, by=self.comparison.by, groups=groups)
            self._estimates = {name: self.result}
        self._results = {x: evaluation.evaluate(y, method) for x, y in agenda.estimands.items()}

    @cached_property
    def comparison(self) -> Comparison:
        """The policies beside the baseline, with their gains, guardrails and groups."""
        return Comparison(self._agenda, self._method)

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """Those that the log can give, of: estimates, agreement, weights, sensitivity and drift.

        A result from the simulator adds trajectories, for the best policy that it valued, and backtest.
        A result of `improve` with a budget adds budget.
        """
        estimands, data = self._agenda.estimands, self._first.data
        of_rows = {
            "weights": figures.weights({name: self._results[name] for name in estimands}),
            "sensitivity": figures.sensitivity(estimands),
            "drift": figures.drift(self._first),
        }
        for name in self._estimates:
            if name in estimands and isinstance(self._results[name].method, Simulated):
                found = simulated_value(recalling(estimands[name], self._results[name].history))
                of_rows["trajectories"] = simulator_figures.trajectories(found, f" {label(name)}")
                of_rows["backtest"] = simulator_figures.backtest(found.fit)
                break
        if self._budgeted is not None:
            of_rows["budget"] = figures.budget(self._budgeted)
        drawn = {name: figure for name, figure in of_rows.items() if figure is not None}
        if data.episodes < data.whole.episodes:
            source = f"From a random {data.episodes:,} of {data.whole.episodes:,} episodes"
            for figure in drawn.values():
                figure.suptitle(source, fontsize=10)
        return {
            "estimates": figures.estimates(self._estimates, self._first),
            "agreement": figures.agreement(self._results),
            **drawn,
        }

    def html(self) -> str:
        """Return the page, which needs no other file."""
        loader = jinja2.PackageLoader(__package__, ".")
        pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        assumed: dict[str, list[str]] = {}
        for name, result in self._estimates.items():
            for assumption in result.assumptions:
                assumed.setdefault(assumption, []).append(name)
        leader = self.comparison.policies[0]
        width = self.comparison.estimates[leader].interval.width
        balances = {
            name: balance(
                self._agenda.estimands[name],
                self._results[name].estimate.diagnostics.get("unused_confounders", ()),
            )
            for name in self.comparison.policies[: figures.MOST_LINES]
        }
        summary = Summary(self.comparison, self._results)
        return pages.get_template("page.html").render(
            learned=self._learned.get(summary.policy),
            observations=observations(leader, self._agenda.estimands[leader], width),
            balances={name: table for name, table in balances.items() if table},
            summary=summary,
            comparison=self.comparison,
            baseline=self._baseline,
            ranked=isinstance(self.result, Comparison),
            estimates=self._estimates,
            assumed=assumed,
            short=short,
            images={name: _data_uri(figure) for name, figure in self.figures.items()},
            log=self._first.data.whole,
            gamma=self._first.gamma,
            drift=check_drift(self._first.data),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        page = self.html().encode()
        with atomic_write(path) as file:
            file.write(page)

    def __repr__(self) -> str:
        return repr(self.result)


def _data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=200, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def report(
    log: Log | ShardedLog,
    policy: object = None,
    *,
    policies: Mapping[str, object] | None = None,
    name: str | None = None,
    baseline: object = None,
    method: MethodName | Estimator = "auto",
    gamma: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    minimize: bool = False,
    outcome: str | None = None,
    guardrails: Mapping[str, tuple[str, float]] | None = None,
    by: str | None = None,
    **options: Unpack[Keywords],
) -> Report:
    """Return the evaluation of one policy, or a comparison of several, as a page with figures.

    Parameters
    ----------
    log : Log or ShardedLog
        The episodes.
    policy : policy, optional
        One target, in any form that `evaluate` takes. A result of `improve` stands for its policy,
        and adds its curve of gain against budget. Give it the options that `improve` had.
    policies : dict of str to policy, optional
        Named targets to compare. Give either this or `policy`.
    name : str, optional
        What the page calls `policy`.
    baseline, method, gamma, level, seed, minimize, outcome, guardrails, by, **options
        These are as for `compare`.

    Returns
    -------
    Report
        Its `result` is that of `evaluate` or `compare`, `figures` holds Matplotlib figures by name,
        and `save(path)` writes the HTML page. The page opens with a recommendation in plain words,
        which `comparison` backs: that of the policies with the baseline, even if there is one.

    Examples
    --------
    >>> import tempfile
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 2000, seed=0)
    >>> page = opegym.report(log, "optimal")
    >>> print(page.result.verdict)
    supported
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     page.save(f"{folder}/report.html")
    """
    if (policy is None) == (policies is None):
        raise OpegymError("Give either one policy or a dict of policies=.")
    unnamed = "the learned policy" if isinstance(policy, Improvement) else "the target policy"
    name = name or (policy if isinstance(policy, str) else unnamed)
    name = "the target 'logger'" if name == "logger" else name  # That is the log's own policy.
    targets = {name: policy} if policies is None else api.named(policies)
    budgeted = next((x for x in targets.values() if isinstance(x, Improvement) and x.curve), None)
    targets = {key: x.policy if isinstance(x, Improvement) else x for key, x in targets.items()}
    given = dict(options, gamma=gamma, level=level, seed=seed, minimize=minimize)
    agenda = api.agenda(log, targets, given, outcome, guardrails, by, baseline, method)
    first = next(iter(agenda.estimands.values()))
    agenda = replace(agenda, baseline=scored_alike(agenda.baseline, first))
    learned = {key: x for key, x in targets.items() if isinstance(x, LearnedPolicy)}
    return Report(
        agenda,
        method,
        ranked=policies is not None,
        budgeted=budgeted,
        baseline=baseline,
        learned=learned,
    )
