"""A saved estimator."""

import os
from pathlib import Path
from typing import Any

from occamgp.estimators.classifier import GPClassifier
from occamgp.estimators.regressor import GPRegressor
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood
from occamgp.storage import files
from occamgp.storage.model import Regression
from occamgp.storage.parts import Templates


def load(
    path: str | os.PathLike[str],
    *,
    kernel: Kernel | None = None,
    likelihood: Likelihood | None = None,
) -> Any:
    """The estimator that `save` wrote, on the CPU. No code in the file is run.

    For a model with a `kernel` or `likelihood` class of your own, pass it as you did for the fit.
    """
    model, arguments = files.load(Path(path), Templates(kernel, likelihood))
    estimator: Any = (GPRegressor if isinstance(model, Regression) else GPClassifier)(**arguments)
    estimator._adopt(model)
    return estimator
