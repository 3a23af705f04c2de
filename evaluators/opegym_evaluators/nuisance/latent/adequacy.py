"""Does the fitted model explain the log? The residuals of its predictions should follow nothing."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from scipy import sparse
from scipy.special import chdtrc

from opegym_core.arrays import Array, FloatArray, IntArray, ratio, totals
from opegym_evaluators.data import CLASSES, Batch, combine, common
from opegym_evaluators.data.correlation import Correlation, clearest
from opegym_evaluators.nuisance.features import cells_of, numeric, observed_columns
from opegym_evaluators.nuisance.latent.counts import coarse, is_plain_sample, sums
from opegym_evaluators.nuisance.latent.family import Family
from opegym_evaluators.nuisance.latent.rewards import regressed
from opegym_evaluators.nuisance.latent.steps import UNSEEN, Steps

LEVEL = 0.005
#: A misfit that explains less of a residual's variance only widens the interval.
_NEGLIGIBLE_SHARE = 0.001
_LEAST_NOISE = 0.01
_MOST_ACTIONS, _MOST_FEATURES, _MOST_LABELS = 8, 50, 2000


class _Misfit(Correlation):
    """A pattern in residuals. Its `signal` names it, and its `size` squared is the variance it explains."""

    @property
    def matters(self) -> bool:
        return self.p_value < LEVEL and self.size**2 > _NEGLIGIBLE_SHARE


class Predictions:
    """One model's beliefs as each row reveals its outcomes, all by (row, state)."""

    def __init__(self, family: Family, model: FloatArray) -> None:
        self.family, self.steps, self._model = family, family.steps, model
        belief, self.smoothed = family.beliefs(model[:, None], family.sweeps())[..., 0]
        #: The belief just before each outcome.
        self.before: dict[str, FloatArray] = {}
        #: The log-probability of all of an outcome's values, each given all before it.
        self.likelihood: dict[str, float] = {}
        predicted, weights = belief, self.steps.weights[self.steps.log.episode]
        for factor in family.factors:
            self.before[factor.outcome] = belief
            joint = belief * family.emitted(model, factor.outcome, slice(None))
            chance = joint.sum(axis=1)
            belief, self.likelihood[factor.outcome] = (
                joint / chance[:, None],
                weights @ np.log(chance),
            )
        self.filtered = belief
        #: How far each row moves the belief in each state but the first.
        self.innovations = (belief - predicted)[:, 1:]

    def residuals(self, outcome: str, scores: Array) -> FloatArray:
        """Return scores by (row, score) less their prediction. They must follow from the outcome."""
        entries = self.steps.entries(outcome, self.family.structure.factor(outcome).given)
        chances = self.family.emitted(self._model, outcome, entries.example)
        means = sums(entries.context, scores[entries.example, :, None] * chances[:, None])
        expected = np.vecdot(means[entries.context[entries.of_row]], self.before[outcome][:, None])
        return np.asarray((scores - expected) * (entries.of_row != UNSEEN)[:, None])

    def reward_residuals(self) -> FloatArray:
        """Return the standardised residuals of the rewards themselves, since a thin cell has one class."""
        steps, ending = self.steps, self.steps.columns["ending"]
        cell = steps.contexts(self.family.structure.factor("reward").given)
        belief, residuals = self.before.get("reward", self.filtered), []
        outcomes = [(steps.log.reward, steps.arrived), (1.0 * (ending == 1), ending != UNSEEN)]
        for outcome, seen in outcomes[: 1 + self.family.regresses_endings]:
            means = regressed(steps, outcome, belief, cell, steps.row_weights * seen)
            residuals.append(
                (outcome - np.vecdot(means[cell], belief)) * seen / (outcome.std() or 1)
            )
        return np.column_stack(residuals)

    def outcome_residuals(self) -> FloatArray:
        """Return each row's residuals of the reward, the ending and the next state, on a scale of 1."""
        later = self.innovations * (self.steps.log.step > 0)[:, None]
        return np.hstack([self.reward_residuals(), np.roll(later, -1, axis=0)])

    def observed_residuals(self) -> FloatArray:
        """Return the residuals of each observed state's mean reward, and of its being a common one."""
        values = self.steps.columns["observed"]
        mean_reward = totals(values, self.steps.log.reward, 0) / np.bincount(values)
        commonest = common(values, CLASSES)[:, None] == np.arange(CLASSES - 1)
        return self.residuals("observed", np.column_stack([mean_reward[values], commonest]))

    def errors(self) -> FloatArray:
        """Return the `outcome_residuals`, and that of the next observed state's mean reward."""
        if "observed" not in self.before:
            return self.outcome_residuals()
        later = self.observed_residuals()[:, 0] * (self.steps.log.step > 0)
        following = np.roll(later, -1) / (self.steps.reward_deviation or 1)
        return np.column_stack([self.outcome_residuals(), following])


def misfit(predictions: Predictions) -> Correlation:
    """Return the clearest pattern that the model misses."""
    return pattern_in(predictions.steps.data, _patterns(predictions))


