"""A deep GP's predictions: each row's even mixture of normals, or its classes' probabilities."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import logsumexp, ndtr, ndtri
from torch import Tensor
from torch.distributions import Categorical, MixtureSameFamily

from occamgp.rows import chunks
from occamgp.storage.deep import DeepModel, OfTable
from occamgp.tables.table import Floats

_ROWS, _HALVINGS = 8192, 36


@dataclass(frozen=True)
class Mixture:
    """`means` and `deviations` are (n, paths), in the target's units."""

    means: Floats
    deviations: Floats

    def moments(self) -> Floats:
        """(n, 2) the mean and the standard deviation."""
        variance = self.means.var(axis=1) + np.square(self.deviations).mean(axis=1)
        return np.column_stack([self.means.mean(axis=1), np.sqrt(variance)])

    def log_density(self, y: Floats) -> Floats:
        each = -0.5 * ((y[:, None] - self.means) / self.deviations) ** 2 - np.log(self.deviations)
        return np.asarray(logsumexp(each, axis=1) - np.log(each.shape[1] * np.sqrt(2 * np.pi)))

    def cdf(self, y: Floats) -> Floats:
        return np.asarray(ndtr((y[:, None] - self.means) / self.deviations).mean(axis=1))

    def _quantile(self, probability: float) -> Floats:
        own = self.means + ndtri(probability) * self.deviations  # the mixture's lies among these
        low, high = own.min(axis=1), own.max(axis=1)
        for _ in range(_HALVINGS * (own.shape[1] > 1)):
            below = self.cdf(middle := (low + high) / 2) < probability
            low, high = np.where(below, middle, low), np.where(below, high, middle)
        return np.asarray((low + high) / 2)

    def quantiles(self, probabilities: Floats) -> Floats:
        """(n, Q)."""
        return np.column_stack([self._quantile(each) for each in probabilities])


def stack_inputs(model: OfTable, encoded: Floats) -> Tensor:
    return torch.from_numpy(model.standardiser(model.features.inputs(encoded)))


def mixture_at(model: OfTable, encoded: Floats, *, latent: bool = False) -> Mixture:
    found = model.stack.predict(stack_inputs(model, encoded), latent=latent)
    assert isinstance(found, MixtureSameFamily)
    means, deviations = found.component_distribution.mean, found.component_distribution.stddev
    return Mixture(
        model.centre + model.scale * means.cpu().numpy(), model.scale * deviations.cpu().numpy()
    )


def of_mixtures(
    model: OfTable, encoded: Floats, wanted: Callable[[Mixture, slice], Floats], *, latent: bool
) -> Floats:
    """What is `wanted` of each span of rows, so that only a few rows' paths are held."""
    spans = chunks(len(encoded), _ROWS)
    return np.concatenate([wanted(mixture_at(model, encoded[s], latent=latent), s) for s in spans])


def class_probabilities(model: DeepModel, x: Tensor) -> Floats:
    """(n, classes) at inputs as the stack takes them."""
    if not len(x):
        return np.empty((0, len(model.counts)))
    found = model.stack.predict(x)
    assert isinstance(found, Categorical)
    return np.asarray(found.probs.cpu().numpy())
