"""One target's predictive distribution: a Gaussian, seen through any warp or likelihood."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from occamgp.algebra.posterior import ScalarPosterior
from occamgp.algebra.single_row import SingleRow
from occamgp.conditions import Conditions
from occamgp.errors import InputError
from occamgp.fitted.model import Distribution, Spread
from occamgp.fitted.target import TargetModel
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.likelihoods.observations import Observations
from occamgp.likelihoods.warps import Unwarped, Warp
from occamgp.runtime import threads
from occamgp.tables.table import Floats
from occamgp.tiles import tiles_for

_OBSERVED, _CLASSIFIED = 1024, 8192
_NO_NOISE = Gaussian(0.0)
TAIL_DRIVEN = "the mean is driven by a long tail, and the median (quantile 0.5) says more"


@dataclass(frozen=True)
class Predictive:
    """Attributes:
    centre, spread: The mean (n,), and (n,) variances or an (n, n) covariance, before unwarping.
    ignorance: (n,) the share of the function's prior variance that is left, with variances only.
    least: What the mean, the quantiles and the samples stop at.
    """

    centre: Floats
    spread: Floats
    warp: Warp | None
    ignorance: Floats
    least: float = field(default=-math.inf, kw_only=True)

    @property
    def _deviation(self) -> Floats:
        return np.sqrt(self.spread.diagonal() if self.spread.ndim == 2 else self.spread)

    def unwarped(self, values: Floats) -> Floats:
        return np.maximum(values if self.warp is None else self.warp.inverse(values), self.least)

    def moments(self) -> tuple[Floats, Floats]:
        """The mean, and the standard deviations or the covariance."""
        joint, deviation = self.spread.ndim == 2, self._deviation
        if self.warp is None:
            return self.unwarped(self.centre), self.spread if joint else deviation
        found = Unwarped.of(self.warp, self.centre, deviation, joint=joint)
        mean = np.maximum(found.mean, self.least)
        if not joint:
            return mean, np.sqrt(found.variance)
        scale = np.where(deviation > 0, deviation, 1.0)
        return mean, found.covariance((self.spread / np.outer(scale, scale)).clip(-1, 1))

    def tail_driven(self, mean: Floats) -> NDArray[np.bool_]:
        """(n,) where a warp's long tail has pulled the `mean` out of the central 80%."""
        if self.warp is None:
            return np.zeros(len(mean), dtype=bool)
        reach = ndtri(0.9) * self._deviation + 1e-9 * np.abs(self.centre)
        return np.asarray((np.abs(self.warp(mean) - self.centre) > reach) & (mean > self.least))

    def quantiles(self, probabilities: Floats) -> Floats:
        """(n, Q)."""
        return self.unwarped(self.centre[:, None] + np.outer(self._deviation, ndtri(probabilities)))

    def samples(self, generator: np.random.Generator, count: int) -> Floats:
        """(n, count) joint draws."""
        # Eigenvalues, unlike a Cholesky factor, need no jitter when the covariance is singular.
        values, vectors = np.linalg.eigh(self.spread)
        draws = generator.standard_normal((len(values), count))
        return self.unwarped(self.centre[:, None] + (vectors * np.sqrt(values.clip(min=0))) @ draws)


