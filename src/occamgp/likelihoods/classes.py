"""Likelihoods of class labels, which are numbered from 0."""

from functools import cache

import numpy as np
import torch
from scipy.special import wrightomega
from torch import Tensor

from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.calibration import sharpened
from occamgp.likelihoods.quadrature import hypercube
from occamgp.parameters import Vector
from occamgp.runtime.threads import chunks

_SPREAD = 1.5  # of the logits, at the start
_NODES, _DRAWS, _ENTRIES = 256, 64, 2**21


def _tilt(mean: Vector, variance: Vector) -> Vector:
    """(n, C) the a that makes `_tilted` tightest: log a + a v = mean + v / 2 - t, summing to 1."""
    height = mean + variance / 2
    height = height - (height - variance).max(axis=1, keepdims=True)
    logarithm = np.log(variance + 1e-300)
    for _ in range(50):  # the sum is convex in t, so Newton's steps never overshoot
        product = wrightomega(height + logarithm)
        shares: Vector = np.exp(height - product)
        excess = shares.sum(axis=1, keepdims=True) - 1
        if not excess.max(initial=0.0) > 1e-9:
            break
        height = height - excess / (shares / (1 + product)).sum(axis=1, keepdims=True)
    return shares


def _tilted(y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Below E log softmax(f)_y for independent f, whatever a is (Knowles and Minka 2011)."""
    with np.errstate(all="ignore"):
        a = mean.new_tensor(_tilt(*(each.detach().cpu().numpy() for each in (mean, variance))))
    above = (a.square() * variance).sum(1) / 2 + (mean + (0.5 - a) * variance).logsumexp(1)
    return mean.gather(1, y.long()[:, None])[:, 0] - above


@cache
def _logistic_scales() -> tuple[Vector, Vector]:
    """A logistic variable is normal, with twice a Kolmogorov variable as its standard deviation.

    Stefanski (1991). These are nodes for that deviation's square, and their weights.
    """
    x, k = np.geomspace(0.27, 3.4, 18), np.arange(1, 41)[:, None]
    weights = x**2 * np.sum((-1.0) ** (k - 1) * k**2 * np.exp(-2 * (k * x) ** 2), axis=0)
    return 4 * x**2, weights / weights.sum()


def _normal_below(z: Tensor) -> Tensor:
    return 0.5 * torch.erfc(-(0.5**0.5) * z)


class Bernoulli(Likelihood):
    """The second class has probability sigmoid(f).

    Expectations go by quadrature over the logistic's scale. Unlike nodes in f, that stays accurate
    when the function's variance is large, as it is for classes that hardly overlap.
    """

    discrete, for_classes, builtin_name = True, True, "bernoulli"

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return torch.nn.functional.logsigmoid((2 * y - 1) * f)

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        squares, weights = map(mean.new_tensor, _logistic_scales())
        margin, deviation = (2 * y[:, None] - 1) * mean, (variance + squares).sqrt()
        z = margin / deviation
        density = torch.exp(-0.5 * z.square()) / (2 * np.pi) ** 0.5
        found: Tensor = (margin * _normal_below(-z) - deviation * density) @ weights
        return found

    def accurate_log_prob(
        self, y: Tensor, mean: Tensor, variance: Tensor, seed: int = 0
    ) -> tuple[Tensor, float]:
        return self.expected_log_prob(y, mean, variance), 0.0

    def log_prob_bound(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return _tilted(y, *(torch.nn.functional.pad(each, (1, 0)) for each in (mean, variance)))

    def _prior(self, y: Tensor, quantiles: Vector) -> tuple[Vector, float]:
        return np.array([float(y.mean().logit())]), _SPREAD

    def _likeliest(self, y: Tensor) -> Tensor:
        return 2 * _SPREAD * (2 * y[:, None] - 1)

    def class_probabilities(self, mean: Tensor, variance: Tensor, classes: int) -> Tensor:
        squares, weights = map(mean.new_tensor, _logistic_scales())
        z = mean / (variance + squares).sqrt()
        return torch.stack([_normal_below(-z) @ weights, _normal_below(z) @ weights], dim=1)


class Softmax(Likelihood):
    """One function for each class. Training maximises a bound in closed form on the expectation.

    The functions' posteriors are independent, which leaves the probabilities too unsure. So they
    are raised to a `power` that left-out rows set.
    """

    discrete, for_classes, builtin_name = True, True, "softmax"
    has_one_function, power = False, 1.0

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        """f has a last axis more than y, for the classes."""
        return f.log_softmax(dim=-1).gather(-1, y.long()[..., None])[..., 0]

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return _tilted(y, mean, variance)

    log_prob_bound = expected_log_prob

    def accurate_log_prob(
        self, y: Tensor, mean: Tensor, variance: Tensor, seed: int = 0
    ) -> tuple[Tensor, float]:
        generator, found = np.random.default_rng(seed), y.new_empty(len(y), _DRAWS)
        for rows in chunks(len(y), 1 + _ENTRIES // (_DRAWS * mean.shape[1])):
            normal = generator.standard_normal((len(y[rows]), _DRAWS, mean.shape[1]))
            steps = variance[rows, None].sqrt() * mean.new_tensor(normal)
            labels = y[rows, None].expand(-1, _DRAWS)
            pair = (self.log_prob(labels, mean[rows, None] + sign * steps) for sign in (1, -1))
            found[rows] = sum(pair) / 2
        return found.mean(dim=1), float(found.var(dim=1).sum() / _DRAWS) ** 0.5

    def _prior(self, y: Tensor, quantiles: Vector) -> tuple[Vector, float]:
        logarithms = np.log(np.bincount(y.long().cpu().numpy()))
        return logarithms - logarithms.mean(), _SPREAD

    def _likeliest(self, y: Tensor) -> Tensor:
        classes = len(self.target_scale.centre)
        return 3 * _SPREAD * (torch.nn.functional.one_hot(y.long(), classes) - 1 / classes).to(y)

    def class_probabilities(self, mean: Tensor, variance: Tensor, classes: int) -> Tensor:
        nodes, found = mean.new_tensor(hypercube(_NODES, classes)), torch.empty_like(mean)
        for rows in chunks(len(mean), 1 + _ENTRIES // nodes.numel()):
            f = mean[rows, None] + variance[rows, None].sqrt() * nodes
            found[rows] = f.softmax(dim=-1).mean(dim=1)
        return (
            found
            if self.power == 1
            else mean.new_tensor(sharpened(found.cpu().numpy(), self.power))
        )
