"""Run the documentation: each page's Python blocks and `occamgp` commands, in order."""

import inspect
import re
import shlex
from pathlib import Path

import pytest
import typer

import occamgp
from occamgp.cli import app, run
from occamgp.deep.base import StochasticLayer
from occamgp.deep.bound import StackElbo
from occamgp.integrations.optuna import SpeedPruner
from occamgp.nets.averaging import InvariantNet
from occamgp.nets.samples import Samples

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def code_words(text):
    """The whole names in a text's code: between backticks, or in indented lines."""
    code = re.findall(r"`([^`\n]+)`", text) + re.findall(r"^    (.*)", text, re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(code)))


SECTIONS = re.split(r"^## ", (ROOT / "docs" / "reference.md").read_text(), flags=re.MULTILINE)


def section_of(name):
    (found,) = [each for each in SECTIONS if f"`{name}`" in each.partition("\n")[0]]
    return found


# What our own classes call on each other, and users do not.
INTERNAL = {
    *vars(StochasticLayer),
    *vars(StackElbo),
    "working",
    *("from_problem", "misfit", "setting", "step", "restore", "views", "test_scores"),
} - {"forward", "divergence"}


def names_of(thing):
    """Its arguments and, for a class, the public methods that are ours, with theirs."""
    ours = [each for each in getattr(thing, "__mro__", ()) if each.__module__.startswith("occamgp")]
    members = {n: m for each in ours for n, m in vars(each).items() if not n.startswith("_")}
    members = {
        n: m
        for n, m in members.items()
        if not n.startswith("set_") and n not in {"extra_repr", *INTERNAL}
    }
    functions = [thing, *filter(inspect.isfunction, members.values())]
    arguments = (each for f in functions for each in inspect.signature(f).parameters.values())
    named = {each.name for each in arguments if not each.kind.name.startswith("VAR")}
    return {*members, *named} - {"self"}


@pytest.mark.parametrize("name", [name for name in occamgp.__all__ if name != "__version__"])
def test_the_reference_has_each_public_name_in_its_own_section(name):
    thing = getattr(occamgp, name)
    if not inspect.ismodule(thing):
        expected = names_of(thing) - ({"model_", "policy"} if name != "GPRegressor" else set())
    elif name in ("nets", "deep", "speed", "plots"):
        expected = {*thing.__all__}.union(*(names_of(getattr(thing, n)) for n in thing.__all__))
    else:
        expected = set(thing.__all__)
    assert expected - code_words(section_of(name)) == set()


@pytest.mark.parametrize(
    ("section", "kind"),
    [("nets", InvariantNet), ("nets", Samples), ("integrations.optuna", SpeedPruner)],
)
def test_the_reference_has_the_methods_of_what_is_returned(section, kind):
    public = {name for name in vars(kind) if not name.startswith("_")} - {
        "extra_repr",
        "prune",
        *INTERNAL,
    }
    assert public - code_words(section_of(section)) == set()


def test_the_reference_has_each_flag_of_the_command_line():
    flags = {
        flag
        for command in typer.main.get_command(app).commands.values()
        for option in command.params
        for flag in option.opts
        if flag.startswith("--")
    }
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("reference.md", "tables.md"))
    assert len(flags) > 30 and flags - set(re.findall(r"--[a-z-]+", pages)) == set()
