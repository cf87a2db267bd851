"""Draws of a network's weights: their predictions, and whether to trust them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
from scipy.special import chdtri, ndtr, stdtrit
from torch import Tensor

from occamgp import checks
from occamgp.fitted.mixtures import Mixture
from occamgp.fitted.summary import aligned, printable
from occamgp.nets import noises
from occamgp.nets.batches import Batches
from occamgp.nets.calling import naming_inputs, new_inputs, placed
from occamgp.nets.langevin import Cycle
from occamgp.nets.observation import SOFTMAX, Observation
from occamgp.nets.outputs import Outputs
from occamgp.nets.potential import Potential
from occamgp.tables.table import Floats, counted

# How far each temperature may lie from the one asked for, as a share of it, beyond chance.
_ALLOWED = {"kinetic": 0.1, "configurational": 0.25}
_STANDARD_ERRORS, _AT_ONCE = 4, 8
_REMEDIES = {
    "kinetic": "The steps are too long for the batches' noise, or the cycles too short to cool; "
    "lower learning_rate or leave it out, or use larger batches or more epochs.",
    "configurational": "The chains have not settled; give them more epochs or cycles.",
}
_BINS, _TESTED = 10, 1024  # of the calibration error; rows at a time


def _measured(cycles: list[Cycle], kind: str, chains: slice) -> Floats:
    """(cycles, chains, tensors)."""
    return np.asarray(torch.stack([getattr(c, kind)[chains] for c in cycles]).cpu().double())


def _pooled(each: Floats, sizes: Floats, asked: float) -> tuple[Floats, Floats]:
    """The mean and its standard error. Each cycle of each chain counts as one measurement."""
    each = each.reshape(-1, each.shape[2])
    # A few measurements may agree by chance, so their spread is at least about a normal's.
    spread = np.maximum(each.std(axis=0, ddof=int(len(each) > 1)), asked / np.sqrt(sizes))
    return each.mean(axis=0), spread / len(each) ** 0.5


def _chance(kind: str, each: Floats, sizes: Floats, asked: float) -> Floats:
    """How far one chain's mean may stray, by a spread that no hot chain or cycle has inflated."""
    if kind == "kinetic":  # as if each cycle gave a single draw of normal momenta
        freedom, tail = sizes * len(each), ndtr(-_STANDARD_ERRORS) / each.shape[1]
        return np.asarray(asked * (chdtri(freedom, tail) / freedom - 1))
    if len(each) == 1:
        return np.full(len(sizes), np.inf)
    spread = np.maximum(each.std(axis=0, ddof=1).min(axis=0), asked / np.sqrt(sizes))
    return np.asarray(stdtrit(len(each) - 1, ndtr(_STANDARD_ERRORS)) * spread / len(each) ** 0.5)


