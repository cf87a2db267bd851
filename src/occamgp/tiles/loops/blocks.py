"""Kernel blocks, products and gradients, one first-level-cache tile at a time.

Distances come from differences, not from inner products: they are then exact for near-equal
points, which a Matern kernel's square root would otherwise magnify, and on processors with
separate adders the subtractions cost nothing.

The three kinds of product also take points and vectors in single precision.
"""

from typing import Any

from occamgp.numerics.simd import (
    LANES,
    WIDE,
    by_precision,
    compiled,
    fma,
    inlined,
    load_narrow,
    load_scalar,
    load_wide,
    scratch,
    scratch_like,
    store,
    total,
    wide,
)
from occamgp.tiles.loops.profiles import capped_square, profile

ROWS, COLUMNS = 16, 128
TILE = ROWS * COLUMNS


@inlined
def _stride(a: Any) -> int:
    """The lanes of a wide vector from this array."""
    lanes: int = by_precision(a, WIDE, 2 * WIDE)
    return lanes


@inlined
def _zeros(a: Any) -> Any:
    return wide(a.dtype.type(0))


@compiled
def pack(source: Any, start: int, packed: Any) -> None:
    """Transpose COLUMNS rows of `source` into `packed`, with zeros past the last row."""
    count = min(COLUMNS, source.shape[0] - start)
    for d in range(source.shape[1]):
        for j in range(COLUMNS):
            value = load_scalar(source, (start + j) * source.shape[1] + d) if j < count else 0.0
            store(packed, d * COLUMNS + j, value)


@compiled
def squared_distances(
    caps: Any, a: Any, start: int, packed: Any, tile: Any, width: int = COLUMNS
) -> None:
    """Fill `tile` for up to ROWS rows of `a`, and `width` columns. The rest may stay as it was."""
    last, dims = a.shape[0] - 1, a.shape[1]
    numeric = dims - caps.size
    for i in range(0, min(ROWS, last + 1 - start), 2):
        upper, lower = min(start + i, last) * dims, min(start + i + 1, last) * dims
        for j in range(0, width, _stride(a)):
            first = second = _zeros(a)
            for d in range(numeric):
                columns = load_wide(packed, d * COLUMNS + j)
                step = columns - load_scalar(a, upper + d)
                first = fma(step, step, first)
                step = columns - load_scalar(a, lower + d)
                second = fma(step, step, second)
            for d in range(numeric, dims):
                columns = load_wide(packed, d * COLUMNS + j)
                first += capped_square(columns - load_scalar(a, upper + d), d - numeric, caps)
                second += capped_square(columns - load_scalar(a, lower + d), d - numeric, caps)
            store(tile, i * COLUMNS + j, first)
            store(tile, (i + 1) * COLUMNS + j, second)


@compiled
def correlations(
    kind: int, caps: Any, a: Any, start: int, packed: Any, tile: Any, width: int
) -> None:
    squared_distances(caps, a, start, packed, tile, width)
    for line in range(0, min(ROWS, a.shape[0] - start) * COLUMNS, COLUMNS):
        for at in range(line, line + width, _stride(a)):
            store(tile, at, profile(kind, load_wide(tile, at))[0])


@compiled
def block(kind: int, caps: Any, a: Any, b: Any, variance: float, out: Any) -> None:
    """out (A, B) = variance * k(a, b)."""
    packed, tile = scratch(b.shape[1] * COLUMNS), scratch(TILE)
    for column in range(0, b.shape[0], COLUMNS):
        pack(b, column, packed)
        columns = min(COLUMNS, b.shape[0] - column)
        for row in range(0, a.shape[0], ROWS):
            correlations(kind, caps, a, row, packed, tile, columns)
            for i in range(min(ROWS, a.shape[0] - row)):
                at = (row + i) * b.shape[0] + column
                for j in range(columns):
                    store(out, at + j, variance * load_scalar(tile, i * COLUMNS + j))


