"""What a classifier adds to a model file."""

from dataclasses import fields
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from occamgp.errors import InputError
from occamgp.gp.calibration import Calibration
from occamgp.gp.one_hot import Coded
from occamgp.storage import parts
from occamgp.storage.model import Classification, ClassModel
from occamgp.storage.parts import Description, Templates, Tensors, arrays_under, under
from occamgp.tables.layout import Layout

# For labels that JSON lacks: the type, and how it is written and read. Subclasses come first.
_KINDS: dict[str, tuple[type, Any, Any]] = {
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
}


def _written(label: Any) -> Any:
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, str | int | float):
        return label
    for name, (kind, write, _) in _KINDS.items():
        if isinstance(label, kind):
            return [name, write(label)]
    raise InputError(
        f"A model file cannot hold labels of the type {type(label).__name__}; fit with text or "
        "numbers for them, or pickle the estimator."
    )


def describe_classes(classes: NDArray[Any]) -> Description:
    values = classes.view(np.int64) if classes.dtype.kind in "Mm" else classes
    return {"dtype": classes.dtype.str, "values": [_written(each) for each in values]}


def restore_classes(stored: Description) -> NDArray[Any]:
    values = [_KINDS[v[0]][2](v[1]) if isinstance(v, list) else v for v in stored["values"]]
    return np.array(values, dtype=stored["dtype"])


def describe_target(target: ClassModel) -> tuple[Description, Tensors]:
    description, tensors = parts.describe_target(target, target.inputs)
    description |= {"classes": describe_classes(target.classes), "power": target.power}
    names = ("counts", "offsets", "left_out", "left_out_labels")
    tensors |= {f"classes.{name}": torch.as_tensor(getattr(target, name)) for name in names}
    if target.coded is not None:
        parts.add_fields("coded", target.coded, description, tensors)
    description["posterior_kinds"] = [each.kind for each in target.posteriors]
    for number, posterior in enumerate(target.posteriors):
        for name in (field.name for field in fields(posterior)):
            # What the functions share is stored with the first.
            if not number or getattr(posterior, name) is not getattr(target.posteriors[0], name):
                tensors[f"posterior{number}.{name}"] = getattr(posterior, name)
    return description, tensors


def _restore_target(stored: Description, tensors: Tensors, templates: Templates) -> ClassModel:
    posteriors = [
        parts.restore_posterior(
            kind, {}, under("posterior0", tensors) | under(f"posterior{i}", tensors)
        )
        for i, kind in enumerate(stored["posterior_kinds"])
    ]
    classes, coded = restore_classes(stored["classes"]), None
    if not posteriors:
        calibration = Calibration(**stored["coded"]["calibration"])
        coded = Coded(**stored["coded"] | {"calibration": calibration} | under("coded", tensors))
        coded.check_shapes(len(classes))
    inputs = posteriors[0].inputs if coded is None else coded.inputs
    return ClassModel(
        **parts.restore_target(stored, tensors, inputs, templates),
        **arrays_under("classes", tensors),
        classes=classes,
        power=stored["power"],
        posteriors=posteriors,
        coded=coded,
    )


def restore(
    stored: Description, tensors: Tensors, layout: Layout, templates: Templates
) -> Classification:
    return Classification(
        layout=layout,
        targets=[_restore_target(stored["targets"][0], under("target0", tensors), templates)],
        rows=stored["rows"],
        training=parts.restore_training(stored, tensors, len(tensors["training.targets"])),
    )
