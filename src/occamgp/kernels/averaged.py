"""The kernel of a function that is averaged over each input's orbit (van der Wilk et al. 2018)."""

import torch
from torch import Tensor

from occamgp.kernels.base import Kernel


class Averaged(Kernel):
    """The mean of exp(-|p - q|^2 / 2) over the members p and q of two orbits.

    Inputs are (n, S, D): S points each, in lengthscales. An inducing point on the underlying
    function is an orbit of one. This is the definition; `tiles.orbits` is the quick way.
    """

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        squares = (a[:, None, :, None] - b[None, :, None, :]).square().sum(dim=-1)
        return torch.exp(-0.5 * squares).mean(dim=(2, 3))
