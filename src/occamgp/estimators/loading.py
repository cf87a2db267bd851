"""A saved estimator."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from occamgp.estimators.classifier import GPClassifier
from occamgp.estimators.convolutional import ConvGPClassifier
from occamgp.estimators.deep import DeepGPClassifier, DeepGPRegressor
from occamgp.estimators.invariant import InvariantGPClassifier, InvariantGPRegressor, Transforms
from occamgp.estimators.invariant_options import as_list
from occamgp.estimators.regressor import GPRegressor
from occamgp.kernels.base import Kernel
from occamgp.likelihoods.base import Likelihood
from occamgp.storage import files
from occamgp.storage.container import restoring
from occamgp.storage.own_code import Templates

_ESTIMATORS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        GPRegressor,
        GPClassifier,
        InvariantGPRegressor,
        InvariantGPClassifier,
        DeepGPRegressor,
        DeepGPClassifier,
        ConvGPClassifier,
    )
}


def load(
    path: str | os.PathLike[str],
    *,
    kernel: Kernel | None = None,
    mean: Callable[[Any], Any] | None = None,
    likelihood: Likelihood | None = None,
    transforms: Transforms = None,
) -> Any:
    """The estimator that `save` wrote, on the CPU. No code in the file is run.

    If its `kernel`, `mean`, `likelihood` or `transforms` are code of your own, pass them as you did
    for the fit. They are checked to compute the same values as they did then.
    """
    templates = Templates(kernel, mean, likelihood, as_list(transforms))
    saved = files.load(Path(path), templates)
    with restoring(Path(path)):
        return restored(saved, templates)


def restored(saved: files.Saved, templates: Templates) -> Any:
    own = {
        k: getattr(templates, k) for k in ("likelihood", "mean") if saved.options.get(k, "") is None
    }
    estimator = _ESTIMATORS[saved.estimator](**saved.options | own)
    estimator.model_ = saved.model
    return estimator
