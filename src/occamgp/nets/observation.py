"""How a network's outputs meet its targets: with Gaussian noise, or as the logits of labels.

Outputs come flat, (B, W). A head sees them as T positions, such as tokens or pixels, of C units.
A target that is NaN, or a label of -100, is missing.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from occamgp import checks, evidence
from occamgp.errors import InputError
from occamgp.evidence import Evidence
from occamgp.nets.rows import IGNORED

GAUSSIAN, SOFTMAX, BERNOULLI, ONE_HOT = "gaussian", "softmax", "bernoulli", "one_hot"
MEASURES = {
    GAUSSIAN: "density",
    SOFTMAX: "probability",
    BERNOULLI: "probability",
    ONE_HOT: "density of codes",
}


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _signed(targets: Tensor) -> Tensor:
    """Bools have no arithmetic, and a byte would take -100 for 156."""
    return targets if targets.is_floating_point() else targets.long()


def _is_known(targets: Tensor, *, labels: bool) -> Tensor:
    return ~targets.isnan() & ~(labels & (_signed(targets) == IGNORED))


def _is_binary(targets: Tensor) -> bool:
    """Zeros and ones, unless they are one-hot codes."""
    known = targets[_is_known(targets, labels=True)]
    codes = targets[0].numel() > 1 and bool((targets.flatten(1).sum(1) == 1).all())
    return known.unique().tolist() == [0, 1] and not (codes and targets.is_floating_point())


def _class_axis(one: tuple[int, ...], wanted: tuple[int, ...]) -> int | None:
    """Of a row's outputs. Images have it first, and tokens last."""
    if not _squeezed(wanted):
        return -1 if len(_squeezed(one)) == 1 else None
    axes = (0, -1) if len(one) > 2 else (-1, 0)
    return next(
        (a for a in axes if _squeezed(one[1:] if a == 0 else one[:-1]) == _squeezed(wanted)), None
    )


def _check_labels(targets: Tensor, classes: int, remedy: str) -> None:
    labels = targets[_is_known(targets, labels=True)].double()
    for wrong in labels[(labels != labels.round()) | (labels < 0) | (labels >= classes)][:1]:
        raise InputError(
            f"Labels must be whole numbers from 0 to {classes - 1:,}, but one is {float(wrong):g}; "
            f"renumber them, mark those to leave out by {IGNORED}, or {remedy}."
        )


