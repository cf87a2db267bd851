"""Training a network by its evidence, with no validation set."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.auto import progress
from occamgp.auto.budget import Progress
from occamgp.errors import InputError
from occamgp.nets.approximation import Problem
from occamgp.nets.batches import Batches, Loader
from occamgp.nets.calling import gradients_on, mode, placed
from occamgp.nets.laplace import Laplace, Precision, problem_for
from occamgp.nets.tuning import EvidenceTuner
from occamgp.parameters import trainable

Loss = Callable[[Tensor, Tensor], Tensor]  # of a batch's inputs and targets

_STEPS, _FEWEST_EPOCHS = 5000, 30
_UPDATES, _BURN_IN = 40, 0.1
_SETTLED = 0.8  # of the steps, after which they are a tenth as long as at first


def epochs_for(given: int | None, batches: Batches, steps: int, fewest: int) -> int:
    if given is not None:
        return checks.count("epochs", given, least=1)
    return max(fewest, math.ceil(steps / batches.per_epoch))


def due(last: int, count: int, burn_in: float) -> set[int]:
    """At most `count` evenly spread whole numbers up to `last`, after a share of them."""
    return {math.ceil(last * (1 - (1 - burn_in) * i / count)) for i in range(count)}


class Descent:
    """Adam on a model's weights, at a rate that falls along half a cosine."""

    def __init__(self, problem: Problem, epochs: int, learning_rate: float) -> None:
        self._problem, self.model = problem, problem.network.snapshot.model
        self._rate = checks.positive("learning_rate", learning_rate, "for Adam")
        self._optimiser = torch.optim.Adam(trainable(self.model), fused=True)
        self._epochs = epochs

    def steps(self, loss: Loss) -> Iterator[int]:
        """Yields the number of each step, once it is taken."""
        batches = self._problem.batches
        pairs = (pair for _ in range(self._epochs) for pair in batches.epoch())
        for taken, (inputs, targets) in enumerate(pairs):
            angle = math.pi * min(taken / (self._epochs * batches.per_epoch), 1)
            self._optimiser.param_groups[0]["lr"] = self._rate * (1 + math.cos(angle)) / 2
            self._optimiser.zero_grad()
            value = loss(placed(inputs, self._problem.network.like), targets)
            if not value.isfinite():
                raise InputError(
                    f"The loss became NaN or infinite at step {taken + 1:,}; lower learning_rate, "
                    "or standardise the data. The model has earlier, sound weights again."
                )
            value.backward()
            self._optimiser.step()
            yield taken + 1

    @contextmanager
    def running(self, rescue: Callable[[], None]) -> Iterator[None]:
        """In train mode. After any error, or Ctrl-C, `rescue` puts sound weights back."""
        try:
            with gradients_on(), mode(self.model, training=True):
                yield
        except BaseException:
            rescue()
            raise
        finally:
            self._optimiser.zero_grad()


def train(
    model: nn.Module,
    loader: Loader,
    *,
    likelihood: str = "auto",
    curvature: str = "auto",
    prior_precision: Precision = None,
    noise_variance: float | None = None,
    epochs: int | None = None,
    learning_rate: float = 0.01,
    verbose: bool | str = "auto",
) -> Laplace:
    """Train `model` in place, while the evidence sets each layer's weight decay and the noise.

    The model ends with the weights of the best evidence, as it does after Ctrl-C, which is raised
    again. `epochs` is by default enough for 5,000 steps, and at least 30. The other arguments are
    those of the `Laplace` that is returned.
    """
    shown = progress.Display(verbose, compiles=False)
    problem = problem_for(
        model,
        loader,
        likelihood=likelihood,
        curvature_kind=curvature,
        prior_precision=prior_precision,
        noise_variance=noise_variance,
    )
    epochs = epochs_for(epochs, problem.batches, _STEPS, _FEWEST_EPOCHS)
    tuner, descent = EvidenceTuner._of(problem), Descent(problem, epochs, learning_rate)
    updates = {epoch * problem.batches.per_epoch for epoch in due(epochs, _UPDATES, _BURN_IN)}
    with shown, descent.running(tuner._restore):
        for step in descent.steps(lambda x, y: tuner.loss(descent.model(x), y)):
            if step in updates:
                stage = f"training, epoch {step // problem.batches.per_epoch:,} of {epochs:,}"
                shown.show(Progress(stage, tuner.update(settled=step >= _SETTLED * max(updates))))
    return tuner._finish()