@compiled
def from_products(
    kind: int, on_a: Any, on_b: Any, variance: float, out: Any, weights: Any
) -> float:
    """Turn `out` (A, B) from inner products into covariances, given the points' squared norms.

    With `weights` (A, B), into weights times the profile's slopes; it then returns sum(weights k).
    """
    line, slopes, summed = scratch(COLUMNS), scratch(COLUMNS), 0.0
    for i in range(on_a.size):
        for column in range(0, on_b.size, COLUMNS):
            at, count = i * on_b.size + column, min(COLUMNS, on_b.size - column)
            for j in range(count):
                squared = on_a[i] + load_scalar(on_b, column + j) - 2 * load_scalar(out, at + j)
                store(line, j, max(squared, 0.0))
            for j in range(0, COLUMNS, WIDE):
                value, slope = profile(kind, load_wide(line, j))
                store(line, j, value)
                store(slopes, j, slope)
            if weights.size:
                for j in range(count):
                    summed += load_scalar(weights, at + j) * load_scalar(line, j)
                    store(out, at + j, load_scalar(weights, at + j) * load_scalar(slopes, j))
            else:
                for j in range(count):
                    store(out, at + j, variance * load_scalar(line, j))
    return summed


@compiled
def vector_product(
    kind: int, caps: Any, a: Any, b: Any, on_a: Any, on_b: Any, out_a: Any, out_b: Any, mirror: bool
) -> None:
    """out_a (A, 1) += k(a, b) on_b and, with `mirror`, out_b (B, 1) += k(b, a) on_a."""
    packed, tile = scratch_like(a, b.shape[1] * COLUMNS), scratch_like(a, TILE)
    weights, mirrored = scratch_like(a, COLUMNS), scratch_like(a, COLUMNS)
    for column in range(0, b.shape[0], COLUMNS):
        pack(b, column, packed)
        pack(on_b, column, weights)
        for j in range(COLUMNS):
            mirrored[j] = 0.0
        for row in range(0, a.shape[0], ROWS):
            squared_distances(caps, a, row, packed, tile)
            for i in range(min(ROWS, a.shape[0] - row)):
                weight = on_a[row + i, 0] if mirror else 0.0
                summed = _zeros(a)
                for j in range(0, COLUMNS, _stride(a)):
                    value = profile(kind, load_wide(tile, i * COLUMNS + j))[0]
                    summed = fma(value, load_wide(weights, j), summed)
                    store(mirrored, j, fma(value, weight, load_wide(mirrored, j)))
                out_a[row + i, 0] += total(summed)
        if mirror:
            for j in range(min(COLUMNS, b.shape[0] - column)):
                out_b[column + j, 0] += mirrored[j]


@compiled
def _multiply(
    tile: Any, across: int, along: int, outputs: int, terms: int, right: Any, out: Any
) -> None:
    """out[i] += sum_j tile[i * across + j * along] * right[j], eight values of i at a time."""
    width = right.shape[1]
    for lane in range(0, width, LANES):
        for i in range(0, outputs, 8):
            at = i * width + lane
            s0, s1 = load_narrow(out, at), load_narrow(out, at + width)
            s2, s3 = load_narrow(out, at + 2 * width), load_narrow(out, at + 3 * width)
            s4, s5 = load_narrow(out, at + 4 * width), load_narrow(out, at + 5 * width)
            s6, s7 = load_narrow(out, at + 6 * width), load_narrow(out, at + 7 * width)
            for j in range(terms):
                values, entry = load_narrow(right, j * width + lane), i * across + j * along
                s0 = fma(values, load_scalar(tile, entry), s0)
                s1 = fma(values, load_scalar(tile, entry + across), s1)
                s2 = fma(values, load_scalar(tile, entry + 2 * across), s2)
                s3 = fma(values, load_scalar(tile, entry + 3 * across), s3)
                s4 = fma(values, load_scalar(tile, entry + 4 * across), s4)
                s5 = fma(values, load_scalar(tile, entry + 5 * across), s5)
                s6 = fma(values, load_scalar(tile, entry + 6 * across), s6)
                s7 = fma(values, load_scalar(tile, entry + 7 * across), s7)
            for step, summed in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                store(out, at + step * width, summed)


