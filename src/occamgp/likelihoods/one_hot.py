"""Classes as Gaussian noise on their one-hot codes.

The codes of C classes lie in a plane of C - 1 dimensions, and the evidence is their density there.
Probabilities come from a map of the posterior means, fitted to predictions of left-out rows.
"""

import numpy as np
import torch
from scipy.linalg import helmert
from torch import Tensor

from occamgp.likelihoods.calibration import Calibration
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.parameters import NOISE, ParameterRange

_FIRST_NOISE, _NOISE = 0.1, (1e-3, 10.0)  # its start and limits, in the codes' variance


class Codes:
    """Between labels, the targets of C - 1 GPs, and the means of C codes."""

    def __init__(self, labels: Tensor) -> None:
        self.shares = torch.bincount(labels.long()).to(labels) / len(labels)
        self.contrasts = labels.new_tensor(helmert(len(self.shares)))

    def targets(self, labels: Tensor) -> Tensor:
        """(N, C - 1)."""
        return self.contrasts.T[labels.long()] - self.contrasts @ self.shares

    def means(self, targets: Tensor) -> Tensor:
        """(N, C)."""
        return targets @ self.contrasts + self.shares


class OneHot(Gaussian):
    """Each contrast of the codes has a GP of its own, and all have one covariance."""

    builtin_name, for_classes, function_is_mean = "one_hot", True, False

    def __init__(self, variance: float = 1.0, calibration: Calibration | None = None) -> None:
        super().__init__(variance)
        self.calibration = calibration

    def parameter_ranges(self, target_variance: float) -> list[ParameterRange]:
        return [ParameterRange.around(NOISE, target_variance, _FIRST_NOISE, _NOISE)]

    @property
    def evidence_measure(self) -> str:
        return "density of codes"

    def class_probabilities(self, mean: Tensor, variance: Tensor, classes: int) -> Tensor:
        assert self.calibration is not None
        return mean.new_tensor(np.exp(self.calibration.log_probabilities(mean.cpu().numpy())))
