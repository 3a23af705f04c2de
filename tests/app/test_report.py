import json
import shutil

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import opegym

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


@pytest.mark.parametrize("command", ["evaluate", "compare"])
@pytest.mark.parametrize("width", [375, 1400])
def test_the_page_loads_alone_in_a_browser(cli, table, command, width):
    browsers = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not installed.")
    path, policy = (
        table.with_name("page.html"),
        SCRIPT if command == "evaluate" else f"<b>{MARKUP}={SCRIPT}",
    )
    assert cli(command, table, "--policy", policy, "--report", path).status == 0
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
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        browser.close()
    assert ([url for url in requests if not url.startswith("data:")], errors) == (
        [path.as_uri()],
        [],
    )


@pytest.mark.parametrize(
    ("name", "episodes", "policy", "missing"),
    [
        ("FrozenLake-v1", 1, "uniform", set()),
        ("Pendulum-v1", 3, lambda _: [0.0], {"weights", "sensitivity"}),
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