@dataclass(frozen=True, eq=False)
class Observation:
    """One head.

    Attributes:
        width: How many units a position has.
        targets: All the loader's; where their lengths vary, padded with missing ones.
        units_first: Whether the units come before the positions, as channels do.
        scales: (width,) each unit's noise variance over the common one, if they differ.
    """

    name: str
    width: int
    targets: Tensor
    units_first: bool = False
    scales: Tensor | None = None

    @classmethod
    def of(cls, given: object, outputs: Tensor, targets: Tensor, first: Tensor) -> "Observation":
        """`outputs` and `first` are those of a few rows, and their targets."""
        name = checks.one_of("likelihood", given, ("auto", *MEASURES))
        one, wanted = tuple(outputs.shape[1:]), tuple(first.shape[1:])
        alike = _squeezed(one) == _squeezed(wanted)
        if automatic := name == "auto":
            name = GAUSSIAN if targets.is_floating_point() else SOFTMAX
            name = BERNOULLI if alike and (name == SOFTMAX or _is_binary(targets)) else name
        shapes = f"For each row the model gives shape {one}, and the target has shape {wanted}."
        numbers = "the targets as floats" if automatic else f"likelihood={GAUSSIAN!r}"
        if name in (GAUSSIAN, BERNOULLI):
            if not alike:
                remedy = "the labels as torch.long" if automatic else f"likelihood={SOFTMAX!r}"
                raise InputError(f"{shapes} They must be alike. For classes, give {remedy}.")
            if name == BERNOULLI:
                _check_labels(targets, 2, f"give one output for each class, or {numbers}")
            # Several axes hold positions, which share one noise.
            return cls(name, math.prod(one) if len(_squeezed(one)) == 1 else 1, targets)
        if (axis := _class_axis(one, wanted)) is None:
            raise InputError(
                f"{shapes} Classes need one output for each class, at least two, and a label for "
                f"each row, token or pixel. For regression, give {numbers}."
            )
        found = cls(name, math.prod(one) // math.prod(wanted), targets, units_first=axis == 0)
        _check_labels(targets, found.width, "add outputs")
        cells = found.cells(outputs.reshape(len(outputs), -1)).float()
        if name == SOFTMAX and (cells >= 0).all() and ((cells.sum(2) - 1).abs() < 1e-4).all():
            raise InputError("The model gives probabilities, not logits; remove its softmax.")
        return found

    @property
    def heads(self) -> list["Observation"]:
        return [self]

    def with_heads(self, heads: list["Observation"]) -> "Observation":
        return heads[0]

    def apart(self, outputs: Tensor) -> list[Tensor]:
        return [outputs]

    def paired(self, targets: Tensor) -> list[Tensor]:
        return [targets]

    @property
    def has_noise(self) -> bool:
        return self.name in (GAUSSIAN, ONE_HOT)

    @property
    def has_classes(self) -> bool:
        """Whether one label stands for all the units of a position."""
        return self.name in (SOFTMAX, ONE_HOT)

    @property
    def size(self) -> int:
        """Of the longest row's outputs."""
        return math.prod(self.targets.shape[1:]) * (self.width if self.has_classes else 1)

    def rank_at(self, size: int) -> int:
        """Of the likelihood's Hessian in so many outputs of a row."""
        return size - size // self.width * (self.name == SOFTMAX)

    @property
    def rank(self) -> int:
        return self.rank_at(self.size)

    def cells(self, outputs: Tensor) -> Tensor:
        """(..., T, C) from (..., W)."""
        if self.units_first:
            return outputs.unflatten(-1, (self.width, -1)).mT  # type: ignore[no-any-return]
        return outputs.unflatten(-1, (-1, self.width))  # type: ignore[no-any-return]

    def flat(self, cells: Tensor) -> Tensor:
        return (cells.mT if self.units_first else cells).flatten(-2)

    def wanted(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, C or 1) with zeros for the missing ones, and which are known."""
        targets = _signed(targets).reshape(len(targets), -1, 1 if self.has_classes else self.width)
        known = _is_known(targets, labels=self.name != GAUSSIAN)
        return targets.where(known, torch.zeros_like(targets)), known

    def known(self, targets: Tensor) -> Tensor:
        """(B, T, C or 1)."""
        return self.wanted(targets)[1]

    @property
    def counts(self) -> Tensor:
        """(C,) how many of each unit's targets are known."""
        return self.known(self.targets).sum((0, 1)).double().expand(self.width)

    @property
    def count(self) -> int:
        """Of the numbers that have noise."""
        return int(self.counts.sum()) * self.has_noise

    @property
    def log_scale(self) -> float:
        """The sum of the logarithms of those numbers' `scales`."""
        return 0.0 if self.scales is None else float(self.counts @ self.scales.log())

    @property
    def _means(self) -> Tensor:
        """(C,) of the targets, or of the labels' codes."""
        values, known = self.wanted(self.targets)
        if self.has_classes:
            return torch.bincount(values[known].long(), minlength=self.width) / self.counts
        return values.double().sum((0, 1)) / self.counts.clamp(min=1)

    @property
    def variances(self) -> Tensor:
        """(C,) a scale for each unit's noise."""
        if self.name != GAUSSIAN:
            return torch.full((self.width,), 1 / self.width, dtype=torch.float64)
        values, known = self.wanted(self.targets)
        found = ((values - self._means) * known).square().sum((0, 1)) / self.counts.clamp(min=1)
        return found.where(found > 0, float(found.mean()) or 1.0)

    @property
    def variance(self) -> float:
        """A scale for the common noise."""
        return float(
            (self.variances if self.scales is None else self.variances / self.scales).mean()
        )

    @property
    def constant_misfit(self) -> float:
        """Over all rows, of the best prediction that ignores the inputs."""
        means, counts = self._means, self.counts
        if self.name == GAUSSIAN:
            return (
                float(counts @ (self.variances / (1 if self.scales is None else self.scales))) / 2
            )
        if self.name == ONE_HOT:
            return float(counts @ (means * (1 - means))) / 2
        entropies = torch.special.entr(means) + torch.special.entr(1 - means) * (
            self.name == BERNOULLI
        )
        return float(counts @ entropies)

    def is_out_of_reach(self, outputs: Tensor) -> bool:
        """Whether ordinary steps would fail to take these first outputs to the targets."""
        if self.name != GAUSSIAN:
            return False
        start, spread = self.cells(outputs.cpu().double()), float(self.variances.mean()) ** 0.5
        offset = (self._means - start.mean((0, 1))).abs().max()
        return bool(offset > 10 * spread or spread > 30 * max(1.0, float(start.abs().max())))

    def misfits(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(B, T, C or 1) half the squared errors over the `scales`, or the labels' log losses."""
        cells = self.cells(outputs.reshape(len(targets), -1))
        cells = cells.to(torch.promote_types(cells.dtype, torch.float32))
        values, known = self.wanted(targets.to(cells.device))
        if self.name == SOFTMAX:
            return -cells.log_softmax(2).gather(2, values.long()) * known
        if self.name == ONE_HOT:
            values = functional.one_hot(values.long()[..., 0], self.width)
        if self.name == BERNOULLI:
            return -functional.logsigmoid(cells * (2 * values.to(cells) - 1)) * known
        halves = (cells - values.to(cells)).square() * known / 2
        return halves if self.scales is None else halves / self.scales.to(cells)

    def misfit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.misfits(outputs, targets).sum()

    def rooted(self, white: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """(K, B, W) a root of the misfit's Hessian in the outputs, times `white` (K, B, rank)."""
        cells, known = self.cells(outputs), self.known(targets.to(outputs.device))
        white = white.unflatten(2, (cells.shape[1], -1))
        if self.name == SOFTMAX:
            # A reflection clears the last of the C usual vectors, and saves its backward pass.
            root = (cells.log_softmax(2) / 2).exp()
            along = (white * root[..., :-1]).sum(3, keepdim=True)
            last = -along / (1 + root[..., -1:])
            found = root * torch.cat([white, last], 3) - root.square() * (
                along + last * root[..., -1:]
            )
        elif self.name == BERNOULLI:
            found = (
                white * ((functional.logsigmoid(cells) + functional.logsigmoid(-cells)) / 2).exp()
            )
        else:
            found = white if self.scales is None else white * self.scales.rsqrt().to(white)
        return self.flat(found * known)

    def probabilities(self, outputs: Tensor) -> Tensor:
        """In the outputs' own layout."""
        return (
            outputs.sigmoid()
            if self.name == BERNOULLI
            else self.flat(self.cells(outputs).softmax(-1))
        )

    def predicted(self, outputs: Tensor, shaped: Tensor) -> Tensor:
        """Means or the likeliest labels, from outputs (n, W) and the same in the model's shape."""
        if self.has_classes:
            labels = self.cells(outputs).argmax(2)
            places = shaped.shape[2:] if self.units_first else shaped.shape[1:-1]
            return labels.reshape(len(labels), *places) if self.size > self.width else labels[:, 0]
        found = (
            shaped.reshape(-1, *self.targets.shape[1:]) if outputs.shape[1] == self.size else shaped
        )
        return found if self.name == GAUSSIAN else (found > 0).long()

    def labelled(self, found: Evidence) -> Evidence:
        """With the rows and fingerprint that a GP of these targets would have."""
        values, known = (each.flatten(0, 1).T for each in self.wanted(self.targets))
        columns = (each[own].double().numpy() for each, own in zip(values, known, strict=True))
        marks = evidence.total([evidence.of_targets(Evidence(), each) for each in columns])
        return replace(found, rows=marks.rows, targets=marks.targets, measure=MEASURES[self.name])
