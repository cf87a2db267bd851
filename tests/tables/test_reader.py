"""Every way of saving one table reads as the same table."""

import gzip
import io
import re
from datetime import UTC, datetime, timedelta

import openpyxl
import pandas as pd
import polars as pl
import pytest
from oracles import mixed_table
from polars.testing import assert_frame_equal

from occamgp import read_table
from occamgp.tables.files import opening

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABLE = mixed_table(30)
CLEAN = TABLE.to_csv(index=False, lineterminator="\n")


def read(content, **options):
    return read_table(
        io.BytesIO(content.encode() if isinstance(content, str) else content), **options
    )


def saved(table=TABLE, **options):
    return table.to_csv(index=False, lineterminator="\n", **options)


def grouped(apart, mark):
    def spell(value):
        return f"{value:,}".translate({ord(","): apart, ord("."): mark})

    return TABLE.assign(**{name: TABLE[name].map(spell) for name in ("seeds", "dose", "yield")})


def workbook(*, above=(), extra_sheet=False):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for row in [*above, TABLE.columns, *TABLE.astype(object).values]:
        book.active.append([None, *(None if pd.isna(cell) else cell for cell in row)])
    if extra_sheet:
        book.create_sheet("Other").append(["a"])
        book["Other"].append([1.5])
    book.save(out)
    return out.getvalue()


def parquet():
    out = io.BytesIO()
    read(CLEAN).write_parquet(out)
    return out.getvalue()


SAVINGS = {
    "gzip": lambda: gzip.compress(CLEAN.encode()),
    "tabs": lambda: saved(sep="\t"),
    "pipes": lambda: saved(sep="|"),
    "decimal commas": lambda: saved(sep=";", decimal=","),
    "quoted decimal commas": lambda: saved(decimal=","),
    "sep line": lambda: "sep=;\n" + saved(sep=";"),
    "thousands": lambda: saved(grouped(",", ".")),
    "German thousands": lambda: saved(grouped(".", ","), sep=";"),
    "French thousands": lambda: saved(grouped("\u202f", ","), sep=";"),
    "Swiss thousands": lambda: saved(grouped("'", "."), sep=";"),
    "mark and CRLF": lambda: CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda: CLEAN.replace("\n", "\r"),
    "UTF-16": lambda: saved(sep="\t").encode("utf-16"),
    "UTF-16 unmarked": lambda: CLEAN.encode("utf-16-be"),
    "Windows-1252": lambda: CLEAN.encode("cp1252"),
    "titles": lambda: "Field trial, 2023\n\nExported:,2024-01-05,,,,,,\n" + CLEAN,
    "footers": lambda: CLEAN + "Total,,,,40,9000,,1\n\nSource: our own notes\n",
    "statistics": lambda: CLEAN + "Mean,,,,1,9,,1\nSD,,,,1,9,,1\n",
    "empty rows and columns": lambda: CLEAN.replace("\n", ",,\n\n,,,,,,,,,\n"),
    "spaces": lambda: saved(sep=";", quoting=1).replace(";", " ; "),
    "day first": lambda: saved(date_format="%d/%m/%Y"),
    "month first": lambda: saved(date_format="%m/%d/%y 12:00 AM"),
    "dotted dates": lambda: saved(date_format="%d.%m.%Y"),
    "month names": lambda: saved(date_format="%A, %B %d, %Y"),
    "short month names": lambda: saved(date_format="%d-%b-%y"),
    **{
        f"missing as {word}": lambda w=word: saved(na_rep=w)
        for word in ("NA", "n/a", "NULL", "-", "#N/A", "?")
    },
    "xlsx": workbook,
    "xlsx with titles": lambda: workbook(above=[["Field trial"], []], extra_sheet=True),
    "Parquet": parquet,
}


def test_a_clean_file_gets_the_types_that_it_was_written_from():
    frame = read(CLEAN)
    assert frame.dtypes == [
        pl.String,
        pl.Datetime("us"),
        pl.String,
        pl.Boolean,
        pl.Float64,
        pl.Int64,
        pl.String,
        pl.Float64,
    ]
    for name in TABLE:
        assert frame[name].to_list() == [None if pd.isna(cell) else cell for cell in TABLE[name]]


