"""The file of a learned policy: versioned JSON, which is no pickle.

It holds the fields of the policy and of its parts by name, so their names are the format.
"""

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, TypeGuard, get_args, get_origin, get_type_hints

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, distributions
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.files.atomic import atomic_write
from opegym_core.models.items import ItemPolicy
from opegym_core.models.regime import Regime
from opegym_core.policies.learned import stored_models
from opegym_core.policies.learned.base import Inputs, LearnedPolicy, Provenance
from opegym_core.policies.learned.controller import ControllerPolicy
from opegym_core.policies.learned.model import ModelPolicy
from opegym_core.policies.learned.schema import Features, Schema
from opegym_core.policies.learned.table import LearnedTable
from opegym_core.policies.learned.tree import TreePolicy

FORMAT, VERSION = "opegym-policy", 3
_KINDS = {
    x.kind: x for x in (LearnedTable, ControllerPolicy, TreePolicy, ModelPolicy, Regime, ItemPolicy)
}
_DTYPES: dict[Any, Any] = {IntArray: np.int64, FloatArray: float, BoolArray: bool, Array: None}
#: These fields are stored once for the whole file, by skops, or not at all.
_APART = ("schema", "obeys_masks", "provenance", "fitted", "stand_ins")


def check_policy_name(path: str | os.PathLike[str]) -> None:
    """Refuse a name that `--policy` would not read as a learned policy."""
    if Path(path).suffix.lower() != ".json":
        raise OpegymError(
            f"A policy is saved as JSON, so its name must end in .json; found {path}."
        )


def save_policy(policy: LearnedPolicy, path: str | os.PathLike[str]) -> None:
    check_policy_name(path)
    schema, contents = policy.schema, to_plain(policy)
    if isinstance(policy, ModelPolicy):
        contents |= stored_models.saved(policy)
    body = {
        "kind": policy.kind,
        "observations": spaces.to_json(schema.observations),
        "actions": spaces.to_json(schema.actions),
        "observation_name": schema.observation_name,
        "action_name": schema.action_name,
        "obeys_masks": policy.obeys_masks,
        "contents": contents,
        "provenance": to_plain(policy.provenance),
    }
    document = {"format": FORMAT, "version": VERSION, "checksum": _checksum(body), "policy": body}
    with atomic_write(path) as file:
        file.write(json.dumps(document, allow_nan=False).encode() + b"\n")


def is_learned(document: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(document, dict) and document.get("format") == FORMAT


def from_document(
    document: Mapping[str, Any], path: str | os.PathLike[str], *, trust: bool = False
) -> LearnedPolicy:
    """Return the policy in a file's JSON. With `trust`, its model may be made of any parts."""
    version, body = document.get("version"), document.get("policy")
    if isinstance(version, int) and version > VERSION:
        raise OpegymError(
            f"{path} holds a policy of format {version}, and this opegym reads up to {VERSION}. "
            "Upgrade opegym."
        )
    if version not in range(1, VERSION + 1) or document.get("checksum") != _checksum(body):
        raise OpegymError(f"The policy in {path} is damaged: it has changed since it was saved.")
    try:
        return _policy(body, trust)
    except NotApplicableError as error:
        raise OpegymError(f"The policy in {path} cannot be used here. {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise OpegymError(f"The policy in {path} is damaged: {error}") from error


def _policy(body: Any, trust: bool) -> LearnedPolicy:
    observations, actions = (spaces.from_json(body[name]) for name in ("observations", "actions"))
    schema = Schema(observations, actions, body["observation_name"], body["action_name"])
    provenance = _from_plain(Provenance | None, body.get("provenance"), {"stand_ins": {}})
    apart = {"schema": schema, "obeys_masks": bool(body["obeys_masks"]), "provenance": provenance}
    kind, contents = _KINDS[body["kind"]], body["contents"]
    if kind is ModelPolicy:
        apart["fitted"] = stored_models.loaded(contents, trust)
    policy: LearnedPolicy = _from_plain(kind, contents, apart)
    # Parts that do not fit together fail here, and not when the policy is first used.
    policy.to_pandas()
    if isinstance(policy, ModelPolicy):
        stored_models.require_same_ratings(policy, contents["probes"])
    else:
        blank = np.zeros((1, observations.width), dtype=np.int64)
        inputs = Inputs(Features(schema, blank), blank[:, 0], blank[:, 0], None)
        distributions("Its chances", policy._chances(inputs))
    return policy


def to_plain(value: Any) -> Any:
    """Return a policy, or a part of one, as data for JSON, which has no infinity."""
    if isinstance(value, np.ndarray):
        return {"shape": value.shape, "values": value.ravel().tolist()}
    if fields := _fields(type(value)):
        return {name: to_plain(getattr(value, name)) for name in fields if name not in _APART}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _from_plain(kind: Any, data: Any, apart: Mapping[str, Any]) -> Any:
    """Return the value of this type that `to_plain` gave the data for.

    Formats 1 and 2 also hold arrays as nested lists, and a part's fields among its owner's.
    """
    if kind in _DTYPES:
        shape, values = (data["shape"], data["values"]) if "shape" in data else (None, data)
        return np.array(values, _DTYPES[kind]).reshape(shape)
    if isinstance(kind, UnionType):  # Each alternative is known by its last field.
        fitting = [x for x in get_args(kind) if _fields(x) and [*_fields(x)][-1] in (data or ())]
        return _from_plain(fitting[0], data, apart) if fitting else None
    if sequence := get_origin(kind):
        return sequence(_from_plain(get_args(kind)[0], item, apart) for item in data)
    fields = {
        name: apart[name] if name in _APART else _from_plain(hint, data.get(name, data), apart)
        for name, hint in _fields(kind).items()
    }
    return kind(**fields) if fields else kind(data)


def _fields(kind: Any) -> dict[str, Any]:
    """Return the type of each field of a dataclass or a named tuple. Other types have none."""
    if dataclasses.is_dataclass(kind):
        return {field.name: field.type for field in dataclasses.fields(kind)}
    return get_type_hints(kind)


def _checksum(body: object) -> str:
    """Return a digest that survives a JSON formatter, which may write 1.0 as 1."""
    plain = json.loads(json.dumps(body), parse_int=float)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
