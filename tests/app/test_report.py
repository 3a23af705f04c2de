import dataclasses
import html
import json
import re
import shutil

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import opegym
from opegym.reporting import premises
from opegym_evaluators.results import warnings

SCRIPT, MARKUP = "<script>document.title='ran'</script>", "[red]$\\frac$\x1b[31m"


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    action = rng.choice([SCRIPT, MARKUP], 600)
    frame = pd.DataFrame(
        {
            "episode": np.arange(600) // 2,
            "action": action,
            "reward": (action == SCRIPT) + rng.normal(size=600),
            "who": rng.choice([SCRIPT, MARKUP, "x" * 80], 600),
            "<b>harm": rng.normal(size=600),
        }
    )
    frame.to_csv(tmp_path / "log.csv", index=False)
    return tmp_path / "log.csv"


def test_labels_stay_text_in_a_terminal_and_a_notebook(cli, table):
    for arguments in (
        ["inspect", table],
        ["compare", table, "--policy", MARKUP, "--policy", f"mine={SCRIPT}"],
    ):
        shown = cli(*arguments).out
        assert "[red]" in shown
        assert "\x1b" not in shown
    assert json.loads(cli(*arguments, "--json").out)["deploy"] == "mine"
    assert "<script>" not in opegym.compare(opegym.read_log(table), {SCRIPT: SCRIPT})._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["evaluate", "compare"])
@pytest.mark.parametrize("width", [375, 1280])
def test_the_page_loads_alone_in_a_browser(cli, table, command, width):
    browsers = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not installed.")
    path, policy = (
        table.with_name("page.html"),
        SCRIPT if command == "evaluate" else f"<b>{MARKUP}={SCRIPT}",
    )
    asked = ["--by", "who", *(["--guardrail", "<b>harm:lower:1"] if command == "compare" else [])]
    assert cli(command, table, "--policy", policy, "--report", path, *asked).status == 0
    requests, errors = [], []
    with browsers.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(path.as_uri())
        assert (SCRIPT if command == "evaluate" else "<b>[red]") in page.inner_text("h1")
        assert (page.title(), page.locator("script, b").count()) == ("opegym report", 0)
        assert (
            page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length")
            == 5
        )
        assert page.inner_text("h1").startswith("Switch to")
        gain = page.locator(".gain").bounding_box()
        assert gain["y"] + gain["height"] < 400
        assert SCRIPT in page.locator(".group").first.inner_text()
        assert page.locator(".group svg").count() == 3
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        browser.close()
    assert ([url for url in requests if not url.startswith("data:")], errors) == (
        [path.as_uri()],
        [],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "episodes", "policy", "missing"),
    [
        ("FrozenLake-v1", 1, "uniform", set()),
        ("Pendulum-v1", 3, lambda _: [0.0], {"sensitivity"}),
        ("Blackjack-v1", 300, [1, 0], set()),
    ],
)
def test_figures_for_awkward_logs(name, episodes, policy, missing):
    report = opegym.report(opegym.collect(gym.make(name), "uniform", episodes, seed=0), policy)
    assert (
        set(report.figures)
        == {"estimates", "agreement", "weights", "sensitivity", "drift"} - missing
    )
    assert all(isinstance(figure, Figure) for figure in report.figures.values())
    assert report.result.verdict.capitalize() in report.html()


def shop(rows=2000):
    """An offer adds 1 to sales in the north and takes 0.4 in the south. It draws complaints."""
    rng = np.random.default_rng(0)
    offer, north = rng.random(rows) < 0.5, rng.random(rows) < 0.5
    return pd.DataFrame(
        {
            "action": np.where(offer, "offer", "none"),
            "propensity": 0.5,
            "region": np.where(north, "north", "south"),
            "sales": offer * np.where(north, 1, -0.4) + rng.normal(size=rows) / 2,
            "complaints": offer + rng.normal(size=rows),
            "$\\noise$": rng.normal(size=rows),
        }
    )


def first_screen(report):
    page = report.html()
    top = page[page.index('<div id="decision">') : page.index('<div id="detail">')]
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", top)).split())
    assert not re.search(r"propensit|estimator|logger|\bwdr\b|\bwis\b|\bnan\b|\binf\b", text)
    return text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keywords", "pattern"),
    [
        ({}, r"Switch to “offer”\. It raises sales by 0\.1\d\d per row\. 95% range: .*--by"),
        ({"by": "region"}, r"Switch.*worse where region is south.*north \(\d+%\) gains.*loses"),
        ({"minimize": True}, r"Keep the current policy: “offer” does worse\."),
        (
            {"policy": "none", "outcome": "complaints", "minimize": True},
            r"Switch to “none”\. It lowers complaints by 0\.[45]",
        ),
        ({"guardrails": {"complaints": ("lower", 0.1)}}, r"Keep.*guardrail on complaints.*broken"),
        ({"guardrails": {"complaints": ("lower", 0.5)}}, r"This log cannot tell.*not shown"),
        ({"outcome": "$\\noise$"}, r"This log cannot tell.*could be chance.*lower to .* higher"),
        ({"learned": True, "method": "wis"}, r"This log cannot tell.*trained on this same log"),
        ({"method": "bounds"}, r"This log cannot tell.*There is no figure"),
        ({"policy": None, "policies": {"a": "none", "b": "offer"}}, r"Switch to “b”"),
        ({"policy": None, "policies": {"a": "none", "b": [0.9, 0.1]}}, r"Keep.*none of the others"),
    ],
)
def test_the_first_screen_says_what_to_do(keywords, pattern):
    log = opegym.read_log(shop(), reward="sales")
    report = opegym.report(log, **{"policy": "offer"} | keywords)
    assert re.match(pattern, first_screen(report))
    assert isinstance(report.result, opegym.Estimate) == ("policies" not in keywords)


