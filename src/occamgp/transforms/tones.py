"""Transformations of the pixels' values. Each range is the logarithm of a factor."""

from typing import Any, ClassVar

from torch import Tensor

from occamgp.transforms.base import BuiltIn


class Brightness(BuiltIn):
    """Multiplies an image by exp(`brightness`)."""

    limits: ClassVar = {"brightness": 1.5}
    _steps: ClassVar = {"brightness": 0.25}

    def forward(self, images: Tensor, *arguments: Any, **amounts: Any) -> Tensor:
        factor: Tensor = amounts["brightness"].exp()
        return images * factor


class Contrast(BuiltIn):
    """Multiplies each pixel's difference from its image's mean by exp(`contrast`)."""

    limits: ClassVar = {"contrast": 1.5}
    _steps: ClassVar = {"contrast": 0.25}

    def forward(self, images: Tensor, *arguments: Any, **amounts: Any) -> Tensor:
        return images.mean(dim=(1, 2, 3), keepdim=True).lerp(images, amounts["contrast"].exp())
