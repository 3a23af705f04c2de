"""A training run's checkpoints: load them for `compare`, and plot what each is worth."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opegym_core.errors import OpegymError, listing
from opegym_core.policies.base import BasePolicy
from opegym_evaluators.results.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from opegym_evaluators.decisions.comparison import Comparison

_NAME = re.compile(r"(?P<run>.*)_(?P<step>[0-9]+)_steps")


def load_checkpoints(
    folder: str | os.PathLike[str],
    *,
    deterministic: bool = False,
    prefix: str | None = None,
    normalize: Any = None,
    name: str | None = None,
) -> dict[str, BasePolicy]:
    """Return the models that Stable-Baselines3's `CheckpointCallback` saved, as named policies.

    Each `PREFIX_N_steps.zip` gets the statistics in `PREFIX_vecnormalize_N_steps.pkl`, if the run
    saved those. Other files are ignored. Loading unpickles the files, so load only ones that you
    trust.

    Parameters
    ----------
    folder : path
        The callback's `save_path`.
    deterministic : bool, default False
        As for `from_sb3`. True gives the policies that `evaluate_policy` runs.
    prefix : str, optional
        The callback's `name_prefix`. It is needed only if the folder holds several runs.
    normalize : VecNormalize, path or False, optional
        Statistics for all the checkpoints in place of their own, or False for none.
    name : str, optional
        What to call the run in place of its prefix, so that two runs can be compared.

    Returns
    -------
    dict of str to policy
        The policies for `compare`, in order of training step, named like "rl_model_1000_steps".

    Examples
    --------
    >>> import tempfile
    >>> import opegym
    >>> from stable_baselines3 import A2C
    >>> from stable_baselines3.common.callbacks import CheckpointCallback
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     model = A2C("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    ...     model = model.learn(100, callback=CheckpointCallback(50, folder))
    ...     policies = opegym.load_checkpoints(folder, deterministic=True)
    >>> list(policies)
    ['rl_model_50_steps', 'rl_model_100_steps']
    """
    from opegym_agents.sb3.checkpoints import load_run

    if not isinstance(folder, str | os.PathLike):
        raise OpegymError(f"Expected the path of a folder of checkpoints; found {folder!r}.")
    path = Path(folder).expanduser()
    run = load_run(path, deterministic=deterministic, prefix=prefix, normalize=normalize)
    return {f"{name or each.prefix}_{each.step}_steps": policy for each, policy in run.items()}


def plot_checkpoints(
    comparison: "Comparison", path: str | os.PathLike[str] | None = None
) -> "Figure":
    """Plot the value of each checkpoint in a comparison against its training step.

    A supported value is a dot with a solid interval, and a doubtful one a cross with a dashed
    interval. A bound without a value is a pale bar. The logger and any other policies are level
    lines.

    Parameters
    ----------
    comparison : Comparison
        The result of `compare`. Its checkpoints are the policies with names like
        "rl_model_1000_steps", as `load_checkpoints` gives them.
    path : path, optional
        A .png, .svg or .pdf file to save the picture in.

    Returns
    -------
    matplotlib.figure.Figure
        The picture, with one curve for each run.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 1000, seed=0)
    >>> policies = {"run_100_steps": "always-0", "run_200_steps": "optimal"}
    >>> figure = opegym.plot_checkpoints(opegym.compare(log, policies))
    >>> figure.axes[0].get_xlabel()
    'training step'
    """
    from opegym import plots, training_curve
    from opegym_evaluators.decisions.comparison import Comparison

    if not isinstance(comparison, Comparison):
        raise OpegymError(f"Expected the result of compare; found {type(comparison).__name__}.")
    runs: dict[str, dict[int, Estimate]] = {}
    others = {}
    for name, estimate in comparison.estimates.items():
        if match := _NAME.fullmatch(name):
            runs.setdefault(match["run"], {})[int(match["step"])] = estimate
        else:
            others[name] = estimate
    if not runs:
        raise OpegymError(
            f"None of {listing(others)} is named like a checkpoint, such as 'rl_model_1000_steps'."
        )
    figure = training_curve.draw(runs, others, comparison.level, comparison.minimize)
    if path is not None:
        plots.save(figure, path)
    return figure
