"""Leading rows that stand for all, so that a bound on them estimates the bound on all."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp.model.dataset import Dataset
from occamgp.parameters import Vector

FEWEST_ROWS = 4096
_KEY_COLUMNS = 8
_EXTREME = slice(FEWEST_ROWS - 128, FEWEST_ROWS)


@dataclass(frozen=True, eq=False)
class Batch:
    """`inducing` are row numbers in `data`."""

    data: Dataset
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


def with_extremes_early(data: Dataset) -> Dataset:
    """Reordered so that every batch holds the rows that lie farthest out in some input.

    A batch without them can leave a rare value unexplained, at a great cost on all the rows.
    """
    if len(data) < 2 * FEWEST_ROWS:
        return data
    reach = torch.zeros_like(data.targets)
    for column in data.inputs.T:
        torch.maximum(reach, (column - column.mean()).abs() / (column.std() + 1e-300), out=reach)
    extreme = reach.topk(_EXTREME.stop - _EXTREME.start).indices
    others = torch.ones_like(reach).index_fill_(0, extreme, 0.0).nonzero()[:, 0]
    return data.take(torch.cat([others[: _EXTREME.start], extreme, others[_EXTREME.start :]]))


def batch_of(data: Dataset, rows: int, inducing: Tensor) -> Batch:
    """The first `rows` after `with_extremes_early`, weighted to stand for the rest of their class.

    The extreme rows are not typical, nor are the inducing ones: they stand only for themselves.
    """
    if rows >= len(data):
        return Batch(data, inducing)
    labels = data.targets.long() if data.classes else torch.zeros_like(data.targets).long()
    alone = torch.zeros(rows, dtype=torch.bool, device=labels.device)
    alone[inducing] = alone[_EXTREME] = True
    wanted, labels = torch.bincount(labels).to(data.targets), labels[:rows]
    own, taken = (torch.bincount(each, minlength=len(wanted)) for each in (labels[alone], labels))
    weights = ((wanted - own) / (taken - own).clamp(min=1))[labels]
    return Batch(data.sample(rows).weighted(weights.masked_fill_(alone, 1.0)), inducing)
