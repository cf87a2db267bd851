"""A classifier's probabilities, at encoded rows (n, D)."""

import copy

import numpy as np
import torch

from occamgp import rows
from occamgp.gp.calibration import sharpened
from occamgp.gp.posterior import marginals
from occamgp.storage.model import ClassModel
from occamgp.tables.table import Floats
from occamgp.tiles import tiles_for

_CHUNK = 8192


class ClassPredictor:
    def __init__(self, target: ClassModel) -> None:
        self.target = target
        centre = target.posteriors[0].centre if target.coded is None else target.coded.centre
        self._tiles = tiles_for(target.kernel, centre)
        self._points = self._tiles.points(target.inputs)
        self._likelihood = copy.deepcopy(target.likelihood)
        if self._likelihood is not None:
            self._likelihood.to(centre.device)

    def __reduce__(self) -> tuple[type, tuple[ClassModel]]:
        return ClassPredictor, (self.target,)

    @torch.no_grad()
    def _without_gaps(self, encoded: Floats) -> Floats:
        target, tiles = self.target, self._tiles
        x = tiles.points(torch.from_numpy(target.features.inputs(encoded)).to(tiles.device))
        if target.coded is not None:
            means = tiles.cross_product(x, self._points, target.coded.weights).cpu().numpy()
            return np.exp(target.coded.calibration.log_probabilities(means + target.offsets))
        assert self._likelihood is not None
        mean, variance = marginals(target.posteriors, tiles, x)
        mean += mean.new_tensor(target.offsets)
        found = self._likelihood._probabilities(mean, variance, len(target.classes))
        return sharpened(found.cpu().numpy(), target.power)

    def probabilities(self, encoded: Floats) -> Floats:
        """(n, classes). For gaps of which training saw too few, a mean over their fillings."""
        found = np.empty((len(encoded), len(self.target.classes)))
        with rows.team():
            for span in rows.chunks(len(encoded), _CHUNK):
                found[span] = self.target.features.mean_over_gaps(self._without_gaps, encoded[span])
        return np.asarray(found / found.sum(axis=1, keepdims=True))
