"""Golden fits: one small fit by each method and estimator, to show that a change alters no result.

    python -m benchmarks.golden FILE

The first run records them in FILE, and later ones compare with it. Training magnifies the rounding
of another processor or number of threads, so record and compare on one machine.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

import occamgp
from occamgp import kernels, nets

Results = dict[str, list[float]]
Case = Callable[[], Results]

_RELATIVE = 1e-7  # of the largest number in each result
_METHODS = ("exact", "sgpr", "cglb", "neighbours", "svgp", "inverse_free")


def _rows(count: int, inputs: int = 3) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    X = generator.normal(size=(count, inputs))
    return X, np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + 0.2 * generator.normal(size=count)


def _images(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Rings and discs, a little off centre."""
    generator, grid = np.random.default_rng(0), np.linspace(-1, 1, 8)
    x, y = generator.uniform(-0.3, 0.3, (2, count, 1, 1))
    labels, radii = np.arange(count) % 2, np.hypot(grid - x, grid[:, None] - y)
    return np.exp(-10 * (radii - 0.5 * labels[:, None, None]) ** 2), labels


def _flat(**results: Any) -> Results:
    return {name: np.ravel(np.asarray(each, float)).tolist() for name, each in results.items()}


def _numbers(evidence: occamgp.Evidence) -> list[float]:
    return [evidence.lower, evidence.upper, evidence.estimate, evidence.stderr, evidence.elbo]


def _fitted(estimator: Any, X: Any, y: Any, **options: Any) -> Results:
    """Its evidence, and its predictions before and after saving."""

    def predicted(gp: Any) -> Any:
        new = X[:20]
        return (
            gp.predict_proba(new) if hasattr(gp, "classes_") else gp.predict(new, return_std=True)
        )

    gp = estimator.set_params(verbose=False).fit(X, y, **options)
    with tempfile.TemporaryDirectory() as folder:
        gp.save(Path(folder, "model"))
        loaded = occamgp.load(Path(folder, "model"))
    return _flat(evidence=_numbers(gp.evidence_), fitted=predicted(gp), loaded=predicted(loaded))


def _after_a_fit(method: str) -> Results:
    X, y = _rows(220)
    gp = occamgp.GPRegressor(kernel="matern52", method=method, verbose=False).fit(X[:200], y[:200])
    return _flat(
        left_out=gp.leave_one_out().log_density,
        chain=gp.evidence_chain().log_density,
        conditional=_numbers(gp.conditional_evidence()),
        error_bars=gp.hyperparameters()["stderr"],
        gradient=gp.predict_gradient(X[200:]),
        certified=gp.predict_certified(X[200:]).mean,
        draws=gp.sample_y(X[200:], 2),
        functions=gp.sample_functions(2)(X[200:]),
        updated=gp.update(X[200:210], y[200:210]).predict(X[210:]),
        refitted=gp.update(X[210:], y[210:], refit=True).predict(X[:10]),
    )


def _fixed(method: str) -> Results:
    kernel = kernels.Matern32(lengthscale=1.5) + kernels.Linear()
    found = occamgp.log_evidence(*_rows(400), kernel=kernel, noise_variance=0.05, method=method)
    return _flat(evidence=_numbers(found))


def _network() -> Results:
    torch.manual_seed(0)
    X, y = (torch.from_numpy(each) for each in _rows(100))
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    fitted = nets.train(model.double(), [(X, y)], epochs=60, verbose=False)
    found = torch.stack(fitted.predict(X[:20], return_std=True))
    return _flat(evidence=_numbers(fitted.evidence_), fitted=found)


def _regressions() -> Iterator[tuple[str, Case]]:
    def case(X: Any, y: Any, noise_variance: Any = None, **options: Any) -> Case:
        return partial(_fitted, occamgp.GPRegressor(**options), X, y, noise_variance=noise_variance)

    (X, y), t = _rows(300), np.arange(120.0)
    for method in _METHODS:
        yield method, case(*_rows(600), kernel="matern32", method=method)
        yield f"log_evidence by {method}", partial(_fixed, method)
    for method in ("exact", "cglb"):
        yield f"after a fit by {method}", partial(_after_a_fit, method)
    for count in (8, 300, 5000, 61_000):
        yield f"the default on {count} rows", case(*_rows(count))
    gappy = np.where(np.arange(300) % 9, X[:, 1], np.nan)
    frame = pl.DataFrame({"x": X[:, 0], "gappy": gappy, "kind": np.where(X[:, 2] > 0, "a", "b")})
    yield "a frame", case(frame, y + (X[:, 2] > 0))
    yield "a season", case(t[:, None], np.sin(t / 2) + t / 50 + 0.2 * X[:120, 0])
    yield "a wide table", case(*_rows(40, 60))
    yield "skewed inputs", case(np.exp(2 * X), y)
    yield "two targets", case(X, np.column_stack([y, gappy]), kernel="se")
    yield "known noise", case(X, y, np.linspace(0.02, 0.08, 300), kernel="se")
    yield "varying noise", case(X, y, kernel="se", heteroscedastic=True)
    yield "a warp", case(X, np.exp(y), kernel="se", warp=True)
    yield "student_t", case(X, y + 9 * (np.arange(300) < 5), likelihood="student_t")
    yield "poisson", case(X, np.random.default_rng(1).poisson(np.exp(y)), likelihood="poisson")


def _others() -> Iterator[tuple[str, Case]]:
    (X, y), (images, labels) = _rows(200), _images(60)
    three, brief = np.digitize(y, [-0.5, 0.5]), {"steps": 40, "inducing_points": 12}
    invariant, deep = occamgp.InvariantGPClassifier, occamgp.DeepGPRegressor
    for name, *given in (
        ("bernoulli", occamgp.GPClassifier(), X, y > 0),
        ("softmax", occamgp.GPClassifier(), X, three),
        ("one_hot", occamgp.GPClassifier(likelihood="one_hot"), X, three),
        ("invariant classes", invariant(symmetry="auto"), images, labels),
        ("polya_gamma", invariant(transforms="rotation", likelihood="polya_gamma"), images, labels),
        ("invariant numbers", occamgp.InvariantGPRegressor(inducing_points=20), images, y[:60]),
        ("deep", deep(**brief), X, y),
        ("global", deep(**brief, global_inducing=True), X, y),
        ("deep classes", occamgp.DeepGPClassifier(**brief), X, three),
        ("convolutional", occamgp.ConvGPClassifier(**brief, patch_size=3), images, labels),
    ):
        yield name, partial(_fitted, *given)
    yield "a network", _network


def changed(recorded: Results, found: Results) -> list[str]:
    """The names of the results that differ by more than rounding."""

    def agree(old: np.ndarray, new: np.ndarray) -> bool:
        slack = _RELATIVE * np.max(np.abs(old), where=np.isfinite(old), initial=0)
        return old.shape == new.shape and np.allclose(new, old, 0, slack, equal_nan=True)

    return [
        name
        for name in recorded | found
        if not agree(*(np.array(each.get(name, [])) for each in (recorded, found)))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    recorded = json.loads(path.read_text()) if path.exists() else None
    found, failed = {}, 0
    warnings.simplefilter("ignore")
    for name, case in (*_regressions(), *_others()):
        found[name] = case()
        if recorded is not None and (names := changed(recorded.get(name, {}), found[name])):
            failed += 1
            print(f"{name}: changed in {', '.join(names)}", flush=True)
    if recorded is None:
        path.write_text(json.dumps(found))
    print(
        f"{len(found)} fits recorded" if recorded is None else f"{failed} of {len(found)} changed"
    )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
