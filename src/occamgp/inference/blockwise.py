"""Exact inference, with the hyperparameters trained on separate random blocks of the rows.

It is for kernels of ranks. Neighbours would hide from training what each input does by itself, and
so rough a function needs nearly as many inducing points as rows.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import exact, shared_covariance
from occamgp.algebra.finite import FiniteGP
from occamgp.inference import costs
from occamgp.inference.candidate import Candidate
from occamgp.inference.exact import Exact
from occamgp.model.dataset import Dataset
from occamgp.numerics.optimise import Evaluation
from occamgp.policy import Policy
from occamgp.runtime import ranks
from occamgp.runtime.run import Run

Objective = Callable[[FiniteGP], Evaluation]


def blocks_of(rows: int, policy: Policy) -> list[slice]:
    rows = min(rows, policy.most_blocks * policy.block_rows)
    ends = np.linspace(0, rows, 1 + max(1, round(rows / policy.block_rows))).astype(int).tolist()
    return list(map(slice, ends, ends[1:]))


def on_blocks(data: Dataset, blocks: list[slice], targets: Tensor | None) -> Objective:
    """The sum of their exact evidences: a composite likelihood (Varin, Reid and Firth 2011)."""

    def objective(model: FiniteGP) -> Evaluation:
        def work(block: slice) -> list[Tensor]:
            part = model.of(data.take(block))
            if targets is None:
                found = exact.objective(part)
            else:
                found = shared_covariance.objective(part, targets[block], curvature=True)
            matrix = math.nan if found.curvature is None else found.curvature()
            return [torch.as_tensor(np.array(x)) for x in (found.value, found.gradient, matrix)]

        size = len(model.gp.theta)
        sums = [torch.zeros(shape, dtype=torch.float64) for shape in ((), size, (size, size))]
        with ranks.divided(*sums) as mine:
            # A thread to a block wastes less than sharing each does, so only an odd one is shared.
            odd = len(own := blocks[mine]) % 2
            for parts in [*map(work, own[:odd]), *model.tiles.run(work, own[odd:])]:
                for total, part in zip(sums, parts, strict=True):
                    total += part
        value, gradient, curvature = (each.numpy() for each in sums)
        return Evaluation(
            float(value), gradient, None if np.isnan(curvature).all() else curvature.copy
        )

    return objective


class Blockwise(Exact):
    """`targets` (N, R), if given, share the covariance and take the place of the data's own."""

    def __init__(self, data: Dataset, run: Run, targets: Tensor | None = None) -> None:
        super().__init__(data, run)
        self._targets, self.converged = targets, False

    def optimise_on(self, candidate: Candidate, blocks: list[slice], most: int) -> None:
        data = self.data.sample(blocks[-1].stop)
        cost = 3 * len(blocks) * costs.cholesky(candidate.model(data.take(blocks[0])))
        objective = on_blocks(data, blocks, self._targets)
        found = candidate.optimise(
            data,
            objective,
            self.budget,
            stage="optimising a kernel of ranks",
            cost=cost,
            gain=max(0.2, 0.5 * len(data) / self.policy.block_rows),
            most=most,
        )
        self.converged = found is not None and found.converged
        self.cut_short = found is None or (not found.converged and found.evaluations < most)

    def optimise(self, candidate: Candidate) -> None:
        blocks = blocks_of(len(self.data), self.policy)
        if len(blocks) > 1 and candidate.curvature is None:  # it is still far from the optimum
            self.optimise_on(candidate, blocks[:1], 2 * self.policy.glance)
        self.optimise_on(candidate, blocks, 40 if len(blocks) == 1 else self.policy.glance)
