"""`occamgp forecast`."""

import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import joblib
import numpy as np
import polars as pl
from rich.console import Console
from rich.progress import track

import occamgp
from occamgp import checks
from occamgp.cli.columns import names_in, tell
from occamgp.cli.fit import Roles, read_training
from occamgp.cli.outputs import check_outputs, opened
from occamgp.errors import InputError
from occamgp.numerals import rounded
from occamgp.policy import Policy
from occamgp.runtime.machine import Memory
from occamgp.tables.cells import Cells
from occamgp.tables.files import read_file, write_pieces
from occamgp.tables.frames import typed_table
from occamgp.tables.future import checked_horizon
from occamgp.tables.history import History
from occamgp.tables.layout import UNUSED
from occamgp.tables.table import Floats, Hints, counted, listed, quoted
from occamgp.tables.training import TrainingTable

if TYPE_CHECKING:
    from occamgp.fitted.forecast import ForecastLines

_PARALLEL_FROM = 24  # series; each further process takes seconds to start
_CHARTED = 12


@dataclass(frozen=True, kw_only=True)
class Request:
    horizon: int | str
    level: float
    folds: int
    totals: bool
    parts: bool
    policy: Policy
    verbose: bool


@dataclass(frozen=True)
class _Outcome:
    table: pl.DataFrame
    backtest: pl.DataFrame | None
    lines: "list[ForecastLines]"
    notes: list[str]


def _forecast(table: TrainingTable, future: Floats | None, request: Request) -> _Outcome:
    History(table.layout, table.encoded, table.targets[:, 0]).future(
        request.horizon, future
    )  # refuses at once
    gp = occamgp.GPRegressor(verbose=request.verbose and "auto")
    gp.policy = request.policy
    known = None if future is None else replace(table, encoded=future)
    found, backtest = (
        gp.fit(table, None).forecast(request.horizon, known, level=request.level),
        None,
    )
    notes = gp.model_.targets[0].diagnostics.warnings
    if request.folds:
        try:
            backtest = gp.backtest(request.horizon, folds=request.folds, level=request.level)
        except InputError as error:
            notes = [*notes, str(error)]
    frame = found.totals if request.totals else found.steps
    if request.parts:  # before the last four, by which an earlier output is known
        frame = found.parts.hstack(frame[:, -4:])
    return _Outcome(frame, backtest, list(islice(found.lines(), _CHARTED)), notes)


def _or_failure(table: TrainingTable, future: Floats | None, request: Request) -> _Outcome | str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _forecast(table, future, request)
    except Exception as error:  # whatever befalls one series must not cost the others
        return str(error) if isinstance(error, InputError) else repr(error)


def _split(
    table: TrainingTable, future: Floats | None, keys: list[int]
) -> Iterator[tuple[list[Any], TrainingTable, Floats | None]]:
    """Each series' labels, its rows and its future rows."""

    def groups(encoded: Floats) -> dict[Any, Any]:
        codes = pl.DataFrame(np.nan_to_num(encoded[:, keys], nan=-1.0), orient="row")
        parts = codes.with_row_index().partition_by(codes.columns, as_dict=True)
        return {key: part["index"].to_numpy() for key, part in parts.items()}

    later = {} if future is None else groups(future)
    for key, rows in groups(table.encoded).items():
        labels = [table.layout.columns[c].label(code) for c, code in zip(keys, key, strict=True)]
        own = replace(table, encoded=table.encoded[rows], targets=table.targets[rows], notices=[])
        yield labels, own, None if future is None else future[later.get(key, [])]


