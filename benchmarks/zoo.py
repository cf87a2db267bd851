"""Small networks of five families, and the three sets of images that they are tried on."""

import gzip
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.images import Images, stored
from benchmarks.networks import Task, mlp

SIDE = 14
_FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def _fashion() -> Images:
    def read(part: str, kind: str, header: int) -> np.ndarray:
        content = gzip.decompress((_FASHION / f"{part}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    pairs = (
        (read(p, "images-idx3", 16).reshape(-1, 28, 28), read(p, "labels-idx1", 8))
        for p in ("train", "t10k")
    )
    return Images(*(each for pair in pairs for each in pair))


def images(data: str, name: str, rows: int, tested: int = 4000) -> Task:
    """(n, channels, SIDE, SIDE), standardised."""
    X, y, new_X, new_y = _fashion() if name == "fashion" else stored(data, name)

    def small(given: np.ndarray) -> torch.Tensor:
        planes = torch.tensor(given).float().reshape(*given.shape[:3], -1).movedim(3, 1)
        return nn.functional.adaptive_avg_pool2d(planes, SIDE)

    X, new_X = small(X[:rows]), small(new_X[:tested])
    X, new_X = ((each - X.mean()) / X.std() for each in (X, new_X))
    return Task(X, torch.tensor(y[:rows]).long(), new_X, torch.tensor(new_y[:tested]).long())


def _dense(widths: tuple[int, ...], activation: str, channels: int) -> nn.Module:
    return mlp(channels * SIDE**2, *widths, 10, activation=activation)


def _convolutions(widths: tuple[int, ...], hidden: tuple[int, ...], channels: int) -> nn.Module:
    layers = []
    for given, made in zip((channels, *widths), widths, strict=False):
        layers += [nn.Conv2d(given, made, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    features = widths[-1] * (SIDE >> len(widths)) ** 2
    return nn.Sequential(*layers, *mlp(features, *hidden, 10, activation="ReLU"))


def _normalised(given: int, made: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(given, made, 3, stride, 1, bias=False), nn.BatchNorm2d(made)]


class Residual(nn.Sequential):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return (inputs + super().forward(inputs)).relu()


def _resnet(width: int, blocks: int, channels: int) -> nn.Module:
    def block() -> nn.Module:
        return Residual(*_normalised(width, width), nn.ReLU(), *_normalised(width, width))

    stem = *_normalised(channels, width, 2), nn.ReLU()
    head = nn.AvgPool2d(3, 2), nn.Flatten(), nn.Linear(9 * width, 10)
    return nn.Sequential(*stem, *(block() for _ in range(blocks)), *head)


class Transformer(nn.Module):
    """Each line of an image is a token."""

    def __init__(self, width: int, depth: int, channels: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(channels * SIDE, width), nn.Linear(width, 10)
        self.places = nn.Parameter(0.1 * torch.randn(SIDE, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        tokens = self.embed(inputs.transpose(1, 2).flatten(2)) + self.places
        return self.head(self.encoder(tokens).mean(1))


def _named(family: str, *sizes: tuple[int, ...]) -> str:
    return " ".join([family, *("-".join(map(str, each)) for each in sizes if each)])


ZOO = {
    "linear": partial(_dense, (), "ReLU"),
    **{
        _named("ReLU", w): partial(_dense, w, "ReLU")
        for w in ((4,), (16,), (64,), (256,), (64, 64))
    },
    **{_named("Tanh", w): partial(_dense, w, "Tanh") for w in ((4,), (32,), (128,), (32, 32))},
    **{
        _named("conv", w, h): partial(_convolutions, w, h)
        for w, h in (
            ((2,), ()),
            ((8,), ()),
            ((8,), (32,)),
            ((2, 4), ()),
            ((8, 16), ()),
            ((8, 16), (32,)),
            ((4, 8, 16), ()),
        )
    },
    **{f"ResNet {w}x{b}": partial(_resnet, w, b) for w, b in ((4, 1), (8, 2), (16, 1))},
    **{f"transformer {w}x{d}": partial(Transformer, w, d) for w, d in ((16, 1), (24, 2))},
}
