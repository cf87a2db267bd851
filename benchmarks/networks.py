"""The networks and data of the benchmarks about `occamgp.nets`."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import split
from benchmarks.images import rotated

SEEDS = (0, 1, 2)


class Task(NamedTuple):
    X: Any
    y: Any
    new_X: Any
    new_y: Any


def digits(data: str, count: int, seed: int, *, degrees: float = 0, side: int = 28) -> Task:
    """Images (n, 1, side, side) from 0 to 1."""
    import torch

    found = rotated(data, degrees, count, seed)
    X, new_X = (
        torch.nn.functional.adaptive_avg_pool2d(torch.from_numpy(each)[:, None] / 255, side)
        for each in (found.X, found.new_X)
    )
    return Task(X, torch.from_numpy(found.y).long(), new_X, torch.from_numpy(found.new_y).long())


def table(data: str, name: str) -> Task:
    import torch

    return Task(*(torch.from_numpy(part.astype(np.float32)) for part in split(data, name)))


def loader(X: Any, y: Any, size: int = 128, *, shuffle: bool = True) -> Any:
    from torch.utils.data import DataLoader, TensorDataset

    return DataLoader(TensorDataset(X, y), batch_size=size, shuffle=shuffle)


def mlp(*widths: int, activation: str = "Tanh", bias: bool = True) -> Any:
    from torch import nn

    layers = [nn.Flatten()]
    for given, made in pairwise(widths):
        layers += [nn.Linear(given, made, bias=bias), getattr(nn, activation)()]
    return nn.Sequential(*layers[:-1])


def cnn(side: int, channels: tuple[int, ...], *hidden: int, bias: bool = True) -> Any:
    """3 by 3 convolutions that each halve the image, and then dense layers, for ten classes."""
    from torch import nn

    layers = []
    for given, made in pairwise((1, *channels)):
        layers += [nn.Conv2d(given, made, 3, padding=1, bias=bias), nn.MaxPool2d(2), nn.ReLU()]
    features = channels[-1] * (side >> len(channels)) ** 2
    return nn.Sequential(*layers, *mlp(features, *hidden, 10, activation="ReLU", bias=bias))
