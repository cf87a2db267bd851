"""Each row's surprise given the rows before it. Their log densities sum to the evidence.

The rows (n,) are as the user gave them: `group` is each one's place among the model's merged rows.
"""

import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.leave_one_out import Errors
from occamgp.algebra.vecchia import in_turn
from occamgp.numerics import dense
from occamgp.runtime.threads import chunks


def exactly(model: FiniteGP, group: Tensor, y: Tensor, noise: Tensor, block: int = 512) -> Errors:
    """Conditions the function at the distinct inputs on a block of rows at a time.

    An input is dropped after its last row, so without repeats this is a Cholesky factorisation.
    """
    positions = torch.arange(len(group), device=group.device)
    last, order = positions.new_zeros(len(model)).scatter_reduce(0, group, positions, "amax").sort()
    places, points = order.argsort()[group], model.points[order]
    covariance, mean = model.tiles.block(points, points), torch.zeros_like(model.targets)
    found = Errors(torch.empty_like(y), torch.empty_like(y))
    for span in chunks(len(y), block):
        here, open_ = places[span], slice(int((last < span.stop).sum()), None)
        factor = dense.cholesky(covariance[here][:, here] + torch.diag(noise[span]))
        residuals = dense.solve_rows(factor, (y[span] - mean[here])[None])[0]
        found.residuals[span], found.deviations[span] = residuals, factor.diagonal()
        gain = dense.solve_rows(factor, covariance[open_, here])
        mean[open_] += gain @ residuals
        covariance[open_, open_].addmm_(gain, gain.T, alpha=-1)
    return found


def locally(model: FiniteGP, group: Tensor, y: Tensor, noise: Tensor, neighbours: int) -> Errors:
    """Given only the nearest earlier rows: the terms of Vecchia's approximation."""
    found = in_turn(model.tiles, model.points[group], noise, y, neighbours)
    return Errors.joined(map(Errors.of, found))
