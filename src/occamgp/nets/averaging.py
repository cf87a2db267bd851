"""A network made invariant by averaging its outputs over transformed copies of each input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from occamgp.evidence import Evidence
from occamgp.nets.calling import called, placed
from occamgp.nets.rows import Several, like, parts_of
from occamgp.transforms import Affine, Deformation, Shift
from occamgp.transforms.augmenter import Augmenter
from occamgp.transforms.base import Chain
from occamgp.transforms.draws import even_draws
from occamgp.transforms.groups import NO_SYMMETRY

_PREDICTING_COPIES = 32


class Copies:
    """From inputs (B, ...) to S transformed copies (S, B, ...), with the same draws for each.

    Attributes:
        ranges: (K,) the chain's half-ranges.
        noise: (S, Q) the draws.
    """

    def __init__(self, chain: Chain, ranges: Tensor, count: int, *, signals: bool) -> None:
        self.chain, self.ranges, self.signals = chain, ranges, signals
        moves = [
            index is not None and float(ranges.detach()[index]) > 0
            for index in chain.noise_ranges()
        ]
        self.noise = self._even = torch.from_numpy(even_draws(count, moves))

    def redraw(self) -> None:
        """Each draw becomes uniform, and together they stay evenly spread."""
        size = self._even.shape[1]
        self.noise = (self._even + 2 * torch.rand(size, dtype=torch.float64)) % 2 - 1

    def planes(self, inputs: Tensor) -> Tensor:
        """(B, C, H, W)."""
        size = (1, inputs.shape[-1]) if self.signals else inputs.shape[-2:]
        precision = torch.promote_types(inputs.dtype, torch.float32)
        return inputs.reshape(len(inputs), -1, *size).to(precision)

    def __call__(self, inputs: Tensor) -> Tensor:
        planes, noise = self.planes(inputs), self.noise
        if all(type(part) in (Affine, Shift, Deformation) for part in self.chain.parts):
            # These move all channels alike, so a whole batch can pass as one image.
            stacked = planes.flatten(0, 1).expand(len(noise), -1, -1, -1)
            found = self.chain.apply(stacked, self.ranges, noise)
        else:
            found = torch.stack([self.chain.apply(planes, self.ranges, n[None]) for n in noise])
        return found.reshape(-1, *inputs.shape).to(inputs.dtype)

    def one_each(self, inputs: Tensor) -> Tensor:
        """(B, ...) with a fresh draw for each input."""
        noise = 2 * torch.rand(len(inputs), self.chain.noise_size) - 1
        return self.chain.apply(self.planes(inputs), self.ranges, noise).view_as(inputs).to(inputs)

    @contextmanager
    def differentiable(self) -> Iterator[Tensor]:
        """Gives the ranges as a leaf, which the copies made meanwhile depend on."""
        plain, self.ranges = self.ranges, self.ranges.clone().requires_grad_()
        try:
            yield self.ranges
        finally:
            self.ranges = plain


class InvariantNet(nn.Module):
    """The mean of `model`'s outputs over fixed draws from the learned transformations.

    Attributes:
        model: The network that was trained.
        evidence_: The Laplace `Evidence` that the method maximises, or None if it has none.
        history_: The half-ranges after each of their steps.
    """

    _ranges: Tensor

    def __init__(
        self,
        model: nn.Module,
        learned: Copies,
        shape: tuple[int, ...],
        history: list[Tensor],
    ) -> None:
        super().__init__()
        self.model, self._shape = model, shape
        self.register_buffer("_ranges", learned.ranges.detach().clone())
        chain = learned.chain
        self._copies = Copies(chain, self._ranges, _PREDICTING_COPIES, signals=learned.signals)
        self.history_ = dict(zip(chain.names, np.array([*map(list, history)]).T, strict=True))
        self.evidence_: Evidence | None = None

    @property
    def invariances_(self) -> dict[str, float]:
        """The half-ranges by name, with angles in radians."""
        return dict(zip(self._copies.chain.names, self._ranges.tolist(), strict=True))

    def _views(self, inputs: Tensor) -> Tensor:
        self._copies.ranges = self._ranges  # moving the module replaces its buffers
        return self._copies(inputs)

    @property
    def views(self) -> Callable[[Tensor], Tensor]:
        """From inputs to their copies. Pickles name the method, so it keeps its name."""
        return self._views

    def forward(self, inputs: Tensor) -> Any:
        """The mean of the model's outputs over 32 fixed copies of each input."""
        copies = self._views(placed(inputs, next(self.model.parameters())))
        each = [called(self.model, copy) for copy in copies]
        found = like(
            each[0], [torch.stack(own).mean(0) for own in zip(*map(parts_of, each), strict=True)]
        )
        return found.plain if isinstance(found, Several) else found

    def augmenter(self) -> nn.Module:
        """A module that transforms each image of a batch at random, within the learned ranges."""
        return Augmenter(self._copies.chain, self._ranges, NO_SYMMETRY, self._shape)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value:.3g}" for name, value in self.invariances_.items())
