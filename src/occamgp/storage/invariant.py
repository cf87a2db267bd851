"""The file of an invariant GP."""

import copy
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from occamgp import evidence
from occamgp.errors import InputError
from occamgp.gp import posterior
from occamgp.gp.calibration import Calibration
from occamgp.invariance.embedding import Embedding
from occamgp.invariance.inputs import Form
from occamgp.invariance.model import Invariances, InvariantModel
from occamgp.invariance.orbits import Orbits
from occamgp.invariance.search import Found
from occamgp.invariance.solving import Solved
from occamgp.invariance.subset import Setting, Subset
from occamgp.storage import container
from occamgp.storage.classification import describe_classes, restore_classes
from occamgp.storage.parts import Description, Tensors, arrays_under, prefixed, under
from occamgp.transforms import groups, named
from occamgp.transforms.base import Chain, Transform

KINDS = ("InvariantGPRegressor", "InvariantGPClassifier")
_FOUND = ("variance", "explains", "evidence", "plain_evidence", "symmetries")


def _describe(value: Any) -> Any:
    """An option, with its transforms and groups as dicts."""
    if isinstance(value, Transform):
        kind = type(value)
        own = named.BUILT_IN.get(kind.__name__) is not kind
        return {"type": kind.__name__, "own": own, "ranges": value._given, "fixed": value._fixed}
    if isinstance(value, groups.Permutations):
        return {"orders": [order.tolist() for order in value.orders]}
    return [_describe(each) for each in value] if isinstance(value, list | tuple) else value


def _restore(stored: Any, templates: Sequence[Transform]) -> Any:
    if isinstance(stored, list):
        return [_restore(each, templates) for each in stored]
    if not isinstance(stored, dict):
        return stored
    if "orders" in stored:
        return groups.Permutations(*stored["orders"])
    if not stored["own"]:
        return named.BUILT_IN[stored["type"]](fixed=stored["fixed"], **stored["ranges"])
    for template in templates:
        if type(template).__name__ == stored["type"]:
            found = copy.deepcopy(template)
            found._given, found._fixed = stored["ranges"], tuple(stored["fixed"])
            return found
    raise InputError(
        f"This model has a transform of your own, whose code no file holds; open it with "
        f"load(path, transforms={stored['type']}(...))."
    )


def _orbit_tensors(orbits: Orbits) -> Tensors:
    return {"ranges": orbits.ranges, "noise": orbits.noise, **vars(orbits.embedding)}


def _fingerprint(model: InvariantModel) -> torch.Tensor:
    """A few orbits, by which to notice that a user's transform has changed."""
    return model.solved.orbits.points(model.invariances.found.subset.images[:4])


def save(path: Path, model: InvariantModel, options: dict[str, Any]) -> None:
    """`options` are the estimator's own arguments."""
    invariances, solved = model.invariances, model.solved
    found, group = invariances.found, solved.orbits.group
    description = {
        "model": KINDS[model.classes is not None],
        "options": {name: _describe(value) for name, value in options.items()},
        "targets": [{"evidence": evidence.as_json(solved.evidence)}],
        "form": vars(invariances.form),
        "rows": invariances.rows,
        "stop_reason": invariances.stop_reason,
        "warnings": invariances.warnings,
        "transforms": _describe(solved.orbits.chain.parts),
        "symmetry": _describe(group) if isinstance(group, groups.Permutations) else group.name,
        "found": {name: getattr(found, name) for name in _FOUND},
        "posterior_kind": solved.posterior.kind,
        "variance": solved.variance,
        "noise_variance": solved.noise_variance,
        "classes": None if model.classes is None else describe_classes(model.classes),
        "calibration": model.calibration and vars(model.calibration),
        "checks": model.checks,
        "checked": model.checked,
    }
    kept = solved.posterior
    tensors = {
        "weights": solved.weights,
        "offsets": torch.from_numpy(model.offsets),
        "fingerprint": _fingerprint(model),
        "images": found.subset.images,
        "subset_targets": found.subset.targets,
        **prefixed("orbits", _orbit_tensors(solved.orbits)),
        **prefixed("subset", _orbit_tensors(found.subset.orbits)),
        **prefixed("setting", {k: torch.tensor(v) for k, v in found.setting._asdict().items()}),
        **prefixed("posterior", {each.name: getattr(kept, each.name) for each in fields(kept)}),
    }
    container.write(path, description, tensors)


def _check(model: InvariantModel, expected: torch.Tensor) -> None:
    """The triangular solves check no bounds, so tensors from a file must be checked here."""
    kept, count = model.solved.posterior, len(model.solved.weights)
    if isinstance(kept, posterior.InducingPosterior):
        shaped = kept.factor.shape == kept.inner_factor.shape == (count, count)
        shaped &= kept.factor.dtype == kept.inner_factor.dtype == torch.float64
    else:
        shaped = isinstance(kept, posterior.ExactPosterior) and kept.noise.shape == (count,)
    if not (shaped and len(kept.inputs) == len(kept.support) == count):
        raise TypeError("the posterior's parts do not match")
    found = _fingerprint(model)
    if not torch.allclose(found, expected, 0, 1e-3 * float(expected.abs().max())):
        raise InputError(
            "The transform given to load does not do what the model's did; give the same one, "
            "or fit again."
        )


def restore(
    stored: Description, tensors: Tensors, templates: Sequence[Transform]
) -> tuple[InvariantModel, dict[str, Any]]:
    """The model, and the estimator's arguments."""
    chain, symmetry = Chain(_restore(stored["transforms"], templates)), stored["symmetry"]
    group = _restore(symmetry, []) if isinstance(symmetry, dict) else groups.BY_NAME[symmetry]

    def orbits(prefix: str) -> Orbits:
        own = under(prefix, tensors)
        if (len(own["ranges"]), own["noise"].shape[1]) != (len(chain.ranges), chain.noise_size):
            raise InputError("The transform given to load has other limits than the model's had.")
        embedding = Embedding(own.pop("centre"), own.pop("basis"))
        return Orbits(group=group, chain=chain, embedding=embedding, **own)

    found = Found(
        subset=Subset(orbits("subset"), tensors["images"], tensors["subset_targets"]),
        setting=Setting(**arrays_under("setting", tensors)),
        **stored["found"],
    )
    model = InvariantModel(
        invariances=Invariances(
            form=Form(tuple(stored["form"]["shape"]), stored["form"]["spread"]),
            found=found,
            classes=len(stored["classes"]["values"]) if stored["classes"] else 0,
            **{name: stored[name] for name in ("rows", "stop_reason", "warnings")},
        ),
        solved=Solved(
            orbits=orbits("orbits"),
            posterior=posterior.BY_KIND[stored["posterior_kind"]](**under("posterior", tensors)),
            weights=tensors["weights"],
            variance=stored["variance"],
            noise_variance=stored["noise_variance"],
            evidence=evidence.from_json(stored["targets"][0]["evidence"]),
        ),
        offsets=tensors["offsets"].numpy(),
        classes=stored["classes"] and restore_classes(stored["classes"]),
        calibration=stored["calibration"] and Calibration(**stored["calibration"]),
        checks=stored["checks"],
        checked=stored["checked"],
    )
    _check(model, tensors["fingerprint"])
    return model, {name: _restore(value, templates) for name, value in stored["options"].items()}
