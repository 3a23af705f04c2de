"""The file of a learned policy: versioned JSON, which is no pickle."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.files.atomic import atomic_write
from opegym_core.models.regime import Regime
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.controller import ControllerPolicy
from opegym_core.policies.learned.model import ModelPolicy
from opegym_core.policies.learned.provenance import Provenance
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.table import LearnedTable
from opegym_core.policies.learned.tree import TreePolicy

FORMAT = "opegym-policy"
VERSION = 2
KINDS: dict[str, type[LearnedPolicy]] = {
    "table": LearnedTable,
    "controller": ControllerPolicy,
    "tree": TreePolicy,
    "model": ModelPolicy,
    "regime": Regime,
}


def check_policy_name(path: str | os.PathLike[str]) -> None:
    """Refuse a name that `--policy` would not read as a learned policy."""
    if Path(path).suffix.lower() != ".json":
        raise OpegymError(
            f"A policy is saved as JSON, so its name must end in .json; found {path}."
        )


def save_policy(policy: LearnedPolicy, path: str | os.PathLike[str]) -> None:
    check_policy_name(path)
    schema = policy.schema
    body = {
        "kind": policy.kind,
        "observations": spaces.to_json(schema.observations),
        "actions": spaces.to_json(schema.actions),
        "observation_name": schema.observation_name,
        "action_name": schema.action_name,
        "obeys_masks": policy.obeys_masks,
        "contents": policy._contents(),
        "provenance": policy.provenance and policy.provenance.to_json(),
    }
    document = {"format": FORMAT, "version": VERSION, "checksum": _checksum(body), "policy": body}
    with atomic_write(path) as file:
        file.write(json.dumps(document, allow_nan=False).encode() + b"\n")


def is_learned(document: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(document, dict) and document.get("format") == FORMAT


def from_document(document: Mapping[str, Any], path: str | os.PathLike[str]) -> LearnedPolicy:
    """Return the policy in a file's JSON."""
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise OpegymError(
            f"{path} holds a policy of format {version}, and this opegym reads up to {VERSION}. "
            "Upgrade opegym."
        )
    body = document.get("policy")
    if version not in range(1, VERSION + 1) or document.get("checksum") != _checksum(body):
        raise OpegymError(f"The policy in {path} is damaged: it has changed since it was saved.")
    try:
        return _policy(body)
    except NotApplicableError as error:
        raise OpegymError(f"The policy in {path} cannot be used here. {error}") from error
    except (OpegymError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise OpegymError(f"The policy in {path} is damaged: {error}") from error


def _policy(body: Any) -> LearnedPolicy:
    schema = Schema(
        spaces.from_json(body["observations"]),
        spaces.from_json(body["actions"]),
        body["observation_name"],
        body["action_name"],
    )
    if body["kind"] not in KINDS:
        raise OpegymError(f"Its kind, {body['kind']!r}, is unknown.")
    policy = KINDS[body["kind"]]._from_contents(schema, body["contents"])
    policy.obeys_masks = bool(body["obeys_masks"])
    if provenance := body.get("provenance"):  # Format 1 has none.
        policy.provenance = Provenance.from_json(provenance)
    return policy


def _checksum(body: object) -> str:
    """Return a digest that survives a JSON formatter, which may write 1.0 as 1."""
    plain = json.loads(json.dumps(body), parse_int=float)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
