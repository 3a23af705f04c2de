"""Opening saved models and their statistics. Both kinds of file are pickles."""

import importlib
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from opegym_core.errors import OpegymError

# By the module of a saved model's policy class. PPO loads any plain actor-critic.
_ALGORITHMS = {
    "stable_baselines3.common.policies": "PPO",
    "stable_baselines3.dqn.policies": "DQN",
    "stable_baselines3.sac.policies": "SAC",
    "stable_baselines3.td3.policies": "TD3",
    "sb3_contrib.common.maskable.policies": "MaskablePPO",
    "sb3_contrib.common.recurrent.policies": "RecurrentPPO",
    "sb3_contrib.qrdqn.policies": "QRDQN",
    "sb3_contrib.tqc.policies": "TQC",
    "sb3_contrib.crossq.policies": "CrossQ",
    "sb3_contrib.ars.policies": "ARS",
}


def load_model(path: Path) -> Any:
    """Return a model that is fit to act, without what only training needs."""
    if not path.exists() and path.with_name(f"{path.name}.zip").exists():
        path = path.with_name(f"{path.name}.zip")
    try:
        with zipfile.ZipFile(path) as archive:
            saved = json.loads(archive.read("data"))
        module = saved["policy_class"]["__module__"]
        name = _ALGORITHMS[module]
        algorithm = getattr(importlib.import_module(module.partition(".")[0]), name)
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, ImportError) as error:
        raise OpegymError(
            f"Cannot load {path} as a standard Stable-Baselines3 model ({error!r}). "
            "For a custom policy class, load the model in Python and pass that."
        ) from error
    # A seed would reseed the global generators, and HER's buffer would demand an environment.
    replaced: dict[str, Any] = {
        "seed": None,
        "buffer_size": 1,
        "replay_buffer_class": None,
        "replay_buffer_kwargs": {},
    }
    try:
        with torch.random.fork_rng(devices=[]):
            # A file holds no gSDE noise, so loading draws it. This is the draw that SB3 would make.
            torch.default_generator.manual_seed(saved.get("seed") or 0)
            return algorithm.load(path, device="cpu", custom_objects=replaced)
    except Exception as error:  # Unpickling and rebuilding a network can raise anything.
        raise OpegymError(
            f"Stable-Baselines3 cannot load {path} as {name} ({error!r}). "
            "Load the model in Python and pass that."
        ) from error


def load_statistics(path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    except (OSError, pickle.UnpicklingError, EOFError) as error:
        raise OpegymError(
            f"Cannot load {path} as saved VecNormalize statistics: {error}"
        ) from error
