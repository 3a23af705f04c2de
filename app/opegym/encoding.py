"""A log of images as one of an encoder's features. Its targets are read before the images go."""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opegym.targets import target_policy
from opegym_core.arrays import Array, FloatArray
from opegym_core.data.log import ENCODED, Log, concatenate, with_notes
from opegym_core.data.spaces import Box, Space
from opegym_core.errors import OpegymError
from opegym_core.files.shards import ShardedLog
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.columns import answers, from_answers
from opegym_core.progress import progress
from opegym_evaluators.data.estimand import Partwise

_ROWS_AT_ONCE = 256


def encoded(
    log: Log | ShardedLog, policies: Mapping[str, object], encoder: object
) -> tuple[Log, dict[str, BasePolicy]]:
    """Return the log of features, in memory, and what each target does on its rows."""
    if not callable(encoder):
        raise OpegymError(
            "encoder must be a function from a batch of observations to features, such as "
            f"model.policy.features_extractor; found {type(encoder).__name__}."
        )
    if not len(log):
        raise OpegymError("The log has no episodes.")
    targets = {name: target_policy(log, given) for name, given in policies.items()}
    encode = partial(_features, _for_arrays(encoder), log.info.observation_space)
    parts = [log] if isinstance(log, Log) else (x.load() for x in progress(log.parts, "Encoding"))
    logs, given = [], []
    for part in parts:
        read = {x: y.read(part) if isinstance(y, Partwise) else y for x, y in targets.items()}
        given.append({name: answers(policy, part) for name, policy in read.items()})
        rows, final = encode(part.observation), encode(part.final_observation)
        info = replace(part.info, observation_space=Box(rows.shape[1:]))
        logs.append(replace(part, info=info, observation=rows, final_observation=final))
    whole = with_notes(concatenate(logs), ENCODED)
    return whole, {
        name: from_answers(policy, np.concatenate([each[name] for each in given]), whole)
        for name, policy in read.items()
    }


def _features(encoder: Callable[[Any], Any], space: Space, rows: Array) -> FloatArray:
    found = []
    for block in np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)):
        result = encoder(space.decode(block.copy()))
        result = result.detach().cpu().double() if hasattr(result, "detach") else result
        features = np.asarray(result)
        is_numeric = features.dtype.kind in "biuf" and not np.isinf(features).any()
        if features.shape[:1] != (len(block),) or not features.size or not is_numeric:
            raise OpegymError(
                f"The encoder must give finite numbers for each of a batch's {len(block)} "
                f"observations; found {features.dtype} of shape {features.shape}."
            )
        found.append(features.reshape(len(block), -1))
    return np.concatenate(found, dtype=np.float64)


def _for_arrays(encoder: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return the encoder as one that takes arrays, although it may want tensors."""
    # A network can exist only if its library is loaded, so nobody else pays for the import.
    if (torch := sys.modules.get("torch")) is None:
        return encoder
    device, as_tensors = None, _as_tensors
    if isinstance(encoder, torch.nn.Module):
        encoder = copy.deepcopy(encoder).eval()  # No dropout, and the user's own stays as it is.
        device = next((x.device for x in encoder.parameters()), None)
    layers = sys.modules.get("stable_baselines3.common.torch_layers")
    if layers is not None and isinstance(encoder, layers.BaseFeaturesExtractor):
        from opegym_agents.sb3.scaling import extractor_input

        as_tensors = partial(extractor_input, encoder)

    def encode(observation: Any) -> Any:
        with torch.no_grad():
            try:
                return encoder(observation)
            except (TypeError, AttributeError, RuntimeError):
                return encoder(as_tensors(observation, device))

    return encode


def _as_tensors(observation: Any, device: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _as_tensors(part, device) for key, part in observation.items()}
    return sys.modules["torch"].tensor(np.asarray(observation, np.float32), device=device)
