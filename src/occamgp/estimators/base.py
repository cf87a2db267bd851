"""What the estimators, and their groups of methods, share."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from sklearn.utils import estimator_html_repr
from sklearn.utils.validation import check_is_fitted

from occamgp.auto import budget
from occamgp.fitted.prediction import Predictor
from occamgp.fitted.summary import summarise
from occamgp.kernels import Kernel
from occamgp.report import display
from occamgp.storage import files
from occamgp.storage.atomic import write_atomically
from occamgp.storage.model import Classification, Regression
from occamgp.tables.layout import Layout
from occamgp.tables.table import Floats

Model = TypeVar("Model", Regression, Classification)
_WORST_FIRST = (budget.INTERRUPTED, budget.TIME_LIMIT, budget.BOUNDED_EFFORT, budget.TOLERANCE)


class Described(Generic[Model]):
    """An estimator that can describe and save its model. It goes before scikit-learn's bases."""

    _model: Model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.allow_nan = True
        return tags

    def _fitted(self) -> Model:
        if "_model" not in self.__dict__:  # scikit-learn's check is slow beside one prediction
            check_is_fitted(self)
        return self._model

    def _hold(self, model: Model) -> None:
        self._model, reasons = model, [target.account.stop_reason for target in model.targets]
        self.stop_reason_: str = min(reasons, key=_WORST_FIRST.index)
        name_columns(self, model.layout)

    def summary(self) -> str:
        """What was chosen, why the fit stopped, and what to worry about."""
        return summarise(self._fitted())

    def report(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained HTML page about the fit, which is also written to `path` if given."""
        from occamgp.report.page import page  # Matplotlib is slow to import

        return write_page(page(self._fitted()), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained file, atomically. It holds training rows."""
        model, given = self._fitted(), self.get_params(deep=False)  # type: ignore[attr-defined]
        files.save(Path(path), model, {name: storable(value) for name, value in given.items()})

    def _repr_html_(self) -> str:
        if "_model" in self.__dict__:
            return display.card(self._model)
        return str(estimator_html_repr(self))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}


class HoldsModel(Described[Regression]):
    _predictors: list[Predictor]


def name_columns(estimator: Any, layout: Layout) -> None:
    """Set scikit-learn's attributes for the inputs."""
    estimator.n_features_in_ = len(layout.columns)
    estimator.__dict__.pop("feature_names_in_", None)
    if layout.named:
        estimator.feature_names_in_ = np.array(layout.names, dtype=object)


def write_page(page: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        write_atomically(Path(path), page.encode(errors="replace"))
    return page


def storable(option: Any) -> Any:
    if isinstance(option, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(option, torch.device):
        return str(option)
    if isinstance(option, np.generic | np.ndarray | torch.Tensor):
        return option.tolist()
    several = isinstance(option, Iterable) and not isinstance(option, str | Kernel)
    return [storable(each) for each in option] if several else option


def column_of(values: Floats | None, index: int) -> Floats | None:
    return None if values is None else values[:, index]


def by_target(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else np.stack(values, axis=-1)
