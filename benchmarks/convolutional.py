"""Convolutional GPs: do the bound and the test error rank the kernels alike?"""

import time
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Result, print_table
from benchmarks.images import stored

_MNIST = {"name": "mnist", "inducing_points": 768, "steps": 2000}
_CIFAR = {"name": "cifar10_subset", "inducing_points": 384, "steps": 600}
MODELS = {
    "MNIST, TICK": _MNIST | {"kernel": "tick"},
    "MNIST, weighted": _MNIST | {"kernel": "weighted"},
    "MNIST, squared exponential": _MNIST | {"kernel": "equal", "patch_size": 28},
    "MNIST, no settings": {"name": "mnist"},
    "MNIST, two layers": _MNIST | {"layers": 2, "inducing_points": 384, "steps": 1500},
    "CIFAR-10, TICK": _CIFAR | {"kernel": "tick", "stride": 2},
    "CIFAR-10, weighted": _CIFAR | {"kernel": "weighted", "stride": 2},
    "CIFAR-10, squared exponential": _CIFAR | {"kernel": "equal", "patch_size": 32},
    "CIFAR-10, two layers": _CIFAR | {"layers": 2},
}


def fitted(data: str, name: str, **options: Any) -> Result:
    from occamgp import ConvGPClassifier

    X, y, new_X, new_y = stored(data, name)
    start = time.process_time()
    gp = ConvGPClassifier(**options).fit(X, y)
    seconds, found = time.process_time() - start, gp.predict_proba(new_X)
    return {
        "inducing": gp.inducing_points,
        "steps": gp.model_.course.steps,
        "bound": gp.evidence_.elbo,
        "stderr": gp.evidence_.elbo_stderr,
        "error": float(np.mean(found.argmax(axis=1) != new_y)),
        "loss": float(-np.log(found[np.arange(len(new_y)), new_y]).mean()),
        "seconds": seconds,
    }


def report(bench: Bench) -> None:
    def row(label: str) -> list[object]:
        r = bench.measure("convolutional.fitted", data=bench.data, **MODELS[label])
        bound, test = (
            f"{r['bound']:,.0f} ± {r['stderr']:.0f}",
            (f"{r['error']:.2%}", f"{r['loss']:.3f}"),
        )
        cost = f"{r['seconds']:.0f}", f"{r['gigabytes']:.1f}"
        return [label, r["inducing"], f"{r['steps']:,}", bound, *test, *cost]

    header = ["model", "M", "steps", "bound", "test error", "log loss", "CPU seconds", "GB"]
    print_table(header, map(row, MODELS))
