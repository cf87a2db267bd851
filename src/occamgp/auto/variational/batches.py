"""Leading rows that stand for all, so that a bound on them estimates the bound on all."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp.gp.data import Data
from occamgp.parameters import Vector

_KEY_COLUMNS = 8


@dataclass(frozen=True, eq=False)
class Batch:
    """`inducing` are row numbers in `data`."""

    data: Data
    inducing: Tensor


def shuffled(inputs: Vector, targets: Vector, seed: int, *, classes: bool) -> NDArray[np.intp]:
    """A random order that does not depend on the given one.

    With `classes`, the rare ones come early: leading rows hold half an equal share of each.
    """
    generator = np.random.default_rng(seed)
    mixture = inputs @ np.random.default_rng(0).standard_normal(inputs.shape[1])
    order = np.lexsort([mixture, *inputs.T[:_KEY_COLUMNS], targets])
    order = order[generator.permutation(len(order))]
    if not classes:
        return order
    labels = targets[order].astype(np.intp)
    counts, ranks = np.bincount(labels), np.empty(len(labels))
    ranks[np.argsort(labels, kind="stable")] = np.concatenate([np.arange(n) for n in counts])
    spacing = np.minimum(len(labels) / counts, 2 * len(counts))
    return order[np.argsort((ranks + 0.5) * spacing[labels], kind="stable")]


def batch_of(data: Data, rows: int, inducing: Tensor, *, classes: bool) -> Batch:
    """The first `rows`, weighted to stand for the others of their class.

    The inducing rows are not typical, as the points explain them fully: they stand for themselves.
    """
    if rows >= len(data):
        return Batch(data, inducing)
    labels = data.targets.long() if classes else torch.zeros_like(data.targets).long()
    wanted = torch.bincount(labels).to(data.targets)
    own, taken = (torch.bincount(labels[i], minlength=len(wanted)) for i in (inducing, slice(rows)))
    weights = ((wanted - own) / (taken - own).clamp(min=1))[labels[:rows]]
    weights[inducing] = 1.0
    return Batch(data.sample(rows).weighted(weights), inducing)
