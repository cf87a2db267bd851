"""Tables that look fine to a person, and that a plain reader would silently get wrong."""

import gzip
import io
import json
import tracemalloc
import zipfile
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from openpyxl.worksheet.formula import ArrayFormula
from polars.testing import assert_frame_equal

from occamgp import DeepGPRegressor, GPClassifier, GPRegressor, kernels, load, read_table
from occamgp.cli import run
from occamgp.tables.files import opening

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def sales(rows=40, seed=0):
    generator = np.random.default_rng(seed)
    region = np.sort(generator.choice(["east", "north", "south"], rows))
    x = generator.uniform(1, 10, rows).round(2)
    y = 10 * x + 20 * (region == "north") + generator.normal(size=rows)
    return pd.DataFrame({"region": region, "x": x, "y": y.round(2)})


SALES = sales()
DAYS = pd.date_range("2023-01-01", periods=70)


def read(content, **options):
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    content = content.encode() if isinstance(content, str) else content
    return read_table(io.BytesIO(content), **options)


def column(cells, name="a", **options):
    return read(f"n;{name}\n" + "".join(f"0;{cell}\n" for cell in cells), **options)[name].to_list()


def sheet(rows, merged=()):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(list(row))
    for span in merged:
        book.active.merge_cells(span)
    book.save(out)
    return out.getvalue()


def fitted(table, kind=GPRegressor, **options):
    return kind(**{"kernel": "se"} | options).fit(table.drop(columns="y"), table["y"])


def inputs_of(gp):
    return [each.name for each in gp.model_.layout.columns if each.reason is None]


def test_a_merged_cell_is_in_each_of_its_rows():
    rows = [["Sales"], ["region", "size", None], [None, "x", "y"], *SALES.values.tolist()]
    spans = [f"A{at.min() + 4}:A{at.max() + 4}" for at in SALES.groupby("region").groups.values()]
    assert_frame_equal(read(sheet(rows, ["A1:C1", "A2:A3", "B2:C2", *spans])), read(SALES))


def test_merging_that_only_makes_rows_taller_adds_none():
    rows = [["a", "b"], [], ["p", 1], [], ["q", 2], [None, 3]]
    found = read(sheet(rows, ["A1:A2", "B1:B2", "A3:A4", "B3:B4"]))
    assert found.rows() == [("p", 1), ("q", 2), (None, 3)]


@pytest.mark.parametrize("formula", [ArrayFormula("C2:C3", "=A2:A3*2"), "=A2"])
def test_formulas_of_any_kind_without_values_are_mentioned(formula):
    with pytest.warns(UserWarning, match="formulas without saved values"):
        read(sheet([["a", "b", "c"], [1, 2, formula], [3, 4]]))


@pytest.mark.parametrize(("saved", "mentioned"), [(b"<v>0</v>", True), (b"<v>7</v>", False)])
def test_formulas_that_a_program_saved_as_zeros(saved, mentioned, recwarn):
    out = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(sheet([["a", "b"], [1, "=A2"], [3, "=A3"]]))) as given,
        zipfile.ZipFile(out, "w") as changed,
    ):
        for name in given.namelist():
            changed.writestr(
                name, given.read(name).replace(b"<v />", saved).replace(b"<v/>", saved)
            )
    assert read(out.getvalue())["b"].null_count() == 0
    assert any("formulas" in str(each.message) for each in recwarn) == mentioned


@pytest.mark.parametrize(
    ("form", "name", "moments"),
    [
        ("%Y%m%d", "a", DAYS),
        ("%Y%m%d", "week_ending", DAYS),
        ("%Y%m%d", "date_id", DAYS),
        ("%d%m%Y", "a", DAYS),
        ("%m%d%Y", "a", DAYS),
        ("%Y%m%d%H%M", "a", DAYS + pd.Timedelta("7h 5min")),
        ("%Y%m%d%H%M%S", "a", DAYS + pd.Timedelta("23h 1s")),
        ("%Y%m", "a", pd.date_range("2020-01", periods=30, freq="MS")),
        ("%y%m%d", "date", pd.date_range("1998-12-01", periods=70)),
    ],
)
def test_dates_that_are_digits_alone(form, name, moments):
    with pytest.warns(UserWarning, match="is read as dates"):
        assert column([int(each) for each in moments.strftime(form)], name) == list(moments)


