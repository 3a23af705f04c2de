"""Opening saved models and their statistics. Only with `trust` can a file's code run."""

import base64
import contextlib
import inspect
import io
import json
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common import torch_layers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from opegym_agents.sb3 import CONTRIB
from opegym_agents.sb3.pickles import OPTIMIZER, UnknownCodeError, unpickle
from opegym_core.errors import OpegymError

#: The settings that acting needs. Schedules, buffers and the like are never read.
_SETTINGS = (
    *("policy_class", "policy_kwargs", "observation_space", "action_space"),
    *("use_sde", "exploration_rate", "_last_obs", "_last_original_obs"),
)
_IF_TRUSTED = "If you trust the file, pass trust=True, or --trust on the command line."


def _subclasses(base: type, *modules: Any) -> list[Any]:
    found = (x for module in modules for _, x in inspect.getmembers(module, inspect.isclass))
    return [kind for kind in dict.fromkeys(found) if issubclass(kind, base)]


_ALGORITHMS = _subclasses(BaseAlgorithm, stable_baselines3, CONTRIB)
_KNOWN_CLASSES = [
    *(policy for algorithm in _ALGORITHMS for policy in algorithm.policy_aliases.values()),
    *_subclasses(torch_layers.BaseFeaturesExtractor, torch_layers),
    *_subclasses(torch.nn.Module, torch.nn.modules.activation),
    torch.nn.Identity,
]


def load_model(path: Path, trust: bool) -> Any:
    """Return a model that is fit to act, without what only training needs."""
    if not path.exists() and path.with_name(f"{path.name}.zip").exists():
        path = path.with_name(f"{path.name}.zip")
    with _loading(path, "a Stable-Baselines3 model"), zipfile.ZipFile(path) as archive:
        saved = json.loads(archive.read("data"))
        settings = {name: _setting(saved[name], trust) for name in _SETTINGS if name in saved}
        algorithm = _algorithm(settings["policy_class"], saved)
        model = algorithm(settings["policy_class"], None, device="cpu", _init_setup_model=False)
        vars(model).update(settings)
        model.observation_space = _convert_space(model.observation_space)  # From the old Gym's.
        model.action_space = _convert_space(model.action_space)
        with torch.random.fork_rng(devices=[]):
            # A file holds no gSDE noise, so loading draws it. This is the draw that SB3 would make.
            torch.default_generator.manual_seed(saved.get("seed") or 0)
            model.policy = _new_policy(model)
            model.policy.load_state_dict(_weights(archive.read("policy.pth"), trust))
            if model.use_sde:
                model.policy.reset_noise()
    return model


def load_statistics(path: Path, trust: bool) -> Any:
    """Return the `VecNormalize` that a file holds."""
    with _loading(path, "saved VecNormalize statistics"):
        return unpickle(path.read_bytes(), trust)


@contextlib.contextmanager
def _loading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except UnknownCodeError as error:
        raise OpegymError(
            f"Loading {path} would run code that the file chooses ({error}). {_IF_TRUSTED}"
        ) from None
    except Exception as error:  # Unpickling and rebuilding a network can raise anything.
        raise OpegymError(
            f"opegym cannot load {path} as {what} ({error!r}). If Stable-Baselines3 can, and you "
            "trust the file, load it in Python and pass that."
        ) from error


def _setting(entry: Any, trust: bool) -> Any:
    if isinstance(entry, dict) and ":serialized:" in entry:
        return unpickle(base64.b64decode(entry[":serialized:"]), trust, _KNOWN_CLASSES)
    return entry


def _weights(data: bytes, trust: bool) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not trust)
    except pickle.UnpicklingError as error:
        raise UnknownCodeError("its weights are more than tensors") from error


def _algorithm(policy_class: type, saved: dict[str, Any]) -> Any:
    """Return the algorithm that saved a file. Where several share a policy, the settings tell."""
    for base in policy_class.__mro__:
        if sharing := [x for x in _ALGORITHMS if base in x.policy_aliases.values()]:
            break
    else:
        raise TypeError(f"no algorithm has the policy {policy_class.__name__}")
    if stable_baselines3.DDPG in sharing:  # It is TD3 with these settings.
        is_plain = (saved["policy_delay"], saved["target_noise_clip"]) == (1, 0)
        return stable_baselines3.DDPG if is_plain else stable_baselines3.TD3
    return max(sharing, key=lambda x: len(inspect.signature(x).parameters.keys() & saved.keys()))


def _new_policy(model: Any) -> Any:
    """Return the model's network, with weights that are yet to be loaded."""
    unused = ("device", *OPTIMIZER)
    keywords = {name: x for name, x in model.policy_kwargs.items() if name not in unused}
    if model.use_sde:
        keywords["use_sde"] = True
    # ARS follows no gradient, so its policy takes no learning rate.
    schedule = [] if type(model) is getattr(CONTRIB, "ARS", None) else [lambda _: 0.0]
    return model.policy_class(model.observation_space, model.action_space, *schedule, **keywords)
