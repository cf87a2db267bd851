"""`occamgp predict`."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

import occamgp
from occamgp import checks
from occamgp.cli.columns import is_number, known_noise, names_in, tell
from occamgp.cli.conditions import conditions_in, flag_of
from occamgp.cli.grid import GridRequest
from occamgp.cli.outputs import check_outputs, opened
from occamgp.conditions import EXPOSURE, TRIALS, Conditions
from occamgp.errors import InputError
from occamgp.fitted.deep_model import DeepModel
from occamgp.fitted.mixtures import SPAN
from occamgp.fitted.model import TableModel
from occamgp.fitted.prediction import TAIL_DRIVEN, under
from occamgp.policy import Policy
from occamgp.runtime import progress
from occamgp.runtime.budget import Progress
from occamgp.runtime.threads import chunks
from occamgp.tables.cells import Cells
from occamgp.tables.files import check_fits, read_pieces, write_pieces
from occamgp.tables.layout import CATEGORY, NUMBER
from occamgp.tables.table import Floats, Hints, Table, counted, folded, listed, quoted

# In training ranges. The first is enough where the model has mostly fallen back on its prior.
_BARELY_OUTSIDE, _FAR_OUTSIDE = 0.02, 0.5
_IGNORANT = 0.8  # of the prior variance
_LIKEWISE = " There is more of this further on."


def _input_positions(model: TableModel, cells: Cells) -> Sequence[int | None]:
    table, count = cells.table, len(model.layout.columns)
    if model.layout.named:
        return model.layout.positions_in(cells)
    if len(table.names) == count:
        return range(count)
    targets = model.target_names
    positions = [i for i, name in enumerate(table.names) if name not in targets]
    if len(positions) != count:
        raise InputError(
            f"The model was fitted on {count} unnamed columns and {table.source} has "
            f"{len(table.names)}; give just those columns, in the same order."
        )
    return positions


def encoded_by(model: TableModel, cells: Cells) -> Floats:
    return model.layout.encode(cells, _input_positions(model, cells))


def _noise(model: TableModel, cells: Cells, given: list[str]) -> Floats | None:
    table, saved = cells.table, model.noise_columns
    if not given and all(table.matches(name) or is_number(name) for name in saved):
        given = saved
    if given:
        needed = np.ones((len(table), len(model.target_names)), dtype=bool)
        return known_noise(cells, names_in(table, given), needed)[0]
    if model.has_row_noises:
        table.notices.append(
            "Each training row had its own known noise, so their mean is used for the new rows; "
            "give theirs with --noise-variance."
        )
    return None


def _conditions(model: TableModel, cells: Cells, given: dict[str, str]) -> Conditions:
    """By default, from the columns that the fit had them in."""
    saved = {k: v for k, v in model.condition_columns.items() if cells.table.matches(v)} | given
    trained = (
        {} if model.training is None else model.training.conditions.only([EXPOSURE, TRIALS]).columns
    )
    for name in sorted(trained.keys() - saved.keys()):
        cells.table.notices.append(
            f"These predictions take {name} to be 1; name its column with {flag_of(name)}."
        )
    return conditions_in(cells, saved, np.ones(len(cells.table), bool))[0]


def _seen(model: TableModel) -> Floats:
    nothing = np.empty((0, len(model.layout.columns)))
    return nothing if model.training is None else model.training.encoded


_STRANGE = (
    "Far outside the training data, in {columns}: {rows}. These are extrapolations.",
    "Categories not seen in training, in {columns}: {rows}.",
    "Missing values, in {columns}: {rows}. The predictions allow for them.",
)


class _Notes:
    """What the user should be told, gathered over the pieces of a file."""

    def __init__(self, model: TableModel) -> None:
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
        self,
        model: TableModel,
        levels: dict[str, float],
        noise: list[str],
        shown: progress.Display,
        conditions: dict[str, str] | None = None,
    ) -> None:
        self._named = conditions or {}
        self._model, self._levels, self._noise, self._shown = model, levels, noise, shown
        self.notes, self.done = _Notes(model), 0
        seen = _seen(model)
        self._ends = np.vstack([np.fmin.reduce(seen), np.fmax.reduce(seen)]) if len(seen) else seen

    def _spans(self, count: int) -> Iterator[slice]:
        for span in chunks(count, SPAN):
            self._shown.show(Progress(f"predicting, row {self.done + span.start + 1:,}"))
            yield span

    def _of_numbers(
        self, encoded: Floats, known: Floats | None, conditions: Conditions
    ) -> list[_Added]:
        parts, wanted = ["mean", "std", *self._levels], np.array(list(self._levels.values()))
        features = self._model.target_features
        added = np.empty((len(features), len(parts), len(encoded)))
        far = np.zeros((len(features), *encoded.shape), bool)
        for span in self._spans(len(encoded)):
            given = None if known is None else known[span]
            each = self._model.predictives(encoded[span], "variance", latent=False, known=given)
            for i, found in enumerate(under(conditions[span], one) for one in each):
                allowed = np.where(found.ignorance > _IGNORANT, _BARELY_OUTSIDE, _FAR_OUTSIDE)
                far[i, span] = features[i].overshoot(encoded[span], self._ends) > allowed[:, None]
                added[i, :, span] = [*found.moments(), *found.quantiles(wanted).T]
                self.notes.tail_driven += int(found.tail_driven(added[i, 0, span]).sum())
        return [
            _Added(dict(zip(parts, map(pl.Series, values), strict=True)), cells)
            for values, cells in zip(added, far, strict=True)
        ]

    def _of_classes(self, classes: NDArray[Any], encoded: Floats) -> _Added:
        (features,), spans = self._model.target_features, self._spans(len(encoded))
        found = np.vstack([self._model.probabilities(encoded[span]) for span in spans])
        names = [str(label) for label in classes]
        labels = pl.Series(classes if classes.dtype.kind in "biuf" else names)
        columns = {"class": labels.gather(found.argmax(axis=1))}
        for number, name in enumerate(names):
            repeated = f"probability_{name}" in columns  # as for the labels 1 and "1"
            columns[f"probability_{name}" + f"_{number}" * repeated] = pl.Series(found[:, number])
        return _Added(columns, features.overshoot(encoded, self._ends) > _FAR_OUTSIDE)

    def extended(self, cells: Cells) -> Table:
        model, table = self._model, cells.table
        encoded = encoded_by(model, cells)
        if model.labels is None:
            added = self._of_numbers(
                encoded, _noise(model, cells, self._noise), _conditions(model, cells, self._named)
            )
        else:
            added = [self._of_classes(model.labels, encoded)]
        names, columns = list(table.names), list(table.columns)
        for name, each in zip(model.target_names, added, strict=True):
            names += _new_names(name, list(each.columns), names)
            columns += each.columns.values()
        self.notes.add(table, encoded, np.any([each.far for each in added], axis=0))
        self.done += len(table)
        return replace(table, names=names, columns=columns)


def print_predictions(model: TableModel, cells: Cells) -> None:
    """A few rows, with each target's mean, std and 95% interval."""
    predicting = _Predicting(model, {"lower": 0.025, "upper": 0.975}, [], progress.Display(False))
    with opened(None) as file:
        write_pieces([predicting.extended(cells)], file, "", None, ())


