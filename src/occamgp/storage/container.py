"""The outer layer of a model file: named tensors, a JSON description, a version and a checksum."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from occamgp.errors import InputError, ModelFileError
from occamgp.storage.atomic import write_atomically

FORMAT_VERSION = 6


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write(path: Path, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    text = json.dumps(description, allow_nan=False)
    metadata = {
        "occamgp_format": str(FORMAT_VERSION),
        "description": text,
        "sha256": _checksum(text, tensors),
    }
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def damaged(path: Path) -> ModelFileError:
    return ModelFileError(
        f"{path} is damaged, or is not an occamgp model file; restore it from a copy, or fit again."
    )


@contextmanager
def restoring(path: Path) -> Iterator[None]:
    """A checksum proves only that a file is as it was written; its description may be nonsense."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise damaged(path) from error


def read(path: Path) -> tuple[int, dict[str, Any], dict[str, Tensor]]:
    """The format's version, the description and the tensors."""
    with path.open("rb"):  # so that a missing file gets Python's usual error
        pass
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            version = int(metadata["occamgp_format"])
            # Copied, so that replacing the file later cannot touch the model.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, RuntimeError):
        raise damaged(path) from None
    if version > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, and this occamgp reads up to {FORMAT_VERSION}; "
            "upgrade occamgp to open it."
        )
    text = metadata.get("description", "")
    if version < 1 or metadata.get("sha256") != _checksum(text, tensors):
        raise damaged(path)
    try:
        description = json.loads(text)
    except (ValueError, RecursionError):
        raise damaged(path) from None
    if not isinstance(description, dict):
        raise damaged(path)
    return version, description, tensors