@pytest.mark.parametrize("saving", SAVINGS)
def test_other_savings_read_the_same(saving):
    assert_frame_equal(read(SAVINGS[saving]()), read(CLEAN), check_dtypes=False, check_exact=True)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1e3", "+.5", "\u22122", "(3.5)", "4-"], [1000, 0.5, -2, -3.5, -4]),
        (["12.3%", "5 %"], [0.123, 0.05]),
        (["$1,200.50", "-$3"], [1200.5, -3]),
        (["1,23,456.5", "7"], [123456.5, 7]),
        (["1.234", "2.5"], [1.234, 2.5]),
        (["1.234", "2,5"], [1234, 2.5]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["9007199254740993", "1"], [9007199254740993, 1]),
        (["1958-03", "Apr 1958", "1958Q3"], [datetime(1958, month, 1) for month in (3, 4, 7)]),
        (
            ["3rd of May 2020", "2020/5/3", "Sept 3, 2020 1:30 pm"],
            [datetime(2020, 5, 3)] * 2 + [datetime(2020, 9, 3, 13, 30)],
        ),
        (
            ["2020-07-01T12:00Z", "2020-07-01 14:00:00 +0200", "1 Jul 2020 08:00 America/New_York"],
            [datetime(2020, 7, 1, 12, tzinfo=UTC)] * 3,
        ),
        (["9:30", "25:00:00", "1 days 02:00:00"], [timedelta(hours=h) for h in (9.5, 25, 26)]),
        (["Yes", "FALSE", ""], [True, False, None]),
        (["May", "June", "1.2.3"], ["May", "June", "1.2.3"]),
    ],
)
def test_spellings(cells, expected):
    assert read("n;a\n" + "".join(f"1;{cell}\n" for cell in cells))["a"].to_list() == expected


@pytest.mark.parametrize(
    ("content", "words", "options", "settled"),
    [
        (
            "d,y\n01/01/2024,1\n01/02/2024,2\n",
            "row 3, column 'd'.*dates='dmy'",
            {"dates": "mdy"},
            datetime(2024, 1, 2),
        ),
        (
            "a,y\n1,1\n\n2,1\nlow,2\n",
            r"row 5, column 'a'.*missing=\['low'\].*categorical=\['a'\]",
            {"missing": "LOW"},
            None,
        ),
        ("a,y\n1,1\n2,1\n3+,2\n", "row 4, column 'a'", {"categorical": "a"}, "3+"),
        ("a;y\n5;1\n1,234;2\n", "row 3, column 'a'.*decimal='point'", {"decimal": "comma"}, 1.234),
        ("a;y\n5;1\n1.234;2\n", "row 3, column 'a'.*decimal='comma'", {"decimal": "comma"}, 1234),
        (
            "\na,y,a\n1,2,3\n",
            "row 2: the name 'a' is repeated, in columns 1, 3.*number_repeats",
            {"number_repeats": True},
            1,
        ),
        ("d,y\n24-03-15,1\n", "row 2.*dates='ymd'", {"dates": "ymd"}, datetime(2024, 3, 15)),
        (
            'x,wells\n1.234,"3,4"\n',
            "row 2, column 'x'",
            {"decimal": "point", "categorical": "wells"},
            1.234,
        ),
        ("400,402\n0.5,0.6\n", "row 1.*header_row=1", {"header_row": 1}, 0.5),
    ],
)
def test_doubt_names_the_place_and_the_option_that_settles_it(content, words, options, settled):
    with pytest.raises(ValueError, match=words):
        read(content)
    assert read(content, **options)[-1, 0] == settled


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            "a;y\n1,5;1\n2.5;1\n3.5;1\n",
            "row 2, column 'a': '1,5' is not a number with a decimal point",
        ),
        ("d,y\n13/01/2024,1\n14/01/2024,1\n01/13/2024,1\n", "row 4.*day first"),
        ("d,y\n2024-02-28,1\n2024-02-27,1\n2024-02-30,1\n", "row 4.*is not a date"),
        ("d,y\n2024-01-01 10:00Z,1\n2024-01-02 10:00,1\n", "time zone"),
        ("d,y\n15/03/58,1\n", "may be 1958 or 2058"),
        ("a,b,y\n1,2,3\n1,2\n4,5,6\n", "row 3: 2 cells"),
        ("a,y,\n1,2,\n1,5,2\n", "row 3: 3 cells"),
        ('a,y\n1,"x\n2,y\n3,z\n', "row 2: a quote is not closed"),
        ('a,y\n1,"x\n2,y\n3,"z\n4,w\n', "row 2: a quote is not closed"),
        ('site,y\nA,1\n",2\n",3\nB,4\n', "row 3: .*ditto"),
        ("a,y\n1,1\n2,1\n10²,1\n", "'10²' is not a number"),
        ("a,y\n12%,1\n0,1\n15,1\n", "row 4.*no % sign"),
        ("d,y\n2024-01-31 10:00,1\n2024-01-31 14.30,1\n", "row 3.*is not a date"),
        ("d,y\n2024-01-31 10:00 CST,1\n", "clear time zone"),
        ("", "has no data"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\1\0", "not a text, xlsx or Parquet file"),
        (workbook()[:-200], "damaged"),
        (parquet()[:-20], "damaged Parquet"),
        (b"\xd0\xcf\x11\xe0" + bytes(99), "save it as .xlsx"),
        (",".join(f"c{i}" for i in range(20_000)) + "\n1\n", "limit is 16,384"),
    ],
    ids=lambda value: re.sub(r"\W", "", str(value)[:20]),
)
def test_what_cannot_be_read_is_refused(content, words):
    with pytest.raises(ValueError, match=words):
        read(content)


