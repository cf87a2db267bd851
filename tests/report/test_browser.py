"""Reports as Chromium lays them out, on a desk and on a phone."""

import itertools
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from occamgp import GPClassifier, GPRegressor

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")

# For each picture that shows: its box, and each text's box and height on the screen.
LAYOUT = """() => [...document.querySelectorAll("svg")].filter(s => s.checkVisibility()).map(s => ({
    box: s.getBoundingClientRect().toJSON(),
    texts: [...s.querySelectorAll("text")].map(t => ({
        words: t.textContent,
        box: t.getBoundingClientRect().toJSON(),
        size: parseFloat(getComputedStyle(t).fontSize) * s.getScreenCTM().a,
        slanted: Math.abs(t.getScreenCTM().a * t.getScreenCTM().b) > 0.01,
        tick: t.closest("[id^=xtick], [id^=ytick]")?.id[0],
    })),
}))"""


def houses():
    generator = np.random.default_rng(0)
    zips = generator.integers(20, size=240)
    X = pd.DataFrame(
        {
            "longitude": generator.uniform(-121.55, -121.2, 240),
            "latitude": generator.uniform(38.3, 38.8, 240),
            "zip": [f"Z{95600 + each}" for each in zips],
            "sold": pd.Timestamp("2007") + pd.to_timedelta(generator.integers(900, size=240), "D"),
            "assessed value": generator.uniform(1e5, 2e6, 240),
        }
    )
    price = 4e4 * np.sin(30 * X["longitude"]) + 5e4 * np.cos(zips) + 0.1 * X["assessed value"]
    price += 100 * (X["sold"] - X["sold"].min()).dt.days + generator.normal(4e5, 1e4, 240)
    return X, price.rename("price")


@pytest.fixture(scope="module", params=["prices", "classes"])
def report(request):
    X, price = houses()
    if request.param == "prices":
        return GPRegressor(kernel="se + linear", average=False).fit(X, price).report()
    bands = pd.qcut(price, 3, labels=["Cheap", "Middling", "Dear"]).astype(str)
    return GPClassifier(kernel="se", likelihood="one_hot").fit(X, bands).report()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


def collide(a, b):
    if a["slanted"]:  # parallel lines of text, whose boxes say nothing
        return abs(a["box"]["right"] - b["box"]["right"]) * np.sin(np.radians(50)) < a["size"]
    a, b = a["box"], b["box"]
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return across > -1 and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 1


@pytest.mark.parametrize("width", [360, 1000])
def test_all_of_it_can_be_read(report, browser, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.set_content(report)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    pictures, words = page.evaluate(LAYOUT), page.inner_text("body")
    assert len(pictures) > 5
    for picture in pictures:
        frame, texts = picture["box"], picture["texts"]
        for text in texts:
            assert text["size"] > 7, text
            assert (
                frame["left"] - 3 < text["box"]["left"] < text["box"]["right"] < frame["right"] + 3
            ), text
            words += f" {text['words']} "
        for a, b in itertools.combinations([each for each in texts if each.get("tick")], 2):
            assert a["tick"] != b["tick"] or not collide(a, b), (a, b)
    assert not re.search(r"\de\+?\d", words)
    assert "Z956" in words and "z956" not in words
    assert "all 240 training rows" in words
    assert page.inner_text("td") in ("Error", "Accuracy")
