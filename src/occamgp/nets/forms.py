"""Which form of the curvature to build, and whether it fits in memory."""

import torch

from occamgp.errors import InputError
from occamgp.nets.curvature import BLOCK, LARGEST_SIDE, Blocks, Curvature
from occamgp.nets.layers import Layer
from occamgp.nets.whole import InRows, InWeights
from occamgp.runtime import machine

FULL, KRON, DIAG = "full", "kron", "diag"
_FULL_UP_TO, _MOST_JACOBIAN = 1500, 2e7


def affordable(layers: list[Layer], outputs: int) -> str:
    """Kronecker factors overcount the parameters that few rows determine, and so the noise."""
    small = outputs <= _FULL_UP_TO and outputs * sum(each.size for each in layers) <= _MOST_JACOBIAN
    return FULL if small else KRON


def _entries(kind: str, layers: list[Layer], outputs: int) -> tuple[float, bool]:
    """The most numbers held at once, and whether that is `InRows`."""
    size = sum(layer.size for layer in layers)
    if kind != FULL:
        sides = [side for layer in layers if layer.factored for side in layer.shape]
        others = (shape for layer in layers if not layer.factored for shape in layer.matrices)
        sides += [side for shape in others for side in shape if side <= LARGEST_SIDE]
        return 4.0 * size + 4.0 * sum(side**2 for side in sides) * (kind == KRON), False
    in_weights = 3.0 * size**2 + 3.0 * size * min(outputs, 2 * BLOCK)
    in_rows = 3.0 * size * outputs + (2.0 * len(layers) + 2) * outputs**2
    return min(in_weights, in_rows), in_rows < in_weights


def check_fits(kind: str, layers: list[Layer], outputs: int, device: torch.device) -> None:
    """`outputs` is the rank of G at most: the rows, times the directions of each."""
    needed, on_gpu = 8 * _entries(kind, layers, outputs)[0], device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if on_gpu else machine.installed()
    if needed > 0.8 * total:
        size, smaller = sum(layer.size for layer in layers), KRON if kind == FULL else DIAG
        raise InputError(
            f"The {kind} curvature of {size:,} weights needs {machine.in_words(needed)} of memory, "
            f"and there is {machine.in_words(total)}; use curvature={smaller!r} or layers='last'."
        )


def empty(kind: str, layers: list[Layer], rows: int, directions: int, copies: int) -> Curvature:
    if kind != FULL:
        return Blocks(layers, factored=kind == KRON)
    in_rows = _entries(kind, layers, rows * directions)[1]
    return InRows(layers) if in_rows else InWeights(layers, directions, copies)
