"""The brief training that every candidate gets alike."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError
from occamgp.nets.batches import Batches, Loader
from occamgp.nets.calling import (
    called,
    checked,
    gradients_on,
    is_out_of_memory,
    mode,
    naming_inputs,
    placed,
    seeded,
)
from occamgp.nets.descent import Descent, DivergedError, Optimiser
from occamgp.nets.multitask import observed
from occamgp.nets.rows import Rows, Several, flat, mapped
from occamgp.parameters import trainable
from occamgp.speed.meter import SCORES, TrainingSpeed

Criterion = Callable[[Any, Any], Tensor]  # of outputs and targets
EPOCHS, SCORE = 3, "last"
_RATE = 0.003


@dataclass(frozen=True)
class Outcome:
    """The epochs' mean `losses`. `failure` says why the score is infinite, if it is."""

    score: float
    losses: tuple[float, ...]
    failure: str = ""


def _module(given: Any) -> nn.Module:
    """Never the user's own, which is to stay untrained."""
    made = given() if callable(given) and not isinstance(given, nn.Module) else given
    if not trainable(model := checked(made)):
        raise InputError("The model has no trainable weights; set requires_grad on some.")
    return copy.deepcopy(model)


def _aligned(outputs: Any, targets: Any) -> tuple[Any, Any]:
    """A loss would broadcast (n, 1) against (n,), and score every output on every target."""
    outputs, targets = (e.plain if isinstance(e, Several) else e for e in (outputs, targets))
    single = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
    single = single and outputs.numel() == targets.numel() == len(targets)
    return outputs, targets.reshape(outputs.shape) if single else targets


class Protocol:
    def __init__(
        self,
        loader: Loader,
        *,
        epochs: int,
        score: str,
        loss: Criterion | None,
        optimiser: Optimiser | None,
        learning_rate: float | None,
        random_state: int | None,
    ) -> None:
        self.epochs, self.seed = (
            checks.count("epochs", epochs, least=1),
            checks.seed_from(random_state),
        )
        self.score = checks.one_of("score", score, SCORES)
        if isinstance(loss, type):
            raise InputError(f"loss is a class; give an instance, as {loss.__name__}().")
        if loss is not None and not callable(loss):
            raise InputError(f"loss must be a function of (outputs, targets); got {loss!r}.")
        if optimiser is not None and (not callable(optimiser) or learning_rate is not None):
            raise InputError(
                "optimiser must be a function that sets its own rate, as lambda weights: "
                "torch.optim.SGD(weights, 0.1); leave learning_rate out."
            )
        rate = _RATE if learning_rate is None else learning_rate
        self.rate = None if optimiser else checks.positive("learning_rate", rate, "for Adam")
        self._criterion, self._optimiser = loss, optimiser
        with seeded(self.seed), gradients_on():
            self.batches = Batches(loader, of_evidence=False)

    def _loss(self, model: nn.Module) -> Criterion:
        """Of a batch's inputs and targets. It is tried on a few rows first."""
        first = placed(self.batches.first, like := trainable(model)[0])
        with naming_inputs(first), mode(model, training=False), torch.no_grad():
            example = called(model, first)
        if (criterion := self._criterion) is not None:
            return lambda x, y: criterion(
                *_aligned(called(model, x), mapped(y, lambda part: part.to(like.device)))
            )
        if not isinstance(example, Rows):
            raise InputError(
                "The model must return one tensor; wrap it, or give a loss of your own."
            )
        observation = observed("auto", example, self.batches)
        return lambda x, y: observation.misfit(flat(called(model, x)), y) / len(y)

    @contextmanager
    def _prepared(self, candidate: Any) -> Iterator[tuple[nn.Module, Criterion]]:
        with seeded(self.seed), gradients_on():
            model = _module(candidate)
            yield model, self._loss(model)

    def check(self, candidate: Any) -> None:
        try:
            with self._prepared(candidate):
                pass
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):  # which `run` will record
                raise

    def run(self, candidate: Any, on_epoch: Callable[[int], None]) -> Outcome:
        """Of a module, or of a function that makes one."""
        meter = TrainingSpeed(self.batches.per_epoch)
        try:
            with self._prepared(candidate) as (model, loss):
                descent = Descent(
                    model, self.batches, self.epochs, self._optimiser or self.rate, seed=self.seed
                )
                with descent.running(rescue=lambda: None):
                    for step in descent.steps(loss, falling=False):
                        meter.add(descent.loss)
                        on_epoch(1 + (step - 1) // self.batches.per_epoch)
        except DivergedError as error:
            return Outcome(math.inf, tuple(meter.losses), f"diverged at step {error.step:,}")
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return Outcome(math.inf, tuple(meter.losses), "ran out of memory")
        return Outcome(getattr(meter, self.score), tuple(meter.losses))