@dataclass(frozen=True)
class ThroughLikelihood(Predictive):
    """New observations, when the other fields are of the function. `warp` is then its link."""

    target: TargetModel
    conditions: Conditions = field(default_factory=Conditions)

    def observations(self) -> Iterator[tuple[slice, Observations]]:
        variance, likelihood = (
            self._deviation**2,
            self.target.gp.likelihood.for_rows(self.conditions),
        )
        for span, own in likelihood.in_spans(len(self.centre), _OBSERVED):
            yield span, own.observations(self.centre[span], variance[span])

    @property
    def _sizes(self) -> Floats:
        return self.conditions.sizes(len(self.centre))

    def tail_driven(self, mean: Floats) -> NDArray[np.bool_]:
        return super().tail_driven(mean / self._sizes)

    def moments(self) -> tuple[Floats, Floats]:
        mean, variance = np.hstack([each.moments() for _, each in self.observations()])
        if self.spread.ndim == 1:
            return mean, np.sqrt(variance)
        if self.target.has_own_likelihood:
            raise InputError(
                "Under a likelihood of your own, only the function has a covariance here; pass "
                "latent=True, or use sample_y."
            )
        covariance = super().moments()[1] * np.outer(self._sizes, self._sizes)
        np.fill_diagonal(covariance, variance)
        return mean, covariance

    def quantiles(self, probabilities: Floats) -> Floats:
        found = [list(map(each.quantile, probabilities)) for _, each in self.observations()]
        return np.hstack(found).T

    def samples(self, generator: np.random.Generator, count: int) -> Floats:
        f = Predictive(self.centre, self.spread, None, self.ignorance).samples(generator, count)
        return np.vstack([each.draw(f[span], generator) for span, each in self.observations()])


def under(conditions: Conditions, found: Distribution) -> Distribution:
    """For new rows with these exposures or numbers of trials, which are otherwise 1."""
    if not conditions:
        return found
    seen = found.target.gp.likelihood.seen_columns() if isinstance(found, ThroughLikelihood) else []
    for name in sorted(conditions.columns.keys() - seen):
        raise InputError(
            f"These predictions do not depend on {name}; leave it out. It is for observations, "
            "not latent values, under a likelihood that takes it."
        )
    assert isinstance(found, ThroughLikelihood)
    return replace(found, conditions=conditions)


