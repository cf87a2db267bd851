"""A fitted deep or convolutional GP as one value, and its file."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from numpy.typing import NDArray

from occamgp import evidence
from occamgp.deep.architectures import Architecture
from occamgp.deep.stack import Stack
from occamgp.deep.training import Course
from occamgp.evidence import Evidence
from occamgp.invariance.inputs import Form
from occamgp.storage import container
from occamgp.storage.classification import describe_classes, restore_classes
from occamgp.storage.model import Training
from occamgp.storage.parts import (
    Description,
    Tensors,
    add_fields,
    arrays_under,
    prefixed,
    restore_layout,
    under,
)
from occamgp.tables.features import Features
from occamgp.tables.layout import Layout
from occamgp.tables.standardised import Standardiser

REGRESSOR, CLASSIFIER, CONVOLUTIONAL = KINDS = (
    "DeepGPRegressor",
    "DeepGPClassifier",
    "ConvGPClassifier",
)
_PLAIN = ("name", "rows", "centre", "scale", "counts", "warnings")


@dataclass(frozen=True, kw_only=True, eq=False)
class DeepModel:
    """All that predictions, summaries and reports need.

    Attributes:
        depths: The bound of each depth that was tried.
        rows: How many the fit was given, with or without a target.
        centre, scale: The stack is of (y - centre) / scale.
        classes, counts: The labels or None, and how many training rows had each.
    """

    name: str
    architecture: Architecture
    stack: Stack
    evidence: Evidence
    depths: dict[int, Evidence]
    course: Course
    rows: int
    centre: float
    scale: float
    classes: NDArray[Any] | None
    counts: list[int]
    warnings: list[str]

    @property
    def targets(self) -> list[Self]:
        """As a table's other models list theirs."""
        return [self]


@dataclass(frozen=True, kw_only=True, eq=False)
class OfTable(DeepModel):
    """`training` is a sample of the rows, for the report, with each column's extremes."""

    layout: Layout
    features: Features
    standardiser: Standardiser
    training: Training


@dataclass(frozen=True, kw_only=True, eq=False)
class OfImages(DeepModel):
    form: Form


def kind_of(model: DeepModel) -> str:
    if isinstance(model, OfImages):
        return CONVOLUTIONAL
    return REGRESSOR if model.classes is None else CLASSIFIER


def save(path: Path, model: DeepModel, options: dict[str, Any]) -> None:
    """`options` are the estimator's own arguments."""
    description = {name: getattr(model, name) for name in _PLAIN} | {
        "model": kind_of(model),
        "options": options,
        "targets": [{"evidence": evidence.as_json(model.evidence)}],
        "architecture": asdict(model.architecture),
        "depths": {depth: evidence.as_json(each) for depth, each in model.depths.items()},
        "course": asdict(model.course),
        "classes": None if model.classes is None else describe_classes(model.classes),
    }
    tensors = prefixed("stack", model.stack.state_dict())
    if isinstance(model, OfTable):
        description["layout"] = asdict(model.layout)
        for name in ("features", "standardiser", "training"):
            add_fields(name, getattr(model, name), description, tensors)
    elif isinstance(model, OfImages):
        description["form"] = vars(model.form)
    container.write(path, description, tensors)


def restore(stored: Description, tensors: Tensors) -> DeepModel:
    given = stored["architecture"]
    architecture = Architecture(**given | {k: tuple(given[k]) for k in ("shape", "pixels")})
    state = under("stack", tensors)
    # Before building, so that a wrong size cannot ask for more memory than the file has.
    if max(architecture.inducing_points, architecture.layers) > max(
        map(torch.numel, state.values())
    ):
        raise TypeError("the architecture does not match its tensors")
    try:
        (stack := architecture.built()).load_state_dict(state)
    except RuntimeError as error:
        raise TypeError(error) from None
    shared: dict[str, Any] = {name: stored[name] for name in _PLAIN} | {
        "architecture": architecture,
        "stack": stack,
        "evidence": evidence.from_json(stored["targets"][0]["evidence"]),
        "depths": {int(k): evidence.from_json(each) for k, each in stored["depths"].items()},
        "course": Course(**stored["course"]),
        "classes": stored["classes"] and restore_classes(stored["classes"]),
    }
    if stored["model"] == CONVOLUTIONAL:
        return OfImages(
            **shared, form=Form(tuple(stored["form"]["shape"]), stored["form"]["spread"])
        )
    return OfTable(
        **shared,
        layout=restore_layout(stored),
        features=Features(**arrays_under("features", tensors)),
        standardiser=Standardiser(**arrays_under("standardiser", tensors)),
        training=Training(**arrays_under("training", tensors)),
    )
