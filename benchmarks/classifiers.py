"""Classifiers on small tables and on MNIST, each as a function that fits and scores it."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Array, Bench, Result, print_table

_BINS, _SEEDS = 15, list(range(10))
_HEAD = 1000  # rows, whose optimum saves scikit-learn steps on all


def split_classes(data: str, table: str, seed: int) -> list[Array]:
    """X, new X, y, new y: two thirds and one third of each class, standardised by the first."""
    from sklearn.model_selection import train_test_split

    path = Path(data) / "classification" / f"{table}.csv.gz"
    rows = np.loadtxt(path, delimiter=",", skiprows=1)
    X, y = rows[:, :-1], rows[:, -1].astype(int)
    X, new_X, y, new_y = train_test_split(X, y, test_size=1 / 3, random_state=seed, stratify=y)
    mean, spread = X.mean(axis=0), np.where(X.std(axis=0) > 0, X.std(axis=0), 1.0)
    return [(X - mean) / spread, (new_X - mean) / spread, y, new_y]


def _mnist(data: str) -> list[Array]:
    with np.load(Path(data) / "images" / "mnist.npz") as file:
        pixels = [file[name].reshape(-1, 784) / 255 for name in ("x_train", "x_test")]
        return [*pixels, file["y_train"], file["y_test"]]


def _scores(probabilities: Array, truth: Array) -> Result:
    """The calibration error is that of the likeliest class, in equally wide bins."""
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == truth
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    given = probabilities[np.arange(len(truth)), truth]
    return {
        "accuracy": float(right.mean()),
        "log_loss": float(-np.log(given.clip(min=1e-15)).mean()),
        "calibration": float(np.abs(np.bincount(bins, confidence - right)).sum() / len(truth)),
    }


def _classifier(name: str, inputs: int) -> Any:
    if name == "sklearn":
        from sklearn.gaussian_process import GaussianProcessClassifier, kernels

        return GaussianProcessClassifier(1.0 * kernels.RBF(inputs**0.5))
    if name == "trees":
        from sklearn.ensemble import HistGradientBoostingClassifier

        return HistGradientBoostingClassifier(max_iter=2000, early_stopping=True, random_state=0)
    from occamgp import GPClassifier

    return GPClassifier(verbose=False)


def _warm_up(classifier: Any) -> None:
    X = np.random.default_rng(0).normal(size=(60, 2))
    classifier.fit(X, np.arange(60) % 2).predict_proba(X)


def on_table(data: str, table: str, name: str, seeds: list[int]) -> Result:
    """The scores and seconds of each split."""
    _warm_up(_classifier(name, 2))
    found = []
    for seed in seeds:
        X, new_X, y, new_y = split_classes(data, table, seed)
        start = time.perf_counter()
        classifier = _classifier(name, X.shape[1])
        if name == "sklearn" and seed and len(y) > _HEAD:  # only the first split is timed
            classifier.set_params(kernel=classifier.fit(X[:_HEAD], y[:_HEAD]).kernel_)
        probabilities = classifier.fit(X, y).predict_proba(new_X)
        found.append(_scores(probabilities, new_y) | {"seconds": time.perf_counter() - start})
    return {"splits": found}


def svc_on_mnist(data: str) -> Result:
    """At its defaults, which give no probabilities."""
    from sklearn.svm import SVC

    X, new_X, y, new_y = _mnist(data)
    start = time.perf_counter()
    model = SVC(cache_size=2000).fit(X, y)
    fitted = time.perf_counter()
    accuracy = float(np.mean(model.predict(new_X) == new_y))
    return {"accuracy": accuracy, "fit": fitted - start, "predict": time.perf_counter() - fitted}


def ours_on_mnist(data: str) -> Result:
    from occamgp import GPClassifier

    X, new_X, y, new_y = _mnist(data)
    GPClassifier(kernel="se", likelihood="one_hot").fit(X[:100], y[:100])
    start = time.perf_counter()
    model = GPClassifier(kernel="se").fit(X, y)
    fitted = time.perf_counter()
    found = _scores(model.predict_proba(new_X), new_y)
    times = {"fit": fitted - start, "predict": time.perf_counter() - fitted}
    return found | times | {"summary": model.summary(details=True)}


def _splits(bench: Bench, table: str, name: str) -> list[Result]:
    slow = (table, name) == ("banana", "sklearn")  # minutes for each, so that `--reuse` can help
    groups = [[seed] for seed in _SEEDS] if slow else [_SEEDS]
    found = (
        bench.measure("classifiers.on_table", data=bench.data, table=table, name=name, seeds=seeds)
        for seeds in groups
    )
    return [each for run in found for each in run["splits"]]


def report(bench: Bench) -> None:
    lines = []
    for table in ("banana", "ionosphere", "sonar"):
        runs = [_splits(bench, table, name) for name in ("ours", "sklearn", "trees")]
        cells = [
            " / ".join(f"{np.mean([each[score] for each in run]):{form}}" for run in runs)
            for score, form in (("log_loss", ".4f"), ("accuracy", ".1%"))
        ]
        wins = [
            str(sum(a["log_loss"] < b["log_loss"] for a, b in zip(runs[0], run, strict=True)))
            for run in runs[1:]
        ]
        seconds = " / ".join(f"{run[0]['seconds']:.1f}" for run in runs)
        lines.append([table, cells[0], " / ".join(wins), cells[1], seconds])
    print_table(["table", "log loss", "splits won", "accuracy", "seconds, first split"], lines)


def report_mnist(bench: Bench) -> None:
    ours, svc = (
        bench.measure(f"classifiers.{who}_on_mnist", data=bench.data) for who in ("ours", "svc")
    )
    print(ours["summary"], end="\n\n")
    print_table(
        ["", "accuracy", "calibration error", "log loss", "seconds to fit / predict", "GB"],
        (
            [
                name,
                f"{run['accuracy']:.2%}",
                f"{run['calibration']:.2%}" if run is ours else "-",
                f"{run['log_loss']:.4f}" if run is ours else "-",
                f"{run['fit']:.0f} / {run['predict']:.1f}",
                f"{run['gigabytes']:.1f}",
            ]
            for name, run in (("occamgp", ours), ("SVC", svc))
        ),
    )
