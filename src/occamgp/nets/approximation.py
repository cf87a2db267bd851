"""Laplace's approximation to a network's evidence (MacKay 1992; Immer et al. 2021)."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from occamgp import checks
from occamgp.errors import InputError, NumericalError, warn
from occamgp.evidence import LAPLACE, Evidence
from occamgp.nets import forms
from occamgp.nets.batches import Batches
from occamgp.nets.curvature import NOT_FINITE, Curvature
from occamgp.nets.forms import DIAG, FULL, KRON
from occamgp.nets.network import Network, Views
from occamgp.nets.observation import Observation
from occamgp.numerics.optimise import Evaluation, maximise
from occamgp.parameters import Vector

_PRECISIONS = 1e-12, 1e12
_NOISE_FLOOR = 1e-6  # of the targets' variance
_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
)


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
        likelihood: str,
        curvature_kind: str = KRON,
        layers: str = "all",
        prior_precision: Any = None,
        noise_variance: float | None = None,
        views: Views | None = None,
    ) -> None:
        kind = checks.one_of("curvature", curvature_kind, (KRON, FULL, DIAG, "auto"))
        self.last = checks.one_of("layers", layers, ("all", "last")) == "last"
        self.batches = batches
        self.network = Network(model, batches.first, last=self.last, views=views)
        self.observation = Observation.of(likelihood, self.network.example, batches.targets)
        self.names = [layer.name for layer in self.network.layers]
        noise = math.nan if self.observation.has_noise else 1.0
        if noise_variance is not None:
            if not self.observation.has_noise:
                raise InputError("A softmax has no noise; leave noise_variance out.")
            noise = checks.positive("noise_variance", noise_variance, "in y's units squared")
        self.held = Setting(_given_precisions(prior_precision, self.names), noise)
        rank = len(batches) * self.observation.rank
        self.kind = forms.affordable(self.network.layers, rank) if kind == "auto" else kind
        forms.check_fits(self.kind, self.network.layers, rank, self.network.like.device)

    def notices(self) -> list[str]:
        found, modules = [], self.network.snapshot.model.modules()
        others = [layer for layer in self.network.layers if not layer.factored]
        if others and self.kind == KRON:
            shown = ", ".join(
                f"{each.name!r} ({type(each.module).__name__})" for each in others[:4]
            )
            more = f" and {len(others) - 4} more" * (len(others) > 4)
            found.append(f"With no Kronecker form, these have a diagonal curvature: {shown}{more}.")
        free = np.isnan(self.held.precisions).any() and not self.last
        if free and any(isinstance(module, _NORMS) for module in modules):
            found.append(
                "Normalisation layers make the scale of the weights before them arbitrary, so "
                "their priors and the evidence mean little; leave them out, or use layers='last'."
            )
        if self.last and not self.network.ends_in(self.network.layers[0], self.batches.first):
            found.append(f"The last trainable nn.Linear, {self.names[0]!r}, is not the output.")
        return found

    def warn(self) -> None:
        warn(*self.notices())

    def frozen(self) -> "Problem":
        """A copy that keeps the present snapshot, whatever is trained later."""
        kept = copy.copy(self)
        kept.network = copy.copy(self.network)
        kept.network.snapshot = copy.copy(self.network.snapshot)
        return kept

    def filled(self, setting: Setting) -> Setting:
        """With the held values in place."""
        held = self.held
        precisions = np.where(np.isnan(held.precisions), setting.precisions, held.precisions)
        return Setting(precisions, setting.noise if math.isnan(held.noise) else held.noise)

    def approximation(self) -> "Approximation":
        """One pass over the data, at the network's snapshot."""
        sizes = len(self.batches), self.observation.rank, self.network.copies
        found, misfit = forms.empty(self.kind, self.network.layers, *sizes), 0.0
        whole, network = found.needs_jacobians, self.network
        apart = not whole and network.copies * max(each.positions for each in network.layers) > 1
        size = network.chunk(network.copies if apart else self.observation.rank, jacobians=whole)
        for inputs, targets in self.batches.chunks(size):
            outputs, parts = network.slopes_in_parts(inputs, self.observation.roots, apart=apart)
            misfit += float(self.observation.misfit(outputs.cpu().double(), targets))
            if not math.isfinite(misfit):
                raise InputError(f"The loss is NaN or infinite on some rows; {NOT_FINITE}")
            found.add(parts)
        return Approximation(self, found, misfit, np.array(self.network.squared_norms()))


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
        penalty = setting.precisions @ self.norms + volume + normaliser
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
        floor, sizes = _NOISE_FLOOR * problem.observation.variance, problem.network.layers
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
