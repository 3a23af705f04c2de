"""Each column of a text table is typed by its role, and nothing is misread in silence."""

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym_core import limits
from opegym_core.data.log import NO_TIME_LIMIT
from opegym_core.data.spaces import Box

RNG = np.random.default_rng(0)
X = RNG.normal(size=200).round(4)
FRAME = pd.DataFrame(
    {"x": X, "action": RNG.integers(2, size=200), "reward": RNG.integers(9, size=200)}
)


@pytest.fixture
def read(tmp_path):
    def run(table, **keywords):
        text = table if isinstance(table, str) else table.to_csv(index=False)
        (tmp_path / "log.csv").write_bytes(text.encode())
        return opegym.read_log(tmp_path / "log.csv", **keywords)

    return run


def column(name, cells, separator=",", **others):
    """A file with the cells under `name`, and with rewards that count its rows."""
    table = {"action": "a", "reward": range(len(cells)), **others, name: cells}
    return pd.DataFrame(table).to_csv(index=False, sep=separator)


def with_cell(cell, name="x"):
    frame = FRAME.astype({name: object})
    frame.loc[7, name] = cell
    return frame


@pytest.mark.parametrize(
    "pair",
    [
        ["1.1", "1.10"],
        ["007", "7"],
        ["3,1", "3,10"],
        ["1e3", "1000"],
        ["0x10", "16"],
        ["-1234567890123456789", "-1234567890123456788"],
        ["-9000000000000000000", "9000000000000000000"],
        ["123456789012345678901", "123456789012345678902"],
    ],
)
def test_spellings_that_would_merge_stay_apart(read, pair):
    assert len(read(column("episode", pair))) == 2
    assert len(set(read(column("who", pair), unit="who").unit)) == 2
    for role in ("action", "observation", "unused"):
        assert read(column(role, pair)).to_pandas()[role].tolist() == pair


def test_numbers_stay_numbers_in_numeric_order(read):
    assert read(column("action", ["10", "9", "10.0"])).info.action_space.labels == range(9, 11)
    assert read(column("episode", ["10", "9", "11"])).reward.tolist() == [1, 0, 2]
    log = read(column("observation", [*X, "0.5", "0.50", "0.0", "-0.0"]))
    assert log.observation[:, 0].tolist() == [*X, 0.5, 0.5, 0, 0]


def test_declared_labels_say_what_text_stands_for(read):
    text = column("action", ["1.10", "1.1"])
    assert read(text, actions=["1.1", "1.10"]).action.tolist() == [1, 0]
    assert read(text, actions=[1.1, 2]).action.tolist() == [0, 0]


@pytest.mark.parametrize("cell", ["", "NA", ".", "?", "-", "\\N", "<NA>", "#NULL!", "None"])
def test_a_lone_feature_may_have_gaps(read, cell):
    expected = np.where(np.arange(200) == 7, np.nan, X)
    for log in (
        read(with_cell(cell), observation="x"),
        read(
            with_cell(cell)
            .to_csv(sep=";")
            .replace("0.", "0,")
            .replace("1.", "1,")
            .replace("2.", "2,")
            .replace("3.", "3,"),
            observation="x",
        ),
        opegym.read_log(with_cell(cell or np.nan).astype({"x": str}), observation="x"),
    ):
        np.testing.assert_array_equal(log.observation[:, 0], expected)


@pytest.mark.parametrize(
    ("name", "cell"), [("x", "<0.1"), ("x", "1,5"), ("action", "l"), ("reward", "two")]
)
def test_an_odd_cell_among_numbers_is_refused(read, name, cell):
    with pytest.raises(opegym.OpegymError, match=f"'{name}', line 9, has '{cell}'"):
        read(with_cell(cell, name), observation="x")


def test_labels_that_resemble_numbers_or_gaps(read):
    assert read(with_cell("none", "action")).info.action_space.labels == ("0", "1", "none")
    for cells in (["none", "10", "20"], ["NA", "EU"], ["(0.5, 1.5]", "(1.5, 2.5]"], ["1", "end"]):
        assert read(column("observation", cells)).to_pandas().observation.tolist() == cells


