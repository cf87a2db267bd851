"""Exact inference, with the hyperparameters trained on separate random blocks of the rows.

It is for kernels of ranks. Neighbours would hide from training what each input does by itself, and
so rough a function needs nearly as many inducing points as rows.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from occamgp.algebra import exact, shared_covariance
from occamgp.algebra.finite import FiniteGP
from occamgp.inference import costs
from occamgp.inference.candidate import Candidate
from occamgp.inference.exact import Exact
from occamgp.model.dataset import Dataset
from occamgp.numerics.optimise import Evaluation
from occamgp.policy import Policy
from occamgp.runtime.run import Run

Objective = Callable[[FiniteGP], Evaluation]


def blocks_of(rows: int, policy: Policy) -> list[slice]:
    rows = min(rows, policy.most_blocks * policy.block_rows)
    ends = np.linspace(0, rows, 1 + max(1, round(rows / policy.block_rows))).astype(int).tolist()
    return list(map(slice, ends, ends[1:]))


def on_blocks(data: Dataset, blocks: list[slice], targets: Tensor | None) -> Objective:
    """The sum of their exact evidences: a composite likelihood (Varin, Reid and Firth 2011)."""

    def one(model: FiniteGP, block: slice) -> Evaluation:
        if targets is None:
            found = exact.objective(model)
        else:
            found = shared_covariance.objective(model, targets[block], curvature=True)
        matrix = None if found.curvature is None else found.curvature()  # and frees the inverse
        return Evaluation(found.value, found.gradient, None if matrix is None else matrix.copy)

    def objective(model: FiniteGP) -> Evaluation:
        # A thread to a block wastes less than sharing each one does, so only an odd one is shared.
        def work(block: slice) -> Evaluation:
            return one(model.of(data.take(block)), block)

        odd = len(blocks) % 2
        found = [*map(work, blocks[:odd]), *model.tiles.run(work, blocks[odd:])]
        curvatures = [each.curvature() for each in found if each.curvature is not None]
        return Evaluation(
            sum(each.value for each in found),
            np.sum([each.gradient for each in found], axis=0),
            np.sum(curvatures, axis=0).copy if curvatures else None,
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
