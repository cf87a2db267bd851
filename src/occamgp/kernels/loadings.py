"""How strongly each of several targets follows one shared function."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from occamgp.kernels.parametrised import Parametrised


class Loadings(Parametrised):
    """w[a] w[b], for an input that numbers the targets from 0. w is `loading` times `scales`.

    A sum of these, each times a kernel of the other inputs, is the linear model of
    coregionalisation (Journel and Huijbregts 1978). A loading has a sign, and so no logarithm.
    """

    scales: Tensor

    def __init__(self, *, loading: ArrayLike = (1.0,), fixed: str | Iterable[str] = ()) -> None:
        super().__init__((), [])
        self.value_names, values = ["loading"], torch.tensor(np.array(loading, np.float64))
        self.loading = nn.Parameter(values, requires_grad=not fixed)
        self.register_buffer("scales", torch.ones_like(values))

    def log_of(self, name: str) -> nn.Parameter:
        return self.loading

    def value_of(self, name: str) -> NDArray[np.float64]:
        return np.asarray(self.loading.detach().cpu().numpy())

    def weights(self, a: Tensor) -> Tensor:
        """(..., 1)."""
        return (self.loading * self.scales)[a.detach().long()]

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.weights(a) * self.weights(b).mT

    def diag(self, a: Tensor) -> Tensor:
        return self.weights(a)[..., 0].square()
