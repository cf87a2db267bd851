"""What the deep and the convolutional GPs share."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from occamgp import checks, evidence
from occamgp.auto.budget import Budget
from occamgp.auto.problem import is_constant
from occamgp.auto.progress import Display
from occamgp.deep.architectures import DEEPEST_TRIED, Architecture, best_depth
from occamgp.deep.base import whole
from occamgp.deep.stack import Stack, budget_for, steps_from
from occamgp.deep.training import Training
from occamgp.errors import InputError
from occamgp.estimators.base import storable, write_page
from occamgp.fitted.deep_words import summarise
from occamgp.storage import deep
from occamgp.storage.deep import DeepModel
from occamgp.tables.table import Floats

Model = TypeVar("Model", bound=DeepModel)
_MOST_LAYERS, _MOST_INDUCING = 16, 4096


def _depths(layers: Any, architecture: Architecture) -> range:
    deepest = int(min(_MOST_LAYERS, architecture.deepest))
    if layers is None or isinstance(layers, str):
        if layers != "auto":
            raise InputError(f"layers must be a whole number or 'auto'; got {layers!r}.")
        return range(1, min(DEEPEST_TRIED, deepest) + 1)
    if (depth := whole("layers", layers)) > deepest:
        why = ", as each one shrinks these images" * (deepest < _MOST_LAYERS)
        raise InputError(f"layers may be at most {deepest}{why}; got {depth}.")
    return range(depth, depth + 1)


def inducing_count(given: Any, most: int) -> int:
    """No more than there are things to put them on."""
    if whole("inducing_points", given) > _MOST_INDUCING:
        raise InputError(f"inducing_points may be at most {_MOST_INDUCING:,}; got {given:,}.")
    return min(int(given), most)


def _doubts(found: evidence.Evidence, y: Floats, counts: list[int]) -> Iterator[str]:
    """The bound is of the standardised targets y."""
    shares = np.array(counts) / len(y)
    constant = len(y) * (shares @ np.log(shares) if counts else -0.5 * np.log(2 * np.pi * np.e))
    if found.elbo < constant + 2:
        yield (
            "The bound is no better than a constant's: these inputs may say nothing of the "
            "target, or there are too few rows or steps for so large a model."
        )


class DeepBase(BaseEstimator, Generic[Model]):
    _model: Model
    layers: int | str
    steps: int | str
    tolerance: float
    time_limit: float | None
    random_state: int | np.random.RandomState | None
    verbose: bool | str

    def _train(
        self,
        architecture: Architecture,
        x: Tensor,
        values: Floats,
        classes: NDArray[Any] | None,
        device: torch.device,
        model_with: Callable[..., Model],
        warnings: list[str],
        on_accepted: Callable[[], None],
    ) -> Self:
        """On inputs as the stack takes them, and their targets (N,), none of which is missing."""
        depths, steps = _depths(self.layers, architecture), steps_from(self.steps)
        tolerance = checks.positive("tolerance", self.tolerance, "of nats per row")
        seed, shown = checks.seed_from(self.random_state), Display(self.verbose)
        budget, centre, scale = budget_for(steps, self.time_limit, shown.show), 0.0, 1.0
        if classes is None:
            centre, flat = float(values.mean()), is_constant(values.min(), values.max())
            scale = abs(centre) or 1.0 if flat else float(values.std())
        y = (values - centre) / scale
        counts = [] if classes is None else np.bincount(values.astype(np.intp)).tolist()
        run = partial(Training, x=x.to(device), y=torch.from_numpy(y).to(device), steps=steps)

        def training(stack: Stack, own: Budget) -> Training:
            return run(stack, tolerance=tolerance, seed=seed, budget=own)

        replace(architecture, layers=depths[0]).built()  # which refuses what it cannot build
        on_accepted()
        with shown:
            best, tried, interrupt = best_depth(architecture, depths, training, budget, device)
        shift = -len(y) * np.log(scale)
        climbed = [(step, float(value + shift)) for step, value in best.course.climbed]
        model = model_with(
            architecture=best.architecture,
            stack=best.stack,
            evidence=evidence.of_targets(best.evidence, values, shift),
            depths={k: evidence.of_targets(each, values, shift) for k, each in tried.items()},
            course=replace(best.course, climbed=climbed),
            centre=centre,
            scale=scale,
            classes=classes,
            counts=counts,
            warnings=[*warnings, *_doubts(best.evidence, y, counts)],
        )
        self._adopt(model)
        if interrupt is not None:
            raise interrupt
        return self

    def _adopt(self, model: Model) -> None:
        self._model, self.layers_, self.depths_ = (
            model,
            model.architecture.layers,
            dict(model.depths),
        )
        self.evidence_, self.stop_reason_ = model.evidence, model.course.stop_reason
        if model.classes is not None:
            self.classes_ = model.classes.copy()

    def _fitted(self) -> Model:
        check_is_fitted(self)
        return self._model

    def summary(self) -> str:
        """The layers, the bound, why the fit stopped, and what to worry about."""
        return summarise(self._fitted())

    def report(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained HTML page about the fit, which is also written to `path` if given."""
        from occamgp.report.page import deep_page  # Matplotlib is slow to import

        return write_page(deep_page(self._fitted()), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained file, atomically. It holds training rows, or parts of them."""
        given = {name: storable(value) for name, value in self.get_params(deep=False).items()}
        deep.save(Path(path), self._fitted(), given)
