"""OFUL with linear side information, as an object that a live service can use."""

import math
import os
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, generator, numbers
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Finite, Label
from opegym_core.errors import OpegymError, unknown, whole_number
from opegym_core.policies.base import Learner
from opegym_evaluators.bandits import beliefs, kernels, offline, querying
from opegym_evaluators.bandits import state as states

_NO_DRAWS = np.zeros(0)
_PRIOR_ROUNDS = 20  # What the first guess of the noise counts for.
_FEWER = "Use fewer features or arms."


class OFUL(Learner):
    """A linear bandit learner, helped by a log that shows only the first L of its d features.

    Each of the K arms pays xᵀw plus noise in the context x. The learner takes the arm with the
    highest upper confidence bound

        xᵀŵ + α · (σ · √(2 ln(K / δ) + γ) + σ · S) · √(xᵀAx),

    where σ is the noise and S bounds the norm of w. Without a log, ŵ is the arm's ridge estimate,
    A = (σ²I + Σxxᵀ)⁻¹ and γ = ln det(I + Σxxᵀ / σ²). Least squares on the log tends to b = M w with
    M = (I, R11⁻¹R12), where R11 and R12 are the second moments of the observed features with
    themselves and with the hidden ones. These L constraints on w shrink A, and so the exploration.

    A call that raises leaves the learner as it was.

    Parameters
    ----------
    log : Log, optional
        The old log, with one step an episode.
    features : int
        The number d of features in an online context.
    arms : int or sequence of labels, optional
        The arms, or their number. They default to the log's actions.
    behavior : Policy, callable or "supplied", optional
        The old logger, which is queried to estimate R12. A function maps a context to an action or
        to probabilities. With "supplied", you pass its answers to `add_query`.
    observed : int, optional
        How many of the log's first features to use. By default all observed ones are used.
    matrices : array-like of shape (K, L, d), optional
        For `constraints="known"`, each arm's M, of any rank.
    values : array-like of shape (K, L), optional
        For `constraints="known"`, each arm's b, if it is not to come from the log.
    seed : int or numpy.random.Generator, default 0
        The seed of Thompson sampling.
    constraints : {"soft", "none", "naive", "known", "estimated"}, default "soft"
        "soft" treats b as a noisy measurement, and distrusts it as far as online data disagree.
        "none" is plain OFUL, and "naive" pins the first L weights to b, which confounding defeats.
        "known" and "estimated" impose M w = b exactly, with M from `matrices` or from queries.
    restart : bool, default False
        For "estimated", whether to forget the online data at each doubling of the rounds and to use
        the talk's own estimator of R12.
    thompson : bool, default False
        Whether to explore by sampling instead of by optimism.
    alpha, delta, norm : float, default 0.25, 0.05 and √d
        The α, δ and S of the bound. It is proven for `alpha=1`, a given `noise`, exact constraints
        and weights within `norm`.
    noise : float, optional
        The σ of the bound, for which the noise must be σ-sub-Gaussian: a Gaussian's deviation, or
        half the range of bounded rewards. By default it is estimated, which proves nothing. With
        `alpha` of 1 or more, the estimate is an upper confidence limit.

    Attributes
    ----------
    weights : ndarray of shape (K, d)
        The estimate ŵ for each arm.
    noise : float
        The standard deviation of the reward's noise, as given or as estimated so far.
    version : int
        The number of rounds learned from.

    References
    ----------
    OFUL is from Abbasi-Yadkori, Pál and Szepesvári (2011), "Improved Algorithms for Linear
    Stochastic Bandits". "known" and "estimated" are Algorithms 1 and 2 of Mannor, Tennenholtz, Shalit
    and Efroni's talk "Online Learning with A Lot of Batch Data". Soft constraints are opegym's own,
    and have no proven regret bound.

    Examples
    --------
    Arm 0 pays the first feature, and arm 1 pays the second.

    >>> import numpy as np
    >>> import opegym
    >>> learner = opegym.OFUL(features=2, arms=2, constraints="none", noise=0.1)
    >>> for context in np.random.default_rng(0).normal(size=(200, 2)):
    ...     arm = learner.choose(context)
    ...     learner.update(context, arm, reward=context[arm])
    >>> learner.weights.diagonal().round(2).tolist()
    [1.0, 1.0]
    >>> learner.choose([0.2, 0.9])
    1
    """

    def __init__(
        self,
        log: Log | None = None,
        *,
        features: int,
        arms: int | Sequence[Label] | None = None,
        behavior: Any = None,
        observed: int | None = None,
        matrices: object = None,
        values: object = None,
        seed: int | np.random.Generator | None = 0,
        constraints: str = "soft",
        **options: Unpack[states.Keywords],
    ) -> None:
        known = states.Keywords.__annotations__
        for name in options.keys() - known:
            others = ("constraints", "behavior", "observed", "matrices", "values", "floor")
            raise unknown("option", name, [*known, *others])
        settings = states.Settings(constraints, **options)
        features = whole_number("features", features)
        labels = _arm_labels(log, arms)
        limits.check_table("The learner", 2 * len(labels.labels) * features**2, _FEWER)
        if (matrices is not None) != (constraints == "known") or (
            values is not None and matrices is None
        ):
            raise OpegymError(
                "constraints='known' needs matrices=, and no other kind takes matrices= or values=."
            )
        if constraints == "estimated" and behavior is None:
            raise OpegymError(
                "constraints='estimated' needs behavior= to query. 'soft' works without."
            )
        if log is None and constraints != "none" and values is None:
            raise OpegymError(
                f"constraints={constraints!r} needs a log. Without one, use constraints='none'."
            )
        querying.check_behavior(behavior)
        fit = _fit_log(log, labels, features, observed)
        limits.check_run("The learner", _peak_bytes(fit, features, constraints), _FEWER)
        self._state = states.initial(
            settings, labels, features, fit, behavior is not None, generator(seed)
        )
        if constraints == "known":
            given = _given_constraints(matrices, values, fit, features)
            self._state.matrices, self._state.values = given
        elif constraints == "naive":
            self._estimate_constraints()
        self._attach(behavior)
        self._refit()

    def _attach(self, behavior: Any) -> None:
        state = self._state
        self._behavior = behavior
        needs_queries = state.settings.constraints in ("soft", "estimated")
        self._asks = needs_queries and behavior != querying.SUPPLIED
        self._arm_numbers = {label: arm for arm, label in enumerate(state.arms.labels)}
        self._shape = (state.features,)

    @property
    def version(self) -> int:  # type: ignore[override]
        """The number of rounds learned from."""
        return self._state.rounds

    @property
    def weights(self) -> FloatArray:
        """The estimate of each arm's weights."""
        return self._state.view("weights").copy()

    @property
    def noise(self) -> float:
        """The standard deviation of the reward's noise, as given or as estimated so far."""
        return float(self._state.tuning[0])

    def choose(self, context: Any) -> Label:
        """Return the action to take in a context.

        Parameters
        ----------
        context : array-like of shape (features,)
            All the features, with those that the log shows first.

        Returns
        -------
        label
            The arm with the highest upper confidence bound, or with the highest Thompson sample.
        """
        state, x = self._state, self._context(context)
        draws = _NO_DRAWS
        if state.settings.thompson:
            if not kernels.usable(x):  # A refused call must not advance the generator.
                raise _unusable("context", context)
            draws = state.rng.standard_normal(len(state.table))
        arm = kernels.choose(state.table, state.tuning, x, draws)
        if arm == kernels.REFUSED:
            raise _unusable("context", context)
        return state.arms.labels[arm]

    def update(self, context: Any, action: Label, reward: float) -> None:
        """Learn from one round. Now and then this also queries the old logger and refits.

        Parameters
        ----------
        context : array-like of shape (features,)
            The round's features.
        action : label
            The arm that was played.
        reward : float
            What it earned.
        """
        state, x = self._state, self._context(context)
        try:
            arm, earned = self._arm_numbers[action], float(reward)
        except (KeyError, TypeError, ValueError):
            raise OpegymError(
                f"Expected an action among {state.arms} and a number; found {action!r} and {reward!r}."
            ) from None
        checkpoint = state.copy() if state.rounds + 1 == state.next_pause else None
        if not kernels.update(state.table, x, arm, earned):
            raise _unusable("context and reward", (context, reward))
        state.waiting[state.waiting_count] = x
        self._advance(1, checkpoint)

    def add_query(self, context: Any, answer: Any) -> None:
        """Tell a learner with `behavior="supplied"` what the old logger would do in a context.

        Parameters
        ----------
        context : array-like of shape (features,)
            The features that the logger was asked about.
        answer : label or array-like of shape (arms,)
            The logger's action, or its probability of each arm.
        """
        state, x = self._state, self._context(context)
        if self._behavior != querying.SUPPLIED:
            raise OpegymError(
                f"add_query needs a learner made with behavior={querying.SUPPLIED!r}."
            )
        if not kernels.usable(x):
            raise _unusable("context", context)
        state.queries = state.queries.plus(x[None], querying.as_probabilities([answer], state.arms))

    def run(self, contexts: object, rewards: object) -> Array:
        """Return the actions taken on contexts drawn in advance, learning faster than a loop would.

        Parameters
        ----------
        contexts : array-like of shape (rounds, features)
            Each round's features.
        rewards : array-like of shape (rounds, arms)
            What every arm would earn. The learner sees only the reward of the arm that it takes.

        Returns
        -------
        ndarray of shape (rounds,)
            The actions that it took.
        """
        state = self._state
        x = numbers("contexts", contexts)
        earnings = numbers("rewards", rewards)
        if x.shape[1:] != self._shape or earnings.shape != (len(x), len(state.table)):
            raise OpegymError(
                f"Expected shapes (rounds, {state.features}) and (rounds, {len(state.table)}); "
                f"found {x.shape} and {earnings.shape}."
            )
        largest = max(np.abs(x).max(initial=0), np.abs(earnings).max(initial=0))
        if largest > kernels.LARGEST_VALUE:
            raise _unusable("contexts and rewards", largest)
        x, earnings = np.ascontiguousarray(x), np.ascontiguousarray(earnings)
        checkpoint = state.copy()
        arms = np.zeros(len(x), dtype=np.int64)
        done = 0
        while done < len(x):
            count = min(len(x) - done, state.next_pause - state.rounds)
            batch = slice(done, done + count)
            draws = state.rng.standard_normal((count, len(state.table) * state.settings.thompson))
            arms[batch] = kernels.play(state.table, state.tuning, x[batch], earnings[batch], draws)
            state.waiting[state.waiting_count : state.waiting_count + count] = x[batch]
            self._advance(count, checkpoint)
            done += count
        return np.asarray(state.arms.decode(arms))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole state atomically, without pickle. The behaviour policy is not in it.

        Parameters
        ----------
        path : str or path-like
            The file to write, in NumPy's .npz format.
        """
        states.save(self._state, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, behavior: Any = None) -> "OFUL":
        """Return a saved learner.

        Parameters
        ----------
        path : str or path-like
            A file that `save` wrote.
        behavior : Policy, callable or "supplied", optional
            The behaviour policy again, if the learner was made with one.

        Returns
        -------
        OFUL
            A learner that acts exactly as the saved one would have.
        """
        learner = cls.__new__(cls)
        learner._state = states.load(path)
        querying.check_behavior(behavior)
        if learner._state.has_behavior != (behavior is not None):
            raise OpegymError(
                "This learner was made with a behaviour policy: pass it again as behavior=."
                if behavior is None
                else "This learner was made with no behaviour policy, so leave out behavior=."
            )
        learner._attach(behavior)
        return learner

    def prepare(self, info: LogInfo, episodes: int) -> None:
        state = self._state
        if info.observation_space.width != state.features or info.action_space != state.arms:
            raise OpegymError(
                f"The learner has {state.features} features and arms of {state.arms}; the "
                f"environment has {info.observation_space} and {info.action_space}."
            )

    def act(self, observation: Any, step: int, rng: np.random.Generator) -> tuple[Any, float]:
        return self.choose(observation), math.nan if self._state.settings.thompson else 1.0

    def learn(self, observation: Any, action: Any, reward: float, ended: bool) -> None:
        self.update(observation, action, reward)

    def _context(self, context: Any) -> FloatArray:
        try:
            x = np.ascontiguousarray(context, dtype=np.float64)
        except (TypeError, ValueError):
            raise _unusable("context", context) from None
        if x.shape != self._shape:
            raise OpegymError(
                f"Expected a context of {self._shape[0]} features; found shape {x.shape}."
            )
        return x

    def _advance(self, rounds: int, checkpoint: states.State | None) -> None:
        """Count rounds that the table has taken in, and query and refit if that falls due.

        If either raises, the learner goes back to the `checkpoint`.
        """
        state = self._state
        state.rounds += rounds
        state.waiting_count += rounds
        if state.rounds < state.next_pause:
            return
        try:
            if self._asks:
                contexts = state.waiting[: state.waiting_count]
                answers = querying.ask(self._behavior, contexts, state.arms)
                state.queries = state.queries.plus(contexts, answers)
            state.waiting_count = 0
            self._refit()
        except BaseException:
            assert checkpoint is not None
            self._state = checkpoint
            raise

    def _refit(self) -> None:
        """Recompute from the sums when due, which also clears the rank-one updates' rounding."""
        state = self._state
        settings = state.settings
        # Epochs double in length, and end at rounds 1, 3, 7, 15 and so on.
        epoch_end = 2 ** (state.rounds + 1).bit_length() - 1
        new_epoch = settings.constraints == "estimated" and state.rounds == epoch_end // 2
        if new_epoch:
            self._estimate_constraints()
            if settings.restart:
                state.forgotten = state.table.copy()
        if new_epoch or state.rounds == state.next_refit:
            variance = self._noise_variance() if settings.noise is None else settings.noise**2
            remembered = state.table - state.forgotten
            gram = state.view("gram", remembered)
            response = state.view("response", remembered)
            if settings.constraints == "soft":
                state.believe(beliefs.soft(gram, response, variance, state.fit, state.queries))
            else:
                state.solutions = state.solutions or beliefs.solutions(state.matrices, state.values)
                state.believe(beliefs.hard(gram, response, variance, *state.solutions))
            noise = math.sqrt(variance)
            confidence = 2 * math.log(len(state.table) / settings.delta)
            state.tuning = np.array([noise, settings.alpha, confidence, noise * self._norm])
            state.next_refit = max(state.rounds + 1, math.ceil(1.5 * state.rounds))
        state.next_pause = min(state.next_refit, epoch_end, state.rounds + len(state.waiting))

    def _estimate_constraints(self) -> None:
        state = self._state
        regress = not state.settings.restart
        state.matrices, _ = offline.constraint_matrices(state.fit, state.queries, regress)
        state.values = offline.whitened_b(state.fit)
        state.solutions = None

    @property
    def _norm(self) -> float:
        norm = self._state.settings.norm
        return math.sqrt(self._state.features) if norm is None else norm

    def _noise_variance(self) -> float:
        """Return the variance of the online residuals, pooled with a first guess that errs high.

        A bonus that is meant to hold the weights cannot trust a few rewards that happen to be
        small. Its guess is at least the largest mean reward, and it takes χ²'s upper limit.
        """
        state = self._state
        squares = state.table[:, kernels.SQUARED_REWARDS]
        counts = state.table[:, kernels.PULLS]
        guess = state.fit.pooled_variance or float(squares.sum()) / max(state.rounds, 1) or 1.0
        overdetermined = counts > state.features
        gram = state.view("gram")[overdetermined]
        response = state.view("response")[overdetermined]
        # A slight ridge makes collinear features solvable.
        gram += 1e-10 * (gram + (gram == 0)) * np.eye(state.features)
        explained = np.vecdot(response, np.linalg.solve(gram, response[..., None])[..., 0])
        residual = np.maximum(squares[overdetermined] - explained, 0).sum()
        degrees_of_freedom = (counts[overdetermined] - state.features).sum()
        if state.settings.alpha < 1:
            return float((_PRIOR_ROUNDS * guess + residual) / (_PRIOR_ROUNDS + degrees_of_freedom))
        from scipy.special import gammaincinv

        squared_context = np.einsum("aii->", state.view("gram")) / max(state.rounds, 1)
        guess = max(guess, self._norm**2 * squared_context)
        quantile = 2 * gammaincinv(max(degrees_of_freedom, 1) / 2, state.settings.delta / 2)
        return float((_PRIOR_ROUNDS * guess + residual) / max(quantile, 1))


