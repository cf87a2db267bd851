"""An input's orbit: its copies under a group and then under some draws of the transformations."""

from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from occamgp.invariance.embedding import Embedding
from occamgp.runtime.threads import chunks, run
from occamgp.transforms.base import Chain
from occamgp.transforms.draws import even_draws
from occamgp.transforms.groups import Group

_VALUES_PER_JOB = 2**19


def fixed_noise(chain: Chain, active: list[bool], count: int) -> Tensor:
    """(count, Q) draws, at their most even in the `active` ranges; one draw if there is none."""
    moving = any(on and not each.least for on, each in zip(active, chain.ranges, strict=True))
    main = [each is not None and active[each] for each in chain.noise_ranges()]
    return torch.from_numpy(even_draws(count if moving else 1, main))


@dataclass(frozen=True, kw_only=True, eq=False)
class Orbits:
    """`ranges` are (K,), and `noise` (S, Q) holds the draws that all the inputs share."""

    group: Group
    chain: Chain
    ranges: Tensor
    noise: Tensor
    embedding: Embedding

    def __len__(self) -> int:
        return len(self.group) * len(self.noise)

    def strict(self) -> "Orbits":
        """Under the group alone."""
        return replace(self, chain=Chain([]), ranges=self.ranges[:0], noise=self.noise[:1, :0])

    def _jobs(self, images: Tensor) -> list[tuple[slice, int]]:
        size = _VALUES_PER_JOB * (1 if images.device.type == "cpu" else 128)
        spans = chunks(len(images), max(1, size // images[0].numel()))
        return list(product(spans, range(len(self))))

    def _copy(self, images: Tensor, ranges: Tensor, rows: slice, number: int) -> Tensor:
        # The group goes first, so that an image and its mirror image have one and the same orbit.
        draw, member = divmod(number, len(self.group))
        moved = self.group.apply(images[rows].to(self.embedding.basis.dtype), member)
        return self.embedding(self.chain.apply(moved, ranges, self.noise[draw, None]))

    def points(self, images: Tensor) -> Tensor:
        """(n, len(self), d) for images (n, C, H, W), with the copies of one draw side by side."""
        return self.traced(images, gradient=False).points

    def traced(self, images: Tensor, *, gradient: bool = True) -> "Traced":
        basis, jobs = self.embedding.basis, self._jobs(images)
        points = basis.new_empty(len(images), len(self), basis.shape[1])

        def work(job: tuple[slice, int]) -> tuple[Tensor, Tensor] | None:
            ranges = self.ranges.detach().to(basis).requires_grad_(gradient)
            with torch.set_grad_enabled(gradient):
                copy = self._copy(images, ranges, *job)
            points[job] = copy.detach()
            return (ranges, copy) if copy.requires_grad else None

        graphs = run(work, jobs, parallel=basis.device.type == "cpu")
        kept = [(job, *each) for job, each in zip(jobs, graphs, strict=True) if each is not None]
        return Traced(points, kept, len(self.ranges))


@dataclass(frozen=True, eq=False)
class Traced:
    """Orbits' points, each job with a graph of its own, so that threads can differentiate them."""

    points: Tensor
    _graphs: list[tuple[tuple[slice, int], Tensor, Tensor]]
    _count: int

    def by_ranges(self, by_points: Tensor) -> Tensor:
        """(K,) the gradient by the ranges, from that by the points."""

        def work(graph: tuple[tuple[slice, int], Tensor, Tensor]) -> Tensor:
            job, ranges, copy = graph
            return torch.autograd.grad(copy, ranges, by_points[job], materialize_grads=True)[0]

        shares = run(work, self._graphs, parallel=by_points.device.type == "cpu")
        return sum(shares, by_points.new_zeros(self._count, dtype=torch.float64))