def predict_file(
    model_path: Path,
    rows: Path | GridRequest,
    hints: Hints,
    output: Path | None,
    *,
    level: float,
    quantiles: list[str],
    noise_variance: list[str],
    conditions: dict[str, str],
    force: bool,
    quiet: bool,
    policy: Policy,
) -> None:
    asked = {f"q{each}": each for each in _quantiles(quantiles)}
    probabilities = dict(zip(("lower", "upper"), checks.interval_ends(level), strict=True)) | asked
    check_outputs(
        [model_path, *([rows] if isinstance(rows, Path) else [])], force=force, predictions=output
    )
    model = occamgp.load(model_path).model_
    if not isinstance(model, TableModel):
        raise InputError(
            f"{model_path} is an invariant or a convolutional GP, which takes arrays, not tables; "
            "predict with it in Python, after occamgp.load."
        )
    count = (2 + len(probabilities)) * len(model.target_names)
    if (classes := model.labels) is not None:
        count = 1 + len(classes)
        if quantiles or noise_variance or conditions:
            raise InputError(
                "This model is of classes; leave out --quantiles, --noise-variance and the like."
            )
    if isinstance(model, DeepModel) and noise_variance:
        raise InputError("A deep GP has learned its noise; leave out --noise-variance.")
    hints, file_name = model.layout.completing(hints), "" if output is None else output.name
    # A live line would be drawn over rows that go to the same terminal.
    shown = progress.Display(False if quiet or (not output and sys.stdout.isatty()) else "auto")
    predicting = _Predicting(model, probabilities, noise_variance, shown, conditions)

    def pieces() -> Iterator[Table]:
        expected = model.layout.names if model.layout.named else ()
        for table in (
            read_pieces(rows, hints, expected, policy.block_cells)
            if isinstance(rows, Path)
            else rows.pieces(model, policy.block_cells)
        ):
            check_fits(table, file_name, count, predicting.done)
            yield predicting.extended(Cells(table, hints))

    with shown, opened(output) as file:
        folder = output.resolve().parent if output and not output.is_char_device() else None
        quantities = [column.name for column in model.layout.columns if column.kind == NUMBER]
        quantities += model.target_names if classes is None else []
        write_pieces(pieces(), file, file_name, folder, quantities)
    tell(predicting.notes)