def _notice(kind: str, each: Floats, sizes: Floats, names: list[str], asked: float) -> str:
    """Of the chains together, or else of any one of them; empty if all is well."""
    mean, error = _pooled(each, sizes, asked)
    tests = [
        ("", mean[None], _STANDARD_ERRORS * error),
        (" in one chain", each.mean(axis=0), _chance(kind, each, sizes, asked)),
    ]
    for where, found, chance in tests:
        excess = np.abs(found - asked) - chance - _ALLOWED[kind] * asked
        if off := int((excess > 0).any(axis=0).sum()):
            worst = np.unravel_index(excess.argmax(), excess.shape)
            return (
                f"The {kind} temperature is off in {off} of {len(names)} tensors: "
                f"{found[worst]:.3g} for {printable(names[worst[1]])}{where}, not {asked:.3g}. "
                + _REMEDIES[kind]
            )
    return ""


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
        names, sizes = self._network.names, np.array(self._network.sizes)
        self.warnings_: list[str] = []
        columns: dict[str, Any] = {"parameter": names, "weights": sizes}
        for kind in _ALLOWED:
            each = _measured(cycles, kind, chains)
            columns[kind], columns[f"{kind}_stderr"] = _pooled(each, sizes, temperature)
            if notice := _notice(kind, each, sizes, names, temperature):
                self.warnings_.append(notice)
        self.temperatures_ = pl.DataFrame(columns)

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
        """(n, W) as logits, for the heads of labels; the others' are the draws' means."""

        def pooled(head: Observation, draws: Tensor) -> Tensor:
            if head.name == SOFTMAX:
                return head.flat(head.cells(draws).log_softmax(3).logsumexp(0).log_softmax(2))
            yes, no = (torch.nn.functional.logsigmoid(s * draws).logsumexp(0) for s in (1, -1))
            return draws.mean(0) if head.has_noise else yes - no

        heads, apart = self._observation.heads, self._observation.apart
        return torch.cat(
            [torch.cat(list(map(pooled, heads, apart(e))), 1) for e in self._outputs(inputs)]
        )

    @property
    def _layout(self) -> Outputs:
        return Outputs(self._network.snapshot, self._observation, self._first)

    def predict_proba(self, inputs: Any) -> Any:
        """In the logits' shape, the mean of the draws' probabilities."""
        return self._layout.probabilities(inputs, self._log_probabilities(inputs))

    def predict(self, inputs: Any, *, return_std: bool = False, latent: bool = False) -> Any:
        """The draws' mean in the targets' shape, or the likeliest labels.

        With `return_std`, also the standard deviation of a new observation or, if `latent`, of the
        network's output.
        """
        noise = 0.0 if checks.switch("latent", latent) else self._noise
        means = self._layout.predictions(inputs, self._log_probabilities(inputs))
        if not self._layout.gives_std(return_std):
            return means
        variances = torch.cat([each.var(dim=0, correction=0) for each in self._outputs(inputs)])
        return means, self._layout.deviations(inputs, variances, noise)

    def _mean_temperature(self, kind: str) -> float:
        return float(np.average(self.temperatures_[kind], weights=self.temperatures_["weights"]))

    def _of_classes(self, tested: Batches) -> tuple[float, float, float]:
        parts = [(self._log_probabilities(x).cpu(), y.cpu()) for x, y in tested.chunks(_TESTED)]
        (head,), pairs = self._observation.heads, []
        for logits, targets in parts:
            values, known = head.wanted(targets)
            cells = (
                head.cells(logits)[known[..., 0]]
                if head.name == SOFTMAX
                else head.cells(logits)[known][:, None]
            )
            pairs.append(
                (
                    cells
                    if head.name == SOFTMAX
                    else torch.nn.functional.pad(cells, (1, 0)).log_softmax(1),
                    values[known].long(),
                )
            )
        logs, labels = (torch.cat(each).numpy() for each in zip(*pairs, strict=True))
        said, right = np.exp(logs.max(axis=1)), logs.argmax(axis=1) == labels
        gaps = np.bincount(np.minimum(said * _BINS, _BINS - 1).astype(np.intp), right - said)
        return (
            -logs[np.arange(len(labels)), labels].mean(),
            1 - right.mean(),
            abs(gaps).sum() / len(said),
        )

    def _of_numbers(self, tested: Batches) -> tuple[float, float, float]:
        """Each output is scored on its own."""
        parts = []
        for inputs, targets in tested.chunks(_TESTED):
            means = (
                torch.cat(list(self._outputs(inputs)), dim=1).flatten(1).T.cpu().double().numpy()
            )
            y, each = (
                targets.cpu().double().numpy().ravel(),
                noises.variances_of(self._observation.heads[0], self._noise),
            )
            deviations = np.resize(each.sqrt().numpy(), len(y))[:, None] + 0 * means
            y, means, deviations = (part[~np.isnan(y)] for part in (y, means, deviations))
            mixture = Mixture(means, deviations)
            parts.append([mixture.log_density(y), means.mean(axis=1) - y, mixture.cdf(y)])
        logs, errors, below = np.hstack(parts)
        needed = np.sort(abs(2 * below - 1))  # the level of the narrowest interval that holds each
        gaps = needed - (np.arange(len(needed)) + 0.5) / len(needed)
        return -logs.mean(), np.sqrt(np.square(errors).mean()), abs(gaps).mean()

    def test_scores(self, tested: Batches) -> dict[str, Any]:
        """A row of a sweep's table."""
        scores = (self._of_numbers if self._observation.has_noise else self._of_classes)(tested)
        row: dict[str, Any] = {"temperature": self._temperature}
        row |= dict(zip(("nll", "error", "calibration"), map(float, scores), strict=True))
        row |= {kind: self._mean_temperature(kind) for kind in ("kinetic", "configurational")}
        return row | {"warnings": " ".join(self.warnings_)}

    def summary(self) -> str:
        """The draws, the temperatures over all weights, and what to worry about."""
        (chains, draws, size), rows = self._draws.shape, len(self._observation.heads[0].targets)
        found = ", ".join(f"{kind} {self._mean_temperature(kind):.3g}" for kind in _ALLOWED)
        lines = [
            (
                "Data",
                f"{rows:,} rows, {self._observation.name} likelihood",
            ),
            ("Draws", f"{draws:,} from each of {counted(chains, 'chain')}, of {size:,} weights"),
            ("Temperature", f"{self._temperature:.3g} asked for; {found}"),
        ]
        return aligned([*lines, *(("Warning", notice) for notice in self.warnings_)])
