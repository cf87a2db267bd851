"""Preconditioned conjugate gradients, stepped by the caller, who decides when to stop."""

from collections.abc import Callable

import torch
from torch import Tensor

from occamgp.runtime import ranks
from occamgp.runtime.threads import chunks

Operator = Callable[[Tensor], Tensor]
_COLUMNS, _MOST_STEPS = 64, 1000


class ConjugateGradients:
    """Solves A x = right (N, R) column by column, with one product per step for all of them.

    Attributes:
        solution, residual: (N, R) x and right - A x, by recurrence.
        energy: (R,) r'P r for the preconditioner P, which approximates A^-1.
        healthy: (R,) False once rounding, or an exact solution, leaves no step to take.
        coefficients: For each column, the (step length, momentum) pairs so far.
    """

    def __init__(self, multiply: Operator, precondition: Operator, right: Tensor) -> None:
        self._multiply, self._precondition = multiply, precondition
        self.solution = torch.zeros_like(right)
        self.residual = right = ranks.agreed(right.clone())
        self._direction = ranks.agreed(precondition(right))
        self.energy = (right * self._direction).sum(0)
        self.healthy = self.energy > 0
        self.coefficients: list[list[tuple[float, float]]] = [[] for _ in range(right.shape[1])]

    def step(self, wanted: Tensor) -> None:
        """Advance the healthy columns for which `wanted` (R,) is true."""
        columns = (wanted & self.healthy).nonzero()[:, 0]
        direction, energy = self._direction[:, columns], self.energy[columns]
        image = self._multiply(direction)
        length = energy / (direction * image).sum(0)
        sound = (length > 0) & length.isfinite()
        length = torch.where(sound, length, 0.0)
        # CG magnifies differences in rounding, so all ranks go on from the same vectors.
        residual = ranks.agreed(self.residual[:, columns] - length * image)
        steered = ranks.agreed(self._precondition(residual))
        new_energy = (residual * steered).sum(0)
        momentum = new_energy / energy

        self.solution[:, columns] += length * direction
        self.residual[:, columns] = residual
        self._direction[:, columns] = steered + momentum * direction
        self.energy[columns] = new_energy
        self.healthy[columns] = sound & (new_energy > 0)
        for column, a, b in zip(columns.tolist(), length.tolist(), momentum.tolist(), strict=True):
            if a > 0:
                self.coefficients[column].append((a, max(b, 0.0)))


def solve(
    multiply: Operator,
    precondition: Operator,
    right: Tensor,
    unfinished: Callable[[ConjugateGradients, slice], Tensor],
) -> Tensor:
    """A^-1 right (N, R), some columns at a time; `unfinished` marks those that need more steps."""
    solution = right.new_empty(right.shape)
    for columns in chunks(right.shape[1], _COLUMNS):
        state = ConjugateGradients(multiply, precondition, right[:, columns].contiguous())
        for _ in range(_MOST_STEPS):
            if not (wanted := state.healthy & unfinished(state, columns)).any():
                break
            state.step(wanted)
        solution[:, columns] = state.solution
    return solution
