"""One target's posterior as torch functions of the inputs, for gradients and for optimisers."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.posterior import ScalarPosterior
from occamgp.fitted.averaged import MixturePredictor
from occamgp.fitted.prediction import Predictor
from occamgp.likelihoods import warps
from occamgp.runtime import threads
from occamgp.tables.table import Floats
from occamgp.tiles.portable import square_blocks

_ENTRIES = 2**22  # of one chunk's covariances with the training rows


def _tangent(x: Tensor) -> Tensor:
    """Zeros through which the gradient reaches each cell of x that is present."""
    present = torch.where(x.isnan(), 0.0, x)
    return present - present.detach()


class Differentiable:
    """Methods take encoded rows x as a tensor, and give results before any warp is undone."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.target = predictor, predictor.target
        self.kernel = copy.deepcopy(self.target.gp.covariance).requires_grad_(False)
        self.chunk = max(64, _ENTRIES // len(self.target.posterior.inputs))

    def inputs(self, x: Tensor) -> Tensor:
        """What the kernel sees of x (n, D). What is imputed for a gap counts as a constant."""
        inputs = self.predictor.inputs(x.detach().cpu().numpy())
        return inputs + torch.nn.functional.pad(_tangent(x), (0, inputs.shape[1] - x.shape[1]))

    def _parts(self, groups: Tensor) -> Iterator[tuple[Tensor, ScalarPosterior]]:
        tiles = self.predictor.tiles
        points = tiles.points(groups.detach().flatten(end_dim=1)).unflatten(0, groups.shape[:2])
        return ((groups[some], part) for some, part in self.target.function.parts(tiles, points))

    def mean(self, inputs: Tensor) -> Tensor:
        """(n,) at `inputs` (n, D)."""
        found = [self._mean(some[:, 0], part) for some, part in self._parts(inputs[:, None])]
        return torch.cat(found)

    def _mean(self, inputs: Tensor, posterior: ScalarPosterior) -> Tensor:
        tiles, cross = self.predictor.tiles, self.kernel.forward(inputs, posterior.inputs).double()
        mean = cross @ posterior.weights + self.target.gp.mean.differentiable(inputs)
        added = posterior.local_weights(tiles, tiles.points(inputs.detach()))
        return mean if added is None else mean + (cross * added).sum(dim=1)

    def covariance(self, inputs: Tensor) -> Tensor:
        """The function's (b, q, q) within each of b groups of `inputs` (b, q, D)."""
        return torch.cat([self._covariance(*each) for each in self._parts(inputs)])

    def _covariance(self, inputs: Tensor, posterior: ScalarPosterior) -> Tensor:
        flat = inputs.flatten(end_dim=1)
        cross = self.kernel.forward(flat, posterior.support).double()
        with threads.team():
            explained = posterior.explained(
                self.predictor.tiles, cross.unflatten(0, inputs.shape[:2])
            )
        if inputs.shape[1] == 1:
            return self.kernel.diag(flat)[:, None, None] - explained
        return square_blocks(self.kernel.forward, inputs) - explained

    def noise(self, x: Tensor, mean: Tensor) -> Tensor:
        """(n,) what an observation at x (n, D) adds to the variance."""
        encoded = x.detach().cpu().numpy()
        variance = x.new_tensor(self.predictor.noise(encoded, mean.detach().cpu().numpy()))
        if self.target.gp.likelihood.is_normal_once_warped:
            return variance
        if not self.target.is_gaussian:
            return variance + float(np.nan_to_num(self.target.noise_variance))
        noise = self.target.gp.noise
        if not any(noise.form.curves):
            return variance
        features, gaps = self.target.features, len(noise.form.gaps)
        values = torch.from_numpy(features.noise_features(encoded))
        levels, by_log = noise.levels(values)
        varying = (levels * by_log[:, -1]).numpy()  # the part that the curves multiply
        slopes = varying[:, None] * features.curve_slopes(encoded, noise.shape[gaps:])
        return variance + (x.new_tensor(slopes) * _tangent(x)).sum(dim=1)

    def unwarped(self, values: Tensor) -> Tensor:
        warp = self.target.link
        if warp is None:
            return values
        targets = warp.inverse(values.detach().cpu().numpy())
        slopes = values.new_tensor(np.exp(-warp.log_slope(targets)))
        return values.new_tensor(targets) + slopes * _tangent(values)

    def _moments(self, x: Tensor, *, std: bool, latent: bool) -> list[Tensor]:
        inputs = self.inputs(x)
        mean = self.mean(inputs)
        if not std and self.target.link is None:
            return [mean.clamp(min=self.target.least)]
        variance = self.covariance(inputs[:, None])[:, 0, 0].clamp(min=0)
        deviation = (variance + (0 if latent else self.noise(x, mean))).clamp(min=1e-300).sqrt()
        if self.target.link is not None:
            nodes, weights = map(x.new_tensor, warps.quadrature())
            values = self.unwarped(mean[:, None] + deviation[:, None] * nodes)
            mean = values @ weights
            deviation = ((values - mean[:, None]).square() @ weights).clamp(min=1e-300).sqrt()
        mean = mean.clamp(min=self.target.least)
        return [mean, deviation] if std else [mean]

    def gradients(self, encoded: Floats, *, std: bool, latent: bool) -> Floats:
        """(1 or 2, n, D) of the predicted mean and, with `std`, of its standard deviation."""
        found = np.empty((1 + std, *encoded.shape))
        with threads.team(), torch.enable_grad():
            for span in threads.chunks(len(encoded), self.chunk):
                x = torch.tensor(encoded[span], device=self.predictor.tiles.device)
                moments = self._moments(x.requires_grad_(), std=std, latent=latent)
                for out, moment in zip(found, moments, strict=True):
                    (slopes,) = torch.autograd.grad(
                        moment.sum(), x, retain_graph=True, materialize_grads=True
                    )
                    out[span] = slopes.cpu().numpy()
        return found


def gradients_of(
    predictor: MixturePredictor, encoded: Floats, *, std: bool, latent: bool
) -> Floats:
    """As `Differentiable.gradients`, for the mixture."""
    if len(predictor.parts) == 1:
        return Differentiable(predictor.parts[0][1]).gradients(encoded, std=std, latent=latent)
    found = np.zeros((1 + std, *encoded.shape))
    if std:
        mean, deviation = predictor.predictive(encoded, "variance", latent=latent).moments()
    for weight, each in predictor.parts:
        slopes = Differentiable(each).gradients(encoded, std=std, latent=latent)
        found[0] += weight * slopes[0]
        if std:
            own, spread = each.predictive(encoded, "variance", latent=latent).moments()
            factors = weight * np.array([own - mean, spread]) / (deviation + 1e-300)
            found[1] += np.sum(factors[..., None] * slopes, axis=0)
    return found
