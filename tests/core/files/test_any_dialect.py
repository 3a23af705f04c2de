"""A random log, saved in a random dialect and format, reads back as it was or is refused clearly."""

import csv
import datetime
import gzip
import io
import json
import re
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opegym

TEXT = ["csv", "tsv"]
FORMATS = [*TEXT, "json", "jsonl", "parquet", "feather", "xlsx", "parts", "partitions"]
EPISODE_IDS = [
    lambda n: n,
    lambda n: f"ep{n + 8}",
    lambda n: f"{n + 8:03d}",
    lambda n: 2**62 + n,
    lambda n: ["1.1", "1.10", "1.100", "1.1000"][n],
]
LABELS = [
    [0, 1, 2],
    [-1, 2, 10],
    ["treat", "wait", "none"],
    ["a, b", 'say "hi"', "c;d"],
    ["été", "冬", "x|y"],
]
CLEAR_DATES = ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f", "%d %b %Y", "%B %d, %Y"]
UNCLEAR_DATES = ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y"]
NASTY = ["", " ", "1,5", "1.234", "1,234", "2.5", "NA", ".", "12%", "007", "9" * 25, "1e400"]
NASTY += ['5" wide', '"', "a,b;c\td|e", "two\nlines", "Total", "reward", "[1, 2]", "é", "31/12/26"]
NASTY_JSON = [None, True, 1, 2.5, 10**30, [], [1, "a"], {}, {"a": {"b": [None]}}, "\ud83d"]
UNUSED_NAMES = ["note", "price, net", "Unnamed: 0", "größe", "x.y", "weight", "2024"]


def pick(draw, *choices):
    return draw(st.sampled_from(choices))


@st.composite
def logs(draw):
    """Return the clean columns, in order of episode and step, and the episodes' lengths."""
    lengths = draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    rows = sum(lengths)

    def cells(strategy):
        return draw(st.lists(strategy, min_size=rows, max_size=rows))

    name, scale = pick(draw, *EPISODE_IDS), pick(draw, 1, 4, 100, 1000)
    steps = [step + 9 for length in lengths for step in range(length)]
    if draw(st.booleans()):
        start, gap = draw(st.integers(0, 365)), pick(draw, 1, 11, 31)
        first = datetime.datetime(2024, 1, 1) + datetime.timedelta(start)
        steps = [first + datetime.timedelta(gap * row) for row in range(rows)]
    return {
        "episode": [name(n) for n, length in enumerate(lengths) for _ in range(length)],
        "step": steps,
        "observation": cells(st.sampled_from(pick(draw, *LABELS))),
        "action": cells(st.sampled_from(pick(draw, *LABELS))),
        "reward": [x / scale for x in cells(st.integers(-3000, 3000))],
        "propensity": cells(st.sampled_from([0.25, 0.5, 0.125, 1e-05])),
        "done": [step == length - 1 for length in lengths for step in range(length)],
    }, lengths


