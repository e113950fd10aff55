"""Redraws the tutorial's picture: the top of the report of the workshop's `scale` on MovieLens-100K. It needs Chromium.

python benchmarks/picture.py
"""

import shutil
from pathlib import Path

from measuring import data, rampup
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[1]
OUT = ROOT / "runs/figures/picture"
WIDTH = 900

if __name__ == "__main__":
    outcome = rampup("scale", "ncf", "--data", data("ml-100k"), "--epochs", 8, "--margin", "5%", out=OUT)
    print(f"{outcome['verdict']}. {outcome['summary']}")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 2 * WIDTH})
        page.goto((OUT / "report.html").as_uri())
        bottom = page.get_by_role("heading", name="What changed").bounding_box()["y"]
        page.screenshot(path=ROOT / "docs/report.png", clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom - 20})