def test_a_target_may_be_called_logger():
    report = opegym.report(opegym.read_log(shop(), reward="sales"), "offer", name="logger")
    assert report.comparison.ranking == ["the target 'logger'", "logger"]


def test_every_premise_has_plain_words():
    assert set(premises.WORDING) == set(warnings.PREMISES)


def clinic():
    """The severely ill are treated more, and do worse. Treatment adds 1."""
    rng = np.random.default_rng(0)
    severe = rng.random(3000) < 0.4
    treated = rng.random(3000) < np.where(severe, 0.8, 0.25)
    table = {"<b>severe": severe, "ward": rng.choice([SCRIPT, "east"], 3000)}
    table["reward"] = treated - 4 * severe + rng.normal(size=3000)
    return pd.DataFrame(table).assign(action=np.where(treated, "treat", "wait"))


def balance_table(report):
    page = report.html()
    assert "<script>" not in page
    assert "<b>" not in page
    table = page[page.index("<h3>Balance") :].partition("</table>")[0]
    rows = [re.findall("<td>(.*?)</td>", row) for row in table.split("<tr>")[2:]]
    return {html.unescape(name): [float(x) for x in numbers] for name, *numbers in rows}


def test_the_page_names_a_confounder_that_was_left_out():
    report = opegym.report(opegym.read_log(clinic()), "wait")
    screen = first_screen(report)
    assert screen.startswith("This log cannot tell")
    assert "adjusted for nothing. It leaves out '<b>severe'" in screen
    assert "Like is compared with like failed" in screen
    assert balance_table(report)["<b>severe (not used)"][-1] < -0.4


@pytest.mark.slow
def test_the_page_shows_balance_before_and_after_weighting():
    table = clinic()
    report = opegym.report(opegym.read_log(table, observation=["<b>severe", "ward"]), "treat")
    assert re.match("Switch.*adjusted for '<b>severe', 'ward'\\. ", first_screen(report))
    whole, before, after, _, gap = balance_table(report)["<b>severe"]
    severe = table["<b>severe"]
    expected = [severe.mean(), severe[table.action == "treat"].mean(), severe.mean(), 0]
    assert [whole, before, after, gap] == pytest.approx(expected, abs=0.005)


def test_the_first_screen_has_the_doubts_of_a_policy_that_does_not_lead():
    log = opegym.read_log(shop(), reward="sales", actions=["none", "offer", "gift"])
    screen = first_screen(opegym.report(log, policies={"a": "offer", "b": "gift"}))
    assert re.match("Switch to “a”.*“b” cannot be relied on. Too few of the logged", screen)


def people(kind, rows=600):
    """Return a log of this kind, a target, and words that its first screen must have."""
    rng, frame = np.random.default_rng(0), shop(rows).rename(columns={"sales": "reward"})
    log = opegym.read_log(frame)
    if kind == "dose":
        doses = frame.assign(action=rng.uniform(0, 2, rows), propensity=0.5)
        return opegym.read_log(doses), 0.5, "Doses close to"
    if kind == "items":
        items = frame.assign(action=rng.integers(3000, size=rows), propensity=1 / 3000)
        return opegym.read_log(items, actions=3000), "uniform", "600 rows"
    if kind == "slate":
        slots = {name: rng.integers(40, size=rows) for name in "abc"}
        slates = frame.drop(columns="action").assign(**slots, propensity=40.0**-3)
        return opegym.read_log(slates, action=list(slots)), "uniform", "600 rows"
    if kind == "drop-out":
        visits = frame.assign(episode=np.arange(rows) // 2, truncated=False)
        visits.loc[::10, "truncated"] = True
        visits = visits.drop(index=range(1, rows, 10))
        return opegym.read_log(visits, horizon=2), "offer", "20% of episodes dropped out"
    declared, words = {
        "unit": (np.arange(rows) % 50, "come from 50 people"),
        "weight": (rng.choice([1.0, 5.0], rows), "as many as its weight"),
        "pending": (np.arange(rows) % 4 == 0, "25% of rows have no result yet"),
        "action_mask": (np.column_stack([log.action == 0, np.ones(rows, dtype=bool)]), "600 rows"),
    }[kind]
    return dataclasses.replace(log, **{kind: declared}), "offer", words


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["dose", "items", "slate", "drop-out", "unit", "weight", "pending", "action_mask"]
)
def test_a_report_on_each_kind_of_table(kind):
    log, policy, words = people(kind)
    report = opegym.report(log, policy, by="region", guardrails={"complaints": ("lower", 1)})
    assert words in first_screen(report)
    assert list(report.result.groups) == ["north", "south"]
    if kind in ("dose", "items", "slate"):
        assert "sensitivity" not in report.figures


