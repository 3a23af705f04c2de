"""Other tools' logs, each as a table and the keywords that say how to read it."""

import base64
import io
import itertools
import json
import os
import pickletools
import re
import sys
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from opegym_core import limits
from opegym_core.errors import OpegymError
from opegym_core.files.formats import file_format
from opegym_core.files.reading.text import read_utf8
from opegym_core.files.reading.types import from_array

HEADLESS = "{:,} steps are left out, since the start of their episode is missing."
_DAMAGE = (ValueError, TypeError, LookupError, OSError, EOFError, zipfile.BadZipFile, zlib.error)
_D4RL = {"observations", "actions", "rewards", "terminals"}
_RLLIB = {"eps_id": "episode", "t": "step", "obs": "observation", "new_obs": "next_observation"}
_RLLIB |= {"terminateds": "terminated", "truncateds": "truncated", "dones": "done"}
_LISTS = rb'(?=.*"eps_id": ?\[)(?=.*"obs": ?\[)(?=.*"actions": ?\[)(?=.*"rewards": ?\[)'
_BATCH = rb'\{("type": ?"(Sample|MultiAgent)Batch"|%b)' % _LISTS
# All the text in the pickle of an array of little-endian numbers.
_ARRAY = r"numpy\S+ (?:_reconstruct numpy ndarray|_frombuffer numpy) dtype ([biuf]\d) [<|](?: C)?"
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# Lines without a label, then a label that ends in a probability, as no time of day does.
_EXAMPLE = rb"\s*((shared +)?\|.*\n *)*\d+:[^\s:]+:(0?\.\d+|1|1\.0*|[\d.]+e-\d+) [^|\n]*\|"


class Adapted(NamedTuple):
    """A table, default keywords for `read`, and notes for the log."""

    table: pa.Table
    keywords: dict[str, Any]
    notes: list[str]


def adapt(source: Any) -> Adapted | None:
    """Return another tool's log as our table, or None if it is no such log."""
    is_path = isinstance(source, str | os.PathLike)
    try:
        return _from_path(Path(source).expanduser()) if is_path else _from_object(source)
    except (*_DAMAGE, pa.ArrowException) as error:
        reason = f"{error} is missing." if isinstance(error, KeyError) else error
        raise OpegymError(f"Cannot read {source if is_path else 'the log'}: {reason}") from error


def _from_object(source: Any) -> Adapted | None:
    d3rlpy = sys.modules.get("d3rlpy.dataset")  # Whoever holds a dataset has imported this.
    if d3rlpy and isinstance(source, d3rlpy.ReplayBufferBase):
        source.dump(dumped := io.BytesIO())
        return _from_hdf5(dumped, source.dataset_info)
    if not isinstance(source, Mapping):
        return None
    is_nested = any(
        isinstance(values, Mapping) or getattr(values, "ndim", 1) > 1 or "/" in str(name)
        for name, values in source.items()
    )
    return _from_arrays(source) if is_nested and source.keys() >= _D4RL else _from_feedback(source)


def _from_path(path: Path) -> Adapted | None:
    if not path.is_file():
        files = sorted(path.glob("output-*_worker-*.json"))
        return _from_batches(files) if files else None
    if file_format(path) not in ("text", "json"):
        return None
    with pa.input_stream(path) as file:
        start = file.read(2**20)
    if re.match(rb"\x80[\x02-\x05]", start):
        raise OpegymError(
            "it is a pickle, and loading one can run any code. If you trust it, load it yourself and "
            "pass the object, such as model.replay_buffer after model.load_replay_buffer(path)."
        )
    if start.startswith(b"\x89HDF"):
        return _from_hdf5(path)
    if path.suffix.lower() == ".npz":
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return _from_feedback(arrays) or _from_arrays(arrays)
    if re.match(_BATCH, start):
        return _from_batches([path])
    return _from_examples(path) if ".vw" in path.suffixes or re.match(_EXAMPLE, start) else None


def table_of(arrays: Mapping[str, Any]) -> pa.Table:
    """Return a column for each array: a struct for a dict, and lists for several axes."""
    return pa.table({name: _column(name, values) for name, values in arrays.items()})


def _column(name: str, values: Any) -> pa.Array:
    if isinstance(values, Mapping):
        return pa.StructArray.from_arrays([_column(name, x) for x in values.values()], list(values))
    values = np.asarray(values)
    is_vector = values.dtype.kind == "f" and name.endswith(("obs", "observations", "actions"))
    return from_array(values.ravel() if values.shape[1:] == (1,) and not is_vector else values)


