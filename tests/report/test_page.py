"""Each kind of report, in a real browser."""

import shutil
from pathlib import Path

import pytest

from rampup.bench import page as sweep_page
from rampup.bench.comparing import compare
from rampup.bench.results import Spread, Sweep
from rampup.report.page import render
from rampup.runs.spec import OBJECT
from rampup.tuning.check import Difference
from rampup.tuning.outcome import Contribution, Outcome
from rampup.tuning.speedup import speedup_of

STORED = Path(__file__).parents[1] / "formats/2"
PHONE = 360
LONG = "/a/path/with/no/space/" * 6


@pytest.fixture(scope="module")
def phone():
    from playwright.sync_api import sync_playwright

    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=browser, args=["--disable-gpu", "--disable-quic"])
        yield chromium.new_page(viewport={"width": PHONE, "height": 700})


def search(**changes):
    return render(Outcome.read(STORED / "search/scale.json").model_copy(update=changes))


def speedup(prototype_seconds):
    return speedup_of([prototype_seconds] * 3, 1, [19, 20, 21], 1)


def sweep(speed, **changes):
    stored = Sweep.read(STORED / "sweep/sweep.json")
    metrics = {"samples_per_second": Spread.of([speed, 1.01 * speed, 1.02 * speed])}
    rows = [row.model_copy(update={"metrics": metrics, "repeats": 3} | changes) for row in stored.runs[:1]]
    return stored.model_copy(update={"runs": rows})


def is_whole_on_the_first_screen(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] <= PHONE and box["y"] + box["height"] <= 700


@pytest.mark.parametrize(
    ("changes", "headline"),
    [
        ({"speedup": speedup(60)}, "Faster, and it reaches the target"),
        ({"speedup": speedup(20)}, "It reaches the target, but no gain in speed is shown"),
        (
            {"verdict": "same_result", "differences": [Difference(what="loss", difference=0, tolerance=1e-5)]},
            "Faster, with the same result",
        ),
        ({"verdict": "no_gain", "winner": None, "speedup": None, "confirmation": []}, "Nothing faster was found"),
        (
            {"verdict": "worse", "contributions": [Contribution(title="Compilation", basis="failed", message=LONG)]},
            "The faster settings lost too much quality",
        ),
    ],
)
def test_a_search_fits_a_phone_with_its_verdict_and_next_step_first(phone, changes, headline):
    phone.set_content(search(**changes))
    assert phone.locator("h1").inner_text() == headline
    assert is_whole_on_the_first_screen(phone.locator("h2:text('What to do next') + *"))
    assert phone.evaluate("document.documentElement.scrollWidth") == PHONE


def test_a_changed_setting_is_explained(phone):
    phone.set_content(search())
    assert "The learning rate at its peak" in phone.locator("h2:text('What changed') + table").inner_text()


def test_a_search_from_python_leads_back_to_python(phone):
    phone.set_content(search(name=OBJECT))
    assert "rampup.train as recipe=" in phone.locator("body").inner_text()
    assert OBJECT not in phone.locator("body").inner_text()


def test_a_comparison_of_sweeps_leads_with_what_became_slower(phone):
    before, after = sweep(100), sweep(70)
    phone.set_content(sweep_page.render(after, {"new against old": compare(before, after, 0.05)}))
    assert phone.locator("h1").inner_text() == "1 run became slower or broke"
    assert is_whole_on_the_first_screen(phone.get_by_role("cell", name="slower"))


def test_the_reason_of_a_failed_run_is_read_without_scrolling_sideways(phone):
    phone.set_content(sweep_page.render(sweep(1, status="failed", metrics={}, message=f"See {LONG}"), {}))
    assert phone.locator("h1").inner_text() == "0 of 1 run completed"
    assert is_whole_on_the_first_screen(phone.get_by_text(LONG))


def test_a_drop_within_the_noise_is_not_called_no_change(phone):
    before, after = sweep(100), sweep(0, metrics={"samples_per_second": Spread.of([20, 40, 110])})
    phone.set_content(sweep_page.render(after, {"new against old": compare(before, after, 0.05)}))
    assert phone.locator("h1").inner_text() == "1 run may have become slower"
    assert "more repeats" in phone.locator("h1 + p").inner_text()


def test_runs_without_a_score_get_no_empty_chart():
    (trial, *_) = Outcome.read(STORED / "search/scale.json").confirmation
    diverged = trial.model_copy(update={"curve": [(1.0, float("nan"))]})
    assert "Quality against time" not in search(reference=[diverged], confirmation=[])
