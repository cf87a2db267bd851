"""`occamgp predict`."""

import io
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl

from occamgp import checks
from occamgp.auto import progress
from occamgp.auto.budget import Progress
from occamgp.cli.columns import is_number, known_noise, names_in, tell
from occamgp.cli.outputs import check_output
from occamgp.errors import InputError
from occamgp.estimators.base import column_of
from occamgp.fitted.classes import ClassPredictor
from occamgp.fitted.mixtures import Mixture, of_mixtures, table_probabilities
from occamgp.fitted.prediction import TAIL_DRIVEN, Predictor, typical_known_noise
from occamgp.rows import chunks
from occamgp.storage import files
from occamgp.storage.atomic import atomically
from occamgp.storage.deep import OfTable
from occamgp.storage.model import AnyModel, Classification, ClassModel, Regression
from occamgp.storage.parts import Templates
from occamgp.tables.cells import Cells
from occamgp.tables.files import check_fits, read_pieces, write_pieces
from occamgp.tables.layout import CATEGORY
from occamgp.tables.table import Floats, Hints, Table, counted, folded, listed, quoted

# In training ranges. The first is enough where the model has mostly fallen back on its prior.
_BARELY_OUTSIDE, _FAR_OUTSIDE = 0.02, 0.5
_IGNORANT = 0.8  # of the prior variance
_LIKEWISE = " There is more of this further on."
_Model = AnyModel | OfTable


def _input_positions(model: _Model, cells: Cells) -> Sequence[int | None]:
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


def _seen(model: _Model) -> Floats:
    nothing = np.empty((0, len(model.layout.columns)))
    return nothing if model.training is None else model.training.encoded


_STRANGE = (
    "Far outside the training data, in {columns}: {rows}. These are extrapolations.",
    "Categories not seen in training, in {columns}: {rows}.",
    "Missing values, in {columns}: {rows}. The predictions allow for them.",
)


class _Notes:
    """What the user should be told, gathered over the pieces of a file."""

    def __init__(self, model: _Model) -> None:
        self._model, self.tail_driven = model, 0
        self._notices: dict[str, str] = {}
        self._counts, self._firsts = [0] * len(_STRANGE), [""] * len(_STRANGE)
        self._columns = np.zeros((len(_STRANGE), len(model.layout.columns)), bool)

    def add(self, table: Table, encoded: Floats, far: np.ndarray) -> None:
        model, earlier = self._model, set(self._notices)
        for notice in table.notices:
            # One of each kind: they differ from piece to piece only in their rows and cells.
            kind = re.sub(r"row \d+|: '[^']*'|skipped [\d,]+|rows?", "", notice)
            if kind not in earlier:
                self._notices[notice if kind in self._notices else kind] = notice
            elif not self._notices[kind].endswith((notice, _LIKEWISE)):
                self._notices[kind] += _LIKEWISE
        unseen = (encoded < 0) & [column.kind == CATEGORY for column in model.layout.columns]
        for column in np.flatnonzero(unseen.any(axis=0)):  # an update may have brought some
            unseen[:, column] &= ~np.isin(encoded[:, column], _seen(model)[:, column])
        for i, marked in enumerate((far, unseen, np.isnan(encoded))):
            if (found := np.flatnonzero(marked.any(axis=1))).size:
                self._firsts[i] = self._firsts[i] or table.row_number(int(found[0]))
                self._counts[i] += len(found)
                self._columns[i] |= marked.any(axis=0)

    def __iter__(self) -> Iterator[str]:
        yield from self._notices.values()
        if self.tail_driven:
            yield f"In {counted(self.tail_driven, 'row')} {TAIL_DRIVEN}."
        for i, count in enumerate(self._counts):
            if count:
                names = listed(
                    self._model.layout.names[j] for j in np.flatnonzero(self._columns[i])
                )
                rows = f"{counted(count, 'row')} (the first is row {self._firsts[i]})"
                yield _STRANGE[i].format(rows=rows, columns=names)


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


