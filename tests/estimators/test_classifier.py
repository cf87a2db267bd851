"""`GPClassifier` as users meet it."""

import datetime
import enum
import io
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from custom_likelihoods import Probit
from matplotlib.figure import Figure
from oracles import mixed_table, quickened, with_policy
from scipy.special import softmax
from sklearn.utils.estimator_checks import parametrize_with_checks

from occamgp import GPClassifier, GPRegressor, compare, load, plots
from occamgp.cli import run
from occamgp.runtime.budget import Budget


def drawn(rows, classes=2, seed=0):
    """Inputs, labels, and the probabilities from which they were drawn."""
    generator = np.random.default_rng(seed)
    X = generator.uniform(-2, 2, (rows, 2))
    truth = softmax(
        2 * np.sin(1.5 * X[:, :1] + 2 * np.arange(classes)) + X[:, 1:] * np.arange(classes) / 2,
        axis=1,
    )
    return X, (generator.random((rows, 1)) > truth.cumsum(axis=1)).sum(axis=1), truth


X, y, _ = drawn(40)


@parametrize_with_checks([GPClassifier()])
def test_scikit_learn_checks(estimator, check):
    check(quickened(estimator, check))


@pytest.mark.parametrize(
    ("likelihood", "classes", "rows", "method"),
    [
        ("auto", 2, 5000, "svgp"),
        ("auto", 3, 500, "svgp"),
        ("auto", 4, 900, "one_hot exact"),
        ("one_hot", 3, 2500, "one_hot sgpr"),
        (Probit(), 2, 500, "svgp"),
    ],
)
def test_probabilities_are_near_the_true_ones(likelihood, classes, rows, method, two_threads):
    gp = GPClassifier(kernel="se", likelihood=likelihood)
    gp = with_policy(gp, infer_exactly_up_to=1500, codes_training_rows=1000)
    gp.fit(*drawn(rows, classes)[:2])
    new, _, truth = drawn(1000, classes, seed=1)
    found = gp.predict_proba(new)
    assert np.mean(np.sum(truth * np.log(truth / found), axis=1)) < 0.005 + 8 * classes / rows
    assert gp.evidence_.method == method
    assert gp.evidence_.measure == ("density of codes" if "one_hot" in method else "probability")
    assert ("not a probability of the labels" in gp.summary(details=True)) == ("one_hot" in method)
    assert gp.stop_reason_ == "tolerance"


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: np.array(["no", "=yes"])[y],
        lambda y: y.astype(bool),
        lambda y: torch.tensor(10 * y - 3),
        lambda y: y + 0.5,
        lambda y: [
            list(enum.Enum("Arm", {"a": "control", "b": "treated"}, type=str))[each] for each in y
        ],
        lambda y: pd.Series(np.array(["None", "b"])[y], dtype="category"),
        lambda y: pl.Series("kind", np.array(["a", "A"])[y]),
        lambda y: [(1, "1")[each] for each in y],
        lambda y: np.array(["2020-01-01", "2021-01-01"], dtype="M8[D]")[y],
        lambda y: [datetime.date(2020 + each, 1, 1) for each in y],
    ],
)
def test_any_labels_come_back_as_they_were(convert, tmp_path):
    labels = convert(y)
    gp = GPClassifier(kernel="se").fit(X, labels)
    gp.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    values = labels if isinstance(labels, list) else np.asarray(labels).tolist()
    assert set(loaded.classes_.tolist()) == set(gp.classes_.tolist()) == set(values)
    assert np.mean([a == b for a, b in zip(loaded.predict(X).tolist(), values, strict=True)]) > 0.75
    assert loaded.score(X, labels) == gp.score(X, labels) > 0.75


@pytest.mark.parametrize(
    ("labels", "options", "words"),
    [
        (["a"] * 40, {}, "only one class, 'a'"),
        ([None] * 40, {}, "missing .* every row"),
        (X[:, 0], {}, "continuous; use regression"),
        ([f"id{i}" for i in range(40)], {}, "most rows have their own"),
        (np.eye(2)[y], {}, "not one-hot codes"),
        (y[1:], {}, "40 rows but y has 39"),
        (np.arange(40) % 3, {"likelihood": "bernoulli"}, "two classes, not 3"),
        (y, {"likelihood": "poisson"}, "Unknown likelihood"),
        (y, {"likelihood": Probit}, r"give Probit\(\)"),
        (
            pd.Categorical.from_codes(y, ["low", "high"], ordered=True),
            {"likelihood": Probit()},
            "y's codes",
        ),
        (y, {"method": "exact"}, "Unknown method"),
        (y, {"likelihood": "one_hot", "method": "svgp"}, "leave method"),
    ],
)
def test_bad_input_is_named(labels, options, words):
    with pytest.raises(ValueError, match=words):
        GPClassifier(**options).fit(X, labels)


