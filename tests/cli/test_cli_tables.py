"""The commands on tables as people have them."""

import io
import json
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from oracles import mixed_table

from occamgp import GPRegressor, load, read_table
from occamgp.cli import run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABLE = mixed_table(90)
CODES = ["01", "02", "x", "y", "z"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("train.csv", index=False)


@pytest.fixture
def fit(capsys):
    def fit(*options, data="train.csv"):
        assert (
            run(["fit", data, "--target", "yield", "--kernel", "se", "--json", "-q", *options]) == 0
        )
        return json.loads(capsys.readouterr().out)

    return fit


@pytest.fixture
def predict(capsys):
    def predict(text, *options):
        Path("new.csv").write_text(text)
        assert run(["predict", "model.occam", "new.csv", *options]) == 0
        out, err = capsys.readouterr()
        return pd.read_csv(io.StringIO(out), dtype=str, keep_default_na=False) if out else None, err

    return predict


def test_a_file_a_frame_and_the_reader_give_one_model(fit):
    printed = fit()
    assert printed["features"] == ["sown", "soil", "watered", "dose", "seeds"]
    assert [note.split("'")[1] for note in printed["notes"]] == ["sample", "remark"]
    frame = read_table("train.csv")
    for X, y in (
        (TABLE.drop(columns="yield"), TABLE["yield"]),
        (frame.drop("yield"), frame["yield"]),
    ):
        assert GPRegressor(kernel="se").fit(X, y).evidence_ == load("model.occam").evidence_


def test_a_messy_file_on_standard_input_gives_the_same_model(fit, monkeypatch):
    messy = TABLE.rename(columns=lambda name: f" {name.title()} ")
    messy.loc[::2, " Soil "] = messy[" Soil "].str.upper() + " "
    text = "Trial;;\n" + messy.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y", na_rep="n/a")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode("cp1252"))))
    assert fit(data="-")["evidence"]["lower"] == pytest.approx(fit()["evidence"]["lower"], rel=1e-9)


def test_the_sheet_with_the_target_is_found(fit):
    with pd.ExcelWriter("book.xlsx") as book:
        pd.DataFrame({"key": ["by"], "value": ["us"]}).to_excel(book, sheet_name="About")
        TABLE.to_excel(book, sheet_name="Plots", index=False)
    printed = fit(data="book.xlsx")
    assert "'Plots' is read" in printed["notes"][0]
    assert printed["evidence"] == fit()["evidence"]


def test_options_override_the_guesses(fit):
    assert fit("--features", "dose,SAMPLE", "--features", "seeds")["features"] == [
        "sample",
        "dose",
        "seeds",
    ]
    assert fit("--ignore", "sown,soil", "--categorical", "seeds")["features"] == [
        "watered",
        "dose",
        "seeds",
    ]
    assert "Categories    watered (2), seeds" in load("model.occam").summary(details=True)


def test_rows_without_a_target_are_counted(fit):
    TABLE.assign(**{"yield": TABLE["yield"].mask(TABLE.index < 7)}).to_csv("train.csv", index=False)
    printed = fit()
    assert printed["rows"] == 83
    assert "Target 'yield' is missing in 7 rows" in printed["notes"][-1]
    assert "7 rows with a missing target left out" in load("model.occam").summary(details=True)


def test_predict_reads_each_column_as_fit_did(fit, predict, capsys):
    Path("train.csv").write_text(
        "day;code;size;yield\n"
        + "".join(
            f"{i % 28 + 1}/{i % 12 + 1}/2020;{CODES[i % 5]};{i},5;{i % 5 + i % 12}\n"
            for i in range(60)
        )
    )
    fit("--missing", "n.d.")
    terse, _ = predict("size;code;day\n1,250;1;02/03/2020\nn.d.;2;03/02/2020\n")
    plain, _ = predict("day,code,size\n2020-03-02,01,1.25\n2020-02-03,02,\n")
    pd.testing.assert_frame_equal(terse.iloc[:, 3:], plain.iloc[:, 3:])
    assert terse.iloc[:, :3].values.tolist() == [
        ["1,250", "1", "02/03/2020"],
        ["n.d.", "2", "03/02/2020"],
    ]
    Path("new.csv").write_text("day,code,size\n12/31/2020,01,1\n")
    assert run(["predict", "model.occam", "new.csv"]) == 2
    assert re.search("row 2, column 'day'.*--dates mdy", capsys.readouterr().err)
    points = [predict(f"day,code,size\n2020-03-02,01,{size}\n")[0] for size in ("1.234", "1.2340")]
    assert points[0]["yield_mean"][0] == points[1]["yield_mean"][0]


def test_predict_says_which_rows_are_strange(fit, predict):
    fit()
    assert not predict(TABLE.dropna().to_csv(index=False))[1]
    new = (
        TABLE.dropna()
        .head(4)
        .assign(dose=[1, 1, 40, np.nan], soil=["clay", "peat", "clay", "clay"])
    )
    out, err = predict(new.to_csv(index=False))
    assert "Far outside the training data, in 'dose': 1 row (the first is row 4)" in err
    assert "Categories not seen in training, in 'soil': 1 row (the first is row 3)" in err
    assert "Missing values, in 'dose'" in err
    std = out["yield_std"].astype(float)
    assert (std[1:] > 2 * std[0]).all()


def test_a_forecast_that_has_lost_the_data_is_flagged(fit, predict):
    pd.DataFrame({"t": range(200), "yield": np.sin(np.arange(200))}).to_csv(
        "train.csv", index=False
    )
    fit()
    assert "in 't': 1 row (the first is row 3)" in predict("t\n200\n240\n")[1]


def test_several_targets_known_noise_and_quantiles(fit, predict):
    table = TABLE.assign(height=TABLE["seeds"] / 1e6, var=np.linspace(5e3, 2e4, 90))
    table.to_csv("train.csv", index=False)
    printed = fit("--target", "height", "--noise-variance", "var,1e-8")
    assert printed["target"] == ["yield", "height"]
    assert "var" not in printed["features"]
    out, _ = predict(table.to_csv(index=False), "--quantiles", "0.1,0.5")
    known = np.column_stack([table["var"], np.full(90, 1e-8)])
    _, std = (gp := load("model.occam")).predict(table, return_std=True, noise_variance=known)
    median = gp.predict_quantiles(table, 0.5, noise_variance=known)
    np.testing.assert_allclose(out[["yield_std", "height_std"]].astype(float), std)
    np.testing.assert_allclose(out[["yield_q0.5", "height_q0.5"]].astype(float), median)
    assert "their mean is used" in predict(TABLE.to_csv(index=False))[1]


def test_a_warp_and_varying_noise(fit, predict):
    fit("--warp", "--heteroscedastic")
    out, _ = predict(TABLE.to_csv(index=False))
    expected = load("model.occam").predict_interval(TABLE)
    np.testing.assert_allclose(out[["yield_lower", "yield_upper"]].astype(float).T, expected)


def test_every_output_format_keeps_the_users_cells_as_text(fit, predict):
    fit()
    text = TABLE.head(2).assign(remark=["=1+1", "@x\x01"], zip=["007", "-3"]).to_csv(index=False)
    means = predict(text)[0]["yield_mean"].astype(float).tolist()
    for name in ("out.xlsx", "out.parquet", "out.tsv.gz"):
        predict(text, "--output", name)
        assert read_table(name)["yield_mean"].to_list() == pytest.approx(means, rel=1e-14)
    cells = {
        head.value: cell for head, cell, _ in openpyxl.load_workbook("out.xlsx").active.columns
    }
    assert (cells["remark"].value, cells["remark"].data_type) == ("=1+1", "s")
    assert (cells["zip"].value, cells["seeds"].value) == ("007", TABLE["seeds"][0])
    assert (cells["sown"].value, cells["watered"].value) == (TABLE["sown"][0], TABLE["watered"][0])
    assert pl.read_parquet("out.parquet")["remark"][0] == "=1+1"
    assert read_table("out.tsv.gz")["remark"][0] == "'=1+1"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--target", "soil"], "'soil' is read as classes"),
        (["--features", "yield"], "two roles"),
        (["--ignore", "doze"], "the closest is 'dose'"),
        (["--noise-variance", "dose"], "row 5, column 'dose'"),
        (["--dates", "british"], "--dates dmy"),
        (["--ignore", "sown,soil,watered,dose,seeds"], "no column to use"),
        (["--target", "watered", "--warp"], "'watered' is read as classes"),
    ],
)
def test_bad_options_get_one_line(options, words, capsys):
    assert run(["fit", "train.csv", "--target", "yield", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_rows_added_by_an_update_are_not_called_strange(tmp_path, capsys):
    first, later = (
        pd.DataFrame({"x": x, "site": site}) for x, site in ((range(9), "a"), ([40, 41], "b"))
    )
    GPRegressor(kernel="se").fit(first, first["x"]).update(later, [3, 4]).save(tmp_path / "m")
    later.to_csv(tmp_path / "new.csv", index=False)
    assert run(["predict", str(tmp_path / "m"), str(tmp_path / "new.csv")]) == 0
    assert capsys.readouterr().err == ""