#: Residuals by (row, column), the ways to group them by name, and the variance of their outcome.
Pattern = tuple[FloatArray, Mapping[str, IntArray], float]


def _patterns(predictions: Predictions) -> Iterator[Pattern]:
    steps, family, columns = predictions.steps, predictions.family, predictions.steps.columns
    past = groupings(steps)
    emission, action = coarse(columns["emission"]), common(columns["action"], _MOST_ACTIONS)
    paid = combine(action, coarse(columns["reward"]))
    present = {
        "the reading": combine(emission, action),
        "the propensity": common(columns["choice"], 4 * _MOST_ACTIONS),
        "the actions in a row": combine(action, steps.earlier(action)),
        "the reward before": combine(action, steps.earlier(paid)),
    }
    is_regressed = {
        "reward": steps.varies("observed") and not family.structure.factor("reward").hidden,
        "ending": family.regresses_endings,
    }
    yield predictions.innovations, past, 0.0
    for outcome in predictions.before:
        values = columns[outcome]
        if outcome == "observed":
            yield predictions.observed_residuals(), past, 0.0
        elif outcome in ("emission", "choice"):
            classes = emission if outcome == "emission" else common(columns["action"], CLASSES)
            scores = classes[:, None] == np.arange(1, classes.max() + 1)
            yield predictions.residuals(outcome, scores), past, float(scores.var())
        elif not is_regressed[outcome]:
            yield (
                predictions.residuals(outcome, values[:, None]),
                past | present,
                float(values.var()),
            )
    if steps.varies("observed"):
        yield predictions.reward_residuals(), past | present, 1.0
    if not steps.data.discrete:  # The emission keeps only some of what the features tell.
        features, action = numeric(steps.data), common(columns["action"], CLASSES)
        by_feature = {
            f"the feature {name}": combine(action, coarse(combine(features[name].to_numpy())))
            for name in features.columns[:_MOST_FEATURES]
        }
        yield predictions.outcome_residuals(), by_feature, 1.0
    # The classes above would blur a column of many labels.
    by_label = {
        f"the column {name}": common(cells_of(values, labels=True), _MOST_LABELS)
        for name, (space, values) in observed_columns(steps.log).items()
        if space.counts is not None and values.max() >= _MOST_FEATURES
    }
    if by_label:
        yield predictions.reward_residuals(), by_label, 1.0


def groupings(steps: Steps) -> dict[str, IntArray]:
    """Return ways to group the rows by their past."""
    columns = steps.columns
    seen = combine(coarse(columns["emission"]), common(columns["action"], CLASSES))
    return {
        "the step": columns["step"],
        "the step before": steps.earlier(combine(seen, coarse(columns["reward"]))),
        "the two steps before": combine(*(steps.earlier(common(seen, 6), n) for n in (1, 2))),
        "the order of the episodes": steps.log.episode * CLASSES // len(steps.log),
    }


def pattern_in(data: Batch, patterns: Iterable[Pattern]) -> Correlation:
    """Return the clearest sign that a column of residuals lacks the mean 0 in some group."""
    return clearest(test for pattern in patterns for test in _tests(data, *pattern))


def _tests(
    data: Batch, residuals: FloatArray, groups: Mapping[str, IntArray], variance: float
) -> Iterator[Correlation]:
    """Yield a χ² test for each column and grouping.

    The model's residuals are uncorrelated in a plain sample. Repeated people, and weights that follow
    the outcomes, correlate them. Then their covariance is measured by cluster, and the statistic
    matched to a scaled χ² (Rao and Scott, 1981).
    """
    weights, is_plain = data.weights[data.log.episode], is_plain_sample(data)
    cluster = data.clusters.of_episodes[data.log.episode]
    for residual in residuals.T:
        weighted = weights * residual
        squared = weighted**2
        # A prediction that is all but exact leaves only rounding, of which any share is harmless.
        total = max(weighted @ residual, _LEAST_NOISE * variance * weights.sum())
        for name, group in groups.items():
            squares, terms, scale = totals(group, squared, 0), squared, 1.0
            if not is_plain:
                by_cluster = sparse.csr_array((weighted, (cluster, group)))
                covariance, terms = (by_cluster.T @ by_cluster).toarray(), by_cluster.data**2
                squares = np.maximum(squares, covariance.diagonal())
            # A group that lacks the rare, large terms would otherwise seem to have no noise.
            unseen = ratio(terms @ terms, terms.sum()) + 1e-6
            if not is_plain:
                correlations = covariance**2 / np.outer(squares + unseen, squares + unseen)
                scale = max(float(ratio(correlations.sum(), correlations.trace())), 1)
            squared_sums = totals(group, weighted, 0) ** 2
            freedom = max((squares / (squares + unseen)).sum() / scale, 1)
            p_value = chdtrc(freedom, (squared_sums / (squares + unseen)).sum() / scale)
            explained = ratio(squared_sums - squares, totals(group, weights, 0)).sum()
            share = max(float(ratio(explained, total)), 0)
            yield _Misfit(float(p_value), share**0.5, strength=share, signal=name)
