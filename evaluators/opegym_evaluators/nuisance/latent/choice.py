"""Which fit to adopt, and which others the log cannot tell from it."""

from typing import NamedTuple

import numpy as np

from opegym_evaluators.data import Batch, indicator
from opegym_evaluators.nuisance.latent.adequacy import Forecasts, Misfit, misfit
from opegym_evaluators.nuisance.latent.calibration import MOST_EXCESS
from opegym_evaluators.nuisance.latent.candidates import Candidate
from opegym_evaluators.nuisance.latent.readings import View, views
from opegym_evaluators.nuisance.latent.search import Search
from opegym_evaluators.nuisance.latent.steps import Steps

_MOST_SEARCHED_STATES = 8
_MORE_STATES_FOR_A_MISFIT = 2
_NOISELESS = 0.98
_CLOSE_EVIDENCE = 5.0  # In log-evidence.


class Choice(NamedTuple):
    candidate: Candidate
    forecasts: Forecasts
    misfit: Misfit
    tried: list[Candidate]

    @property
    def is_adequate(self) -> bool:
        return not self.misfit.matters and self.candidate.excess <= MOST_EXCESS

    @property
    def mimics_places(self) -> bool:
        """Whether the states seem spent on what is observed: they ran out, or are read without noise."""
        steps, smoothed = self.forecasts.steps, self.forecasts.smoothed
        if self.candidate.structure.states >= _MOST_SEARCHED_STATES:
            return True
        reading = steps.columns["reading"]
        usual = (indicator(reading, int(reading.max()) + 1) @ smoothed).max(axis=0)
        return not steps.varies("place") and bool(usual.sum() > _NOISELESS * len(reading))

    @property
    def rivals(self) -> list[Candidate]:
        """The structures with about as much evidence, and those that fit clearly better."""
        ours = self.candidate
        close = [
            other
            for other in self.tried
            if other.structure != ours.structure
            and (abs(other.evidence - ours.evidence) < _CLOSE_EVIDENCE or _fits_better(other, ours))
        ]
        return close + self._seeing_rival()

    def _seeing_rival(self) -> list[Candidate]:
        """A blind logger can mimic one that sees the state, above all with a memory."""
        ours = self.candidate
        if ours.structure.logger_sees_state:
            return []
        remembers = ours.structure.factor("choice").extra & {"previous action", "previous reading"}

        def is_plausible(other: Candidate) -> bool:
            fits_as_well = other.likelihood[0] > ours.likelihood[0] + ours.logger_evidence
            is_as_large = other.structure.states == ours.structure.states
            return other.evidence > ours.evidence or (
                is_as_large and bool(remembers or fits_as_well)
            )

        plausible = [c for c in self.tried if c.structure.logger_sees_state and is_plausible(c)]
        return sorted(plausible, key=lambda other: -other.evidence)[:1]


def choose(data: Batch, states: int | None, logger_is_blind: bool, seed: int) -> Choice:
    """Return the best adequate fit, or else the one with most evidence for the likeliest places."""
    choices = []
    for view in views(data, seed):
        choices.append(choose_in(data, view, states, logger_is_blind, seed))
        if states or (choices[-1].is_adequate and not choices[-1].mimics_places):
            break
    adequate = [choice for choice in choices if choice.is_adequate] or choices[:1]
    # Evidence can be compared only between fits that class the rewards alike.
    classes = adequate[-1].forecasts.steps.columns["reward"]
    alike = [c for c in adequate if np.array_equal(c.forecasts.steps.columns["reward"], classes)]
    return max(alike, key=lambda choice: choice.candidate.evidence)


def choose_in(
    data: Batch, view: View, states: int | None, logger_is_blind: bool, seed: int
) -> Choice:
    """Return the best fit for one way to read the observation."""
    return _choose(Search(Steps(data, view), logger_is_blind, np.random.default_rng(seed)), states)


def _choose(search: Search, states: int | None) -> Choice:
    if states:
        return _judged(search, search.with_states(states))
    while search.best.structure.states == search.states < _MOST_SEARCHED_STATES:
        search.grow()
    states = search.best.structure.states
    likeliest = choice = _judged(search, search.with_states(states))
    # The evidence is sparing, and too few states show as patterns that the model misses.
    for more in range(states + 1, states + _MORE_STATES_FOR_A_MISFIT + 1):
        if choice.is_adequate:
            break
        candidates = search.with_states(more)
        if candidates[0] is search.best and more <= _MOST_SEARCHED_STATES:
            return _choose(search, None)  # The search had stopped on a plateau.
        choice = _judged(search, candidates)
    return choice if choice.is_adequate else likeliest


def _judged(search: Search, candidates: list[Candidate]) -> Choice:
    """A logger may remember in ways that no factor describes, and so pass for one that sees the state.

    It shows when the model that conditions on its actions forecasts the outcomes clearly better.
    """
    best = search.fitter.finished(candidates[0])
    forecasts = Forecasts(best.family, best.parameters)
    blind = next((c for c in candidates if not c.structure.logger_sees_state), None)
    if best.structure.logger_sees_state and blind and blind.structure.tied == best.structure.tied:
        given_actions = best.likelihood[0] - forecasts.likelihood["choice"]
        if blind.likelihood[0] > given_actions + max(blind.used / 2, _CLOSE_EVIDENCE):
            best = search.fitter.finished(blind)
            forecasts = Forecasts(best.family, best.parameters)
    return Choice(best, forecasts, misfit(forecasts), search.tried)


def _fits_better(larger: Candidate, ours: Candidate) -> bool:
    """By Akaike's criterion, which a needless part of a model seldom meets."""
    if larger.structure.logger_sees_state != ours.structure.logger_sees_state:
        return False
    more = larger.used - ours.used
    return bool(larger.likelihood[0] - ours.likelihood[0] > max(more, 0) + _CLOSE_EVIDENCE)
