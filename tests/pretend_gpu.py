"""A GPU for a machine that has none: tensors stay on the CPU, and some claim to be on CUDA.

What a real one would refuse raises `WrongDeviceError`: mixing the two kinds, and handing the GPU's
tensors to NumPy. This shows nothing of a GPU's memory, speed, or missing operations.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch._C import _functorch as functorch
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)
_MOVES = {"to", "cpu", "cuda", "type_as"}
# These take tensors from both devices, or only look at their shapes.
_TOLERANT = {"copy_", "view_as", "expand_as", "reshape_as", "backward", "__set__"}
_TOLERANT |= {"_has_compatible_shallow_copy_type", "is_same_size"}


class WrongDeviceError(BaseException):
    """No `Exception`, so that no fallback in the package can swallow it."""


def _storage(tensor):
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _is_on_gpu(tensor):
    return tensor.layout == torch.strided and hasattr(_storage(tensor), "on_gpu")


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _put_on_gpu(result, apart_from=()):
    """The mark is on the storage, so that all views share it."""
    foreign = [_storage(each) for each in apart_from]
    for storage in (_storage(each) for each in _tensors(result) if each.layout == torch.strided):
        if not any(storage is each for each in foreign):
            storage.on_gpu = True
    return result


def _names_gpu(device):
    return torch.device(device).type == "cuda"


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = _names_gpu(device)


def _attribute(getter, tensor):
    on_gpu, name = _is_on_gpu(tensor), getattr(getter.__self__, "__name__", "")
    claimed = {"device": CUDA, "is_cuda": True, "is_cpu": False}
    if on_gpu and name in claimed:
        return claimed[name]
    return _put_on_gpu(getter(tensor)) if on_gpu and name == "grad" else getter(tensor)


def _moved(name, tensor, *wishes, copy=False, **more):
    here, kind = _is_on_gpu(tensor), tensor.dtype
    there = {"cpu": False, "cuda": True}.get(name, here)
    for wish in (*wishes, *more.values()):
        if isinstance(wish, torch.Tensor):
            there, kind = _is_on_gpu(wish), wish.dtype
        elif isinstance(wish, str | torch.device):
            there = _names_gpu(wish)
        elif isinstance(wish, torch.dtype):
            kind = wish
    found = tensor.to(kind, copy=copy or here != there)
    return _put_on_gpu(found) if there else found


def _check_indexing(tensor, index, *value):
    """A GPU's tensor takes indices from anywhere, and single elements or slices too."""
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [each for each in parts if isinstance(each, list) or getattr(each, "ndim", 0)]
    if not _is_on_gpu(tensor) and any(map(_is_on_gpu, _tensors(arrays))):
        raise WrongDeviceError("a CPU tensor is indexed by one on the GPU")
    if arrays and any(v.ndim and _is_on_gpu(v) != _is_on_gpu(tensor) for v in _tensors(value)):
        raise WrongDeviceError("indexed assignment across devices")


def _check_operands(name, arguments, given):
    if name in ("numpy", "__array__"):
        raise WrongDeviceError("NumPy is given a tensor on the GPU")
    # A CPU tensor without axes counts as a number.
    if any(not _is_on_gpu(each) and (each.ndim or name == "stack") for each in given):
        raise WrongDeviceError(f"{name} mixes devices")
    if any(isinstance(each, np.ndarray) and each.ndim for each in arguments):
        raise WrongDeviceError(f"{name} mixes an array with a tensor on the GPU")
    if name.endswith("_") and not name.endswith("__") and not _is_on_gpu(given[0]):
        raise WrongDeviceError(f"{name} changes a CPU tensor by one on the GPU")


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "__get__":
            return _attribute(function, *arguments)
        if name in _MOVES:
            return _moved(name, *arguments, **options)
        if name in _TOLERANT or name in ("device", "_parse_to") or name.startswith("_foreach"):
            return function(*arguments, **options)
        given = _tensors([*arguments, *options.values()])
        on_gpu, device = any(map(_is_on_gpu, given)), options.get("device")
        if function is torch.autograd.grad:
            found = function(*arguments, **options)
            _put_on_gpu(
                [g for g, x in zip(found, _tensors(arguments[1]), strict=True) if _is_on_gpu(x)]
            )
            return found
        if device is not None:
            on_gpu, options["device"] = _names_gpu(device), "cpu"
        elif name.startswith("new_"):
            on_gpu = _is_on_gpu(arguments[0])
        elif name in ("__getitem__", "__setitem__"):
            _check_indexing(*arguments)
            on_gpu = _is_on_gpu(arguments[0])
        elif on_gpu:
            _check_operands(name, arguments, given)
        if (source := options.get("generator")) and getattr(source, "on_gpu", False) != on_gpu:
            raise WrongDeviceError(f"{name} draws from the other device's generator")
        found = function(*arguments, **options)
        if name == "as_tensor" and device is not None:  # which would share an array's memory
            found = found.clone()
        return _put_on_gpu(found, [t for t in given if not _is_on_gpu(t)]) if on_gpu else found


@contextmanager
def pretend_gpu():
    properties = SimpleNamespace(total_memory=8e10)
    with (
        mock.patch.object(torch.cuda, "device_count", lambda: 1),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device: properties),
        mock.patch.object(torch, "Generator", _Generator),
        _Mode(),
    ):
        yield
