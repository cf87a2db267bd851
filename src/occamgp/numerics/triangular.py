"""Triangular solves with many right-hand sides, one in each vector lane.

OpenBLAS's `trsm` reaches a third of its own matrix-product speed at the sizes that inducing
points have, and multiplying by an explicit inverse would lose the accuracy that the bounds need.
"""

from typing import Any

from occamgp.numerics.simd import WIDE, compiled, fms, load_scalar, load_wide, scratch, store


@compiled
def substitute(factor: Any, rows: Any, transpose: bool) -> None:
    """Overwrite each row r of `rows` (n, M) with L^-1 r, or with L^-T r."""
    count, size = rows.shape
    # Read from its far corner, the transpose is again a lower triangle.
    origin, down, across = (size * size - 1, -1, -size) if transpose else (0, size, 1)
    first, step = (size - 1, -1) if transpose else (0, 1)
    x = scratch((size + 3) * WIDE)
    for start in range(0, count, WIDE):
        lanes = min(WIDE, count - start)
        for i in range(size):
            for lane in range(lanes):
                value = load_scalar(rows, (start + lane) * size + first + i * step)
                store(x, i * WIDE + lane, value)
        for i in range(0, size, 4):
            r0, r1 = origin + i * down, origin + min(i + 1, size - 1) * down
            r2, r3 = origin + min(i + 2, size - 1) * down, origin + min(i + 3, size - 1) * down
            s0, s1 = load_wide(x, i * WIDE), load_wide(x, (i + 1) * WIDE)
            s2, s3 = load_wide(x, (i + 2) * WIDE), load_wide(x, (i + 3) * WIDE)
            for k in range(i):
                known = load_wide(x, k * WIDE)
                s0 = fms(known, load_scalar(factor, r0 + k * across), s0)
                s1 = fms(known, load_scalar(factor, r1 + k * across), s1)
                s2 = fms(known, load_scalar(factor, r2 + k * across), s2)
                s3 = fms(known, load_scalar(factor, r3 + k * across), s3)
            store(x, i * WIDE, s0)
            store(x, (i + 1) * WIDE, s1)
            store(x, (i + 2) * WIDE, s2)
            store(x, (i + 3) * WIDE, s3)
            for j in range(i, min(i + 4, size)):
                rest, row = load_wide(x, j * WIDE), origin + j * down
                for k in range(i, j):
                    rest = fms(load_wide(x, k * WIDE), load_scalar(factor, row + k * across), rest)
                store(x, j * WIDE, rest * (1.0 / load_scalar(factor, row + j * across)))
        for lane in range(lanes):
            for i in range(size):
                value = load_scalar(x, i * WIDE + lane)
                store(rows, (start + lane) * size + first + i * step, value)