def _from_arrays(source: Mapping[str, Any]) -> Adapted:
    """Return named arrays, such as D4RL's, less their metadata."""
    arrays = {name: x for name, x in source.items() if name.partition("/")[0] != "metadata"}
    if isinstance(arrays.get("infos"), Mapping):
        arrays |= {f"infos/{name}": x for name, x in arrays.pop("infos").items()}
    if np.any(
        logarithms := np.asarray(arrays.get("infos/action_log_probs", 0))
    ):  # All zeros say nothing.
        arrays.setdefault("propensity", np.exp(logarithms, dtype=float))
    arrays = {name: x for name, x in arrays.items() if isinstance(x, Mapping) or np.ndim(x)}
    return Adapted(
        table_of(arrays), {"observation": "observations"} if arrays.keys() >= _D4RL else {}, []
    )


def _from_feedback(source: Mapping[str, Any]) -> Adapted | None:
    """Return Open Bandit Pipeline's feedback, which is known by an `n_rounds` that is no column."""
    if not source.keys() >= {"n_rounds", "context", "action"} or np.ndim(source["n_rounds"]):
        return None
    if "slate_id" in source:
        raise OpegymError("Open Bandit Pipeline's slates need a table with one row for each slate.")
    names = ("action", "reward", "pscore", "position")
    arrays = {name: source[name] for name in names if source.get(name) is not None}
    arrays["context"] = np.asarray(source["context"], dtype=float)
    keywords = {
        "observation": [name for name in ("context", "position") if name in arrays],
        "propensity": "pscore" if "pscore" in arrays else None,
        "actions": int(source["n_actions"]) if "n_actions" in source else None,
        "doses": "n_actions" not in source and np.asarray(source["action"]).dtype.kind == "f",
    }
    return Adapted(table_of(arrays), keywords, [])


def _from_hdf5(source: Path | io.BytesIO, d3rlpy_info: Any = None) -> Adapted:
    try:
        import h5py
    except ImportError as error:
        raise OpegymError("HDF5 files need opegym's 'hdf5' extra.") from error
    with h5py.File(source) as file:
        is_dump = file.keys() >= {"columns", "num_episodes"}
        return _from_d3rlpy(file, d3rlpy_info) if is_dump else _from_arrays(file)


def _from_d3rlpy(file: Any, info: Any) -> Adapted:
    """Return dumped episodes. None is truncated, as d3rlpy marks an abandoned one the same way."""

    def joined(name: str, part: str = "") -> Any:
        return np.concatenate([file[f"{name}_{episode}{part}"][()] for episode in episodes])

    episodes = range(file["num_episodes"][()])
    lengths = [len(file[f"rewards_{episode}"]) for episode in episodes]
    parts = range(sum(name.startswith("observations_0_") for name in file))
    seen = {str(n): joined("observations", f"_{n}") for n in parts} or joined("observations")
    actions, ends = joined("actions"), np.zeros(sum(lengths), dtype=bool)
    ends[np.cumsum(lengths) - 1] = [file[f"terminated_{episode}"][()] for episode in episodes]
    # A file does not name its action space, and d3rlpy then takes whole numbers as discrete.
    is_discrete = info.action_space.name == "DISCRETE" if info else not (actions % 1).any()
    count = int(info.action_size) if info and is_discrete and actions.size == len(ends) else None
    arrays = {"episode": np.repeat(episodes, lengths), "observations": seen, "terminated": ends}
    arrays |= {
        "actions": actions.astype(int if is_discrete else float),
        "rewards": joined("rewards"),
    }
    return Adapted(table_of(arrays), {"actions": count}, [])


def _from_batches(files: list[Path]) -> Adapted:
    """Return RLlib's batches, whose episodes may run on from one file into the next."""
    lines = (line for path in files for line in read_utf8(path, "utf-8-sig").splitlines())
    batches = [_only_agent(json.loads(line)) for line in lines if line.strip()]
    names = {*_RLLIB, "actions", "rewards", "action_prob", "action_logp"} & set().union(*batches)
    arrays = {name: np.concatenate([_unpacked(x, name) for x in batches]) for name in sorted(names)}
    if "action_logp" in arrays:
        arrays["action_prob"] = np.exp(arrays.pop("action_logp"), dtype=float)
    table, notes = table_of(arrays), []
    if names >= {"eps_id", "t"}:
        first = pd.Series(arrays["t"]).groupby(arrays["eps_id"]).transform("min").to_numpy()
        if (late := first > first.min()).any():
            table, notes = table.filter(~late), [HEADLESS.format(late.sum())]
    roles = _RLLIB | {"action_prob": "propensity"}
    keywords = {role: name for name, role in roles.items() if name in arrays}
    return Adapted(table, keywords | {"ordered": len(files) == 1}, notes)


def _only_agent(batch: Any) -> Any:
    first, *others = batch["policy_batches"].values() if "policy_batches" in batch else [batch]
    if others or ("agent_index" in first and _unpacked(first, "agent_index").any()):
        raise OpegymError("RLlib's batches hold several agents, and a log has one.")
    return first


