import json

import numpy as np
import pandas as pd
import pytest

import opegym
from support import FIX_IF_HOT, maintenance, run_python


@pytest.fixture
def saved(tmp_path):
    opegym.collect(maintenance(horizon=3), "uniform", 500, seed=0).save(tmp_path / "log.parquet")
    return tmp_path / "log.parquet"


def test_import_loads_nothing_heavy():
    script = (
        "import opegym, sys; print({'torch', 'numba', 'sklearn', 'matplotlib'} & set(sys.modules))"
    )
    assert run_python("-c", script).stdout.strip() == "set()"


def test_collect_inspect_evaluate(cli, tmp_path):
    path = tmp_path / "log.parquet"
    collect = ("collect", "Nonstationary-MDP-v0", "-o", path, "--seed", 0, "--set", "horizon=4")
    assert cli(*collect).status == 0
    assert "already exists" in cli(*collect).err
    assert json.loads(cli("inspect", path, "--json").out)["steps"] == 4000
    assert "changing dynamics found" in " ".join(cli("inspect", path).out.split())
    result = json.loads(cli("evaluate", path, "--policy", "optimal", "--gamma", 0.9, "--json").out)
    assert result["value"] == opegym.evaluate(opegym.read_log(path), "optimal", gamma=0.9).value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", "[[1, 0], [0, 1]]"),
        ("p.json", '{"0": {"0": 1}, "1": 1}'),
        ("p.csv", "1,0\n0,1\n"),
        ("p.csv", "1,0;0,0\n0,0;1,0\n"),
        ("p.csv", "0,1\n1,0\n0,1\n"),
        ("p.csv", "observation,1,0\n1,1,0\n0,0,1\n"),
        ("p.csv", ",0,1\n0,1,0\n1,0,1\n"),
        ("p.csv", "My policy\n\nObservation;Action\n1;1\n0;0\n"),
        ("p.csv", "observation,0,1,\n0,1,0,\n1,0,1,\n"),
        ("p.csv", "observation,0,1,Remarks\n0,1,0,checked\n1,0,1,\n"),
        ("p.npy", None),
    ],
)
def test_policy_files(cli, saved, name, text):
    path = saved.with_name(name)
    path.write_text(text) if text else np.save(path, FIX_IF_HOT)
    found = cli("evaluate", saved, "--policy", path, "--method", "pdis", "--json")
    assert (
        json.loads(found.out)["value"]
        == opegym.evaluate(opegym.read_log(saved), FIX_IF_HOT, method="pdis").value
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wait,treat\n1,0\n0,1\n", "which observation each is for"),
        ("observation,wait,treat\nlow,1,0\nhigh,,0.5\n", "line 3 sum to 0.5"),
        ("observation,wait,treet\nlow,1,0\nhigh,0,1\n", "'treet'"),
        ("observation,wait,treat\n", "no rows"),
    ],
)
def test_unclear_policy_files_are_refused(cli, tmp_path, text, message):
    (tmp_path / "log.csv").write_text("observation,action,reward\nlow,wait,0\nhigh,treat,1\n")
    (tmp_path / "p.csv").write_text(text)
    assert message in cli("evaluate", tmp_path / "log.csv", "--policy", tmp_path / "p.csv").err


def test_sb3_file_as_policy(cli, saved):
    model = pytest.importorskip("stable_baselines3").A2C("MlpPolicy", maintenance(), seed=0)
    model.save(saved.with_name("model.zip"))
    found = cli(
        "evaluate", saved, "--policy", saved.with_name("model.zip"), "--method", "pdis", "--json"
    )
    assert (
        json.loads(found.out)["value"]
        == opegym.evaluate(opegym.read_log(saved), model, method="pdis").value
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate nowhere.csv --policy uniform", "no file"),
        ("evaluate LOG --policy fix", "Unknown policy"),
        ("evaluate LOG --policy expert", "hidden state"),
        ("evaluate LOG --policy nowhere.json", "nowhere.json"),
        ("evaluate LOG --policy nowhere.csv", "nowhere.csv"),
        ("evaluate LOG --policy uniform --reward click", "Unknown reward column 'click'"),
        ("evaluate LOG --policy uniform --method best", "Unknown method"),
        ("evaluate LOG", "--policy"),
        ("collect Nothing-v0 -o x.parquet", "Cannot make"),
        ("collect Maintenance-POMDP-v0 -o x.parquet --set horizon", "NAME=VALUE"),
        ("collect Maintenance-POMDP-v0 -o x.parquet --seed -1", "seed"),
        ("collect Maintenance-POMDP-v0 -o x.csv", "Parquet"),
    ],
)
def test_bad_input_gets_one_message(cli, saved, arguments, message):
    found = cli(*(saved if word == "LOG" else word for word in arguments.split()))
    assert (found.status, found.out) == (2, "")
    assert message in found.err


