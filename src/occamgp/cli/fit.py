"""`occamgp fit`."""

import json
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from occamgp import evidence
from occamgp.cli.outputs import check_output
from occamgp.errors import InputError
from occamgp.tables.csv_files import read_table

if TYPE_CHECKING:
    from occamgp.estimators.regressor import GPRegressor


def fit_file(
    path: Path, target: str, output: Path, options: dict[str, Any], *, as_json: bool
) -> None:
    check_output(output, path)
    table = read_table(path)
    position = table.position(target, "Name the column to predict with --target.")
    features = [i for i in range(len(table.names)) if i != position]
    if not features:
        raise InputError(f"{path} has no column besides the target; add at least one input.")
    names = [table.names[i] for i in features]
    if "" in names:
        raise InputError(
            f"Column {table.names.index('') + 1} of {path} has no name; name it or, if it only "
            "numbers the rows, remove it."
        )
    values, target = table.numbers([*features, position]), table.names[position]
    del table

    # Only now, so that a bad file is refused without waiting for torch.
    from occamgp.estimators.regressor import GPRegressor

    gp = GPRegressor(**options)
    try:
        gp._fit(values[:, :-1], values[:, -1], names, target)
    finally:
        if hasattr(gp, "evidence_"):  # also after Ctrl-C
            _save(gp, output)
            print(_as_json(gp, output) if as_json else f"{gp.summary()}\n{'Saved':<14}{output}")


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


def _as_json(gp: "GPRegressor", output: Path) -> str:
    from occamgp.estimators.summary import kernel_name

    model = gp._model
    return json.dumps(
        {
            "rows": model.evidence.rows,
            "target": model.target_name,
            "features": model.feature_names,
            "kernel": kernel_name(model.kernel),
            "method": model.evidence.method,
            "evidence": evidence.as_json(model.evidence),
            "noise_variance": model.noise_variance,
            "mean": model.mean,
            "stop_reason": model.account.stop_reason,
            "warnings": model.account.warnings,
            "output": str(output),
        }
    )
