"""A fitted regression model as one value: all that prediction and the summary need."""

from dataclasses import dataclass, field

import torch

from occamgp.evidence import Evidence
from occamgp.gp.noise import NoiseForm
from occamgp.gp.posterior import Posterior
from occamgp.gp.warps import Warp
from occamgp.kernels import Kernel
from occamgp.parameters import Vector
from occamgp.tables.features import Features
from occamgp.tables.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Account:
    """How a fit went, for its summary.

    Attributes:
        tried: (kernel name, estimated evidence) of each candidate that was trained.
        jitter: Relative to the diagonal of the inducing points' covariance.
        tied: The inputs that share a lengthscale.
        coverage: The share of left-out rows inside their 95% interval, if it was measured.
        structure: The nats that the search's structure gained on a plain kernel, and its penalty.
        added_rows: How many rows have come since the hyperparameters were trained.
        climbed, brackets: As in `Budget`.
    """

    stop_reason: str
    tolerance: float
    path: str
    distinct_rows: int
    inducing: int
    neighbours: int
    cg_steps: int
    jitter: float
    noise_floor: float
    tried: list[tuple[str, float]]
    tied: list[int]
    coverage: float | None
    warnings: list[str]
    structure: tuple[float, float] | None = None
    added_rows: int = 0
    climbed: list[tuple[float, float]] = field(default_factory=list)
    brackets: list[tuple[float, float, float]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, eq=False)
class Noise:
    """Attributes:
    variance, shape: The parameters of `form`.
    known: Whether the user gave the variances.
    per_row: (N,) the variance of each row given to the fit, where one number will not do; NaN
        where the row lacked this target.
    """

    variance: float
    shape: Vector
    form: NoiseForm
    known: bool
    per_row: Vector | None

    def at(self, features: Vector) -> Vector:
        """(n,) the variances of rows with these noise features (n, Q)."""
        return self.form.levels(torch.from_numpy(features), self.variance, self.shape)[0].numpy()


@dataclass(frozen=True, kw_only=True, eq=False)
class TargetModel:
    """One target's GP, in the user's units or, with a warp, in the warped ones."""

    name: str
    features: Features
    kernel: Kernel
    noise: Noise
    mean: float
    warp: Warp | None
    posterior: Posterior
    evidence: Evidence
    account: Account


@dataclass(frozen=True, eq=False)
class Training:
    """The rows as they were given: inputs (N, D) and targets (N, T), NaN where missing."""

    encoded: Vector
    targets: Vector


@dataclass(frozen=True, kw_only=True, eq=False)
class Regression:
    """Attributes:
    rows: How many the fit was given, with or without targets.
    noise_columns: The file's columns, or the numbers, that gave each target's known noise.
    training: None for a model from a file of format 1.
    """

    layout: Layout
    targets: list[TargetModel]
    rows: int
    noise_columns: list[str]
    training: Training | None
