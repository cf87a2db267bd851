"""The collapsed bound of a table that is read a block at a time, and never held.

Each rank reads its own blocks, so only sums of size M^2 pass between them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP, widened
from occamgp.algebra.posterior import InducingPosterior
from occamgp.algebra.projection import Projection
from occamgp.algebra.whitened import Whitened, inner_factor, no_gradient
from occamgp.evidence import Evidence
from occamgp.model.dataset import Dataset
from occamgp.numerics import dense
from occamgp.numerics.optimise import Evaluation
from occamgp.runtime import ranks

_LEGS = 8  # the most in a pass; a leg runs from one sum over the ranks to the next


class RowBlocks(Protocol):
    """Rows in numbered blocks. A block is None if none of its rows has a target."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Dataset | None: ...


# Runs a pass's leg from some block, which adds to the totals and gives the block after its last.
# It may instead take both from a record.
Leg = Callable[[str, int, list[Tensor], Callable[[], int]], int]


@dataclass(frozen=True)
class Sums:
    """Over rows: the evidence's constant part, log noise, excess, and log(1 + excess)."""

    constant: float
    log_noise: float
    excess: float
    log_excess: float


class Streamed:
    """Through `inducing` inputs (M, D), at the hyperparameters of `like`, a model of any rows.

    A leg has at least `leg_blocks` for each rank.
    """

    def __init__(
        self,
        blocks: RowBlocks,
        like: FiniteGP,
        inducing: Tensor,
        leg_blocks: int,
        leg: Leg = lambda *each: each[-1](),
    ) -> None:
        self._blocks, self._like, self._inducing, self._leg = blocks, like, inducing, leg
        self._leg_blocks = leg_blocks
        points, size = like.tiles.points(inducing), len(inducing)
        self._projection = Projection(like.tiles, points, points)
        self.jitter = self._projection.jitter

        def work(rows: Whitened) -> Iterator[Tensor]:
            model = rows.model
            statistics, excess = rows.statistics(model.targets[:, None])
            yield statistics
            sums = [float(each.sum()) for each in (model.noise.log(), excess, excess.log1p())]
            yield excess.new_tensor([model.evidence(0.0, 0.0), *sums])

        totals = [inducing.new_zeros(size + 1, size), inducing.new_zeros(4)]
        statistics, sums = self._pass("summing", work, totals)
        self.sums, self._gram = Sums(*sums.tolist()), dense.mirrored(statistics[:size])
        self._inner_factor = inner_factor(self._gram)
        self._coefficients = dense.cholesky_solve(self._inner_factor, statistics[size:].T)

    def _whitened(self, model: FiniteGP) -> Whitened:
        scale = model.noise.rsqrt()[:, None]
        return Whitened(model, self._projection.of_others(model.points, scale), scale)

    def _pass(
        self, name: str, work: Callable[[Whitened], Iterator[Tensor]], totals: list[Tensor]
    ) -> list[Tensor]:
        size, start = len(self._blocks), 0

        def add() -> int:
            stop = min(size, start + max(self._leg_blocks * ranks.count(), size // _LEGS + 1))
            with ranks.divided(*(own := list(map(torch.zeros_like, totals)))) as mine:
                for data in filter(None, map(self._blocks.__getitem__, range(start, stop)[mine])):
                    shares = work(self._whitened(self._like.of(data)))
                    for total, share in zip(own, shares, strict=True):
                        total += share
            for total, share in zip(totals, own, strict=True):
                total += share
            return stop

        while start < size:
            start = self._leg(name, start, totals, add)
        return totals

    @property
    def _logdet(self) -> float:
        """Of Qh."""
        return self.sums.log_noise + dense.log_determinant(self._inner_factor)

    def _bound(self, misfit: float, *, per_point: bool) -> float:
        terms = misfit + float(self._coefficients.square().sum()) + self._logdet
        excess = self.sums.log_excess if per_point else self.sums.excess
        return self.sums.constant - 0.5 * (terms + excess)

    def objective(self) -> Evaluation:
        """As `bounds.sgpr_objective`, by a second pass."""
        whole = Whitened(self._like, self._projection, self._like.noise.rsqrt()[:, None])
        coefficients = self._coefficients[:, 0]
        inverse = whole.inverse(self._inner_factor)

        def work(rows: Whitened) -> Iterator[Tensor]:
            found = rows.slopes(rows.model.targets, coefficients, inverse, per_point=True)
            yield from (found.gradient, found.damped, found.misfit.square().sum(0, keepdim=True))
            yield torch.from_numpy(rows.model.evidence_gradient(0 * found.gradient.numpy()))

        slopes = no_gradient(self._like, len(inverse), per_point=True)
        totals = [slopes.gradient, slopes.damped, inverse.new_zeros(1), slopes.gradient.clone()]
        *_, misfit, of_repeats = self._pass("differentiating", work, totals)
        gradient = whole.completed(slopes, self._gram, coefficients, inverse)
        value = self._bound(float(misfit), per_point=True)
        return Evaluation(value, of_repeats.numpy() - 0.5 * gradient)

    def infer(self, rows: int, *, per_point: bool) -> tuple[Evidence, InducingPosterior]:
        """Of all the `rows`. A second pass sums the squared residuals, which cannot cancel."""
        weights = self._projection.unwhitened(self._coefficients)

        def work(rows: Whitened) -> Iterator[Tensor]:
            residuals, misfit = rows.residuals(rows.model.targets[:, None], weights)
            rounding = rows.model.rounding(residuals[:, 0] / rows.model.noise)
            yield weights.new_tensor([misfit, rounding])

        misfit, rounding = self._pass("checking", work, [weights.new_zeros(2)])[0].tolist()
        lower = self._bound(misfit, per_point=per_point)
        # K - Q is at most sum(excess) S, so Kh is at most 1 + sum(excess) times Qh.
        quadratic = (misfit + float(self._coefficients.square().sum())) / (1 + self.sums.excess)
        upper = self.sums.constant - 0.5 * (quadratic + self._logdet) if per_point else math.inf
        posterior = InducingPosterior(
            centre=self._like.data.centre,
            inducing=self._inducing,
            inputs=self._inducing,
            weights=weights[:, 0].contiguous(),
            factor=self._projection.factor,
            inner_factor=self._inner_factor,
        )
        return widened(Evidence(lower=lower, upper=upper), rounding, rows), posterior