class _Predicting:
    """Adds the predictions to each piece of a file in turn. `levels` name the quantiles wanted."""

    def __init__(
        self, model: _Model, levels: dict[str, float], noise: list[str], shown: progress.Display
    ) -> None:
        self._model, self._levels, self._noise, self._shown = model, levels, noise, shown
        self.notes, self.done = _Notes(model), 0
        seen = _seen(model)
        self._ends = np.vstack([np.fmin.reduce(seen), np.fmax.reduce(seen)]) if len(seen) else seen
        if isinstance(model, Classification):
            self._probabilities = ClassPredictor(model.targets[0]).probabilities
        elif isinstance(model, OfTable):
            self._probabilities = lambda encoded: table_probabilities(model, encoded)
        else:
            self._predictors = [Predictor(target) for target in model.targets]

    def _spans(self, count: int) -> Iterator[slice]:
        for span in chunks(count, 16384):
            self._shown.show(Progress(f"predicting, row {self.done + span.start + 1:,}"))
            yield span

    def _of_numbers(self, predictor: Predictor, encoded: Floats, known: Floats | None) -> _Added:
        parts, wanted = ["mean", "std", *self._levels], np.array(list(self._levels.values()))
        added, far = np.empty((len(parts), len(encoded))), np.zeros(encoded.shape, bool)
        for span in self._spans(len(encoded)):
            given = None if known is None else known[span]
            found = predictor.predictive(encoded[span], "variance", latent=False, known=given)
            allowed = np.where(found.ignorance > _IGNORANT, _BARELY_OUTSIDE, _FAR_OUTSIDE)
            beyond = predictor.target.features.overshoot(encoded[span], self._ends)
            far[span] = beyond > allowed[:, None]
            added[:, span] = [*found.moments(), *found.quantiles(wanted).T]
            self.notes.tail_driven += int(found.tail_driven(added[0, span]).sum())
        return _Added(dict(zip(parts, map(pl.Series, added), strict=True)), far)

    def _of_mixtures(self, model: OfTable, encoded: Floats) -> _Added:
        parts, wanted = ["mean", "std", *self._levels], np.array(list(self._levels.values()))

        def told(mixture: Mixture, _: slice) -> Floats:
            return np.hstack([mixture.moments(), mixture.quantiles(wanted)])

        spans = self._spans(len(encoded))
        added = np.vstack([of_mixtures(model, encoded[s], told, latent=False) for s in spans])
        far = model.features.overshoot(encoded, self._ends) > _FAR_OUTSIDE
        return _Added(dict(zip(parts, map(pl.Series, added.T.copy()), strict=True)), far)

    def _of_classes(self, target: ClassModel | OfTable, encoded: Floats) -> _Added:
        assert target.classes is not None
        found = np.vstack([self._probabilities(encoded[s]) for s in self._spans(len(encoded))])
        names = [str(label) for label in target.classes]
        labels = pl.Series(target.classes if target.classes.dtype.kind in "biuf" else names)
        columns = {"class": labels.gather(found.argmax(axis=1))}
        for number, name in enumerate(names):
            repeated = f"probability_{name}" in columns  # as for the labels 1 and "1"
            columns[f"probability_{name}" + f"_{number}" * repeated] = pl.Series(found[:, number])
        return _Added(columns, target.features.overshoot(encoded, self._ends) > _FAR_OUTSIDE)

    def extended(self, cells: Cells) -> Table:
        model, table = self._model, cells.table
        encoded = model.layout.encode(cells, _input_positions(model, cells))
        if isinstance(model, Classification):
            added = [self._of_classes(model.targets[0], encoded)]
        elif isinstance(model, OfTable):
            added = [
                (self._of_mixtures if model.classes is None else self._of_classes)(model, encoded)
            ]
        else:
            known = _noise(model, cells, self._noise)
            added = [
                self._of_numbers(predictor, encoded, column_of(known, index))
                for index, predictor in enumerate(self._predictors)
            ]
        names, columns = list(table.names), list(table.columns)
        for name, each in zip([target.name for target in model.targets], added, strict=True):
            names += _new_names(name, list(each.columns), names)
            columns += each.columns.values()
        self.notes.add(table, encoded, np.any([each.far for each in added], axis=0))
        self.done += len(table)
        return replace(table, names=names, columns=columns)


@contextmanager
def _opened(output: Path | None) -> Iterator[IO[bytes]]:
    if output is not None:
        with atomically(output) as file:
            yield file
    elif hasattr(sys.stdout, "buffer"):  # UTF-8, whatever the console's own encoding
        sys.stdout.flush()
        yield sys.stdout.buffer
    else:
        yield (held := io.BytesIO())
        sys.stdout.write(held.getvalue().decode())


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
    probabilities = dict(zip(("lower", "upper"), checks.interval_ends(level), strict=True)) | asked
    if output is not None:
        check_output(output, model_path, path)
    model, _ = files.load(model_path, Templates())
    if not isinstance(model, _Model):
        raise InputError(
            f"{model_path} is an invariant or a convolutional GP, which takes arrays, not tables; "
            "predict with it in Python, after occamgp.load."
        )
    count = (2 + len(probabilities)) * len(model.targets)
    if (classes := getattr(model.targets[0], "classes", None)) is not None:
        count = 1 + len(classes)
        if quantiles or noise_variance:
            raise InputError(
                "This model is of classes; leave out --quantiles and --noise-variance."
            )
    if isinstance(model, OfTable) and noise_variance:
        raise InputError("A deep GP has learned its noise; leave out --noise-variance.")
    hints, file_name = model.layout.completing(hints), "" if output is None else output.name
    # A live line would be drawn over rows that go to the same terminal.
    shown = progress.Display(False if quiet or (not output and sys.stdout.isatty()) else "auto")
    predicting = _Predicting(model, probabilities, noise_variance, shown)

    def pieces() -> Iterator[Table]:
        for table in read_pieces(path, hints, model.layout.names if model.layout.named else ()):
            check_fits(table, file_name, count, predicting.done)
            yield predicting.extended(Cells(table, hints))

    with shown, _opened(output) as file:
        folder = output.resolve().parent if output and not output.is_char_device() else None
        write_pieces(pieces(), file, file_name, folder)
    tell(predicting.notes)
