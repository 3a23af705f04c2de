"""Logs as users bring them, from Python and from the command line."""

import gzip
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import opegym
from support import codes

COLUMNS = {
    "episode": "patient",
    "step": "visit",
    "observation": "status",
    "action": "care",
    "reward": "outcome",
    "propensity": "chance",
}
POLICY = {"ill": "treat", "well": {"treat": 0.25, "wait": 0.75}}


def clinic():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 4, 400)
    frame = pd.DataFrame(
        {
            "patient": np.repeat(np.arange(400), lengths),
            "visit": np.concatenate([np.arange(n) for n in lengths]),
        }
    )
    treated, ill = rng.random(len(frame)) < 0.4, rng.random(len(frame)) < 0.5
    return frame.assign(
        status=np.where(ill, "ill", "well"),
        care=np.where(treated, "treat", "wait"),
        outcome=((treated == ill) + rng.normal(size=len(frame))).round(2),
        chance=np.where(treated, 0.4, 0.6),
    )


CLEAN = clinic()
LAST = CLEAN.patient != CLEAN.patient.shift(-1)
EXPECTED = opegym.evaluate(opegym.read_log(CLEAN, **COLUMNS), POLICY, method="wdr")


@pytest.fixture(params=["python", "command line"])
def evaluate(request, cli, tmp_path):
    """Evaluate a frame or a file's text, and return the result's dict or the error's message."""

    def run(table, policy=POLICY, method="wdr", name="log.csv", **changes):
        path, keywords = (
            tmp_path / name,
            {k: v for k, v in {**COLUMNS, **changes}.items() if v is not None},
        )
        data = table if isinstance(table, str | bytes) else table.to_csv(index=False)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        if request.param == "python":
            try:
                return opegym.evaluate(
                    opegym.read_log(path, **keywords), policy, method=method
                ).to_dict()
            except opegym.OpegymError as error:
                return str(error)
        if not isinstance(policy, str):
            (tmp_path / "policy.json").write_text(json.dumps(policy))
            policy = tmp_path / "policy.json"
        flags = [
            x
            for k, v in keywords.items()
            for x in (f"--{k}", ",".join(map(str, v)) if isinstance(v, list) else v)
        ]
        found = cli("evaluate", path, "--policy", policy, "--method", method, "--json", *flags)
        assert found.status == (2 if found.err else 0)
        return found.err or json.loads(found.out)

    return run


def csv(frame=CLEAN, **keywords):
    return frame.to_csv(index=False, **keywords)


def dated(spelling):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(CLEAN.patient + CLEAN.visit, "D")
    return CLEAN.assign(visit=days.dt.strftime(spelling))


SAME = {
    "labels and unequal episodes": CLEAN,
    "interleaved": CLEAN.sort_values(["visit", "patient"]),
    "newest first": CLEAN[::-1],
    "shuffled text ids": CLEAN.assign(patient="p" + CLEAN.patient.astype(str)).sample(
        frac=1, random_state=0
    ),
    "opaque ids, newest first": CLEAN.assign(
        patient=[f"{n * 7919 % 4001:x}z" for n in CLEAN.patient]
    )[::-1],
    "steps from 1": CLEAN.assign(visit=CLEAN.visit + 1),
    "timestamps": dated("%Y-%m-%dT%H:%M:%S").sample(frac=1, random_state=0),
    "day first": dated("%d/%m/%Y")[::-1],
    "terminated only": CLEAN.assign(terminated=np.where(LAST, "Yes", "no")),
    "semicolons and decimal commas": csv(sep=";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "tabs": csv(sep="\t"),
    "byte-order mark and CRLF": "\ufeff" + csv(lineterminator="\r\n"),
    "header case and spaces": csv(CLEAN.rename(columns=lambda name: f" {name.upper()} ")),
    "blank-looking rows": csv().replace("\n3,", "\n\n,,,,,\n  , ,,,,\n3,") + ",,,,,\n",
    "title": "Clinic export, May;2024\n,,,,,\n\n" + csv(),
    "padded title": "Outcome by care;;;;;\n" + csv(sep=";", decimal=","),
    "two files joined": csv(CLEAN[:99]) + csv(CLEAN[99:]),
}


@pytest.mark.parametrize("name", SAME)
def test_same_result_as_the_clean_table(evaluate, name):
    found = evaluate(SAME[name])
    assert (found["value"], found["interval"]["low"]) == pytest.approx(
        (EXPECTED.value, EXPECTED.interval.low)
    )


def test_other_containers(evaluate):
    lines = CLEAN.to_json(orient="records", lines=True)
    files = {
        "a.csv.gz": gzip.compress(csv().encode()),
        "a.jsonl": lines,
        "a.jsonl.gz": gzip.compress(lines.encode()),
        "a.parquet": CLEAN.to_parquet(),
    }
    for name, data in files.items():
        assert evaluate(data, name=name)["value"] == pytest.approx(EXPECTED.value)
    assert evaluate(csv().encode("utf-16"), encoding="utf-16")["value"] == pytest.approx(
        EXPECTED.value
    )


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda f: f.astype({"care": "category"}).set_index(["patient", "visit"]),
        lambda f: pl.from_pandas(f).cast({"care": pl.Categorical}),
    ],
)
def test_data_frames_keep_their_labels(convert, tmp_path):
    opegym.read_log(convert(CLEAN), **COLUMNS).save(tmp_path / "log.parquet")
    log = opegym.read_log(tmp_path / "log.parquet")
    assert list(log.to_pandas().action) == list(CLEAN.care)
    assert opegym.evaluate(log, POLICY, method="wdr").value == EXPECTED.value


