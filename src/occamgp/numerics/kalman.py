"""The Kalman filter and its adjoint, the disturbance smoother (Durbin and Koopman 2012, chapter 4).

Before row t the state becomes T x + N(0, Q), and the row is h'x + noise. T is diagonal but for a
few `links` above the diagonal, and Q is given at its `pairs`. Rows whose steps are of one `kind`
share both. A negative noise marks a row that is only predicted.

The S states are padded with zeros to a whole number of vector registers.
"""

from typing import Any

import numpy as np

from occamgp.numerics.simd import LANES, compiled, fma, inlined, load_narrow, scratch, store


@inlined
def _moved(
    links: Any, decays: Any, gains: Any, u: int, x: Any, row: int, out: Any, to: int
) -> None:
    """out[to] = T x[row], or T' times it if the links are reversed. The two must differ."""
    width = x.shape[1]
    for j in range(0, width, LANES):
        store(
            out,
            to * width + j,
            load_narrow(x, row * width + j) * load_narrow(decays, u * width + j),
        )
    for e in range(len(links)):
        out[to, links[e, 0]] += gains[u, e] * x[row, links[e, 1]]


@inlined
def _add(out: Any, to: int, factor: float, x: Any, row: int) -> None:
    """out[to] += factor * x[row], counting rows through any leading axes."""
    width = x.shape[-1]
    for j in range(0, width, LANES):
        at = to * width + j
        store(out, at, fma(load_narrow(x, row * width + j), factor, load_narrow(out, at)))


@inlined
def _copy(out: Any, to: int, x: Any, row: int, rows: int) -> None:
    width = x.shape[-1]
    for j in range(0, rows * width, LANES):
        store(out, to * width + j, load_narrow(x, row * width + j))


@inlined
def _dot(x: Any, row: int, y: Any, other: int, size: int) -> float:
    found = 0.0
    for i in range(size):
        found += x[row, i] * y[other, i]
    return found


# The rows of a loop's work space, as `_step` names them.
_A, _B, _C, _D, _RIGHT, _PRODUCT, _SPARE, _LINKED = range(8)


@inlined
def _step(links: Any, decays: Any, gains: Any, u: int, matrix: Any, work: Any, size: int) -> None:
    """In one pass, M becomes T M T' + A B' + C D', and the product that times the right."""
    width = work.shape[1]
    for e in range(len(links)):  # what T adds to its diagonal's share is V + V', for these rows V
        for j in range(size):
            work[_LINKED + e, j] = gains[u, e] * matrix[links[e, 1], j] * decays[u, j]
        for f in range(len(links)):
            both = gains[u, e] * gains[u, f] * matrix[links[e, 1], links[f, 1]]
            work[_LINKED + e, links[f, 0]] += 0.5 * both
    for j in range(0, width, LANES):
        b, d = load_narrow(work, _B * width + j), load_narrow(work, _D * width + j)
        decay, summed = load_narrow(decays, u * width + j), b * 0.0
        for i in range(size):
            own = load_narrow(matrix, i * width + j) * (decay * decays[u, i])
            own = fma(d, work[_C, i], fma(b, work[_A, i], own))
            store(matrix, i * width + j, own)
            summed = fma(own, work[_RIGHT, i], summed)
        store(work, _PRODUCT * width + j, summed)
    for e in range(len(links)):
        i = links[e, 0]
        _add(matrix, i, 1.0, work, _LINKED + e)
        _add(work, _PRODUCT, work[_RIGHT, i], work, _LINKED + e)
        for j in range(size):
            matrix[j, i] += work[_LINKED + e, j]
        work[_PRODUCT, i] += _dot(work, _LINKED + e, work, _RIGHT, size)


