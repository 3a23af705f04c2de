"""The page. Text is escaped by the template, and figures are images, so labels can never run."""

import base64
import io
import os
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from opegym.reporting.observations import observations
from opegym.reporting.summary import summarise
from opegym_core.files.atomic import atomic_write
from opegym_evaluators import evaluation
from opegym_evaluators.decisions.agenda import Agenda
from opegym_evaluators.decisions.comparison import Comparison
from opegym_evaluators.decisions.groups import of_policy
from opegym_evaluators.nuisance.simulator.value import simulated_value
from opegym_evaluators.premises.drift import check_drift
from opegym_evaluators.results.estimate import Estimate
from opegym_evaluators.results.formatting import short

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report:
    """The `result`, its Matplotlib `figures` by name, and `save(path)` for the page.

    The page's recommendation comes from `comparison`, which sets even one policy beside the logger.
    """

    def __init__(self, agenda: Agenda, method: evaluation.Method, *, ranked: bool) -> None:
        self._agenda, self._estimands, self._method = agenda, agenda.estimands, method
        name, self._first = next(iter(agenda.estimands.items()))
        self.result: Estimate | Comparison
        if ranked:
            self.result = found = self.comparison
            self._estimates = {name: found.estimates[name] for name in found.ranking}
        else:
            self.result = self._estimate_of(name)
            self._estimates = {name: self.result}

    @cached_property
    def comparison(self) -> Comparison:
        """The policies beside the logger, with their gains, guardrails and groups."""
        return Comparison(self._agenda, self._method)

    def _estimate_of(self, name: str) -> Estimate:
        estimate = evaluation.evaluate(self._estimands[name], self._method).estimate
        if self._agenda.grouping is None:
            return estimate
        groups = of_policy(self.comparison.groups, name)
        return replace(estimate, by=self.comparison.by, groups=groups)

    @cached_property
    def figures(self) -> dict[str, "Figure"]:
        """Those that the log can give, of: estimates, agreement, weights, sensitivity and drift.

        A result from the simulator adds trajectories, for the best policy that it valued, and backtest.
        """
        from opegym.reporting import figures, simulator_figures

        drawn = {
            "estimates": figures.estimates(self._estimates, self._first),
            "agreement": figures.agreement(self._estimands, self._method),
            "weights": figures.weights(self._estimands),
            "sensitivity": figures.sensitivity(self._estimands),
            "drift": figures.drift(self._first),
        }
        if simulated := [name for name, e in self._estimates.items() if e.method == "simulator"]:
            found = simulated_value(self._estimands[simulated[0]])
            drawn["trajectories"] = simulator_figures.trajectories(
                found, figures.label(simulated[0])
            )
            drawn["backtest"] = simulator_figures.backtest(found.fit)
        return {name: figure for name, figure in drawn.items() if figure is not None}

    def html(self) -> str:
        import jinja2

        loader = jinja2.PackageLoader(__package__, ".")
        template = jinja2.Environment(
            loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
        ).get_template("page.html")
        assumed: dict[str, list[str]] = {}
        for name, estimate in self._estimates.items():
            for assumption in estimate.assumptions:
                assumed.setdefault(assumption, []).append(name)
        leader = self.comparison.policies[0]
        width = self.comparison.estimates[leader].interval.width
        return template.render(
            observations=observations(leader, self._estimands[leader], width),
            summary=summarise(self.comparison, self._estimands),
            comparison=self.comparison,
            ranked=isinstance(self.result, Comparison),
            estimates=self._estimates,
            assumed=assumed,
            short=short,
            images={name: _data_uri(figure) for name, figure in self.figures.items()},
            log=self._first.data.given,
            sharded=self._first.data.whole is not self._first.data,
            gamma=self._first.gamma,
            drift=check_drift(self._first.data),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        page = self.html().encode()
        with atomic_write(path) as file:
            file.write(page)

    def __repr__(self) -> str:
        return repr(self.result)


def _data_uri(figure: "Figure") -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=200, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
