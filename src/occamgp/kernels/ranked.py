"""Kernels of the inputs' ranks, which like a decision tree care only for the order of the values.

A rank runs from 0 to 1 over the training rows, straight between knots, and on towards -1/2 and
3/2 beyond them. Two categories are 1/2 apart, as the two values of a binary number are.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from occamgp.errors import InputError
from occamgp.kernels.base import Kernel
from occamgp.kernels.parametrised import Parametrised
from occamgp.parameters import Vector, modules_of

CATEGORY_STEP = 0.5
_KNOTS = 128


def _knots_of(column: Vector) -> Vector:
    """(2, _KNOTS) rising values and their mid-ranks, with the last repeated to fill up."""
    ordered = np.sort(column)
    values = np.unique(ordered)
    if len(values) > _KNOTS:
        values = np.unique(ordered[np.linspace(0, len(ordered) - 1, _KNOTS).round().astype(int)])
    below, through = (np.searchsorted(ordered, values, side) for side in ("left", "right"))
    found = np.array([values, (below + through) / (2 * len(ordered))])
    return found[:, np.arange(_KNOTS).clip(max=len(values) - 1)]


class Ranked(Parametrised):
    """It takes the ranks from the rows that it is first fitted to, and keeps them."""

    knots: Tensor  # (D, 2, K) values and their ranks
    is_category: Tensor  # (D,)

    def __init__(self, fixed: str | Iterable[str], per_input: str, **values: Any) -> None:
        super().__init__(fixed, [per_input], **values)
        self.register_buffer("knots", torch.zeros(0, 2, _KNOTS, dtype=torch.float64))
        self.register_buffer("is_category", torch.zeros(0, dtype=torch.float64))

    def rank_among(self, inputs: Tensor, categorical: NDArray[np.bool_]) -> None:
        self.knots = inputs.new_tensor(np.array(list(map(_knots_of, inputs.cpu().numpy().T))))
        self.is_category = inputs.new_tensor(categorical)

    def check_columns(self, columns: int) -> None:
        if len(self.knots) != columns:
            raise InputError(
                f"This {type(self).__name__} has the ranks of {len(self.knots)} inputs, not of "
                f"{columns}; it takes them in its first fit, so use a new one and fit it."
            )
        super().check_columns(columns)

    def ranks(self, a: Tensor) -> Tensor:
        """(..., D). A category keeps its code."""
        self.check_columns(a.shape[-1])
        values, ranks = self.knots[:, 0].contiguous(), self.knots[:, 1]
        x, low, high = a.reshape(-1, a.shape[-1]).T, values[:, :1], values[:, -1:]
        inside = torch.minimum(torch.maximum(x, low), high)
        right = torch.searchsorted(values, inside.detach().contiguous()).clamp(1, _KNOTS - 1)
        (x0, x1), (r0, r1) = (
            (each.gather(1, right - 1), each.gather(1, right)) for each in (values, ranks)
        )
        found = r0 + (r1 - r0) * (inside - x0) / (x1 - x0).clamp(min=1e-300)
        beyond = x - inside
        found = found + 0.5 * beyond / (beyond.abs() + high - low + 1e-300)
        return torch.where(self.is_category[:, None] > 0, x, found).T.reshape(a.shape)

    def steps(self, a: Tensor, b: Tensor) -> Tensor:
        """(..., D) by column, between ranks a and b that broadcast."""
        apart = (a - b).abs()
        return torch.where(self.is_category > 0, apart.clamp(max=CATEGORY_STEP), apart)

    def _distance(self, a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
        """(A, B) the weighted sum of the steps."""
        a, b, weights = self.ranks(a), self.ranks(b), weights.expand(a.shape[-1])
        numeric = weights * (1 - self.is_category)
        found = torch.cdist(a * numeric, b * numeric, p=1)
        for column in self.is_category.nonzero()[:, 0].tolist():
            differ = a[..., :, None, column] != b[..., None, :, column]
            found = found + differ * (CATEGORY_STEP * weights[column])
        return found


def has_ranks(kernel: Kernel) -> bool:
    return any(isinstance(part, Ranked) for part in modules_of(kernel))


class Trees(Ranked):
    """`variance * exp(-sum_d |rank(a_d) - rank(b_d)| / lengthscale_d)`: steps and interactions.

    It is the chance that two rows share a leaf of a random tree (Balog et al. 2016). Ranks run
    from 0 to 1 among the rows of its first fit, and two categories are 1/2 apart.

    Args:
        lengthscale: As a share of the rows, one per input or one for all.
        variance, fixed: As for `Stationary`.
    """

    def __init__(
        self,
        *,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        fixed: str | Iterable[str] = (),
    ) -> None:
        super().__init__(fixed, "lengthscale", lengthscale=lengthscale, variance=variance)

    @property
    def lengthscale(self) -> Vector:
        return self.value_of("lengthscale")

    @property
    def variance(self) -> float:
        return float(self.value_of("variance"))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        distance = self._distance(a, b, torch.exp(-self.log_of("lengthscale")))
        return torch.exp(self.log_of("variance") - distance)

    def diag(self, a: Tensor) -> Tensor:
        return self.log_of("variance").exp() * a.new_ones(a.shape[:-1])


class Effects(Ranked):
    """`sum_d variance_d (1 - |rank(a_d) - rank(b_d)|)`: a rough effect of each input by itself.

    For a number that is a random walk along its ranks, and for a category a random intercept.

    Args:
        variance: In the target's units, squared: one per input, or one for all.
        fixed: "variance", if fitting must not change it.
    """

    def __init__(
        self, *, variance: ArrayLike | None = None, fixed: str | Iterable[str] = ()
    ) -> None:
        super().__init__(fixed, "variance", variance=variance)

    @property
    def variance(self) -> Vector:
        return self.value_of("variance")

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        weights = self.log_of("variance").exp().expand(a.shape[-1])
        return weights.sum() - self._distance(a, b, weights)

    def diag(self, a: Tensor) -> Tensor:
        return self.log_of("variance").exp().expand(a.shape).sum(dim=-1)
