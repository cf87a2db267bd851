"""Minus the log posterior of a network's weights, for several chains at once."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.nets import noises, trial
from occamgp.nets.batches import Batches, Pair
from occamgp.nets.calling import Snapshot, placed
from occamgp.nets.layers import layers_of
from occamgp.nets.multitask import Observed
from occamgp.nets.network import Network
from occamgp.nets.priors import LogDensity, Prior, sharpness
from occamgp.nets.rows import Rows, flat, joined

_ENTRIES = 2**23  # of the activations of a chunk of rows


class Stacked:
    """A network as a function of flat weights (chains, P): the tensors `names`, of `sizes`."""

    def __init__(self, model: nn.Module, first: Rows, *, last: bool = False) -> None:
        self.snapshot = Snapshot(model)
        self.layers = Network(model, first, last=True).layers if last else layers_of(model)
        if not self.layers:
            raise InputError("The model has no trainable weights; set requires_grad on some.")
        self.like = self.snapshot.like
        if self.like.dtype not in (torch.float32, torch.float64):
            raise InputError("Small steps are lost in half precision; use model.float().")
        counts = {name: size for layer in self.layers for name, size in layer.parameters.items()}
        self.names, self.sizes = list(counts), list(counts.values())
        rows = placed(first[torch.arange(3) % len(first)], self.like)
        self.example, self._activations = trial.example(self.snapshot, rows)
        self.start = torch.cat([self.snapshot.state[name].flatten() for name in self.names])
        self._vectorises = self._can_vectorise(rows)

    def _can_vectorise(self, rows: Rows) -> bool:
        """Recurrent layers cannot. A loop over the chains gives the same numbers."""
        weights, self._vectorises = self.start.repeat(2, 1).requires_grad_(), True
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")
                self(weights, rows).sum().backward()
        except (RuntimeError, UserWarning):
            return False
        return True

    def by_name(self, weights: Tensor) -> dict[str, Tensor]:
        """In their own shapes, after any leading axes."""
        pieces, state = weights.split(self.sizes, dim=-1), self.snapshot.state
        pairs = zip(self.names, pieces, strict=True)
        return {n: piece.reshape((*weights.shape[:-1], *state[n].shape)) for n, piece in pairs}

    def __call__(self, weights: Tensor, inputs: Rows) -> Tensor:
        """(chains, B, outputs)."""
        rows = placed(inputs, self.like)

        def one(own: Tensor) -> Tensor:
            return flat(self.snapshot(rows, self.by_name(own)))

        if self._vectorises and len(weights) > 1:
            found: Tensor = torch.vmap(one)(weights)
            return found
        return torch.stack([one(own) for own in weights])

    def chunk(self, chains: int) -> int:
        return max(1, _ENTRIES // (chains * self._activations))

    def means(self, values: Tensor) -> Tensor:
        """(..., tensors) from (..., P)."""
        return torch.stack([part.mean(dim=-1) for part in values.split(self.sizes, dim=-1)], dim=-1)

    def spread(self, values: Tensor) -> Tensor:
        """(..., P) from (..., tensors)."""
        return values.repeat_interleave(torch.tensor(self.sizes, device=values.device), dim=-1)


def with_given_noise(observation: Observed, given: Any) -> tuple[Observed, float]:
    """And what its misfit is divided by."""
    if given is None and any(head.has_noise for head in observation.heads):
        raise InputError(
            "Regression needs noise_variance, in the targets' units squared; if it is unknown, "
            "take nets.train(model, loader).noise_variance_."
        )
    return noises.with_noise(observation, given)


class Potential:
    """`priors` has one for each of the network's tensors."""

    def __init__(
        self,
        network: Stacked,
        batches: Batches,
        observation: Observed,
        noise: float,
        priors: list[tuple[Prior, LogDensity]],
    ) -> None:
        self.network, self.batches, self.observation = network, batches, observation
        self.noise, self._priors = noise, priors

    def sharpness(self, temperatures: Tensor) -> Tensor:
        """(chains, tensors) the priors'."""
        return torch.cat([sharpness(prior, temperatures) for prior, _ in self._priors], dim=1)

    def _gradient(self, weights: Tensor, pairs: Iterator[Pair], scale: float) -> Tensor:
        weights = weights.detach().requires_grad_()
        parts = zip(self._priors, weights.split(self.network.sizes, dim=1), strict=True)
        value = -torch.stack([density(part) for (_, density), part in parts]).sum()
        for inputs, targets in pairs:
            outputs = self.network(weights, inputs).flatten(0, 1)
            misfit = self.observation.misfit(outputs, joined([targets] * len(weights)))
            (value + misfit * (scale / self.noise)).backward()
            value = misfit.new_zeros(())
        assert weights.grad is not None
        return weights.grad

    def gradient(self, weights: Tensor, batch: Pair) -> Tensor:
        """(chains, P), unbiased over an epoch. A short last batch counts for its rows alone."""
        return self._gradient(weights, iter([batch]), self.batches.per_epoch)

    def whole_gradient(self, weights: Tensor) -> Tensor:
        return self._gradient(weights, self.batches.chunks(self.network.chunk(len(weights))), 1.0)
