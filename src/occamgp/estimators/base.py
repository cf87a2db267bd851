"""What every estimator does with its fitted model."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_html_repr
from torch import nn

from occamgp import evidence
from occamgp.fitted.model import FittedModel
from occamgp.policy import Policy
from occamgp.report import display
from occamgp.storage import files
from occamgp.storage.atomic import write_atomically

Model = TypeVar("Model", bound=FittedModel)


class Estimator(BaseEstimator, Generic[Model]):
    """Attributes:
    model_: The `FittedModel`. Setting it sets the other fitted attributes.
    policy: The sizes and thresholds by which a fit makes its choices.
    """

    policy = Policy()
    _takes_gaps: ClassVar[bool] = True
    _model: Model

    @property
    def model_(self) -> Model:
        if "_model" not in self.__dict__:  # scikit-learn's check is slow beside one prediction
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit first.")
        return self._model

    @model_.setter
    def model_(self, model: Model) -> None:
        for name in ("evidence_", "classes_", "noise_variance_", "feature_names_in_"):
            self.__dict__.pop(name, None)  # an earlier fit's, which this model may lack
        self._model, self.stop_reason_ = model, model.stop_reason
        if model.evidences:
            self.evidence_ = evidence.total(model.evidences)
        self.integrated_evidence_ = model.integrated_evidence
        if model.labels is not None:
            self.classes_ = model.labels.copy()
        if model.input_columns is not None:
            self.n_features_in_, names = model.input_columns
            if names is not None:
                self.feature_names_in_ = np.array(names, dtype=object)
        self._set_attributes(model)

    def _set_attributes(self, model: Model) -> None:
        """Those of this kind of model."""

    def _finish(self, model: Model, interrupt: KeyboardInterrupt | None) -> Self:
        """After Ctrl-C the estimator is fitted with the best state so far, and it is raised."""
        self.model_ = model
        if interrupt is not None:
            raise interrupt
        return self

    def _encoded(self, X: Any) -> Any:
        return self.model_.encode(X, type(self).__name__)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._takes_gaps
        return tags

    def summary(self, *, details: bool = False) -> str:
        """The typical error, whether the intervals hold, what was found, and any warnings.

        Args:
            details: Also give the kernel, the method, the bounds and why the fit stopped.
        """
        return self.model_.summary(details=details)

    def report(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained HTML page about the fit, which is also written to `path` if given."""
        from occamgp.report.page import page  # Matplotlib is slow to import

        text = page(self.model_, self.policy)
        if path is not None:
            write_atomically(Path(path), text.encode(errors="replace"))
        return text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained file, atomically. It holds training rows, or parts of them."""
        files.save(Path(path), as_saved(self))

    def _repr_html_(self) -> str:
        if "_model" in self.__dict__:
            return display.card(self._model)
        return str(estimator_html_repr(self))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}


def as_saved(estimator: Estimator[Any]) -> files.Saved:
    """What a model file holds of it."""
    ours = next(kind for kind in type(estimator).__mro__ if kind.__module__.startswith("occamgp."))
    given = {name: _storable(value) for name, value in estimator.get_params(deep=False).items()}
    return files.Saved(ours.__name__, files.by_name(given), estimator.model_)


def _storable(option: Any) -> Any:
    if isinstance(option, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(option, torch.device):
        return str(option)
    if isinstance(option, np.generic | np.ndarray | torch.Tensor):
        return option.tolist()
    several = isinstance(option, Iterable) and not isinstance(option, str | nn.Module)
    return [_storable(each) for each in option] if several else option


def by_target(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else np.stack(values, axis=-1)
