"""Posterior samples as functions: a draw from the prior, plus a correction by the data.

Wilson, Borovitskiy, Terenin, Mostowsky and Deisenroth (2020).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.posterior import LocalPosterior
from occamgp.errors import InputError
from occamgp.fitted.averaged import MixturePredictor
from occamgp.fitted.differentiable import Differentiable
from occamgp.fitted.prediction import Predictor
from occamgp.kernels import waves
from occamgp.kernels.base import parts_of, terms_of
from occamgp.numerics.importance import resampled
from occamgp.runtime import threads

_CHUNK = 256


class Paths:
    """`count` draws of one target's function. Call it on encoded rows (n, D) to get (n, count).

    For the columns `groups`, they leave out what a new group would have of its own.
    """

    def __init__(
        self,
        predictor: Predictor,
        count: int,
        generator: np.random.Generator,
        groups: Sequence[int] = (),
    ) -> None:
        self._smooth, posterior = Differentiable(predictor), predictor.target.function
        if isinstance(posterior, LocalPosterior):
            raise InputError(
                "This model predicts each row from its own neighbours, so it has no one function "
                "to draw; use sample_y, or fit with method 'svgp'."
            )
        self._terms = []
        for term in terms_of(self._smooth.kernel):
            heights = generator.standard_normal((waves.COUNT, count)) / waves.COUNT**0.5
            features = waves.features(term, posterior.centre, generator)
            self._terms.append((features, posterior.centre.new_tensor(heights)))
        with threads.team():
            prior = torch.cat(
                list(predictor.tiles.run(self._prior, posterior.support.split(_CHUNK)))
            )
            self._weights = posterior.path_weights(predictor.tiles, prior, generator)
        every = list(range(len(posterior.centre)))
        self._terms = [
            own
            for own, term in zip(self._terms, terms_of(self._smooth.kernel), strict=True)
            if not any(c in groups for _, columns in parts_of(term, every) for c in columns)
        ]

    def _prior(self, inputs: Tensor) -> Tensor:
        draws = (features(inputs) @ heights for features, heights in self._terms)
        return sum(draws, inputs.new_zeros(()))

    def _at(self, inputs: Tensor) -> Tensor:
        smooth = self._smooth
        cross = smooth.kernel.forward(inputs, smooth.target.function.support)
        return smooth.mean(inputs)[:, None] + self._prior(inputs) - cross @ self._weights

    def __call__(self, x: Tensor) -> Tensor:
        spans = x.to(self._weights.device).split(_CHUNK)
        with threads.team():
            inputs = [self._smooth.inputs(span) for span in spans]
            found = torch.cat(list(threads.run(self._at, inputs, parallel=not x.requires_grad)))
        return self._smooth.unwarped(found).to(x.device)


class MixturePaths:
    """As `Paths`. Each draw is from a component of its own choosing, or one of the `most`."""

    def __init__(
        self,
        predictor: MixturePredictor,
        count: int,
        generator: np.random.Generator,
        groups: Sequence[int] = (),
        most: int | None = None,
    ) -> None:
        chosen, several = np.zeros(count, np.intp), len(predictor.parts)
        if most is not None:
            chosen = resampled(predictor.weights, most)[np.arange(count) % most]
        elif several > 1:
            chosen = generator.choice(several, count, p=predictor.weights)
        used = zip(*np.unique(chosen, return_counts=True), strict=True)
        self._paths = [
            Paths(predictor.parts[k][1], int(times), generator, groups) for k, times in used
        ]
        self._order = np.argsort(np.argsort(chosen, kind="stable")).tolist()

    def __call__(self, x: Tensor) -> Tensor:
        with threads.team():
            each = threads.run(lambda paths: paths(x), self._paths, parallel=not x.requires_grad)
            return torch.cat(list(each), dim=1)[:, self._order]
