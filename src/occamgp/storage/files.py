"""Saving and opening a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from occamgp import evidence
from occamgp.errors import InputError
from occamgp.evidence import Evidence
from occamgp.fitted.model import FittedModel
from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.named import is_built_in, name_of
from occamgp.storage import codec, container
from occamgp.storage.migration import migrated
from occamgp.storage.own_code import Templates
from occamgp.storage.schema import RECORDS


@dataclass(frozen=True)
class Saved:
    """What a file holds: the name of an estimator's class, its arguments and its model."""

    estimator: str
    options: dict[str, Any]
    model: FittedModel


def by_name(options: dict[str, Any]) -> dict[str, Any]:
    """The model has the fitted mean and likelihood, so the user's own are stored as None."""
    found = dict(options)
    if isinstance(given := options.get("likelihood"), Likelihood):
        found["likelihood"] = name_of(given) if is_built_in(given) else None
    if callable(options.get("mean")):
        found["mean"] = None
    return found


def save(path: Path, saved: Saved) -> None:
    document = {
        "estimator": saved.estimator,
        "options": saved.options,
        "evidences": saved.model.evidences,
        "integrated_evidence": saved.model.integrated_evidence,
        "model": saved.model,
    }
    container.write(path, *codec.encode(document, RECORDS))


def _read(path: Path, keys: list[str], templates: Templates) -> list[Any]:
    version, document, tensors = container.read(path)
    if "state" in document:
        kind = document.get("estimator")
        raise InputError(f"{path} is of a network; open it with nets.{kind}.load(path, model).")
    with container.restoring(path):
        document = document if version >= 6 else migrated(document, tensors)
        return [codec.decode(document[key], tensors, RECORDS, templates) for key in keys]


def load(path: Path, templates: Templates) -> Saved:
    """On the CPU."""
    return Saved(*_read(path, ["estimator", "options", "model"], templates))


@dataclass(frozen=True)
class SavedEvidence:
    """As the attributes of the estimator that was saved."""

    evidence_: Evidence
    integrated_evidence_: Evidence | None


def load_evidence(path: Path) -> SavedEvidence:
    """It needs no code of the user's own."""
    evidences, whole = _read(path, ["evidences", "integrated_evidence"], Templates())
    with container.restoring(path):
        found = evidence.total(evidences)
        if not (isinstance(found, Evidence) and isinstance(whole, Evidence | None)):
            raise TypeError("expected evidences")
    return SavedEvidence(found, whole)
