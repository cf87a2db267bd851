"""Laplace's approximation to a network's evidence (MacKay 1992; Immer et al. 2021)."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError, NumericalError, warn
from occamgp.evidence import LAPLACE, Evidence
from occamgp.nets import forms, noises
from occamgp.nets.batches import Batches, Pair
from occamgp.nets.curvature import NOT_FINITE, Curvature
from occamgp.nets.forms import DIAG, FULL, KRON
from occamgp.nets.layers import NORMS
from occamgp.nets.multitask import directions_for, learns_scales, observed, roots, unit_vectors
from occamgp.nets.network import Network, Views
from occamgp.nets.observation import BERNOULLI
from occamgp.nets.rows import flat
from occamgp.numerics.optimise import Evaluation, maximise
from occamgp.parameters import Vector

_PRECISIONS = 1e-12, 1e12
_ROUGH_FROM, _SPENT_ROWS = 500, 256  # rows


@dataclass(frozen=True, eq=False)
class Setting:
    """Each layer's prior precision, and the noise variance, which is 1 for a softmax."""

    precisions: Vector
    noise: float

    @classmethod
    def from_logs(cls, logs: Vector) -> "Setting":
        return cls(np.exp(logs[:-1]), math.exp(logs[-1]))

    @property
    def logs(self) -> Vector:
        return np.append(np.log(self.precisions), math.log(self.noise))

    @property
    def ratios(self) -> Vector:
        return 1 / (self.precisions * self.noise)


def _given_precisions(given: Any, names: list[str]) -> Vector:
    if given is None:
        return np.full(len(names), math.nan)
    if isinstance(given, Mapping):
        for name in given:
            checks.one_of("layer", name, names)
        values = [given.get(name) for name in names]
    else:
        several = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1
        values = list(given) if several else [given] * len(names)
    if len(values) != len(names):
        raise InputError(
            f"prior_precision has {len(values)} values for the layers {names}; give one number, "
            "one for each layer, or a dict by name."
        )
    unit = "one over a weight's variance"
    return np.array(
        [math.nan if v is None else checks.positive("prior_precision", v, unit) for v in values]
    )


class Problem:
    """A network and its data, checked. `held` is the user's setting, and NaN where it is free."""

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        *,
        likelihood: Any,
        curvature_kind: str = KRON,
        layers: str = "all",
        prior_precision: Any = None,
        noise_variance: Any = None,
        views: Views | None = None,
    ) -> None:
        kind = checks.one_of("curvature", curvature_kind, (KRON, FULL, DIAG, "auto"))
        self.last = checks.one_of("layers", layers, ("all", "last")) == "last"
        self.batches = batches
        self.network = Network(model, batches.first, last=self.last, views=views)
        observation = observed(likelihood, self.network.example, batches)
        self.observation, noise = noises.with_noise(observation, noise_variance)
        self.learns_scales = noise_variance is None and learns_scales(observation)
        self.names = [layer.name for layer in self.network.layers]
        self.held = Setting(_given_precisions(prior_precision, self.names), noise)
        rank = len(batches) * self.observation.rank
        self.kind = forms.affordable(self.network.layers, rank) if kind == "auto" else kind
        forms.check_fits(self.kind, self.network.layers, rank, self.network.like.device)
        squashes = isinstance(list(model.modules())[-1], nn.Sigmoid)
        if squashes and observation.name == BERNOULLI and flat(self.network.example).min() >= 0:
            raise InputError("The model gives probabilities, not logits; remove its sigmoid.")

    @property
    def is_normalised(self) -> bool:
        """Whether some weights' length may be arbitrary."""
        return any(e.is_normalised or isinstance(e.module, NORMS) for e in self.network.layers)

    def notices(self) -> list[str]:
        if self.last and not self.network.ends_in(self.network.layers[0], self.batches.first):
            return [f"The last trainable nn.Linear, {self.names[0]!r}, is not the output."]
        return []

    def warn(self) -> None:
        warn(*self.notices())

    def frozen(self) -> "Problem":
        """A copy that keeps the present snapshot, whatever is trained later."""
        kept = copy.copy(self)
        kept.network = copy.copy(self.network)
        kept.network.snapshot = copy.copy(self.network.snapshot)
        return kept

    def of_rows(self, pairs: list[Pair]) -> "Problem":
        """The same on other rows."""
        other, observation = copy.copy(self), self.observation
        other.batches = Batches(pairs)
        each = zip(observation.heads, observation.paired(other.batches.targets), strict=True)
        other.observation = observation.with_heads([replace(h, targets=y) for h, y in each])
        return other

    def filled(self, setting: Setting) -> Setting:
        """With the held values in place."""
        held = self.held
        precisions = np.where(np.isnan(held.precisions), setting.precisions, held.precisions)
        return Setting(precisions, setting.noise if math.isnan(held.noise) else held.noise)

    def chunks(self, directions: int = 1, *, jacobians: bool = False) -> Iterator[Pair]:
        return self.batches.chunks(self.network.chunk(directions, jacobians=jacobians))

    def approximation(self, *, rough: bool = False) -> "Approximation":
        """One pass over the data, at the network's snapshot.

        Many directions, or if `rough` a few, give way to random ones, which are always the same.
        """
        network, observation, rows = self.network, self.observation, len(self.batches)
        sampled = directions_for(observation, rough=rough and rows >= _ROUGH_FROM) * (
            self.kind != FULL
        )
        count, generator = sampled or observation.rank, torch.Generator().manual_seed(0)
        found, misfit = forms.empty(self.kind, network.layers, rows, count, network.copies), 0.0
        whole = found.needs_jacobians
        apart = not whole and network.copies * max(each.positions for each in network.layers) > 1
        for inputs, targets in self.chunks(
            max(network.copies, sampled) if apart else count, jacobians=whole
        ):
            along = partial(
                roots, observation, targets=targets, sampled=sampled, generator=generator
            )
            outputs, parts = network.slopes_in_parts(inputs, along, apart=apart)
            misfit += float(observation.misfit(outputs.cpu().double(), targets))
            if not math.isfinite(misfit):
                raise InputError(f"The loss is NaN or infinite on some rows; {NOT_FINITE}")
            found.add(parts)
        return Approximation(self, found, misfit, network.by_layer(network.flat().square()))

    def spent(self, found: "Approximation", setting: Setting) -> list[Tensor]:
        """For each head, (C,) the effective parameters of each unit, judged by some rows."""
        observation, heads = self.observation, self.observation.heads
        if not self.learns_scales:
            return []
        if directions_for(observation):
            share = (
                found.evaluate(setting, gradient=True)[1].sum()
                / observation.rank
                / len(self.batches)
            )
            return [share * head.counts for head in heads]
        spread, sums, rows = found.curvature.posterior(setting.ratios), [], 0
        for inputs, targets in self.chunks(observation.size, jacobians=True):
            some = slice(_SPENT_ROWS)
            covariances = spread.covariances(self.network.slopes(inputs[some], unit_vectors)[1])
            each = observation.apart(covariances.diagonal(dim1=1, dim2=2).cpu())
            known = (
                h.known(y.cpu())
                for h, y in zip(heads, observation.paired(targets[some]), strict=True)
            )
            sums.append(
                [(h.cells(v) * k).sum((0, 1)) for h, v, k in zip(heads, each, known, strict=True)]
            )
            if (rows := rows + len(covariances)) >= _SPENT_ROWS:
                break
        totals = (sum(each) * len(self.batches) / rows for each in zip(*sums, strict=True))
        return [each / noises.variances_of(h, 1.0) for h, each in zip(heads, totals, strict=True)]

    def rescale(self, spent: list[Tensor], most: float = math.inf) -> None:
        """Give each output its own noise, allowing for any parameters that are `spent` on it."""
        observation, heads = self.observation, self.observation.heads
        if not self.learns_scales:
            return
        misfits = [torch.zeros(head.width, dtype=torch.float64) for head in heads]
        spent = spent or [0 * each for each in misfits]
        for inputs, targets in self.chunks():
            with torch.no_grad():
                outputs = observation.apart(self.network.outputs(inputs).cpu().double())
            for total, head, f, y in zip(
                misfits, heads, outputs, observation.paired(targets), strict=True
            ):
                total += head.misfits(f, y).sum((0, 1))
        self.observation = noises.rescaled(observation, misfits, spent, most)


