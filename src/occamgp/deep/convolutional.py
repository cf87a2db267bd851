"""GPs of an image's patches.

Van der Wilk, Rasmussen and Hensman (2017); Blomqvist, Kaski and Heinonen (2019); and for the
translation-insensitive kernel, TICK, Dutordoir, van der Wilk, Artemev and Hensman (2020).
"""

import math

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.deep.base import Cost, Marginals, StochasticLayer, whole
from occamgp.deep.conditional import chosen_rows, projected
from occamgp.deep.draws import Draws
from occamgp.deep.layers import GPLayer
from occamgp.deep.posteriors import LearnedPosterior, NaturalPosterior, zeros
from occamgp.errors import InputError
from occamgp.tiles.orbits import base_kernel
from occamgp.tiles.patches import own_sums, patch_sums

EQUAL, WEIGHTED, TICK = KINDS = ("equal", "weighted", "tick")
_MOST_PATCHES, _CANDIDATES = 4096, 8  # the kernel's weights are for pairs of patches
_FIRST_REACH = 0.12  # TICK's lengthscale for places, in an image's side
_FIRST_LENGTH = 0.5  # that for patches, in their usual distance
_LEAST_CONTRAST = 0.03  # of the features' length: images that differ by a shift alone have none
_GAIN = 3.0  # images are told apart by small differences, and so need a wide prior


def _window(size: tuple[int, ...], patch_size: int) -> tuple[int, int]:
    return min(size[0], patch_size), min(size[1], patch_size)


def grid_of(size: tuple[int, ...], patch_size: int, stride: int) -> tuple[int, int]:
    """How many patches fit down and across. A patch is never larger than the image."""
    high, wide = _window(size, patch_size)
    return (size[0] - high) // stride + 1, (size[1] - wide) // stride + 1


def patches_of(images: Tensor, patch_size: int, stride: int) -> Tensor:
    """(..., P, C h w) from (..., C, H, W)."""
    high, wide = _window(images.shape[-2:], patch_size)
    windows = images.unfold(-2, high, stride).unfold(-2, wide, stride)
    return windows.movedim(-5, -3).flatten(-5, -4).flatten(-3)