def test_a_data_frames_text_labels_are_kept(tmp_path):
    frame = pd.DataFrame(
        {"observation": ["1.5", "10"], "action": ["2", "10"], "reward": ["1", "2"]}
    )
    opegym.read_log(frame.assign(code="7")).save(tmp_path / "log.parquet")
    found = opegym.read_log(tmp_path / "log.parquet").to_pandas()
    assert found[[*frame, "code"]].to_numpy().tolist() == [
        ["1.5", "2", 1, "7"],
        ["10", "10", 2, "7"],
    ]


@pytest.mark.parametrize(("last", "known"), [("", False), ("None", False), ("end", True)])
def test_next_observations_are_typed_with_the_observations(read, last, known):
    log = read(column("next_observation", ["2", last], observation=[1, 2], episode=0))
    assert list(log.info.observation_space.labels) == (["1", "2", "end"] if known else [1, 2])
    assert log.final_known.tolist() == [known]


@pytest.mark.parametrize(
    "spell",
    [str, repr, lambda x: str(x.tolist()), lambda x: str(tuple(x)), lambda x: str(x[:, None])],
)
def test_arrays_saved_as_text(read, spell):
    vectors = X.reshape(-1, 2)
    log = read(column("observation", [spell(x) for x in vectors]))
    assert log.info.observation_space == Box((2,))
    np.testing.assert_array_equal(log.observation, vectors)


@pytest.mark.parametrize(
    "steps",
    [
        ["9", "10", "11"],
        ["0.25", "0.5", "1.75"],
        ["2 days 01:00:00", "2 days 03:00:00", "10 days 00:00:00"],
        ["day 9", "day 10", "day 11"],
        ["12.2023", "01.2024", "02.2024"],
        ["31122023", "11012024", "02022024"],
        ["311223", "010124", "020124"],
        ["31/12/23", "13/01/24", "01/02/24"],
        ["Dec 2023", "Jan 2024", "April 2024"],
        ["December 31st, 2023", "January 2nd, 2024", "April 1st, 2024"],
        ["Q4 2023", "Q1 2024", "Q2 2024"],
        ["2024-W9", "2024-W10", "2025-W1"],
        ["1/13/2024 12:30 AM", "1/13/2024 9:05 AM", "1/13/2024 12:10 PM"],
        ["2024-01-03 01:30:00 UTC", "2024-01-03 01:30:00.123 UTC", "2024-01-03 01:30:00.5 UTC"],
        ["2024-11-03 01:50:00 EDT", "2024-11-03 01:10:00 EST", "2024-11-03 01:20:00 EST"],
        ["2024-01-03T09:00:00+09:00", "2024-01-03T01:00:00Z", "2024-01-02T21:00:00-05:00"],
        [
            "Wed, 31 Jan 2024 23:00:00 +0100",
            "Wed, 31 Jan 2024 22:30:00 GMT",
            "Thu, 01 Feb 2024 01:00:00 +0000",
        ],
        [f"2024-01-03 01:30:00.00000000{n}" for n in (1, 2, 3)],
        [f"170000000000000000{n}" for n in (1, 2, 3)],
    ],
    ids=lambda steps: steps[0],
)
def test_steps_are_put_in_order(read, steps):
    shuffled = [steps[2], steps[0], steps[1]]
    assert read(column("step", shuffled, episode=1)).reward.tolist() == [1, 2, 0]


@pytest.mark.parametrize("form", ["%d/%m/%y", "%m/%d/%y", "%d-%b-%y"])
@pytest.mark.parametrize(("count", "every"), [(30, "MS"), (108, "MS"), (108, "ME"), (90, "D")])
def test_a_short_year_is_not_taken_for_the_day(read, form, count, every):
    steps = pd.date_range("2015-01-01", periods=count, freq=every).strftime(form)
    assert read(column("step", steps, episode=1)).reward.tolist() == list(range(count))


