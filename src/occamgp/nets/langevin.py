"""Chains of Langevin dynamics with momentum, on batches.

SGHMC and the cycles are as in Wenzel et al. (2020), and GGMC is that of Garriga-Alonso and Fortuin
(2021). Momenta are held in units of the mass's root, so a new mass needs no rescaling of them.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from occamgp.errors import InputError
from occamgp.nets.batches import Pair
from occamgp.nets.descent import half_cosine
from occamgp.nets.potential import Potential

GGMC, SGHMC = METHODS = "ggmc", "sghmc"
_FALLING, _HOLDING = 0.55, 0.75  # shares of a cycle at which the fall ends, and the draws begin
# The squared step times the greatest curvature, at a cycle's two ends. Above 4 it is unstable.
_PEAK, _FLOOR = 0.5, 0.1
_HEATING = 0.05  # of the temperature, that the batches' noise may add at the floor
_GIVEN_FLOOR = 0.01  # of a learning rate that was given
_TRIED_BATCHES, _POWER_STEPS, _NUDGE = 12, 6, 0.003
_HEAVIEST, _RETRIES = 1e3, 3


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`steps` and `draws` are those of one cycle. The first `warm_up` cycles keep no draws."""

    method: str
    cycles: int
    warm_up: int
    steps: int
    draws: int
    learning_rate: float | None
    momentum: float
    precondition: bool


@dataclass(frozen=True)
class Cycle:
    """`weights` (chains, draws, P), and two temperatures (chains, tensors) at that time."""

    weights: Tensor
    kinetic: Tensor
    configurational: Tensor


