"""The log's own Parquet format, which docs/log-format.md describes."""

import ast
import base64
import dataclasses
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from opegym_core.arrays import Array, BoolArray
from opegym_core.data import spaces
from opegym_core.data.log import ActionFeatures, Log, LogInfo
from opegym_core.data.spaces import Box, Finite, Product, Space
from opegym_core.errors import OpegymError, flag, number_range, whole_number
from opegym_core.files.atomic import atomic_write

FORMAT_VERSION = 3
METADATA_KEY = b"opegym"
# Version 1 keeps this field of the metadata under a key of its own.
_DECLARED_KEY = b"opegym_observations_declared"
# Parquet's own checksums leave out page headers and the footer, where damage changes values too.
_CHECK_KEY, _BLANK_CHECK = b"opegym_crc32", b"crc32:00000000"
_CHECK = re.compile(_CHECK_KEY + rb"..(crc32:[0-9a-f]{8})", re.DOTALL)
_OPTIONAL_BY_STEP = ("policy_version", "hidden_state", "action_mask")
_OPTIONAL_BY_EPISODE = ("env_index", "prior_observation")
COLUMNS = (
    *("episode", "step", "observation", "action", "reward", "next_observation"),
    *("terminated", "truncated", "propensity", *_OPTIONAL_BY_STEP, *_OPTIONAL_BY_EPISODE),
)
# The prefix leaves names such as "weight" to the user's own columns.
UNIT, WEIGHT, PENDING = "opegym_unit", "opegym_weight", "opegym_pending"
SLOT_PROPENSITY, TABLE_ROW = "opegym_slot_propensity", "opegym_table_row"
ROLE_COLUMNS = "opegym_role_columns"
RESERVED = (UNIT, WEIGHT, PENDING, SLOT_PROPENSITY, TABLE_ROW, ROLE_COLUMNS)
_KINDS: dict[str, Any] = {
    "environment_keywords": dict | None,
    "counted_rows": int | None,
    **dict.fromkeys(("outcome", "observation_name", "action_name"), str),
    **dict.fromkeys(("environment", "unit_name", "weight_name"), str | None),
    **dict.fromkeys(("observations_declared", "from_table", "independent"), bool),
}
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, SyntaxError)


def check_name(path: str | os.PathLike[str]) -> None:
    """Refuse a file name that promises another format."""
    if Path(path).suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".gz", ".xlsx"):
        raise OpegymError(
            f"Logs are saved as Parquet, so {path} would mislead. Name it .parquet, "
            "or export log.to_pandas()."
        )


def save(log: Log, path: str | os.PathLike[str]) -> None:
    """Write a log atomically."""
    check_name(path)
    table, sink = to_stored(log), pa.BufferOutputStream()
    try:
        _write(table, sink)
    except pa.ArrowNotImplementedError as error:
        raise OpegymError(f"Cannot write {path}: {error}") from error
    data = sink.getvalue().to_pybytes()
    before, _, after = data.rpartition(_BLANK_CHECK)
    with atomic_write(path) as file:
        file.writelines([before, _checksum(before, after), after])


def _write(table: pa.Table, sink: pa.BufferOutputStream) -> None:
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        use_dictionary=[name for name in table.column_names if name != "episode"],
        column_encoding={"episode": "DELTA_BINARY_PACKED"},
        write_page_checksum=True,
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_CHECK_KEY: _BLANK_CHECK})


def _checksum(before: bytes, after: bytes) -> bytes:
    return b"crc32:%08x" % zlib.crc32(after, zlib.crc32(before))


def read_parquet(path: Path) -> pa.Table:
    """Return the table in anybody's Parquet file. One of ours must match its checksum."""
    data = path.read_bytes()
    # The checksum is sought in the bytes, since a damaged footer may parse without it.
    check = _CHECK.search(data, max(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), 0))
    # Arrow's threads may outlive Python, and abort if they then free bytes that Python owned.
    copied = pa.BufferOutputStream()
    copied.write(data)
    with pq.ParquetFile(copied.getvalue(), page_checksum_verification=True) as file:
        # A tool that rewrites the file may copy the checksum, but then into the schema too.
        ours = _CHECK_KEY not in (file.schema_arrow.metadata or {})
        if ours and check and _checksum(data[: check.start(1)], data[check.end(1) :]) != check[1]:
            raise OpegymError(f"Cannot read {path}: it is damaged, by its checksum.")
        table = file.read()
    table.validate(full=True)
    return table


def to_stored(log: Log) -> pa.Table:
    """Return the table that a file holds, which also remembers the user's order, steps and masks."""
    table = to_arrow(log)
    if log.role_columns is not None and log.steps:
        for name, column in zip(
            log.role_columns.column_names, log.role_columns.columns, strict=True
        ):
            table = table.append_column(f"{ROLE_COLUMNS}/{name}", column)
    return table if log.table_row is None else table.append_column(TABLE_ROW, _plain(log.table_row))


