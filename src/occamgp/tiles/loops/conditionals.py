"""Gaussian conditionals of rows on their neighbours, LANES rows at a time.

Each lane of a register holds a different row's block, so the small Cholesky factorisations need
no shuffles. A triangle is stored in panels of four matrix rows: one wide vector per column.
"""

import math
from typing import Any

from occamgp.numerics.simd import (
    LANES,
    WIDE,
    compiled,
    fma,
    fms,
    fold,
    inlined,
    load_narrow,
    load_scalar,
    load_wide,
    narrow,
    scratch,
    sqrt,
    store,
    wide,
)
from occamgp.tiles.loops.profiles import capped_square, profile

NO_GRADIENT, LOGDET_GRADIENT, LIKELIHOOD_GRADIENT = range(3)

# An absent neighbour is a row so noisy that it tells nothing.
ABSENT_NOISE = 1e60
# Matrix rows factorised together, so that a large block's earlier rows are fetched less often.
_BAND = 32


@inlined
def _panel(row: int) -> int:
    """Offset of the panel that starts at matrix row `row`, a multiple of four."""
    return row * (row + 4) // 8 * WIDE


@compiled
def _fill(
    kind: int, caps: Any, x: Any, dims: int, size: int, row: int, factor: Any, slopes: Any
) -> None:
    """One panel of correlations, and of their slopes if there is room for them."""
    panel, numeric = _panel(row), dims - caps.size
    for column in range(0, row + 4, 2):
        first = second = wide(0.0)
        for d in range(numeric):
            rows = load_wide(x, (d * size + row) * LANES)
            step = rows - load_narrow(x, (d * size + column) * LANES)
            first = fma(step, step, first)
            step = rows - load_narrow(x, (d * size + column + 1) * LANES)
            second = fma(step, step, second)
        for d in range(numeric, dims):
            rows, at = load_wide(x, (d * size + row) * LANES), (d * size + column) * LANES
            first += capped_square(rows - load_narrow(x, at), d - numeric, caps)
            second += capped_square(rows - load_narrow(x, at + LANES), d - numeric, caps)
        store(factor, panel + column * WIDE, first)
        store(factor, panel + (column + 1) * WIDE, second)
    for at in range(panel, panel + (row + 4) * WIDE, WIDE):
        value, slope = profile(kind, load_wide(factor, at))
        store(factor, at, value)
        if slopes.size:
            store(slopes, at, slope)


@compiled
def _copy(given: Any, start: int, row: int, scale: float, factor: Any) -> None:
    """One panel from whole blocks. The rows that pad them in front are unrelated to the others."""
    count, width, _ = given.shape
    padding, panel = -width % 4, _panel(row)
    for lane in range(LANES):
        for i in range(row, row + 4):
            line = (min(start + lane, count - 1) * width + i - padding) * width - padding
            for j in range(row + 4):
                value = scale * load_scalar(given, line + j) if min(i, j) >= padding else 0.0
                store(factor, panel + j * WIDE + (i - row) * LANES + lane, value)


@inlined
def _eliminate(row: int, column: int, factor: Any, inverse: Any) -> None:
    """Turn one 4 x 4 block into Cholesky entries, given those above it and to its left."""
    panel, other = _panel(row), _panel(column)
    at, corner = panel + column * WIDE, other + column * WIDE
    s0, s1 = load_wide(factor, at), load_wide(factor, at + WIDE)
    s2, s3 = load_wide(factor, at + 2 * WIDE), load_wide(factor, at + 3 * WIDE)
    for k in range(0, column * WIDE, WIDE):
        rows = load_wide(factor, panel + k)
        s0 = fms(rows, load_narrow(factor, other + k), s0)
        s1 = fms(rows, load_narrow(factor, other + k + LANES), s1)
        s2 = fms(rows, load_narrow(factor, other + k + 2 * LANES), s2)
        s3 = fms(rows, load_narrow(factor, other + k + 3 * LANES), s3)
    store(factor, at, s0)
    store(factor, at + WIDE, s1)
    store(factor, at + 2 * WIDE, s2)
    store(factor, at + 3 * WIDE, s3)
    for c in range(4):
        entries = load_wide(factor, at + c * WIDE)
        for k in range(c):
            earlier = load_narrow(factor, corner + k * WIDE + c * LANES)
            entries = fms(load_wide(factor, at + k * WIDE), earlier, entries)
        if column == row:
            store(factor, at + c * WIDE, entries)
            pivot = load_narrow(factor, at + c * WIDE + c * LANES)
            store(inverse, (column + c) * LANES, 1.0 / sqrt(pivot))
        store(factor, at + c * WIDE, entries * load_narrow(inverse, (column + c) * LANES))


