"""Kernel blocks, products and gradients: compiled for the CPU, torch elsewhere."""

from torch import Tensor

from occamgp.kernels import Kernel, Stationary
from occamgp.tiles.base import Tiles
from occamgp.tiles.compiled import PROFILES, CompiledTiles
from occamgp.tiles.portable import TorchTiles

__all__ = ["Tiles", "tiles_for"]


def tiles_for(kernel: Kernel, centre: Tensor) -> Tiles:
    """The fastest tiles for `kernel` on the device of `centre`, a point (D,) amid the inputs."""
    # The exact type: a subclass may have changed the profile.
    if isinstance(kernel, Stationary) and type(kernel) in PROFILES and centre.device.type == "cpu":
        return CompiledTiles(kernel, centre)
    return TorchTiles(kernel, centre.device)