def test_done_column_without_episode_ids(evaluate):
    frame = CLEAN.assign(done=LAST.astype(int)).drop(columns=["patient", "visit"])
    assert evaluate(frame, episode=None, step=None)["value"] == pytest.approx(EXPECTED.value)
    frame.loc[frame.index[-1], "done"] = 0
    found = evaluate(frame, episode=None, step=None)
    assert (found["diagnostics"]["unfinished_episodes"], found["warnings"][0]["code"]) == (
        1,
        "drop-out",
    )


def test_missing_and_placeholder_propensities(evaluate):
    without, placeholder = evaluate(CLEAN, propensity=None), evaluate(CLEAN.assign(chance=1))
    assert without["diagnostics"]["propensities"] == "estimated"
    assert any("confounder" in assumption for assumption in without["assumptions"])
    assert (placeholder["value"], placeholder["warnings"][0]["code"]) == (
        without["value"],
        "wrong-propensities",
    )


@pytest.mark.parametrize("method", ["auto", "wpdis", "model"])
@pytest.mark.parametrize("propensity", ["chance", None])
def test_a_deterministic_logger_gives_only_bounds(evaluate, method, propensity):
    frame = CLEAN.assign(care=np.where(CLEAN.status == "ill", "treat", "wait"), chance=1)
    found = evaluate(frame, "treat", method, propensity=propensity)
    assert (found["verdict"], found["value"]) == ("unidentified", None)
    assert found["interval"] == {"low": None, "high": None}  # No range of rewards is declared.
    assert found["diagnostics"]["uncovered_share"] == pytest.approx(0.71, abs=0.08)


def test_actions_numbered_from_one_or_never_taken(evaluate):
    frame = CLEAN.assign(care=CLEAN.care.map({"treat": 1, "wait": 2}))
    policy = {"ill": 1, "well": {1: 0.25, 2: 0.75}}
    assert evaluate(frame, policy)["value"] == pytest.approx(EXPECTED.value)
    assert evaluate(frame, policy, actions=[1, 2, 3])["value"] == pytest.approx(EXPECTED.value)
    assert "actions=" in evaluate(frame, {"ill": 3, "well": 1})
    assert evaluate(frame, {"ill": 3, "well": 1}, actions=[1, 2, 3])["verdict"] == "unidentified"


def changed(column, value):
    frame = CLEAN.astype({column: object})
    frame.loc[5, column] = value
    return frame


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (CLEAN.assign(chance=np.log(CLEAN.chance)), ["'chance'", "line 2", "log-probabilities"]),
        (CLEAN.assign(chance=100 * CLEAN.chance), ["'chance'", "line 2", "percentages"]),
        (changed("chance", "40%"), ["'chance'", "line 7", "Percentages"]),
        (changed("chance", 0), ["'chance'", "line 7", "probability 0"]),
        *(
            (changed("outcome", x), ["'outcome'", "line 7"])
            for x in (None, "NaN", np.inf, "#DIV/0!")
        ),
        (pd.concat([CLEAN, CLEAN[5:6]]), ["'visit'", f"line {len(CLEAN) + 2}", "twice"]),
        (changed("care", "Treat"), ["'Treat'", "one label"]),
        (CLEAN.assign(outcome="1,234", chance=1), ["'outcome'", "decimal="]),
        (
            CLEAN[:4].assign(
                patient=0, visit=["01/02/2024", "02/01/2024", "03/04/2024", "05/06/2024"]
            ),
            ["day or the month"],
        ),
        (csv() + "Total,,,,512.3,\n", [f"line {len(CLEAN) + 2}", "no value"]),
        (csv().replace("0.6\n", "0,6\n", 1), ["do not match its header"]),
        (csv().replace("well", "très bien").encode("cp1252"), ["UTF-8", "encoding="]),
    ],
    ids=lambda x: x[-1] if isinstance(x, list) else "",
)
def test_errors_name_the_cause(evaluate, table, words):
    message = evaluate(table)
    assert isinstance(message, str)
    assert [word for word in words if word not in message] == []