@dataclass(frozen=True, eq=False)
class Approximation:
    """All that the evidence needs of the weights. `norms` are each layer's sum of squares."""

    problem: Problem
    curvature: Curvature
    misfit: float
    norms: Vector

    def evaluate(self, setting: Setting, *, gradient: bool = False) -> tuple[float, Vector]:
        """The log evidence and, with `gradient`, each layer's effective number of parameters."""
        volume, effective = self.curvature.log_determinant(setting.ratios, gradient=gradient)
        normaliser = self.problem.observation.count * math.log(2 * math.pi * setting.noise)
        penalty = (
            setting.precisions @ self.norms
            + volume
            + normaliser
            + self.problem.observation.log_scale
        )
        return float(-self.misfit / setting.noise - penalty / 2), effective

    def _objective(self, logs: Vector) -> Evaluation:
        setting = Setting.from_logs(logs)
        value, effective = self.evaluate(setting, gradient=True)
        pulls = np.append(setting.precisions * self.norms, 2 * self.misfit / setting.noise)
        slope = np.append(effective, effective.sum() - self.problem.observation.count)
        slope += np.append(-pulls[:-1], pulls[-1])

        def guess() -> Vector:
            # The log determinant's second derivative is between 0 and the effective parameters.
            of_ratios = np.hstack([np.eye(len(effective)), np.ones((len(effective), 1))])
            return np.asarray(np.diag(pulls) + 0.4 * of_ratios.T * effective @ of_ratios) / 2

        return Evaluation(value, slope / 2, guess)

    def best_setting(self, start: Setting | None = None, *, gain: float = 1e-5) -> Setting:
        """The evidence is concave in the logarithms, so this is its only maximum."""
        problem, held = self.problem, self.problem.held.logs
        if not np.isnan(held).any():
            return problem.held
        floor, sizes = noises.FLOOR * problem.observation.variance, problem.network.layers
        if start is None:
            weights = np.array([layer.size for layer in sizes]) / (self.norms + 1e-12)
            noise = 2 * self.misfit / max(problem.observation.count, 1)
            start = Setting(weights / 4, max(noise, floor))
        low, high = (
            np.where(np.isnan(held), Setting(np.full(len(sizes), end), noise).logs, held)
            for end, noise in zip(_PRECISIONS, (floor, 1e300), strict=True)
        )
        found = maximise(self._objective, start.logs, (low, high), gain=gain, most=100)
        return problem.filled(Setting.from_logs(found.point))

    def evidence(self, setting: Setting) -> Evidence:
        try:
            value = self.evaluate(setting)[0]
        except NumericalError:
            raise InputError(
                "The curvature swamps the prior in rounding; raise prior_precision or "
                "noise_variance, or standardise the data."
            ) from None
        method = f"{LAPLACE} {self.problem.kind}" + " last layer" * self.problem.last
        return self.problem.observation.labelled(Evidence(estimate=value, method=method))
