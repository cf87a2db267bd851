"""One target's predictive distribution: a Gaussian, seen through the warp if there is one."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from occamgp import rows
from occamgp.errors import InputError
from occamgp.gp.warps import Unwarped, Warp
from occamgp.storage.model import TargetModel
from occamgp.tables.table import Floats
from occamgp.tiles import tiles_for

Spread = Literal[None, "variance", "covariance"]
_CHUNK = 16384
TAIL_DRIVEN = "the mean is driven by the warp's long tail, and the median (quantile 0.5) says more"


@dataclass(frozen=True)
class Predictive:
    """Attributes:
    centre, spread: The mean (n,), and (n,) variances or an (n, n) covariance, before unwarping.
    ignorance: (n,) the share of the function's prior variance that is left, with variances only.
    """

    centre: Floats
    spread: Floats
    warp: Warp | None
    ignorance: Floats

    @property
    def _deviation(self) -> Floats:
        return np.sqrt(self.spread.diagonal() if self.spread.ndim == 2 else self.spread)

    def _unwarped(self, values: Floats) -> Floats:
        return values if self.warp is None else self.warp.inverse(values)

    def moments(self) -> tuple[Floats, Floats]:
        """The mean, and the standard deviations or the covariance."""
        joint, deviation = self.spread.ndim == 2, self._deviation
        if self.warp is None:
            return self.centre, self.spread if joint else deviation
        found = Unwarped.of(self.warp, self.centre, deviation, joint=joint)
        if not joint:
            return found.mean, np.sqrt(found.variance)
        scale = np.where(deviation > 0, deviation, 1.0)
        return found.mean, found.covariance((self.spread / np.outer(scale, scale)).clip(-1, 1))

    def tail_driven(self, mean: Floats) -> NDArray[np.bool_]:
        """(n,) where a warp's long tail has pulled the `mean` out of the central 80%."""
        if self.warp is None:
            return np.zeros(len(mean), dtype=bool)
        return np.asarray(
            np.abs(self.warp(mean) - self.centre)
            > ndtri(0.9) * self._deviation + 1e-9 * np.abs(self.centre)
        )

    def quantiles(self, probabilities: Floats) -> Floats:
        """(n, Q)."""
        return self._unwarped(
            self.centre[:, None] + np.outer(self._deviation, ndtri(probabilities))
        )

    def samples(self, generator: np.random.Generator, count: int) -> Floats:
        """(n, count) joint draws."""
        # Eigenvalues, unlike a Cholesky factor, need no jitter when the covariance is singular.
        values, vectors = np.linalg.eigh(self.spread)
        draws = generator.standard_normal((len(values), count))
        return self._unwarped(
            self.centre[:, None] + (vectors * np.sqrt(values.clip(min=0))) @ draws
        )


class _Predictor:
    def __init__(self, target: TargetModel) -> None:
        self._target, self._posterior = target, target.posterior
        self._tiles = tiles_for(target.kernel, target.posterior.centre)

    def _points(self, encoded: Floats) -> Tensor:
        inputs = torch.from_numpy(self._target.features.inputs(encoded))
        return self._tiles.points(inputs.to(self._tiles.device))

    def mean(self, encoded: Floats) -> Floats:
        return self._posterior.mean(self._tiles, self._points(encoded)).cpu().numpy()

    def variance(self, encoded: Floats) -> tuple[Floats, Floats]:
        """The function's, and its share of the prior variance."""
        points = self._points(encoded)
        found = self._posterior.variance(self._tiles, points).clamp_(min=0)
        return found.cpu().numpy(), (found / self._tiles.diag(points)).cpu().numpy()

    def covariance(self, encoded: Floats) -> Floats:
        found = self._posterior.covariance(self._tiles, self._points(encoded))
        found.diagonal().clamp_(min=0)
        return found.cpu().numpy()

    def noise(self, encoded: Floats, mean: Floats, known: Floats | None) -> Floats:
        """What an observation adds to the function's variance, missing inputs' effects included."""
        noise, features = self._target.noise, self._target.features
        values = torch.from_numpy(features.noise_features(encoded))
        if known is None and (typical_noise := typical_known_noise(self._target)):
            known = np.full(len(encoded), typical_noise)
        if known is None:
            variance = noise.form.levels(values, noise.variance, noise.shape)[0].numpy()
        else:
            variance = known + noise.form.of_gaps(values, noise.shape).sum(dim=1).numpy()
        lacking, fillings = features.stand_ins(encoded)
        if len(lacking):
            changes = [(self.mean(filled) - mean[lacking]) ** 2 for filled in fillings]
            variance[lacking] += np.mean(changes, axis=0)
        return variance


def predictive(
    target: TargetModel, encoded: Floats, spread: Spread, *, latent: bool, known: Floats | None
) -> Predictive:
    """At encoded rows (n, D), whose noise variances may be `known` (n,). Memory is linear in n."""
    if known is not None and target.warp is not None:
        raise InputError("A warp changes the noise's units; leave out the known noise variance.")
    predictor, spans = _Predictor(target), rows.chunks(len(encoded), _CHUNK)
    found, ignorance = np.zeros(len(encoded)), np.zeros(len(encoded))
    with rows.team():
        mean = np.concatenate([predictor.mean(encoded[span]) for span in spans])
        if spread is None and target.warp is None:  # a warped mean depends on the variance
            return Predictive(mean + target.mean, found, None, ignorance)
        for span in spans:
            if not latent:
                given = None if known is None else known[span]
                found[span] = predictor.noise(encoded[span], mean[span], given)
            if spread != "covariance":
                variance, ignorance[span] = predictor.variance(encoded[span])
                found[span] += variance
        if spread == "covariance":
            found, noise = predictor.covariance(encoded), found
            found[np.diag_indices(len(noise))] += noise
    return Predictive(mean + target.mean, found, target.warp, ignorance)


def typical_known_noise(target: TargetModel) -> float | None:
    """The training rows' mean noise variance, if each had its own known one."""
    noise = target.noise
    return float(np.nanmean(noise.per_row)) if noise.known and noise.per_row is not None else None