def _some_patches(
    images: Tensor, patch_size: int, stride: int, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """`count` random patches, and their places among an image's."""
    places = math.prod(grid_of(images.shape[-2:], patch_size, stride))
    chosen = torch.randint(places, (len(images), 1 + count // len(images)), generator=generator)
    chosen = chosen.to(images.device)
    found = [patches_of(x, patch_size, stride)[own] for x, own in zip(images, chosen, strict=True)]
    return torch.stack(found, dim=1).flatten(0, 1)[:count], chosen.T.flatten()[:count]


def _distance_between(points: Tensor) -> float:
    """The root of the mean squared distance between two of them, or 1 if they are all alike."""
    return float(2 * points.var(dim=0, correction=0).sum()) ** 0.5 or 1.0


class ConvGPLayer(StochasticLayer):
    """(n, channels, H, W) to (n, outputs, H', W'): one `GPLayer`, applied to every patch.

    Each place is drawn on its own. That is exact for a prior in which what the inducing patches
    leave unexplained is independent from place to place.
    """

    learning_rate = 0.02

    def __init__(
        self,
        channels: int,
        outputs: int,
        *,
        patch_size: int = 5,
        stride: int = 1,
        inducing_points: int = 100,
    ) -> None:
        super().__init__()
        self.input_shape, self.outputs = (whole("channels", channels), -1, -1), outputs
        self.patch_size, self.stride = whole("patch_size", patch_size), whole("stride", stride)
        self.of_patch = GPLayer(channels * patch_size**2, outputs, inducing_points=inducing_points)

    def __repr__(self) -> str:
        window = f"patch_size={self.patch_size}, stride={self.stride}"
        count = f"inducing_points={self.of_patch.inducing_points}"
        return f"ConvGPLayer({self.input_shape[0]}, {self.outputs}, {window}, {count})"

    def divergence(self) -> Tensor:
        """KL(posterior || prior), which the bound subtracts."""
        return self.of_patch.divergence()

    def checked(self, x: Tensor) -> Tensor:
        if min((x := super().checked(x)).shape[-2:]) < self.patch_size:
            raise InputError(
                f"{self!r} is given images of {tuple(x.shape[-2:])} pixels; use smaller patches."
            )
        return x

    def become_last(self) -> None:
        raise InputError("A ConvGPLayer gives images, so it cannot be last; add a PatchSum.")

    def _maps(self, x: Tensor, values: Tensor) -> Tensor:
        return torch.unflatten(values.mT, -1, grid_of(x.shape[-2:], self.patch_size, self.stride))

    def initialise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        count = max(4096, _CANDIDATES * self.of_patch.inducing_points)
        self.of_patch.initialise(
            _some_patches(x, self.patch_size, self.stride, count, generator)[0], generator
        )
        filters = self.of_patch.shortcut.T.unflatten(1, (-1, self.patch_size, self.patch_size))
        return torch.cat([torch.conv2d(part, filters, stride=self.stride) for part in x.split(64)])

    def marginals(self, x: Tensor) -> Marginals:
        found = self.of_patch.marginals(patches_of(x, self.patch_size, self.stride))
        return Marginals(self._maps(x, found.mean), self._maps(x, found.variance), found.divergence)

    def cost(self, shape: torch.Size) -> Cost:
        each = self.of_patch.cost(torch.Size(self.of_patch.input_shape))
        patches = math.prod(grid_of(shape[-2:], self.patch_size, self.stride))
        return Cost(patches * each.per_row, each.besides, patches * each.held)


class PatchSum(StochasticLayer):
    """Images `(n, *shape)` to (n, outputs): each is the weighted mean of a GP over the patches.

    Args:
        shape: Channels, height and width.
        kernel: "equal" weights, "weighted" for learned ones, or "tick", in which the GP also
            varies slowly with a patch's place.
    """

    q: LearnedPosterior | NaturalPosterior
    places: Tensor
    unit: Tensor
    learning_rate = 0.02

    def __init__(
        self,
        shape: tuple[int, int, int],
        outputs: int,
        *,
        kernel: str = TICK,
        patch_size: int = 5,
        stride: int = 1,
        inducing_points: int = 384,
    ) -> None:
        super().__init__()
        checks.one_of("kernel", kernel, KINDS)
        if not isinstance(shape, tuple | list) or len(shape) != 3:
            raise InputError(f"shape must be (channels, height, width); got {shape!r}.")
        self.input_shape = tuple(whole("Each size in shape", each) for each in shape)
        self.patch_size, self.stride = whole("patch_size", patch_size), whole("stride", stride)
        self.outputs, count = whole("outputs", outputs), whole("inducing_points", inducing_points)
        self.kind, self.grid = kernel, grid_of(shape[1:], patch_size, stride)
        if (patches := math.prod(self.grid)) > _MOST_PATCHES:
            raise InputError(
                f"These images have {patches:,} patches, and {_MOST_PATCHES:,} is the most; use a "
                "longer stride."
            )
        steps = (torch.arange(n).double().sub((n - 1) / 2) * stride for n in self.grid)
        self.register_buffer("places", torch.cartesian_prod(*steps) / max(shape[1:]))
        # Inducing patches are held in this unit, so that Adam's steps suit any scale of pixel.
        self.register_buffer("unit", zeros() + 1)
        size = shape[0] * math.prod(_window(shape[1:], patch_size))
        first = Draws(count, torch.Generator().manual_seed(0))
        self.inducing = nn.Parameter(first.for_all(self.unit, size))
        self.inducing_places = nn.Parameter(first.for_all(self.unit, 2) / 4, kernel == TICK)
        self.log_reach = nn.Parameter(zeros() + math.log(_FIRST_REACH), kernel == TICK)
        self.weights = nn.Parameter(zeros(patches) + 1, kernel != EQUAL)
        self.log_lengthscale = nn.Parameter(zeros() + math.log(size) / 2)
        self.log_amplitudes, self.q = nn.Parameter(zeros(1)), LearnedPosterior(count, outputs)

    def __repr__(self) -> str:
        window = f"patch_size={self.patch_size}, stride={self.stride}"
        rest = f"kernel={self.kind!r}, {window}, inducing_points={len(self.inducing)}"
        return f"PatchSum({self.input_shape}, {self.outputs}, {rest})"

    def divergence(self) -> Tensor:
        """KL(posterior || prior), which the bound subtracts."""
        return self.q.divergence()

    def become_last(self) -> None:
        super().become_last()
        self.q = NaturalPosterior(len(self.inducing), self.outputs).to(self.unit.device)

    def _nearness(self, a: Tensor, b: Tensor) -> Tensor:
        if self.kind != TICK:
            return a.new_ones(len(a), len(b))
        return base_kernel(a / (reach := self.log_reach.exp()), b / reach)

    def _joined(self, patches: Tensor, places: Tensor) -> Tensor:
        """Points whose `base_kernel` is the GP's."""
        scaled = patches * torch.exp(-self.log_lengthscale)
        return (
            torch.cat([scaled, places / self.log_reach.exp()], 1) if self.kind == TICK else scaled
        )

    def _projected(self, x: Tensor) -> tuple[Tensor, Tensor]:
        patches = patches_of(x.flatten(0, 1).float(), self.patch_size, self.stride)
        inducing, weights = self.inducing * self.unit, self.weights / len(self.weights)
        towards = weights[:, None] * self._nearness(self.places, self.inducing_places)
        among = torch.outer(weights, weights) * self._nearness(self.places, self.places)
        cross = patch_sums(patches, inducing, towards, self.log_lengthscale)
        prior = own_sums(patches, among, self.log_lengthscale)
        own = base_kernel(joined := self._joined(inducing, self.inducing_places), joined)
        return projected(own, cross.unflatten(0, x.shape[:2]), prior.view(x.shape[:2]))

    def marginals(self, x: Tensor) -> Marginals:
        (features, left), amplitude = self._projected(x), self.log_amplitudes.exp()
        mean, variance = self.q.moments(features)
        variance = (variance + left) * amplitude.square()
        return Marginals(mean * amplitude, variance, self.q.divergence(), features)

    def initialise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        count = len(self.inducing)
        patches, places = _some_patches(
            x, self.patch_size, self.stride, _CANDIDATES * count, generator
        )
        distance = _distance_between(patches)
        self.unit.fill_(distance / patches.shape[1] ** 0.5 * 2)
        self.log_lengthscale.fill_(math.log(_FIRST_LENGTH * distance))
        points = self._joined(patches, self.places[places])
        rows, distinct = chosen_rows(
            lambda i, j: base_kernel(points[i], points[j]), torch.ones_like(points[:, 0]), count
        )
        self.inducing.copy_(patches[rows] / self.unit)
        self.inducing[distinct:] += 0.05 * Draws(count - distinct, generator).for_all(
            x, patches.shape[1]
        )
        self.inducing_places.copy_(self.places[places[rows]])
        # Means over patches differ little between images, which the amplitude must make up for.
        features = self._projected(x[None, :64])[0][0]
        least = _LEAST_CONTRAST * float(features.square().sum(dim=1).mean().sqrt())
        self.log_amplitudes.fill_(-math.log(max(_distance_between(features), least)))
        return x.new_zeros(len(x), self.outputs)

    def aim(self, targets: Tensor, precision: float, spread: float) -> None:
        self.log_amplitudes.add_(math.log(_GAIN * spread))

    def cost(self, shape: torch.Size) -> Cost:
        (count, size), patches = self.inducing.shape, len(self.weights)
        covariances = len(self.q.natural) if isinstance(self.q, NaturalPosterior) else 1
        per_image = (
            patches * (count + patches / 2) * 3 * (size + 10) + (6 + 6 * covariances) * count**2
        )
        besides = (6 + covariances) * count**3 + 1000 * (count + patches) ** 2 + 1e8
        return Cost(per_image, besides, patches * size / 2 + 4 * count)
