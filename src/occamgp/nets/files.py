"""Model files for what `nets` fits. They hold weights, but neither the module's code nor rows."""

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from occamgp.errors import InputError
from occamgp.fitted.scores import RowScores
from occamgp.nets.calling import Snapshot
from occamgp.nets.multitask import Heads
from occamgp.nets.observation import Observation
from occamgp.nets.rows import Several
from occamgp.nets.spread import ByLayer, ByReduction, ByRoot, Piece
from occamgp.storage import codec, container
from occamgp.storage.codec import record
from occamgp.storage.own_code import Templates
from occamgp.storage.schema import RECORDS

OF_NETWORKS = [
    record("network_head", Observation, "name width targets units_first scales"),
    record("network_heads", Heads, "heads names"),
    record("tensors", Several, "parts names"),
    record("row_scores", RowScores, "mean std residual log_density exact"),
    record("weights_piece", Piece, "variances left right"),
    record("weights_by_layer", ByLayer, "layers"),
    record("weights_by_root", ByRoot, "root"),
    record("weights_by_reduction", ByReduction, "deviations learned"),
]
_RECORDS = [*RECORDS, *OF_NETWORKS]


def _frozen(snapshot: Snapshot) -> set[str]:
    return {name for name, each in snapshot.model.named_parameters() if not each.requires_grad}


def _checksum(snapshot: Snapshot, names: set[str]) -> str:
    digest = hashlib.sha256()
    for name in sorted(names - snapshot.idle):
        digest.update(snapshot.state[name].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def write(
    path: str | os.PathLike[str], kind: str, snapshot: Snapshot, content: dict[str, Any]
) -> None:
    """Frozen weights, as of a pretrained model, are only known again by their checksum."""
    frozen = _frozen(snapshot)
    own = {name: each for name, each in snapshot.state.items() if name not in frozen}
    document = {
        "estimator": kind,
        "state": own,
        "frozen": _checksum(snapshot, frozen),
        "idle": sorted(snapshot.idle),
    } | content
    container.write(Path(path), *codec.encode(document, _RECORDS))


def read(
    path: str | os.PathLike[str], kind: str, snapshot: Snapshot, templates: Templates
) -> dict[str, Any]:
    """Puts the file's weights in the snapshot, and leaves its module as it was."""
    _, document, tensors = container.read(Path(path))
    if (found := document.get("estimator")) != kind:
        raise InputError(f"{path} holds a {found}, not a {kind}; open it as one.")
    with container.restoring(Path(path)):
        content: dict[str, Any] = codec.decode(document, tensors, _RECORDS, templates)
        state: dict[str, Tensor] = content["state"]
        snapshot.idle = frozenset(content["idle"])
    remedy = "build the module as you did for the fit."
    for name, each in state.items():
        if name not in snapshot.state or snapshot.state[name].shape != each.shape:
            raise InputError(f"This module has no {name!r} of shape {tuple(each.shape)}; {remedy}")
    if _checksum(snapshot, snapshot.state.keys() - state.keys()) != content["frozen"]:
        raise InputError(f"This module's frozen weights are not those of the fit; {remedy}")
    snapshot.state = snapshot.state | {
        name: each.to(snapshot.state[name]) for name, each in state.items()
    }
    return content


def moved(value: Any, where: torch.device | torch.dtype) -> Any:
    """With every tensor in it on that device, or in that precision."""
    document, tensors = codec.encode(value, _RECORDS)
    return codec.decode(
        document, {k: v.to(where) for k, v in tensors.items()}, _RECORDS, Templates()
    )