class Chains:
    """`weights` (chains, P) are the starts, and `temperatures` is (chains, 1)."""

    def __init__(
        self, potential: Potential, weights: Tensor, temperatures: Tensor, plan: Plan
    ) -> None:
        self._potential, self._network, self._plan = potential, potential.network, plan
        self._weights, self._temperatures = weights, temperatures
        self._momenta = temperatures.sqrt() * torch.randn_like(weights)
        self._stiffest, self._caution = torch.randn_like(weights), torch.ones_like(temperatures)
        self._batches: Iterator[Pair] = potential.batches.epochs(None)
        self._slopes = potential.gradient(weights, next(self._batches))

    def _curvature(self, batch: Pair) -> Tensor:
        """(chains, 1) the greatest, given the mass. Differences need no second derivatives."""
        weights, gradient = self._weights, self._potential.gradient
        nudge, here = (
            _NUDGE * weights.norm(dim=1, keepdim=True).clamp(min=0.1),
            gradient(weights, batch),
        )
        for _ in range(_POWER_STEPS):
            direction = torch.nn.functional.normalize(self._stiffest)
            length = nudge / (move := direction * self._lightness).norm(dim=1, keepdim=True)
            change = gradient(weights + length * move, batch) - here
            self._stiffest = change * self._lightness / length
        found: Tensor = self._stiffest.norm(dim=1, keepdim=True)
        # A little of every direction, as another may become the stiffest.
        self._stiffest = (self._stiffest / found).nan_to_num(0, 0, 0)
        self._stiffest += 0.1 * torch.nn.functional.normalize(torch.randn_like(weights))
        return found

    def _adapt(self) -> None:
        """Sets the mass, and the squared step at a cycle's start and end."""
        plan, network, tried = self._plan, self._network, self._potential.batches.epochs(None)
        count = max(2, min(self._potential.batches.per_epoch, _TRIED_BATCHES))
        mean, scatter, first = torch.zeros_like(self._weights), 0 * self._weights, next(tried)
        for seen, batch in enumerate(itertools.chain([first], itertools.islice(tried, count - 1))):
            change = self._potential.gradient(self._weights, batch) - mean
            mean += change / (seen + 1)
            scatter += change.square() * (seen / (seen + 1))
        noise = network.means(scatter) / (count - 1)
        mass = (network.means(mean.square()) + noise).sqrt() + 1e-20
        mass = mass.clamp(min=mass.amax(dim=1, keepdim=True) / _HEAVIEST)
        mass = mass / mass.amin(dim=1, keepdim=True) if plan.precondition else torch.ones_like(mass)
        self._lightness = network.spread(mass.rsqrt())
        if plan.learning_rate is not None:
            self._peak = self._caution * plan.learning_rate / len(self._potential.batches)
            self._floor = _GIVEN_FLOOR * self._peak
            return
        curvature = self._curvature(first)
        sharpest = (self._potential.sharpness(self._temperatures) / mass).amax(dim=1, keepdim=True)
        heating = (noise / mass).amax(dim=1, keepdim=True) / (2 * (1 - plan.momentum))
        self._peak = _PEAK * self._caution / curvature
        accurate = _FLOOR * self._caution / curvature.maximum(sharpest)
        self._floor = accurate.minimum(_HEATING * self._temperatures / heating)

    def _step(self, share: float) -> None:
        """At this share of a cycle."""
        kept, fall = self._plan.momentum, half_cosine(share / _FALLING)
        length = torch.lerp(self._floor, self._peak, fall).sqrt() * self._lightness
        # GGMC's two half refreshments, which end one step and begin the next, are drawn as one.
        spread, kick = (1 - kept**2, 0.5) if self._plan.method == GGMC else (2 * (1 - kept), 1.0)
        momenta = self._momenta.mul_(kept)
        momenta.addcmul_((spread * self._temperatures).sqrt(), torch.randn_like(momenta))
        momenta.addcmul_(length, self._slopes, value=-kick)
        self._weights = torch.addcmul(self._weights, length, momenta)
        self._slopes = self._potential.gradient(self._weights, next(self._batches))
        if self._plan.method == GGMC:
            momenta.addcmul_(length, self._slopes, value=-0.5)

    def _adapts_at(self, number: int) -> set[int]:
        """Often at the very start, where the curvature changes quickly; never after the warm-up."""
        steps = self._plan.steps
        if number >= self._plan.warm_up:
            return {0} if number == self._plan.warm_up else set()
        early = {4 * 2**power for power in range(6)} if number == 0 else set()
        return early | {steps * sixth // 6 for sixth in range(5)}

    def _cycle(self, number: int, show: Callable[[str], None]) -> Cycle | None:
        """None as soon as a chain diverges."""
        plan, network, adapts = self._plan, self._network, self._adapts_at(number)
        held = max(plan.draws, plan.steps - math.ceil(_HOLDING * plan.steps))
        due = {plan.steps - 1 - held * i // plan.draws for i in range(plan.draws)}
        drawn, squares, virials = (
            [],
            torch.zeros_like(self._weights),
            torch.zeros_like(self._weights),
        )
        for step in range(plan.steps):
            if step in adapts:
                self._adapt()
            self._step(step / plan.steps)
            if step % 20 == 0 or step in due:
                show(f"cycle {number + 1} of {plan.cycles}, step {step:,}")
                if self._diverged().any():
                    return None
            if step >= plan.steps - held:
                squares.addcmul_(self._momenta, self._momenta)
            if step in due and number >= plan.warm_up:
                drawn.append(self._weights.cpu())
                virials += self._weights * self._potential.whole_gradient(self._weights)
        weights = torch.stack(drawn, dim=1) if drawn else torch.empty(0)
        return Cycle(weights, network.means(squares) / held, network.means(virials) / plan.draws)

    def _diverged(self) -> Tensor:
        return ~(self._weights.square() + self._slopes.square()).sum(dim=1).isfinite()

    def _again(self, weights: Tensor) -> None:
        """From these weights, with shorter steps for the chains that diverged."""
        diverged = self._diverged()
        self._caution[diverged] /= 4
        if self._plan.learning_rate is not None or self._caution.min() < 0.25**_RETRIES:
            raise InputError(
                "A chain diverged to NaN or infinity; standardise the data, and lower "
                "learning_rate or, if you gave one, leave it out."
            )
        self._peak[diverged] /= 4
        self._floor = torch.minimum(self._floor, self._peak)
        self._weights, self._slopes = (
            weights,
            self._potential.gradient(weights, next(self._batches)),
        )
        self._momenta = self._temperatures.sqrt() * torch.randn_like(weights)
        self._stiffest = torch.randn_like(weights)

    def run(self, show: Callable[[str], None]) -> Iterator[Cycle]:
        """The cycles after the warm-up."""
        for number in range(self._plan.cycles):
            start = self._weights
            while (found := self._cycle(number, show)) is None:
                self._again(start)
            if number >= self._plan.warm_up:
                yield found