def test_demo_needs_no_pytorch_and_saves_its_picture(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")  # It hides the real one.
    arguments = ("demo", "--episodes", 2000, "--plot", tmp_path / "demo.png")
    run = run_python("-m", "opegym", *arguments, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    truth, naive, ours = map(
        float, next(x for x in run.stdout.splitlines() if x.startswith("never")).split()[1:4]
    )
    assert (truth, naive, ours) == pytest.approx((-55.42, -2.33, -55.42), abs=4)
    assert (tmp_path / "demo.png").stat().st_size > 10_000


@pytest.mark.parametrize("command", ["evaluate", "compare"])
def test_the_device_is_passed_on_as_an_option(cli, saved, command):
    found = cli(command, saved, "--policy", "uniform", "--method", "pdis", "--device", "cpu")
    assert "'pdis' does not read the option device" in " ".join(found.out.split())


@pytest.fixture
def orders(tmp_path):
    rng = np.random.default_rng(0)
    dear = rng.random(1000) < 0.5
    columns = {
        "action": np.where(dear, "dear", "cheap"),
        "reward": dear + rng.normal(size=1000),
        "cost": 20 + 100 * dear + rng.normal(size=1000),
        "late:days": 2.0 - dear + rng.normal(size=1000),
        "region": rng.choice(["north", "south"], 1000),
    }
    pd.DataFrame(columns).assign(propensity=0.5).to_csv(tmp_path / "orders.csv", index=False)
    return tmp_path / "orders.csv"


def test_a_cost_with_guardrails_and_groups(cli, orders):
    cost = ("--outcome", "cost", "--minimize", "--by", "region")
    compare = ("compare", orders, "--policy", "dear", "--policy", "cheap", *cost)
    assert json.loads(cli(*compare, "--json").out)["deploy"] == "cheap"
    guarded = (*compare, "--guardrail", "late:days:lower:0.1")
    found = json.loads(cli(*guarded, "--json").out)
    assert (found["deploy"], found["guardrails"]["late:days"]["cheap"]["status"]) == (
        None,
        "broken",
    )
    assert found["groups"]["north"]["gain"]["cheap"]["value"] == pytest.approx(50, abs=8)
    assert "breaks the guardrail on 'late:days'" in cli(*guarded).out
    refused = cli(*compare, "--guardrail", "cost:0.1")
    assert (refused.status, "COLUMN:BETTER:MARGIN" in refused.err) == (2, True)

    evaluate = ("evaluate", orders, "--policy", "uniform", "--risk", 0.1, *cost)
    found = json.loads(cli(*evaluate, "--json").out)
    assert found["cvar"]["value"] > found["quantile"]["value"] > 120
    assert list(found["groups"]) == ["north", "south"]
    assert f"value {found['value']:.3f}, 95%" in cli(*evaluate).out


def test_a_distribution_of_doses_is_pointed_to_the_forms_that_work(cli, tmp_path):
    doses, path = np.random.default_rng(0).uniform(2, 3, 200), tmp_path / "doses.csv"
    columns = {"action": doses, "reward": doses, "propensity": 1.0, "dose(mg)": 2.5, "q": 1.0}
    pd.DataFrame(columns).to_csv(path, index=False)
    for text in ("norm(2.5,0.5)", "stats.expon(2)", "2,3"):
        said = " ".join(cli("evaluate", path, "--policy", text).err.split())
        assert all(words in said for words in ("a column of doses", "Python", "density:COLUMN"))
    for text in ("2.5", "dose(mg)", "density:q"):
        assert cli("evaluate", path, "--policy", text).status == 0
