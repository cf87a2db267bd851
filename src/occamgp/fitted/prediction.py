"""One target's predictive distribution: a Gaussian, seen through the warp if there is one."""

from contextlib import nullcontext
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
_CHUNK, _WITHOUT_THREADS = 16384, 4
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


class Predictor:
    """One target's predictions, at encoded rows (n, D)."""

    def __init__(self, target: TargetModel) -> None:
        self.target, self._posterior = target, target.posterior
        self.tiles = tiles_for(target.kernel, target.posterior.centre)
        self.typical_noise = typical_known_noise(target)

    def inputs(self, encoded: Floats) -> Tensor:
        """What the kernel sees."""
        return torch.from_numpy(self.target.features.inputs(encoded)).to(self.tiles.device)

    def _points(self, encoded: Floats) -> Tensor:
        return self.tiles.points(self.inputs(encoded))

    def _mean(self, points: Tensor) -> Floats:
        mean: Floats = self._posterior.mean(self.tiles, points).cpu().numpy()
        return mean + self.target.mean

    def mean(self, encoded: Floats) -> Floats:
        """Before any warp is undone."""
        return self._mean(self._points(encoded))

    def noise(self, encoded: Floats, mean: Floats, known: Floats | None = None) -> Floats:
        """What an observation adds to the function's variance, missing inputs' effects included."""
        noise, features = self.target.noise, self.target.features
        if known is None and self.typical_noise:
            known = np.full(len(encoded), self.typical_noise)
        variance = np.full(len(encoded), noise.variance) if known is None else known.copy()
        if noise.form.size:
            values = features.noise_features(encoded)
            if known is None:
                variance = noise.at(values)
            else:
                variance += noise.form.of_gaps(torch.from_numpy(values), noise.shape).sum(1).numpy()
        lacking, fillings = features.stand_ins(encoded)
        if len(lacking):
            changes = [(self.mean(filled) - mean[lacking]) ** 2 for filled in fillings]
            variance[lacking] += np.mean(changes, axis=0)
        return variance

    def predictive(
        self, encoded: Floats, spread: Spread, *, latent: bool, known: Floats | None = None
    ) -> Predictive:
        """The rows' noise variances may be `known` (n,). Memory is linear in n."""
        warp, tiles = self.target.warp, self.tiles
        if known is not None and warp is not None:
            raise InputError(
                "A warp changes the noise's units; leave out the known noise variance."
            )
        wants_spread = spread is not None or warp is not None  # a warped mean depends on it
        mean, found, ignorance = (np.zeros(len(encoded)) for _ in range(3))
        # Starting the threads would cost a single row more than its whole prediction.
        alone = len(encoded) <= _WITHOUT_THREADS and spread != "covariance"
        with nullcontext() if alone else rows.team():
            for span in rows.chunks(len(encoded), _CHUNK):
                points = self._points(encoded[span])
                mean[span] = self._mean(points)
                if wants_spread and not latent:
                    given = None if known is None else known[span]
                    found[span] = self.noise(encoded[span], mean[span], given)
                if wants_spread and spread != "covariance":
                    variance = self._posterior.variance(tiles, points).cpu().numpy().clip(min=0)
                    found[span] += variance
                    ignorance[span] = variance / (tiles.diag(points).cpu().numpy() + 1e-300)
            if spread == "covariance":
                joint = self._posterior.covariance(tiles, self._points(encoded)).cpu().numpy()
                np.fill_diagonal(joint, joint.diagonal().clip(min=0) + found)
                found = joint
        return Predictive(mean, found, warp, ignorance)


def typical_known_noise(target: TargetModel) -> float | None:
    """The training rows' mean noise variance, if each had its own known one."""
    noise = target.noise
    return float(np.nanmean(noise.per_row)) if noise.known and noise.per_row is not None else None
