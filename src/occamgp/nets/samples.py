"""Draws of a network's weights: their predictions, and whether to trust them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from occamgp import checks
from occamgp.errors import InputError
from occamgp.fitted.summary import aligned, printable
from occamgp.nets.calling import naming_inputs, new_inputs, placed
from occamgp.nets.langevin import Cycle
from occamgp.nets.observation import SOFTMAX
from occamgp.nets.potential import Potential
from occamgp.tables.table import counted

# How far each temperature may lie from the one asked for, as a share of it, beyond chance.
_ALLOWED = {"kinetic": 0.1, "configurational": 0.25}
_STANDARD_ERRORS, _AT_ONCE = 4, 8
_REMEDIES = {
    "kinetic": "The steps are too long for the batches' noise, or the cycles too short to cool; "
    "lower learning_rate or leave it out, or use larger batches or more epochs.",
    "configurational": "The chains have not settled; give them more epochs or cycles.",
}


def _temperatures(
    potential: Potential, cycles: list[Cycle], chains: slice, asked: float
) -> pl.DataFrame:
    """Each cycle of each chain counts as one measurement."""
    names, sizes = potential.network.names, np.array(potential.network.sizes)
    columns: dict[str, Any] = {"parameter": names, "weights": sizes}
    for kind in _ALLOWED:
        each = torch.cat([getattr(c, kind)[chains] for c in cycles]).cpu().double().numpy()
        # A few measurements may agree by luck, so their spread is at least about a normal's.
        spread = np.maximum(each.std(axis=0, ddof=int(len(each) > 1)), asked / np.sqrt(sizes))
        columns |= {kind: each.mean(axis=0), f"{kind}_stderr": spread / len(each) ** 0.5}
    return pl.DataFrame(columns)


def _notices(temperatures: pl.DataFrame, asked: float) -> Iterator[str]:
    for kind, allowed in _ALLOWED.items():
        found, errors = (temperatures[name].to_numpy() for name in (kind, f"{kind}_stderr"))
        excess = np.abs(found - asked) - _STANDARD_ERRORS * errors - allowed * asked
        if (excess > 0).any():
            name = printable(temperatures["parameter"][worst := int(excess.argmax())])
            yield (
                f"The {kind} temperature is off in {(excess > 0).sum()} of {len(found)} tensors: "
                f"{found[worst]:.3g} for {name}, not {asked:.3g}. {_REMEDIES[kind]}"
            )


class Samples:
    """What `sample_posterior` returns.

    Attributes:
        weights_: By parameter, its draws (chains, draws, ...), on the CPU.
        temperatures_: A Polars frame of each `parameter`'s `kinetic` and `configurational`
            temperature, with their standard errors. Both should be the one that was asked for.
        warnings_: Where they are not.
    """

    def __init__(
        self, potential: Potential, cycles: list[Cycle], chains: slice, temperature: float
    ) -> None:
        self._network, self._observation = potential.network, potential.observation
        self._noise, self._first, self._temperature = (
            potential.noise,
            potential.batches.first,
            temperature,
        )
        self._draws = torch.cat([cycle.weights[chains] for cycle in cycles], dim=1)
        self.weights_ = self._network.by_name(self._draws)
        self.temperatures_ = _temperatures(potential, cycles, chains, temperature)
        self.warnings_ = list(_notices(self.temperatures_, temperature))

    @torch.no_grad()
    def _outputs(self, given: Any) -> Iterator[Tensor]:
        """(draws, B, outputs) for each chunk of rows."""
        inputs, network = new_inputs(given, self._first), self._network
        with naming_inputs(inputs):
            network.snapshot(placed(inputs[:2], network.like))
        groups = self._draws.flatten(0, 1).split(_AT_ONCE)
        for rows in inputs.split(network.chunk(_AT_ONCE)):
            yield torch.cat([network(weights.to(network.like), rows) for weights in groups])

    def _log_probabilities(self, inputs: Any) -> Tensor:
        each = (outputs.log_softmax(dim=2).logsumexp(dim=0) for outputs in self._outputs(inputs))
        return torch.cat(list(each)).log_softmax(dim=1)

    def predict_proba(self, inputs: Any) -> Tensor:
        """(n, classes) the mean of the draws' probabilities."""
        if self._observation.name != SOFTMAX:
            raise InputError(f"Probabilities need likelihood={SOFTMAX!r}; use predict.")
        return self._log_probabilities(inputs).exp()

    def predict(self, inputs: Any, *, return_std: bool = False, latent: bool = False) -> Any:
        """The draws' mean in the targets' shape, or the likeliest classes.

        With `return_std`, also the standard deviation of a new observation or, if `latent`, of the
        network's output.
        """
        noise = 0.0 if checks.switch("latent", latent) else self._noise
        self._observation.check_std(checks.switch("return_std", return_std))
        if self._observation.name == SOFTMAX:
            return self._log_probabilities(inputs).argmax(dim=1)
        parts = [torch.var_mean(each, dim=0, correction=0) for each in self._outputs(inputs)]
        shape = (-1, *self._observation.targets.shape[1:])
        variances, means = (torch.cat(each).reshape(shape) for each in zip(*parts, strict=True))
        return (means, (variances + noise).sqrt()) if return_std else means

    def _mean_temperature(self, kind: str) -> float:
        return float(np.average(self.temperatures_[kind], weights=self.temperatures_["weights"]))

    def summary(self) -> str:
        """The draws, the temperatures over all weights, and what to worry about."""
        chains, draws, size = self._draws.shape
        found = ", ".join(f"{kind} {self._mean_temperature(kind):.3g}" for kind in _ALLOWED)
        lines = [
            (
                "Data",
                f"{len(self._observation.targets):,} rows, {self._observation.name} likelihood",
            ),
            ("Draws", f"{draws:,} from each of {counted(chains, 'chain')}, of {size:,} weights"),
            ("Temperature", f"{self._temperature:.3g} asked for; {found}"),
        ]
        return aligned([*lines, *(("Warning", notice) for notice in self.warnings_)])
