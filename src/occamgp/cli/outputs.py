"""Writing outputs so that no work is lost: checks before it, and a spare place after."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from occamgp.errors import InputError


def check_output(output: Path, *inputs: Path, option: str = "--output") -> None:
    remedy = f"Choose another with {option}."
    folder = output.resolve().parent
    if output.is_dir():
        raise InputError(f"{output} is a folder, not a file. {remedy}")
    if not folder.is_dir():
        raise InputError(f"The folder of {output} does not exist. Create it first. {remedy}")
    if not os.access(output if output.exists() else folder, os.W_OK):
        raise InputError(f"No permission to write {output}. {remedy}")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"Writing {output} would overwrite a file that is being read. {remedy}")


def check_outputs(
    model: Path | None, report: Path | None, source: Path, checkpoint: Path | None = None
) -> None:
    given = {"model": model, "report": report, "checkpoint": checkpoint}
    taken: dict[Path, str] = {}
    for name, path in given.items():
        if path is not None:
            check_output(path, source, option="--output" if name == "model" else f"--{name}")
            if (other := taken.setdefault(path.resolve(), name)) != name:
                raise InputError(
                    f"The {other} and the {name} would both go to {path}; change --{name}."
                )


def save_model(gp: Any, output: Path) -> None:
    try:
        gp.save(output)
    except OSError as error:
        spare = Path(tempfile.mkdtemp(prefix="occamgp-")) / "model.occam"
        print(gp.summary(), file=sys.stderr)
        gp.save(spare)
        raise InputError(
            f"Cannot write {output}: {error.strerror}. The model is in {spare}; move it from there."
        ) from None