@compiled
def _factorise(first: int, stop: int, noise: Any, factor: Any, inverse: Any) -> None:
    """Cholesky rows first to stop, with the noise added. `inverse` gets 1 / the diagonal."""
    for row in range(first, stop):
        at = _panel(row - row % 4) + row * WIDE + row % 4 * LANES
        store(factor, at, load_narrow(factor, at) + load_narrow(noise, row * LANES))
    for column in range(0, stop, 4):
        for row in range(max(first, column), stop, 4):
            _eliminate(row, column, factor, inverse)


@compiled
def _solve_lower(factor: Any, inverse: Any, size: int, b: Any) -> None:
    """b <- L^-1 b."""
    for row in range(0, size, 4):
        panel = _panel(row)
        rest = load_wide(b, row * LANES)
        for k in range(row):
            rest = fms(load_wide(factor, panel + k * WIDE), load_narrow(b, k * LANES), rest)
        store(b, row * LANES, rest)
        for i in range(row, row + 4):
            value = load_narrow(b, i * LANES)
            for k in range(row, i):
                entry = load_narrow(factor, panel + k * WIDE + (i - row) * LANES)
                value = fms(entry, load_narrow(b, k * LANES), value)
            store(b, i * LANES, value * load_narrow(inverse, i * LANES))


@compiled
def _solve_upper(factor: Any, inverse: Any, size: int, b: Any) -> None:
    """b <- L^-T b."""
    for row in range(size - 4, -1, -4):
        panel = _panel(row)
        for i in range(row + 3, row - 1, -1):
            value = load_narrow(b, i * LANES)
            for k in range(i + 1, row + 4):
                entry = load_narrow(factor, panel + i * WIDE + (k - row) * LANES)
                value = fms(entry, load_narrow(b, k * LANES), value)
            store(b, i * LANES, value * load_narrow(inverse, i * LANES))
        solved = load_wide(b, row * LANES)
        for k in range(row):
            share = fold(load_wide(factor, panel + k * WIDE) * solved)
            store(b, k * LANES, load_narrow(b, k * LANES) - share)


@compiled
def _contract(
    caps: Any, x: Any, dims: int, size: int, slopes: Any, u: Any, t: Any, sums: Any
) -> None:
    """sums[d] = u' dK t for each log lengthscale d. Overwrites `slopes`."""
    for d in range(dims):
        store(sums, d * LANES, narrow(0.0))
    for row in range(0, size, 4):
        panel = _panel(row)
        u_rows, t_rows = load_wide(u, row * LANES), load_wide(t, row * LANES)
        for j in range(row + 4):
            weight = u_rows * load_narrow(t, j * LANES)
            if j < row:  # the panel's corner holds both triangles, the rest only the lower
                weight = fma(t_rows, load_narrow(u, j * LANES), weight)
            store(slopes, panel + j * WIDE, weight * load_wide(slopes, panel + j * WIDE))
        for d in range(dims):
            rows, summed = load_wide(x, (d * size + row) * LANES), wide(0.0)
            for j in range(row + 4):
                step = rows - load_narrow(x, (d * size + j) * LANES)
                square = capped_square(step, d - dims + caps.size, caps)
                summed = fma(square, load_wide(slopes, panel + j * WIDE), summed)
            store(sums, d * LANES, load_narrow(sums, d * LANES) + fold(summed))


@compiled
def _mix(shares: Any, values: Any, row: int, factor: Any) -> None:
    """One panel of a sum, from those of its terms."""
    each, panel = values.size // shares.size, _panel(row)
    for at in range(panel, panel + (row + 4) * WIDE, WIDE):
        summed = wide(0.0)
        for term in range(shares.size):
            summed = fma(load_wide(values, term * each + at), shares[term], summed)
        store(factor, at, summed)


@compiled
def _by_term(
    shares: Any,
    caps: Any,
    x: Any,
    size: int,
    values: Any,
    slopes: Any,
    u: Any,
    t: Any,
    sums: Any,
) -> None:
    """`_contract` for each term of a sum, followed by u' K t for its variance."""
    dims, each = x.size // (shares.size * size * LANES), _panel(size)
    for term in range(shares.size):
        own, points = sums[term * (dims + 1) * LANES :], x[term * dims * size * LANES :]
        _contract(caps[term], points, dims, size, slopes[term * each :], u, t, own)
        _contract(caps[term], points, 0, size, values[term * each :], u, t, own)
        summed = wide(0.0)
        for at in range(term * each, (term + 1) * each, WIDE):
            summed += load_wide(values, at)
        store(own, dims * LANES, fold(summed))
        for at in range(0, (dims + 1) * LANES, LANES):
            store(own, at, load_narrow(own, at) * shares[term])