def _unpacked(batch: dict[str, Any], name: str) -> Any:
    """Return a batch's column. A compressed one is a pickle, which is parsed but never run."""
    if not isinstance(batch[name], str):
        return np.asarray(batch[name])
    packed = pa.py_buffer(base64.b64decode(batch[name]))
    codes = list(pickletools.genops(pa.input_stream(packed, compression="lz4").read()))
    found = re.fullmatch(_ARRAY, " ".join(x for _, x, _ in codes if isinstance(x, str)))
    # One flag belongs to the dtype. A second would mean Fortran order.
    if not found or sum(code.name == "NEWTRUE" for code, _, _ in codes) != 1:
        raise OpegymError(f"{name!r} is no plain array. Give RLlib output_compress_columns=[].")
    data = [x for _, x, _ in codes if isinstance(x, bytes | bytearray)][-1]
    return np.frombuffer(data, f"<{found[1]}").reshape(len(batch["rewards"]), -1)


def _from_examples(path: Path) -> Adapted:
    """Return Vowpal Wabbit's examples: a line each for --cb, or a paragraph each for --cb_adf."""
    lines = [line.decode() for line in read_utf8(path, "utf-8-sig").splitlines()]
    if not "".join(lines).strip():
        raise OpegymError("it is empty.")
    is_adf = any(re.match(r"\s*(shared\s|\|)", line) for line in lines)
    runs = itertools.groupby(enumerate(lines, 1), lambda pair: bool(pair[1].strip()))
    paragraphs = [list(run) for has_text, run in runs if has_text]
    examples = paragraphs if is_adf else [[pair] for run in paragraphs for pair in run]
    steps, seen, offered = zip(*(_example(pairs, is_adf) for pairs in examples), strict=True)
    limits.check_table("The features", len(seen) * len(set().union(*seen)), "Leave out rare ones.")
    table, features = pa.Table.from_pylist(steps), pd.DataFrame(seen).fillna(0.0)
    if not features.empty:  # In a struct, a feature called "step" is not taken for that column.
        table = table.append_column("features", pa.Table.from_pandas(features).to_struct_array())
    if len(set(offered)) > 1:
        table = table.append_column("action_mask", [[np.arange(max(offered)) < n for n in offered]])
    taken = table["action"].to_numpy()
    if is_adf and not taken.any() and np.prod(table["propensity"].to_numpy()) < 1e-6:
        raise OpegymError("the chosen action always comes first. Restore the lines' own order.")
    actions = max(offered) if is_adf else range(min(taken.min(), 1), taken.max() + 1)
    keywords = {"observation": False if features.empty else "features", "actions": actions}
    return Adapted(table, keywords, ["Rewards are minus Vowpal Wabbit's costs."])


def _example(pairs: list[tuple[int, str]], is_adf: bool) -> tuple[dict[str, Any], Any, int]:
    """Return the step, the features and the number of action lines, given numbered lines."""
    labels, tags, own = zip(*(_line(text) for _, text in pairs), strict=True)
    first = int(labels[0] == "shared")
    given = " ".join(filter(None, labels[first:]))
    if not (label := re.fullmatch(rf"(\d+):({_NUMBER}):({_NUMBER})", given)):
        raise OpegymError(f"line {pairs[0][0]} needs one label, as in 'action:cost:probability |'.")
    features = own[0] if first or not is_adf else {}
    for place, offer in enumerate(own[first:] if is_adf else ()):
        features |= {f"{place}/{name}": value for name, value in offer.items()}
    action = labels[first:].index(given) if is_adf else int(label[1])
    step = {"action": action, "reward": 0 - float(label[2]), "propensity": float(label[3])}
    return step | {"tag": tags[0] or tags[labels.index(given)]}, features, len(pairs) - first


def _line(text: str) -> tuple[str, str, dict[str, float]]:
    """Return a line's label, tag and features. A feature's repeats add up."""
    head, *sections = text.split("|")
    words, features = head.split(), dict[str, float]()
    has_tag = words and sections and (words[-1].startswith("'") or not head[-1].isspace())
    tag = words.pop().removeprefix("'") if has_tag else ""
    for section in sections:
        opening, *tokens = re.split(r"\s+", section.rstrip())
        namespace, _, scale = opening.partition(":")
        for place, token in enumerate(tokens):
            name, _, value = token.partition(":")
            if not re.fullmatch(_NUMBER, value):  # Such as city:paris, which is a flag.
                name, value = token, "1"
            name = f"{namespace}^{name or place}".removeprefix("^")
            features[name] = features.get(name, 0) + float(value) * float(scale or 1)
    return " ".join(words), tag, features
