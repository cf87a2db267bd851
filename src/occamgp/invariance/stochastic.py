"""Training on minibatches with sampled transformations.

Adam moves the ranges, the kernel, the noise and the inducing points up the unbiased bound. q takes
natural-gradient steps instead, as one that lags behind the ranges holds them where they are.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from occamgp.errors import NumericalError
from occamgp.invariance import costs, sampled
from occamgp.invariance.orbits import Orbits
from occamgp.invariance.placement import distinct, starting_points
from occamgp.invariance.search import limits_of
from occamgp.invariance.subset import OrbitParameters, at
from occamgp.policy import Policy
from occamgp.runtime.budget import Budget

_BATCH, _WARM_UP = 256, 8  # the second in steps that move q alone
_RATES = {"lengthscales": 0.03, "variances": 0.15, "ranges": 0.03, "inducing": 0.08}
_PASSES = 8  # over the rows
_MEMORY = 0.1  # the length of q's steps
_LOGIT_VARIANCE, _FIRST_NOISE = 25.0, 0.2  # at the start; the second in the targets' variance


class Trainer:
    """`targets` (N, R) are signs if `logistic`. They stand for `rows` in all."""

    def __init__(
        self,
        orbits: Orbits,
        start: OrbitParameters,
        images: Tensor,
        targets: Tensor,
        *,
        inducing: int,
        logistic: bool,
        rows: int,
        generator: np.random.Generator,
        policy: Policy,
    ) -> None:
        self._policy = policy
        self._rows = rows
        self._orbits, self._images, self._targets = at(orbits, start), images, targets
        self._start, self._logistic, self._generator = start, logistic, generator
        ranges, self._spread = orbits.chain.ranges, float(targets.square().mean())
        self._steps = targets.new_tensor([each.step for each in ranges])
        self._limits = [targets.new_tensor(each) / self._steps for each in limits_of(ranges)]
        self._ranges = (targets.new_tensor(start.ranges) / self._steps).clamp(*self._limits)
        self._stretch = targets.new_zeros(len(start.log_lengthscales))  # from the start's
        variance = _LOGIT_VARIANCE if logistic else self._spread
        self._logarithms = targets.new_tensor([variance, _FIRST_NOISE * self._spread]).log()
        points = self._orbits.points(images[:inducing])
        self._inducing = starting_points(points, inducing, generator)
        size = len(self._inducing)
        self._gram = targets.new_zeros(size, size)
        self._shifts = targets.new_zeros(size, targets.shape[1])

    @property
    def setting(self) -> OrbitParameters:
        ranges = (self._ranges.detach() * self._steps).cpu().numpy()
        return self._start._replace(
            log_lengthscales=self._start.log_lengthscales + self._stretch.detach().cpu().numpy(),
            ranges=np.clip(ranges, *limits_of(self._orbits.chain.ranges)),
        )

    @property
    def inducing(self) -> Tensor:
        return distinct(self._inducing / self._stretch.exp())

    @property
    def variances(self) -> list[float]:
        """The kernel's and the noise's."""
        found: list[float] = self._logarithms.detach().exp().tolist()
        return found

    def _step(self, length: float) -> float:
        """Leaves minus the gradient of the bound for each row, and then moves q."""
        generator, orbits, size = self._generator, self._orbits, len(self._images)
        rows = torch.from_numpy(generator.choice(size, min(_BATCH, size), replace=False))
        targets, weight = self._targets[rows], self._rows / len(rows)
        draws, sets = (
            min(self._policy.minibatch_draws, max(1, len(orbits.noise) // 2)),
            3 if self._logistic else 2,
        )
        noise = [sampled.stratified(draws, orbits.chain.noise_size, generator) for _ in range(sets)]
        drawn = replace(orbits, noise=torch.cat(noise), ranges=self._ranges * self._steps)
        traced = drawn.traced(self._images[rows])
        points, shrink = traced.points.requires_grad_(), torch.exp(-self._stretch)
        variance, noise_variance = self._logarithms.exp()
        one, other, *third = sampled.seen_through(
            self._inducing * shrink, variance, *(points * shrink.to(points)).chunk(sets, dim=1)
        )
        q = sampled.WhitenedDraws.of(self._gram, self._shifts)
        mean, square = sampled.moments(one, other, variance, q)
        if self._logistic:
            with torch.no_grad():
                tilts = sampled.moments(third[0], third[0], variance, q)[1].clamp(min=0).sqrt()
            expected = sampled.logistic(targets, mean, square, tilts)
        else:
            expected = sampled.gaussian(targets, mean, square, noise_variance)
        if not math.isfinite(value := float(expected.value.detach())):
            raise NumericalError("the sampled bound is not finite")
        (-expected.value / len(rows)).backward()
        assert points.grad is not None
        self._ranges.grad = traced.by_ranges(points.grad) * self._steps
        with torch.no_grad():  # any q gives a bound, so plain averages may steer it
            whitened = (one.whitened + other.whitened) / 2
            self._gram.lerp_(weight * whitened.T @ (expected.precisions * whitened), length)
            self._shifts.lerp_(weight * whitened.T @ expected.shifts, length)
        return weight * value - q.divergence

    @torch.enable_grad()
    def run(self, budget: Budget) -> None:
        groups = [
            ([self._stretch], _RATES["lengthscales"]),
            ([self._logarithms], _RATES["variances"]),
            ([self._ranges], _RATES["ranges"]),
            ([self._inducing], _RATES["inducing"] / self._inducing.shape[2] ** 0.5),
        ]
        optimiser = torch.optim.Adam(
            [{"params": [each.requires_grad_() for each in group]} for group, _ in groups],
            betas=(0.8, 0.95),  # the gradients shrink by orders of magnitude as the noise falls
        )
        orbits, batch = self._orbits, min(_BATCH, len(self._images))
        cost = costs.through_inducing(orbits, batch, len(self._inducing))
        steps = int(np.clip(_PASSES * len(self._images) / batch, *self._policy.minibatch_steps))
        for step in range(steps):
            if not budget.take(3 * (cost + costs.copies(orbits, batch))):
                return
            pace = min(1.0, 2.5 * (1 - step / steps))
            optimiser.zero_grad()
            value = self._step(max(1 / (step + 1), _MEMORY * max(pace, 0.3)))
            budget.report("training on batches", value)
            if step >= _WARM_UP:
                for settings, (_, rate) in zip(optimiser.param_groups, groups, strict=True):
                    settings["lr"] = rate * pace
                optimiser.step()
                self._ranges.detach().clamp_(*self._limits)
                self._logarithms.detach()[1:].clamp_(min=math.log(1e-6 * self._spread))
