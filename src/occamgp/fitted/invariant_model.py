"""A fitted invariant GP."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from occamgp.errors import InputError
from occamgp.evidence import Evidence
from occamgp.fitted import invariance_words as words
from occamgp.fitted.model import FittedModel, Spread, refuse_joint_or_known
from occamgp.fitted.prediction import Predictive
from occamgp.fitted.summary import Section
from occamgp.invariance.model import Invariances, InvariantPredictor
from occamgp.tables.table import Floats


@dataclass(frozen=True, eq=False)
class InvariantModel(FittedModel):
    """It has no `predictor` if the fit was asked only for the ranges."""

    invariances: Invariances
    predictor: InvariantPredictor | None

    @property
    def complete(self) -> InvariantPredictor:
        if self.predictor is None:
            raise InputError("This fit learned only the ranges; fit again without ranges_only.")
        return self.predictor

    @property
    def evidences(self) -> list[Evidence]:
        return [] if self.predictor is None else [self.predictor.solved.evidence]

    @property
    def stop_reason(self) -> str:
        return self.invariances.stop_reason

    @property
    def labels(self) -> NDArray[Any] | None:
        return None if self.predictor is None else self.predictor.classes

    @property
    def input_columns(self) -> tuple[int, list[str] | None]:
        return math.prod(self.invariances.form.shape), self.invariances.form.names

    def encode(self, X: Any, estimator: str) -> Tensor:
        return self.invariances.form.new_planes(X)

    def predictives(
        self, encoded: Tensor, spread: Spread, *, latent: bool, known: Floats | None = None
    ) -> Iterator[Predictive]:
        refuse_joint_or_known(spread, known)
        solved, zeros = self.complete.solved, np.zeros(len(encoded))
        means, variances = solved.marginals(encoded, variances=spread is not None)
        noise = 0.0 if latent else solved.noise_variance
        variance = zeros if spread is None else variances[:, 0].numpy() + noise
        return iter(
            [Predictive(means[:, 0].numpy() + self.complete.offsets, variance, None, zeros)]
        )

    def probabilities(self, encoded: Tensor) -> Floats:
        return self.complete.probabilities(encoded)

    def sections(self) -> list[Section]:
        return [words.section(self.invariances, self.predictor)]

    def facts(self) -> dict[str, Any]:
        learned = self.invariances
        shown, (calls, unmatched) = words.measures(learned), words.torchvision_calls(learned)
        return super().facts() | {
            "rows": learned.rows,
            "task": "classification" if learned.classes else "regression",
            "shape": learned.form.shape,
            "invariances": learned.ranges,
            "readable": {
                name: {"value": shown[name].of(value), "unit": shown[name].unit}
                for name, value in learned.ranges.items()
            },
            "symmetry": learned.symmetry,
            "symmetries": learned.found.symmetries,
            "evidence_gain": learned.found.gain,
            "evidence_rows": len(learned.found.subset),
            "torchvision": calls,
            "not_in_torchvision": unmatched,
        }
