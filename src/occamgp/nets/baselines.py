"""Two ways to choose a network's invariances without the evidence, for comparison."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from occamgp.nets.approximation import Problem
from occamgp.nets.averaging import Copies
from occamgp.nets.batches import Batches
from occamgp.nets.calling import mode, placed, returned
from occamgp.nets.range_methods import RangeMethod
from occamgp.parameters import trainable

_TERMS, _POWER_STEPS, _ROWS = 5, 3, 512


class Augerino(RangeMethod):
    """The training loss under one draw for each input (Benton et al. 2020).

    It is lowered by `reward` times the length of the vector of full ranges.
    """

    rounds = 3000

    def __init__(self, problem: Problem, copies: Copies, reward: float) -> None:
        super().__init__(problem, copies)
        self._reward, self._gradients = reward, list[Tensor]()

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with self.copies.differentiable() as ranges:
            ranges.register_hook(self._gradients.append)
            value = self.tuner.loss(returned(self.model, self.copies.one_each(inputs)), targets)
        return value - (self._reward * (2 * ranges).square().sum().sqrt()).to(value)

    def gradient(self) -> Tensor:
        found, self._gradients = torch.stack(self._gradients).mean(0), []
        return -found


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def hypergradient(
    training: Tensor, validation: Tensor, weights: Sequence[Tensor], settings: Tensor, terms: int
) -> Tensor:
    """Of the `validation` loss by the `settings`, where the `weights` minimise the `training` loss.

    The inverse Hessian is so many `terms` of its Neumann series (Lorraine et al. 2020).
    """

    def derivative(value: Tensor, by: Sequence[Tensor], *, graph: bool = False) -> Tensor:
        found = torch.autograd.grad(
            value, by, retain_graph=True, create_graph=graph, materialize_grads=True
        )
        return _flat(found)

    slope = derivative(training, weights, graph=True)
    term = solved = derivative(validation, weights)
    rate = 1 / _largest_eigenvalue(lambda vector: derivative(slope @ vector, weights), term)
    for _ in range(terms):
        term = term - rate * derivative(slope @ term, weights)
        solved = solved + term
    return derivative(validation - rate * slope @ solved, [settings])


def _largest_eigenvalue(times: Callable[[Tensor], Tensor], vector: Tensor) -> Tensor:
    for _ in range(_POWER_STEPS):
        vector = times(torch.nn.functional.normalize(vector, dim=0))
    return vector.norm().clamp(min=1e-12)  # type: ignore[no-any-return]


class Implicit(RangeMethod):
    """The validation loss, differentiated through the weights' optimum."""

    rounds = 150

    def __init__(self, problem: Problem, copies: Copies, validation: Batches) -> None:
        super().__init__(problem, copies)
        self._validation = validation

    def gradient(self) -> Tensor:
        like, observation = self.problem.network.like, self.problem.observation
        (x, y), (new_x, new_y) = self.problem.batches.some(_ROWS), self._validation.some(_ROWS)
        with self.copies.differentiable() as ranges, mode(self.model, training=False):
            training = self.loss(placed(x, like), y)
            validation = observation.misfit(self.averaged(placed(new_x, like)), new_y) / len(new_y)
        return -hypergradient(training, validation, trainable(self.model), ranges, _TERMS)