@compiled
def matrix_product(
    kind: int, caps: Any, a: Any, b: Any, on_a: Any, on_b: Any, out_a: Any, out_b: Any, mirror: bool
) -> None:
    """As `vector_product`, for a multiple of LANES columns. Outputs have 8 spare rows."""
    packed, tile = scratch_like(a, b.shape[1] * COLUMNS), scratch_like(a, TILE)
    for column in range(0, b.shape[0], COLUMNS):
        pack(b, column, packed)
        columns = min(COLUMNS, b.shape[0] - column)
        for row in range(0, a.shape[0], ROWS):
            correlations(kind, caps, a, row, packed, tile, columns)
            rows = min(ROWS, a.shape[0] - row)
            _multiply(tile, COLUMNS, 1, rows, columns, on_b[column:], out_a[row:])
            if mirror:
                _multiply(tile, 1, COLUMNS, columns, rows, on_a[row:], out_b[column:])


@compiled
def gradient(kind: int, caps: Any, a: Any, b: Any, weights: Any, out: Any) -> None:
    """Gradient of sum(weights * k(a, b)) by each log lengthscale and, last, the log variance."""
    dims, numeric = a.shape[1], a.shape[1] - caps.size
    packed, tile = scratch(dims * COLUMNS), scratch(TILE)
    line, sums = scratch(COLUMNS), scratch((dims + 1) * WIDE)
    for column in range(0, b.shape[0], COLUMNS):
        pack(b, column, packed)
        for j in range(COLUMNS):
            line[j] = 0.0
        for row in range(0, a.shape[0], ROWS):
            squared_distances(caps, a, row, packed, tile)
            rows = min(ROWS, a.shape[0] - row)
            summed = load_wide(sums, dims * WIDE)
            for i in range(rows):
                for j in range(min(COLUMNS, b.shape[0] - column)):
                    store(line, j, load_scalar(weights, (row + i) * b.shape[0] + column + j))
                for j in range(0, COLUMNS, WIDE):
                    value, slope = profile(kind, load_wide(tile, i * COLUMNS + j))
                    summed = fma(load_wide(line, j), value, summed)
                    store(tile, i * COLUMNS + j, load_wide(line, j) * slope)
            store(sums, dims * WIDE, summed)
            for d in range(dims):
                summed = load_wide(sums, d * WIDE)
                for j in range(0, COLUMNS, WIDE):
                    columns = load_wide(packed, d * COLUMNS + j)
                    for i in range(rows):
                        step = columns - load_scalar(a, (row + i) * dims + d)
                        square = capped_square(step, d - numeric, caps)
                        summed = fma(square, load_wide(tile, i * COLUMNS + j), summed)
                store(sums, d * WIDE, summed)
    for d in range(dims + 1):
        out[d] = total(load_wide(sums, d * WIDE))


