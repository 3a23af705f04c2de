"""A policy's table is matched to the log by its columns' names, or by the labels in them."""

import io

import pandas as pd
import pytest

from opegym import OpegymError
from opegym_core.data.spaces import CONSTANT, Finite, Product, grid
from opegym_core.files.reading.policies import from_frame, read_policy

WORDS = (Finite(["ill", "well"]), Finite(["treat", "wait"]))
NUMBERS = (grid(3), grid(3))
CARE = {"ill": "treat", "well": "wait"}
SHIFT = {0: 1, 1: 2, 2: 0}
CHANCES = pd.DataFrame({"observation": ["well", "ill"], "wait": [1, 0], "treat": [0, 1]})


def choices(policy):
    return {key: max(row, key=row.get) for key, row in policy.items()}


@pytest.fixture
def read(tmp_path):
    def read(text, spaces, *names):
        (tmp_path / "policy.csv").write_text(text)
        return read_policy(tmp_path / "policy.csv", *spaces, *names)

    return read


@pytest.mark.parametrize(
    ("text", "spaces", "expected"),
    [
        ("best,state\n1,0\n2,1\n0,2\n", NUMBERS, SHIFT),
        ("Action,s\n1,0\n2,1\n0,2\n", NUMBERS, SHIFT),
        (",state,action,visits\n0,2,0,1\n1,0,1,2\n2,1,2,0\n", NUMBERS, SHIFT),
        (",s,action\n0,2,0\n1,0,1.0\n2,1,2\n", NUMBERS, SHIFT),
        ("s,a\n0,1\n1,1\n2,0\n", NUMBERS, {0: 1, 1: 1, 2: 0}),
        (pd.Series(SHIFT).to_csv(), NUMBERS, SHIFT),
        (pd.Series([0, 1]).to_csv(), (grid(2), grid(2)), {0: 0, 1: 1}),
        (pd.Series(SHIFT, name="best").to_csv(), NUMBERS, SHIFT),
        (pd.Series(CARE).to_csv(), WORDS, CARE),
        (CHANCES.to_csv(), WORDS, CARE),
        (CHANCES.assign(action=["wait", "treat"], n=[5, 7]).to_csv(), WORDS, CARE),
        ("severity,care,\nill,treat,\nwell,wait,\n", WORDS, CARE),
        ("why,care,severity\nx,Treat,ILL\n,wait,well\n", WORDS, CARE),
        ("severity;treat;wait\nill;0,75;0,25\nwell;;1\n", WORDS, CARE),
        ("s,action\n1.1,0\n1.10,1\n", (Finite(["1.1", "1.10"]), grid(2)), {"1.1": 0, "1.10": 1}),
        (
            "y,action,x\n0,2,1\n1,0,0\n",
            (Product((grid(2), grid(2)), "dict", ("x", "y")), grid(3)),
            {(1, 0): 2, (0, 1): 0},
        ),
        ("i,j,a\n0,0,1\n0,1,1\n1,0,1\n", (grid(2, 2), grid(2)), {(0, 0): 1, (0, 1): 1, (1, 0): 1}),
    ],
)
def test_tables_as_people_save_them(read, text, spaces, expected):
    assert choices(read(text, spaces)) == expected


def test_the_logs_own_names_settle_which_column_is_which(read):
    text = "dose,stage\n1,0\n2,1\n0,2\n"
    assert choices(read(text, NUMBERS, ("stage", "dose"))) == SHIFT
    with pytest.raises(OpegymError, match=r"actions in 'dose'.*actions in 'stage'"):
        read(text, NUMBERS)


def test_tables_without_observations(read):
    assert read("wait,treat\n0.25,0.75\n", WORDS) == {"wait": 0.25, "treat": 0.75}
    assert read("care\ntreat\n", (CONSTANT, WORDS[1])) == {"treat": 1}
    assert read("2,1\n1,0\n0,1\n", (grid(2), Finite([1, 2]))).tolist() == [[0, 1], [1, 0]]
    assert read("0.5,0.5\n1,0\n", (grid(2), grid(2))).tolist() == [[0.5, 0.5], [1, 0]]


@pytest.mark.parametrize(
    ("text", "spaces", "message"),
    [
        ("severity,new,old\nill,treat,wait\nwell,wiat,wait\n", WORDS, "actions in 'new'.*in 'old'"),
        ("s,rank,action\n0,2,1\n1,0,2\n2,1,0\n", NUMBERS, "observations in 's'.*in 'rank'"),
        (pd.Series([1, 1, 1]).to_csv(), NUMBERS, "probabilities in '0'.*actions in '0'"),
        (",s,action,q\n0,0,0,0.5\n1,0,1,0.5\n", NUMBERS, "two different rows for 0.*line 3"),
        ("state,action\n0,1\n1,\n", NUMBERS, "'action', line 3"),
        (
            "b,a,action\n0,1,2\n1,0,0\n",
            (Product((grid(2), grid(2)), "dict", ("x", "y")), grid(3)),
            "Name them as the log does: 'x', 'y'",
        ),
        ("state,treat,Treat\nill,1,0\n", WORDS, "two columns for one action"),
        ("severity,care\nill,x\nwell,y\n", WORDS, "a column for each action"),
        ("severity,care\nill,treat\nwell,wait\n", (CONSTANT, WORDS[1]), "no observation column"),
    ],
)
def test_unclear_tables_are_refused(read, text, spaces, message):
    with pytest.raises(OpegymError, match=message):
        read(text, spaces)


@pytest.mark.parametrize("name", ["parquet", "feather", "json", "jsonl", "xlsx", "csv.gz"])
def test_every_format(tmp_path, name):
    path = tmp_path / f"policy.{name}"
    if name == "xlsx":
        pytest.importorskip("openpyxl")
    if name.startswith("json"):
        CHANCES.to_json(path, orient="records", lines=name == "jsonl")
    else:
        getattr(CHANCES, {"xlsx": "to_excel", "csv.gz": "to_csv"}.get(name, f"to_{name}"))(path)
    assert choices(read_policy(path, *WORDS)) == CARE


@pytest.mark.parametrize("saved", [pd.Series(CARE), CHANCES.set_index("observation")])
def test_a_sheet_whose_index_has_no_name(tmp_path, saved):
    pytest.importorskip("openpyxl")
    saved.rename_axis(None).to_excel(tmp_path / "policy.xlsx")
    assert choices(read_policy(tmp_path / "policy.xlsx", *WORDS)) == CARE


@pytest.mark.parametrize(
    "frame",
    [
        CHANCES.set_index("observation"),
        CHANCES.set_index("observation").rename_axis(None).assign(why="x"),
        CHANCES[::-1],
        pd.read_csv(io.StringIO(CHANCES.to_csv())),
    ],
)
def test_data_frames_with_any_index(frame):
    assert choices(from_frame(frame, *WORDS)) == CARE


def test_chances_beside_a_column_of_actions_are_never_dropped(read):
    table = "observation,action,Probability\nill,treat,1\nwell,wait,{}\n"
    assert choices(read(table.format(1), WORDS)) == CARE
    with pytest.raises(OpegymError, match=r"line 3.*give each action a column"):
        read(table.format(0.6), WORDS)
