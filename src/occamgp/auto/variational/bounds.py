"""A variational bound as one object that can be climbed on a batch and concluded on all rows."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from occamgp.auto import costs
from occamgp.auto.candidate import Candidate
from occamgp.auto.methods.base import Settings
from occamgp.auto.variational.batches import FEWEST_ROWS, Batch, with_extremes_early
from occamgp.errors import NumericalError
from occamgp.evidence import Evidence
from occamgp.gp import bounds
from occamgp.gp.data import Data
from occamgp.gp.inducing import LowRank, select_points
from occamgp.gp.observed import GaussianRows, Observed, Sites
from occamgp.gp.posterior import Posterior, marginals
from occamgp.kernels import Kernel
from occamgp.optimise import Optimum
from occamgp.parameters import Vector
from occamgp.tiles import tiles_for

SVGP, INVERSE_FREE = "svgp", "inverse_free"
_CHEAP_CURVATURE = 128  # inducing points

Observe = Callable[[Candidate, Data, Vector], Observed]


def gaussian_rows(candidate: Candidate, data: Data, point: Vector) -> Observed:
    return GaussianRows(candidate.model(data, point))


@dataclass(frozen=True, eq=False)
class Outcome:
    """A bound on all the rows, and the posterior that gives it.

    Attributes:
        value: The bound as training sees it.
        slack: The nats lost to the variance that the inducing points leave; infinite if unknown.
        converged: Whether q(u) did.
    """

    value: float
    evidence: Evidence
    posteriors: list[Posterior]
    jitter: float
    slack: float
    converged: bool = True


class Bound(ABC):
    """Of `data`, whose targets are the numbers of `classes` or not.

    Attributes:
        allowed: The nats that are not worth having.
        climbs_q: Whether climbing also finds the posterior, and so is needed at fixed values too.
    """

    climbs_q = False

    def __init__(
        self,
        data: Data,
        settings: Settings,
        observe: Observe = gaussian_rows,
        *,
        functions: int = 1,
        classes: bool = False,
    ) -> None:
        self.data, self.budget, self.observe = with_extremes_early(data), settings.budget, observe
        self.functions, self.classes = functions, classes
        self.allowed, self.gain = settings.allowed(data), settings.gain(data)
        self.gain *= min(1.0, max(0.2, len(data) / FEWEST_ROWS))  # on few rows, steps come cheap
        if classes:  # where one class is rare, there is little to gain in all
            shares = torch.bincount(data.targets.long()) / len(data)
            share = min(1.0, -2 * float(shares @ shares.log()))
            self.allowed, self.gain = share * self.allowed, max(0.004, share * self.gain)

    def select(self, candidate: Candidate, count: int, rows: int) -> Tensor:
        """Up to `count` inducing points among the first `rows`."""
        self.budget.spend(self._unit(candidate, count, rows))
        return select_points(
            self.observe(candidate, self.data.sample(rows), candidate.point), count
        )

    def _unit(self, candidate: Candidate, count: int, rows: int) -> float:
        return costs.whitening(
            tiles_for(candidate.kernel, self.data.centre), self.data, rows, count
        )

    @abstractmethod
    def costs(self, candidate: Candidate, count: int, rows: int) -> tuple[float, float]:
        """The usual work of a climb on these `rows`, and of a conclusion."""

    @abstractmethod
    def climb(self, candidate: Candidate, batch: Batch, **options: Any) -> Optimum | None:
        """As `Candidate.ascend`."""

    def value(self, candidate: Candidate, batch: Batch) -> float:
        """Where a climb would start; minus infinity if it could not."""
        found = self.climb(replace(candidate), batch, stage="trying starts", gain=self.gain, most=1)
        return -math.inf if found is None else found.value

    @abstractmethod
    def conclude(self, candidate: Candidate, inducing: Tensor) -> Outcome: ...


class Collapsed(Bound):
    """SVGP with Gaussian noise: one natural-gradient step is exact, which gives Titsias's bound."""

    def costs(self, candidate: Candidate, count: int, rows: int) -> tuple[float, float]:
        return 12 * self._unit(candidate, count, rows), self._unit(candidate, count, len(self.data))

    def climb(self, candidate: Candidate, batch: Batch, **options: Any) -> Optimum | None:
        objective = partial(bounds.svgp_objective, rows=batch.inducing)
        # With many points the curvature costs a third of a step; BFGS updates then do as well.
        options["curvatures"] = math.inf if len(batch.inducing) <= _CHEAP_CURVATURE else 1
        cost = 2 * self._unit(candidate, len(batch.inducing), len(batch.data))
        return candidate.climb(batch.data, objective, self.budget, cost=cost, **options)

    def value(self, candidate: Candidate, batch: Batch) -> float:
        self.budget.spend(self._unit(candidate, len(batch.inducing), len(batch.data)))
        model = candidate.model(batch.data)
        try:
            low_rank = LowRank(model, batch.inducing)
        except NumericalError:
            return -math.inf
        return model.evidence(
            low_rank.quadratic(model.targets), low_rank.logdet_above(per_point=False)
        )

    def conclude(self, candidate: Candidate, inducing: Tensor) -> Outcome:
        self.budget.spend(self._unit(candidate, len(inducing), len(self.data)))
        model = candidate.model(self.data)
        low_rank = LowRank(model, inducing, model.targets[:, None])
        weights, residuals, quadratic = low_rank.fitted()
        value = model.evidence(quadratic, low_rank.logdet_above(per_point=False))
        evidence = Evidence(lower=value, elbo=value, elbo_stderr=0.0, method=SVGP)
        return Outcome(
            value=value,
            evidence=model.with_rounding(evidence, residuals[:, 0] / model.noise),
            posteriors=[low_rank.posterior(weights[:, 0].contiguous())],
            jitter=low_rank.jitter,
            slack=0.5 * float(low_rank.excess.sum()),
        )


@dataclass(frozen=True, eq=False)
class Remembered:
    """A posterior from which the next can start, on any rows."""

    kernel: Kernel
    offsets: Tensor
    posteriors: list[Posterior]

    @classmethod
    def of(cls, observed: Observed, posteriors: list[Posterior]) -> "Remembered":
        return cls(copy.deepcopy(observed.tiles.kernel), observed.offsets, posteriors)

    def marginals(self, data: Data) -> tuple[Tensor, Tensor]:
        tiles = tiles_for(self.kernel, data.centre)
        mean, variance = marginals(self.posteriors, tiles, tiles.points(data.inputs))
        return mean + self.offsets, variance

    def sites(self, observed: Observed) -> Sites:
        return observed.sites_at(*self.marginals(observed.data))
