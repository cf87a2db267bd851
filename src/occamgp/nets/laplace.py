"""The evidence of a user's network at its present weights, and predictions with uncertainty."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError
from occamgp.evidence import Evidence
from occamgp.fitted.summary import aligned, printable
from occamgp.likelihoods.quadrature import hypercube
from occamgp.nets.approximation import Problem
from occamgp.nets.averaging import InvariantNet
from occamgp.nets.batches import Batches, Loader
from occamgp.nets.calling import checked, gradients_on, naming_inputs, new_inputs, placed
from occamgp.nets.curvature import Covariances
from occamgp.nets.observation import GAUSSIAN, SOFTMAX, unit_vectors
from occamgp.runtime.threads import chunks

Precision = float | Sequence[float] | Mapping[str, float] | None
_NODES, _ENTRIES = 512, 2**20


def problem_for(model: nn.Module, loader: Loader, **given: Any) -> Problem:
    """For a public function to call directly, so that warnings point at its caller."""
    model, views = checked(model), None
    if isinstance(model, InvariantNet):
        views, model = model.views, model.model
    with gradients_on():
        problem = Problem(model, Batches(loader), views=views, **given)
    problem.warn()
    return problem


class Laplace:
    """A Gaussian posterior about a copy of a network's present weights.

    Args:
        model: Maps a tensor of inputs to predictions or logits. It is left as it was.
        loader: Gives batches of (inputs, targets), as often as asked.
        likelihood: "gaussian", "softmax", or "one_hot" for regression on the labels' codes. "auto"
            takes targets of a whole-number type for the labels of a softmax.
        curvature: "kron", "full" or "diag", the form of the Gauss-Newton matrix. "auto" is "full"
            for few rows, and otherwise "kron".
        layers: "all", or "last" to hold all but the last `nn.Linear` fixed.
        prior_precision: One number, a list by layer, or a dict by the layer's name.
        noise_variance: In the targets' units squared.

    Precisions and noise that are left out maximise the evidence.

    Attributes:
        evidence_: An `Evidence` with only an `estimate`, whose error is unknown.
        prior_precision_: A dict by layer.
        noise_variance_: None for a softmax.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Loader,
        *,
        likelihood: str = "auto",
        curvature: str = "auto",
        layers: str = "all",
        prior_precision: Precision = None,
        noise_variance: float | None = None,
    ) -> None:
        problem = problem_for(
            model,
            loader,
            likelihood=likelihood,
            curvature_kind=curvature,
            layers=layers,
            prior_precision=prior_precision,
            noise_variance=noise_variance,
        )
        self._fit(problem)

    @classmethod
    def from_problem(cls, problem: Problem) -> "Laplace":
        fitted = cls.__new__(cls)
        fitted._fit(problem)
        return fitted

    def _fit(self, problem: Problem) -> None:
        self._problem, self._approximation = problem, problem.approximation()
        self._setting = setting = self._approximation.best_setting()
        self.evidence_ = self._approximation.evidence(setting)
        self.prior_precision_ = dict(zip(problem.names, setting.precisions.tolist(), strict=True))
        self.noise_variance_ = setting.noise if problem.observation.has_noise else None

    @property
    def misfit(self) -> float:
        return float(self._approximation.misfit)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_covariances"}

    @cached_property
    def _covariances(self) -> Covariances:
        return self._approximation.curvature.posterior(self._setting.ratios)

    def _chunks(self, given: Any) -> Sequence[Tensor]:
        inputs, network = new_inputs(given, self._problem.batches.first), self._problem.network
        with naming_inputs(inputs), torch.no_grad():
            network.outputs(placed(inputs[:2], network.like))
        whole = self._approximation.curvature.needs_jacobians or network.copies > 1
        return torch.split(inputs, network.chunk(self._problem.observation.width, jacobians=whole))

    def _linearised(self, inputs: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """The outputs' means (B, C) and covariances (B, C, C), chunk by chunk."""
        for chunk in self._chunks(inputs):
            means, slopes = self._problem.network.slopes(chunk, unit_vectors)
            yield means, self._setting.noise * self._covariances(slopes)

    def predict(self, inputs: Any, *, return_std: bool = False, latent: bool = False) -> Any:
        """Means in the targets' shape, or the likeliest classes.

        With `return_std`, also the standard deviation of a new observation or, if `latent`, of the
        linearised network.
        """
        observation, network = self._problem.observation, self._problem.network
        return_std = checks.switch("return_std", return_std)
        noise = 0.0 if checks.switch("latent", latent) else self._setting.noise
        observation.check_std(return_std)
        if observation.name == SOFTMAX:
            return self.predict_proba(inputs).argmax(dim=1)
        shape = (-1, *observation.targets.shape[1:])
        if not return_std:
            with torch.no_grad():
                means = torch.cat([network.outputs(chunk) for chunk in self._chunks(inputs)])
            return means.reshape(shape) if observation.name == GAUSSIAN else means.argmax(dim=1)
        parts = [(m, c.diagonal(dim1=1, dim2=2).clone()) for m, c in self._linearised(inputs)]
        means, variances = (torch.cat(each).reshape(shape) for each in zip(*parts, strict=True))
        return means, (variances.clamp(min=0) + noise).sqrt().to(means)

    def predict_proba(self, inputs: Any) -> Tensor:
        """(n, classes) the softmax, averaged over the linearised network's logits."""
        if self._problem.observation.name != SOFTMAX:
            raise InputError(f"Probabilities need likelihood={SOFTMAX!r}; use predict.")
        found, nodes = [], hypercube(_NODES, self._problem.observation.width)
        for means, covariances in self._linearised(inputs):
            values, vectors = torch.linalg.eigh(covariances)
            # The symmetric root is the one that is continuous in the inputs.
            roots = (vectors * values.clamp(min=0).sqrt()[:, None]) @ vectors.mT
            for rows in chunks(len(means), 1 + _ENTRIES // nodes.size):
                logits = means[rows, None].to(roots) + roots.new_tensor(nodes) @ roots[rows]
                found.append(logits.softmax(dim=2).mean(dim=1).to(means))
        return torch.cat(found)

    def summary(self) -> str:
        """The evidence, each layer's prior and effective parameters, and what to worry about."""
        problem, evidence = self._problem, self.evidence_
        effective = self._approximation.evaluate(self._setting, gradient=True)[1]
        lines = [
            ("Data", f"{len(problem.batches):,} rows, {problem.observation.name} likelihood"),
            ("Evidence", f"about {evidence.estimate:,.2f} nats ({evidence.method}); not a bound"),
        ]
        if self.noise_variance_ is not None:
            lines.append(("Noise", f"standard deviation {self.noise_variance_**0.5:.3g}"))
        for number, layer in enumerate(problem.network.layers):
            words = (
                f"{printable(layer.name or 'the model')} ({type(layer.module).__name__}): prior "
                f"precision {self._setting.precisions[number]:.3g}; the data determine "
                f"{effective[number]:,.1f} of {layer.size:,} weights"
            )
            lines.append(("" if number else "Layers", words))
        return aligned([*lines, *(("Warning", notice) for notice in problem.notices())])


def laplace_evidence(
    model: nn.Module,
    loader: Loader,
    *,
    likelihood: str = "auto",
    curvature: str = "auto",
    layers: str = "all",
    prior_precision: Precision = None,
    noise_variance: float | None = None,
) -> Evidence:
    """The `evidence_` of `Laplace` with these arguments."""
    problem = problem_for(
        model,
        loader,
        likelihood=likelihood,
        curvature_kind=curvature,
        layers=layers,
        prior_precision=prior_precision,
        noise_variance=noise_variance,
    )
    return Laplace.from_problem(problem).evidence_
