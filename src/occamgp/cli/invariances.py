"""`occamgp invariances`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from occamgp import evidence
from occamgp.auto.budget import INTERRUPTED
from occamgp.checks import one_of
from occamgp.cli.columns import tell
from occamgp.cli.outputs import check_outputs, save_model
from occamgp.errors import InputError
from occamgp.estimators.base import write_page
from occamgp.estimators.invariant import InvariantGPClassifier, InvariantGPRegressor
from occamgp.estimators.options import device_for
from occamgp.fitted import invariance_words as words
from occamgp.invariance.inputs import Form, as_array, spread_in
from occamgp.tables.files.images import read_archive, read_folder
from occamgp.tables.layout import missing_target_notices

if TYPE_CHECKING:
    from occamgp.invariance.model import Invariances, InvariantModel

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


def _facts(learned: "Invariances", model: "InvariantModel | None") -> dict[str, Any]:
    shown, found = words.measures(learned), learned.found
    return {
        "rows": learned.rows,
        "task": "classification" if learned.classes else "regression",
        "shape": learned.form.shape,
        "invariances": learned.ranges,
        "readable": {
            name: {"value": shown[name].of(value), "unit": shown[name].unit}
            for name, value in learned.ranges.items()
        },
        "symmetry": learned.symmetry,
        "symmetries": found.symmetries,
        "evidence_gain": found.gain,
        "evidence_rows": len(found.subset),
        "evidence": None if model is None else evidence.as_json(model.solved.evidence),
        "torchvision": words.torchvision_calls(learned),
        "stop_reason": learned.stop_reason,
        "warnings": learned.warnings,
    }


def learn_from(
    path: Path,
    keys: tuple[str | None, str | None],
    task: str,
    output: Path | None,
    report: Path | None,
    options: dict[str, Any],
    *,
    as_json: bool,
) -> None:
    check_outputs(output, report, path)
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
        values, classes = gp._targets(labels, len(images))
    except InputError as error:
        raise InputError(f"{error} (y is the labels; --task says if they are classes.)") from None
    numbers = task == "auto" and labels.dtype.kind in "iuf"
    if numbers and classes is not None and len(classes) > _FEW_CLASSES:
        notices.append(
            f"The labels are taken for {len(classes):,} classes; if they are amounts, use "
            "--task regression."
        )
    tell(notices := notices + missing_target_notices(values[:, None], ["y"]))
    arguments, model = (form, images, values, classes, device_for(options["device"], None)), None
    if output is None:
        learned = gp._learn(*arguments)
    else:
        try:
            gp._fit(*arguments)
        except KeyboardInterrupt:
            if not hasattr(gp, "evidence_"):
                raise
        save_model(gp, output)
        model, learned = gp._model, gp._model.invariances
    facts = _facts(learned, model) | {"notes": notices, "output": output and str(output)}
    saved = f"\n{'Saved':<14}{output}" * (output is not None)
    print(json.dumps(facts) if as_json else words.summarise(learned, model) + saved, flush=True)
    if learned.stop_reason == INTERRUPTED:
        raise KeyboardInterrupt
    if report is not None:  # last, so that nothing here can cost the user the ranges
        from occamgp.report.page import invariance_page  # Matplotlib is slow to import

        write_page(invariance_page(learned, model), report)
        print(f"{'Report':<14}{report}", file=sys.stderr if as_json else sys.stdout)
