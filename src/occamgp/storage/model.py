"""A fitted regression model as one value: all that prediction and the summary need."""

from dataclasses import dataclass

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


@dataclass(frozen=True, kw_only=True, eq=False)
class Regression:
    """Attributes:
    rows: How many the fit was given, with or without targets.
    noise_columns: The file's columns, or the numbers, that gave each target's known noise.
    """

    layout: Layout
    targets: list[TargetModel]
    rows: int
    noise_columns: list[str]
