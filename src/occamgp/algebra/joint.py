"""A preconditioner from neighbours and inducing points together: P = (U'U)^-1 + Q.

Neighbours miss the broad directions of a smooth function, which are those that Q holds. P counts
some variance twice, and so bounds nothing; but it steers CG as well as neighbours that are
conditioned on the inducing points do, at a fraction of their cost.
"""

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.projection import Projection, spans_of
from occamgp.algebra.vecchia import VecchiaFactor
from occamgp.algebra.whitened import inner_factor
from occamgp.numerics import dense
from occamgp.runtime.threads import run


class JointPreconditioner:
    """The `projection` is unscaled. By Woodbury's identity P^-1 = U'U - G G'."""

    unit_diagonal = False

    def __init__(self, factor: VecchiaFactor, projection: Projection) -> None:
        self._factor = factor
        self._whitened = whitened = torch.cat(list(projection.map(lambda _, chunk: chunk)))
        steered, self._spans = factor.precondition(whitened), spans_of(len(whitened))
        inner = inner_factor(self._inner(whitened, steered))
        self.logdet = factor.logdet + dense.log_determinant(inner)
        self._basis = dense.solve_rows(inner, steered)

    def _inner(self, left: Tensor, right: Tensor) -> Tensor:
        """left' right."""
        shares = run(lambda rows: dense.matmul(left[rows].T, right[rows]), self._spans)
        return sum(shares, left.new_zeros(left.shape[1], right.shape[1]))

    def precondition(self, right: Tensor) -> Tensor:
        inner = self._inner(self._basis, right)
        broad = run(lambda rows: dense.matmul(self._basis[rows], inner), self._spans)
        return self._factor.precondition(right) - torch.cat(list(broad))

    def probes(self, generator: np.random.Generator, count: int) -> Tensor:
        signs = generator.choice([-1.0, 1.0], size=(self._whitened.shape[1], count))
        broad = dense.matmul(self._whitened, self._whitened.new_tensor(signs))
        return self._factor.probes(generator, count) + broad
