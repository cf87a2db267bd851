"""Two classes under a logistic likelihood, by the bound of Jaakkola and Jordan (2000).

It is the one that Polya-Gamma variables give (Wenzel et al. 2019). It is linear in the function's
first two moments, so estimates of them that have no bias give it none.
"""

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.observed import Observed, Sites, Terms
from occamgp.kernels import Kernel
from occamgp.model.dataset import Dataset
from occamgp.tiles import tiles_for


def precision(tilt: Tensor) -> Tensor:
    """tanh(c / 2) / (2 c), which is the Polya-Gamma variable's mean."""
    tilt = tilt.clamp(min=1e-150)
    return torch.tanh(tilt / 2) / (2 * tilt)


def bound(signs: Tensor, mean: Tensor, square: Tensor, tilt: Tensor) -> Tensor:
    """Below E log sigmoid(sign f) for any tilt c >= 0, given E f and E f^2. Best at c^2 = E f^2."""
    slack = square - tilt.square()
    return (signs * mean - precision(tilt) * slack) / 2 - torch.logaddexp(tilt / 2, -tilt / 2)


class LogisticRows(Observed):
    """Targets of -1 and 1, whose logit is `scale` times the function."""

    own_parameters = 0

    def __init__(self, data: Dataset, kernel: Kernel, scale: float) -> None:
        self.data, self.tiles, self._scale = data, tiles_for(kernel, data.centre), scale
        self.points, self.offsets = self.tiles.points(data.inputs), data.targets.new_zeros(1)

    def terms(self, rows: slice, mean: Tensor, variance: Tensor) -> Terms:
        signs, scale = self.data.targets[rows, None], self._scale
        square = scale**2 * (mean.square() + variance.clamp(min=0))
        value = float(bound(signs, scale * mean, square, square.sqrt()).sum())
        precisions = scale**2 * precision(square.sqrt())
        return Terms(value, scale * signs / 2 - precisions * mean, precisions, np.empty(0))

    def first_sites(self) -> Sites:
        signs = self.data.targets[:, None]
        return Sites(self._scale**2 * precision(2 * signs.abs()), self._scale * signs / 2)

    def _expectations(self, mean: Tensor, variance: Tensor) -> tuple[float, float, float]:
        value = self.terms(slice(None), mean, variance).value
        return value, value, 0.0
