"""What the deep and the convolutional GPs share."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp import checks, evidence
from occamgp.deep.architectures import DEEPEST_TRIED, Architecture, best_depth
from occamgp.deep.base import whole
from occamgp.deep.stack import Stack, budget_for, steps_from
from occamgp.deep.training import StackTraining
from occamgp.errors import InputError
from occamgp.estimators.base import Estimator
from occamgp.fitted.deep_model import DeepModel
from occamgp.model.scales import is_constant
from occamgp.runtime.budget import Budget
from occamgp.runtime.progress import Display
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


class DeepBase(Estimator[Model]):
    layers: int | str
    steps: int | str
    tolerance: float
    time_limit: float | None
    random_state: int | np.random.RandomState | None
    verbose: bool | str

    def _train(
        self,
        architecture: Architecture,
        given: NDArray[Any],
        x: Tensor,
        values: Floats,
        classes: NDArray[Any] | None,
        device: torch.device,
        model_with: Callable[..., Model],
        warnings: list[str],
        on_accepted: Callable[[], None],
    ) -> Self:
        """On inputs as `given` and as the stack takes them, and targets (N,) with no gaps."""
        depths, steps = _depths(self.layers, architecture), steps_from(self.steps)
        tolerance = checks.positive("tolerance", self.tolerance, "of nats per row")
        seed, shown = checks.seed_from(self.random_state), Display(self.verbose)
        budget, centre, scale = budget_for(steps, self.time_limit, shown.show), 0.0, 1.0
        if classes is None:
            centre, flat = float(values.mean()), is_constant(values.min(), values.max())
            scale = abs(centre) or 1.0 if flat else float(values.std())
        y = (values - centre) / scale
        counts = [] if classes is None else np.bincount(values.astype(np.intp)).tolist()
        run = partial(StackTraining, x=x.to(device), y=torch.from_numpy(y).to(device), steps=steps)

        def training(stack: Stack, own: Budget) -> StackTraining:
            return run(stack, tolerance=tolerance, seed=seed, budget=own)

        replace(architecture, layers=depths[0]).built()  # which refuses what it cannot build
        on_accepted()
        with shown:
            best, tried, interrupt = best_depth(architecture, depths, training, budget, device)
        shift = -len(y) * np.log(scale)
        trace = [(step, float(value + shift)) for step, value in best.course.trace]
        labelled = partial(evidence.of_targets, targets=values, log_jacobian=shift, inputs=given)
        model = model_with(
            architecture=best.architecture,
            stack=best.stack,
            evidence=labelled(best.evidence),
            depths={k: labelled(each) for k, each in tried.items()},
            course=replace(best.course, trace=trace),
            centre=centre,
            scale=scale,
            classes=classes,
            counts=counts,
            warnings=[*warnings, *_doubts(best.evidence, y, counts)],
        )
        return self._finish(model, interrupt)

    def _set_attributes(self, model: Model) -> None:
        self.layers_, self.depths_ = model.architecture.layers, dict(model.depths)
        if model.classes is None:
            self.noise_variance_ = model.noise_variance
