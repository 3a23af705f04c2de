"""Feed our readers damaged files, and report any outcome but a result or an OpegymError.

    python benchmarks/fuzzing.py --minutes 20 --seed 0

Each input follows from the seed and its number, so `--only NUMBER` repeats one with a traceback.
A worker process reads the inputs under a cap on memory, so that a crash or a hang is seen too.
"""

import argparse
import gzip
import io
import json
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import opegym
from opegym_core.files.given_policy import as_policy
from opegym_core.files.reading.policies import read_policy

MOST_SECONDS, MOST_BYTES = 20, 4 * 2**30
HARMLESS = ("read", "refused", "not written")
WORDS = [
    *("", " ", "0", "1", "-1", "0.5", "1,5", "1,234", "1e400", "1e-400", "nan", "-inf", "9" * 25),
    *("9223372036854775807", "-9223372036854775808", "true", "null", "none", ".", "12%", "é", "²"),
    *(
        "\0",
        '"',
        "\n",
        "\r",
        ",",
        ";",
        "\t",
        "|",
        "[",
        "]",
        "{",
        "}",
        "[1, 2]",
        "[]",
        "{}",
        "Total",
    ),
    *("2024-01-02", "31/12/2024", "0001-01-01", "2024-01-03 01:30 EST", "Jan", "reward", "step"),
]
VALUES = [None, True, -1, 0, 2.5, 2**63, 10**12, float("inf"), "", "a", [], [1, None], [[1]], {}]
VALUES += [{"a": 1}, ["treat"]]
TYPES = [pa.string(), pa.binary(), pa.bool_(), pa.int8(), pa.uint64(), pa.float32(), pa.float16()]
TYPES += [pa.timestamp("ns", "UTC"), pa.timestamp("s"), pa.duration("s"), pa.decimal128(30, 3)]
COLUMNS = ["episode", "step", "observation", "action", "reward", "done", "propensity", "x", "day"]
COLUMNS += ["who", "allowed", "vector", "out", "out.r"]
ROLES = ["episode", "step", "observation", "next_observation", "action", "reward", "propensity"]
ROLES += ["terminated", "truncated", "action_mask", "env_index", "policy_version", "hidden_state"]
ROLES += ["unit", "weight", "pending"]
OPTIONS = {
    "horizon": [1, 3, 100],
    "actions": [2, ["treat", "wait"], [0, 1, 2]],
    "observations": [3, ["a", "b"]],
    "reward_range": [(0, 1), (-10, 10)],
    "decimal": [".", ","],
    "encoding": ["utf-16", "cp1252"],
    "ordered": [True, False],
    "skip_damaged": [True],
    "pending": [True],
    "unit": [False],
}
TABLE = pd.DataFrame(
    {
        "episode": np.arange(12) // 3,
        "step": np.arange(12) % 3,
        "observation": np.arange(12) % 3,
        "action": ["treat", "wait"] * 6,
        "reward": np.arange(12) / 8,
        "done": np.arange(12) % 3 == 2,
        "propensity": 0.5,
        "x": np.linspace(0.1, 2, 12),
        "day": [f"2024-01-{day + 10}" for day in range(12)],
        "who": [f"p{row // 6}" for row in range(12)],
        "allowed": "treat|wait",
        "vector": [[0.5, row] for row in range(12)],
        "out": [{"r": row} for row in range(12)],
    }
)
POLICIES = [
    pd.DataFrame({"observation": [0, 1, 2], "treat": [1, 0.5, 0], "wait": [0, 0.5, 1]}),
    pd.DataFrame({"s": [0, 1, 2], "best": ["treat", "wait", "wait"], "why": "x"}),
    pd.DataFrame([[1, 0], [0.5, 0.5], [0, 1]], columns=["0", "1"]),
]
FORMATS = ["csv", "csv", "tsv", "csv.gz", "json", "jsonl", "parquet", "feather", "xlsx"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def edit_bytes(rng, data):
    for _ in range(rng.integers(1, 4)):
        at, size = rng.integers(len(data) + 1), rng.geometric(0.3)
        data = pick(
            rng,
            [
                data[:at] + rng.bytes(1) + data[at + 1 :],
                data[:at] + pick(rng, [b"\0", b"\xff", b"\x7f"]) * size + data[at + size :],
                data[:at] + pick(rng, WORDS).encode() + data[at + size - 1 :],
                data[:at] + data[at + size :],
                data[:at] + data[at : at + 10 * size] + data[at:],
                data[:at],
            ],
        )
    return data


def edit_archive(rng, data):
    """Damage a member of a ZIP file, which keeps a checksum from stopping the reader early."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        damaged = pick(rng, old.namelist())
        for name in old.namelist():
            member = old.read(name)
            new.writestr(
                zipfile.ZipInfo(name), edit_bytes(rng, member) if name == damaged else member
            )
    return out.getvalue()


def edit_json(rng, value):
    """Replace one value, at any depth."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return pick(rng, VALUES + WORDS)
    value, key = (
        value.copy(),
        pick(rng, list(value) if isinstance(value, dict) else range(len(value))),
    )
    value[key] = edit_json(rng, value[key])
    return value


def edit_cells(rng, frame):
    columns = frame.to_dict("list")
    for _ in range(rng.integers(3)):
        cells, odd = columns[pick(rng, list(columns))], pick(rng, pick(rng, [WORDS, VALUES]))
        for row in pick(rng, [[rng.integers(len(cells))], range(len(cells))]):
            cells[row] = odd
    frame = pd.DataFrame(columns, dtype=object)
    frame = (
        frame.iloc[rng.integers(len(frame), size=rng.integers(5))] if rng.random() < 0.1 else frame
    )
    return frame.drop(columns=pick(rng, list(columns))) if rng.random() < 0.2 else frame


def edit_types(rng, table):
    place = int(rng.integers(table.num_columns))
    other = pick(rng, table.columns)
    try:
        column = pick(
            rng,
            [
                lambda: table[place].cast(pick(rng, TYPES), safe=False),
                lambda: table[place].dictionary_encode(),
                lambda: pa.array([pick(rng, VALUES)] * len(table)),
                lambda: table[place].take(pa.array([None, *range(1, len(table))])),
                lambda: other,
            ],
        )()
        changed = table.set_column(place, table.column_names[place], column)
        pq.write_table(changed, io.BytesIO())
    except (pa.ArrowException, OverflowError):
        return table  # No file could hold that column.
    return changed


def as_arrow(frame):
    def column(cells):
        try:
            pq.write_table(pa.table({"x": (array := pa.array(cells))}), io.BytesIO())
        except (pa.ArrowException, OverflowError, TypeError):
            return pa.array(map(str, cells))
        return array

    return pa.table({name: column(cells) for name, cells in frame.to_dict("list").items()})


def arrow_bytes(table, kind):
    out = io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, out, compression="none")
    else:
        with pa.ipc.new_file(out, table.schema) as file:
            file.write_table(table.unify_dictionaries())
    return out.getvalue()