def test_a_short_year_comes_first_only_if_order_and_span_agree(read):
    days = ["24/01/31", "24/02/01", "24/03/15"]
    assert read(column("step", days, episode=1)).reward.tolist() == [0, 1, 2]
    months = pd.date_range("2015-01-01", periods=108, freq="MS")
    for steps in (days[::-1], months.strftime("%y/%m/%d"), months[::-1].strftime("%d/%m/%y")):
        with pytest.raises(opegym.OpegymError, match="the year, the day or the month comes first"):
            read(column("step", steps, episode=1))


def test_part_of_a_date_needs_the_files_order(read):
    assert read(column("step", [12000, 22000, 12000])).lengths.tolist() == [2, 1]
    months = ["Dec-23", "Jan-24", "Feb-24"]
    assert read(column("step", months, episode=1)).reward.tolist() == [0, 1, 2]
    for steps in (["Dec-31", "Jan-02"], ["23:50", "00:10"], ["Dec", "Jan"], ["22000", "121999"]):
        with pytest.raises(opegym.OpegymError, match=r"line 3.*whole date"):
            read(column("step", steps, episode=1))


@pytest.mark.parametrize(
    "words", [["Y", "N"], ["yes", "No"], ["WAHR", "FALSCH"], ["True", "False"]]
)
def test_words_as_rewards_and_flags(read, words):
    assert read(column("reward", words)).reward.tolist() == [1, 0]
    assert read(column("done", words[::-1])).lengths.tolist() == [2]


@pytest.mark.parametrize(
    "unused", [["3,7", "4,9"], ["52,000", "48,500"], ["1.2.3", "[1 ..."], ["Total", "two\nlines"]]
)
def test_an_unused_column_affects_nothing(read, unused):
    log = read(column("reward", ["1.250", "2.500"], unused=unused))
    assert log.reward.tolist() == [1.25, 2.5]
    assert log.info.notes == read(column("reward", ["1.250", "2.500"])).info.notes


def test_only_used_columns_settle_a_decimal_mark(read):
    rewards = ["1,250", "2,500"]
    assert read(column("reward", rewards, ";", propensity="0,5")).reward.tolist() == [1.25, 2.5]
    assert read(column("reward", rewards, propensity="0.5")).reward.tolist() == [1250, 2500]
    for keywords in ({}, {"observation": "app"}):
        with pytest.raises(opegym.OpegymError, match="decimal="):
            read(column("reward", rewards, ";", app="2.1"), **keywords)


def test_unused_columns_are_typed_each_on_its_own(read):
    extras = {"n": ["1", "NA"], "p": ["0,5", "1"], "q": ["0.25", ""], "pay": ["52,000", "1"]}
    found = read(column("site", ["007", "8"], **extras)).extras.to_pydict()
    assert found == extras | {
        "n": [1, None],
        "p": [0.5, 1],
        "q": [0.25, None],
        "site": ["007", "8"],
    }


def test_an_unused_column_may_name_the_action_none(read):
    advice = ["none", *["10"] * 99]
    assert read(column("action", advice, advice=advice)).extras["advice"].to_pylist() == advice


def test_an_unused_column_keeps_what_numbers_would_lose(read):
    log = read(column("action", ["1.1", "1.10"], advice="1.10", user=[str(2**53 + 1), ""]))
    assert log.extras.to_pydict() == {"advice": ["1.10"] * 2, "user": [str(2**53 + 1), None]}


def test_a_round_id_as_r_writes_it(read):
    assert read(column("episode", ["1e+05", "99999", "100001"])).reward.tolist() == [1, 0, 2]


def test_steps_with_two_readings_are_read_in_the_files_order(read):
    assert read(column("step", ["t-1", "t-2", "t-3"] * 2)).lengths.tolist() == [3, 3]
    assert read(column("step", ["1.1", "1.2", "2.1"], episode=1)).reward.tolist() == [0, 1, 2]


@pytest.mark.parametrize("words", [["yes", "no"], ["True", "False"]])
def test_words_as_another_outcome(read, words):
    log = read(column("died", words * 20, propensity=1.0))
    assert opegym.read_log(log, reward="died").reward.tolist() == [1, 0] * 20
    assert opegym.evaluate(log, "a", method="is", outcome="died").value == pytest.approx(0.5)


