"""Standard normal noise for the paths through a stack. The first axis is that of the paths."""

import math

import torch
from torch import Tensor

from occamgp.likelihoods.quadrature import hypercube


class Draws:
    """Random, and independent from row to row."""

    def __init__(self, count: int, generator: torch.Generator | None = None) -> None:
        self.count, self._generator = count, generator

    def for_all(self, like: Tensor, *shape: int) -> Tensor:
        """(count, *shape) for what all rows share, such as weights."""
        # Single precision is several times quicker to draw.
        device = like.device if self._generator is None else self._generator.device
        size, kind = (self.count, *shape), torch.float32
        return torch.randn(size, generator=self._generator, dtype=kind, device=device).to(like)

    def for_rows(self, like: Tensor) -> Tensor:
        """For `like` (1 or count, n, ...)."""
        return self.for_all(like, *like.shape[1:])


class FixedDraws(Draws):
    """Stratified, and the same for every row: a prediction then depends on its own row alone."""

    def __init__(self, count: int) -> None:
        super().__init__(count + count % 2)
        self._made = 0

    def for_all(self, like: Tensor, *shape: int) -> Tensor:
        self._made += 1
        nodes = like.new_tensor(hypercube(self.count // 2, math.prod(shape), self._made))
        spread = nodes.square().mean().sqrt()  # strata have too little variance
        return (nodes / spread if spread else nodes).view(self.count, *shape)

    def for_rows(self, like: Tensor) -> Tensor:
        return self.for_all(like, 1, *like.shape[2:])
