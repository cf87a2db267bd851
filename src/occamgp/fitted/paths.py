"""Posterior samples as functions: a draw from the prior, plus a correction by the data.

Wilson, Borovitskiy, Terenin, Mostowsky and Deisenroth (2020).
"""

import numpy as np
import torch
from torch import Tensor

from occamgp import rows
from occamgp.errors import InputError
from occamgp.fitted.differentiable import Differentiable
from occamgp.fitted.prediction import Predictor
from occamgp.gp.posterior import LocalPosterior
from occamgp.kernels import waves
from occamgp.kernels.base import terms_of

_CHUNK = 256


class Paths:
    """`count` draws of one target's function. Call it on encoded rows (n, D) to get (n, count)."""

    def __init__(self, predictor: Predictor, count: int, generator: np.random.Generator) -> None:
        self._smooth, posterior = Differentiable(predictor), predictor.target.posterior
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
        with rows.team():
            prior = torch.cat(
                list(predictor.tiles.run(self._prior, posterior.support.split(_CHUNK)))
            )
            self._weights = posterior.path_weights(predictor.tiles, prior, generator)

    def _prior(self, inputs: Tensor) -> Tensor:
        return torch.stack([features(inputs) @ heights for features, heights in self._terms]).sum(0)

    def _at(self, inputs: Tensor) -> Tensor:
        smooth = self._smooth
        cross = smooth.kernel.forward(inputs, smooth.target.posterior.support)
        return smooth.mean(inputs)[:, None] + self._prior(inputs) - cross @ self._weights

    def __call__(self, x: Tensor) -> Tensor:
        spans = x.to(self._weights.device).split(_CHUNK)
        found = torch.cat([self._at(self._smooth.inputs(span)) for span in spans])
        return self._smooth.unwarped(found).to(x.device)
