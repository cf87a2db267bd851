"""Priors on a layer's weights, all of one variance (Fortuin et al. 2022)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError
from occamgp.nets.layers import Layer

GAUSSIAN, LAPLACE, STUDENT_T, CORRELATED = KINDS = "gaussian", "laplace", "student_t", "correlated"
LogDensity = Callable[[Tensor], Tensor]  # from weights (chains, size) to (chains,)

_CORNER = 8.0
_MOST_PIXELS = 1024  # of a filter
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


@dataclass(frozen=True)
class Prior:
    """About zero, with the standard deviation `std` whatever its kind.

    Args:
        kind: "gaussian", "laplace", "student_t" or "correlated". In the last, a convolution's
            filters are Gaussian with the correlation exp(-distance / lengthscale) between pixels.
        std: By default sqrt(2 / inputs), with the inputs of one of the layer's units.
        degrees_of_freedom: The Student-t's; above 2.
        lengthscale: In pixels.
    """

    kind: str = GAUSSIAN
    _: KW_ONLY
    std: float | None = None
    degrees_of_freedom: float = 3.0
    lengthscale: float = 1.0

    def __post_init__(self) -> None:
        checks.one_of("prior", self.kind, KINDS)
        if self.std is not None:
            checks.positive("std", self.std, "of a weight")
        if checks.positive("lengthscale", self.lengthscale, "of pixels") > 1e4:
            raise InputError(f"lengthscale may be at most 10,000 pixels; got {self.lengthscale}.")
        if checks.positive("degrees_of_freedom", self.degrees_of_freedom, "above 2") <= 2:
            raise InputError(
                "degrees_of_freedom must be above 2, or there is no variance to match."
            )
        for option, kind in (("degrees_of_freedom", STUDENT_T), ("lengthscale", CORRELATED)):
            if self.kind != kind and getattr(self, option) != getattr(Prior, option):
                raise InputError(f"{option} is for the kind {kind!r}; name that, or leave it out.")


Priors = str | Prior | Mapping[str, str | Prior]


def filter_shape(module: nn.Module, name: str) -> tuple[int, ...]:
    """Of this parameter's filters; () if it has none with several pixels."""
    if not isinstance(module, _CONVOLUTIONS) or name.rpartition(".")[2] != "weight":
        return ()
    return tuple(module.kernel_size) if 1 < math.prod(module.kernel_size) <= _MOST_PIXELS else ()


def _correlated(shape: tuple[int, ...], std: float, lengthscale: float) -> LogDensity:
    pixels = torch.cartesian_prod(*(torch.arange(n).double() for n in shape)).view(-1, len(shape))
    distances = (pixels[:, None] - pixels).norm(dim=2)
    factor = std * torch.linalg.cholesky(torch.exp(-distances / lengthscale))
    whitener = torch.linalg.inv(factor).T
    constant = float(factor.diagonal().log().mean()) + math.log(2 * math.pi) / 2

    def density(w: Tensor) -> Tensor:
        whitened: Tensor = w.reshape(len(w), -1, len(pixels)) @ whitener.to(w)
        return -whitened.square().sum(dim=(1, 2)) / 2 - constant * w.shape[1]

    return density


def log_density(prior: Prior, filters: tuple[int, ...]) -> LogDensity:
    """Of a prior whose `std` is set. Without `filters`, a correlated one is Gaussian."""
    assert prior.std is not None
    std, nu = float(prior.std), float(prior.degrees_of_freedom)
    if prior.kind == CORRELATED and filters:
        return _correlated(filters, std, prior.lengthscale)
    if prior.kind == LAPLACE:
        scale = std / 2**0.5
        return lambda w: -w.abs().sum(dim=1) / scale - math.log(2 * scale) * w.shape[1]
    if prior.kind == STUDENT_T:
        squared = std**2 * (nu - 2)
        each = math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(math.pi * squared) / 2
        return lambda w: each * w.shape[1] - (nu + 1) / 2 * (w * w / squared).log1p().sum(dim=1)
    constant = math.log(2 * math.pi * std**2) / 2
    return lambda w: -(w * w).sum(dim=1) / (2 * std**2) - constant * w.shape[1]


def sharpness(prior: Prior, temperatures: Tensor) -> Tensor:
    """The greatest curvature, which a look at one point would miss. Laplace's corner counts."""
    assert prior.std is not None
    if prior.kind == LAPLACE:
        return _CORNER / (prior.std**2 * temperatures)
    nu = prior.degrees_of_freedom
    peak = (nu + 1) / (nu - 2) if prior.kind == STUDENT_T else 1.0
    return torch.full_like(temperatures, peak / prior.std**2)


def _usual_std(module: nn.Module, parameter: Tensor) -> float:
    """He's, which a bias shares with its weights. It is 1 for embeddings and normalisation."""
    if isinstance(module, _CONVOLUTIONS):
        return math.sqrt(2 * module.groups / (module.in_channels * math.prod(module.kernel_size)))
    matrices = [each for each in (parameter, *module.parameters(recurse=False)) if each.ndim > 1]
    if not matrices or isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
        return 1.0
    return math.sqrt(2 / matrices[0][0].numel())


def _as_prior(given: Any) -> Prior:
    return given if isinstance(given, Prior) else Prior(given)


def densities(
    given: Priors, model: nn.Module, layers: list[Layer]
) -> list[tuple[Prior, LogDensity]]:
    """For each parameter of each layer, in order: its prior, with `std` set, and density."""
    by_name = {layer.name: layer for layer in layers}
    if isinstance(given, Mapping):
        asked = [([checks.one_of("layer", n, by_name)], _as_prior(p)) for n, p in given.items()]
    else:
        asked = [(list(by_name), _as_prior(given))]
    for names, prior in asked:
        shapes = (filter_shape(by_name[n].module, p) for n in names for p in by_name[n].parameters)
        if prior.kind == CORRELATED and not any(shapes):
            raise InputError(
                f"A correlated prior needs a convolution with filters of 2 to {_MOST_PIXELS:,} "
                f"pixels, and there is none among the layers {names}; choose another prior."
            )
    chosen, found = {name: prior for names, prior in asked for name in names}, []
    for layer in layers:
        prior = chosen.get(layer.name, Prior())
        for name in layer.parameters:
            own = replace(
                prior, std=prior.std or _usual_std(layer.module, model.get_parameter(name))
            )
            found.append((own, log_density(own, filter_shape(layer.module, name))))
    return found
