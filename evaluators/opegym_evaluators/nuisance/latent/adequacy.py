"""Does the fitted model explain the log? The errors of its forecasts should follow nothing."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from opegym_core.arrays import Array, FloatArray, IntArray, ratio, totals, vecdot
from opegym_evaluators.data import combine, common, examples, indicator, mid_ranks
from opegym_evaluators.nuisance.features import numeric
from opegym_evaluators.nuisance.latent.family import Family
from opegym_evaluators.nuisance.latent.rewards import residuals
from opegym_evaluators.nuisance.latent.steps import UNSEEN, Steps

LEVEL = 0.005
#: A misfit that explains less of an error's variance only widens the interval.
NEGLIGIBLE_SHARE = 0.001
_LEAST_NOISE = 0.01
_CLASSES = 4  # Of a column with more values, for a test with few degrees of freedom.
_MOST_ACTIONS, _MOST_FEATURES = 8, 50


class Misfit(NamedTuple):
    """The clearest pattern: its p-value, allowing for their number, and the variance it explains."""

    p_value: float
    share: float
    pattern: str

    @property
    def matters(self) -> bool:
        return self.p_value < LEVEL and self.share > NEGLIGIBLE_SHARE


class Forecasts:
    """One lane's beliefs as each row reveals its outcomes, all by (row, state)."""

    def __init__(self, family: Family, parameters: FloatArray) -> None:
        self.family, self.steps, self._model = family, family.steps, parameters[:, 0]
        log = self.steps.log
        self.predicted, self.smoothed = np.empty((2, log.steps, family.states))
        for rows, predicted, smoothed in family.beliefs(parameters, np.arange(len(log))):
            self.predicted[rows], self.smoothed[rows] = predicted[..., 0], smoothed[..., 0]
        #: The belief just before each outcome.
        self.before: dict[str, FloatArray] = {}
        #: The log-probability of all of an outcome's values, each given all before it.
        self.likelihood: dict[str, float] = {}
        belief = self.predicted
        for factor in family.factors:
            self.before[factor.outcome] = belief
            joint = belief * family.emitted(self._model, factor.outcome, np.arange(log.steps))
            chance = joint.sum(axis=1, keepdims=True)
            belief, self.likelihood[factor.outcome] = joint / chance, float(np.log(chance).sum())
        self.filtered = belief

    def errors(self, outcome: str, scores: Array) -> FloatArray:
        """Return scores by (row, score) less their forecast. They must follow from the outcome."""
        entries = self.steps.entries(outcome, self.family.structure.factor(outcome).given)
        chances = self.family.emitted(self._model, outcome, entries.example)
        collect, context = (
            indicator(entries.context, len(entries.outcomes)),
            entries.context[entries.of_row],
        )
        expected = [
            vecdot(
                (collect @ (chances * score[entries.example, None]))[context], self.before[outcome]
            )
            for score in scores.T
        ]
        return np.asarray(
            (scores - np.column_stack(expected)) * (entries.of_row != UNSEEN)[:, None]
        )


def misfit(forecasts: Forecasts) -> Misfit:
    return clearest(list(_patterns(forecasts)))


def clearest(patterns: list[Misfit]) -> Misfit:
    adjusted = [
        found._replace(p_value=min(1.0, found.p_value * len(patterns))) for found in patterns
    ]
    nothing = Misfit(1.0, 0.0, "nothing")
    return min(adjusted, key=lambda found: (not found.matters, found.p_value), default=nothing)


def _patterns(forecasts: Forecasts) -> Iterator[Misfit]:
    steps, columns = forecasts.steps, forecasts.steps.columns
    past = groupings(steps)
    reading, action = coarse(columns["reading"]), common(columns["action"], _MOST_ACTIONS)
    present = {
        "the reading": combine(reading, action),
        "the propensity": common(columns["choice"], 4 * _MOST_ACTIONS),
        "the actions in a row": combine(action, steps.earlier(action)),
        "the reward before": combine(
            action, steps.earlier(combine(action, coarse(columns["reward"])))
        ),
    }
    yield from follows(forecasts.filtered[:, 1:] - forecasts.predicted[:, 1:], past)
    for outcome in forecasts.before:
        values = columns[outcome]
        if outcome in ("reward", "ending"):
            if _is_regressed(forecasts.family, outcome):
                continue
            errors = forecasts.errors(outcome, values[:, None])
            yield from follows(errors, past | present, float(values.var()))
        elif outcome == "place":
            yield from follows(forecasts.errors(outcome, _place_scores(steps)), past)
        else:
            classes = reading if outcome == "reading" else common(columns["action"], _CLASSES)
            indicators = classes[:, None] == np.arange(1, classes.max() + 1)
            yield from follows(forecasts.errors(outcome, indicators), past, float(indicators.var()))
    if steps.varies("place"):
        yield from follows(reward_errors(forecasts), past | present, 1.0)
    if not steps.data.discrete:
        yield from follows(outcome_errors(forecasts), _by_features(steps), 1.0)