@compiled
def derivative_products(
    kind: int, caps: Any, a: Any, b: Any, on_a: Any, on_b: Any, out_a: Any, out_b: Any
) -> None:
    """out_a (A, D + 1) += dk(a, b) on_b and out_b (B, D + 1) = dk(b, a) on_a.

    The derivatives are by each log lengthscale and, last, the log variance.
    """
    dims, numeric = a.shape[1], a.shape[1] - caps.size
    packed, tile, values = (
        scratch_like(a, dims * COLUMNS),
        scratch_like(a, TILE),
        scratch_like(a, TILE),
    )
    weights, mirrored = scratch_like(a, COLUMNS), scratch_like(a, (dims + 1) * COLUMNS)
    for column in range(0, b.shape[0], COLUMNS):
        pack(b, column, packed)
        pack(on_b, column, weights)
        for at in range(0, mirrored.size, _stride(a)):
            store(mirrored, at, _zeros(a))
        for row in range(0, a.shape[0], ROWS):
            squared_distances(caps, a, row, packed, tile)
            rows = min(ROWS, a.shape[0] - row)
            for at in range(0, rows * COLUMNS, _stride(a)):
                value, slope = profile(kind, load_wide(tile, at))
                store(values, at, value)
                store(tile, at, slope)
            for d in range(dims + 1):
                for i in range(rows):
                    summed, weight = _zeros(a), on_a[row + i, 0]
                    for j in range(0, COLUMNS, _stride(a)):
                        if d < dims:
                            step = load_wide(packed, d * COLUMNS + j) - a[row + i, d]
                            square = capped_square(step, d - numeric, caps)
                            entry = square * load_wide(tile, i * COLUMNS + j)
                        else:
                            entry = load_wide(values, i * COLUMNS + j)
                        summed = fma(entry, load_wide(weights, j), summed)
                        at = d * COLUMNS + j
                        store(mirrored, at, fma(entry, weight, load_wide(mirrored, at)))
                    out_a[row + i, d] += total(summed)
        for j in range(min(COLUMNS, b.shape[0] - column)):
            for d in range(dims + 1):
                out_b[column + j, d] = mirrored[d * COLUMNS + j]


@compiled
def group_blocks(kind: int, caps: Any, a: Any, b: Any, variance: float, out: Any) -> None:
    """`block` for each group along the first axis."""
    for group in range(a.shape[0]):
        block(kind, caps, a[group], b[group], variance, out[group])


@compiled
def equal_blocks(a: Any, across: Any, variance: float, out: Any) -> None:
    """out (G, A, B) = variance where a row of a (G, A, D) equals a column of across (G, D, B)."""
    for group in range(a.shape[0]):
        for i in range(a.shape[1]):
            line = out[group, i]
            line[:] = variance
            for d in range(a.shape[2]):
                own, others = a[group, i, d], across[group, d]
                for j in range(line.size):
                    line[j] *= own == others[j]


@compiled
def row_gradients(kind: int, caps: Any, a: Any, b: Any, weights: Any, out: Any) -> None:
    """out (G, A, D + 1) += what each row of each group adds to `gradient`."""
    dims, numeric = a.shape[2], a.shape[2] - caps.size
    packed, tile, line = scratch(dims * COLUMNS), scratch(TILE), scratch(COLUMNS)
    for group in range(a.shape[0]):
        for column in range(0, b.shape[1], COLUMNS):
            pack(b[group], column, packed)
            columns = min(COLUMNS, b.shape[1] - column)
            for row in range(0, a.shape[1], ROWS):
                squared_distances(caps, a[group], row, packed, tile, columns)
                for i in range(min(ROWS, a.shape[1] - row)):
                    own = group * a.shape[1] + row + i
                    for j in range(columns):
                        store(line, j, load_scalar(weights, own * b.shape[1] + column + j))
                    for j in range(columns, min(columns + WIDE, COLUMNS)):
                        store(line, j, 0.0)
                    summed = wide(0.0)
                    for j in range(0, columns, WIDE):
                        value, slope = profile(kind, load_wide(tile, i * COLUMNS + j))
                        summed = fma(load_wide(line, j), value, summed)
                        store(line, j, load_wide(line, j) * slope)
                    out[group, row + i, dims] += total(summed)
                    for d in range(dims):
                        summed = wide(0.0)
                        for j in range(0, columns, WIDE):
                            step = load_wide(packed, d * COLUMNS + j) - a[group, row + i, d]
                            square = capped_square(step, d - numeric, caps)
                            summed = fma(square, load_wide(line, j), summed)
                        out[group, row + i, d] += total(summed)
