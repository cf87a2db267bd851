"""One target's training rows, made ready for algebra again from what the model keeps."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from occamgp.auto.problem import NOISE_FLOOR, Scales, scales_of
from occamgp.auto.resumption import Earlier
from occamgp.errors import InputError
from occamgp.gp.data import Data, Groups
from occamgp.gp.model import Model
from occamgp.likelihoods.named import name_of
from occamgp.storage.model import Regression, TargetModel, Training
from occamgp.tables.table import Floats


def training_of(model: Regression) -> Training:
    if model.targets[0].account.sampled_rows:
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


class TrainingRows:
    """The n rows that have this target, in the user's order.

    Attributes:
        present: (N,) which of all the rows they are.
        encoded, values: (n, D) and (n,) their inputs and targets.
        centred: (n,) the targets as the GP sees them: warped, and less the mean.
        log_slopes: (n,) what the warp adds to each one's log density.
    """

    def __init__(self, training: Training, index: int, target: TargetModel) -> None:
        self.target, self.device = target, target.posterior.centre.device
        self.present = ~np.isnan(training.targets[:, index])
        self.encoded = training.encoded[self.present]
        self.values = values = training.targets[self.present, index]
        warp, noise = target.warp, target.noise
        self.centred = (values if warp is None else warp(values)) - target.mean
        self.log_slopes = np.zeros(len(values)) if warp is None else warp.log_slope(values)
        self.inputs = target.features.inputs(self.encoded)
        self.noise_features = target.features.noise_features(self.encoded)
        self._relative_noise = np.ones(len(values))
        if noise.known and noise.per_row is not None:
            self._relative_noise = noise.per_row[self.present] / noise.variance

    @property
    def known_noise(self) -> Floats | None:
        noise = self.target.noise
        return noise.variance * self._relative_noise if noise.known else None

    def groups(self, which: slice | np.ndarray = slice(None), seed: int = 0) -> Groups:
        return Groups(
            self.inputs[which],
            seed,
            self.device,
            relative_noise=self._relative_noise[which],
            noise_features=self.noise_features[which],
            noise_form=self.target.noise.form,
        )

    def model_of(self, data: Data) -> Model:
        if self.target.likelihood is not None:
            raise InputError(
                f"This needs Gaussian noise, and the model has the likelihood "
                f"{name_of(self.target.likelihood)!r}; see summary() and leave_one_out() instead."
            )
        return Model(data, self.target.kernel, self.target.noise.variance, self.target.noise.shape)

    @cached_property
    def _groups(self) -> Groups:
        return self.groups()

    @cached_property
    def model(self) -> Model:
        return self.model_of(self._groups.merge(self.centred))

    def unmerged(self) -> tuple[Tensor, Tensor, Tensor]:
        """(n,) each row's place in `model`, its centred target and its noise variance."""
        group, centred, relative = (
            torch.from_numpy(each).to(self.device)
            for each in (self._groups.group, self.centred, self._relative_noise)
        )
        return group, centred, self.model.levels[group] * relative

    def scales(self) -> Scales:
        """With the target's variance as it was at the fit."""
        noise, variance = self.target.noise, self.target.account.noise_floor / NOISE_FLOOR
        known = noise.variance if noise.known else None
        return scales_of(self.inputs, self.target.features.categorical_inputs, variance, known)

    def earlier(self) -> Earlier:
        target, account = self.target, self.target.account
        return Earlier(
            noise_variance=target.noise.variance,
            noise_shape=target.noise.shape,
            tied=account.tied,
            posterior=target.posterior,
            method_name=target.evidence.method,
            size=account.neighbours or account.inducing,
            distinct_rows=account.distinct_rows,
        )

    def among_all(self, values: Floats) -> Floats:
        """(N,) from (n,), with NaN where a row lacks this target."""
        out = np.full(len(self.present), np.nan)
        out[self.present] = values
        return out


def training_rows(model: Regression) -> list[TrainingRows]:
    return [TrainingRows(training_of(model), i, target) for i, target in enumerate(model.targets)]
