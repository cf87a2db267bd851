"""Run the documentation: each page's Python blocks and `occamgp` commands, in order."""

import inspect
import re
import shlex
from pathlib import Path

import pytest

import occamgp
from occamgp import deep, nets, speed
from occamgp.cli import run
from occamgp.estimators.base import Described
from occamgp.estimators.explaining import Explaining
from occamgp.estimators.invariant import InvariantGP
from occamgp.estimators.predicting import Predicting
from occamgp.integrations.optuna import SpeedPruner
from occamgp.nets.averaging import InvariantNet
from occamgp.nets.samples import Samples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_TORCH = ("self", "extra_repr")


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


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text()
    public = [*occamgp.__all__, *occamgp.kernels.__all__, *occamgp.plots.__all__]
    public += [*occamgp.likelihoods.__all__, *occamgp.transforms.__all__, *nets.__all__]
    groups = (Described, Predicting, Explaining, occamgp.GPClassifier, occamgp.GPRegressor)
    groups += (InvariantGP, occamgp.InvariantGPClassifier)
    groups += (nets.Laplace, nets.EvidenceTuner, nets.FeatureGP, InvariantNet)
    public += [*deep.__all__, *speed.__all__]
    groups += (Samples, speed.TrainingSpeed)
    groups += (occamgp.DeepGPRegressor, deep.Stack, deep.GPLayer, deep.ConvGPLayer, deep.PatchSum)
    methods = {n: m for g in groups for n, m in vars(g).items() if not n.startswith(("_", "set_"))}
    public += methods
    for function in (
        occamgp.GPRegressor,
        occamgp.GPClassifier,
        occamgp.InvariantGPClassifier,
        occamgp.DeepGPRegressor,
        occamgp.ConvGPClassifier,
        *(getattr(deep, name) for name in deep.__all__),
        *(getattr(speed, name) for name in speed.__all__),
        SpeedPruner,
        occamgp.log_evidence,
        occamgp.load,
        occamgp.read_table,
        occamgp.Evidence,
        *(getattr(nets, name) for name in nets.__all__),
        *(each for each in methods.values() if callable(each)),
    ):
        public += inspect.signature(function).parameters
    assert [name for name in public if name not in reference and name not in _TORCH] == []
