"""Training rows, and a GP regression model of them at one setting of the hyperparameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from occamgp.evidence import Evidence
from occamgp.kernels import Kernel
from occamgp.parameters import Vector
from occamgp.tiles import tiles_for


@dataclass(frozen=True)
class Data:
    """Distinct inputs in random order. Rows with equal inputs are merged, which is exact.

    Attributes:
        inputs: (N, D).
        targets: (N,) the mean target at each input.
        counts: (N,) how many rows each stands for; its noise variance is divided by this.
        centre: (D,) a point amid the inputs.
        rows: The number of rows before merging.
        scatter: The sum of squares of the targets about their own input's mean.
    """

    inputs: Tensor
    targets: Tensor
    counts: Tensor
    centre: Tensor
    rows: int
    scatter: float

    def __len__(self) -> int:
        return len(self.inputs)


def merge_rows(inputs: Vector, targets: Vector, seed: int, device: torch.device) -> Data:
    """Merge and shuffle. The result does not depend on the order of the rows given."""
    order = np.lexsort([targets, *inputs.T[::-1]])
    inputs, targets = inputs[order], targets[order]
    is_first = np.append(True, (inputs[1:] != inputs[:-1]).any(axis=1))
    group = np.cumsum(is_first) - 1
    counts = np.bincount(group).astype(np.float64)
    means = np.bincount(group, weights=targets) / counts
    shuffle = np.random.default_rng(seed).permutation(len(counts))
    distinct = inputs[is_first]
    return Data(
        inputs=torch.from_numpy(distinct[shuffle]).to(device).contiguous(),
        targets=torch.from_numpy(means[shuffle]).to(device),
        counts=torch.from_numpy(counts[shuffle]).to(device),
        centre=torch.from_numpy(np.median(distinct, axis=0)).to(device),
        rows=len(targets),
        scatter=float(np.sum((targets - means[group]) ** 2)),
    )


class Model:
    """Data, kernel and noise variance, ready for algebra. Valid until the kernel changes."""

    def __init__(self, data: Data, kernel: Kernel, noise_variance: float) -> None:
        self.data = data
        self.noise_variance = noise_variance
        self.tiles = tiles_for(kernel, data.centre)
        self.points = self.tiles.points(data.inputs)
        self.targets = data.targets
        self.noise = noise_variance / data.counts

    def __len__(self) -> int:
        return len(self.points)

    def multiply(self, right: Tensor) -> Tensor:
        """Kh @ right, for right (N, R)."""
        return self.tiles.product(self.points, right).addcmul_(self.noise[:, None], right)

    def derivatives(
        self, u: Tensor, v: Tensor, invert: Callable[[Tensor], Tensor]
    ) -> tuple[Vector, Callable[[], Vector] | None]:
        """The gradient of u'Kh v, and the evidence's curvature if v is Kh^-1 y.

        Parameters are the kernel's and, last, the log noise variance. The curvature is the average
        information (dKh v)' Kh^-1 (dKh v) / 2 of Gilmour et al. (1995); `invert` stands in for
        Kh^-1. It is None where the tiles cannot give it cheaply.
        """
        by_kernel, products = self.tiles.product_derivatives(self.points, u, v)
        gradient = np.append(by_kernel, float((u * self.noise) @ v))
        if products is None:
            return gradient, None

        def information() -> Vector:
            changes = torch.cat([products, (self.noise * v)[:, None]], dim=1)
            matrix = (changes.T @ invert(changes)).numpy()
            return self.with_repeats(0.25 * (matrix + matrix.T))

        return gradient, information

    def with_repeats(self, information: Vector) -> Vector:
        """Add what the merged rows' scatter says about the noise to a curvature."""
        information[-1, -1] += 0.5 * self.data.scatter / self.noise_variance
        return information

    def evidence(self, quadratic: float, logdet: float) -> float:
        """The evidence of all the rows, from the two terms for the merged ones."""
        data = self.data
        repeats = (data.rows - len(data)) * math.log(self.noise_variance)
        repeats += float(data.counts.log().sum()) + data.scatter / self.noise_variance
        return -0.5 * (data.rows * math.log(2 * math.pi) + quadratic + logdet + repeats)

    def with_rounding(self, evidence: Evidence, weights: Tensor) -> Evidence:
        """Widen the bounds where rounding may exceed the 1e-6 (|evidence| + N) that they state.

        K's entries are rounded in proportion to the prior variance. To first order that moves
        logdet through Kh^-1 <= S^-1, and the quadratic term through `weights`, its Kh^-1 y. It
        matters once the prior variance passes about 1e10 times the noise.
        """
        sensitivity = 1 / self.noise + 2 * weights.square()
        rounding = 2.0**-52 * float(self.tiles.diag(self.points) @ sensitivity)
        extra = max(0.0, rounding - 1e-6 * (abs(evidence.lower) + self.data.rows))
        return replace(evidence, lower=evidence.lower - extra, upper=evidence.upper + extra)

    def evidence_gradient(self, of_terms: Vector) -> Vector:
        """The gradient of `evidence`, from that of quadratic + logdet."""
        gradient = -0.5 * of_terms
        data = self.data
        gradient[-1] -= 0.5 * (data.rows - len(data) - data.scatter / self.noise_variance)
        return gradient
