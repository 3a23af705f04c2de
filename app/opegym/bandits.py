"""`run_oful`: resolves names and sizes, then hands over to the bandit learner."""

from collections.abc import Callable, Iterable
from typing import Any, Unpack

import gymnasium as gym

from opegym import api
from opegym_agents.stepping import environment_seed
from opegym_core import limits
from opegym_core.arrays import generator
from opegym_core.data.log import Log
from opegym_core.data.spaces import Finite
from opegym_core.errors import OpegymError, whole_number
from opegym_envs import describe
from opegym_evaluators.bandits import querying
from opegym_evaluators.bandits.learner import OFUL
from opegym_evaluators.bandits.running import BanditRun, Replay, run_online
from opegym_evaluators.bandits.state import Keywords


class _RunKeywords(Keywords, total=False):
    observed: int | None
    matrices: object
    values: object
    floor: float | None


def run_oful(
    log: Log | None,
    online: gym.Env[Any, Any] | Log,
    *,
    rounds: int | None,
    constraints: str = "soft",
    behavior: Any = None,
    seed: int = 0,
    **options: Unpack[_RunKeywords],
) -> BanditRun:
    """Return a run of a linear bandit learner, helped by a log of only the first features.

    Parameters
    ----------
    log : Log or None
        The old log, with one step an episode. Use None with `constraints="none"`.
    online : gymnasium.Env or Log
        A bandit environment, or a log with all features and propensities to replay by rejection
        sampling.
    rounds : int or None
        The number of rounds. In replay, None goes on until the log runs out.
    constraints : {"soft", "none", "naive", "known", "estimated"}, default "soft"
        How the old log constrains the weights, as for `OFUL`.
    behavior : str, Policy or callable, optional
        The old logger, if it can be queried. It may be the name of one of the environment's
        policies. In replay, "logged" takes queries from the replayed log itself.
    seed : int, default 0
        The seed of the learner, and of the environment or the replay.
    **options
        The other keywords of `OFUL`. Replay also takes `floor`, the logger's least probability of
        any arm in any context, which defaults to the least logged propensity.

    Returns
    -------
    BanditRun
        It has each round's `rewards` and `actions`, and the `learner` as it ended. A simulator adds
        the cumulative `regret`, and replay adds about how many `supported_rounds` the log can give.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env = gym.make("Confounded-Bandit-v0")
    >>> log = opegym.collect(env, "behavior", 20_000, seed=0)
    >>> helped = opegym.run_oful(log, env, rounds=1000, behavior="behavior")
    >>> plain = opegym.run_oful(None, env, rounds=1000, constraints="none")
    >>> bool(helped.regret[-1] < plain.regret[-1])
    True
    """
    given = {"constraints": constraints, "behavior": behavior, **options}
    return run_tracked(log, online, rounds, seed, given, track=iter)


def run_tracked(
    log: Log | None,
    online: gym.Env[Any, Any] | Log,
    rounds: int | None,
    seed: int,
    options: dict[str, Any],
    track: Callable[[range], Iterable[int]],
) -> BanditRun:
    """Return what `run_oful` does. `track` wraps an environment's rounds, as a progress bar would."""
    rng = generator(seed)
    behavior = options.pop("behavior", None)
    if not isinstance(online, gym.Env | Log):
        raise OpegymError(f"online must be one Gymnasium environment or a Log; found {online!r}.")
    if rounds is not None or not isinstance(online, Log):
        rounds = whole_number("rounds", rounds, 1, limits.ROUNDS)
    info = online.info if isinstance(online, Log) else describe.log_info(online)
    arms = info.action_space
    if not isinstance(arms, Finite):
        raise OpegymError(f"A bandit needs discrete arms; found {arms}.")

    def new_learner(features: int, behavior: Any) -> OFUL:
        return OFUL(
            log, features=features, arms=arms.labels, behavior=behavior, seed=rng, **options
        )

    if isinstance(online, Log):
        queries_from_log = isinstance(behavior, str) and behavior == "logged"
        replay = Replay(online, options.pop("floor", None), queries_from_log)
        if isinstance(behavior, str):
            behavior = querying.SUPPLIED if queries_from_log else api.named_policy(info, behavior)
        learner = new_learner(replay.contexts.shape[1], behavior)
        return replay.run(learner, arms, rounds, rng)
    if info.observation_space.counts is not None:
        raise OpegymError(
            f"A linear bandit needs a vector of features; found {info.observation_space}."
        )
    if isinstance(behavior, str):
        behavior = describe.named_policy(online, behavior)
    learner = new_learner(info.observation_space.width, behavior)
    return run_online(learner, online, track(range(rounds or 0)), environment_seed(rng))
