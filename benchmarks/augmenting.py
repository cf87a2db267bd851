"""A small CNN, trained with and without the learned augmentation."""

import math
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Result, print_table
from benchmarks.images import Images, rotated, stored
from benchmarks.invariances import SEEDS, learn_ranges

_ROWS, _STEPS, _BATCH = 2000, 1500, 64
_DEGREES = {"digits, 90": 90, "digits, 180": 180}


def _network(channels: int, side: int) -> Any:
    from torch import nn

    def block(given: int, made: int) -> list[Any]:
        return [nn.Conv2d(given, made, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]

    head = [nn.Flatten(), nn.Linear(64 * (side // 8) ** 2, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*block(channels, 16), *block(16, 32), *block(32, 64), *head)


def _test_error(images: Images, augment: Any, seed: int, device: str) -> float:
    import torch

    def planes(array: Any) -> Any:
        scaled = torch.from_numpy(array).to(device) / 127.5 - 1
        return scaled.reshape(*array.shape[:3], -1).permute(0, 3, 1, 2)

    torch.manual_seed(seed)
    X, y = planes(images.X), torch.from_numpy(images.y).long().to(device)
    model = torch.nn.Sequential(augment, _network(*X.shape[1:3])).to(device)
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=_STEPS)
    for _ in range(_STEPS):
        rows = torch.randint(len(X), (_BATCH,))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        found = torch.cat([model.eval()(part) for part in planes(images.new_X).split(500)])
    return float(np.mean(found.argmax(dim=1).cpu().numpy() != images.new_y))


def train(data: str, name: str, seed: int, device: str) -> Result:
    import torch

    from occamgp.transforms import Affine
    from occamgp.transforms.augmenter import Augmenter
    from occamgp.transforms.base import Chain
    from occamgp.transforms.groups import NO_SYMMETRY

    digits = name in _DEGREES
    images = rotated(data, _DEGREES[name], _ROWS, seed) if digits else stored(data, name)
    symmetry = None if digits else "auto"
    learned = learn_ranges(images.X, images.y, symmetry=symmetry, random_state=seed, device=device)
    augmenters = {"none": torch.nn.Identity(), "learned": learned.augmenter()}
    if digits:
        true = torch.tensor([math.radians(_DEGREES[name]), 0, 0, 0, 0, 0])
        augmenters["true"] = Augmenter(Chain([Affine()]), true, NO_SYMMETRY, images.X.shape[1:])
    errors = {how: _test_error(images, each, seed, device) for how, each in augmenters.items()}
    return errors | {"augmenter": repr(augmenters["learned"])}


def report(bench: Bench) -> None:
    lines = []
    for name in (*_DEGREES, "cifar10_subset"):
        given = {"data": bench.data, "name": name, "device": bench.device}
        seeds = SEEDS if name in _DEGREES else SEEDS[:1]
        runs = [bench.measure("augmenting.train", **given, seed=seed) for seed in seeds]
        print(*(run["augmenter"] for run in runs), sep="\n", end="\n\n")
        cells = (
            ", ".join(f"{run[how]:.1%}" for run in runs if how in run) or "-"
            for how in ("none", "learned", "true")
        )
        lines.append([name, *cells])
    print_table(["test error", "no augmentation", "`augmenter()`", "the true range"], lines)