def workbook_bytes(frame):
    def cell(value):
        return value if isinstance(value, int | float | None) else repr(value).strip("'")

    frame.map(cell).to_excel(out := io.BytesIO(), index=False, engine="openpyxl")
    return out.getvalue()


def table_bytes(rng, frame, kind):
    """Return a file with odd cells, and at times with damaged bytes too."""
    frame = edit_cells(rng, frame)
    if kind in ("parquet", "feather"):
        data = arrow_bytes(edit_types(rng, as_arrow(frame)), kind)
    elif kind == "xlsx":
        data = workbook_bytes(frame)
        data = edit_archive(rng, data) if rng.random() < 0.5 else data
    elif kind.startswith("json"):
        rows = frame.to_dict("records")
        if rng.random() < 0.2:  # Long files take another path.
            rows = rows[:1] * 1001 + rows
        data = (json.dumps(rows) if kind == "json" else "\n".join(map(json.dumps, rows))).encode()
    else:
        separator = "\t" if kind == "tsv" else pick(rng, ",;")
        text = frame.to_csv(sep=separator, index=rng.random() < 0.2, escapechar="\\")
        data = gzip.compress(text.encode(), mtime=0) if kind == "csv.gz" else text.encode()
    return edit_bytes(rng, data) if rng.random() < 0.3 else data