@pytest.mark.parametrize(
    ("cells", "name"),
    [
        ([20000000, 19500000, 20100000], "a"),
        ([20230101, 20230102, 20230103], "customer_id"),
        ([201501, 201502, 201503], "a"),
        (list(range(202301, 202353)), "a"),
        (list(range(20230095, 20230140)), "a"),
        (list(range(20230101, 20230135)), "student"),
        ([202201, 202202, 202203, 202204, 202301, 202302], "a"),
        (list(range(202401, 202413)), "lot"),
        ([120110, 150101, 110512], "sales_per_day"),
        ([41001, 41002, 41003], "date"),
        ([120101, 130202, 140303], "a"),
    ],
)
def test_other_long_numbers_stay_numbers(cells, name):
    assert column(cells, name) == cells


def test_a_stray_among_such_dates_is_refused():
    with pytest.raises(ValueError, match=r"row 72.*'20230299' is not a date"):
        column([*DAYS.strftime("%Y%m%d"), 20230299])


def test_a_frames_digits_give_the_model_of_its_dates():
    y, later = np.sin(np.arange(70) / 5), DAYS + pd.Timedelta("3D")
    expected = GPRegressor(kernel="se").fit(pd.DataFrame({"t": DAYS}), y)
    digits = pd.DataFrame({"t": DAYS.strftime("%Y%m%d").astype(int)})
    gp = GPRegressor(kernel="se").fit(digits, y)
    assert gp.evidence_ == expected.evidence_
    for new in (later, later.strftime("%Y%m%d"), later.strftime("%Y%m%d").astype(float)):
        found = gp.predict(pd.DataFrame({"t": new}))
        np.testing.assert_array_equal(found, expected.predict(pd.DataFrame({"t": later})))


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%y"])
def test_dates_that_a_spreadsheet_swapped_where_it_could(form):
    cells = [datetime(d.year, d.day, d.month) if d.day <= 12 else d.strftime(form) for d in DAYS]
    for content in (sheet([["t", "y"], *([c, 1] for c in cells)]), pd.DataFrame({"t": cells})):
        with pytest.raises(ValueError, match=r"row 3.*swapped day and month"):
            read(content)
    mixed = [day if i % 2 else day.strftime(form) for i, day in enumerate(DAYS)]
    assert column(mixed) == list(DAYS)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.82 kg", "3KG", "-0.5 kgs", "0", "NA"], [1.82, 3, -0.5, 0, None]),
        (["R$ 1.234,50", "R$ 8,52", "-R$ 3,00"], [1234.5, 8.52, -3]),
        (["12,5 €", "1 200,00 €"], [12.5, 1200]),
        (["CHF 1'200.50", "CHF 3"], [1200.5, 3]),
        (["$56.72/hr", "$8/hr"], [56.72, 8]),
        (["11.7 l/100km", "5 l/100km"], [11.7, 5]),
        (['29"', '27.5"'], [29, 27.5]),
        (["318,- €", "2,50 €"], [318, 2.5]),
        (["R 8.47", "R12.00"], [8.47, 12]),
        (["1 inch", "17 inches"], [1, 17]),
        (["8 kg", "9 kg", "7 kg", "6 kg", "8 kg", "-999"], [8, 9, 7, 6, 8, None]),
        (["1 year", "2.5 years"], [1, 2.5]),
        (["21.5 °C", "-3°C"], [21.5, -3]),
        (["1e-3 mol/L", "2 mol/L"], [0.001, 2]),
        (["80 m²", "102.5 m²"], [80, 102.5]),
        ([" $(1,176.90)", " $2,580.30 ", " $-   ", "($5.00)"], [-1176.9, 2580.3, 0, -5]),
        ([" 2,580.30 ", " -   ", " 16.40 "], [2580.3, 0, 16.4]),
        ([" 2,580 ", " - ", " 16 "], [2580, 0, 16]),
        (["2.5", "-", "(1.5)"], [2.5, 0, -1.5]),
        (["(12.5%)", "3%"], [-0.125, 0.03]),
        (["2.5", "-", "1.5"], [2.5, None, 1.5]),
        ([" 2.5 ", " - ", " 1.5 "], [2.5, None, 1.5]),
    ],
)
def test_amounts(cells, expected):
    assert column(cells, decimal="point" if " - " in cells else None) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["P1", "P2", "P3"],
        ["12A", "12B", "13C", "14F"],
        ["26A", "29G", "7B", "33L", "4M"],
        ["R1", "R2", "R3"],
        ["4th", "5th", "6th"],
        ["1. Single", "2. Married"],
        ["500 mg", "1 g", "placebo"] * 2,
        ["12 High Street", "3 Mill Lane", "40 Park Road"],
    ],
)
def test_codes_and_levels_stay_text(cells):
    assert column(cells) == cells


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["1.5 kg", "800 g", "2 kg"], "row 3.*units are mixed.*'g'.*'kg'"),
        (["$5", "€6", "$7"], "row 3.*units are mixed"),
        (["5 Mb", "6 MB", "7 MB"], "units are mixed"),
        (["5 mW", "6 MW", "7 MW"], "units are mixed"),
        (["1.2k", "950", "3k"], "row 3.*'950' has no unit"),
        (["1.5 mg", "<0.1 mg", "2 mg"], "row 3.*is not a number"),
    ],
)
def test_mixed_units_are_refused(cells, words):
    with pytest.raises(ValueError, match=words):
        column(cells)


