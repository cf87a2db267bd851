"""The evidence of a user's network at its present weights, and predictions with uncertainty."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from occamgp import checks, evidence
from occamgp.errors import InputError
from occamgp.estimators.explaining import given_count
from occamgp.evidence import Evidence
from occamgp.fitted.scores import RowScores
from occamgp.fitted.summary import aligned, printable
from occamgp.nets import files, noises
from occamgp.nets.approximation import Approximation, Problem
from occamgp.nets.averaging import InvariantNet
from occamgp.nets.batches import Batches, Loader
from occamgp.nets.calling import Snapshot, checked, gradients_on
from occamgp.nets.left_out import left_out
from occamgp.nets.linearised import Functions, Linearised
from occamgp.nets.network import Network, Views
from occamgp.nets.rows import mapped
from occamgp.nets.spread import ByLayer, Spread
from occamgp.nets.tangent import at_linear_mode
from occamgp.storage.own_code import Templates

Precision = float | Sequence[float] | Mapping[str, float] | None
_RESCALINGS = 2
_FITTED = "evidence_", "prior_precision_", "_noise", "_summary", "_spread", "_left_out"


def _unwrapped(model: nn.Module) -> tuple[nn.Module, Views | None]:
    model = checked(model)
    return (model.model, model.views) if isinstance(model, InvariantNet) else (model, None)


def problem_for(model: nn.Module, loader: Loader, **given: Any) -> Problem:
    """For a public function to call directly, so that warnings point at its caller."""
    model, views = _unwrapped(model)
    with gradients_on():
        problem = Problem(model, Batches(loader), views=views, **given)
    problem.warn()
    return problem


class Laplace:
    """A Gaussian posterior about a copy of a network's present weights.

    Args:
        model: Maps inputs to predictions or logits, or a dict or tuple of them. It is not changed.
        loader: Gives batches of (inputs, targets), or dicts with "labels", as often as asked.
        likelihood: "gaussian", "softmax", "bernoulli", or "one_hot" for regression on the labels'
            codes; or a dict or list of them, by head. "auto" goes by the targets.
        curvature: "kron", "full" or "diag", the form of the Gauss-Newton matrix. "auto" is "full"
            for few rows, and otherwise "kron".
        layers: "all", or "last" to hold all but the last `nn.Linear` fixed.
        prior_precision: One number, a list by layer, or a dict by the layer's name.
        noise_variance: In the targets' units squared: one number, or one for each output.

    Precisions and noise that are left out maximise the evidence.

    Attributes:
        evidence_: An `Evidence` with only an `estimate`, whose error is unknown.
        prior_precision_: A dict by layer.
        noise_variance_: A number, or a tensor with one for each output; None for labels.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Loader,
        *,
        likelihood: Any = "auto",
        curvature: str = "auto",
        layers: str = "all",
        prior_precision: Precision = None,
        noise_variance: Any = None,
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

    @gradients_on()
    def _fit(self, problem: Problem) -> None:
        problem.rescale([])
        for _ in range(_RESCALINGS * problem.learns_scales):
            problem.rescale(problem.spent(found := problem.approximation(), found.best_setting()))
        found = problem.approximation()
        self._problem, self._approximation = problem, found
        found = at_linear_mode(found, list(problem.chunks(4))) if problem.is_normalised else found
        self._setting = setting = found.best_setting()
        self.evidence_ = found.evidence(setting)
        self.prior_precision_ = dict(zip(problem.names, setting.precisions.tolist(), strict=True))
        self.noise_variance_ = noises.as_shown(problem.observation, setting.noise)

    @property
    def misfit(self) -> float:
        return float(self._approximation.misfit)

    def __getstate__(self) -> dict[str, Any]:
        kept = "_problem" not in vars(self)
        return {name: value for name, value in vars(self).items() if kept or name != "_spread"}

    @cached_property
    def _predictor(self) -> Linearised:
        return Linearised(
            self._problem.network, self._problem.observation, self._problem.batches.first
        )

    @cached_property
    def _noise(self) -> float:
        return self._setting.noise

    @cached_property
    def _spread(self) -> Spread:
        return self._approximation.curvature.posterior(self._setting.ratios)

    @cached_property
    def _left_out(self) -> tuple[RowScores, list[float]]:
        with gradients_on():
            return left_out(
                self._problem, self._approximation.best_setting(self._setting, gain=0.05)
            )

    def predict(self, inputs: Any, *, return_std: bool = False, latent: bool = False) -> Any:
        """Means in the targets' shape, or the likeliest labels; for several heads, of each.

        With `return_std`, also the standard deviation of a new observation or, if `latent`, of the
        linearised network.
        """
        predictor, layout = self._predictor, self._predictor.layout
        noise = 0.0 if checks.switch("latent", latent) else self._noise
        means = layout.predictions(inputs, predictor.outputs(inputs))
        if not layout.gives_std(return_std):
            return means
        variances = self._noise * predictor.variances(inputs, self._spread)
        return means, layout.deviations(inputs, variances, noise)

    def predict_proba(self, inputs: Any) -> Any:
        """In the logits' shape: the network's own, at the temperature that suits left-out rows."""
        predictor = self._predictor
        parts = predictor.observation.apart(predictor.outputs(inputs))
        if not all(head.has_noise for head in predictor.observation.heads):
            parts = [each / t for each, t in zip(parts, self._left_out[1], strict=True)]
        return predictor.layout.probabilities(inputs, torch.cat(parts, dim=1))

    def sample_functions(self, count: int = 1, *, random_state: int | None = 0) -> Functions:
        """Draws of the linearised network: one function from inputs to outputs (count, n, ...)."""
        generator = torch.Generator().manual_seed(checks.seed_from(random_state))
        moves = self._spread.draws(checks.count("count", count, least=1), generator)
        return Functions(self._predictor, self._noise**0.5 * moves)

    def leave_one_out(self) -> RowScores:
        """About how well each row would be predicted without it, in the loader's first order.

        It returns what `GPRegressor.leave_one_out` does. Labels have only a `log_density`, and of a
        row with more than 16 targets, a random 16 are scored.
        """
        return self._left_out[0]

    def conditional_evidence(
        self, given: int | float = 0.5, *, shuffles: int = 1, random_state: int | None = 0
    ) -> Evidence:
        """The linearised network's, of the later rows `given` a number or a share of first ones.

        It is the mean over `shuffles` random orders of the rows; with 0, for the loader's first.
        """
        if "_problem" not in vars(self):
            raise InputError("A posterior from a file has no rows; fit it again on the loader.")
        problem, setting, size = self._problem, self._setting, len(self._problem.batches)
        count, generator = (
            given_count(given, size),
            np.random.default_rng(checks.seed_from(random_state)),
        )
        chunks = list(problem.chunks(4))

        def of(found: Approximation, rows: list[Any]) -> Evidence:
            return at_linear_mode(found, rows, setting).evidence(setting)

        def of_first(order: Any) -> Evidence:
            kept = torch.from_numpy(order < count).split([len(y) for _, y in chunks])
            rows = [(x[own], y[own]) for (x, y), own in zip(chunks, kept, strict=True) if own.any()]
            return of(problem.of_rows(rows).approximation(), rows)

        orders = [
            generator.permutation(size) for _ in range(checks.count("shuffles", shuffles, least=0))
        ]
        whole, parts = (
            of(self._approximation, chunks),
            list(map(of_first, orders or [np.arange(size)])),
        )
        return replace(
            whole,
            estimate=whole.estimate - float(np.mean([each.estimate for each in parts])),
            rows=whole.rows - parts[0].rows,
            targets=evidence.total([whole, *parts]).targets,
        )

    @cached_property
    def _summary(self) -> str:
        problem, found = self._problem, self.evidence_
        effective = self._approximation.evaluate(self._setting, gradient=True)[1]
        lines = [
            ("Data", f"{len(problem.batches):,} rows, {problem.observation.name} likelihood"),
            (
                "Left out",
                f"log likelihood about {self.leave_one_out().log_density.mean():.3f} a row",
            ),
            ("Evidence", f"about {found.estimate:,.2f} nats ({found.method}); not a bound"),
        ]
        for head, temperature in zip(problem.observation.heads, self._left_out[1], strict=True):
            each = ", ".join(
                f"{v**0.5:.3g}"
                for v in noises.variances_of(head, self._noise)[: 1 if head.scales is None else 8]
            )
            lines.append(
                ("Noise", f"standard deviation {each}")
                if head.has_noise
                else ("Temperature", f"{temperature:.2f}")
            )
        for number, layer in enumerate(problem.network.layers):
            words = (
                f"{printable(layer.name or 'the model')} ({type(layer.module).__name__}): prior "
                f"precision {self._setting.precisions[number]:.3g}; the data determine "
                f"{effective[number]:,.1f} of {layer.size:,} weights"
            )
            lines.append(("" if number else "Layers", words))
        return aligned([*lines, *(("Warning", notice) for notice in problem.notices())])

    def summary(self) -> str:
        """The left-out score, the evidence, each layer's prior and what to worry about."""
        return self._summary

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and their posterior, atomically, with no pickle and no rows."""
        predictor, content = (
            self._predictor,
            {name.strip("_"): getattr(self, name) for name in _FITTED},
        )
        observation, (scores, temperatures) = predictor.observation, self._left_out
        unknown = np.full(len(scores.log_density), math.nan)  # those would show the targets
        if isinstance(self._spread, ByLayer) and predictor.network.like.dtype != torch.float64:
            content["spread"] = files.moved(self._spread, torch.float32)  # in which it is used
        content |= {
            "left_out": [
                replace(scores, mean=unknown, std=unknown, residual=unknown),
                temperatures,
            ],
            "network": predictor.network.description(),
            "observation": observation.with_heads(
                [replace(h, targets=h.targets[:0]) for h in observation.heads]
            ),
            "first": mapped(predictor.first, lambda part: part[:0]),
        }
        files.write(path, Laplace.__name__, predictor.network.snapshot, content)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: nn.Module) -> "Laplace":
        """What `save` wrote. `model` is built as for the fit, and is not changed."""
        (model, views), fitted = _unwrapped(model), cls.__new__(cls)
        content = files.read(path, Laplace.__name__, snapshot := Snapshot(model), Templates())
        content["spread"] = files.moved(content["spread"], snapshot.like.device)
        vars(fitted).update({name: content[name.strip("_")] for name in _FITTED})
        network = Network.described(snapshot, views, content["network"])
        fitted._predictor = Linearised(network, content["observation"], content["first"])
        fitted.noise_variance_ = noises.as_shown(content["observation"], content["noise"])
        return fitted


def laplace_evidence(
    model: nn.Module,
    loader: Loader,
    *,
    likelihood: Any = "auto",
    curvature: str = "auto",
    layers: str = "all",
    prior_precision: Precision = None,
    noise_variance: Any = None,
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
