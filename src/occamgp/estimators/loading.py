"""A saved estimator."""

import os
from pathlib import Path
from typing import Any

from occamgp.estimators.classifier import GPClassifier
from occamgp.estimators.convolutional import ConvGPClassifier
from occamgp.estimators.deep import DeepGPClassifier, DeepGPRegressor
from occamgp.estimators.invariant import InvariantGPClassifier, InvariantGPRegressor, Transforms
from occamgp.estimators.invariant_options import as_list
from occamgp.estimators.regressor import GPRegressor
from occamgp.invariance.model import InvariantModel
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood
from occamgp.storage import deep, files
from occamgp.storage.model import Regression
from occamgp.storage.parts import Templates

_DEEP = {kind.__name__: kind for kind in (DeepGPRegressor, DeepGPClassifier, ConvGPClassifier)}


def load(
    path: str | os.PathLike[str],
    *,
    kernel: Kernel | None = None,
    likelihood: Likelihood | None = None,
    transforms: Transforms = None,
) -> Any:
    """The estimator that `save` wrote, on the CPU. No code in the file is run.

    If its `kernel`, `likelihood` or `transforms` have a class of your own, pass them as you did for
    the fit.
    """
    model, arguments = files.load(Path(path), Templates(kernel, likelihood, as_list(transforms)))
    kind: Any = GPRegressor if isinstance(model, Regression) else GPClassifier
    if isinstance(model, InvariantModel):
        kind = InvariantGPRegressor if model.classes is None else InvariantGPClassifier
    elif isinstance(model, deep.DeepModel):
        kind = _DEEP[deep.kind_of(model)]
    estimator = kind(**arguments)
    estimator._adopt(model)
    return estimator