def test_a_model_keeps_its_units_and_its_dashes(tmp_path):
    table = SALES.assign(owed=np.where(SALES["x"] < 3, 0, SALES["x"] ** 2 - 30).round(1))
    accounts = [f"({-v})" if v < 0 else str(v or "-") for v in table["owed"]]
    fitted(table.assign(x=table["x"].map("{} kg".format), owed=accounts)).save(tmp_path / "m")
    gp, plain = load(tmp_path / "m"), fitted(table)
    new = pd.DataFrame({"region": ["north"], "x": [2.0], "owed": [0.0]})
    assert gp.predict(new.assign(x="2 kg", owed="-")) == gp.predict(new) == plain.predict(new)
    with pytest.raises(ValueError, match="'lb' and the training rows were in 'kg'"):
        gp.predict(new.assign(x="2 lb"))
    with pytest.raises(ValueError, match="the training rows had none"):
        plain.predict(new.assign(x="2k"))


@pytest.mark.parametrize("code", [-999, -9999, -99, -999.25, 9999, 99999.9, -3.40282e38, 1e30])
def test_a_code_far_outside_the_values_is_missing(code):
    cells = [code, *SALES["y"], code]
    with pytest.warns(UserWarning, match=r"read as missing \(2 rows\)"):
        assert column(cells) == [None, *SALES["y"], None]
    assert column(cells, not_missing=[code]) == cells


@pytest.mark.parametrize(
    "cells",
    [
        [-999, -1200, -300, 40, 900, -750],
        [5, 19, 49, 99, 150, 249, 999],
        [1, 3, 10, 30, 100, 999],
        [1_000_000, 1, 2, 3, 4, 5, 6],
        [0.99, 1.99, 2.99, 4.99, 4.99, 99.99],
        [-995, 1, 2, 3, 4, 5, 6],
    ],
)
def test_such_numbers_among_their_like_are_values(cells):
    assert column(cells) == cells


def test_one_code_does_not_hide_another():
    assert column([1, 2, 3, 4, 5, 97, 98, 99]) == [1, 2, 3, 4, 5, None, None, None]
    assert column([-999, -888, *SALES["y"]]) == [None, None, *SALES["y"]]


def test_codes_in_a_frame_are_gaps_in_training_updating_and_predicting():
    gappy = SALES.assign(y=SALES["y"].mask(SALES.index < 2), x=SALES["x"].mask(SALES.index == 9))
    gp, expected = fitted(gappy.fillna({"y": -999, "x": 999})), fitted(gappy)
    assert gp.evidence_ == expected.evidence_
    one = SALES[:1].drop(columns="y")
    for code in (999, -9999):
        assert gp.predict(one.assign(x=code)) == expected.predict(one.assign(x=np.nan))
    assert gp.update(one, pd.Series([-999.0])).evidence_.rows == 38
    kept = GPRegressor(kernel="se").fit(SALES[["x"]], gappy["y"].fillna(-999).to_numpy())
    assert kept.evidence_.rows == 40


