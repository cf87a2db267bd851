"""`occamgp suggest`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

import occamgp
from occamgp import checks
from occamgp.cli.columns import is_number, tell
from occamgp.cli.predict import encoded_by, print_predictions
from occamgp.errors import InputError
from occamgp.fitted.acquisition import Planner
from occamgp.policy import Policy
from occamgp.runtime.machine import Memory
from occamgp.tables.cells import Cells
from occamgp.tables.files.opening import read_file
from occamgp.tables.frames import typed_table
from occamgp.tables.table import Hints, quoted


def _bounds(values: list[str]) -> dict[str, Any]:
    """From texts such as speed=1..5, catalyst=a,b and load=3."""
    found: dict[str, Any] = {}
    for value in values:
        name, _, given = value.rpartition("=")
        if not name or not given.strip():
            raise InputError(
                f"--bounds takes NAME=LOW..HIGH, NAME=A,B,C or NAME=VALUE; got {quoted(value)}."
            )
        parts = [each.strip() for each in given.split(".." if ".." in given else ",")]
        typed = [float(each) for each in parts] if all(map(is_number, parts)) else parts
        found[name.strip()] = tuple(typed) if ".." in given else typed
    return found


def suggest_runs(
    model_path: Path,
    candidates: Path | None,
    hints: Hints,
    bounds: list[str],
    options: dict[str, Any],
    policy: Policy,
) -> None:
    """The runs go to standard output, each with what the model expects of it."""
    gp = occamgp.load(model_path)
    if not isinstance(gp, occamgp.GPRegressor):
        raise InputError(
            f"{model_path} is a {type(gp).__name__}; runs are suggested for a GPRegressor."
        )
    model, hints = gp.model_, gp.model_.layout.completing(hints)
    if candidates is None:
        runs = pl.DataFrame(gp.suggest(_bounds(bounds), **options))
        names = runs.columns if model.layout.named else model.layout.names
        table = typed_table("The suggested runs", names, runs.get_columns())
    elif bounds:
        raise InputError("Give --bounds or a file of candidates, not both.")
    else:
        table = read_file(
            candidates,
            hints,
            model.layout.names if model.layout.named else (),
            Memory.of(None, policy),
        )
        encoded = encoded_by(model, Cells(table, hints))
        target, seed = (
            model.target_number(options["target"]),
            checks.seed_from(options["random_state"]),
        )
        chosen = Planner(model, target, options["goal"], seed).among(encoded, options["n"])
        tell(table.notices)
        table = replace(table, columns=[column.gather(chosen) for column in table.columns])
    print_predictions(model, Cells(table, hints))
