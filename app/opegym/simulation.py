"""Learning a simulator from a log."""

from typing import TYPE_CHECKING

from opegym_core.data.log import Log

if TYPE_CHECKING:
    from opegym.simulator_env import Simulator


def fit_simulator(
    log: Log, *, pool: bool | None = None, seed: int = 0, device: str = "cpu"
) -> "Simulator":
    """Learn the simulator that the method "simulator" uses, to reuse or to act in.

    This needs the `neural` extra. It takes from seconds to a few minutes.

    Parameters
    ----------
    log : Log
        At least five episodes, whose observations are not images.
    pool : bool, optional
        Whether the dynamics are the same at every step. By default the log decides.
    seed : int, default 0
        The seed of the networks' weights and batches.
    device : str, default "cpu"
        Where PyTorch runs, such as "cuda".

    Returns
    -------
    Simulator
        A Gymnasium environment. Pass it to `evaluate`, `compare` or `report` as `fit=`, with the
        same log. Its steps pay the expected reward, and text labels are numbered in sorted order.
        Stepping it makes no checks, so it may be far off where the log is thin.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("CartPole-v1"), "uniform", 100, seed=0)
    >>> simulator = opegym.fit_simulator(log)
    >>> observation, _ = simulator.reset(seed=0)
    >>> simulator.step(1)[1]
    1.0
    >>> round(opegym.evaluate(log, [1, 0], fit=simulator).value)
    9
    """
    from opegym.simulator_env import Simulator
    from opegym_evaluators.data import Batch
    from opegym_evaluators.options import checked_options

    options = checked_options({"pool": pool, "seed": seed, "device": device})
    return Simulator(Batch(log), options.pool, options.seed, options.device)
