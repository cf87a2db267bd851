"""The numbers behind a classifier's summary and pictures."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from occamgp.fitted.relevance import InputFindings, KernelFindings
from occamgp.tables.layout import NUMBER
from occamgp.tables.table import Floats

if TYPE_CHECKING:
    from occamgp.fitted.gp_model import GPModel

MOST_SHOWN = 10  # classes


class OfClasses(InputFindings):
    """Attributes:
    labels: Of the `encoded` rows.
    checked: Some rows' probabilities and labels, and what rows those are.
    """

    response = "the classes of {}"
    classes: NDArray[Any]
    counts: NDArray[np.intp]
    labels: Floats
    probabilities: Callable[[Floats], Floats]
    checked: tuple[Floats, NDArray[np.intp], str]

    @cached_property
    def shown(self) -> list[int]:
        """The commonest classes' numbers, in their own order."""
        return sorted(np.argsort(-self.counts, kind="stable")[:MOST_SHOWN].tolist())

    def _response(self, encoded: Floats) -> Floats:
        shares = self.counts / self.counts.sum()
        return np.asarray(self.probabilities(encoded) / np.sqrt(1 - shares @ shares))

    @cached_property
    def confusion(self) -> np.ndarray:
        """(C, C) how many checked rows of each class are taken for each."""
        (said, labels, _), count = self.checked, len(self.classes)
        pairs = labels * count + said.argmax(axis=1)
        return np.bincount(pairs, minlength=count**2).reshape(count, count)

    @property
    def is_planar(self) -> bool:
        """Whether one map shows the whole model."""
        kinds = [self.layout.columns[column].kind for column in self.varying]
        return kinds == [NUMBER] * 2 and len(self.shown) == len(self.classes)


class ClassFindings(KernelFindings, OfClasses):
    def __init__(self, model: GPModel) -> None:
        (target,) = model.targets
        assert model.training is not None and target.classes is not None
        super().__init__(model, target, model.training.encoded)
        self.fitted = fitted = target.classes
        self.classes, self.counts = fitted.labels, fitted.counts
        self.labels, self.probabilities = model.training.targets[:, 0], model.probabilities
        self.checked = fitted.left_out, fitted.left_out_labels, "left-out rows"
