"""One target's fitted GP, as a value."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occamgp.algebra.posterior import Component, Posterior, ScalarPosterior
from occamgp.evidence import Evidence
from occamgp.likelihoods.warps import LogitWarp, LogWarp, Warp
from occamgp.model.gp import GP
from occamgp.parameters import Vector
from occamgp.selection.observation import price_of
from occamgp.tables.features import Features


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    """How a fit went, for its summary.

    Attributes:
        tried: (kernel name, estimated evidence) of each candidate that was trained.
        jitter: Relative to the diagonal of the inducing points' covariance.
        distinct_rows: How many were left after merging; 0 under a likelihood, where none merge.
        tied: The inputs that share a lengthscale.
        coverage: The share of left-out rows inside their 95% interval, if it was measured.
        structure: The nats that the search's structure gained on a plain kernel, and its penalty.
        kernels: Where the kernel was searched for, each one's name and posterior probability.
        unresolved: The variance of the kernel's terms that are shorter than the rows' spacing.
        blocks: On a map, how many blocks were left out in turn, the RMSE and the coverage that
            gave, and the RMSE of single rows.
        added_rows: How many rows have come since the hyperparameters were trained.
        sampled_rows: Of a streamed table, how many the kernel and the sizes were chosen on.
        trace, brackets: As in `Budget`.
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
    kernels: list[tuple[str, float]] = field(default_factory=list)
    unresolved: float = 0.0
    blocks: list[float] | None = None
    added_rows: int = 0
    sampled_rows: int = 0
    trace: list[tuple[float, float]] = field(default_factory=list)
    brackets: list[tuple[float, float, float]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, eq=False)
class Classes:
    """Attributes:
    labels, counts: (C,) the classes, and how many training rows had each.
    left_out: (n, C) the probabilities for some training rows, each from the other rows.
    left_out_labels: (n,) those rows' places in `labels`.
    """

    labels: NDArray[Any]
    counts: NDArray[np.intp]
    left_out: Vector
    left_out_labels: NDArray[np.intp]

    @property
    def left_out_scores(self) -> tuple[float, float]:
        """The accuracy and the log loss."""
        labels = self.left_out_labels
        given = self.left_out[np.arange(len(labels)), labels].clip(min=1e-300)
        return float(np.mean(self.left_out.argmax(axis=1) == labels)), float(-np.log(given).mean())


@dataclass(frozen=True, kw_only=True, eq=False)
class TargetModel:
    """A GP of the `features`, in the user's units or, with a `link`, in the linked ones.

    Attributes:
        gp, posterior, evidence: At the mode.
        components: The mixture that predicts; empty where the mode does.
        integrated: The evidence with the hyperparameters integrated out, if they have priors.
        copies: (K, 2) each training row that was left out as a copy, and the row that it copies.
        outliers: By training row, its noise variance over an ordinary row's.
        never_negative: Whether predictions stop at zero.
    """

    name: str
    features: Features
    gp: GP
    posterior: Posterior
    evidence: Evidence
    diagnostics: Diagnostics
    classes: Classes | None = None
    components: list[Component] = field(default_factory=list)
    integrated: Evidence | None = None
    copies: NDArray[np.intp] = field(default_factory=lambda: np.empty((0, 2), np.intp))
    outliers: dict[int, float] = field(default_factory=dict)
    never_negative: bool = False

    def parts(self) -> list[tuple[float, "TargetModel"]]:
        """Each component as a model of its own, with its weight."""
        plain = replace(self, components=[])
        found = [
            (c.weight, replace(plain, gp=c.gp, posterior=c.posterior)) for c in self.components
        ]
        return found or [(1.0, self)]

    @property
    def function(self) -> ScalarPosterior:
        """A numeric target has just one."""
        (only,) = self.posterior.functions
        return only

    @property
    def is_gaussian(self) -> bool:
        return self.gp.likelihood.is_conjugate

    @property
    def is_related(self) -> bool:
        """Whether it shares its kernel and its posterior with the table's other targets."""
        return self.features.code is not None

    @property
    def link(self) -> Warp | None:
        """From the function that users see to the GP."""
        return self.gp.likelihood.output_warp

    @property
    def linked_name(self) -> str:
        """What the GP is of, with {} for the target's name."""
        if self.has_own_likelihood:
            return "the function behind {}"
        names = {LogWarp: "the log rate of {}", LogitWarp: "the log odds of {}", type(None): "{}"}
        return names.get(type(self.link), "{} after its warp")

    @property
    def warp(self) -> Warp | None:
        """A link that comes before the noise, and so has a part in the evidence."""
        return self.link if self.is_gaussian else None

    @property
    def noise_variance(self) -> float:
        """NaN for a likelihood that has no such number."""
        return self.gp.likelihood.added_variance

    @property
    def row_noises(self) -> Vector | None:
        """(N,) the training rows' noise variances, where one number will not do."""
        return self.gp.noise.per_row if self.is_gaussian else None

    @property
    def least(self) -> float:
        return 0.0 if self.never_negative else -np.inf

    @property
    def observation_price(self) -> float:
        """The nats that the integrated evidence pays for a warp, noise curves and outliers."""
        if not self.is_gaussian:
            return 0.0
        return price_of(self.gp.noise, list(self.outliers.values()), self.evidence.rows)

    @property
    def has_own_likelihood(self) -> bool:
        """With one, nothing is known of how the function relates to the targets."""
        return not self.gp.likelihood.function_is_mean
