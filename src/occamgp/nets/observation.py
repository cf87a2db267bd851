"""How a network's outputs meet its targets: with Gaussian noise, or as the logits of classes."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from occamgp import checks, evidence
from occamgp.errors import InputError
from occamgp.evidence import Evidence

GAUSSIAN, SOFTMAX, ONE_HOT = "gaussian", "softmax", "one_hot"
_MEASURES = {GAUSSIAN: "density", SOFTMAX: "probability", ONE_HOT: "density of codes"}


def _check_labels(targets: Tensor, width: int, shapes: str, remedy: str) -> None:
    if width < 2 or targets[0].numel() != 1:
        raise InputError(
            f"{shapes} Classes need one output for each class, at least two, and one label for "
            f"each row. For regression, give {remedy}."
        )
    labels = targets.double()
    wrong = labels[(labels != labels.round()) | (labels < 0) | (labels >= width)]
    if len(wrong):
        raise InputError(
            f"The model has {width:,} outputs, so labels must be whole numbers from 0 to "
            f"{width - 1:,}, but one is {float(wrong[0]):g}; renumber them, or add outputs."
        )


@dataclass(frozen=True, eq=False)
class Observation:
    """`targets` are all the loader's, and `width` is the number of outputs for one row."""

    name: str
    width: int
    targets: Tensor

    @classmethod
    def of(cls, given: object, outputs: Tensor, targets: Tensor) -> "Observation":
        """`outputs` are those of a few rows. "auto" takes whole-number types for classes."""
        name = checks.one_of("likelihood", given, ("auto", *_MEASURES))
        if automatic := name == "auto":
            name = GAUSSIAN if targets.is_floating_point() else SOFTMAX
        one, wanted = tuple(outputs.shape[1:]), tuple(targets.shape[1:])
        shapes = f"For each row the model gives shape {one}, and the target has shape {wanted}."
        if name != GAUSSIAN:
            remedy = "the targets as floats" if automatic else f"likelihood={GAUSSIAN!r}"
            _check_labels(targets, math.prod(one), shapes, remedy)
        elif [size for size in one if size != 1] != [size for size in wanted if size != 1]:
            remedy = "the labels as torch.long" if automatic else f"likelihood={SOFTMAX!r}"
            raise InputError(f"{shapes} Regression needs them alike. For classes, give {remedy}.")
        sums = outputs.reshape(len(outputs), -1).float().sum(1)
        if name == SOFTMAX and (outputs >= 0).all() and ((sums - 1).abs() < 1e-4).all():
            raise InputError("The model gives probabilities, not logits; remove its softmax.")
        return cls(name, math.prod(one), targets)

    @property
    def has_noise(self) -> bool:
        return self.name != SOFTMAX

    @property
    def rank(self) -> int:
        """Of the likelihood's Hessian in one row's outputs."""
        return self.width - (not self.has_noise)

    @property
    def count(self) -> int:
        """Of the numbers that have noise."""
        return len(self.targets) * self.width * self.has_noise

    @property
    def variance(self) -> float:
        """A scale for the noise."""
        if self.name != GAUSSIAN:
            return 1 / self.width
        return float(self.targets.double().var(0, correction=0).mean()) or 1.0

    @property
    def constant_misfit(self) -> float:
        """Over all rows, of the best prediction that ignores the inputs."""
        if self.name == GAUSSIAN:
            return self.count * self.variance / 2
        counts = self.targets.unique(return_counts=True)[1].double()
        shares = counts / len(self.targets)
        return float(counts @ (-shares.log() if self.name == SOFTMAX else (1 - shares) / 2))

    def check_std(self, asked: bool) -> None:
        if asked and self.name != GAUSSIAN:
            raise InputError("Classes have no standard deviation; use predict_proba.")

    def is_out_of_reach(self, outputs: Tensor) -> bool:
        """Whether ordinary steps would fail to take these first outputs to the targets."""
        if self.name != GAUSSIAN:
            return False
        start, spread = outputs.cpu().double().reshape(-1, self.width), self.variance**0.5
        offset = (self.targets.double().reshape(-1, self.width).mean(0) - start.mean(0)).abs().max()
        return bool(offset > 10 * spread or spread > 30 * max(1.0, float(start.abs().max())))

    def misfit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Over a batch: half the sum of squared errors, or minus the log likelihood of classes."""
        outputs, targets = outputs.reshape(len(targets), self.width), targets.to(outputs.device)
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if self.name == SOFTMAX:
            return torch.nn.functional.cross_entropy(
                outputs, targets.long().flatten(), reduction="sum"
            )
        if self.name == ONE_HOT:
            targets = torch.nn.functional.one_hot(targets.long().flatten(), self.width)
        wanted = targets.to(outputs).reshape(outputs.shape)
        return torch.nn.functional.mse_loss(outputs, wanted, reduction="sum") / 2

    def roots(self, outputs: Tensor) -> Tensor:
        """(rank, B, C) vectors whose outer products sum to the misfit's Hessian in the outputs."""
        if self.has_noise:
            return unit_vectors(outputs)
        root = (outputs.log_softmax(dim=1) / 2).exp()
        weights = root.T[:, :, None]
        every = weights * (unit_vectors(outputs) - root.square())
        # They are dependent, so a reflection clears the last, and saves its backward pass.
        return every[:-1] - every[-1] * weights[:-1] / (1 + weights[-1])

    def labelled(self, found: Evidence) -> Evidence:
        """With the rows and fingerprint that a GP of these targets would have."""
        columns = self.targets.double().reshape(len(self.targets), -1).T.numpy()
        marks = evidence.total([evidence.of_targets(Evidence(), each) for each in columns])
        return replace(found, rows=marks.rows, targets=marks.targets, measure=_MEASURES[self.name])


def unit_vectors(outputs: Tensor) -> Tensor:
    """(C, B, C) for outputs (B, C)."""
    identity = torch.eye(outputs.shape[1], dtype=outputs.dtype, device=outputs.device)
    return identity[:, None].expand(-1, len(outputs), -1)