def test_json_says_what_is_text(tmp_path):
    rows = {"episode": ["1", "2"], "observation": ["1", "2"], "action": ["1.1", "1.2"], "x": "7"}
    frame = pd.concat([pd.DataFrame(rows)] * 10).assign(reward="1.5")
    frame.to_json(tmp_path / "log.json", orient="records")
    found = opegym.read_log(tmp_path / "log.json").to_pandas()
    assert found[["observation", "action", "x", "reward"]].iloc[0].tolist() == [
        "1",
        "1.1",
        "7",
        1.5,
    ]


@pytest.mark.parametrize("orient", ["split", "table", "index"])
def test_other_json_layouts_are_named(tmp_path, orient):
    FRAME[:2].to_json(tmp_path / "log.json", orient=orient)
    with pytest.raises(opegym.OpegymError, match="orient='records'"):
        opegym.read_log(tmp_path / "log.json")


def test_merged_cells_are_named(tmp_path):
    pytest.importorskip("openpyxl")
    frame = FRAME[:2].assign(episode=1, step=[0, 1]).set_index(["episode", "step"])
    frame.to_excel(tmp_path / "log.xlsx")
    with pytest.raises(opegym.OpegymError, match=r"line 3.*merged"):
        opegym.read_log(tmp_path / "log.xlsx")


def test_a_separator_that_ends_only_the_header(read):
    assert read("action,reward,\r\na,1\r\nb,2\r\n").reward.tolist() == [1, 2]


def test_quotes(read):
    with pytest.warns(UserWarning, match="Line 2 .* cell of 3 lines"):
        stray = read('action,reward,note\na,1,"5 inch\nb,2,ok\na,3,pipe 5"\nb,4,ok\n')
    assert any("cell of 3 lines" in note for note in stray.info.notes)
    with pytest.warns(UserWarning, match="cell of 2 lines"):
        valid = read('action,reward,note\na,1,"basket:\napple,2,ripe"\nb,4,ok\n')
    assert valid.reward.tolist() == [1, 4]
    spaced = read('action, reward, note\n"a", 1, "x, y"\n"b", 2, "one,\ntwo"\n')
    assert spaced.extras["note"].to_pylist() == ["x, y", "one,\ntwo"]


