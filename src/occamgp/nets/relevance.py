"""A prior that lets the evidence choose what tasks share, and which units they need.

Task t's weights in a layer are W + D_t. A weight's prior variance is W's or D_t's own,
times the relevances of the two units that it joins (MacKay 1994). That is a Kronecker product, as
the curvature is. In the basis of the tasks' summed factors, each direction couples just W and the
D_t, so their joint posterior has a closed form.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamgp.nets.branches import as_matrix
from occamgp.nets.layers import wide

_MOST_MOVE = 0.7  # in a variance's logarithm
_START, _DEVIATION = 6.0, 2.0  # times the first weights' mean square; and D_t's over that
_SHAKING = 5e-4  # a square that the steps alone give a whitened weight, and that must not count


class Determined(NamedTuple):
    """Effective numbers of parameters.

    Attributes:
        parts: (1 + T,) of W and of each D_t.
        by_task: (T,) those that each task's targets pay for.
        outputs, inputs: (O,) and (I,) of all the parts, by line and by column.
    """

    parts: Tensor
    by_task: Tensor
    outputs: Tensor
    inputs: Tensor


class Level(nn.Module):
    """The tasks' layers at one depth. It trains weights in units of their prior's deviations.

    Attributes:
        white: (1 + T, O, I) W and each D_t.
        variances: (1 + T,) theirs.
        scales: (O, I) the roots of the relevances' products.
    """

    def __init__(self, layer: Any, tasks: int) -> None:
        super().__init__()
        matrix, self.biased = as_matrix(layer), layer.bias is not None
        start = _START * max(float(matrix.square().mean()), 0.1 / matrix.shape[1])
        self.variances = torch.tensor([start, *[_DEVIATION * start * (tasks > 1)] * tasks]).double()
        self.scales = torch.ones_like(matrix)
        self.white = nn.Parameter(torch.stack([matrix / start**0.5, *[0 * matrix] * tasks]))

    @property
    def _deviations(self) -> Tensor:
        return self.variances.sqrt().to(self.scales)[:, None, None] * self.scales

    def matrices(self) -> Tensor:
        """(T, O, I)."""
        parts = self._deviations * self.white
        return parts[0] + parts[1:]

    def columns(self, relevances: Tensor | None) -> Tensor:
        """(I,) from those of the units before it. A bias, or an input of the model, has 1."""
        size = self.scales.shape[1] - self.biased
        own = torch.ones(1).double() if relevances is None else relevances
        return nn.functional.pad(
            own.repeat_interleave(size // len(own)), (0, int(self.biased)), value=1.0
        )

    def by_unit(self, columns: Tensor, units: int) -> Tensor:
        """The sums that undo `columns`."""
        return columns[: len(columns) - self.biased].view(units, -1).sum(1)

    @torch.no_grad()
    def set_prior(self, variances: Tensor, outputs: Tensor, inputs: Tensor) -> None:
        """The weights stay as they are, unless their variance becomes 0."""
        before, self.variances = self._deviations, variances
        self.scales = torch.outer(outputs, inputs).sqrt().to(self.scales)
        self.white.mul_((before / self._deviations).nan_to_num(0.0, 0.0))

    def determined(
        self, factors: list[tuple[Tensor, Tensor]], outputs: Tensor, inputs: Tensor
    ) -> Determined:
        """From each task's Kronecker factors, and the relevances (O,) and (I,)."""

        def side(each: Any, relevances: Tensor) -> tuple[Tensor, Tensor]:
            scaled = torch.stack(each).cpu() * torch.outer(relevances, relevances).sqrt()
            basis = torch.linalg.eigh(scaled.sum(0)).eigenvectors
            return (basis * (scaled @ basis)).sum(1).clamp(min=0), basis.square()

        (left, by_line), (right, by_column) = map(
            side, zip(*factors, strict=True), (outputs, inputs)
        )
        shared, own = self.variances[0], self.variances[1:, None, None]
        curvatures = left[:, :, None] * right[:, None]
        passed = curvatures / (1 + own * curvatures)  # on to W, by each task
        of_shared = shared * passed / (1 + shared * passed.sum(0))
        of_own = own * passed * (1 - of_shared)
        each = of_shared.sum(0) + of_own.sum(0)
        parts = torch.cat([of_shared.sum()[None], of_own.sum((1, 2))])
        return Determined(
            parts, (of_shared + of_own).sum((1, 2)), by_line @ each.sum(1), by_column @ each.sum(0)
        )

    @property
    def squares(self) -> Tensor:
        """(1 + T, O, I)."""
        return wide(self.white.detach()).cpu().square()


def factors_for(squares: Tensor, determined: Tensor, counts: Tensor | int) -> Tensor:
    """MacKay's on some variances, from the sums of squares of so many whitened weights."""
    return (squares / (determined + _SHAKING * counts)).log().clamp(-_MOST_MOVE, _MOST_MOVE).exp()