def with_totals(table, label, *, subtotals=True):
    def total(rows, name):
        return pd.DataFrame(
            [[label(name), *rows[["x", "y"]].sum().round(2)]], columns=table.columns
        )

    parts = [(rows, total(rows, name)) for name, rows in table.groupby("region")]
    parts = [each for pair in parts for each in pair] if subtotals else [table]
    return pd.concat([*parts, total(table, "all")], ignore_index=True)


@pytest.mark.parametrize("subtotals", [True, False])
@pytest.mark.parametrize(
    "label", ["{} Total".format, "Summe {}".format, lambda name: None, lambda name: "north"]
)
def test_rows_that_sum_those_above_are_skipped(label, subtotals):
    table = with_totals(SALES, label, subtotals=subtotals)
    with pytest.warns(UserWarning, match=f"skipped {1 + 3 * subtotals} rows? of totals"):
        assert_frame_equal(read(table), read(SALES))
    assert fitted(table).evidence_.rows == 40


def test_totals_of_totals_of_small_groups_and_of_rounded_values():
    generator, rows, data = np.random.default_rng(0), [], []
    for zone in range(4):
        above = len(data)
        for size in (4, 1, 2, 6):
            data += [[f"z{zone}", *generator.uniform(0, 100, 2)] for _ in range(size)]
            rows += [*data[-size:], [None, *np.sum([r[1:] for r in data[-size:]], axis=0)]]
        rows.append([None, *np.sum([r[1:] for r in data[above:]], axis=0)])
    tables = (pd.DataFrame(each, columns=["zone", "x", "y"]).round(2) for each in (rows, data))
    assert_frame_equal(*map(read, tables))


@pytest.mark.parametrize("sizes", [(2, 6, 6), (1, 6, 6), (6, 1, 1, 6)])
@pytest.mark.parametrize("label", [str, "Summe".format, lambda name: None])
@pytest.mark.parametrize("order", [1, -1])
def test_small_groups_and_totals_that_come_first(sizes, label, order):
    table = sales(sum(sizes)).assign(region=np.repeat([*"abcd"][: len(sizes)], sizes))
    assert_frame_equal(read(with_totals(table, label)[::order]), read(table[::order]))


