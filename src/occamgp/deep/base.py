"""What the layers share. In a stack, a batch has a first axis for its paths: (S or 1, n, ...)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.deep.draws import Draws
from occamgp.errors import InputError

_LEAST_VARIANCE = 1e-20  # the square root has no slope at 0


def whole(name: str, value: Any) -> int:
    return checks.count(name, str(value) if isinstance(value, bool) else value, least=1)


class Marginals(NamedTuple):
    """Of a layer's outputs (S, n, C), given its inputs.

    Attributes:
        divergence: Of its posterior from its prior; one number, or one for each path.
        features: (S, n, M) what a natural-gradient step needs, if the layer takes any.
    """

    mean: Tensor
    variance: Tensor
    divergence: Tensor
    features: Tensor | None = None


class Cost(NamedTuple):
    """A training step's operations for each row and `besides`, and the numbers held for a row."""

    per_row: float
    besides: float
    held: float


def sampled(mean: Tensor, variance: Tensor, draws: Draws) -> Tensor:
    return mean + variance.clamp(min=_LEAST_VARIANCE).sqrt() * draws.for_rows(mean)


class StochasticLayer(nn.Module):
    """A random function with a variational posterior. Calling it on a batch gives one draw."""

    outputs: int
    input_shape: tuple[int, ...]  # the shape of one input; -1 where any size will do
    carried_rows = 0  # leading rows that are global inducing points
    is_last = False
    learning_rate = 0.05  # Adam's
    # Of the targets' variance. With little noise, the first gradients blind Adam for long.
    first_noise = 0.3

    def marginals(self, x: Tensor) -> Marginals:
        """Of the rows that are not carried."""
        raise NotImplementedError

    def propagate(self, x: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """A draw of the outputs, and the divergence."""
        found = self.marginals(x)
        return sampled(found.mean, found.variance, draws), found.divergence

    def initialise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Suit the layer to typical inputs (n, ...), and return typical outputs."""
        raise NotImplementedError

    def become_last(self) -> None:
        self.is_last = True

    def aim(self, targets: Tensor, precision: float, spread: float) -> None:
        """As the last layer: start near `targets` (n, C), from a prior that has this spread."""

    def cost(self, shape: torch.Size) -> Cost:
        """For inputs of this shape."""
        raise NotImplementedError

    def checked(self, x: Tensor) -> Tensor:
        shape, takes = tuple(x.shape[2:]), self.input_shape
        if len(shape) != len(takes) or any(t not in (-1, s) for t, s in zip(takes, shape)):  # noqa: B905
            wanted = ", ".join("any" if each < 0 else str(each) for each in takes)
            given = ", ".join(map(str, shape))
            raise InputError(
                f"{self!r} takes batches of shape (n, {wanted}), but is given "
                f"(n, {given}); correct its arguments or the layer before it."
            )
        return x.double()

    def forward(self, x: Tensor) -> Tensor:
        if self.carried_rows:
            raise InputError(f"{self!r} needs global inducing points; put it in a deep.Stack.")
        drawn, _ = self.propagate(self.checked(x[None]), Draws(1))
        return drawn[0].to(x.dtype if x.is_floating_point() else torch.float64)
