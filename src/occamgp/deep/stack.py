"""A deep model that users put together from layers."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, MixtureSameFamily, Normal

from occamgp import checks
from occamgp.deep.base import sampled, whole
from occamgp.deep.bound import StackElbo
from occamgp.deep.convolutional import ConvGPLayer
from occamgp.deep.draws import Draws, FixedDraws
from occamgp.deep.training import StackTraining
from occamgp.errors import InputError, warn
from occamgp.evidence import Evidence
from occamgp.likelihoods.gaussian import TrainableGaussian
from occamgp.policy import Policy
from occamgp.runtime import threads
from occamgp.runtime.budget import Budget, Progress
from occamgp.runtime.progress import Display

TOLERANCE = 0.02  # nats per row
_PATHS, _PATHS_OF_IMAGES, _LOGITS_PER_PATH = 100, 8, 512
_MOST_UNFOLLOWED = 20


def steps_from(steps: Any) -> int | None:
    if steps is None or (isinstance(steps, str) and steps != "auto"):
        raise InputError(f"steps must be a whole number or 'auto'; got {steps!r}.")
    return None if isinstance(steps, str) else whole("steps", steps)


def budget_for(steps: int | None, time_limit: Any, show: Callable[[Progress], None]) -> Budget:
    """Steps that were asked for have no bound on effort."""
    seconds = (
        None if time_limit is None else checks.positive("time_limit", time_limit, "of seconds")
    )
    return Budget(seconds, show, effort=Policy.effort if steps is None else math.inf)


def _numbers(name: str, values: Any) -> Tensor:
    try:
        found = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array or a tensor of numbers; convert it.") from None
    if not found.ndim or not len(found) or found.is_complex():
        raise InputError(f"{name} must have at least one row of real numbers.")
    if found.is_floating_point() and not found.isfinite().all():
        raise InputError(f"{name} holds NaN or an infinity; leave those rows out, or fill them in.")
    return found


class Stack(StackElbo):
    """Layers one after another, with a likelihood: a deep GP, or a Bayesian network.

    Inputs and targets are taken as they are given, so standardise them first. Plain modules that
    treat each row alone, such as activations, may stand between the layers; they become float64.

    Args:
        likelihood: "gaussian", "bernoulli" for the labels 0 and 1, or "softmax" for labels from 0.

    Attributes:
        evidence_, stop_reason_: After `fit`. The bound is `evidence_.elbo`.
        layers: Its modules, in order. A `GPLayer` or `GlobalGPLayer` has its learned `kernel`.
    """

    def __init__(self, *layers: nn.Module, likelihood: str = "gaussian") -> None:
        super().__init__(layers, likelihood)
        self._unfollowed = 0  # calls of `elbo` since the last natural step

    def _rows(self, X: Any, y: Any) -> tuple[Tensor, Tensor]:
        x, y = _numbers("X", X), _numbers("y", y).detach().to(self.offsets)
        if y.shape not in ((len(x),), (len(x), 1)):
            raise InputError(
                f"y has shape {tuple(y.shape)}; give one target for each of {len(x)} rows."
            )
        if self._classes and ((y % 1 != 0) | (y < 0) | (y >= self._classes)).any():
            raise InputError(f"y must hold whole numbers from 0 to {self._classes - 1}; recode it.")
        return x.to(y.device), y.flatten()

    @contextmanager
    def _in_eval(self) -> Iterator[None]:
        """Dropout and batch statistics would break the bound, so plain modules are held in eval."""
        if self.offsets.dtype != torch.float64:
            raise InputError(
                f"A Stack works in float64, not {self.offsets.dtype}; call its double()."
            )
        modes = {each: each.training for each in self.modules()}
        try:
            self.eval()
            yield
        finally:
            for each, mode in modes.items():
                each.training = mode

    @contextmanager
    def working(self) -> Iterator[None]:
        with threads.team(), torch.enable_grad(), self._in_eval():
            yield

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        steps: int | str = "auto",
        tolerance: float = TOLERANCE,
        time_limit: float | None = None,
        random_state: int | None = 0,
        verbose: bool | str = "auto",
    ) -> Self:
        """Maximise the bound on X (N, ...) and y (N,), from where any earlier training left it.

        Ctrl-C keeps the state that was reached, and is then raised again.
        """
        (x, y), count, shown = self._rows(X, y), steps_from(steps), Display(verbose, compiles=False)
        budget, seed = budget_for(count, time_limit, shown.show), checks.seed_from(random_state)
        tolerance = checks.positive("tolerance", tolerance, "of nats per row")
        with self.working(), shown:
            training = StackTraining(
                self, x.detach(), y, steps=count, tolerance=tolerance, seed=seed, budget=budget
            )
            interrupt = training.optimise()
            self.evidence_, course = training.outcome()
        self.stop_reason_ = course.stop_reason
        if interrupt is not None:
            raise interrupt
        return self

    def elbo(self, X: Any, y: Any, *, rows: int | None = None) -> Tensor:
        """For a loop of your own: an unbiased estimate of a bound on all `rows`, from a batch.

        For "softmax" that bound is a little lower than the one of `evidence`. The first batch also
        places the inducing points.
        """
        x, y = self._rows(X, y)
        total = len(x) if rows is None else checks.count("rows", rows, least=len(x))
        self._unfollowed += self.sites is not None
        if self._unfollowed == _MOST_UNFOLLOWED:
            warn("The last layer's posterior is not moving; call natural_step() after each elbo.")
        with self._in_eval():
            if not self.started:
                self.cost(x)
                self.initialise(x, y, torch.Generator().manual_seed(0))
            return self.estimate(x, y, total, Draws(1))

    def natural_step(self, length: float = 0.1) -> None:
        """After each `elbo`: move the last layer's posterior, which no optimiser sees."""
        if checks.positive("length", length, "up to 1") > 1:
            raise InputError(f"length must be at most 1; got {length!r}.")
        self.move_posterior(float(length))
        self._unfollowed = 0

    def _check_started(self) -> None:
        if not self.started:
            raise InputError("This Stack has seen no data; call fit first.")

    def evidence(self, X: Any, y: Any, *, random_state: int | None = 0) -> Evidence:
        """The bound on these rows at the present state, with its standard error."""
        self._check_started()
        with self.working():
            return self.sampled_evidence(*self._rows(X, y), checks.seed_from(random_state))

    def forward(self, x: Tensor) -> Tensor:
        """(n, outputs) one draw of the function for each row, which autograd can follow."""
        found = self._last_marginals(_numbers("x", x), draws := Draws(1))
        return sampled(found.mean, found.variance, draws)[0]

    def _probabilities(self, mean: Tensor, variance: Tensor, draws: FixedDraws) -> Tensor:
        if len(mean) == 1 or len(self.offsets) == 1:
            moments = mean.flatten(0, 1), variance.flatten(0, 1)
            found = self.likelihood.class_probabilities(*moments, self._classes)
            return found.view(*mean.shape[:2], -1).mean(dim=0)
        repeats = 1 + _LOGITS_PER_PATH // len(mean)
        total = torch.zeros_like(mean[0])
        for _ in range(repeats):
            total += sampled(mean, variance, draws).softmax(dim=2).mean(dim=0)
        return total / repeats

    def predict(self, X: Any, *, latent: bool = False, paths: int | None = None) -> Distribution:
        """Each row's own distribution: a `MixtureSameFamily` of normals, or a `Categorical`.

        With `latent` it leaves the noise out. The mixture is over 100 fixed `paths` through the
        hidden layers, or 8 if they are convolutional.
        """
        self._check_started()
        usual = (
            _PATHS_OF_IMAGES
            if any(isinstance(e, ConvGPLayer) for e in self.stochastic_layers)
            else _PATHS
        )
        x, count = (
            _numbers("X", X),
            usual if paths is None else checks.count("paths", paths, least=4),
        )
        if checks.switch("latent", latent) and self._classes:
            raise InputError("latent is for Gaussian noise; call the Stack itself to draw logits.")

        @torch.no_grad()
        def work(span: slice) -> Tensor:
            found = self._last_marginals(x[span], draws := FixedDraws(count))
            if self._classes:
                return self._probabilities(found.mean, found.variance, draws)
            return torch.cat([found.mean, found.variance], dim=2).transpose(0, 1)

        with self.working():
            spans = self._spans(x, count if self._is_random else 1, self.cost(x))
            found = torch.cat(list(threads.run(work, spans, parallel=not self.offsets.is_cuda)))
        if not isinstance(self.likelihood, TrainableGaussian):
            return Categorical(found)
        mean, variance = found.unbind(dim=2)
        variance = variance + (1e-300 if latent else self.likelihood.variance.detach())
        return MixtureSameFamily(Categorical(torch.ones_like(mean)), Normal(mean, variance.sqrt()))
