"""A fitted deep or convolutional GP."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Categorical, MixtureSameFamily

from occamgp.deep.architectures import Architecture
from occamgp.deep.stack import Stack
from occamgp.deep.training import Course
from occamgp.evidence import Evidence, as_json
from occamgp.fitted import deep_words
from occamgp.fitted.mixtures import Mixture, MixtureRows
from occamgp.fitted.model import FittedModel, KeptRows, Spread, TableModel, refuse_joint_or_known
from occamgp.fitted.summary import Section
from occamgp.invariance.inputs import Form
from occamgp.likelihoods.gaussian import TrainableGaussian
from occamgp.tables.features import Features
from occamgp.tables.standardised import Standardiser
from occamgp.tables.table import Floats


@dataclass(frozen=True, kw_only=True, eq=False)
class DeepModel(FittedModel):
    """Attributes:
    depths: The bound of each depth that was tried.
    rows: How many the fit was given, with or without a target.
    centre, scale: The stack is of (y - centre) / scale.
    classes, counts: The labels or None, and how many training rows had each.
    """

    name: str
    architecture: Architecture
    stack: Stack
    evidence: Evidence
    depths: dict[int, Evidence]
    course: Course
    rows: int
    centre: float
    scale: float
    classes: NDArray[Any] | None
    counts: list[int]
    warnings: list[str]

    @property
    def evidences(self) -> list[Evidence]:
        return [self.evidence]

    @property
    def stop_reason(self) -> str:
        return self.course.stop_reason

    @property
    def labels(self) -> NDArray[Any] | None:
        return self.classes

    @property
    def target_names(self) -> list[str]:
        return [self.name]

    @property
    def noise_variance(self) -> float:
        likelihood = self.stack.likelihood
        assert isinstance(likelihood, TrainableGaussian)
        return float(likelihood.variance.detach()) * self.scale**2

    def _stack_probabilities(self, x: Tensor) -> Floats:
        if not len(x):
            return np.empty((0, len(self.counts)))
        found = self.stack.predict(x)
        assert isinstance(found, Categorical)
        return np.asarray(found.probs.cpu().numpy())

    def facts(self) -> dict[str, Any]:
        noise = {"noise_variance": self.noise_variance} if self.classes is None else {}
        return (super().facts() | noise) | {
            "kernel": self.architecture.kernel,
            "layers": self.architecture.layers,
            "depths": {depth: as_json(each) for depth, each in self.depths.items()},
            "likelihood": self.stack.likelihood.builtin_name,
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class DeepTableModel(DeepModel, TableModel):
    """With `mixes_unseen`, a new category may be like any known one. Format 5 lacks it."""

    mixes_unseen: bool = False
    training: KeptRows
    features: Features
    standardiser: Standardiser

    @property
    def target_features(self) -> list[Features]:
        return [self.features]

    def _stack_inputs(self, encoded: Floats) -> Tensor:
        return torch.from_numpy(self.standardiser(self.features.inputs(encoded)))

    def _paths(self, encoded: Floats, latent: bool) -> Floats:
        """(2, n, paths) the means and the deviations, as the stack gives them."""
        found = self.stack.predict(self._stack_inputs(encoded), latent=latent)
        assert isinstance(found, MixtureSameFamily)
        each = found.component_distribution
        return np.asarray(torch.stack([each.mean, each.stddev]).cpu().numpy())

    def mixture(self, encoded: Floats, *, latent: bool = False) -> Mixture:
        """All rows have one noise, so a missing number varies from path to path instead."""
        paths = self._paths(encoded, latent)
        rows, fillings = self.features.stand_ins(encoded, every=True, unseen=self.mixes_unseen)
        if filled := [self._paths(each, latent) for each in fillings if len(rows)]:
            means = paths[0, rows].mean(axis=1)
            paths = paths.repeat(len(filled), axis=2) if paths.shape[2] == 1 else paths
            for turn, own in enumerate(filled):
                paths[:, rows, turn :: len(filled)] = own[..., turn % own.shape[2] :: len(filled)]
            # Where training saw such gaps, the model has learned what they say of the mean.
            known = np.isnan(encoded[rows][:, self.features.flagged]).any(axis=1)
            paths[0, rows] += (known * (means - paths[0, rows].mean(axis=1)))[:, None]
        return Mixture(self.centre + self.scale * paths[0], self.scale * paths[1])

    def predictives(
        self, encoded: Floats, spread: Spread, *, latent: bool, known: Floats | None = None
    ) -> Iterator[MixtureRows]:
        refuse_joint_or_known(spread, known)
        return iter([MixtureRows(partial(self.mixture, latent=latent), encoded)])

    def probabilities(self, encoded: Floats) -> Floats:
        return self.features.mean_over_gaps(
            lambda rows: self._stack_probabilities(self._stack_inputs(rows)),
            encoded,
            unseen=self.mixes_unseen,
        )

    def sections(self) -> list[Section]:
        return [deep_words.section(self, deep_words.table_lines(self))]


@dataclass(frozen=True, kw_only=True, eq=False)
class DeepImageModel(DeepModel):
    form: Form

    def encode(self, X: Any, estimator: str) -> Tensor:
        return self.form.new_planes(X)

    def probabilities(self, encoded: Tensor) -> Floats:
        return self._stack_probabilities(encoded)

    def sections(self) -> list[Section]:
        return [deep_words.section(self, deep_words.image_lines(self))]