def role_columns(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    """Return those that `to_stored` added. Format 2 has them as the fields of one column."""
    names = [name for name in table.column_names if name.startswith(ROLE_COLUMNS)]
    found = table.select(names).flatten()
    return {name[len(ROLE_COLUMNS) + 1 :]: found[name] for name in found.column_names}


def to_arrow(log: Log) -> pa.Table:
    """Return a log as a table of one row a step."""
    # A shard's metadata alone must tell whether it has units and weights.
    info = dataclasses.replace(
        log.info,
        unit_name=None if log.unit is None else log.info.unit_name or "unit",
        weight_name=None if log.weight is None else log.info.weight_name or "weight",
    )

    def on_last_rows(flags: BoolArray) -> BoolArray:
        column = np.zeros(log.steps, dtype=bool)
        column[log.last_rows] = flags
        return column

    propensity = np.full(log.steps, np.nan) if log.propensity is None else log.propensity
    unknown = on_last_rows(~log.final_known)
    columns = {
        "episode": log.episode,
        "step": log.step,
        "observation": _to_column(info.observation_space, log.observation),
        "action": _to_column(info.action_space, log.action),
        "reward": _plain(log.reward, log.pending),
        "next_observation": _to_column(info.observation_space, log.next_observation, unknown),
        "terminated": on_last_rows(log.terminated),
        "truncated": on_last_rows(log.truncated),
        "propensity": pa.array(propensity, mask=np.isnan(propensity)),
    }
    for name in _OPTIONAL_BY_STEP + _OPTIONAL_BY_EPISODE:
        if (array := getattr(log, name)) is not None:
            columns[name] = _plain(array if name in _OPTIONAL_BY_STEP else array[log.episode])
    for name, array in ((UNIT, log.unit), (WEIGHT, log.weight)):
        if array is not None:
            columns[name] = _plain(array).take(log.episode)
    for name, array in ((PENDING, log.pending), (SLOT_PROPENSITY, log.slot_propensity)):
        if array is not None:
            columns[name] = _plain(array)
    if log.extras is not None:
        columns.update(zip(log.extras.column_names, log.extras.columns, strict=True))
    return pa.table(columns, metadata={METADATA_KEY: json.dumps(info_to_json(info))})


def info_to_json(info: LogInfo) -> dict[str, Any]:
    fields = {field.name: getattr(info, field.name) for field in dataclasses.fields(info)}
    if (features := fields.pop("action_features")) is not None:
        values = base64.b64encode(features.values.astype("<f8").tobytes()).decode()
        fields["action_features"] = {"names": features.names, "values": values}
    return {
        "format_version": FORMAT_VERSION,
        **fields,
        "observation_space": spaces.to_json(info.observation_space),
        "action_space": spaces.to_json(info.action_space),
    }


def stored_info(schema: pa.Schema) -> LogInfo | None:
    """Return the metadata that opegym wrote, or None for anybody else's table."""
    metadata = schema.metadata or {}
    if METADATA_KEY not in metadata:
        return None
    info = info_from_json(metadata[METADATA_KEY])
    if _DECLARED_KEY not in metadata:
        return info
    return dataclasses.replace(info, observations_declared=metadata[_DECLARED_KEY] == b"true")


def info_from_json(text: str | bytes) -> LogInfo:
    try:
        data = json.loads(text)
        version = data.pop("format_version")
        if version <= FORMAT_VERSION:
            data["observation_space"] = spaces.from_json(data["observation_space"])
            data["action_space"] = spaces.from_json(data["action_space"])
            if data["reward_range"] is not None:
                data["reward_range"] = number_range("reward_range", data["reward_range"])
            if data["horizon"] is not None:
                whole_number("horizon", data["horizon"])
            data["ordered"] = flag("ordered", data["ordered"])
            data["notes"] = tuple(map(str, data["notes"]))
            data["columns"] = tuple(map(str, data.get("columns", ())))
            data["roles"] = tuple((str(role), str(name)) for role, name in data.get("roles", ()))
            data.setdefault("observations_declared", data["environment"] is not None)
            if features := data.pop("action_features", None):
                names = tuple(map(str, features["names"]))
                values = np.frombuffer(base64.b64decode(features["values"]), "<f8")
                shape = (spaces.size(data["action_space"]), len(names))
                data["action_features"] = ActionFeatures(names, values.reshape(shape))
            if version == 1:
                data |= _names_in_version_1(data["notes"])
            info = LogInfo(**data)
            for name, kind in _KINDS.items():
                if not isinstance(getattr(info, name), kind):
                    raise TypeError(f"{name} is {data[name]!r}")
            return info
    except _DAMAGE as error:
        raise OpegymError(f"The log's metadata is damaged: {error!r}.") from error
    raise OpegymError(
        f"This log has format version {version}, and this opegym reads up to "
        f"{FORMAT_VERSION}. Upgrade opegym."
    )


def _names_in_version_1(notes: tuple[str, ...]) -> dict[str, str]:
    """Return the names of lone columns, which version 1 has only in a note of fixed words."""
    names = {}
    for role in ("observation", "action"):
        pattern = re.compile(rf"""Columns: (?:.*; )?{role} is ('[^']*'|"[^"]*")[;.]""")
        for match in filter(None, map(pattern.match, notes)):
            names[f"{role}_name"] = ast.literal_eval(match[1])
    return names


def _to_column(space: Space, rows: Array, missing: BoolArray | None = None) -> pa.Array:
    if missing is not None and not missing.any():
        missing = None
    if isinstance(space, Product) and space.form != "vector":
        children = [_to_column(*pair) for pair in zip(space.parts, space.split(rows), strict=True)]
        mask = None if missing is None else pa.array(missing)
        return pa.StructArray.from_arrays(children, [str(key) for key in space.keys], mask=mask)
    values: Any = space.decode(rows)
    scalar = isinstance(space, Finite) or (isinstance(space, Box) and not space.shape)
    return _plain(values if scalar else values.reshape(len(rows), space.width), missing)


def _plain(array: Array, missing: BoolArray | None = None) -> pa.Array:
    if array.ndim == 1:
        return pa.array(array, mask=missing)
    # Parquet readers mishandle nulls in fixed-size lists, so these are ordinary lists.
    kept = array if missing is None else array[~missing]
    sizes = np.full(len(array), array.shape[1]) * (1 if missing is None else ~missing)
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    mask = None if missing is None else pa.array(missing)
    return pa.LargeListArray.from_arrays(offsets, pa.array(kept.ravel()), mask=mask)