def test_bad_targets(evaluate):
    assert "sums to 0.9" in evaluate(CLEAN, [[1, 0], [0.5, 0.4]])
    assert "3 probabilities, but there are 2 actions" in evaluate(CLEAN, [[1, 0, 0]] * 2)
    assert "shape (2, 2)" in evaluate(CLEAN, [[1, 0]] * 5)
    assert "no entry for the observation 'well'" in evaluate(CLEAN, {"ill": "treat"})


@pytest.mark.parametrize("method", ["auto", "pdis", "dr"])
@pytest.mark.slow
def test_exploding_weights(evaluate, method, brief_training):
    rng = np.random.default_rng(0)
    care = np.where(rng.random((30, 200)) < 0.5, "treat", "wait")
    care[0] = "treat"
    rows = {
        "patient": np.arange(6000) // 200,
        "care": care.ravel(),
        "outcome": (care == "treat").ravel() * 1,
    }
    found = evaluate(
        pd.DataFrame(rows).assign(status=rng.normal(size=6000), chance=0.5),
        {"treat": 0.9, "wait": 0.1},
        method,
        step=None,
    )
    if method == "auto":  # Marginal ratios do not explode.
        assert (found["verdict"], found["value"]) == ("supported", pytest.approx(180, abs=0.5))
    else:
        assert found["verdict"] == "doubtful"
        assert 0 <= found["value"] <= 200


def test_every_form_of_target_gives_the_same_value():
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.tree import DecisionTreeClassifier

    treat = np.where(CLEAN.status == "ill", 1, 0.25)
    log = opegym.read_log(CLEAN.assign(p_treat=treat, p_wait=1 - treat, advice="wait"), **COLUMNS)
    examples = pd.DataFrame({"status": ["ill"] + ["well"] * 4})
    classifier = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["status"])), DecisionTreeClassifier()
    )
    forms = [
        [[1, 0], [0.25, 0.75]],
        pd.DataFrame({"wait": [0.75, 0], "treat": [0.25, 1]}, index=["well", "ill"]),
        pl.DataFrame({"status": ["well", "ill"], "wait": [0.75, 0], "treat": [0.25, 1]}),
        lambda status: {"treat": 1} if status == "ill" else [0.25, 0.75],
        classifier.fit(examples, ["treat", "treat", "wait", "wait", "wait"]),
        ["p_treat", "p_wait"],
        {"wait": "p_wait", "treat": "p_treat"},
    ]
    assert [opegym.evaluate(log, form, method="wdr").value for form in forms] == pytest.approx(
        [EXPECTED.value] * 7
    )
    always = [
        opegym.evaluate(log, form).value
        for form in ("advice", "wait", pd.Series("wait", ["ill", "well"]), {"wait": 1})
    ]
    assert always == pytest.approx([always[0]] * 4)


def test_a_column_target_may_use_what_the_observation_omits():
    advice = np.random.default_rng(1).choice(["treat", "wait"], len(CLEAN))
    log = opegym.read_log(CLEAN.assign(advice=advice), **COLUMNS, terminated=True)
    weights = ((CLEAN.care == advice) / CLEAN.chance).groupby(CLEAN.patient).cumprod()
    assert opegym.evaluate(log, "advice", method="pdis").value == pytest.approx(
        weights @ CLEAN.outcome / 400
    )
    estimate = opegym.evaluate(log, "advice")
    assert (estimate.method, codes(estimate)) == ("wdr", set())


def test_inspect_shows_how_the_file_was_understood(cli, tmp_path):
    (tmp_path / "log.csv").write_text(SAME["padded title"])
    shown = cli("inspect", tmp_path / "log.csv", "--action", "care", "--reward", "outcome").out
    for words in (
        "line 2",
        "decimal marks",
        "each row is an episode",
        "'treat', 'wait'",
        "'patient'",
    ):
        assert words in shown
