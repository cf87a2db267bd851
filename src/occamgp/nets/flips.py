"""Mirror images among a network's invariances."""

from typing import Any, ClassVar

from torch import Tensor

from occamgp.transforms.base import BuiltIn

BY_NAME = {
    "horizontal_flip": ["horizontal_flip"],
    "vertical_flip": ["vertical_flip"],
    "flips": ["horizontal_flip", "vertical_flip"],
}


class Flips(BuiltIn):
    """Half the copies go some way to their mirror image, so that a gradient leads there."""

    limits: ClassVar = dict.fromkeys(BY_NAME["flips"], 1.0)
    _steps: ClassVar = dict.fromkeys(BY_NAME["flips"], 0.2)

    def _amounts(self, ranges: Tensor, noise: Tensor) -> dict[str, Tensor]:
        return super()._amounts(ranges, (noise > 0).to(noise))

    def forward(self, images: Tensor, *arguments: Any, **amounts: Any) -> Tensor:
        images = images.lerp(images.flip(3), amounts["horizontal_flip"])
        return images.lerp(images.flip(2), amounts["vertical_flip"])


def with_flips(given: list[Any]) -> list[Any]:
    """Their names become one transformation, which comes first."""
    others = [each for each in given if not (isinstance(each, str) and each in BY_NAME)]
    wanted = {name for each in given if isinstance(each, str) for name in BY_NAME.get(each, [])}
    return [Flips(fixed=Flips.limits.keys() - wanted)] * bool(wanted) + others
