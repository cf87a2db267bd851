"""One target's training rows, made ready for algebra again from what the model keeps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.posterior import ExactPosterior
from occamgp.conditions import WEIGHT
from occamgp.errors import InputError
from occamgp.evidence import added_error, best_known
from occamgp.fitted.model import KeptRows
from occamgp.fitted.target import TargetModel
from occamgp.likelihoods.gaussian import NOISE_FLOOR
from occamgp.model.dataset import Dataset, Groups, unmerged
from occamgp.model.scales import Scales, scales_of, trust_in
from occamgp.policy import Policy
from occamgp.selection.averaging import Average
from occamgp.selection.resumption import Earlier, places
from occamgp.selection.tasks import relative_noise_of
from occamgp.tables.table import Floats
from occamgp.tiles import tiles_for

if TYPE_CHECKING:
    from occamgp.fitted.gp_model import GPModel


def training_of(model: GPModel) -> KeptRows:
    if model.targets[0].diagnostics.sampled_rows:
        raise InputError(
            "This model was streamed, and keeps no training rows; fit a part of the table that "
            "memory can hold to do more than predict."
        )
    if model.training is None:
        raise InputError(
            "This model comes from a file of format 1, which holds no training targets; fit it "
            "again to do more than predict."
        )
    return model.training


def counted_rows(targets: Floats, copies: NDArray[np.intp]) -> NDArray[np.bool_]:
    """(N,) those that have the target, and are no copies."""
    found = ~np.isnan(targets)
    found[copies[:, 0]] = False
    return np.asarray(found)


class TrainingRows:
    """The n rows that have this target, in the user's order.

    Attributes:
        present: (N,) which of all the rows they are.
        encoded, values: (n, D) and (n,) their inputs and targets.
        centred: (n,) the targets as the GP sees them: warped, and less the mean.
        relative_noise: (n,) each one's noise over the common level.
        log_slopes: (n,) what the warp adds to each one's log density.
    """

    def __init__(self, training: KeptRows, index: int, target: TargetModel, policy: Policy) -> None:
        self.target, self.policy, self.device = target, policy, target.posterior.centre.device
        self._training, self._index = training, index
        self.present = counted_rows(training.targets[:, index], target.copies)
        self.encoded = training.encoded[self.present]
        self.values = values = training.targets[self.present, index]
        self.inputs, warp = target.features.inputs(self.encoded), target.warp
        self.prior_means = target.gp.mean.at(self.inputs)
        self.centred = (values if warp is None else warp(values)) - self.prior_means
        self.log_slopes = np.zeros(len(values)) if warp is None else warp.log_slope(values)
        self.noise_features = target.features.noise_features(self.encoded)
        relative = np.ones(len(self.present))
        relative[list(target.outliers)] = list(target.outliers.values())
        self.relative_noise, self.conditions = (
            relative[self.present],
            training.conditions[self.present],
        )
        if WEIGHT in self.conditions.columns:
            self.relative_noise = relative_noise_of(self.conditions)
        if target.row_noises is not None and target.gp.noise.known:
            self.relative_noise = target.row_noises[self.present] / target.noise_variance

    def parts(self) -> Iterator[tuple[float, TrainingRows]]:
        """Under each component of the mixture, with its weight."""
        for weight, each in self.target.parts():
            same = each is self.target
            yield (
                weight,
                self if same else TrainingRows(self._training, self._index, each, self.policy),
            )

    def some(self, count: int) -> TrainingRows:
        """As if all but so many random rows lacked the target."""
        if len(self.values) <= count:
            return self
        targets = self._training.targets.copy()
        others = np.random.default_rng(0).permutation(np.flatnonzero(self.present))[count:]
        targets[others, self._index] = np.nan
        kept = replace(self._training, targets=targets)
        return TrainingRows(kept, self._index, self.target, self.policy)

    @property
    def known_noise(self) -> Floats | None:
        noise = self.target.gp.noise
        return noise.variance * self.relative_noise if noise.known else None

    def trust(self, targets: Floats) -> Floats:
        """(n,) each row's weight in the level and the scale of these targets."""
        known = self.known_noise
        return 1 / self.relative_noise if known is None else trust_in(targets, known)

    def groups(self, which: slice | np.ndarray = slice(None), seed: int = 0) -> Groups:
        return Groups(
            self.inputs[which],
            seed,
            self.device,
            relative_noise=self.relative_noise[which],
            noise_features=self.noise_features[which],
            gaps=len(self.target.gp.noise.form.gaps),
        )

    @cached_property
    def _groups(self) -> Groups:
        return self.groups()

    @cached_property
    def model(self) -> FiniteGP:
        """Where the targets are related, of all their rows."""
        data = self._among_related() if self.target.is_related else self._groups.merge(self.centred)
        return FiniteGP(self.target.gp, data)

    @cached_property
    def _places(self) -> NDArray[np.intp]:
        if not self.target.is_related:
            return self._groups.group
        shared = self.target.posterior.inputs
        return np.asarray(places(shared.new_tensor(self.inputs), shared).cpu().numpy())

    def _among_related(self) -> Dataset:
        """The shared posterior holds every row, and its weights give their targets back."""
        posterior, gp = self.target.posterior, self.target.gp
        assert isinstance(posterior, ExactPosterior)
        tiles, weights = tiles_for(gp.covariance, posterior.centre), posterior.weights
        targets = tiles.product(tiles.points(posterior.inputs), weights[:, None])[:, 0]
        targets += posterior.noise * weights
        data = unmerged(posterior.inputs.cpu().numpy(), targets.cpu().numpy(), self.device)
        counts = weights.new_tensor(np.bincount(self._places, minlength=len(weights)).clip(min=1))
        precisions = gp.noise.variance / posterior.noise
        return replace(data, counts=counts, precisions=precisions, centre=posterior.centre)

    def unmerged(self) -> tuple[Tensor, Tensor, Tensor]:
        """(n,) each row's place in `model`, its centred target and its noise variance."""
        group, centred, relative = (
            torch.from_numpy(each).to(self.device)
            for each in (self._places, self.centred, self.relative_noise)
        )
        return group, centred, self.model.levels[group] * relative

    def scales(self) -> Scales:
        """With the target's variance as it was at the fit."""
        variance = self.target.diagnostics.noise_floor / NOISE_FLOOR
        return scales_of(self.inputs, self.target.features.categorical_inputs, variance)

    def earlier(self) -> Earlier:
        target, diagnostics = self.target, self.target.diagnostics
        return Earlier(
            gp=target.gp,
            evidence=(value := best_known(target.evidence)),
            average=Average(
                components=target.components,
                gain=0.0
                if target.integrated is None
                else best_known(target.integrated) - value + target.observation_price,
                stderr=0.0
                if target.integrated is None
                else added_error(target.integrated, target.evidence),
                kernels=[],
            ),
            searched=bool(diagnostics.kernels),
            tied=diagnostics.tied,
            posterior=target.posterior,
            method=target.evidence.method,
            size=diagnostics.neighbours or diagnostics.inducing,
            distinct_rows=diagnostics.distinct_rows,
        )

    def among_all(self, values: Floats) -> Floats:
        """(N,) from (n,), with NaN where a row lacks this target. A copy has its original's."""
        out = np.full(len(self.present), np.nan)
        out[self.present] = values
        out[self.target.copies[:, 0]] = out[self.target.copies[:, 1]]
        return out


def training_rows(model: GPModel, policy: Policy) -> list[TrainingRows]:
    training = training_of(model)
    return [TrainingRows(training, i, target, policy) for i, target in enumerate(model.targets)]
