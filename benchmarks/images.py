"""The image sets of the benchmarks about invariances."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import rotate


class Images(NamedTuple):
    X: Any
    y: Any
    new_X: Any
    new_y: Any


def stored(data: str, name: str) -> Images:
    with np.load(Path(data) / "images" / f"{name}.npz") as file:
        return Images(*(file[key] for key in ("x_train", "y_train", "x_test", "y_test")))


def rotated(
    data: str, degrees: float, count: int, seed: int, digits: tuple[int, ...] = tuple(range(10))
) -> Images:
    """A seeded choice of MNIST's training images, and all its test images, each turned by SciPy."""
    generator, (X, y, new_X, new_y) = np.random.default_rng(seed), stored(data, "mnist")
    kept = generator.permutation(np.flatnonzero(np.isin(y, digits)))[:count]
    tested = np.isin(new_y, digits)

    def turned(images: Any) -> Any:
        angles = generator.uniform(-degrees, degrees, len(images))
        pairs = zip(images, angles, strict=True)
        return np.stack([rotate(image, angle, reshape=False, order=1) for image, angle in pairs])

    return Images(turned(X[kept]), y[kept], turned(new_X[tested]), new_y[tested])