@pytest.mark.parametrize("likelihood", ["softmax", "one_hot"])
def test_a_class_of_one_row_and_missing_labels(likelihood):
    labels = ["rare", None, np.nan, *np.array(["a", "b"])[y[3:]].tolist()]
    with pytest.warns(UserWarning, match="missing in 2 rows"):
        gp = GPClassifier(kernel="se", likelihood=likelihood).fit(X, labels)
    assert gp.classes_.tolist() == ["a", "b", "rare"]
    assert 0.002 < gp.predict_proba(X)[:, 2].mean() < 0.15
    assert "of these classes: 'rare'" in gp.summary(details=True)


@pytest.mark.parametrize(
    "column", [pl.Series, lambda labels: pd.Series(labels, dtype="Int64")], ids=["polars", "pandas"]
)
def test_whole_labels_stay_whole_beside_a_gap(column):
    codes = [2**53, 2**53 + 1]  # one number, as floats
    with pytest.warns(UserWarning, match="missing in 1 row"):
        gp = GPClassifier(kernel="se").fit(X, column([None, *(codes[each] for each in y[1:])]))
    assert gp.classes_.tolist() == codes


def test_noise_gives_the_frequencies_and_a_warning():
    generator = np.random.default_rng(0)
    gp = GPClassifier().fit(generator.normal(size=(120, 30)), generator.random(120) < 0.25)
    assert np.abs(gp.predict_proba(generator.normal(size=(50, 30)))[:, 1] - 0.25).mean() < 0.08
    assert "may say nothing of the class" in gp.summary(details=True)


def test_a_few_inputs_among_many_are_found():
    wide = np.random.default_rng(0).normal(size=(400, 40))
    labels = wide[:, 3] + wide[:, 17] ** 2 > 1
    assert (
        GPClassifier(kernel="se").fit(wide[:180], labels[:180]).score(wide[180:], labels[180:])
        > 0.92
    )


def test_units_and_the_order_of_rows_do_not_matter():
    order, scale = np.random.default_rng(0).permutation(40), np.array([1e6, 1e-3])
    first = GPClassifier().fit(X, y).predict_proba(X)
    np.testing.assert_array_equal(GPClassifier().fit(X[order], y[order]).predict_proba(X), first)
    np.testing.assert_allclose(
        GPClassifier().fit(X * scale, y).predict_proba(X * scale), first, atol=0.02
    )


