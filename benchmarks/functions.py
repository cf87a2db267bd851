"""Generated tables of any length: a rough or a smooth function of uniform inputs, with noise."""

from typing import Any

import numpy as np

NOISE, NEW_ROWS = 0.1, 10_000
_WAVES = 256


def function(kind: str, X: Any) -> Any:
    """Of about unit variance. The rough one has the heavy-tailed spectrum of a Matern 1/2."""
    generator, dims = np.random.default_rng(0), X.shape[1]
    frequencies = generator.normal(size=(dims, _WAVES)) * np.linspace(3, 1, dims)[:, None]
    frequencies /= (dims / 4) ** 0.5
    if kind == "rough":
        frequencies /= np.abs(generator.normal(size=_WAVES))
    phases = generator.uniform(0, 2 * np.pi, _WAVES)
    parts = np.array_split(X, 1 + len(X) // 4096)
    waves = (np.cos((x @ frequencies + phases).astype(np.float32)).sum(axis=1) for x in parts)
    return np.concatenate(list(waves)).astype(np.float64) * (2 / _WAVES) ** 0.5


def drawn(kind: str, dims: int, count: int, seed: int) -> tuple[Any, Any]:
    generator = np.random.default_rng(seed)
    X = generator.random((count, dims))
    return X, function(kind, X) + NOISE * generator.standard_normal(count)


def generated(kind: str, dims: str, count: str) -> tuple[Any, Any, Any, Any]:
    """X, y, new X and new y."""
    return *drawn(kind, int(dims), int(count), 1), *drawn(kind, int(dims), NEW_ROWS, 2)