@compiled
def condition(
    kinds: Any,
    shares: Any,
    caps: Any,
    points: Any,
    noise: Any,
    y: Any,
    index: Any,
    variance: float,
    wanted: int,
    rows: Any,
    residuals: Any,
    scores: Any,
    by_row: Any,
    given: Any,
    partners: Any,
) -> None:
    """Condition the last row named in each line of `index` (n, m + 1) on the others.

    The kernel is a sum of terms with these `kinds`, `shares` of the variance and `caps` (T, C).
    Each has its own D columns, which together end the points.

    -1 marks an absent neighbour. With L the block's Cholesky factor, `rows` (n, m + 1) gets
    u = L^-T e_last and `residuals` (n,) gets u'y. `scores` (n, T (D + 1) + 1) gets the gradient of
    -log u_last, or of -log p(y_last | others), by each term's log lengthscales and variance, and by
    the log noise. `by_row`, unless empty, gets that by the log noise of each row in `index`.

    Any other kernel's blocks may be `given` (n, m + 1, m + 1), as one term of no columns, with a
    `variance` of their size. `partners` (n, m + 1) then gets t, for the gradient u' dK t.
    """
    count, padding = index.shape[0], -index.shape[1] % 4
    size = padding + index.shape[1]
    dims, last = scores.shape[1] - kinds.size - 1, (size - 1) * LANES
    unit = 1.0 / math.sqrt(variance)
    terms, each = kinds.size, _panel(size)
    width, learned = dims // terms, dims + terms
    x, sums = scratch(dims * size * LANES), scratch((learned + 2) * LANES)
    diagonal, inverse = scratch(size * LANES), scratch(size * LANES)
    u, t = scratch(size * LANES), scratch(size * LANES)
    factor, slopes = scratch(each), scratch(terms * each if wanted and dims else 0)
    values = scratch(terms * each) if terms > 1 else factor
    for start in range(0, count, LANES):
        for lane in range(LANES):
            line = min(start + lane, count - 1)
            for i in range(size):
                named = index[line, i - padding] if i >= padding else -1
                source = index[line, -1] if named < 0 else named
                relative_noise = ABSENT_NOISE if named < 0 else noise[source] * unit * unit
                store(diagonal, i * LANES + lane, relative_noise)
                store(t, i * LANES + lane, y[source] * unit)
                first = (source + 1) * points.shape[1] - dims
                for d in range(dims):
                    store(x, (d * size + i) * LANES + lane, load_scalar(points, first + d))
        for first in range(0, size, _BAND):
            stop = min(first + _BAND, size)
            for row in range(first, stop, 4):
                if given.size:
                    _copy(given, start, row, unit * unit, factor)
                    continue
                for term in range(terms):
                    own, at = x[term * width * size * LANES :], term * each
                    _fill(kinds[term], caps[term], own, width, size, row, values[at:], slopes[at:])
                if terms > 1:
                    _mix(shares, values, row, factor)
            _factorise(first, stop, diagonal, factor, inverse)
        for at in range(0, last, LANES):
            store(u, at, narrow(0.0))
        store(u, last, narrow(1.0))
        _solve_upper(factor, inverse, size, u)
        residual = narrow(0.0)
        for at in range(0, size * LANES, LANES):
            residual = fma(load_narrow(u, at), load_narrow(t, at), residual)
        store(sums, (learned + 1) * LANES, residual)

        if wanted:
            # The gradient is u' dK t, with t = L^-T (-z z_1, ..., -z z_m, (1 - z^2) / 2) for the
            # whitened targets z_1, ..., z_m, z. Leaving the targets out gives the determinant's.
            z = narrow(0.0)
            if wanted == LIKELIHOOD_GRADIENT:
                _solve_lower(factor, inverse, size, t)
                z = load_narrow(t, last)
            for at in range(0, last, LANES):
                store(t, at, load_narrow(t, at) * (0.0 - z))
            by_scale = fms(z, z, 1.0) * 0.5
            store(t, last, by_scale)
            _solve_upper(factor, inverse, size, t)
            if given.size:
                for lane in range(min(LANES, count - start)):
                    for i in range(size - padding):
                        partners[start + lane, i] = unit * t[(padding + i) * LANES + lane]
            elif terms > 1:
                _by_term(shares, caps, x, size, values, slopes, u, t, sums)
            else:
                _contract(caps[0], x, dims, size, slopes, u, t, sums)
            by_noise = narrow(0.0)
            for at in range(0, size * LANES, LANES):
                weighted = load_narrow(u, at) * load_narrow(diagonal, at)
                store(t, at, weighted * load_narrow(t, at))
                by_noise += load_narrow(t, at)
            if terms == 1:  # its variance and the noise together scale the whole block
                store(sums, dims * LANES, by_scale - by_noise)
            store(sums, learned * LANES, by_noise)

        for lane in range(min(LANES, count - start)):
            residuals[start + lane] = load_scalar(sums, (learned + 1) * LANES + lane)
            for i in range(size - padding):
                entry = unit * load_scalar(u, (padding + i) * LANES + lane)
                rows[start + lane, i] = entry if index[start + lane, i] >= 0 else 0.0
            if wanted:
                for d in range(learned + 1):
                    scores[start + lane, d] = load_scalar(sums, d * LANES + lane)
                for i in range(by_row.shape[1]):
                    by_row[start + lane, i] = load_scalar(t, (padding + i) * LANES + lane)
