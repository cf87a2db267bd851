"""The Kalman filter and its adjoint, the disturbance smoother (Durbin and Koopman 2012, chapter 4).

Before row t the state becomes T x + N(0, Q), and the row is h'x + noise. T is diagonal but for a
few `links` above the diagonal, and Q is given at its `pairs`. Rows whose steps are of one `kind`
share both. A negative noise marks a row that is only predicted.
"""

from typing import Any

import numpy as np

from occamgp.numerics.simd import compiled


@compiled
def forward(
    links: Any,
    pairs: Any,
    decays: Any,
    gains: Any,
    shocks: Any,
    kinds: Any,
    features: Any,
    noise: Any,
    errors: Any,
    mean: Any,
    covariance: Any,
    crosses: Any,
    variances: Any,
    history: Any,
) -> None:
    """Carry `mean` (R, S) and `covariance` (S, S) over n rows, whose targets `errors` (n, R) become.

    It writes P h into `crosses` (n, S), and h'P h into `variances`. A `history` (n, 2, S + 1, S)
    gets T P and P, each above the first mean before and after the step.
    """
    size, P, keeps = len(covariance), covariance, len(history) > 0
    moved = np.empty((len(links), size))
    for t in range(len(kinds)):
        u = kinds[t]
        for e in range(len(links)):
            for j in range(size):
                moved[e, j] = gains[u, e] * P[links[e, 1], j]
        for i in range(size):
            decay = decays[u, i]
            for j in range(size):
                P[i, j] *= decay
        for e in range(len(links)):
            for j in range(size):
                P[links[e, 0], j] += moved[e, j]
        if keeps:
            for i in range(size + 1):
                for j in range(size):
                    history[t, 0, i, j] = P[i, j] if i < size else mean[0, j]
        _step(links, decays, gains, u, P, moved)
        _step(links, decays, gains, u, mean, moved)
        for q in range(len(pairs)):
            P[pairs[q, 0], pairs[q, 1]] += shocks[u, q]
        if keeps:
            for i in range(size + 1):
                for j in range(size):
                    history[t, 1, i, j] = P[i, j] if i < size else mean[0, j]
        cross, variance = crosses[t], 0.0
        for j in range(size):
            cross[j] = 0.0
        for i in range(size):
            weight = features[t, i]
            if weight != 0:
                for j in range(size):
                    cross[j] += weight * P[i, j]
        for i in range(size):
            variance += features[t, i] * cross[i]
        precision = 0.0 if noise[t] < 0 else 1 / (variance + noise[t])
        variances[t] = variance
        for c in range(len(mean)):
            error = errors[t, c]
            for i in range(size):
                error -= features[t, i] * mean[c, i]
            errors[t, c] = error
            for i in range(size):
                mean[c, i] += error * precision * cross[i]
        for i in range(size):
            own = cross[i] * precision
            for j in range(size):
                P[i, j] -= own * cross[j]


@compiled
def _step(links: Any, decays: Any, gains: Any, u: int, rows: Any, spare: Any) -> None:
    """Each row x becomes T x, or T'x if the links are reversed."""
    for i in range(len(rows)):
        for e in range(len(links)):
            spare[e, 0] = gains[u, e] * rows[i, links[e, 1]]
        for j in range(rows.shape[1]):
            rows[i, j] *= decays[u, j]
        for e in range(len(links)):
            rows[i, links[e, 0]] += spare[e, 0]


@compiled
def forward_each(
    links: Any,
    pairs: Any,
    decays: Any,
    gains: Any,
    shocks: Any,
    kinds: Any,
    features: Any,
    noise: Any,
    errors: Any,
    means: Any,
    covariances: Any,
    variances: Any,
) -> None:
    """`forward` at B settings, along the leading axes. All may share one set of `features`."""
    crosses, history = np.empty(features.shape[1:]), np.empty((0, 0, 0, 0))
    for b in range(len(decays)):
        own = features[b % len(features)]
        dynamics = links, pairs, decays[b], gains[b], shocks[b], kinds
        state = means[b], covariances[b], crosses, variances[b], history
        forward(*dynamics, own, noise[b], errors[b], *state)


@compiled
def backward(
    links: Any,
    pairs: Any,
    decays: Any,
    gains: Any,
    kinds: Any,
    features: Any,
    noise: Any,
    errors: Any,
    pull: Any,
    information: Any,
    crosses: Any,
    variances: Any,
    history: Any,
    by_decays: Any,
    by_gains: Any,
    by_shocks: Any,
    by_features: Any,
) -> None:
    """Carry r (R, S) and N (S, S) back over what `forward` wrote. An empty N is left out.

    `errors` become Kh^-1 y and `variances` the diagonal of Kh^-1; at a row that is only predicted,
    its mean and variance. With a history, the evidence's gradient is added to the last four.
    """
    size, N, reverse = features.shape[1], information, links[:, ::-1].copy()
    w, moved = np.zeros(size), np.empty((len(links), size))
    for t in range(len(kinds) - 1, -1, -1):
        u, h, cross, seen = kinds[t], features[t], crosses[t], noise[t] >= 0
        precision = 1 / (variances[t] + noise[t]) if seen else 1.0
        w[:] = 0.0
        for i in range(len(N)):
            own = cross[i] * precision
            for j in range(size):
                w[j] += own * N[i, j]
        later = 0.0
        for i in range(size):
            later += w[i] * cross[i]
        diagonal = precision * (1 + later) if seen else variances[t] - later
        variances[t] = diagonal
        for c in range(len(pull)):
            error = errors[t, c]
            for i in range(size):
                error -= cross[i] * pull[c, i]
            errors[t, c] = error * precision if seen else -error
            for i in range(size * seen):
                pull[c, i] += errors[t, c] * h[i]
        for i in range(len(N) * seen):
            left, right = diagonal * h[i] - w[i], h[i]
            for j in range(size):
                N[i, j] += left * h[j] - right * w[j]
        if len(history):
            r, half, weight = pull[0], history[t, 0], errors[t, 0]
            for q in range(len(pairs)):
                i, j = pairs[q, 0], pairs[q, 1]
                by_shocks[u, q] += 0.5 * (r[i] * r[j] - N[i, j])
            for j in range(size):
                by_features[t, j] = weight * history[t, 1, size, j]
            for i in range(size):
                own = weight * r[i] - diagonal * h[i] + w[i]
                for j in range(size):
                    by_features[t, j] += own * history[t, 1, i, j]
            # By T it is r x' - N T P, for the smoothed state x before the step.
            smoothed = half[size]
            for i in range(size):
                for j in range(size):
                    smoothed[j] += r[i] * half[i, j]
                    by_decays[u, j] -= N[i, j] * half[i, j]
            for j in range(size):
                by_decays[u, j] += r[j] * smoothed[j]
            for e in range(len(links)):
                i, j = links[e, 0], links[e, 1]
                by_gains[u, e] += r[i] * smoothed[j]
                for k in range(size):
                    by_gains[u, e] -= N[i, k] * half[k, j]
        _step(reverse, decays, gains, u, pull, moved)
        _step(reverse, decays, gains, u, N, moved)
        for e in range(len(links) if len(N) else 0):
            for j in range(size):
                moved[e, j] = gains[u, e] * N[links[e, 0], j]
        for i in range(len(N)):
            decay = decays[u, i]
            for j in range(size):
                N[i, j] *= decay
        for e in range(len(links) if len(N) else 0):
            for j in range(size):
                N[links[e, 1], j] += moved[e, j]
