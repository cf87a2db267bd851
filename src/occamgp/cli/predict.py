"""`occamgp predict`."""

import gzip
import itertools
import sys
from pathlib import Path

import numpy as np

from occamgp.auto.budget import Progress
from occamgp.cli.outputs import check_output
from occamgp.errors import InputError
from occamgp.estimators import progress
from occamgp.estimators.regressor import GPRegressor, load, standard_deviations
from occamgp.rows import chunks
from occamgp.storage.atomic import write_atomically
from occamgp.tables.arrays import as_inputs
from occamgp.tables.csv_files import Table, format_table, read_table


def _input_positions(gp: GPRegressor, table: Table) -> list[int]:
    names, count = gp._model.feature_names, gp.n_features_in_
    if names is not None:
        found = [table.position(name, "The model needs it as an input.") for name in names]
        if len(set(found)) < len(found):
            raise InputError(
                f"The model has inputs whose names differ only in case, and {table.source} lacks "
                f"one of them; it needs {names}."
            )
        return found
    positions = [i for i, name in enumerate(table.names) if name != gp._model.target_name]
    if len(table.names) == count:
        return list(range(count))
    if len(positions) != count:
        raise InputError(
            f"The model was fitted on {count} unnamed columns and {table.source} has "
            f"{len(table.names)}; give just those columns, in the same order."
        )
    return positions


def _new_names(target: str, taken: list[str]) -> list[str]:
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    choices = (
        [f"{target}_{part}{suffix}" for part in ("mean", "std", "lower", "upper")]
        for suffix in suffixes
    )
    return next(names for names in choices if not set(names) & set(taken))


def predict_file(
    model: Path, path: Path, output: Path | None, level: float, *, quiet: bool
) -> None:
    half_width = standard_deviations(level)
    if output is not None:
        check_output(output, model, path)
    gp, table = load(model), read_table(path)
    inputs = as_inputs(table.numbers(_input_positions(gp, table)))
    added: list[list[float]] = []
    with progress.display(False if quiet else "auto") as listener:
        for span in chunks(len(inputs), 8192):
            if listener is not None:
                listener(Progress(f"predicting, row {span.start + 1:,} of {len(inputs):,}"))
            mean, std = gp._moments(inputs[span], std=True, cov=False, latent=False)
            assert std is not None
            ends = mean - half_width * std, mean + half_width * std
            added += np.column_stack([mean, std, *ends]).tolist()
    header = table.names + _new_names(gp._model.target_name, table.names)
    body = ([*row, *map(repr, new)] for row, new in zip(table.rows, added, strict=True))
    text = format_table(itertools.chain([header], body))
    if output is None:
        sys.stdout.write(text)
    else:
        content = text.encode()
        write_atomically(output, gzip.compress(content) if output.suffix == ".gz" else content)
