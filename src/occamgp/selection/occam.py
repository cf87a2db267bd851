"""What a model's evidence must pay for its fitted values and its form (MacKay 2003, chapter 28)."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from occamgp.algebra import exact
from occamgp.algebra.finite import FiniteGP
from occamgp.inference import costs
from occamgp.inference.candidate import Candidate
from occamgp.kernels.base import Kernel, parts_of
from occamgp.kernels.patterns import Intercepts, Periodic
from occamgp.kernels.ranked import has_ranks
from occamgp.kernels.stationary import Stationary
from occamgp.kernels.temporal import has_time
from occamgp.kernels.text import NAME_OF
from occamgp.model.dataset import Dataset
from occamgp.model.priors import Hyperprior
from occamgp.numerics import dense
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector
from occamgp.policy import Policy

# The prior probability of each plain kernel. Most functions that people measure are smooth.
_SMOOTHNESS = {"se": 0.35, "matern52": 0.35, "matern32": 0.2, "matern12": 0.1}
NEGLIGIBLE = 7.0  # nats behind the best kernel by Laplace's guess, which may err by a few
_STEP = 1e-4  # of a finite difference


@dataclass(frozen=True, eq=False)
class Mode:
    """Laplace's approximation at a candidate, in those free parameters that have a prior.

    Attributes:
        active: Which of the free parameters those are.
        root: R, for a posterior covariance of R R'.
    """

    active: NDArray[np.bool_]
    prior: Hyperprior
    point: Vector
    low: Vector
    high: Vector
    root: Vector

    @classmethod
    def of(cls, candidate: Candidate) -> Self | None:
        if (prior := candidate.free_prior) is None or candidate.curvature is None:
            return None
        low, high = candidate.free_bounds
        active = (low < high) & np.isfinite(prior.spread)
        prior, curvature = prior.of_some(active), candidate.curvature[np.ix_(active, active)]
        scale = np.linalg.cholesky(prior.covariance())
        values, vectors = np.linalg.eigh(scale.T @ curvature @ scale)
        root = scale @ vectors / np.sqrt(values.clip(min=1.0))  # data can only narrow the prior
        return cls(active, prior, candidate.free_point[active], low[active], high[active], root)

    @cached_property
    def log_normaliser(self) -> float:
        """What makes a density of the prior's `log_ratio`."""
        volume = np.linalg.slogdet(2 * np.pi * self.prior.covariance())[1] / 2
        return -float(volume) - self.prior.log_mass(self.low, self.high)

    @property
    def log_occam_factor(self) -> float:
        volume = np.linalg.slogdet(math.sqrt(2 * np.pi) * self.root)[1]
        return float(self.prior.log_ratio(self.point) + self.log_normaliser + volume)


def measure_curvature(candidate: Candidate, data: Dataset, policy: Policy) -> None:
    """The average information, where the tiles give none and the optimiser has only guessed it."""
    model, prior, point = candidate.model(data), candidate.free_prior, candidate.point
    cheap = 2 * len(point) * costs.product(model) < policy.averaging_work
    if (
        prior is None
        or model.tiles.scores_per_row
        or not cheap
        or not math.isfinite(candidate.value)
    ):
        return
    factor = exact.factorise(model.tiles, model.points, model.noise)
    v = dense.cholesky_solve(factor, model.targets[:, None])
    moved = (FiniteGP(candidate.gp_at(point + step), data) for step in _STEP * np.eye(len(point)))
    changes = (torch.cat([each.multiply(v) for each in moved], dim=1) - model.multiply(v)) / _STEP
    information = 0.5 * (changes.T @ dense.cholesky_solve(factor, changes)).cpu().numpy()
    found = Evaluation(0.0, point, lambda: model.with_repeats(information))
    found = found if candidate.ties is None else candidate.ties.reduce_evaluation(found)
    if found.curvature is not None:
        candidate.curvature = found.curvature() + prior.precision()


def occam_penalty(candidate: Candidate, rows: int) -> float:
    """The nats by which the integrated evidence lies below that at the candidate.

    Without a prior or a curvature, it is half of log N for each parameter (Schwarz 1978).
    """
    if (mode := Mode.of(candidate)) is not None:
        return -mode.log_occam_factor
    low, high = candidate.free_bounds
    return 0.5 * math.log(rows) * int(np.sum(low < high))


def has_groups(kernel: Kernel) -> bool:
    return any(isinstance(part, Intercepts) for part in kernel.modules())


def log_prior_of(kernel: Kernel, inputs: int, policy: Policy) -> float:
    """Of the form that a search has given a kernel of so many `inputs`."""
    parts = list(parts_of(kernel, list(range(inputs))))
    if has_ranks(kernel) or has_time(kernel) or has_groups(kernel):
        return 0.0  # as likely as all the plain kernels together
    first = next((part for part, _ in parts if isinstance(part, Stationary)), None)
    # One effect for each input is one idea, and so is a second scale, a trend or each season.
    seasons = sum(isinstance(part, Periodic) for part, _ in parts)
    kinds = {(type(part), len(seen)) for part, seen in parts if not isinstance(part, Periodic)}
    ideas = seasons + max(len(kinds) - 1, len(parts) > 1 and not seasons)
    ideas += first is not None and bool(first.geometry.plane)
    smoothness = _SMOOTHNESS.get(NAME_OF.get(type(first), ""), 0.25)
    return math.log(smoothness) - math.log(policy.structure_odds) * ideas
