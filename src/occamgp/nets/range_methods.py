"""The two ways in which the evidence chooses a network's invariances.

Both average the outputs over copies of each input, and take turns with the weights.
"""

from abc import ABC, abstractmethod
from functools import partial

import numpy as np
import torch
from torch import Tensor

from occamgp.errors import InputError
from occamgp.nets.approximation import Approximation, Problem, Setting
from occamgp.nets.averaging import Copies
from occamgp.nets.calling import called
from occamgp.nets.curvature import Blocks
from occamgp.nets.layers import wide
from occamgp.nets.multitask import Observed, roots
from occamgp.nets.rows import flat
from occamgp.nets.tuning import EvidenceTuner
from occamgp.numerics import dense


class RangeMethod(ABC):
    """A loss for the weights, and a gradient for the ranges to follow.

    Attributes:
        rounds_before, rounds: Steps on the ranges before those on the weights, and among them.
    """

    rounds_before, rounds = 0, 60

    def __init__(self, problem: Problem, copies: Copies) -> None:
        self.problem, self.copies = problem, copies
        self.model, self.tuner = problem.network.snapshot.model, EvidenceTuner.from_problem(problem)

    def averaged(self, inputs: Tensor) -> Tensor:
        self.copies.redraw()
        every = self.copies(inputs)
        outputs = flat(called(self.model, every.flatten(0, 1)))
        return torch.unflatten(outputs, 0, every.shape[:2]).mean(0)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.tuner.loss(self.averaged(inputs), targets)

    @abstractmethod
    def gradient(self) -> Tensor:
        """(K,)."""

    def value(self) -> float | None:
        """What the last `gradient` was of, at the present ranges, if ranges can be judged by it."""
        return None


def evidence_gradient(
    found: Approximation, setting: Setting, copies: Copies, *, sampled: bool
) -> Tensor:
    """(K,) by the ranges, at fixed weights, with one chunk's graph in memory at a time.

    If `sampled`, each row has one random direction in place of all, which adds no bias.
    """
    assert isinstance(found.curvature, Blocks)
    network, observation = found.problem.network, found.problem.observation
    tangent, total = found.curvature.tangent(setting.ratios), torch.zeros_like(copies.ranges)

    count = 1 if sampled else observation.rank
    with copies.differentiable() as ranges:
        for inputs, targets in found.problem.chunks(16 * count):
            directions = partial(roots, observation, targets=targets, sampled=int(sampled))
            outputs, slopes = network.slopes(inputs, directions, graph=True)
            cost = observation.misfit(outputs, targets) / setting.noise + tangent(slopes) / 2
            total -= torch.autograd.grad(cost, ranges)[0]
    return total


class WholeEvidence(RangeMethod):
    """Laplace's approximation over all the weights (Immer et al. 2022)."""

    def gradient(self) -> Tensor:
        self.copies.redraw()
        found = self.tuner.step()
        return evidence_gradient(found, self.tuner.setting, self.copies, sampled=True)

    def value(self) -> float:
        return self.problem.approximation(rough=True).evaluate(self.tuner.setting)[0]


def _mode(
    features: Tensor, targets: Tensor, start: Tensor, ridge: float, observation: Observed
) -> Tensor:
    """The weights (C, F) of a linear layer on `features` (N, F) that maximise its posterior."""
    # Gaussian noise has just this Hessian, so one step is exact; a softmax takes a few.
    hessian = features.T @ features / (1 if observation.has_noise else 3 * observation.size)
    hessian.diagonal().add_(ridge)
    root = dense.inverse_factor(dense.cholesky(hessian))
    move = torch.zeros_like(start, requires_grad=True)
    optimiser = torch.optim.LBFGS([move], max_iter=25, line_search_fn="strong_wolfe")

    def cost() -> Tensor:
        weights = start + move @ root
        value = observation.misfit(features @ weights.T, targets)
        value = value + ridge * weights.square().sum() / 2
        (move.grad,) = torch.autograd.grad(value, move)
        return value.detach()

    optimiser.step(cost)
    return start + move.detach() @ root


class LastLayer(RangeMethod):
    """The evidence of the last layer, solved afresh on frozen features (Schwoebel et al. 2022).

    The features pay no penalty, so they soon fit the data under whatever ranges they are trained
    with, and hold them there. Most rounds therefore come before the first step on the weights.
    """

    rounds_before, rounds = 45, 15

    def __init__(self, problem: Problem, copies: Copies) -> None:
        super().__init__(problem, copies)
        self.last = last = Problem(
            self.model,
            problem.batches,
            likelihood=problem.observation.name,
            layers="last",
            views=copies,
        )
        (layer,) = last.network.layers
        if layer.positions > 1 or not last.network.ends_in(layer, problem.batches.first):
            raise InputError(
                f"method='last_layer' needs the model's output to be that of its last nn.Linear, "
                f"{layer.name!r}; remove what follows it, or use method='laplace'."
            )
        self._setting = Setting(np.ones(1), self.tuner.setting.noise)
        self._head = wide(last.network.like).new_zeros(layer.shape)

    def _solve(self) -> None:
        """Put the mode in the snapshot's last layer. The model keeps its own."""
        network, parts = self.last.network, []
        for inputs, targets in self.last.batches.chunks(network.chunk(16)):
            (slopes,) = network.slopes(inputs, lambda outputs: outputs[None])[1]
            parts.append((wide(slopes.averaged().inputs.flatten(1)), targets))
        features, targets = (torch.cat(each) for each in zip(*parts, strict=True))
        ridge = 1 / float(self._setting.ratios[0])
        self._head = _mode(features, targets, self._head, ridge, self.last.observation)
        state, sizes = network.snapshot.state, network.layers[0].parameters
        columns = self._head.split([size // len(self._head) for size in sizes.values()], dim=1)
        for name, part in zip(sizes, columns, strict=True):
            state[name].copy_(part.reshape(state[name].shape))

    def gradient(self) -> Tensor:
        self.copies.redraw()
        self.last.network.snapshot.refresh()
        self._solve()
        found = self.last.approximation()
        gradient = evidence_gradient(found, self._setting, self.copies, sampled=True)
        self._setting = found.best_setting(self._setting, gain=0.05)
        return gradient

    def value(self) -> float:
        return self.last.approximation().evaluate(self._setting)[0]