def test_propensities_for_each_slot_count_as_recorded():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(3, size=(600, 3)), columns=["a", "b", "reward"])
    log = opegym.read_log(frame.assign(p=1 / 3, q=1 / 3), action=["a", "b"], propensity=["p", "q"])
    screen = first_screen(opegym.report(log, (2, 1)))
    assert "records correctly how likely" in screen
    assert "No log can prove this" not in screen


def test_the_drift_figure_counts_rows_by_their_weight():
    frame = pd.DataFrame({"action": [0, 1] * 10, "reward": [0, 1] * 10, "propensity": 0.5})
    log = dataclasses.replace(opegym.read_log(frame), weight=np.array([3.0, 1.0] * 10))
    returns, actions = opegym.report(log, "uniform").figures["drift"].axes
    assert returns.lines[0].get_ydata()[0] == pytest.approx(0.25)
    assert actions.lines[0].get_ydata()[0] == pytest.approx(0.75)


@pytest.mark.slow
def test_a_report_on_shards_or_on_no_finished_episode(tmp_path):
    log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 500, seed=0)
    log.save(tmp_path / "0.parquet")
    shards = opegym.scan_log(tmp_path)
    assert "per episode" in first_screen(opegym.report(shards, "optimal"))
    never = np.zeros(len(log), dtype=bool)
    running = dataclasses.replace(log, terminated=never, truncated=never)
    report = opegym.report(running, "optimal", method="model")
    assert first_screen(report).startswith("This log cannot tell")


class Picky(opegym.Estimator):
    premises = (opegym.Premise.KNOWN_PROPENSITIES, opegym.Premise.OVERLAP)

    def __init__(self, outcome, name=""):
        self.outcome, self.name = outcome, name

    def estimate(self, data, nuisances):
        return data.mean(lambda batch: nuisances.ratio(batch) * batch.log.reward)

    def check(self, data, nuisances, score):
        yield opegym.Check("weekend", self.outcome, None, "Sundays are missing.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        ("passed", "Switch to"),
        ("failed", "The check “weekend” found a problem"),
        ("untested", "One of the checks could not be made"),
    ],
)
def test_a_report_on_an_estimator_with_a_check_of_its_own(outcome, words):
    log = opegym.read_log(shop(), reward="sales")
    report = opegym.report(log, "offer", method=Picky(outcome), by="region")
    assert words in first_screen(report)
    assert "Sundays are missing." in report.html()
    assert report.figures["agreement"].axes[0].get_yticklabels()[0].get_text() == "Picky"


def test_an_estimator_is_not_judged_by_its_name():
    log = opegym.read_log(shop(), reward="sales")
    report = opegym.report(log, "offer", method=Picky("passed", "simulator"))
    assert "records correctly how likely" in first_screen(report)
    assert "backtest" not in report.figures


def test_supplied_predictions_are_a_premise():
    log = opegym.read_log(shop().assign(p=0.5), reward="sales")
    screen = first_screen(opegym.report(log, "offer", method="dr", propensity_model={"offer": "p"}))
    assert "had not seen the cases" in screen
    assert "records correctly" not in screen


@pytest.mark.slow
def test_a_report_on_shards_counts_the_whole_log_and_marks_what_comes_from_a_subsample(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("opegym_evaluators.data.shards.MOST_STEPS", 1500)
    rows = shop(6000).assign(who=np.arange(6000) // 3, n=[1.0, 2.0] * 3000)
    rows.to_parquet(tmp_path / "0.parquet")
    log = opegym.scan_log(tmp_path, reward="sales", unit="who", weight="n")
    report = opegym.report(log, "offer", by="region", guardrails={"complaints": ("lower", 1)})
    screen = first_screen(report)
    assert "6,000 rows come from 2,000 people" in screen
    assert re.search(r"A random 1,\d\d\d of the rows", screen)
    assert "From 6,000 episodes and 6,000 steps" in report.html()
    marked = {x for x, figure in report.figures.items() if "of 6,000" in figure.get_suptitle()}
    assert marked == {"weights", "sensitivity", "drift"}
    assert report.figures["drift"].axes[0].lines[0].get_xdata().max() > 5500
