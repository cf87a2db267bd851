"""Maps to the probabilities of classes, fitted to the predictions of left-out rows."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from occamgp.numerics.optimise import Evaluation, maximise
from occamgp.parameters import Vector

_POWERS, _POWER_SPREAD = np.geomspace(0.5, 4.0, 61), 0.5  # the second of its logarithm's prior


def _doubted(labels: np.ndarray, classes: int) -> Vector:
    """(n, C) codes that doubt each label by 1 / (n + 2), after Platt (1999).

    A few rows without an error then give no certainty.
    """
    doubt = 1 / (len(labels) + 2)
    truth = np.full((len(labels), classes), doubt / (classes - 1))
    truth[np.arange(len(labels)), labels] = 1 - doubt
    return truth


def sharpened(probabilities: Vector, power: float) -> Vector:
    """(n, C) raised to a power, and normalised again."""
    raised = probabilities**power
    return np.asarray(raised / raised.sum(axis=1, keepdims=True))


def best_power(probabilities: Vector, labels: np.ndarray) -> float:
    """For `sharpened` to predict these labels (n,) from their left-out probabilities (n, C)."""
    truth, logarithms = _doubted(labels, probabilities.shape[1]), np.log(probabilities + 1e-300)
    scores = [np.sum(truth * log_softmax(power * logarithms, axis=1)) for power in _POWERS]
    return float(_POWERS[np.argmax(scores - 0.5 * (np.log(_POWERS) / _POWER_SPREAD) ** 2)])


@dataclass(frozen=True)
class Calibration:
    """A class's logit is linear m + curved asinh(m / width), for the mean m of its code.

    Where classes overlap the means are already probabilities, which the curve then leaves as they
    are. Where they do not, the straight part sharpens them. The likeliest class never changes.
    """

    linear: float
    curved: float
    width: float

    def log_probabilities(self, means: Vector) -> Vector:
        logits = self.linear * means + self.curved * np.arcsinh(means / self.width)
        return np.asarray(log_softmax(logits, axis=1))


def calibrate(means: Vector, labels: np.ndarray) -> tuple[Calibration, float]:
    """The map that best predicts these labels (n,) from left-out means (n, C), and its log loss."""
    truth = _doubted(labels, means.shape[1])

    def score(point: Vector) -> Evaluation:
        linear, curved, width = np.exp(point).tolist()
        logarithms = Calibration(linear, curved, width).log_probabilities(means)
        ratios, errors = means / width, truth - np.exp(logarithms)
        slopes = linear * means, curved * np.arcsinh(ratios), -curved * ratios / np.hypot(1, ratios)
        gradient = np.array([np.sum(errors * each) for each in slopes])
        return Evaluation(float(np.sum(truth * logarithms)), gradient)

    limits = np.log([1e-3, 1e-3, 1e-3]), np.log([100.0, 10.0, 1.0])
    best = maximise(
        score, np.array([1.0, math.log(0.5), math.log(0.05)]), limits, gain=1e-3, most=100
    )
    return Calibration(*np.exp(best.point).tolist()), -best.value / len(labels)
