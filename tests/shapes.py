"""Small labelled images and signals, whose invariances are known."""

import numpy as np
import torch

from occamgp.transforms import Transform


def blobs(count, degrees, *, side=12, seed=0, mirrored=False):
    """Two blobs about the centre, turned together. The class is the angle between them.

    With `mirrored` the two classes are each other's half turn, so that orientation decides.
    """
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % (2 if mirrored else 3)
    turn = np.radians(generator.uniform(-degrees, degrees, count)) + np.pi * labels * mirrored
    apart = np.radians(100 if mirrored else 70 + 55 * labels) + generator.normal(0, 0.12, count)
    grid = (np.arange(side) + 0.5) / side - 0.5
    images = 0.04 * generator.normal(size=(count, side, side))
    for angle, height in ((turn, 1.0), (turn + apart, 0.7)):
        x, y = (0.28 * f(angle)[:, None, None] for f in (np.cos, np.sin))
        images += height * np.exp(-((grid - x) ** 2 + (grid[:, None] - y) ** 2) / 0.02)
    return images, labels


def pulses(count, *, seed=0):
    """A pulse anywhere in the middle of a signal. The target is its width."""
    generator, grid = np.random.default_rng(seed), np.linspace(0, 1, 40)
    width, place = (
        generator.uniform(0.03, 0.08, (count, 1)),
        generator.uniform(0.3, 0.7, (count, 1)),
    )
    signals = np.exp(-0.5 * ((grid - place) / width) ** 2) + 0.01 * generator.normal(
        size=(count, 40)
    )
    return signals, 100 * width[:, 0] + 0.1 * generator.normal(size=count)


class Offset(Transform):
    limits = {"offset": 4.0}  # noqa: RUF012

    def forward(self, images, offset):
        return images + offset


def planes(images):
    return torch.from_numpy(images)[:, None]
