"""The report, the plots and the notebook display."""

import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from oracles import mixed_table, wavy

from occamgp import GPRegressor, plots
from occamgp.cli import run

pytestmark = pytest.mark.filterwarnings("ignore:Column")
NAMES = ["<script>alert(1)</script>", r"$\nonsense{$ & co", "温度 --> ]]>"]
X, y = wavy(150)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(page)

    def handle_starttag(self, name, attributes):
        self.tags.append(name)
        self.links += [value for key, value in attributes if key.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text)


def axis():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def gp():
    target = 3 * X[:, 0] + X[:, 1] ** 2 + 0.1 * wavy(150, seed=1)[0][:, 0]
    return GPRegressor(kernel="se", method="neighbours").fit(
        pd.DataFrame(X, columns=NAMES), pd.Series(target, name='"><img src=x> $y$')
    )


def test_the_page_is_self_contained_and_names_stay_text(gp, tmp_path):
    page = gp.report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == page
    parsed = Parsed(page)
    assert not {"script", "img", "link"} & set(parsed.tags)
    assert all(link.startswith(("#", "data:")) for link in parsed.links)
    assert not re.search("https?:", page)
    assert parsed.tags.count("svg") == 10  # the three wide ones are drawn again for phones
    for picture_text in [*NAMES, '"><img src=x> $y$']:
        assert picture_text in parsed.texts


def test_a_notebook_shows_the_fit(gp):
    parsed = Parsed(gp._repr_mimebundle_()["text/html"])
    assert not {"script", "img"} & set(parsed.tags)
    assert f"{gp.evidence_.lower:,.1f}" in "".join(parsed.texts)
    assert "GPRegressor" in GPRegressor()._repr_html_()


def test_relevance_is_each_inputs_share_of_the_spread(gp):
    ax = plots.relevance(gp, ax=axis())
    assert [label.get_text() for label in ax.get_yticklabels()] == NAMES
    shares = np.array([3 * X[:, 0].std(), (X[:, 1] ** 2).std(), 0])
    lengths = [bar.get_width() for bar in ax.patches]
    np.testing.assert_allclose(lengths, shares / np.hypot(*shares[:2]), atol=0.08)


def test_an_effect_is_the_prediction_at_the_other_inputs_medians(gp):
    grid, curve = plots.effect(gp, NAMES[1], ax=axis()).lines[0].get_data()
    rows = pd.DataFrame(np.tile(np.median(X, axis=0), (len(grid), 1)), columns=NAMES)
    np.testing.assert_allclose(curve, gp.predict(rows.assign(**{NAMES[1]: grid})))


def test_the_bracket_drawn_ends_at_the_evidences(gp):
    lines = {line.get_label(): line.get_ydata() for line in plots.bracket(gp, ax=axis()).lines}
    evidence = gp.evidence_
    assert lines["lower bound"][-1] == pytest.approx(evidence.lower - evidence.estimate)
    assert lines["upper bound"][-1] == pytest.approx(evidence.upper - evidence.estimate)
    assert lines["lower bound"].max() < 0.1


def test_calibration_and_residuals_are_the_left_out_rows(gp):
    residual = gp.leave_one_out().residual
    levels, inside = plots.calibration(gp, ax=axis()).lines[1].get_data()
    assert inside[levels.round(2) == 0.95] == np.mean(np.abs(residual) < 1.959964)
    drawn = plots.residuals(gp, ax=axis()).collections[0].get_offsets()[:, 1]
    np.testing.assert_allclose(np.sort(drawn), np.sort(residual))


def test_components_add_up_to_the_prediction():
    gp = GPRegressor(average=False, kernel="se + linear").fit(X[:, :1], y + X[:, 0])
    (grid, first), (_, second) = (
        plots.components(gp, i, ax=axis()).lines[0].get_data() for i in (0, 1)
    )
    np.testing.assert_allclose(gp.mean_ + first + second, gp.predict(grid[:, None]), atol=1e-8)


def test_mistakes_are_named(gp):
    with pytest.raises(ValueError, match="Unknown column 'age'"):
        plots.effect(gp, "age")
    with pytest.raises(ValueError, match="no term 1"):
        plots.components(gp, 1)
    with pytest.raises(ValueError, match="not fitted"):
        plots.bracket(GPRegressor())
    with pytest.raises(ValueError, match="choose one"):
        plots.bracket(GPRegressor(kernel="se").fit(X[:9], X[:9]))


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [(X[:1], y[:1]), (X[:9], np.ones(9)), (np.ones((9, 1)), y[:9]), ([["a"], ["b"]] * 5, y[:10])],
    ids=["one row", "constant target", "constant input", "one category"],
)
def test_a_report_on_next_to_nothing(inputs, targets):
    text = " ".join(Parsed(GPRegressor().fit(inputs, targets).report()).texts)
    assert "Calibration and residuals" in text
    assert "nan" not in text.split()


def test_the_command_writes_a_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mixed_table(100).to_csv("trial.csv", index=False)
    command = ["fit", "trial.csv", "--target", "yield", "--kernel", "se", "--warp", "--report"]
    for refused in ("trial.csv", "model.occam", "nowhere/report.html"):
        assert run([*command, refused]) == 2
        assert "--report" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["trial.csv"]
    assert run([*command, "report.html"]) == 0
    texts = Parsed((tmp_path / "report.html").read_text(encoding="utf-8")).texts
    assert {"sablé", "sown", "Which inputs matter"} <= set(texts)