def _each_series(
    table: TrainingTable, future: Floats | None, keys: list[int], request: Request
) -> tuple[list[_Outcome], int]:
    """Those that succeeded, and how many did not."""
    series, names = list(_split(table, future, keys)), [table.layout.names[each] for each in keys]
    # A table of thousands of labels would be sent along with every series.
    columns = [
        replace(each, kind=UNUSED, categories=[], spellings=[]) if i in keys else each
        for i, each in enumerate(table.layout.columns)
    ]
    layout, quiet = replace(table.layout, columns=columns), replace(request, verbose=False)
    run = joblib.Parallel(-1 if len(series) >= _PARALLEL_FROM else 1, return_as="generator")
    results = run(
        joblib.delayed(_or_failure)(replace(own, layout=layout), later, quiet)
        for _, own, later in series
    )
    console, found = Console(stderr=True), list[_Outcome]()
    hidden = not (request.verbose and console.is_terminal)
    shown = track(
        results, "forecasting", len(series), console=console, transient=True, disable=hidden
    )
    for outcome, (labels, *_) in zip(shown, series, strict=True):
        name = ", ".join("missing" if each is None else each for each in labels)
        if isinstance(outcome, str):
            print(f"occamgp: series {quoted(name)} failed: {outcome}", file=sys.stderr)
            continue
        own = [pl.lit(each, pl.String).alias(key) for key, each in zip(names, labels, strict=True)]
        lines = [replace(each, series=name) for each in outcome.lines[: len(found) < _CHARTED]]
        found.append(_Outcome(outcome.table.select(*own, pl.all()), outcome.backtest, lines, []))
    return found, len(series) - len(found)


def _backtest_note(frames: list[pl.DataFrame], level: float) -> str:
    scores = pl.concat(each.drop("origin") for each in frames)
    error, naive, held = (
        np.average(scores[name], weights=scores["rows"]) for name in scores.columns[1:]
    )
    return (
        f"In {counted(len(scores), 'forecast')} from earlier origins, the mean error was "
        f"{rounded(error, 4)}, against {rounded(naive, 4)} for the seasonal naive forecast. "
        f"The {100 * level:.3g}% "
        f"intervals held {held:.0%} of {counted(int(scores['rows'].sum()), 'row')}."
    )


def _future(path: Path, hints: Hints, table: TrainingTable, policy: Policy) -> Floats:
    hints = table.layout.completing(hints)
    cells = Cells(read_file(path, hints, table.layout.names, Memory.of(None, policy)), hints)
    encoded = table.layout.encode(cells, table.layout.positions_in(cells))
    tell(cells.table.notices)
    return encoded


def forecast_file(
    path: Path,
    hints: Hints,
    roles: Roles,
    series: list[str],
    request: Request,
    *,
    future: Path | None,
    output: Path | None,
    chart: Path | None,
    force: bool,
) -> int:
    """The exit status: 1 if any series failed."""
    request = replace(request, horizon=checked_horizon(request.horizon))
    checks.share("--level", request.level)
    checks.count("--backtest", request.folds, least=0)
    if request.totals and request.parts:
        raise InputError("Give --totals or --parts, not both.")
    if chart is not None and chart.suffix.lower() != ".png":
        raise InputError(f"The chart is a PNG file; end the name {chart} with .png.")
    check_outputs([path, *filter(None, [future])], force=force, predictions=output, chart=chart)
    roles = replace(
        roles,
        categorical=roles.categorical + series,
        features=roles.features + series * bool(roles.features),
    )
    table = read_training(path, hints, roles, request.policy)
    if len(table.names) > 1:
        raise InputError(f"A forecast is of one --target; got {listed(table.names)}.")
    tell(table.notices)
    table = replace(table, notices=[])
    header = typed_table(str(path), table.layout.names, [pl.Series()] * len(table.layout.names))
    keys = [header.find(name, hints, "Correct --series.") for name in names_in(header, series)]
    # Rows at the end that lack only the target say what the inputs will be.
    open_rows = table.encoded[np.isnan(table.targets[:, 0])]
    known = (
        _future(future, hints, table, request.policy)
        if future
        else open_rows
        if len(open_rows)
        else None
    )
    found, failed = (
        _each_series(table, known, keys, request)
        if keys
        else ([_forecast(table, known, request)], 0)
    )
    if not found:
        raise InputError("No series could be forecast; see the reasons above.")
    frame = pl.concat([each.table for each in found], how="diagonal_relaxed")
    last = found[0].table.columns[-4:]  # series may differ in their parts
    frame = frame.select(pl.exclude(last), *last)
    with opened(output) as file:
        pieces = [typed_table("The forecast", frame.columns, frame.get_columns())]
        write_pieces(pieces, file, "" if output is None else output.name, None, ())
    tell(note for each in found for note in each.notes)
    if backtests := [each.backtest for each in found if each.backtest is not None]:
        tell([_backtest_note(backtests, request.level)])
    if chart is not None:
        from occamgp.report.forecasts import charts  # Matplotlib is slow to import

        with opened(chart) as file:
            file.write(charts([lines for each in found for lines in each.lines][:_CHARTED]))
    return int(failed > 0)
