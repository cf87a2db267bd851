"""`occamgp predict`."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from occamgp.auto.budget import Progress
from occamgp.cli.columns import is_number, known_noise, names_in, tell
from occamgp.cli.outputs import check_output
from occamgp.errors import InputError
from occamgp.estimators import options, progress
from occamgp.fitted.classes import ClassPredictor
from occamgp.fitted.prediction import TAIL_DRIVEN, Predictor, typical_known_noise
from occamgp.invariance.model import InvariantModel
from occamgp.rows import chunks
from occamgp.storage import files
from occamgp.storage.atomic import write_atomically
from occamgp.storage.model import AnyModel, Classification, Regression
from occamgp.storage.parts import Templates
from occamgp.tables.cells import Cells
from occamgp.tables.files import check_fits, read_file, render
from occamgp.tables.layout import CATEGORY
from occamgp.tables.table import Floats, Hints, Table, counted, folded, listed, quoted

# In training ranges. The first is enough where the model has mostly fallen back on its prior.
_BARELY_OUTSIDE, _FAR_OUTSIDE = 0.02, 0.5
_IGNORANT = 0.8  # of the prior variance


def _input_positions(model: AnyModel, cells: Cells) -> Sequence[int | None]:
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


def _seen(model: AnyModel) -> Floats:
    nothing = np.empty((0, len(model.layout.columns)))
    return nothing if model.training is None else model.training.encoded


def _strange_rows(model: AnyModel, table: Table, encoded: Floats, far: np.ndarray) -> Iterator[str]:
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
        np.isnan(encoded), "Missing values, in {columns}: {rows}. The predictions allow for them."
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


@dataclass(frozen=True)
class _Added:
    """One target's new columns, by the ends of their names, and which cells (N, D) lie far out."""

    columns: dict[str, pl.Series]
    far: np.ndarray


def _spans(count: int, display: progress.Display) -> Iterator[slice]:
    for span in chunks(count, 16384):
        display.show(Progress(f"predicting, row {span.start + 1:,} of {count:,}"))
        yield span


def _of_numbers(
    model: Regression,
    index: int,
    table: Table,
    encoded: Floats,
    known: Floats | None,
    probabilities: dict[str, float],
    display: progress.Display,
) -> _Added:
    target, parts = model.targets[index], ["mean", "std", *probabilities]
    predictor, wanted = Predictor(target), np.array(list(probabilities.values()))
    added, far, driven = np.empty((len(parts), len(encoded))), np.zeros(encoded.shape, bool), 0
    for span in _spans(len(encoded), display):
        given = None if known is None else known[span, index]
        found = predictor.predictive(encoded[span], "variance", latent=False, known=given)
        allowed = np.where(found.ignorance > _IGNORANT, _BARELY_OUTSIDE, _FAR_OUTSIDE)
        far[span] = target.features.overshoot(encoded[span], _seen(model)) > allowed[:, None]
        added[:, span] = [*found.moments(), *found.quantiles(wanted).T]
        driven += int(found.tail_driven(added[0, span]).sum())
    if driven:
        table.notices.append(f"In {counted(driven, 'row')} {TAIL_DRIVEN}.")
    return _Added(dict(zip(parts, map(pl.Series, added), strict=True)), far)


def _of_classes(model: Classification, encoded: Floats, display: progress.Display) -> _Added:
    (target,), predictor = model.targets, ClassPredictor(model.targets[0])
    found = np.vstack([predictor.probabilities(encoded[s]) for s in _spans(len(encoded), display)])
    names = [str(label) for label in target.classes]
    labels = pl.Series(target.classes if target.classes.dtype.kind in "biuf" else names)
    columns = {"class": labels.gather(found.argmax(axis=1))}
    for number, name in enumerate(names):
        repeated = f"probability_{name}" in columns  # as for the labels 1 and "1"
        columns[f"probability_{name}" + f"_{number}" * repeated] = pl.Series(found[:, number])
    return _Added(columns, target.features.overshoot(encoded, _seen(model)) > _FAR_OUTSIDE)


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
    asked = {f"q{each}": each for each in _quantiles(quantiles)}
    probabilities = dict(zip(("lower", "upper"), options.interval_ends(level), strict=True)) | asked
    if output is not None:
        check_output(output, model_path, path)
    model, _ = files.load(model_path, Templates())
    if isinstance(model, InvariantModel):
        raise InputError(
            f"{model_path} is an invariant GP, which takes arrays, not tables; predict with it in "
            "Python, after occamgp.load."
        )
    count = (2 + len(probabilities)) * len(model.targets)
    if isinstance(model, Classification):
        count = 1 + len(model.targets[0].classes)
        if quantiles or noise_variance:
            raise InputError(
                "This model is of classes; leave out --quantiles and --noise-variance."
            )
    hints = model.layout.completing(hints)
    table = read_file(path, hints, model.layout.names if model.layout.named else ())
    cells, file_name = Cells(table, hints), "" if output is None else output.name
    check_fits(table, file_name, count)
    encoded = model.layout.encode(cells, _input_positions(model, cells))
    with progress.Display(False if quiet else "auto") as display:
        if isinstance(model, Classification):
            added = [_of_classes(model, encoded, display)]
        else:
            known = _noise(model, cells, noise_variance)
            added = [
                _of_numbers(model, index, table, encoded, known, probabilities, display)
                for index in range(len(model.targets))
            ]
    names, columns = list(table.names), list(table.columns)
    for target, each in zip(model.targets, added, strict=True):
        names += _new_names(target.name, list(each.columns), names)
        columns += each.columns.values()
    far = np.any([each.far for each in added], axis=0)
    tell([*table.notices, *_strange_rows(model, table, encoded, far)])
    content = render(replace(table, names=names, columns=columns), file_name)
    if output is not None:
        write_atomically(output, content)
    elif hasattr(sys.stdout, "buffer"):  # UTF-8, whatever the console's own encoding
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
    else:
        sys.stdout.write(content.decode())
