"""Writing outputs so that no work is lost: checks before it, and a spare place after."""

import io
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import safetensors

from occamgp.cli.columns import tell
from occamgp.errors import InputError
from occamgp.storage.atomic import atomically
from occamgp.tables.files import SHEET, read_pieces
from occamgp.tables.table import Hints

# How the header of a file of predictions ends; a number follows any name that was taken.
_PREDICTED = re.compile(
    r"\n(.+)_mean(_\d+|)\n\1_std\2\n\1_lower\2\n\1_upper\2(\n\1_q[-\d.e]+\2)*$"
    r"|\n(.+)_class(_\d+)?(\n\4_probability_.*){2,}$"
)


def _is_model(path: Path) -> bool:
    with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        return "occamgp_format" in (file.metadata() or {})
    return False


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1024)
    return head.startswith(b"<!doctype html>") and b"<title>occamgp: " in head


def _is_chart(path: Path) -> bool:
    with path.open("rb") as file:
        return b"tEXtSoftware\0occamgp" in file.read(256)


def _is_predictions(path: Path) -> bool:
    if zipfile.is_zipfile(path):  # a workbook must have gained no sheet of the user's
        with suppress(KeyError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            sheets = re.findall(rb'<sheet [^>]*?name="([^"]*)"', archive.read("xl/workbook.xml"))
            if sheets != [SHEET.encode()]:
                return False
    with suppress(InputError), closing(read_pieces(path, Hints(header_row=1))) as pieces:
        return _PREDICTED.search("\n".join(["", *next(pieces).names])) is not None
    return False


# Of each kind of output: its option, its description, and how an earlier one is known.
# A checkpoint makes its own test, as it is resumed and not replaced.
_KINDS: dict[str, tuple[str, str, Callable[[Path], bool]]] = {
    "model": ("--output", "a model file", _is_model),
    "predictions": ("--output", "an earlier file of predictions", _is_predictions),
    "report": ("--report", "an earlier report", _is_report),
    "chart": ("--chart", "an earlier chart", _is_chart),
    "checkpoint": ("--checkpoint", "a checkpoint", lambda _: True),
}


def _check_output(kind: str, output: Path, inputs: list[Path], *, force: bool) -> None:
    option, described, is_earlier = _KINDS[kind]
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
    if output.is_file() and output.stat().st_size and not (force or is_earlier(output)):
        raise InputError(
            f"{output} exists and is not {described}, so writing there would destroy it. {remedy} "
            "To replace it all the same, add --force."
        )


def check_outputs(inputs: list[Path], *, force: bool, **outputs: Path | None) -> None:
    """The `outputs` go by their kinds. Even `force` replaces none of the `inputs`."""
    taken: dict[Path, str] = {}
    for kind, path in outputs.items():
        if path is not None:
            _check_output(kind, path, inputs, force=force)
            if (other := taken.setdefault(path.resolve(), kind)) != kind:
                raise InputError(
                    f"The {other} and the {kind} would both go to {path}; change --{kind}."
                )


@contextmanager
def opened(output: Path | None) -> Iterator[IO[bytes]]:
    if output is not None:
        with atomically(output) as file:
            yield file
    elif hasattr(sys.stdout, "buffer"):  # UTF-8, whatever the console's own encoding
        sys.stdout.flush()
        yield sys.stdout.buffer
    else:
        yield (held := io.BytesIO())
        sys.stdout.write(held.getvalue().decode())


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
    tell([f"{output} holds training rows, so share it only as you would share the data."])