def outcome_errors(forecasts: Forecasts) -> FloatArray:
    """Return each row's errors on the reward, the ending and the next state, on a scale of 1."""
    has_past = (forecasts.steps.log.step > 0)[:, None]
    news = (forecasts.filtered - forecasts.predicted)[:, 1:] * has_past
    return np.hstack([reward_errors(forecasts), np.roll(news, -1, axis=0)])


def _by_features(steps: Steps) -> dict[str, IntArray]:
    """The reading keeps only part of the features, so outcomes must not follow the rest."""
    features, action = numeric(steps.data), common(steps.columns["action"], _CLASSES)
    return {
        f"the feature {name}": combine(action, coarse(combine(features[name].to_numpy())))
        for name in features.columns[:_MOST_FEATURES]
    }


def _is_regressed(family: Family, outcome: str) -> bool:
    if outcome == "ending":
        return family.regresses_endings
    return family.steps.varies("place") and not family.structure.factor("reward").hidden


def _place_scores(steps: Steps) -> FloatArray:
    """Return each row's place as its mean reward, and as whether it is among the commonest."""
    place = steps.columns["place"]
    mean_reward = totals(place, steps.log.reward, 0) / np.bincount(place)
    return np.column_stack(
        [mean_reward[place], common(place, _CLASSES)[:, None] == np.arange(_CLASSES - 1)]
    )


def reward_errors(forecasts: Forecasts) -> FloatArray:
    """Thin cells have one class of reward, so look at the rewards themselves, standardised."""
    steps = forecasts.steps
    cell = steps.contexts(forecasts.family.structure.factor("reward").given)
    belief, outcomes = forecasts.before.get("reward", forecasts.filtered), [steps.log.reward]
    if forecasts.family.regresses_endings:
        ending = steps.columns["ending"]
        hazard = ratio(totals(cell, ending == 1, 0), totals(cell, ending != UNSEEN, 0))
        outcomes.append(np.where(ending == UNSEEN, hazard[cell], ending))
    action = steps.columns["action"][examples(cell)]
    return np.column_stack([residuals(x / (x.std() or 1), belief, cell, action) for x in outcomes])


def groupings(steps: Steps) -> dict[str, IntArray]:
    """Return ways to group the rows by their past."""
    columns = steps.columns
    seen = combine(coarse(columns["reading"]), common(columns["action"], _CLASSES))
    return {
        "the step": columns["step"],
        "the step before": steps.earlier(combine(seen, coarse(columns["reward"]))),
        "the two steps before": combine(
            steps.earlier(common(seen, 6)), steps.earlier(common(seen, 6), 2)
        ),
        "the order of the episodes": steps.log.episode * _CLASSES // len(steps.log),
    }


def follows(
    errors: FloatArray, groups: Mapping[str, IntArray], variance: float = 0.0
) -> Iterator[Misfit]:
    """Test whether each column of errors has mean 0 in every group. `variance` is the outcome's."""
    squared = errors * errors
    # A forecast that is all but exact leaves only rounding, of which any share is harmless.
    total = np.maximum(squared.sum(axis=0), _LEAST_NOISE * variance * len(errors))
    # A group that lacks the rare, large errors would otherwise seem to have no noise.
    unseen = ratio(vecdot(squared.T, squared.T), squared.sum(axis=0)) + 1e-6
    for name, group in groups.items():
        collect, sizes = indicator(group, int(group.max()) + 1), np.bincount(group)[:, None]
        sums, squares = collect @ errors, collect @ squared
        statistics, expected = sums**2 / (squares + unseen), squares / (squares + unseen)
        p_values = chdtrc(np.maximum(expected.sum(axis=0), 1), statistics.sum(axis=0))
        explained = ((statistics - expected) * ratio(squares + unseen, sizes)).sum(axis=0)
        for p_value, share in zip(p_values, ratio(explained, total), strict=True):
            yield Misfit(float(p_value), float(share), name)


def coarse(column: IntArray) -> IntArray:
    """Merge neighbouring values into a few classes."""
    if column.max() < _CLASSES:
        return column
    return combine((mid_ranks(column, np.zeros_like(column)) * _CLASSES).astype(np.int64))