def _unusable(what: str, found: object) -> OpegymError:
    return OpegymError(
        f"The {what} must be finite numbers of size at most {kernels.LARGEST_VALUE:g}; found {found!r}."
    )


def _arm_labels(log: Log | None, arms: int | Sequence[Label] | None) -> Finite:
    if isinstance(arms, Sequence):
        whole_number("The number of arms", len(arms), 1, limits.LABELS)
        return Finite(sorted(arms))
    if arms is not None:
        return Finite(range(whole_number("arms", arms, 1, limits.LABELS)))
    if not isinstance(log, Log) or not isinstance(log.info.action_space, Finite):
        raise OpegymError("Give arms=, or a Log with one column of discrete actions.")
    return log.info.action_space


def _peak_bytes(fit: offline.OfflineFit, features: int, constraints: str) -> int:
    """Return about what a refit holds. Soft constraints try ten levels of distrust at once."""
    arms, observed = fit.b.shape
    covariances = (256 if constraints == "soft" else 32) * observed**2
    return int(
        arms * (240 + 40 * features * (features + 1) + 64 * observed * features + covariances)
    )


def _fit_log(
    log: Log | None, arms: Finite, features: int, observed: int | None
) -> offline.OfflineFit:
    if log is None:
        return offline.fit_offline(np.zeros((0, 0)), np.zeros(0, dtype=np.int64), np.zeros(0), arms)
    contexts = offline.contexts_of(log, with_hidden=observed is not None)
    if observed is not None:
        contexts = contexts[:, : whole_number("observed", observed, 0, contexts.shape[1])]
    if contexts.shape[1] > features:
        raise OpegymError(
            f"The log has {contexts.shape[1]} features, more than the {features} seen online."
        )
    return offline.fit_offline(contexts, offline.arms_of(log, arms), log.reward, arms)


def _given_constraints(
    matrices: object, values: object, fit: offline.OfflineFit, features: int
) -> tuple[FloatArray, FloatArray]:
    """Return the user's M and b. If b comes from the log, both are in whitened coordinates."""
    given = numbers("matrices", matrices)
    b = fit.b if values is None else numbers("values", values)
    if given.shape != (*b.shape, features) or b.shape[:-1] != fit.counts.shape:
        raise OpegymError(
            f"Expected matrices of shape ({len(fit.counts)}, L, {features}) and values of shape "
            f"({len(fit.counts)}, L), where the log gives L; found {given.shape} and {b.shape}."
        )
    if values is not None:
        return given, b
    return fit.whitening.swapaxes(-1, -2) @ fit.r11 @ given, offline.whitened_b(fit)
