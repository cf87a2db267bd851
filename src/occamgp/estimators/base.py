"""What the estimator's groups of methods share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from occamgp.fitted.prediction import Predictor
from occamgp.storage.model import Regression
from occamgp.tables.table import Floats


class HoldsModel:
    _model: Regression
    _predictors: list[Predictor]

    def _fitted(self) -> Regression:
        if "_model" not in self.__dict__:  # scikit-learn's check is slow beside one prediction
            check_is_fitted(self)
        return self._model


def column_of(values: Floats | None, index: int) -> Floats | None:
    return None if values is None else values[:, index]


def by_target(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else np.stack(values, axis=-1)