def keywords(rng):
    chosen = {}
    for _ in range(rng.integers(4)):
        if rng.random() < 0.4:
            name = pick(rng, list(OPTIONS))
            chosen[name] = pick(rng, OPTIONS[name])
        else:
            one, other = pick(rng, COLUMNS), pick(rng, COLUMNS)
            chosen[pick(rng, ROLES)] = pick(rng, [one, one, one, [one, other], False])
    return chosen


def saved_bytes(thing, folder):
    thing.save(path := folder / "clean")
    data = path.read_bytes()
    path.unlink()
    return data


def stored_bytes(rng, folder):
    """Return one of our own files with damaged bytes, metadata or columns."""
    observation = pick(rng, ["observation", "x", "vector", ["x", "who"]])
    log = opegym.read_log(TABLE, observation=observation, unit="who", action_mask="allowed")
    table, damage = log.to_arrow(), pick(rng, ["bytes", "metadata", "columns"])
    if damage == "bytes":
        return edit_bytes(rng, saved_bytes(log, folder))
    if damage == "columns":
        return arrow_bytes(edit_types(rng, table), "parquet")
    metadata = edit_json(rng, json.loads(table.schema.metadata[b"opegym"]))
    return arrow_bytes(table.replace_schema_metadata({"opegym": json.dumps(metadata)}), "parquet")


# Each target writes its input to the folder, and returns what to call, with the call in words.
def log_file(rng, folder):
    kind, given = pick(rng, FORMATS), keywords(rng)
    (path := folder / f"log.{kind}").write_bytes(table_bytes(rng, TABLE, kind))
    return lambda: opegym.read_log(path, **given), f"read_log({path.name!r}, **{given})"


def log_folder(rng, folder):
    given = keywords(rng)
    for part, rows in enumerate([TABLE[:6], TABLE[6:]]):
        value = pick(rng, WORDS).replace("\0", "%00")
        inner = folder / pick(rng, ["", f"{pick(rng, [*COLUMNS, 'site', ''])}={value}"])
        inner.mkdir(exist_ok=True)
        (inner / f"part.{part}.parquet").write_bytes(table_bytes(rng, rows, "parquet"))
    return lambda: opegym.read_log(folder, **given), f"read_log(folder, **{given})"


def stored_log(rng, folder):
    given = pick(rng, [{}, keywords(rng)])
    (folder / "log.parquet").write_bytes(stored_bytes(rng, folder))
    path = pick(rng, [folder, folder / "log.parquet"])
    return lambda: opegym.read_log(path, **given).to_arrow(), f"read_log({path.name!r}, **{given})"


def scanned_log(rng, folder):
    skip = bool(rng.integers(2))
    for shard in range(rng.integers(1, 3)):
        (folder / f"{shard}.parquet").write_bytes(stored_bytes(rng, folder))

    def scan():
        return [part.load() for part in opegym.scan_log(folder, skip_damaged=skip).parts]

    return scan, f"scan_log(folder, skip_damaged={skip})"


def policy_file(rng, folder):
    kind, frame = pick(rng, [*FORMATS, "npy", "keyed.json"]), pick(rng, POLICIES)
    if kind == "npy":
        np.save(out := io.BytesIO(), POLICIES[2].to_numpy())
        data = edit_bytes(rng, out.getvalue())
    elif kind == "keyed.json":
        policy = pick(rng, [{"0": "treat", "1": {"wait": 1}, "2": [0.5, 0.5]}, [[1, 0]] * 3])
        data = json.dumps(edit_json(rng, policy)).encode()
    else:
        data = table_bytes(rng, frame, kind)
    (path := folder / f"policy.{kind}").write_bytes(data)
    observation = pick(rng, ["observation", "observation", ["observation", "who"], "x", False])
    info = opegym.read_log(TABLE, observation=observation).info
    spaces = info.observation_space, info.action_space
    call = f"read_policy({path.name!r}) with observation={observation!r}"
    return lambda: as_policy(read_policy(path, *spaces), *spaces), call


