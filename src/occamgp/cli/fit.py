"""`occamgp fit`."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from occamgp import evidence
from occamgp.cli.columns import known_noise, names_in, possible_names, tell
from occamgp.cli.outputs import check_output
from occamgp.errors import InputError
from occamgp.tables.cells import Cells
from occamgp.tables.files import read_file
from occamgp.tables.layout import UNUSED, finite_numbers, infer_layout, target_notices
from occamgp.tables.table import Hints, quoted

if TYPE_CHECKING:
    from occamgp.estimators.regressor import GPRegressor


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The values of the options that name columns."""

    target: list[str]
    features: list[str]
    ignore: list[str]
    categorical: list[str]
    noise_variance: list[str]


def _positions(cells: Cells, option: str, values: list[str]) -> list[int]:
    names = names_in(cells.table, values)
    found = (cells.table.find(name, cells.hints, f"Correct {option}.") for name in names)
    return list(dict.fromkeys(found))


def _inputs(cells: Cells, roles: Roles, taken: list[int]) -> tuple[list[int], list[int]]:
    """The positions of the inputs, and of those that are to be categories."""
    table = cells.table
    features = _positions(cells, "--features", roles.features)
    categorical = _positions(cells, "--categorical", roles.categorical)
    ignored = {
        position
        for name in names_in(table, roles.ignore)
        for position in table.find_all(name, "Correct --ignore.")
    }
    for position in sorted({*features, *categorical} & {*taken, *ignored} | ignored & {*taken}):
        raise InputError(
            f"Column {quoted(table.name(position))} is given two roles; name it as an input, as a "
            "target, as the noise, or to be ignored."
        )
    chosen = features or range(len(table.names))
    return sorted(set(chosen) - ignored - set(taken)), categorical


def fit_file(
    path: Path,
    hints: Hints,
    roles: Roles,
    output: Path,
    report: Path | None,
    options: dict[str, Any],
    *,
    as_json: bool,
) -> None:
    check_output(output, path)
    if report is not None:
        check_output(report, path, option="--report")
        if report.resolve() == output.resolve():
            raise InputError(
                f"The model and the report would both go to {output}; change --report."
            )
    table = read_file(path, hints, possible_names(roles.target + roles.features))
    cells = Cells(table, hints)
    if not (aims := _positions(cells, "--target", roles.target)):
        raise InputError("Name the column to predict with --target.")
    names = [table.name(position) for position in aims]
    targets = np.column_stack([finite_numbers(cells, position) for position in aims])
    known, noise_positions, noise_columns = None, list[int](), names_in(table, roles.noise_variance)
    if noise_columns:
        known, noise_positions = known_noise(cells, noise_columns, ~np.isnan(targets))
    inputs, categorical = _inputs(cells, roles, aims + noise_positions)
    layout = infer_layout(cells, inputs, categorical, wanted=bool(roles.features))
    encoded = layout.encode(cells, inputs)
    notices = list(dict.fromkeys(table.notices + target_notices(targets, names)))
    options["categorical"] = [table.name(i) for i in categorical if i in inputs] or None
    del table, cells

    # Only now, so that a bad file is refused without waiting for torch.
    from occamgp.estimators.options import device_for
    from occamgp.estimators.regressor import GPRegressor

    gp = GPRegressor(**options)
    columns = noise_columns if noise_positions else []
    try:
        gp._fit(
            layout,
            encoded,
            targets,
            names,
            device_for(gp.device, None),
            known,
            columns,
            lambda: tell(notices),
        )
    finally:
        if hasattr(gp, "evidence_"):  # also after Ctrl-C
            _save(gp, output)
            facts = _facts(gp) | {"rows": int(np.sum(~np.isnan(targets).all(axis=1)))}
            facts |= {"notes": notices, "output": str(output)}
            print(json.dumps(facts) if as_json else f"{gp.summary()}\n{'Saved':<14}{output}")
    if report is not None:  # last, so that nothing here can cost the user the model
        sys.stdout.flush()
        gp.report(report)
        print(f"{'Report':<14}{report}", file=sys.stderr if as_json else sys.stdout)


def _save(gp: "GPRegressor", output: Path) -> None:
    try:
        gp.save(output)
    except OSError as error:
        spare = Path(tempfile.mkdtemp(prefix="occamgp-")) / "model.occam"
        print(gp.summary(), file=sys.stderr)
        gp.save(spare)
        raise InputError(
            f"Cannot write {output}: {error.strerror}. The model is in {spare}; move it from there."
        ) from None


def _facts(gp: "GPRegressor") -> dict[str, Any]:
    from occamgp.kernels.text import unparse

    targets, columns = gp._model.targets, gp._model.layout.columns
    each: dict[str, list[Any]] = {
        "target": [target.name for target in targets],
        "kernel": [unparse(t.kernel, t.features.input_names(gp._model.layout)) for t in targets],
        "noise_variance": [t.noise.variance if t.noise.per_row is None else None for t in targets],
        "mean": [target.mean for target in targets],
    }
    several = len(targets) > 1
    return {name: values if several else values[0] for name, values in each.items()} | {
        "features": [column.name for column in columns if column.kind != UNUSED],
        "method": gp.evidence_.method,
        "evidence": evidence.as_json(gp.evidence_),
        "evidences": [evidence.as_json(target.evidence) for target in targets],
        "stop_reason": gp.stop_reason_,
        "warnings": [
            f"{target.name}: " * several + warning
            for target in targets
            for warning in target.account.warnings
        ],
    }
