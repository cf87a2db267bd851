"""Vecchia's conditionals for groups of nearby rows, each of which shares one factorisation.

Nearby rows have nearly the same neighbours. A supernode conditions them all on those together, and
on each other (Guinness 2018). Its blocks are large enough for
BLAS, so a row gets several times as many neighbours for less work. The rows are taken a supernode
at a time, and as in `occamgp.algebra.vecchia` any such order bounds logdet Kh from above.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import exact
from occamgp.algebra.finite import FiniteGP
from occamgp.numerics import dense
from occamgp.parameters import Vector
from occamgp.runtime import ranks
from occamgp.runtime.threads import run
from occamgp.tiles import Tiles

REACH = 3  # earlier rows, at most, for each member of a usual supernode
_JOBS = 8  # of a product with U, each of which holds a result of its own
_ROUNDS = 3  # of Lloyd's algorithm; rounder groups share more of their neighbours


class Supernode(NamedTuple):
    """`rows` (n,) are those that it is conditioned on, and then its own `members`."""

    rows: Tensor
    members: int

    @property
    def given(self) -> int:
        return len(self.rows) - self.members


def _clusters(tiles: Tiles, points: Tensor, size: int) -> list[Tensor]:
    """Of about `size` rows, and at most twice as many. Their order is as random as the rows'."""
    centres = points[: math.ceil(len(points) / size)]
    for _ in range(_ROUNDS):
        limits = torch.full((len(points),), len(centres), device=points.device)
        labels = tiles.nearest(points, centres, limits, 1)[:, 0].long().clamp(min=0)
        counts = labels.bincount(minlength=len(centres))
        sums = torch.zeros_like(centres).index_add_(0, labels, points)
        centres = sums[counts > 0] / counts[counts > 0, None]
    found = labels.argsort(stable=True).split(counts[counts > 0].tolist())
    return [part for each in found for part in each.tensor_split(math.ceil(len(each) / size / 2))]


def find_supernodes(tiles: Tiles, points: Tensor, size: int) -> list[Supernode]:
    """Groups of about `size` rows, given the earlier rows that most of their members are near."""
    clusters = _clusters(tiles, points, size)
    order, counts = torch.cat(clusters), torch.tensor([len(each) for each in clusters])
    limits = (counts.cumsum(0) - counts).repeat_interleave(counts).to(points.device)
    ordered = points[order]
    nearest = tiles.nearest(ordered, ordered, limits, max(1, size // 4)).split(counts.tolist())

    def joined(number: int) -> Supernode:
        named = nearest[number].cpu().numpy()
        votes = np.bincount(named[named >= 0])
        earlier = np.flatnonzero(votes)
        earlier = earlier[np.argsort(-votes[earlier], kind="stable")[: REACH * size]]
        return Supernode(torch.cat([order[earlier], clusters[number]]), len(clusters[number]))

    return list(map(joined, range(len(clusters))))


def _factorised(model: FiniteGP, node: Supernode) -> tuple[Tensor, float]:
    """Its rows' Cholesky factor, and its members' share of the log-determinant."""
    factor = exact.factorise(model.tiles, model.points[node.rows], model.noise[node.rows])
    return factor, dense.log_determinant(factor[node.given :, node.given :])


def _summed(work: Callable[[int], float], nodes: Sequence[Supernode], *filled: Tensor) -> float:
    """Over the nodes' numbers. The largest go first, so that the threads end together."""
    numbers = sorted(range(len(nodes)), key=lambda number: -len(nodes[number].rows))
    with ranks.divided(total := torch.zeros(1, dtype=torch.float64), *filled) as mine:
        total += sum(run(work, numbers[mine]))
    return float(total)


def logdet(model: FiniteGP, nodes: Sequence[Supernode]) -> float:
    """The bound on logdet Kh, in memory that does not grow with the rows."""
    return _summed(lambda number: _factorised(model, nodes[number])[1], nodes)


class SupernodalFactor:
    """As `VecchiaFactor`, with a dense block of U for each supernode. It is for the CPU."""

    unit_diagonal = True

    def __init__(self, model: FiniteGP, nodes: Sequence[Supernode]) -> None:
        self._nodes, self._size = nodes, len(model)
        entries = [node.members * len(node.rows) for node in nodes]
        flat = torch.from_numpy(np.zeros(sum(entries)))
        parts = zip(flat.split(entries), nodes, strict=True)
        self._blocks = [part.view(node.members, -1) for part, node in parts]

        def fill(number: int) -> float:
            """The members' conditionals are the last rows of the factor's inverse."""
            factor, of_members = _factorised(model, nodes[number])
            self._blocks[number][:, nodes[number].given :].fill_diagonal_(1.0)
            dense.solve_rows(factor, self._blocks[number], transpose=True)
            return of_members

        self.logdet = _summed(fill, nodes, flat)

    def precondition(self, right: Tensor) -> Tensor:
        def share(first: int) -> Tensor:
            out = torch.zeros_like(right)
            for node, block in zip(
                self._nodes[first::_JOBS], self._blocks[first::_JOBS], strict=True
            ):
                whitened = dense.matmul(block, right[node.rows])
                out.index_add_(0, node.rows, dense.matmul(whitened.T, block).T)
            return out

        with ranks.divided(total := torch.zeros_like(right)) as mine:
            for each in run(share, range(_JOBS)[mine]):
                total += each
        return total

    def probes(self, generator: np.random.Generator, count: int) -> Tensor:
        return self.coloured(generator.choice([-1.0, 1.0], size=(self._size, count)))

    def coloured(self, white: Vector) -> Tensor:
        out = torch.tensor(white)
        for node, block in zip(self._nodes, self._blocks, strict=True):
            earlier, own = node.rows.split([node.given, node.members])
            rest = out[own] - dense.matmul(block[:, : node.given], out[earlier])
            out[own] = torch.linalg.solve_triangular(block[:, node.given :], rest, upper=False)
        return out
