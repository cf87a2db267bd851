"""`occamgp invariances`."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from occamgp.checks import one_of
from occamgp.cli.columns import tell
from occamgp.cli.outputs import check_outputs, save_model
from occamgp.errors import InputError
from occamgp.estimators.invariant import InvariantGPClassifier, InvariantGPRegressor, TrainingImages
from occamgp.invariance.inputs import Form, as_array, spread_in
from occamgp.runtime.budget import INTERRUPTED
from occamgp.tables.files.images import read_archive, read_folder
from occamgp.tables.layout import missing_target_notices

_FEW_CLASSES = 10


def _read(
    path: Path, keys: tuple[str | None, str | None]
) -> tuple[Form, torch.Tensor, Any, list[str]]:
    if not path.is_dir():
        read = read_archive(path, *keys)
        array = as_array(read.images)
        if Form.has_channels_first(array):
            array = np.moveaxis(array, 1, -1)
            read.notices.append(f"The shape {read.images.shape} is read as (N, C, H, W).")
        return (form := Form.of(array)), form.planes(array), read.labels, read.notices
    if any(keys):
        raise InputError("--inputs and --labels name the arrays of an .npz file; leave them out.")
    read = read_folder(path, lambda image: Form(image.shape).planes(image[None]))
    images = torch.cat(read.images)
    return Form(read.shape, spread_in(images.numpy())), images, read.labels, read.notices


def _names(values: list[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",")]


def learn_from(
    path: Path,
    keys: tuple[str | None, str | None],
    task: str,
    output: Path | None,
    report: Path | None,
    options: dict[str, Any],
    *,
    force: bool,
    as_json: bool,
    details: bool,
) -> None:
    check_outputs([path], force=force, model=output, report=report)
    one_of("--task", task, ("auto", "regression", "classification"))
    form, images, labels, notices = _read(path, keys)
    transforms, symmetry = _names(options["transforms"]), _names(options["symmetry"])
    if form.is_flat and not transforms:
        notices.append(
            f"Each input is a row of {form.shape[0]:,} values, and is taken for a signal; if they "
            "are flattened images, save them as (N, H, W)."
        )
    transforms = transforms or ["shift" if form.is_flat else "affine"]
    options["transforms"] = [name for name in transforms if name != "none"]
    options["symmetry"] = symmetry[0] if len(symmetry) == 1 else symmetry or None
    fractional = labels.dtype.kind == "f" and np.any(labels % 1 > 0, where=np.isfinite(labels))
    regression = task == "regression" or (task == "auto" and fractional)
    gp = (InvariantGPRegressor if regression else InvariantGPClassifier)(**options)
    try:
        given = TrainingImages.of(form, images, labels, classifies=not regression)
    except InputError as error:
        raise InputError(f"{error} (y is the labels; --task says if they are classes.)") from None
    classes, numbers = given.classes, task == "auto" and labels.dtype.kind in "iuf"
    if numbers and classes is not None and len(classes) > _FEW_CLASSES:
        notices.append(
            f"The labels are taken for {len(classes):,} classes; if they are amounts, use "
            "--task regression."
        )
    tell(notices := notices + missing_target_notices(given.values[:, None], ["y"]))
    try:
        gp.fit(given, None, ranges_only=output is None)
    except KeyboardInterrupt:
        if not hasattr(gp, "model_"):
            raise
    if output is not None:
        save_model(gp, output)
    facts = gp.model_.facts() | {"notes": notices, "output": output and str(output)}
    saved = f"\n{'Saved':<14}{output}" * (output is not None)
    print(json.dumps(facts) if as_json else gp.summary(details=details) + saved, flush=True)
    if gp.stop_reason_ == INTERRUPTED:
        raise KeyboardInterrupt
    if report is not None:  # last, so that nothing here can cost the user the ranges
        gp.report(report)
        print(f"{'Report':<14}{report}", file=sys.stderr if as_json else sys.stdout)
