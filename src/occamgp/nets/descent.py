"""The one loop that trains a user's network on its loader."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError
from occamgp.nets.batches import Batches
from occamgp.nets.calling import gradients_on, mode, placed
from occamgp.parameters import trainable

Loss = Callable[[Any, Any], Tensor]  # of a batch's inputs and targets
Optimiser = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


class DivergedError(InputError):
    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return (
            f"The loss became NaN or infinite at step {self.step:,}; lower learning_rate, or "
            "standardise the data. The model has earlier, sound weights again."
        )


def epochs_for(given: int | None, batches: Batches, steps: int, fewest: int) -> int:
    if given is not None:
        return checks.count("epochs", given, least=1)
    return max(fewest, math.ceil(steps / batches.per_epoch))


def half_cosine(share: float) -> float:
    """From 1 at the start to 0 at the end, and after it."""
    return (1 + math.cos(math.pi * min(share, 1))) / 2


def optimiser_from(given: Any, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    if not callable(given):
        rate = checks.positive("learning_rate", given, "for Adam")
        return torch.optim.Adam(weights, rate, fused=True)
    if not isinstance(made := given(weights), torch.optim.Optimizer):
        raise InputError(f"optimiser must return one of torch.optim; got {type(made).__name__}.")
    return made


def descend(
    optimiser: torch.optim.Optimizer,
    losses: Iterable[Tensor],
    *,
    falls_over: int | None,
    longest: float | None = None,
) -> Iterator[Tensor]:
    """Takes a step on each loss, and yields it. Gradients are cut to the norm `longest`.

    The rate falls along half a cosine over so many steps.
    """
    group = optimiser.param_groups[0]
    peak = group["lr"]
    for taken, value in enumerate(losses):
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise InputError("The loss must be a tensor of one number; take its mean.")
        if not value.isfinite():
            raise DivergedError(taken + 1)
        if falls_over is not None:
            group["lr"] = peak * half_cosine(taken / falls_over)
        optimiser.zero_grad()
        value.backward()
        if longest is not None:
            nn.utils.clip_grad_norm_(group["params"], longest)
        optimiser.step()
        yield value.detach()


class Descent:
    """`optimiser` is Adam's rate, or makes another. A `seed` gives every model the same batches.

    Attributes:
        loss: That of the latest step, from before its update.
    """

    loss: Tensor

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        epochs: int,
        optimiser: float | Optimiser | None,
        *,
        seed: int | None = None,
    ) -> None:
        self.model, self._batches, self._epochs, self._seed = model, batches, epochs, seed
        self._optimiser = optimiser_from(optimiser, trainable(model))

    def steps(self, loss: Loss, *, falling: bool = True) -> Iterator[int]:
        """Yields the number of each step, once it is taken. The rate falls along half a cosine."""
        like, count = trainable(self.model)[0], self._epochs * self._batches.per_epoch
        pairs = self._batches.epochs(self._epochs, self._seed)
        losses = (loss(placed(inputs, like), targets) for inputs, targets in pairs)
        taken = descend(self._optimiser, losses, falls_over=count if falling else None)
        for number, self.loss in enumerate(taken, start=1):
            yield number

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