@pytest.mark.parametrize(
    ("saving", "words"),
    [
        ("titles", "the header is row 4"),
        ("footers", "skipped 2 rows of totals or notes, from row 32"),
        ("empty rows and columns", "skipped 60 empty rows"),
        ("Windows-1252", "read as Windows-1252"),
        ("day first", "are read day first"),
        ("xlsx with titles", "sheet='Other'"),
    ],
)
def test_what_is_skipped_or_assumed_is_said(saving, words):
    with pytest.warns(UserWarning, match=words):
        read(SAVINGS[saving]())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("c,y\nNa,1\nK,2\n", r"read as missing: 'Na'.*not_missing=\['Na'\]"),
        ("c,y\nA,1\nSubtotal,1\nB,2\n", "row 3, column 'c': 'Subtotal' is read as data"),
        ("c,y\nlow,1\nhigh,3\nmean,2\n", "'mean' is read as data"),
        ("d,y\nMar-15,1\n", "as a month and a year"),
        ('a,y\n"1,234",1\n', "read as thousands"),
    ],
)
def test_readings_that_may_surprise_are_said(content, words):
    with pytest.warns(UserWarning, match=words):
        assert len(read(content)) == content.count("\n") - 1


@pytest.mark.parametrize("content", ["s,400,500\na,1,2\nb,NA,NA\n", ",p,q\nr1,x,u\nr2,y,v\n"])
def test_a_row_of_words_is_not_taken_for_the_header(content):
    assert read(content).columns == content.split("\n")[0].split(",")


def test_a_sheets_own_numbers_and_unsaved_formulas():
    book, out = openpyxl.Workbook(), io.BytesIO()
    for row in (["a", "b", "c"], [1.125, "2,5", "=A2"], [2.375, "1,5", 4]):
        book.active.append(row)
    book.save(out)
    with pytest.warns(UserWarning, match="formulas without saved values"):
        assert read(out.getvalue()).rows() == [(1.125, 2.5, None), (2.375, 1.5, 4)]


def test_options_for_sheets_encodings_and_sentinels():
    assert read(workbook(extra_sheet=True), sheet="other")["a"].to_list() == [1.5]
    assert read("имя,y\nящик,1\n".encode("cp1251"), encoding="cp1251")["имя"].to_list() == ["ящик"]
    assert read("a,y\n-999.0,1\n2,1\n", missing=[-999])["a"].to_list() == [None, 2]
    assert read("c,y\nNa,1\nK,1\n", not_missing="Na")["c"].to_list() == ["Na", "K"]
    assert read("a,y\n007,1\n", categorical="A")["a"].to_list() == ["007"]


def test_a_file_past_the_size_limit_is_refused_unpacked(monkeypatch):
    monkeypatch.setattr(opening, "MOST_BYTES", 2000)
    with pytest.raises(ValueError, match="over the limit"):
        read(gzip.compress(b"a,y\n" + b"1,2\n" * 1000))
