"""What a fit of invariances leaves, as plain values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp.invariance.inputs import Form
from occamgp.invariance.search import Found
from occamgp.invariance.solving import Solved
from occamgp.likelihoods.calibration import Calibration
from occamgp.likelihoods.classes import Bernoulli
from occamgp.parameters import Vector
from occamgp.transforms.augmenter import Augmenter


@dataclass(frozen=True, kw_only=True, eq=False)
class Invariances:
    """Of `rows` inputs. `classes` is 0 for regression; `stop_reason` is as in `Budget`."""

    form: Form
    rows: int
    classes: int
    found: Found
    stop_reason: str
    warnings: list[str]

    @property
    def ranges(self) -> dict[str, float]:
        names = self.found.subset.orbits.chain.names
        return dict(zip(names, self.found.setting.ranges.tolist(), strict=True))

    @property
    def symmetry(self) -> str | None:
        group = self.found.subset.orbits.group
        return group.name if len(group) > 1 else None

    def augmenter(self) -> Augmenter:
        orbits, ranges = self.found.subset.orbits, torch.from_numpy(self.found.setting.ranges)
        return Augmenter(orbits.chain, ranges, orbits.group, self.form.shape)


@dataclass(frozen=True, kw_only=True, eq=False)
class InvariantPredictor:
    """Attributes:
    offsets: (R,) the functions' prior means.
    classes: None for regression.
    calibration: From the means of one-hot codes to probabilities; None for a logit.
    checks: Scores by name, on `checked` rows that are each predicted from the others.
    """

    solved: Solved
    offsets: Vector
    classes: NDArray[Any] | None
    calibration: Calibration | None
    checks: dict[str, float]
    checked: int

    def probabilities(self, images: Tensor) -> Vector:
        means, variances = self.solved.marginals(images, variances=self.calibration is None)
        if self.calibration is None:
            return logistic_probabilities(means, variances)
        return np.exp(self.calibration.log_probabilities(means.numpy() + self.offsets))


def logistic_probabilities(means: Tensor, variances: Tensor) -> Vector:
    """(n, 2) from the logit's marginals (n, 1)."""
    return Bernoulli().class_probabilities(means, variances, 2).cpu().numpy()
