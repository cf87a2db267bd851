"""Checks on an output path, made before the work that would be lost."""

import os
from pathlib import Path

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