@pytest.mark.parametrize("seed", range(6))
def test_rows_that_only_chance_makes_sums_are_kept(seed):
    generator, steps = np.random.default_rng(seed), np.arange(1, 301)
    for table in (
        pd.DataFrame({"x": steps, "y": 2.37 * steps, "z": 100 * steps}),
        pd.DataFrame(generator.poisson(1.0, (300, 3)), columns=[*"abc"]),
        pd.DataFrame(generator.normal(size=(3000, 2)).round(seed % 4), columns=[*"ab"]),
        pd.DataFrame(generator.choice([-1, 1], (30_000, 2)), columns=[*"ab"]),
        pd.DataFrame({"n": 2 ** steps[:20], "bytes": 2 ** (3 + steps[:20])}),
        pd.DataFrame({"n": 2 ** steps[:20] // 2, "ms": generator.random(20)}),
        pd.DataFrame(
            {"brand": ["BP", "BP", "Total"] * 2, "pumps": [2, 4, 6] * 2, "y": steps[:6] ** 3}
        ),
        pd.DataFrame({"lead": np.subtract(*generator.uniform(0.4, 0.5, (2, 300)).round(2))}),
        pd.DataFrame(generator.pareto(0.7, (300, 2)).round(), columns=[*"ab"]),
        pd.DataFrame({"a": [1, 1, 2, 4, 8, 16, 32], "b": [3, 1, 4, 1, 5, 9, 2]}),
    ):
        assert len(read(table)) == len(table)


@pytest.mark.parametrize(
    "name", ["id", "Row ID", "customerID", "No.", "index", "Lfd", "Unnamed: 0"]
)
def test_the_numbers_of_sorted_rows_are_left_out(name):
    table = SALES.sort_values("y").assign(**{name: np.arange(40)})
    with pytest.warns(UserWarning, match="is left out: it only numbers the rows"):
        gp = fitted(table)
    np.testing.assert_allclose(gp.predict(SALES), fitted(SALES).predict(SALES), atol=0.05)


@pytest.mark.parametrize(
    ("name", "values", "y"),
    [
        ("day", np.arange(40), np.sort(SALES["y"])),
        ("week_id", np.arange(40), SALES["y"]),
        ("index", np.arange(40), np.sin(np.arange(40) / 4)),
        ("dose", np.arange(40), np.arange(40) ** 1.5),
        ("atomic number", np.arange(1, 41), SALES["y"]),
        ("km", np.arange(40), np.random.default_rng(0).exponential(size=40).cumsum()),
        ("ID (mm)", np.arange(40), SALES["y"]),
        ("cases", 3 * np.arange(40), SALES["y"]),
        ("subject_id", np.arange(40) // 4, SALES["y"]),
    ],
)
def test_times_amounts_and_groups_stay_inputs(name, values, y):
    assert name in inputs_of(fitted(SALES.assign(y=y, **{name: values})))


def test_every_estimator_leaves_out_an_id_unless_it_is_asked_for(tmp_path, capsys):
    table = SALES.assign(id=np.random.default_rng(0).permutation(900)[:40])
    assert "id" not in inputs_of(fitted(table.assign(y=table["y"] > 60), GPClassifier))
    deep = DeepGPRegressor(steps=1, inducing_points=4).fit(table.drop(columns="y"), table["y"])
    assert "id" not in inputs_of(deep)
    for kernel in ("se(x) + se(id)", kernels.Matern32()):
        assert "id" in inputs_of(fitted(table, kernel=kernel))
    table.to_csv(tmp_path / "t.csv", index=False)
    options = ["--target", "y", "--features", "x,id", "--json", "--output", str(tmp_path / "m")]
    assert run(["fit", str(tmp_path / "t.csv"), *options, "--kernel", "se"]) == 0
    assert json.loads(capsys.readouterr().out)["features"] == ["x", "id"]


@pytest.mark.parametrize(("word", "gap"), [("NA", ""), ("None", ""), ("None", "NA")])
def test_a_word_for_a_gap_is_a_name_beside_other_gaps(word, gap):
    worth = {"EU": 10, word: 50, "AS": 30, gap: 10}
    table = pd.DataFrame({"g": list(worth) * 8, "x": np.arange(32) % 5})
    table["y"] = table["g"].map(worth) + 0.1 * table["x"]
    frame = read(table)
    assert frame["g"][:4].to_list() == ["EU", word, "AS", None]
    for gp in (fitted(table), GPRegressor(kernel="se").fit(frame.drop("y"), frame["y"])):
        np.testing.assert_allclose(gp.predict(table[1:2]), 50, atol=0.5)
        np.testing.assert_allclose(gp.predict(table[3:4]), 10, atol=0.5)


@pytest.mark.parametrize("classes", [False, True])
def test_spellings_are_apart_where_the_targets_tell_them_apart(classes):
    generator = np.random.default_rng(0)
    table = sales(150).assign(gene=generator.choice(["AA", "Aa", "aa"], 150))
    # The genes' effect is small beside that of x.
    effect = table["gene"].map({"AA": 0, "Aa": 2, "aa": 4})
    table["y"] = effect + generator.normal(size=150) > 2 if classes else table["y"] + effect
    table["region"] = table["region"].mask(table.index % 3 == 0, table["region"].str.title())
    columns = fitted(table, GPClassifier if classes else GPRegressor).model_.layout.columns
    assert columns[0].categories == ["east", "north", "south"]
    assert columns[2].categories == ["AA", "Aa", "aa"]


def test_the_reader_leaves_spellings_for_the_fit_to_judge():
    assert column(["AA", "Aa", "aa"], categorical="a") == ["AA", "Aa", "aa"]


def test_control_characters_in_cells_are_still_text():
    assert column(["01\x1d10A", "\x1b[1mb", "c\x1a\x1ad"]) == [
        "01\x1d10A",
        "\x1b[1mb",
        "c\x1a\x1ad",
    ]


def test_durations_keep_their_nanoseconds():
    steps = np.arange(0, 900, 30)
    spans, y = pd.to_timedelta(steps, "ns"), np.sin(steps / 150)
    gp = GPRegressor(kernel="se").fit(pd.DataFrame({"t": spans}), y)
    for same in (
        pd.DataFrame({"t": spans}),
        pd.DataFrame({"t": spans.astype(str)}),
        pd.DataFrame({"t": spans.astype(object)}, dtype=object),
        pl.DataFrame({"t": pl.Series(steps).cast(pl.Duration("ns"))}),
        pl.DataFrame({"t": pl.Series(steps).cast(pl.Time)}),
    ):
        np.testing.assert_allclose(gp.predict(same), y, atol=1e-3)
    with pytest.raises(ValueError, match="under a microsecond apart"):
        GPRegressor().fit(pd.DataFrame({"t": pd.Timestamp("2024") + spans}), y)


def test_weeks_are_dates():
    weeks, y = pd.period_range("2024-01-01", periods=30, freq="W"), np.sin(np.arange(30) / 3)
    gp = GPRegressor(kernel="se").fit(pd.DataFrame({"t": weeks}), y)
    np.testing.assert_allclose(gp.predict(pd.DataFrame({"t": weeks.start_time})), y, atol=1e-3)
    assert column(weeks)[1] == column(["2024 W02"])[0] == datetime(2024, 1, 1) + timedelta(weeks=1)


def test_categories_that_are_numbers_survive_parquet(tmp_path, capsys):
    frame = pl.DataFrame({"shop": [7, 30, 12] * 5, "y": [1.0, 5.0, 9.0] * 5})
    note = {"columns": [{"field_name": "shop", "pandas_type": "categorical"}]}
    frame.write_parquet(path := tmp_path / "t.parquet", metadata={"pandas": json.dumps(note)})
    assert read_table(path)["shop"].dtype == pl.Categorical
    assert run(["fit", str(path), "--target", "y", "--output", str(tmp_path / "m")]) == 0
    assert "shop (3)" in capsys.readouterr().out


def test_arrows_dictionaries_of_numbers_are_categories():
    arrow = pytest.importorskip("pyarrow")
    table = arrow.table({"shop": arrow.array([7, 30, 12] * 5).dictionary_encode()})
    for X in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert "shop (3)" in GPRegressor(kernel="se").fit(X, [1, 5, 9] * 5).summary(details=True)


WHOLE = [2**60 + 1, 2**60 + 2, None] * 8


@pytest.mark.parametrize(
    "y",
    [
        pd.Series(WHOLE, dtype="Int64"),
        pd.array(WHOLE, dtype="Int64"),
        pd.DataFrame({"y": pd.array(WHOLE, dtype="Int64")}),
        pd.Series(pd.array(WHOLE, dtype="Int64"), dtype="category"),
        pl.DataFrame({"y": WHOLE}),
    ],
)
def test_whole_labels_with_gaps_stay_whole(y):
    classes = GPClassifier(kernel="se").fit(np.arange(24.0)[:, None], y).classes_
    assert classes.dtype.kind == "i" and classes.tolist() == WHOLE[:2]


@pytest.mark.parametrize("values", [SALES["y"], pd.Series(DAYS[:40])])
def test_labels_from_cut_are_saved(values, tmp_path):
    gp = GPClassifier(kernel="se").fit(SALES[["x"]], pd.cut(values, 2))
    gp.save(tmp_path / "m")
    assert load(tmp_path / "m").predict(SALES).tolist() == gp.predict(SALES).tolist()


@pytest.mark.parametrize(
    "coding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-32", "utf-32-be"]
)
@pytest.mark.parametrize("plain_rows", [0, 150_000])
def test_a_letter_beyond_ascii_is_read_wherever_it_comes(coding, plain_rows):
    rows = plain_rows // len("a".encode(coding)) ** 2
    content = ("a,y\n" + "plain,1\n" * rows + "“sablé” €,2\n").encode(coding)
    assert read(content)["a"][-1] == "“sablé” €"


def test_too_large_a_gzip_file_is_refused_in_little_memory(monkeypatch):
    monkeypatch.setattr(opening, "MOST_BYTES", 10**8)
    content = gzip.compress(b"1,2\n" * 2**18) * 100
    tracemalloc.start()
    with pytest.raises(ValueError, match="over the limit"):
        read(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e7


def test_a_wide_table_reads_as_its_columns_do_alone():
    kinds = [["1,5", "2"], ["a", "NA"], ["3 kg", "4 kg"], ["", ""], ["2024-01-31"] * 2, ["7", "8"]]
    wide = pd.DataFrame({f"c{i}": kinds[i % 6] for i in range(60)})
    found = read(wide.to_csv(index=False, sep=";"))
    assert [found[name].to_list() for name in wide] == [column(cells) for cells in kinds] * 10
