"""The two ways in which the evidence chooses a network's invariances.

Both average the outputs over copies of each input, and alternate between the weights and the ranges.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from occamgp.linalg import dense
from occamgp.nets.approximation import Approximation, Problem, Setting
from occamgp.nets.averaging import Copies
from occamgp.nets.curvature import Blocks, wide
from occamgp.nets.tuning import EvidenceTuner


class Method(ABC):
    """A loss for the weights, and a gradient for the ranges to climb."""

    def __init__(self, problem: Problem, copies: Copies) -> None:
        self.problem, self.copies = problem, copies
        self.model, self.tuner = problem.network.snapshot.model, EvidenceTuner._of(problem)

    def averaged(self, inputs: Tensor) -> Tensor:
        self.copies.redraw()
        every = self.copies(inputs)
        outputs: Tensor = self.model(every.flatten(0, 1))
        return outputs.unflatten(0, every.shape[:2]).mean(0)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.tuner.loss(self.averaged(inputs), targets)

    @abstractmethod
    def gradient(self) -> Tensor:
        """(K,)."""


def evidence_gradient(
    found: Approximation, setting: Setting, copies: Copies, *, sampled: bool
) -> Tensor:
    """(K,) by the ranges, at fixed weights, with one chunk's graph in memory at a time.

    If `sampled`, each row has one random direction in place of all, which adds no bias.
    """
    assert isinstance(found.curvature, Blocks)
    network, observation = found.problem.network, found.problem.observation
    tangent, total = found.curvature.tangent(setting.ratios), torch.zeros_like(copies.ranges)

    def directions(outputs: Tensor) -> Tensor:
        roots = observation.roots(outputs)
        if not sampled:
            return roots
        signs = 2 * torch.randint(2, (*roots.shape[:2], 1), device=roots.device) - 1
        return (roots * signs).sum(0, keepdim=True)

    size = network.chunk(4 * (1 if sampled else observation.rank))
    with copies.differentiable() as ranges:
        for inputs, targets in found.problem.batches.chunks(size):
            outputs, slopes = network.slopes(inputs, directions, graph=True)
            cost = observation.misfit(outputs, targets) / setting.noise + tangent(slopes) / 2
            total -= torch.autograd.grad(cost, ranges)[0]
    return total


class WholeEvidence(Method):
    """Laplace's approximation over all the weights (Immer et al. 2022)."""

    def gradient(self) -> Tensor:
        self.copies.redraw()
        found = self.tuner._step()
        return evidence_gradient(found, self.tuner._setting, self.copies, sampled=True)


class LastLayer(Method):
    """The evidence of the last layer, solved afresh on frozen features (Schwoebel et al. 2022)."""

    def __init__(self, problem: Problem, copies: Copies) -> None:
        super().__init__(problem, copies)
        name = problem.observation.name
        self._last = Problem(
            self.model, problem.batches, likelihood=name, layers="last", views=copies
        )
        self._setting = Setting(np.ones(1), self.tuner._setting.noise)

    def _features(self) -> tuple[Tensor, Tensor]:
        """(N, F) averaged over the copies, with a last column of ones for a bias; the targets."""
        network = self._last.network
        parts = [
            (network.slopes(inputs, lambda f: f[None])[1][0].averaged().inputs.flatten(1), targets)
            for inputs, targets in self._last.batches.chunks(network.chunk(1))
        ]
        return wide(torch.cat([x for x, _ in parts])), torch.cat([y for _, y in parts])

    def _solve(self) -> None:
        """Move the snapshot's last layer to its posterior mode."""
        (features, targets), (layer,) = self._features(), self._last.network.layers
        observation, state = self._last.observation, self._last.network.snapshot.state
        ridge = 1 / float(self._setting.ratios[0])
        system = features.T @ features / (1 if observation.has_noise else 20)
        system.diagonal().add_(ridge)
        root = dense.inverse_factor(dense.cholesky(system))
        whitened = features @ root.T
        start = torch.cat([state[n].reshape(observation.width, -1) for n in layer.parameters], 1)
        start = wide(start)
        move = torch.zeros_like(start, requires_grad=True)
        optimiser = torch.optim.LBFGS([move], max_iter=20, line_search_fn="strong_wolfe")

        def cost() -> Tensor:
            optimiser.zero_grad()
            weights = start + move @ root
            value = (
                observation.misfit(features @ weights.T, targets)
                + ridge * weights.square().sum() / 2
            )
            value.backward()
            return value

        optimiser.step(cost)
        solved = (start + move.detach() @ root).split(
            state[next(iter(layer.parameters))].shape[1], 1
        )
        for name, part in zip(layer.parameters, solved, strict=True):
            state[name] = part.to(state[name]).reshape(state[name].shape)

    def gradient(self) -> Tensor:
        self.copies.redraw()
        self._last.network.snapshot.refresh()
        self._solve()
        found = self._last.approximation()
        gradient = evidence_gradient(found, self._setting, self.copies, sampled=True)
        self._setting = found.best_setting(self._setting, gain=0.05)
        return gradient