@pytest.mark.parametrize(
    "options",
    [
        {"likelihood": "softmax"},
        {"likelihood": "one_hot"},
        {"likelihood": "softmax", "method": "inverse_free", "time_limit": 1e-9},
    ],
)
def test_a_table_is_fitted_saved_and_reported(options, tmp_path):
    frame = mixed_table(90).drop(columns=["sample", "remark"])
    numbers = frame.pop("yield").to_numpy()
    labels = np.array(["<b>low", "_mid", "$high$"])[np.argsort(np.argsort(numbers)) // 30]
    gp = GPClassifier(kernel="matern32", **options).fit(frame, labels)
    gp.save(tmp_path / "m")
    for copy in (load(tmp_path / "m"), pickle.loads(pickle.dumps(gp))):
        np.testing.assert_array_equal(copy.predict_proba(frame), gp.predict_proba(frame))
        assert (copy.summary(details=True), copy.get_params()) == (
            gp.summary(details=True),
            gp.get_params(),
        )
    assert gp.score(frame, labels) > 0.6
    page = load(tmp_path / "m").report()
    assert "<b>" not in page + gp._repr_html_()
    assert all(f">{text}</text>" in page for text in ("&lt;b&gt;low", "_mid", "$high$"))


def test_plots_and_the_map():
    gp = GPClassifier(kernel="se").fit(X, y)
    for draw in (plots.bracket, plots.relevance, plots.effect, plots.calibration):
        assert draw(gp, ax=Figure().add_subplot()).has_data()
    with pytest.raises(ValueError, match="takes a fitted GPRegressor"):
        plots.residuals(gp)
    assert "Behind them is the likeliest class" in gp.report()


def test_compare_ranks_by_the_elbo_and_refuses_a_density():
    X, y, _ = drawn(100)
    good, poor = (GPClassifier(kernel="se").fit(each, y) for each in (X, X[::-1]))
    found = compare({"poor": poor, "good": good})
    assert (found.names, found.verdicts) == (("good", "poor"), ("open",))
    assert "ELBO" in str(found)
    codes = GPClassifier(kernel="se", likelihood="one_hot").fit(X, y)
    for other in (good, GPRegressor(kernel="se").fit(X, y)):
        with pytest.raises(ValueError, match="is a density of codes and"):
            compare([codes, other])


@pytest.mark.parametrize("likelihood", ["bernoulli", "one_hot"])
@pytest.mark.parametrize("calls", [1, 12, 30])
def test_an_interrupt_keeps_the_best_state(likelihood, calls, monkeypatch):
    spend, count = Budget.spend, iter(range(1, 10**6))

    def interrupting(self, work):
        if next(count) == calls:
            raise KeyboardInterrupt
        spend(self, work)

    monkeypatch.setattr(Budget, "spend", interrupting)
    gp = GPClassifier(likelihood=likelihood)
    with pytest.raises(KeyboardInterrupt):
        gp.fit(X, y)
    assert gp.stop_reason_ == "interrupted"
    assert gp.score(X, y) > 0.7


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kinds = np.array(["Setosa", "=evil"])[y].tolist()
    kinds[y.tolist().index(0, 10)] = " setosa"
    pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": kinds, "code": y}).write_csv("t.csv")
    return ["fit", "t.csv", "--features", "a,b", "--kernel", "se", "--json"]


def test_the_command_line_sees_classes_in_text(table, capsys):
    assert run([*table, "--target", "kind", "--report", "r.html"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["task"], facts["likelihood"]) == ("classification", "bernoulli")
    assert facts["classes"] == ["=evil", "Setosa"]
    assert facts["evidence"]["lower"] <= facts["evidence"]["elbo"] < 0
    assert run(["predict", "model.occam", "t.csv", "--output", "p.csv"]) == 0
    found = pl.read_csv("p.csv")
    assert found.columns[4:] == ["kind_class", "kind_probability_=evil", "kind_probability_Setosa"]
    assert set(found["kind_class"]) == {"'=evil", "Setosa"}
    assert np.mean((found["kind_probability_=evil"].to_numpy() > 0.5) == y) > 0.75
    assert run(["predict", "model.occam", "t.csv", "--quantiles", "0.5"]) == 2


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "gaussian"),
        (["--task", "classification"], "bernoulli"),
        (["--likelihood", "one_hot"], "one_hot"),
        (["--likelihood", "poisson"], "poisson"),
    ],
)
def test_numbers_are_classes_only_if_asked(table, words, expected, capsys):
    assert run([*table, "--target", "code", *words]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["likelihood"] == expected
    assert ("--task classification" in err) == (not words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--target", "kind", "--task", "regression"], "leave that out to fit classes"),
        (["--target", "kind", "--task", "classes"], "Unknown --task"),
        (["--target", "kind", "--warp"], "--warp is for regression"),
        (["--target", "kind,code"], "one target at a time"),
    ],
)
def test_the_command_line_refuses_what_does_not_suit_classes(table, words, message, capsys):
    assert run([*table, *words]) == 2
    assert message in capsys.readouterr().err


def test_a_label_that_the_console_cannot_show(table, monkeypatch):
    pl.DataFrame({"a": X[:, 0], "kind": np.array(["да", "нет"])[y]}).write_csv("t.csv")
    monkeypatch.setattr("sys.stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run(["fit", "t.csv", "--target", "kind", "--kernel", "se"]) == 0
    console.flush()
    assert rb"\u0434\u0430 (" in console.buffer.getvalue()


def test_amounts_with_units_are_not_taken_for_classes(table, capsys):
    pl.DataFrame({"a": X[:, 0], "mass": [f"{i % 14} kg" for i in range(40)]}).write_csv("t.csv")
    assert run(["fit", "t.csv", "--target", "mass", "--kernel", "se", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["task"] == "regression"