class Writer:
    """Saves columns with random choices, and remembers whether any has two readings."""

    def __init__(self, draw, kind, folder):
        self.draw, self.kind, self.path = draw, kind, Path(folder, f"log.{kind}")
        self.may_refuse, self.lines = set(), None

    def maybe(self):
        return self.draw(st.booleans())

    def save(self, columns):
        rows = len(columns["reward"])
        odd = NASTY + NASTY_JSON * self.kind.startswith("json")
        unused = self.draw(st.lists(st.sampled_from(UNUSED_NAMES), max_size=3, unique=True))
        nasty = st.lists(st.sampled_from(odd), min_size=rows, max_size=rows)
        columns = columns | {name: self.draw(nasty) for name in unused}
        is_dated = isinstance(columns["step"][0], datetime.datetime)
        if is_dated and (self.kind in (*TEXT, "json", "jsonl") or self.maybe()):
            spelling = pick(self.draw, *CLEAR_DATES, *UNCLEAR_DATES)
            columns["step"] = [step.strftime(spelling) for step in columns["step"]]
            self.may_refuse |= {"step"} if spelling in UNCLEAR_DATES else set()
        case = pick(self.draw, str, str.upper, str.title)
        columns = {case(name): columns[name] for name in self.draw(st.permutations(list(columns)))}
        writers = {"csv": self.text, "tsv": self.text, "jsonl": self.json}
        (writers.get(self.kind) or getattr(self, self.kind))(columns)

    def grid(self, columns):
        """Return the rows under a title and among blank ones, and each data row's place."""
        title = pick(self.draw, [], [["Visits, 2024; final"]], [["Export"], [], ["by", "me"]])
        grid, places = [*title, list(columns)], []
        for row in zip(*columns.values(), strict=True):
            grid += pick(self.draw, [], [], [], [[]], [[""] * len(row)])
            places.append(len(grid))
            grid.append(list(row))
        return grid, places

    def text(self, columns):
        separator = "\t" if self.kind == "tsv" else pick(self.draw, ",", ";", "|")
        mark, end = pick(self.draw, ".", ","), pick(self.draw, "\n", "\r\n")
        flags = pick(self.draw, ("False", "True"), ("FALSE", "TRUE"), ("0", "1"), ("no", "yes"))
        quoting = pick(self.draw, csv.QUOTE_MINIMAL, csv.QUOTE_ALL)

        def spelt(cell):
            if isinstance(cell, float):
                return repr(cell).removesuffix(".0").replace(".", mark)
            return flags[cell] if isinstance(cell, bool) else cell

        def line(row):
            out = io.StringIO()
            csv.writer(out, delimiter=separator, quoting=quoting).writerow(map(spelt, row))
            return out.getvalue().removesuffix("\r\n") + end

        # 1,234 may be a thousand, and so may 1.234 where the separator suggests decimal commas.
        rewards = next(cells for name, cells in columns.items() if name.lower() == "reward")
        grouped = any(re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", str(spelt(x))) for x in rewards)
        self.may_refuse |= {"reward"} if grouped and (mark == "," or separator == ";") else set()
        grid, places = self.grid(columns)
        lines = [line(row) for row in grid]
        self.lines = ["".join(lines[:place]).count("\n") + 1 for place in places]
        self.write("".join(lines), end)

    def json(self, columns):
        quoted = self.maybe()
        rows = [
            {
                name: repr(cell) if quoted and isinstance(cell, float) else cell
                for name, cell in zip(columns, row, strict=True)
            }
            for row in zip(*columns.values(), strict=True)
        ]
        if self.kind == "json":
            return self.write(json.dumps(rows, indent=pick(self.draw, None, 2)), "\n")
        end = pick(self.draw, "\n", "\r\n", "\n\n")
        self.lines = [place * end.count("\n") + 1 for place in range(len(rows))]
        return self.write("".join(json.dumps(row) + end for row in rows), end)

    def write(self, text, end):
        text = text.removesuffix(end) if self.maybe() else text
        data = text.encode(pick(self.draw, "utf-8", "utf-8-sig"))
        if self.maybe():
            self.path, data = Path(f"{self.path}.gz"), gzip.compress(data)
        self.path.write_bytes(data)

    def xlsx(self, columns):
        book = pytest.importorskip("openpyxl").Workbook()
        if self.maybe():
            book.active.append(["Read me", "Each reward is in euros."])
            book.active = book.create_sheet("Data")
        grid, places = self.grid(columns)
        for row in grid:
            # A number in a cell has 15 digits, so long ids are kept as text.
            book.active.append([str(x) if type(x) is int and x > 10**15 else x for x in row])
        self.lines = [place + 1 for place in places]
        book.save(self.path)

    def parquet(self, columns):
        pq.write_table(pa.table(columns), self.path, row_group_size=pick(self.draw, 2, 100))

    def feather(self, columns):
        table = pa.table(columns)
        options = pa.ipc.IpcWriteOptions(compression=pick(self.draw, None, "lz4", "zstd"))
        new = pick(self.draw, pa.ipc.new_file, pa.ipc.new_stream)
        with new(self.path, table.schema, options=options) as file:
            file.write_table(table, max_chunksize=2)

    def parts(self, columns):
        table, pattern = pa.table(columns), pick(self.draw, "part.{}.parquet", "data_{}.parquet")
        self.path.mkdir()
        (self.path / "_SUCCESS").touch()
        for row in range(len(table)):
            pq.write_table(table[row : row + 1], self.path / pattern.format(row + 8))

    def partitions(self, columns):
        key = pick(self.draw, *(name for name in columns if name.lower() in ("episode", "action")))
        pq.write_to_dataset(pa.table(columns), self.path, partition_cols=[key], use_threads=False)


def episodes_of(columns, lengths):
    """Return the episodes as lists of steps. Ids need not say in which order they came."""
    names = ("observation", "action", "reward", "propensity")
    steps = zip(*(columns[name] for name in names), strict=True)
    return sorted([next(steps) for _ in range(length)] for length in lengths)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
@settings(max_examples=25)
@given(log=logs(), data=st.data())
def test_a_log_reads_back_equal_or_an_ambiguous_cell_is_named(kind, log, data):
    with tempfile.TemporaryDirectory() as folder:
        writer = Writer(data.draw, kind, folder)
        writer.save(log[0])
        try:
            found = opegym.read_log(writer.path)
        except opegym.OpegymError as error:
            named = re.match(r"Column '(\w+)', (line|row) \d+", str(error))
            if named and named[1].lower() in writer.may_refuse:
                return
            raise
    assert episodes_of(found.to_arrow().to_pydict(), found.lengths) == episodes_of(*log)
    assert found.terminated.all()


@pytest.mark.parametrize("kind", [*TEXT, "json", "jsonl", "xlsx"])
@settings(max_examples=10)
@given(log=logs(), data=st.data())
def test_a_reward_that_is_no_number_is_named_by_column_and_line(kind, log, data):
    columns, row = log[0], data.draw(st.integers(0, sum(log[1]) - 1))
    columns["reward"] = [float(round(x)) for x in columns["reward"]]
    columns["reward"][row] = pick(data.draw, "lots", "1.2.3", "<0.1")
    with tempfile.TemporaryDirectory() as folder:
        writer = Writer(data.draw, kind, folder)
        writer.save(columns)
        where = f"line {writer.lines[row]}" if writer.lines else f"row {row}"
        with pytest.raises(opegym.OpegymError, match=rf"(?i)Column 'reward', {where}\b"):
            opegym.read_log(writer.path)
