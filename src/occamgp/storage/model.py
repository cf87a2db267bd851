"""A fitted model as one value: all that prediction and the summary need."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp.auto.variational.latent import Latent
from occamgp.evidence import Evidence
from occamgp.gp.noise import NoiseForm
from occamgp.gp.one_hot import Coded
from occamgp.gp.posterior import Posterior
from occamgp.gp.warps import LogWarp, Warp
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.counts import Poisson
from occamgp.likelihoods.student import StudentT
from occamgp.parameters import Vector
from occamgp.tables.features import Features
from occamgp.tables.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Account:
    """How a fit went, for its summary.

    Attributes:
        tried: (kernel name, estimated evidence) of each candidate that was trained.
        jitter: Relative to the diagonal of the inducing points' covariance.
        distinct_rows: How many were left after merging; 0 under a likelihood, where none merge.
        tied: The inputs that share a lengthscale.
        coverage: The share of left-out rows inside their 95% interval, if it was measured.
        structure: The nats that the search's structure gained on a plain kernel, and its penalty.
        added_rows: How many rows have come since the hyperparameters were trained.
        sampled_rows: Of a streamed table, how many the kernel and the sizes were chosen on.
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
    sampled_rows: int = 0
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
class Target:
    """What the model of any target has. `likelihood` is None for Gaussian noise."""

    name: str
    features: Features
    kernel: Kernel
    evidence: Evidence
    account: Account
    likelihood: Likelihood | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class TargetModel(Target):
    """One target's GP, in the user's units or, with a `link`, in the linked ones.

    Beside a likelihood, `noise` is zero.
    """

    noise: Noise
    mean: float
    warp: Warp | None
    posterior: Posterior

    @property
    def link(self) -> Warp | None:
        """From the function that users see to the GP."""
        return LogWarp() if isinstance(self.likelihood, Poisson) else self.warp

    @property
    def noise_variance(self) -> float:
        """NaN for a likelihood that has no such number."""
        return self.noise.variance if self.likelihood is None else self.likelihood._noise_variance

    @property
    def has_own_likelihood(self) -> bool:
        """With one, nothing is known of how the function relates to the targets."""
        return not isinstance(self.likelihood, Poisson | StudentT | None)

    @property
    def latent(self) -> Latent:
        assert self.likelihood is not None
        return Latent([self.posterior], np.array([self.mean]), self.likelihood)


@dataclass(frozen=True, kw_only=True, eq=False)
class ClassModel(Target):
    """It has a likelihood and the `posteriors` of its functions, or else it is `coded`.

    Attributes:
        classes, counts: (C,) the labels, and how many training rows had each.
        offsets: The prior mean of each function or code.
        left_out: (n, C) the probabilities for some training rows, each from the other rows.
        left_out_labels: (n,) those rows' places in `classes`.
        power: By which the probabilities are `sharpened`.
    """

    classes: NDArray[Any]
    counts: NDArray[np.intp]
    offsets: Vector
    posteriors: list[Posterior]
    coded: Coded | None
    left_out: Vector
    left_out_labels: NDArray[np.intp]
    power: float = 1.0

    @property
    def inputs(self) -> Tensor:
        return self.posteriors[0].inputs if self.coded is None else self.coded.inputs

    @property
    def left_out_scores(self) -> tuple[float, float]:
        """The accuracy and the log loss."""
        labels = self.left_out_labels
        given = self.left_out[np.arange(len(labels)), labels].clip(min=1e-300)
        return float(np.mean(self.left_out.argmax(axis=1) == labels)), float(-np.log(given).mean())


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
    training: None for a streamed table, and for a model from a file of format 1.
    """

    layout: Layout
    targets: list[TargetModel]
    rows: int
    noise_columns: list[str]
    training: Training | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Classification:
    """As `Regression`, with one target. `training` is a sample of the rows, for the report."""

    layout: Layout
    targets: list[ClassModel]
    rows: int
    training: Training


AnyModel = Regression | Classification
