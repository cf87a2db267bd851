"""`occamgp predict`."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from occamgp.auto.budget import Progress
from occamgp.cli.columns import is_number, known_noise, names_in, tell
from occamgp.cli.outputs import check_output
from occamgp.errors import InputError
from occamgp.estimators import options, progress
from occamgp.fitted.prediction import TAIL_DRIVEN, Predictor, typical_known_noise
from occamgp.rows import chunks
from occamgp.storage import regression
from occamgp.storage.atomic import write_atomically
from occamgp.storage.model import Regression
from occamgp.tables.cells import Cells
from occamgp.tables.files import check_fits, read_file, render
from occamgp.tables.layout import CATEGORY
from occamgp.tables.table import Floats, Hints, Table, counted, folded, listed, quoted

# In training ranges. The first is enough where the model has mostly fallen back on its prior.
_BARELY_OUTSIDE, _FAR_OUTSIDE = 0.02, 0.5
_IGNORANT = 0.8  # of the prior variance


def _input_positions(model: Regression, cells: Cells) -> Sequence[int | None]:
    table, count = cells.table, len(model.layout.columns)
    if model.layout.named:
        return model.layout.positions_in(cells)
    if len(table.names) == count:
        return range(count)
    targets = [target.name for target in model.targets]
    positions = [i for i, name in enumerate(table.names) if name not in targets]
    if len(positions) != count:
        raise InputError(
            f"The model was fitted on {count} unnamed columns and {table.source} has "
            f"{len(table.names)}; give just those columns, in the same order."
        )
    return positions


def _noise(model: Regression, cells: Cells, given: list[str]) -> Floats | None:
    table, saved = cells.table, model.noise_columns
    if not given and all(table.matches(name) or is_number(name) for name in saved):
        given = saved
    if given:
        needed = np.ones((len(table), len(model.targets)), dtype=bool)
        return known_noise(cells, names_in(table, given), needed)[0]
    if any(map(typical_known_noise, model.targets)):
        table.notices.append(
            "Each training row had its own known noise, so their mean is used for the new rows; "
            "give theirs with --noise-variance."
        )
    return None


def _seen(model: Regression) -> Floats:
    nothing = np.empty((0, len(model.layout.columns)))
    return nothing if model.training is None else model.training.encoded


def _strange_rows(
    model: Regression, table: Table, encoded: Floats, far: np.ndarray
) -> Iterator[str]:
    def sentence(marked: np.ndarray, what: str) -> Iterator[str]:
        if (found := np.flatnonzero(marked.any(axis=1))).size:
            columns = listed(model.layout.names[i] for i in np.flatnonzero(marked.any(axis=0)))
            first = table.row_number(int(found[0]))
            yield what.format(
                rows=f"{counted(len(found), 'row')} (the first is row {first})", columns=columns
            )

    yield from sentence(
        far,
        "Far outside the training data, in {columns}: {rows}. These are extrapolations.",
    )
    unseen = (encoded < 0) & [column.kind == CATEGORY for column in model.layout.columns]
    for column in np.flatnonzero(unseen.any(axis=0)):  # an update may have brought some
        unseen[:, column] &= ~np.isin(encoded[:, column], _seen(model)[:, column])
    yield from sentence(unseen, "Categories not seen in training, in {columns}: {rows}.")
    yield from sentence(
        np.isnan(encoded), "Missing values, in {columns}: {rows}. The intervals allow for them."
    )


def _new_names(target: str, parts: list[str], taken: list[str]) -> list[str]:
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    choices = ([f"{target}_{part}{suffix}" for part in parts] for suffix in suffixes)
    used = set(map(folded, taken))
    return next(names for names in choices if not set(map(folded, names)) & used)


def _quantiles(values: list[str]) -> list[float]:
    pieces = [piece for value in values for piece in value.split(",")]
    for piece in pieces:
        if not is_number(piece) or not 0 < float(piece) < 1:
            raise InputError(
                f"--quantiles must lie between 0 and 1, as 0.1,0.5; got {quoted(piece)}."
            )
    return list(dict.fromkeys(map(float, pieces)))


def predict_file(
    model_path: Path,
    path: Path,
    hints: Hints,
    output: Path | None,
    *,
    level: float,
    quantiles: list[str],
    noise_variance: list[str],
    quiet: bool,
) -> None:
    asked = _quantiles(quantiles)
    probabilities = np.append(options.interval_ends(level), asked)
    parts = ["mean", "std", "lower", "upper", *(f"q{each}" for each in asked)]
    if output is not None:
        check_output(output, model_path, path)
    model, _ = regression.load(model_path, None)
    hints = model.layout.completing(hints)
    table = read_file(path, hints, model.layout.names if model.layout.named else ())
    cells, file_name = Cells(table, hints), "" if output is None else output.name
    check_fits(table, file_name, len(parts) * len(model.targets))
    encoded = model.layout.encode(cells, _input_positions(model, cells))
    known = _noise(model, cells, noise_variance)
    names, columns = list(table.names), list(table.columns)
    far = np.zeros(encoded.shape, dtype=bool)
    with progress.Display(False if quiet else "auto") as display:
        for index, target in enumerate(model.targets):
            predictor = Predictor(target)
            added, driven = np.empty((len(parts), len(encoded))), 0
            for span in chunks(len(encoded), 16384):
                display.show(Progress(f"predicting, row {span.start + 1:,} of {len(encoded):,}"))
                given = None if known is None else known[span, index]
                found = predictor.predictive(encoded[span], "variance", latent=False, known=given)
                allowed = np.where(found.ignorance > _IGNORANT, _BARELY_OUTSIDE, _FAR_OUTSIDE)
                far[span] |= (
                    target.features.overshoot(encoded[span], _seen(model)) > allowed[:, None]
                )
                added[:, span] = [*found.moments(), *found.quantiles(probabilities).T]
                driven += int(found.tail_driven(added[0, span]).sum())
            if driven:
                table.notices.append(f"In {counted(driven, 'row')} {TAIL_DRIVEN}.")
            names += _new_names(target.name, parts, names)
            columns += [pl.Series(values) for values in added]
    tell([*table.notices, *_strange_rows(model, table, encoded, far)])
    content = render(replace(table, names=names, columns=columns), file_name)
    if output is not None:
        write_atomically(output, content)
    elif hasattr(sys.stdout, "buffer"):  # UTF-8, whatever the console's own encoding
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
    else:
        sys.stdout.write(content.decode())
