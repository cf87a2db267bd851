"""A fitted regression model as one value, and its layout in a model file (docs/reference.md)."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from occamgp import evidence
from occamgp.gp.posterior import BY_KIND, Posterior
from occamgp.kernels import Kernel
from occamgp.storage import container, kernels


@dataclass(frozen=True, kw_only=True)
class Account:
    """How a fit went, for its summary.

    Attributes:
        tried: (kernel name, estimated evidence) of each candidate that was trained.
        jitter: Relative to the diagonal of the inducing points' covariance.
    """

    stop_reason: str
    tolerance: float
    path: str
    distinct_rows: int
    inducing: int
    neighbours: int
    cg_steps: int
    jitter: float
    noise_floor: float
    tried: list[tuple[str, float]]
    warnings: list[str]


@dataclass(frozen=True, kw_only=True, eq=False)
class Regression:
    """Everything that prediction and the summary need, in the user's units."""

    kernel: Kernel
    noise_variance: float
    mean: float
    posterior: Posterior
    evidence: evidence.Evidence
    account: Account
    feature_names: list[str] | None
    target_name: str


@torch.no_grad()
def _fingerprint(kernel: Kernel, inputs: Tensor) -> Tensor:
    """A few covariances, by which to notice that a user's kernel class has changed."""
    return kernel.forward(inputs[:8], inputs[:8]).double()


def _prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def save(path: Path, model: Regression, options: dict[str, Any]) -> None:
    """`options` are the estimator's own arguments."""
    parts = {field.name: getattr(model.posterior, field.name) for field in fields(model.posterior)}
    arrays = {name: part for name, part in parts.items() if isinstance(part, Tensor)}
    tensors = _prefixed("posterior", arrays) | _prefixed("kernel", model.kernel.state_dict())
    tensors["fingerprint"] = _fingerprint(model.kernel, model.posterior.inputs)
    if isinstance(start := options["kernel"], Kernel):
        options = options | {"kernel": kernels.describe(start)}
        tensors |= _prefixed("start", start.state_dict())
    description = {
        "model": "GPRegressor",
        "options": options,
        "kernel": kernels.describe(model.kernel),
        "noise_variance": model.noise_variance,
        "mean": model.mean,
        "posterior_kind": model.posterior.kind,
        "posterior": {name: part for name, part in parts.items() if name not in arrays},
        "evidence": evidence.as_json(model.evidence),
        "account": asdict(model.account),
        "feature_names": model.feature_names,
        "target_name": model.target_name,
    }
    container.write(path, description, tensors)


def load(path: Path, template: Kernel | None) -> tuple[Regression, dict[str, Any]]:
    """The model, on the CPU, and the estimator's arguments."""
    stored, tensors = container.read(path)
    try:
        kernel = kernels.restore(stored["kernel"], _under("kernel", tensors), template)
        posterior = BY_KIND[stored["posterior_kind"]](
            **stored["posterior"], **_under("posterior", tensors)
        )
        posterior.check_shapes()
        options = stored["options"]
        if isinstance(start := options["kernel"], dict):
            options["kernel"] = kernels.restore(start, _under("start", tensors), template)
        model = Regression(
            kernel=kernel,
            noise_variance=stored["noise_variance"],
            mean=stored["mean"],
            posterior=posterior,
            evidence=evidence.from_json(stored["evidence"]),
            account=Account(**stored["account"]),
            feature_names=stored["feature_names"],
            target_name=stored["target_name"],
        )
        expected = tensors["fingerprint"]
    except (KeyError, TypeError, IndexError):
        raise container.damaged(path) from None
    rounding = 1e-10 * float(expected.abs().max())
    if not torch.allclose(_fingerprint(kernel, posterior.inputs), expected, 1e-10, rounding):
        raise kernels.mismatch()
    return model, options
