"""No output of a command replaces an input or another output, or fails after the work."""

import io
import shutil
import sys
from pathlib import Path

import pytest

import opegym
from support import maintenance


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    opegym.collect(maintenance(horizon=2), "uniform", 100, seed=0).save("shards/0.parquet")
    shutil.copy("shards/0.parquet", "log.parquet")
    Path("saved").mkdir()
    for name in ("p.json", "m.npy", "model.zip", "stats.pkl", "saved/run_1_steps.zip"):
        Path(name).write_text("[[1, 0], [0, 1]]")
    Path("soft.html").symlink_to("log.parquet")
    Path("hard.html").hardlink_to("log.parquet")
    Path("shard.html").hardlink_to("shards/0.parquet")
    Path("alias").symlink_to("shards")
    return tmp_path


def contents(folder):
    paths = [path for path in folder.rglob("*") if "matplotlib" not in path.parts]
    return {path: path.read_bytes() for path in paths if path.is_file()}


EVALUATE, COLLECT = "evaluate --policy uniform", "collect Maintenance-POMDP-v0 --overwrite"
REFUSED = {
    "would change the input": [
        f"{EVALUATE} log.parquet --report log.parquet",
        f"{EVALUATE} log.parquet --report shards/../log.parquet",
        f"{EVALUATE} log.parquet --report ~/log.parquet",
        f"{EVALUATE} log.parquet --report missing/../log.parquet",
        f"{EVALUATE} log.parquet --report soft.html",
        f"{EVALUATE} soft.html --report log.parquet",
        f"{EVALUATE} log.parquet --report hard.html",
        f"{EVALUATE} shards --report alias/0.parquet",
        f"{EVALUATE} shards --report shards/new.parquet",
        f"{EVALUATE} shards --report shard.html",
        "evaluate log.parquet --policy p.json --report p.json",
        "evaluate log.parquet --policy model.zip --normalize stats.pkl --report stats.pkl",
        "compare log.parquet --policy mine=p.json --report p.json",
        "compare log.parquet --checkpoints run=saved --report saved/run_1_steps.zip",
        f"{COLLECT} --policy model.zip -o model.zip",
        "oful log.parquet --save log.parquet",
        "oful shards --replay log.parquet --save log.parquet",
        "oful log.parquet --matrices m.npy --save m.npy",
    ],
    "Two outputs": ["compare log.parquet --checkpoints saved --report a.png --plot ./a.png"],
    "Cannot write": [
        f"{EVALUATE} log.parquet --report shards",
        f"{EVALUATE} log.parquet --report {'x' * 300}",
        f"{COLLECT} -o p.json/log.parquet",
        "demo --plot p.json/a.png",
        "study regret -o p.json",
    ],
    "already exists": ["collect Maintenance-POMDP-v0 -o ~/log.parquet"],
}


@pytest.mark.parametrize(
    ("message", "command"), [(message, x) for message, all_ in REFUSED.items() for x in all_]
)
def test_a_harmful_output_is_refused_before_the_work(cli, home, message, command):
    before = contents(home)
    found = cli(*command.split())
    assert (found.status, found.out) == (2, "")
    assert message in found.err
    assert contents(home) == before


def test_a_page_in_the_logs_folder_can_be_made_again(cli, home):
    Path("shards/page.html").write_text("old")
    command = f"{EVALUATE} shards --method pdis --report shards/page.html"
    assert cli(*command.split()).status == 0
    assert "<html" in Path("shards/page.html").read_text()


def test_a_pipe_with_a_windows_code_page_takes_any_label(cli, tmp_path, monkeypatch):
    rows = "".join(f"{action},{row % 3},0.5\n" for row, action in enumerate("αβ" * 50))
    (tmp_path / "log.csv").write_text("action,reward,propensity\n" + rows, encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli("compare", tmp_path / "log.csv", "--policy", "α").status == 0
    pipe.seek(0)
    assert r"\u03b1" in pipe.read()


def test_our_own_words_fit_a_windows_code_page():
    log = opegym.collect(maintenance(), "uniform", 200, seed=0)
    gain = opegym.compare(log, {"fix": "always-fix"}, method="wpdis").gain("fix")
    assert b"wpdis - mean" in str(gain).encode("cp1252")
