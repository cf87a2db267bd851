import csv
import gzip
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from oracles import wavy

from occamgp import GPRegressor, load
from occamgp.cli import run

FIT = ["fit", "train.csv", "--target", "yield", "--kernel", "se", "--quiet"]


def table(rows):
    X, y = wavy(rows)
    return pd.DataFrame({"a": X[:, 0], "yield": y, "b": X[:, 1], "c": X[:, 2]})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(80).to_csv("train.csv", index=False)


def test_fit_then_predict(capsys):
    assert run(FIT) == 0
    assert "yield is typically off by" in capsys.readouterr().out
    new = table(9)[["c", "a", "b"]].assign(note="007", yield_mean="mine")
    new.to_csv("new.csv.gz", index=False)
    assert run(["predict", "model.occam", "new.csv.gz", "--output", "out.csv"]) == 0
    out = pd.read_csv("out.csv", dtype={"note": str})
    pd.testing.assert_frame_equal(out.iloc[:, :5], new)
    gp = GPRegressor(kernel="se").fit(table(80)[list("abc")], table(80)["yield"])
    inputs = new[list("abc")]
    expected = *gp.predict(inputs, return_std=True), *gp.predict_interval(inputs)
    for part, values in zip(("mean", "std", "lower", "upper"), expected, strict=True):
        np.testing.assert_allclose(out[f"yield_{part}_2"], values, rtol=1e-12)


def test_json_is_one_strict_object(capsys):
    assert run([*FIT[:-1], "--json"]) == 0
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (printed["rows"], printed["kernel"], printed["method"]) == (80, "se", "exact")
    assert printed["evidence"]["lower"] == load("model.occam").evidence_.lower
    assert printed["evidence"]["elbo"] is None


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.upper().encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", " ; ").replace("\n", ";;\n\n").encode(),
    ],
)
def test_other_savings_of_a_file_give_the_same_model(resave):
    run(FIT)
    expected = load("model.occam").evidence_
    Path("train.csv").write_bytes(resave(Path("train.csv").read_text()))
    Path("model.occam").unlink()
    assert run(FIT) == 0
    assert load("model.occam").evidence_ == expected


def test_formulas_stay_text(capsys):
    run([*FIT, "--json"])
    Path("new.csv").write_text('a,b,c,=SUM(A1)\n-1,+2,3,"=1+1"\n1,2,3,"x\r@y"\n')
    capsys.readouterr()
    assert run(["predict", "model.occam", "new.csv"]) == 0
    rows = list(csv.reader(io.StringIO(capsys.readouterr().out, newline="")))
    assert [row[3] for row in rows] == ["'=SUM(A1)", "'=1+1", "x\r@y"]
    assert rows[1][:2] == ["-1", "+2"]


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        (None, ["fit", "train.csv", "--target", "Yeild"], "the closest is 'yield'"),
        (None, ["fit", "train.csv"], "--target"),
        (None, ["fit", "absent.csv", "--target", "y"], "Cannot use absent.csv"),
        (None, [*FIT, "--method", "fast"], "Unknown method"),
        (None, [*FIT, "--output", "no/such/m"], "does not exist"),
        (None, [*FIT, "--output", "train.csv"], "would overwrite"),
        (None, ["predict", "train.csv", "train.csv"], "not an occamgp model"),
        (None, ["predict", "absent.occam", "train.csv"], "absent.occam"),
        (b"a,yield\n1,2\n\ninf,3\n", FIT, "row 4, column 'a': an infinity"),
        (b"a,yield\n1,\n", FIT, "'yield' is missing (NaN) in every row"),
        (b"a,yield\n1,2\nred,2\n", FIT, "--missing red, or make the column a category with --cat"),
        (b"a,yield\n1/2/2020,2\n", FIT, "--dates dmy or --dates mdy"),
        (b"a,yield\n1,2,3\n", FIT, "row 2: 3 cells"),
        (b"a,a,yield\n1,2,3\n", FIT, "--number-repeats"),
        (b"yield\n1\n", FIT, "no column to use"),
        (b"a,yield\n", FIT, "has no data"),
        (b"\xff\x00\x80", FIT, "--encoding"),
        (gzip.compress(b"a,yield\n1,2\n", mtime=0)[:-9], FIT, "damaged gzip"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(content, arguments, words, capsys):
    if content is not None:
        Path("train.csv").write_bytes(content)
    assert run(arguments) == 2
    out, err = capsys.readouterr()
    assert not out
    assert words in err
    assert err.count("\n") == 1
    assert not Path("model.occam").exists()


def test_a_fit_that_cannot_be_saved_is_kept_elsewhere(monkeypatch, capsys, tmp_path):
    replace = Path.replace

    def refuse_here(self, target):
        if target.parent == tmp_path.resolve():
            raise OSError(28, "No space left on device")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", refuse_here)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert run(FIT) == 2
    (spare,) = tmp_path.glob("occamgp-*/model.occam")
    assert str(spare) in capsys.readouterr().err
    assert load(spare).evidence_.rows == 80


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "occamgp", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "tolerance" in done.stdout
    assert "typer" in done.stderr
    assert not {"torch", "numba", "sklearn"} & set(done.stderr.split())


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_saves_the_best_model():
    table(12000).to_csv("train.csv", index=False)
    slow = ["--kernel", "matern12", "--method", "sgpr", "--tolerance", "1e-6"]
    with subprocess.Popen(
        [sys.executable, "-m", "occamgp", *FIT[:4], *slow],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with the signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if "256 inducing points" in line)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert process.returncode == 130
    assert "interrupted" in out
    assert "Traceback" not in err
    assert load("model.occam").score(table(500)[list("abc")], table(500)["yield"]) > 0.9


def test_demo(capsys):
    assert run(["demo", "--quiet"]) == 0
    assert "held-out patients" in capsys.readouterr().out
