"""What the commands write, and what they refuse to write over."""

import gzip
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from shapes import blobs

from occamgp.cli import run

FIT = ["fit", "train.csv", "--target", "y", "--kernel", "se", "-q"]
PREDICT = ["predict", "model.occam", "new.csv", "-q"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.linspace(0, 3, 20)
    table = pd.DataFrame({"x": x, "y": np.sin(x), "kind": np.where(x < 1, "a", "b")})
    for name in ("train.csv", "new.csv", "other.csv"):
        table.to_csv(name, index=False)
    table.to_excel("book.xlsx", index=False)
    Path("page.html").write_text("<!doctype html><title>Mine</title>")
    Path("packed.csv.gz").write_bytes(gzip.compress(b"y_mean,y_std\n1,2\n"))
    assert run(FIT) == 0


@pytest.mark.parametrize(
    "arguments",
    [
        [*PREDICT, "--output", "train.csv"],
        [*PREDICT, "--output", "book.xlsx"],
        [*PREDICT, "--output", "packed.csv.gz"],
        [*FIT, "--output", "new.csv"],
        [*FIT, "--report", "page.html"],
        [*FIT, "--output", "m", "--report", "model.occam"],
        ["invariances", "images.npz", "--transforms", "none", "--output", "other.csv"],
    ],
)
def test_only_force_replaces_a_file_of_another_kind(arguments, capsys):
    np.savez("images.npz", *blobs(20, 0, side=6))
    before = Path(arguments[-1]).read_bytes()
    assert run(arguments) == 2
    assert "--force" in capsys.readouterr().err
    assert Path(arguments[-1]).read_bytes() == before
    assert run([*arguments, "--force"]) == 0
    assert Path(arguments[-1]).read_bytes() != before


def test_not_even_force_replaces_a_file_that_is_being_read():
    assert run([*PREDICT, "--output", "new.csv", "--force"]) == 2


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.parquet", "out.xlsx"])
def test_predictions_replace_earlier_ones(name):
    Path(name).touch()
    assert run([*PREDICT, "--output", name, "--quantiles", "0.1,0.00001"]) == 0
    assert run([*FIT[:3], "kind", *FIT[4:]]) == 0
    for _ in range(2):
        assert run([*PREDICT, "--output", name]) == 0
    assert run([*FIT, "--output", name]) == 2


def test_a_report_replaces_an_earlier_one_and_saving_says_what_the_model_holds(capsys):
    for _ in range(2):
        assert run([*FIT, "--report", "report.html"]) == 0
    assert "model.occam holds training rows" in capsys.readouterr().err


def test_a_workbook_that_has_gained_a_sheet_is_kept():
    assert run([*PREDICT, "--output", "out.xlsx"]) == 0
    (book := openpyxl.load_workbook("out.xlsx")).create_sheet("my notes")
    book.save("out.xlsx")
    assert run([*PREDICT, "--output", "out.xlsx"]) == 2


def test_the_users_columns_come_out_as_they_went_in():
    kept = {
        "version": ["1.10", "1.1"],
        "zip": ["00501", "10001"],
        "long": ["0.12345678901234567890", "1"],
        "account": ["12345678901234567890", "1"],
    }
    pd.DataFrame({"x": ["1.50", "2"], "kind": "a", "size": ["85.0", "1.25"], **kept}).to_csv(
        "new.csv", index=False
    )
    for name in ("out.xlsx", "out.parquet"):
        assert run([*PREDICT, "--output", name]) == 0
    cells = {top.value: rest for top, *rest in openpyxl.load_workbook("out.xlsx").active.columns}
    frame = pl.read_parquet("out.parquet")
    for name, expected in (kept | {"x": [1.5, 2], "size": [85, 1.25]}).items():
        assert [cell.value for cell in cells[name]] == frame[name].to_list() == expected
    assert (cells["x"][0].number_format, cells["size"][0].number_format) == ("0.00", "0.0")


def test_a_sheets_numbers_gain_no_digits(capsys):
    pd.DataFrame({"x": [1.125], "kind": "a", "w": [2.375]}).to_excel("new.xlsx", index=False)
    assert run(["predict", "model.occam", "new.xlsx"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("1.125,a,2.375,")
