"""Stable-Baselines3 models as policies: one, or all of a training run's checkpoints.

PyTorch is optional, so it is imported only when one of these is called.
"""

import os
from pathlib import Path
from typing import Any

from opegym_core.errors import OpegymError, flag
from opegym_core.policies.base import BasePolicy


def from_sb3(
    model: Any, *, deterministic: bool = False, normalize: Any = None, trust: bool = False
) -> BasePolicy:
    """Return a Stable-Baselines3 model as a policy.

    `evaluate` and `collect` also take a model as it is, so this is needed only for its options.
    Loading a file runs no code from it, unless you pass `trust`.

    Parameters
    ----------
    model : Stable-Baselines3 model or path
        The model, or the file that it was saved to.
    deterministic : bool, default False
        By default the policy acts as `model.predict` does, so a DQN keeps exploring. True gives
        another policy, the one that `evaluate_policy` runs.
    normalize : VecNormalize, path or False, optional
        The statistics that the model was trained under, if the model no longer has them. False
        says that it was trained on raw observations.
    trust : bool, default False
        Whether the files' code may run. Only a model with classes of your own, such as a custom
        policy or features extractor, needs that.

    Returns
    -------
    policy
        A target for `evaluate`, or a logger for `collect`.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> from stable_baselines3 import PPO
    >>> env = gym.make("CartPole-v1")
    >>> model = PPO("MlpPolicy", env, seed=0, device="cpu")
    >>> greedy = opegym.from_sb3(model, deterministic=True)
    >>> set(opegym.collect(env, greedy, 3, seed=0).propensity.tolist())
    {1.0}
    """
    from opegym_agents.sb3.frozen import freeze

    trust = flag("trust", trust)
    return freeze(model, deterministic=deterministic, normalize=normalize, trust=trust)


def load_checkpoints(
    folder: str | os.PathLike[str],
    *,
    deterministic: bool = False,
    prefix: str | None = None,
    normalize: Any = None,
    name: str | None = None,
    trust: bool = False,
) -> dict[str, BasePolicy]:
    """Return the models that Stable-Baselines3's `CheckpointCallback` saved, as named policies.

    Each `PREFIX_N_steps.zip` gets the statistics in `PREFIX_vecnormalize_N_steps.pkl`, if the run
    saved those. Other files are ignored. Loading runs no code from them, unless you pass `trust`.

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
    trust : bool, default False
        As for `from_sb3`.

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
    path, trust = Path(folder).expanduser(), flag("trust", trust)
    run = load_run(
        path, deterministic=deterministic, prefix=prefix, normalize=normalize, trust=trust
    )
    return {f"{name or each.prefix}_{each.step}_steps": policy for each, policy in run.items()}