class Predictor:
    """One target's predictions, at encoded rows (n, D)."""

    def __init__(self, target: TargetModel) -> None:
        self.target, self._mean = target, target.gp.mean
        self.tiles = tiles_for(target.gp.covariance, target.posterior.centre)
        self.typical_noise = target.gp.noise.typical_known_variance if target.is_gaussian else None

    @cached_property
    def _posterior(self) -> ScalarPosterior:
        return self.target.function

    def __reduce__(self) -> tuple[type, tuple[TargetModel]]:
        return Predictor, (self.target,)  # without what it has cached

    @cached_property
    def _single(self) -> SingleRow | None:
        # It counts on rows that only ever lower the variance, which an outlier need not do.
        serves = self.target.is_gaussian and SingleRow.serves(self._posterior, self.tiles)
        return SingleRow(self._posterior, self.tiles) if serves else None

    @cached_property
    def _is_plain(self) -> bool:
        target = self.target
        gaussian = target.warp is None and target.is_gaussian and not target.is_related
        return gaussian and not target.gp.noise.form.size and not self.typical_noise

    def one_row(self, row: Floats, *, std: bool, latent: bool) -> Any:
        """What `predict` returns for a row (1, D) without gaps; None if it needs `predictive`."""
        if not self._is_plain or self._single is None:
            return None
        mean, variance, _ = self._single(row, spread=std)
        found = np.array(mean + self._mean.at(row), ndmin=1).clip(min=self.target.least)
        noise = 0.0 if latent else self.target.gp.likelihood.added_variance
        return (found, np.array([math.sqrt(variance + noise)])) if std else found

    def inputs(self, encoded: Floats) -> Tensor:
        """What the kernel sees."""
        return torch.from_numpy(self.target.features.inputs(encoded)).to(self.tiles.device)

    def mean(self, encoded: Floats) -> Floats:
        """Before any warp is undone."""
        return np.asarray(self._marginals(encoded, spread=False)[0])

    def noise(self, encoded: Floats, mean: Floats, known: Floats | None = None) -> Floats:
        """What an observation adds to the function's variance, missing inputs' effects included."""
        # Another likelihood adds its own later.
        likelihood, noise = self.target.gp.likelihood, _NO_NOISE
        if self.target.is_gaussian:
            noise = self.target.gp.noise
        elif likelihood.is_normal_once_warped:
            noise = Gaussian(likelihood.added_variance)
        features = self.target.features
        if known is None and self.typical_noise:
            known = np.full(len(encoded), self.typical_noise)
        variance = np.full(len(encoded), noise.variance) if known is None else known.copy()
        if noise.form.size:
            values = features.noise_features(encoded)
            if known is None:
                variance = noise.variances_at(values)
            else:
                variance += noise.form.of_gaps(torch.from_numpy(values), noise.shape).sum(1).numpy()
        lacking, fillings = features.stand_ins(encoded)
        if len(lacking):
            changes = [(self.mean(filled) - mean[lacking]) ** 2 for filled in fillings]
            variance[lacking] += np.mean(changes, axis=0)
        return variance

    def _marginals(self, encoded: Floats, *, spread: bool) -> Floats:
        """(3, n) the function's mean and, with `spread`, its posterior and prior variances."""
        inputs = self.target.features.inputs(encoded)
        if len(encoded) == 1 and self._single is not None:
            found = np.array(self._single(inputs, spread=spread))[:, None]
        else:
            found, posterior, tiles = np.ones((3, len(encoded))), self._posterior, self.tiles
            with threads.team():
                points = tiles.points(torch.from_numpy(inputs).to(tiles.device))
                if spread:
                    mean, variance = posterior.marginal(tiles, points)
                    parts = mean, variance.clamp_(min=0), tiles.diag(points)
                    found[:] = torch.stack(parts).cpu().numpy()
                else:
                    found[0] = posterior.mean(tiles, points).cpu().numpy()
        found[0] += self._mean.at(inputs)
        return found

    def predictive(
        self, encoded: Floats, spread: Spread, *, latent: bool, known: Floats | None = None
    ) -> Predictive:
        """The rows' noise variances may be `known` (n,). Memory is linear in n."""
        warp, gaussian, joint = self.target.link, self.target.is_gaussian, spread == "covariance"
        if known is not None and not gaussian:
            raise InputError("Only Gaussian noise can be known; leave out the noise variance.")
        # A mean that is seen through a warp or a likelihood depends on it.
        wants_spread = spread is not None or warp is not None or not gaussian
        mean, found, ignorance = np.zeros((3, len(encoded)))
        for span in threads.chunks(len(encoded), self._posterior.rows_at_once):
            mean[span], variance, prior = self._marginals(
                encoded[span], spread=wants_spread and not joint
            )
            if wants_spread and not joint:
                found[span], ignorance[span] = variance, variance / (prior + 1e-300)
            if wants_spread and not latent:
                given = None if known is None else known[span]
                if given is not None and warp is not None:  # by the warp's slope at the median
                    given = given * np.exp(2 * warp.log_slope(warp.inverse(mean[span])))
                found[span] += self.noise(encoded[span], mean[span], given)
        if joint:
            with threads.team():
                points, noise = self.tiles.points(self.inputs(encoded)), found
                found = self._posterior.covariance(self.tiles, points).cpu().numpy()
            np.fill_diagonal(found, found.diagonal().clip(min=0) + noise)
        if gaussian or latent or self.target.gp.likelihood.is_normal_once_warped:
            return Predictive(mean, found, warp, ignorance, least=self.target.least)
        return ThroughLikelihood(mean, found, warp, ignorance, self.target)

    @torch.no_grad()
    def _probabilities_without_gaps(self, encoded: Floats) -> Floats:
        target, points = self.target, self.tiles.points(self.inputs(encoded))
        assert target.classes is not None
        mean, variance = (each.cpu() for each in target.posterior.marginals(self.tiles, points))
        mean += mean.new_tensor(self._mean.constant)
        count = len(target.classes.labels)
        return target.gp.likelihood.class_probabilities(mean, variance, count).numpy()

    def probabilities(self, encoded: Floats) -> Floats:
        """(n, classes). For gaps of which training saw too few, a mean over their fillings."""
        assert self.target.classes is not None
        found = np.empty((len(encoded), len(self.target.classes.labels)))
        over_gaps = partial(self.target.features.mean_over_gaps, self._probabilities_without_gaps)
        with threads.team():
            for span in threads.chunks(len(encoded), _CLASSIFIED):
                found[span] = over_gaps(encoded[span])
        return np.asarray(found / found.sum(axis=1, keepdims=True))
