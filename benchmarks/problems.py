"""Seeded regression problems that are awkward on purpose."""

from dataclasses import dataclass

import numpy as np

from benchmarks.harness import Array

INPUTS = ("normal", "uniform", "skewed", "outliers", "repeats", "near repeats", "collinear", "grid")
SIGNALS = ("smooth", "linear", "steps", "fast", "constant", "none")
NOISES = ("none", "slight", "gaussian", "heavy tails", "varying")
NEW_ROWS = 100
# Each band of rows or inputs, and its share of the problems. Within a band, log-uniform.
_ROWS = {(1, 10): 0.15, (10, 500): 0.72, (500, 3000): 0.11, (3000, 20_000): 0.02}
_COLUMNS = {(1, 10): 0.7, (10, 100): 0.22, (100, 500): 0.08}


@dataclass(frozen=True)
class Problem:
    X: Array
    y: Array
    new_X: Array
    new_y: Array
    description: str


def _size(generator: np.random.Generator, bands: dict[tuple[int, int], float]) -> int:
    low, high = list(bands)[generator.choice(len(bands), p=list(bands.values()))]
    # A little past each end, so that the ends themselves come up.
    return int(np.clip(np.exp(generator.uniform(np.log(low) - 0.1, np.log(high) + 0.3)), low, high))


def _inputs(
    generator: np.random.Generator, kind: str, rows: int, columns: int
) -> tuple[Array, Array]:
    """The inputs on which the signal depends, and those that the model is shown."""
    clean = generator.normal(size=(rows, columns))
    if kind == "uniform":
        clean = generator.uniform(-1.7, 1.7, size=clean.shape)
    elif kind in ("repeats", "near repeats"):
        clean = clean[generator.integers(max(1, rows // 20), size=rows)]
        clean += 1e-12 * generator.normal(size=clean.shape) * (kind == "near repeats")
    elif kind == "collinear":
        clean = clean[:, :1] + 1e-6 * clean
    elif kind == "grid":
        clean = clean.round()
        clean[:, 3::4] = 1.0  # constant columns
    shown = np.exp(2.5 * clean) if kind == "skewed" else clean.copy()
    if kind == "outliers":
        shown[generator.random(rows) < 0.02, 0] *= 1e8
    return clean, shown


def _signal(generator: np.random.Generator, kind: str, X: Array) -> Array:
    a, b, c = (X[:, column % X.shape[1]] for column in range(3))
    if kind == "linear":
        return X @ generator.normal(size=X.shape[1]) / np.sqrt(X.shape[1])
    shapes = {
        "smooth": np.sin(2 * a) + 0.5 * b * c,
        "steps": np.floor(1.5 * a) + (b > 0),
        "fast": np.sin(25 * a),
    }
    return shapes.get(kind, np.zeros(len(X)))


def _noise(generator: np.random.Generator, kind: str, X: Array) -> Array:
    if kind == "heavy tails":
        return 0.1 * generator.standard_t(1.5, len(X))
    levels = {"none": 0.0, "slight": 1e-4, "gaussian": 0.2, "varying": 0.1 * np.exp(X[:, 0])}
    return levels[kind] * generator.normal(size=len(X))


def generate(seed: int) -> Problem:
    generator = np.random.default_rng([seed, 7])
    rows, columns = _size(generator, _ROWS), _size(generator, _COLUMNS)
    inputs, signal, noise = (str(generator.choice(kinds)) for kinds in (INPUTS, SIGNALS, NOISES))
    noise = (
        "none"
        if signal == "constant"
        else "gaussian"
        if (signal, noise) == ("none", "none")
        else noise
    )
    clean, X = _inputs(generator, inputs, rows + NEW_ROWS, columns)
    y = _signal(generator, signal, clean) + _noise(generator, noise, clean)
    rescaled = generator.random() < 0.5
    if rescaled:
        scales = 10 ** generator.uniform(-9, 12, columns + 1)
        offsets = generator.choice([0.0, 1.0, 1e4], columns + 1)
        X, y = (X + offsets[:-1]) * scales[:-1], (y + offsets[-1]) * scales[-1]
    words = f"{rows} x {columns}, {inputs} inputs, signal {signal}, noise {noise}"
    return Problem(X[:rows], y[:rows], X[rows:], y[rows:], words + ", rescaled" * rescaled)
