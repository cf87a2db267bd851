"""Run the documentation: each page's Python blocks and `occamgp` commands, in order."""

import inspect
import re
import shlex
from pathlib import Path

import pytest
from sklearn.base import BaseEstimator

import occamgp
from occamgp.cli import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            continue
        for words in (shlex.split(line, comments=True) for line in code.splitlines()):
            if words[:1] == ["occamgp"]:
                assert run(words[1:]) == 0, words


def test_the_readmes_links_lead_somewhere():
    """`make docs` checks those of the other pages."""
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[0].read_text()):
        assert (ROOT / link).exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / link).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def public_names():
    for name in occamgp.__all__:
        thing = getattr(occamgp, name)
        if not inspect.ismodule(thing):
            yield name, thing
        elif name != "plots":  # which is listed whole
            yield from ((f"{name}.{each}", getattr(thing, each)) for each in thing.__all__)


def test_the_reference_has_each_public_name_and_each_estimators_methods():
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    listed = dict(re.findall(r":: occamgp\.([\w.]+)\n(?:   :members: (.*))?", pages))
    for name, thing in public_names():
        assert name in listed and inspect.getdoc(thing), name
        if inspect.isclass(thing) and issubclass(thing, BaseEstimator):
            own = {
                method
                for method, function in inspect.getmembers(thing, inspect.isfunction)
                if function.__module__.startswith("occamgp") and not method.startswith("_")
            }
            assert own == set(listed[name].split(", ")), name


def test_the_start_shows_the_summary_that_its_code_prints(capsys):
    page = (ROOT / "docs" / "start.md").read_text()
    exec(BLOCK.search(page)[2], {})
    shown = re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
    labels = [re.findall(r"^\w+", each, re.MULTILINE) for each in (capsys.readouterr().out, shown)]
    assert labels[0] == labels[1]
