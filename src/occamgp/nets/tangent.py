"""The mode of a network's linearisation, h(x) = f(x) + J(x) (theta - w), about its weights w.

Normalisation layers leave the length of w arbitrary, so w is no mode, and the prior's density there
means nothing. That at the linear model's own mode does (Antoran et al. 2022).
"""

from dataclasses import replace

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from occamgp.nets.approximation import Approximation, Setting
from occamgp.nets.batches import Pair
from occamgp.nets.calling import gradients_on
from occamgp.nets.layers import wide

_ROUNDS, _STEPS = 3, 8
_GAIN = 2e-4  # nats per row, below which a step is the last


class Tangent:
    """On some `chunks` of rows, for which `found` holds the curvature.

    Attributes:
        weights: (P,) theta, which starts at w.
        outputs: h at each chunk.
    """

    def __init__(self, found: Approximation, chunks: list[Pair]) -> None:
        self._found, self._chunks, self._network = found, chunks, found.problem.network
        self.weights = self._network.flat()
        with torch.no_grad():
            self.outputs = [wide(self._network.outputs(x)) for x, _ in chunks]

    def misfit(self, outputs: list[Tensor]) -> Tensor:
        of = self._found.problem.observation.misfit
        return torch.stack(
            [of(f, y) for f, (_, y) in zip(outputs, self._chunks, strict=True)]
        ).sum()

    def _gradient(self, decays: Tensor) -> Tensor:
        with gradients_on():
            outputs = [each.clone().requires_grad_() for each in self.outputs]
            slopes = torch.autograd.grad(self.misfit(outputs), outputs)
        pulls = (self._network.pulled(x, g) for g, (x, _) in zip(slopes, self._chunks, strict=True))
        return sum(pulls, decays * self.weights)

    def _step(self, direction: Tensor, decays: Tensor) -> float:
        """To the best place along it. Returns the gain."""
        changes = [wide(self._network.pushed(x, [direction])[1][0]) for x, _ in self._chunks]
        linear, square = (float(decays @ (each * direction)) for each in (self.weights, direction))

        def moved(length: float) -> list[Tensor]:
            return [f + length * change for f, change in zip(self.outputs, changes, strict=True)]

        def cost(length: float) -> float:
            return float(self.misfit(moved(length))) + length * linear + length**2 * square / 2

        best = minimize_scalar(cost, (0.0, 0.1), options={"xtol": 1e-4})
        gain, self.outputs = cost(0.0) - best.fun, moved(best.x)
        self.weights = self.weights + best.x * direction
        return float(gain)

    def descend(self, setting: Setting, steps: int) -> None:
        """By conjugate gradients, preconditioned by the curvature."""
        spread, rows = self._found.curvature.posterior(setting.ratios), sum(map(len, self.outputs))
        decays = self._network.spread_over(1 / setting.ratios).to(self.weights)
        direction, last, energy = 0 * self.weights, 0 * self.weights, 1.0
        for _ in range(steps):
            gradient = self._gradient(decays)
            steered = spread.times(gradient[None])[0]
            direction = max(0.0, float(steered @ (gradient - last)) / energy) * direction - steered
            last, energy = gradient, float(steered @ gradient)
            if not energy > 1e-12 or self._step(direction, decays) < _GAIN * rows * setting.noise:
                return

    @property
    def approximation(self) -> Approximation:
        norms = self._network.by_layer(self.weights.square())
        return replace(self._found, misfit=float(self.misfit(self.outputs)), norms=norms)


def at_linear_mode(
    found: Approximation, chunks: list[Pair], held: Setting | None = None
) -> Approximation:
    """Unless a setting is `held`, the mode and the best one take turns."""
    tangent = Tangent(found, chunks)
    for _ in range(_ROUNDS):
        tangent.descend(held or tangent.approximation.best_setting(gain=0.05), _STEPS)
    return tangent.approximation