def learner_state(rng, folder):
    learner = opegym.OFUL(features=3, arms=2, constraints="none", noise=1)
    learner.update([1, 2, 3], 1, 0.5)
    data = saved_bytes(learner, folder)
    edit = pick(rng, [edit_bytes, edit_archive]) if data.startswith(b"PK") else edit_bytes
    (path := folder / "state").write_bytes(edit(rng, data))
    return lambda: opegym.OFUL.load(path), "OFUL.load('state')"


TARGETS = [*[log_file] * 6, log_folder, stored_log, scanned_log, *[policy_file] * 2, learner_state]


def prepare(seed, number, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    rng = np.random.default_rng([seed, number])
    return pick(rng, TARGETS)(rng, folder)


def work(seed, folder, pipe):
    """For each number that arrives, send the call in words, and then its outcome and details."""
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    warnings.simplefilter("ignore")
    while True:
        number = pipe.recv()
        try:
            read, call = prepare(seed, number, folder)
        except Exception as error:  # A writer may refuse odd cells too.
            pipe.send(repr(error))
            pipe.send(("not written", ""))
            continue
        pipe.send(call)
        try:
            read()
            pipe.send(("read", ""))
        except opegym.OpegymError:
            pipe.send(("refused", ""))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "opegym_" in frame.filename][-1:] or frames[-1:]
            place = f"{Path(last[0].filename).name}, {last[0].name}"
            pipe.send((f"{type(error).__name__} in {place}", traceback.format_exc()))


def outcomes(seed, folder):
    """Yield each input's number, call, outcome and details. A worker that is lost is replaced."""
    context, number = multiprocessing.get_context("spawn"), 0
    while True:
        pipe, far_end = context.Pipe()
        worker = context.Process(target=work, args=(seed, folder, far_end), daemon=True)
        worker.start()
        far_end.close()
        try:
            outcome = ""
            while outcome not in ("crash", "hang"):
                pipe.send(number)
                call = pipe.recv()
                try:
                    outcome, details = pipe.recv() if pipe.poll(MOST_SECONDS) else ("hang", "")
                except EOFError:
                    worker.join()
                    outcome, details = "crash", f"The worker's exit code is {worker.exitcode}."
                yield number, call, outcome, details
                number += 1
        finally:
            worker.kill()
            worker.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, metavar="NUMBER", help="Repeat one input.")
    parser.add_argument("--failures", type=Path, help="Where failing inputs go.")
    options = parser.parse_args()
    counts, kept = Counter(), options.failures
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "input")
        if options.only is not None:
            read, call = prepare(options.seed, options.only, folder)
            print(call)
            print(read())
            return 0
        end = time.monotonic() + 60 * options.minutes
        for number, call, outcome, details in outcomes(options.seed, folder):
            counts[outcome] += 1
            if outcome not in HARMLESS and counts[outcome] <= 3:
                kept = kept or Path(tempfile.mkdtemp(prefix="opegym-fuzzing-"))
                saved = shutil.copytree(
                    folder, kept / f"{options.seed}-{number}", dirs_exist_ok=True
                )
                (saved / "_failure.txt").write_text(f"{call}\n{outcome}\n{details}")
                print(f"{outcome}: {call}, saved in {saved}", flush=True)
            if time.monotonic() > end:
                break
    failures = sum(count for outcome, count in counts.items() if outcome not in HARMLESS)
    print(f"{counts.total():,} inputs, {failures:,} failures")
    for outcome, count in counts.most_common():
        print(f"{count:>9,}  {outcome}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
