"""Transformations that move pixels. Lengths are shares of the image's size, at any resolution.

Values are interpolated linearly, and the edge continues outward, so that no background has to be
known in the images' units.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from occamgp.transforms.base import BuiltIn

_KNOTS = 12  # along each side, for a deformation's noise


def _positions(count: int, like: Tensor) -> Tensor:
    """The centres of so many cells between -1/2 and 1/2."""
    return (torch.arange(count, dtype=like.dtype, device=like.device) + 0.5) / count - 0.5


def _pixels(images: Tensor) -> tuple[Tensor, Tensor]:
    """x (W,) and y (H, 1)."""
    return _positions(images.shape[3], images), _positions(images.shape[2], images)[:, None]


def _read(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Each pixel takes the value at (x, y), which broadcast to (B or 1, 1, H, W)."""
    grid = 2 * torch.stack(torch.broadcast_tensors(x, y), dim=-1)[:, 0]
    # Images that share a grid go through as the channels of one.
    planes = images.reshape(len(grid), -1, *images.shape[2:])
    found = torch.nn.functional.grid_sample(planes, grid, "bilinear", "border", align_corners=False)
    return found.view(images.shape)


class Affine(BuiltIn):
    """Slants, scales and turns an image about its centre, and then shifts it.

    `rotation` and `shear` are in radians, `shift_x` and `shift_y` are shares of the width and the
    height, and `scale_x` and `scale_y` are logarithms of factors.
    """

    limits: ClassVar = {
        "rotation": math.pi,
        "shift_x": 0.5,
        "shift_y": 0.5,
        "scale_x": 0.7,
        "scale_y": 0.7,
        "shear": 0.8,
    }
    _steps: ClassVar = {
        "rotation": 0.25,
        "shift_x": 0.05,
        "shift_y": 0.05,
        "scale_x": 0.15,
        "scale_y": 0.15,
        "shear": 0.25,
    }

    def forward(self, images: Tensor, *arguments: Any, **amounts: Any) -> Tensor:
        (x, y), (height, width) = _pixels(images), images.shape[2:]
        # The inverse map, in pixels, so that a turn stays a turn in an oblong image.
        x, y = (x - amounts["shift_x"]) * width, (y - amounts["shift_y"]) * height
        cosine, sine = amounts["rotation"].cos(), amounts["rotation"].sin()
        x, y = cosine * x - sine * y, sine * x + cosine * y
        x, y = x / amounts["scale_x"].exp(), y / amounts["scale_y"].exp()
        return _read(images, (x + amounts["shear"].tan() * y) / width, y / height)


class Shift(BuiltIn):
    """Moves a signal along its length. `shift` is a share of that length."""

    limits: ClassVar = {"shift": 0.5}
    _steps: ClassVar = {"shift": 0.04}

    def forward(self, images: Tensor, *arguments: Any, **amounts: Any) -> Tensor:
        x, y = _pixels(images)
        return _read(images, x - amounts["shift"], y)


class Deformation(BuiltIn):
    """Moves each pixel by Gaussian noise under a Gaussian blur (Simard et al. 2003).

    `deformation` is the standard deviation of a move and `deformation_width` that of the blur,
    both as shares of the image's longer side.
    """

    limits: ClassVar = {"deformation": 0.15, "deformation_width": 0.5}
    _steps: ClassVar = {"deformation": 0.025, "deformation_width": 0.12}
    _least: ClassVar = {"deformation_width": 0.06}  # any narrower, and the knots would show

    def noise_size(self) -> int:
        return 2 * _KNOTS**2

    def _amounts(self, ranges: Tensor, noise: Tensor) -> dict[str, Tensor]:
        normal = 2**0.5 * torch.erfinv(noise.clamp(-0.9999, 0.9999))
        return {"moves": ranges[0] * normal.view(-1, 2, _KNOTS, _KNOTS), "width": ranges[1]}

    def forward(self, images: Tensor, *arguments: Any, **amounts: Any) -> Tensor:
        (x, y), side = _pixels(images), max(images.shape[2:])
        tall, wide = (size / side for size in images.shape[2:])

        def blur(positions: Tensor) -> Tensor:
            distances = (positions.view(-1, 1) - _positions(_KNOTS, images)) / amounts["width"]
            # Each line has unit length, and no entry so small that products with it are slow.
            weights = torch.exp((-0.5 * distances.square()).clamp(min=-20))
            return torch.nn.functional.normalize(weights, dim=1)

        field = blur(y * tall) @ amounts["moves"] @ blur(x * wide).T
        return _read(images, x + field[:, :1] / wide, y + field[:, 1:] / tall)
