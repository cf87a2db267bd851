"""Kernel blocks, products and gradients: compiled for the CPU, torch elsewhere."""

from torch import Tensor

from occamgp.kernels import Kernel, Stationary
from occamgp.kernels.averaged import Averaged
from occamgp.tiles.base import Tiles
from occamgp.tiles.compiled import CompiledTiles
from occamgp.tiles.composed import ComposedTiles, is_composed
from occamgp.tiles.orbits import OrbitTiles
from occamgp.tiles.portable import TorchTiles
from occamgp.tiles.wide import WideTiles, has_many_inputs

__all__ = ["Tiles", "tiles_for"]


def tiles_for(kernel: Kernel, centre: Tensor) -> Tiles:
    """The fastest tiles for `kernel` on the device of `centre`, a point (D,) amid the inputs."""
    if isinstance(kernel, Averaged):
        return OrbitTiles(kernel, centre.device)
    if centre.device.type != "cpu" or not is_composed(kernel):
        return TorchTiles(kernel, centre.device, len(centre))
    if isinstance(kernel, Stationary):
        return (WideTiles if has_many_inputs(kernel, centre) else CompiledTiles)(kernel, centre)
    return ComposedTiles(kernel, centre)