TOTAL = FRAME.reward.sum()
LINES = 'Title\n\naction,reward,note\n\na,1,"two\r\nlines"\n  \n,,\nb,2,\n'
REFUSED = {
    "a cell after blank and long rows": (LINES + "a,x,\n", "line 10, has 'x'"),
    "a short row after those": (LINES + "a,1", "line 10 has 2 cells"),
    "cut inside quotes": ('action,reward\n"a","10.5"\n"b","1', "line 3 is never closed"),
    "a quote left open": ('action,reward,n\na,1,"5 in\nb,2,ok\n', "line 2 is never closed"),
    "row names": ('"action","reward"\n"1","a",1\n', "line 2.*row.names=FALSE"),
    "an escaped quote": ('action,reward,n\na,1,"say \\"hi\\", ok"\n', "line 2.*backslash"),
    "extremes": ("name,action,reward\np1,0,1\np2,1,5\nMin,0,1\nMax,1,5\n", "line 4.*sums up"),
    "an unnamed total": ("n,action,reward\n" + "p1,0,2\n" * 5 + ",0,10\n", "line 7.*sums up"),
    "a lone word among few ids": (column("episode", [1, 2, 3, "SD"]), "line 5"),
    "a dash or a minus": (column("step", ["T-3", "T-2"], episode=1), "line 3.*minus"),
    "the same without episodes": (column("step", ["Day -7", "Day -3"] * 2), "line 3.*minus"),
    "year and month": (column("step", ["2023.9", "2023.10"], episode=1), "line 3.*two numbers"),
    "day and month": (column("step", ["30.11", "15.12"], episode=1), "line 3.*two numbers"),
    "an unknown date": (column("step", ["2023m9", "2023m10"], episode=1), "line 2.*YYYY-MM-DD"),
    "an ambiguous zone": (
        column("step", ["2024-01-03 01:30 CST", "2024-01-03 01:40 UTC"], episode=1),
        "line 2.*time zone",
    ),
    "a labelled total": ("action,reward\na,1\nb,2.5\nTotal,3.5\n", "line 4.*sums up"),
    "a labelled mean": ("action,reward\na,1\nb,2\nAverage,1.5\n", "line 4.*sums up"),
    "a bare total": (FRAME.to_csv(index=False) + f"1,1,{TOTAL}\n", "line 202.*sums up"),
    "subtotals": ("action,reward\na,1\na,2\na Total,3\nb,4\nb,4\nb Total,8\nc,1\n", "line 4.*sums"),
    "rounded ids": (column("episode", ["1.23457E+15", "1.23458E+15"]), "line 2.*rounded"),
    "a word among ids": (column("episode", [*range(99), "unknown"]), "line 101"),
    "a shortened array": (column("observation", ["[0.5 1.5]", "[0.5 ... 1.5]"]), "line 3.*middle"),
    "numbers with units": (column("observation", [f"{x}%" for x in X]), "line 2.*its unit"),
    "day or month": (column("step", ["01022024", "02012024"], episode=1), "day or the month"),
    "words as steps": (column("step", ["first", "second"], episode=1), "line 2.*or dates"),
    "an unknown zone": (
        column("step", ["2024-01-03 01:30 IST", "2024-01-03 01:40 UTC"], episode=1),
        "line 2.*time zone",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_with_the_line(read, name):
    text, words = REFUSED[name]
    with pytest.raises(opegym.OpegymError, match=words):
        read(text)


def test_a_reward_may_equal_the_sum_by_chance(read):
    assert read(column("reward", [1, 2, 3])).steps == 3
    assert read(column("reward", [1, -1] * 20 + [1, 1])).steps == 42


LENGTHS = [2, 3, 3, 1, 3, 3, 2]
ENDS, CUT = np.cumsum(LENGTHS) - 1, np.array([False, True, True, False, False, True, False])
ROWS = np.arange(sum(LENGTHS))
D4RL = pd.DataFrame(
    {
        "observations": ROWS % 2,
        "actions": ROWS % 3,
        "rewards": 1.0 * ROWS,
        "terminals": np.isin(ROWS, ENDS[~CUT]),
        "timeouts": np.isin(ROWS, ENDS[CUT]),
    }
)


def test_d4rl_names(read):
    log = read(D4RL)
    assert (log.lengths.tolist(), log.truncated.tolist()) == (LENGTHS, CUT.tolist())
    assert (log.observation.tolist(), log.extras) == (D4RL.observations.tolist(), None)
    assert NO_TIME_LIMIT not in log.info.notes
    namesakes = read(column("timeouts", [2, 0], observations="seen"))
    assert namesakes.extras.column_names == ["observations", "timeouts"]


def test_episodes_that_run_together_at_a_time_limit(read):
    split = read(D4RL.drop(columns="timeouts"), horizon=3)
    assert (split.lengths.tolist(), split.truncated.tolist()) == (LENGTHS, CUT.tolist())
    joined = read(D4RL.drop(columns="timeouts"))
    assert NO_TIME_LIMIT in opegym.evaluate(joined, "uniform", method="pdis").assumptions
    assert NO_TIME_LIMIT not in opegym.evaluate(split, "uniform", method="pdis").assumptions


@pytest.mark.slow
@pytest.mark.parametrize("keyword", ["actions", "observations"])
def test_the_most_labels_that_can_be_declared(read, keyword):
    last = limits.LABELS - 1
    log = read(column(keyword[:-1], [0, last]), **{keyword: limits.LABELS})
    assert getattr(log, keyword[:-1]).tolist() == [0, last]
    for too_many in (limits.LABELS + 1, range(10**12)):
        with pytest.raises(opegym.OpegymError, match=f"{limits.LABELS:,}"):
            read(FRAME, **{keyword: too_many})