@compiled
def forward(system: Any, rows: Any, state: Any, out: Any, history: Any, every: int) -> None:
    """Carry the `state`, which is P (S, S) above the means (R, S), over n rows.

    Args:
        system: The links and pairs, and by kind T's diagonal, T at the links and Q at the pairs.
        rows: Each one's kind, features h (n, S), noise and targets (n, R).
        out: For the errors (n, R), P h (n, S) and h'P h (n,).
        history: If it is not empty, for the state before `every` so many rows, and after the last.
    """
    links, pairs, decays, gains, shocks = system
    kinds, features, noise, targets = rows
    errors, crosses, variances = out
    size, width, precision = pairs[-1, 0] + 1, state.shape[1], 0.0
    work = scratch((_LINKED + len(links)) * width).reshape(-1, width)
    for t in range(len(kinds) + 1):
        keeps = len(history) > 0 and t % every == 0
        if t > 0 and (keeps or t == len(kinds)):
            for i in range(size):
                _add(state, i, -precision * crosses[t - 1, i], crosses, t - 1)
            precision = 0.0
        if keeps:
            _copy(history, t // every * len(state), state, 0, len(state))
        if t == len(kinds):
            break
        u = kinds[t]
        if t > 0:
            _moved(links, decays, gains, u, crosses, t - 1, work, _B)
        for j in range(0, width, LANES):
            store(work, _A * width + j, load_narrow(work, _B * width + j) * -precision)
        _copy(work, _RIGHT, features, t, 1)
        _step(links, decays, gains, u, state, work, size)
        for q in range(len(pairs)):
            state[pairs[q, 0], pairs[q, 1]] += shocks[u, q]
            work[_PRODUCT, pairs[q, 0]] += shocks[u, q] * features[t, pairs[q, 1]]
        _copy(crosses, t, work, _PRODUCT, 1)
        variances[t] = _dot(features, t, crosses, t, size)
        precision = 0.0 if noise[t] < 0 else 1 / (variances[t] + noise[t])
        for c in range(targets.shape[1]):
            _moved(links, decays, gains, u, state, width + c, work, _SPARE)
            errors[t, c] = targets[t, c] - _dot(features, t, work, _SPARE, size)
            _add(work, _SPARE, errors[t, c] * precision, crosses, t)
            _copy(state, width + c, work, _SPARE, 1)


@compiled
def forward_each(system: Any, rows: Any, states: Any, errors: Any, variances: Any) -> None:
    """`forward` at B settings, along the leading axes. All may share one set of features."""
    links, pairs, decays, gains, shocks = system
    kinds, features, noise, targets = rows
    crosses, history = np.empty(features.shape[1:]), np.empty((0, 0, 0))
    for b in range(len(decays)):
        own = kinds, features[b % len(features)], noise[b], targets
        out = errors[b], crosses, variances[b]
        forward(
            (links, pairs, decays[b], gains[b], shocks[b]),
            own,
            states[b],
            out,
            history,
            np.int64(1),
        )


@inlined
def _add_gradient(
    system: Any, u: int, later: Any, before: Any, work: Any, gradient: Any, size: int
) -> None:
    """By Q it is (r r' - N) / 2. By T it is r x' - N T P, with x smoothed, both from `before`."""
    links, pairs, decays, gains, _ = system
    by_decays, by_gains, by_shocks, _ = gradient
    width = work.shape[1]
    for q in range(len(pairs)):
        i, j = pairs[q, 0], pairs[q, 1]
        by_shocks[u, q] += 0.5 * (later[width, i] * later[width, j] - later[i, j])
    _moved(links[:, ::-1], decays, gains, u, later, width, work, _SPARE)
    for j in range(0, width, LANES):
        x = load_narrow(before, width * width + j)
        taken = x * 0.0
        for i in range(size):
            own = load_narrow(before, i * width + j)
            x = fma(own, work[_SPARE, i], x)
            taken = fma(own * decays[u, i], load_narrow(later, i * width + j), taken)
        for e in range(len(links)):
            own = load_narrow(before, links[e, 1] * width + j) * gains[u, e]
            taken = fma(own, load_narrow(later, links[e, 0] * width + j), taken)
        at = u * width + j
        store(work, _RIGHT * width + j, x)
        store(
            by_decays,
            at,
            fma(x, load_narrow(later, width * width + j), load_narrow(by_decays, at) - taken),
        )
    for e in range(len(links)):
        i, j = links[e, 0], links[e, 1]
        _moved(links, decays, gains, u, before, j, work, _SPARE)
        by_gains[u, e] += later[width, i] * work[_RIGHT, j] - _dot(later, i, work, _SPARE, size)


@compiled
def backward(
    system: Any, rows: Any, later: Any, out: Any, spread: bool, history: Any, gradient: Any
) -> None:
    """Carry `later`, which is N (S, S) above r (R, S), back over what `forward` wrote.

    The errors become Kh^-1 y and, with `spread`, the variances the diagonal of Kh^-1. At a row that
    is only predicted, they become its mean and variance. Given the `history` of every row, the
    evidence's `gradient` is added up: by the system's last three arrays, and by any features.
    """
    links, pairs, decays, gains, _ = system
    kinds, features, noise, _ = rows
    errors, crosses, variances = out
    size, width, reverse = pairs[-1, 0] + 1, later.shape[1], links[:, ::-1].copy()
    work = scratch((_LINKED + len(links) + 1) * width).reshape(-1, width)
    half, by_features = len(work) - 1, gradient[3]  # N gains h a' + a h', with a at `half`
    for i in range(size if spread else 0):
        _add(work, _PRODUCT, crosses[-1, i], later, i)
    for t in range(len(kinds) - 1, -1, -1):
        u, seen = kinds[t], noise[t] >= 0
        precision = 1 / (variances[t] + noise[t]) if seen else 0.0
        explained, innovation = _dot(work, _PRODUCT, crosses, t, size), errors[t, 0]
        diagonal = precision * (1 + precision * explained)
        variances[t] = diagonal if seen else variances[t] - explained
        for c in range(errors.shape[1]):
            error = errors[t, c] - _dot(crosses, t, later, width + c, size)
            errors[t, c] = error * precision if seen else -error
            _add(later, width + c, error * precision, features, t)
        for j in range(width):
            work[half, j] = 0.5 * diagonal * features[t, j] - precision * work[_PRODUCT, j]
        if len(by_features):  # u x - P (D h - N P h / F), from the state after the row
            for j in range(width):
                work[_SPARE, j] = (
                    errors[t, 0] * later[width, j] - work[half, j] - 0.5 * diagonal * features[t, j]
                )
            own = _dot(work, _SPARE, crosses, t, size) - errors[t, 0] * innovation
            _add(by_features, t, own * precision, crosses, t)
            for i in range(size + 1):
                weight = work[_SPARE, i] if i < size else errors[t, 0]
                _add(
                    by_features,
                    t,
                    weight,
                    history,
                    (t + 1) * (width + 1) + (i if i < size else width),
                )
        if len(history):
            for i in range(size):
                _add(later, i, features[t, i], work, half)
                _add(later, i, work[half, i], features, t)
            _add_gradient(system, u, later, history[t], work, gradient, size)
        elif spread:
            _moved(reverse, decays, gains, u, features, t, work, _A)
            _moved(reverse, decays, gains, u, work, half, work, _B)
            _copy(work, _C, work, _B, 1)
            _copy(work, _D, work, _A, 1)
        if spread:
            _copy(work, _RIGHT, crosses, max(t - 1, 0), 1)
            _step(reverse, decays, gains, u, later, work, size)
        for c in range(errors.shape[1]):
            _moved(reverse, decays, gains, u, later, width + c, work, _SPARE)
            _copy(later, width + c, work, _SPARE, 1)


@compiled
def backward_in_blocks(
    system: Any, rows: Any, later: Any, out: Any, kept: Any, every: int, gradient: Any
) -> None:
    """`backward` with the gradient. Each block is filtered again from its `kept` state."""
    kinds, features, noise, targets = rows
    by_decays, by_gains, by_shocks, by_features = gradient
    history = np.empty((every + 1, later.shape[0], later.shape[1]))
    for block in range((len(kinds) - 1) // every, -1, -1):
        a, b = block * every, (block + 1) * every
        some, own = (
            (kinds[a:b], features[a:b], noise[a:b], targets[a:b]),
            (out[0][a:b], out[1][a:b], out[2][a:b]),
        )
        forward(system, some, kept[block], own, history, np.int64(1))
        backward(
            system,
            some,
            later,
            own,
            len(history) > 0,
            history,
            (by_decays, by_gains, by_shocks, by_features[a:b]),
        )
