import json
import sys

import numpy as np
import pandas as pd
import pytest

import opegym
from support import FIX_IF_HOT, maintenance, run_python


@pytest.fixture
def saved(tmp_path):
    opegym.collect(maintenance(horizon=3), "uniform", 500, seed=0).save(tmp_path / "log.parquet")
    return tmp_path / "log.parquet"


def test_collect_inspect_evaluate(cli, tmp_path):
    path = tmp_path / "log.parquet"
    collect = ("collect", "Nonstationary-MDP-v0", "-o", path, "--seed", 0, "--set", "horizon=4")
    assert cli(*collect).status == 0
    assert "already exists" in cli(*collect).err
    assert json.loads(cli("inspect", path, "--json").out)["steps"] == 4000
    assert "changing-dynamics failed" in " ".join(cli("inspect", path).out.split())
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


@pytest.mark.slow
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


OWN_ESTIMATOR = """
import opegym

class Mine(opegym.Estimator):
    premises = (opegym.Premise.KNOWN_PROPENSITIES, opegym.Premise.OVERLAP)

    def estimate(self, data, nuisances):
        weighted = lambda batch: nuisances.cumulative_ratio(batch) * batch.log.reward
        return data.mean(lambda batch: batch.discounted_sums(weighted(batch), 1))

mine = Mine()
"""


def test_an_estimator_of_ones_own_is_imported(cli, saved, monkeypatch):
    saved.with_name("own_estimator.py").write_text(OWN_ESTIMATOR)
    monkeypatch.chdir(saved.parent)
    monkeypatch.setattr("sys.path", list(sys.path))
    command = ("evaluate", saved, "--policy", "fix-if-hot", "--json", "--method")
    expected = json.loads(cli(*command, "pdis").out)["value"]
    for name in ("own_estimator:Mine", "own_estimator:mine"):
        found = json.loads(cli(*command, name).out)
        assert (found["method"], found["value"]) == ("Mine", pytest.approx(expected))
    assert "Cannot import the estimator" in cli(*command, "own_estimator:absent").err
    assert "must name an Estimator" in cli(*command, "json:loads").err

    few = ("--replications", 1, "--workers", 1, "--only", "scenario=thompson-bandit")
    assert cli("study", "trust", "--estimator", "own_estimator:Mine", *few).status == 0
    assert set(pd.read_csv("trust.csv").query("method == 'yours'").chosen) == {"Mine"}


@pytest.mark.parametrize("q_columns", ["0=q0,1=q1", "q0,q1"])
def test_columns_of_predictions(cli, tmp_path, q_columns):
    rng = np.random.default_rng(0)
    x, q0, q1, reward = rng.normal(size=(4, 500))
    chance = rng.uniform(0.3, 0.7, 500)
    action = (rng.random(500) < chance).astype(int)
    columns = {"x": x, "q0": q0, "q1": q1, "p": chance, "action": action, "reward": reward}
    pd.DataFrame(columns).to_csv(tmp_path / "log.csv", index=False)
    models = ("--propensity-model", "1=p", "--q-model", q_columns, "--method", "dr")
    found = cli(
        "evaluate", tmp_path / "log.csv", "--observation", "x", "--policy", 1, *models, "--json"
    )
    by_hand = np.mean(q1 + action / chance * (reward - q1))
    assert json.loads(found.out)["value"] == pytest.approx(by_hand)


def test_a_column_of_chances_of_dropping_out(cli, tmp_path):
    rng = np.random.default_rng(0)
    leaves = np.arange(400) % 4 == 0
    first = pd.DataFrame({"episode": np.arange(400), "step": 0, "truncated": leaves, "risk": 0.5})
    rows = pd.concat([first, first[~leaves].assign(step=1)])
    rows = rows.assign(action=rng.integers(2, size=len(rows)), propensity=0.5, reward=1.0)
    rows.to_csv(tmp_path / "log.csv", index=False)
    flags = ("--horizon", 2, "--policy", "uniform", "--method", "pdis", "--dropout-model", "risk")
    found = json.loads(cli("evaluate", tmp_path / "log.csv", *flags, "--json").out)
    assert found["value"] == pytest.approx(2 * 0.75 / 0.5)


def test_a_large_folder_is_scanned_whatever_the_flags(cli, tmp_path, monkeypatch):
    table = pd.DataFrame({"action": [0, 1] * 50, "reward": 1.0, "who": np.arange(100) // 4, "n": 2})
    opegym.read_log(table).save(tmp_path / "0.parquet")
    command = ("inspect", tmp_path, "--unit", "who", "--weight", "n", "--json")
    loaded = json.loads(cli(*command).out)
    monkeypatch.setattr("opegym.cli.inputs._MOST_STEPS_IN_MEMORY", 10)
    monkeypatch.setattr(opegym, "read_log", None)
    scanned = json.loads(cli(*command).out)
    for facts in (loaded, scanned):
        assert (facts["units"], facts["weights"]) == (25, "2 to 2")
