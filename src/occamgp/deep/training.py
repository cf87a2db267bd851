"""Maximising a stack's bound: at a steady rate until it levels off, and then ever more gently."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.deep.base import StochasticLayer
from occamgp.deep.bound import StackElbo
from occamgp.deep.draws import Draws
from occamgp.errors import InputError, NumericalError
from occamgp.evidence import Evidence
from occamgp.parameters import trainable
from occamgp.runtime.budget import Budget

STEPS = "steps"  # a reason to stop: as many were taken as were asked for
_STEADY_SHARE, _WARMING, _MOST_STEADY = 0.6, 10, 6000
_FIRST_LOOK, _LOOK_GROWTH = 150, 1.5
_FEWEST_PASSES, _ENOUGH_STEPS = 15, 500  # before either, a long table only seems to level off
_UNSETTLED = 0.1  # nats per row by which the typical step's bound may move on a plateau
_PLAIN_RATE = 0.01  # for modules that are not ours
_BETAS = (0.9, 0.9)  # gradients shrink by orders of magnitude, so Adam's memory must be short
_LONGEST_NATURAL, _SHORTEST_NATURAL = 0.1, 0.01
_RETRIES, _SHOWN = 3, 100


@dataclass(frozen=True, kw_only=True)
class Course:
    """How training went. `trace` holds (step, the mean estimate of the bound up to it)."""

    steps: int
    stop_reason: str
    trace: list[tuple[float, float]]


def _batch_size(x: Tensor) -> int:
    return 128 if x.ndim > 2 else 256 if len(x) < 20_000 else 1024


class StackTraining:
    """Of one stack. Without `steps`, the steady part ends when its last third gains under
    `tolerance` nats per row.
    """

    _adam: torch.optim.Adam
    _kept: tuple[dict[str, Any], ...]  # two recent states, the older first
    _is_fresh: bool

    def __init__(
        self,
        stack: StackElbo,
        x: Tensor,
        y: Tensor,
        *,
        steps: int | None,
        tolerance: float,
        seed: int,
        budget: Budget,
    ) -> None:
        self._stack, self._x, self._y, self._seed, self._budget = stack, x, y, seed, budget
        self._steps, self._tolerance = steps, tolerance
        self._generator, cost = torch.Generator().manual_seed(seed % 2**32), stack.cost(x)
        self._parts = max(1, round(len(x) / _batch_size(x)))
        self._work = cost.per_row * len(x) / self._parts + cost.besides
        self._last_work = cost.per_row * len(x) * stack.paths_for_evidence(len(x), cost) / 3
        # A longer step would make the last layer noisier than its own posterior.
        self._length = min(max(8 / self._parts, _SHORTEST_NATURAL), _LONGEST_NATURAL)
        self._values: list[float] = []
        self._pace, self._finished = 1.0, False

    def _optimiser(self) -> torch.optim.Adam:
        stack, groups = self._stack, list[dict[str, Any]]()
        for each in stack.layers:
            rate = each.learning_rate if isinstance(each, StochasticLayer) else _PLAIN_RATE
            groups.append({"params": trainable(each), "peak": rate})
        rest = [*stack.parameters(recurse=False), *stack.likelihood.parameters()]
        groups.append({"params": [p for p in rest if p.requires_grad], "peak": rate})
        seen: set[Tensor] = set()
        for group in groups:  # a module may come twice
            group["params"] = [p for p in group["params"] if p not in seen]
            seen.update(group["params"])
        return torch.optim.Adam([g for g in groups if g["params"]], betas=_BETAS, fused=True)

    def _batches(self) -> Iterator[Tensor]:
        while True:
            order = torch.randperm(len(self._x), generator=self._generator)
            yield from order.tensor_split(self._parts)

    def _step(self, rows: Tensor, share: float) -> None:
        """With this share of the full rates."""
        stack, taken, count = self._stack, len(self._values), len(self._x)
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * share * min(1.0, taken / _WARMING)
        value = stack.estimate(self._x[rows], self._y[rows], count, Draws(1, self._generator))
        if not math.isfinite(estimate := float(value.detach())):
            raise NumericalError("the bound is not finite")
        self._adam.zero_grad()
        (-value / count).backward()
        self._adam.step()
        stack.move_posterior(max(self._length * share**0.5, 2 / (taken + 2) * self._is_fresh))
        self._values.append(estimate)

    def _guarded_step(self, rows: Tensor, share: float, stage: str) -> None:
        """After a breakdown, it goes back to a recent state and halves the rates."""
        try:
            self._step(rows, share * self._pace)
        except NumericalError as error:
            self._stack.load_state_dict(self._kept[0])
            self._pace, self._adam = self._pace / 2, self._optimiser()
            if self._pace < 0.5**_RETRIES:
                raise InputError(
                    f"Training broke down, as {error}; standardise the inputs and the targets, "
                    "and check any module or kernel of your own."
                ) from None
            return
        self._budget.spend(self._work)
        if len(self._values) % 25 == 0:
            self._kept = self._kept[1], copy.deepcopy(self._stack.state_dict())
            recent = float(np.mean(self._values[-25:]))
            self._budget.report(f"{stage}, step {len(self._values):,}", recent)

    def _has_levelled(self) -> bool:
        """A few wild steps can hide a gain from the mean, and a setback is no plateau."""
        third = len(self._values) // 3
        thirds = np.reshape(self._values[-2 * third :], (2, third)) / len(self._x)
        mean, median = (np.diff(middle(thirds, axis=1)).item() for middle in (np.mean, np.median))
        return bool(mean < self._tolerance and abs(median) < self._tolerance + _UNSETTLED)

    def _affords(self, steps: float) -> bool:
        return self._budget.allows(steps * self._work + self._last_work, final=True)

    def optimise(self, stage: str = "training") -> KeyboardInterrupt | None:
        """Returns a Ctrl-C, for the caller to raise once it has kept the state."""
        try:
            self._take_steps(stage)
        except KeyboardInterrupt as interrupt:
            self._budget.interrupt()
            return interrupt
        return None

    def _take_steps(self, stage: str) -> None:
        stack, values, batches = self._stack, self._values, self._batches()
        self._is_fresh = not stack.started
        if self._is_fresh:
            stack.initialise(self._x, self._y, self._generator)
        self._adam, self._kept = self._optimiser(), (copy.deepcopy(stack.state_dict()),) * 2
        steady = _MOST_STEADY if self._steps is None else math.ceil(_STEADY_SHARE * self._steps)
        look, ratio = float(_FIRST_LOOK), 1 / _STEADY_SHARE - 1
        fewest = min(_FEWEST_PASSES * self._parts, _ENOUGH_STEPS)
        while len(values) < steady and not self._finished:
            if len(values) > _WARMING and not self._affords(1 + ratio * len(values)):
                break
            self._guarded_step(next(batches), 1.0, stage)
            if self._steps is None and len(values) >= look:
                self._finished = len(values) >= fewest and self._has_levelled()
                look *= _LOOK_GROWTH
        gentle = round(ratio * len(values))
        if self._steps is not None and len(values) == steady:
            gentle, self._finished = self._steps - steady, True
        for left in range(gentle, 0, -1):
            if not self._affords(1):
                break
            self._guarded_step(next(batches), left / gentle, stage)

    def outcome(self) -> tuple[Evidence, Course]:
        """At the state that training has reached, also if it was interrupted."""
        if not self._stack.started:
            self._stack.initialise(self._x, self._y, self._generator)
        self._stack.zero_grad()
        self._stack.sites = None
        self._budget.report("computing the bound on all rows")
        reason = self._budget.stop_reason(finished=self._finished)
        if self._steps == len(self._values):
            reason = STEPS
        spans = np.array_split(np.arange(len(self._values)), _SHOWN)
        trace = [
            (int(s[-1]) + 1.0, float(np.take(self._values, s).mean())) for s in spans if len(s)
        ]
        course = Course(steps=len(self._values), stop_reason=reason, trace=trace)
        return self._stack.sampled_evidence(self._x, self._y, self._seed), course
