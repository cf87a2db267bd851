"""How the noise variance differs from row to row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from occamgp.parameters import Vector


@dataclass(frozen=True)
class NoiseForm:
    """A row's noise variance is s exp(curves @ b) + floor + gaps @ exp(w).

    Each row has features [gaps, curves], and the parameters beside s are shape = [w, b].

    Attributes:
        gaps: The input column of each leading feature, which is 1 where that input is missing.
            What the input would have explained is then noise.
        curves: How many of the other features, smooth functions of one input, each input has.
        floor: Keeps the curves from taking the noise to zero; 0 without them.
    """

    gaps: tuple[int, ...] = ()
    curves: tuple[int, ...] = ()
    floor: float = 0.0

    @property
    def size(self) -> int:
        return len(self.gaps) + sum(self.curves)

    def of_gaps(self, features: Tensor, shape: Vector) -> Tensor:
        """(N, gaps) the variance that each missing input adds."""
        return features[:, : len(self.gaps)] * features.new_tensor(shape[: len(self.gaps)]).exp()

    def levels(self, features: Tensor, variance: float, shape: Vector) -> tuple[Tensor, Tensor]:
        """Variances (N,), and their logarithms' derivatives (N, Q + 1) by `shape` and log s."""
        if not self.size:
            return features.new_full((len(features),), variance), features.new_ones(
                len(features), 1
            )
        curves, by_gaps = features[:, len(self.gaps) :], self.of_gaps(features, shape)
        exponents = curves @ features.new_tensor(shape[len(self.gaps) :])
        smooth = variance * exponents.clamp_(max=100.0).exp_()[:, None]
        levels = smooth[:, 0] + self.floor + by_gaps.sum(dim=1)
        return levels, torch.cat([by_gaps, smooth * curves, smooth], dim=1).div_(levels[:, None])
