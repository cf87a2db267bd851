"""A network that is linear in its weights, with a posterior for those."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from occamgp.nets.calling import naming_inputs, new_inputs
from occamgp.nets.multitask import Observed, as_given, directions_for, unit_vectors
from occamgp.nets.network import Network
from occamgp.nets.outputs import Outputs
from occamgp.nets.rows import Rows
from occamgp.nets.spread import Spread

_DRAWS = 128  # that give the variances of many outputs, each to about a sixteenth of its deviation


@dataclass(frozen=True, eq=False)
class Linearised:
    """`first` has the shapes of the loader's inputs, and `observation` those of its targets."""

    network: Network
    observation: Observed
    first: Rows

    def chunks(self, given: Any, directions: int = 1, *, jacobians: bool = False) -> Any:
        inputs, network = new_inputs(given, self.first), self.network
        with naming_inputs(inputs), torch.no_grad():
            network.outputs(inputs[:2])
        return inputs.split(network.chunk(directions, jacobians=jacobians))

    @property
    def layout(self) -> Outputs:
        return Outputs(self.network.snapshot, self.observation, self.first)

    @torch.no_grad()
    def outputs(self, given: Any) -> Tensor:
        """(n, W)."""
        return torch.cat([self.network.outputs(chunk) for chunk in self.chunks(given)])

    def _variances(self, given: Any, spread: Spread) -> Iterator[Tensor]:
        if directions_for(self.observation):
            moves = spread.draws(_DRAWS, torch.Generator().manual_seed(0))
            yield from (
                self.network.pushed(x, moves)[1].square().mean(0) for x in self.chunks(given, 4)
            )
            return
        for chunk in self.chunks(given, self.observation.size, jacobians=True):
            covariances = spread.covariances(self.network.slopes(chunk, unit_vectors)[1])
            yield covariances.diagonal(dim1=1, dim2=2).clamp(min=0)

    def variances(self, given: Any, spread: Spread) -> Tensor:
        """(n, W) in units of the common noise variance."""
        return torch.cat(list(self._variances(given, spread)))


class Functions:
    """Draws of the linearised network. Call it on inputs for their outputs (draws, n, ...)."""

    def __init__(self, predictor: Linearised, moves: Tensor) -> None:
        self._predictor, self._moves = predictor, moves

    def __call__(self, inputs: Any) -> Any:
        predictor = self._predictor
        parts = (predictor.network.pushed(x, self._moves) for x in predictor.chunks(inputs, 4))
        found = torch.cat([outputs + changes for outputs, changes in parts], dim=1)
        return as_given(predictor.observation, predictor.layout.shaped(inputs, found))
