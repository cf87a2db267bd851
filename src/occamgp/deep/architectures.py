"""The stacks that the estimators use, and the choice of their depth by the bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from occamgp.deep.convolutional import ConvGPLayer, PatchSum, grid_of
from occamgp.deep.global_layers import GlobalGPLayer
from occamgp.deep.layers import GPLayer
from occamgp.deep.stack import Stack
from occamgp.deep.training import Course, StackTraining
from occamgp.evidence import Evidence
from occamgp.runtime.budget import BOUNDED_EFFORT, INTERRUPTED, TIME_LIMIT, Budget

_WIDEST, _MOST_PATCHES = 30, 900
_MAPS, _HIDDEN_PATCH, _HIDDEN_POINTS, _HALVED_FROM = 10, 5, 64, 20
DEEPEST_TRIED, _STANDARD_ERRORS = 4, 3


class _Rescaled(nn.Module):
    """So that images of bytes can be held as such."""

    def __init__(self, centre: float, scale: float) -> None:
        super().__init__()
        self._centre, self._scale = centre, scale

    def forward(self, x: Tensor) -> Tensor:
        return (x - self._centre) / self._scale


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that a stack is built from. `classes` is 0 for regression.

    Attributes:
        shape: Of one input: its columns, or an image's channels, height and width.
        pixels: For images, the value that stands for 0, and the unit.
        stride: The last layer's; 0 for the shortest that leaves at most 900 patches.
    """

    shape: tuple[int, ...]
    classes: int
    layers: int
    inducing_points: int
    global_inducing: bool = False
    kernel: str = "se"
    patch_size: int = 0
    stride: int = 0
    pixels: tuple[float, float] = (0.0, 1.0)

    @property
    def outputs(self) -> int:
        return self.classes if self.classes > 2 else 1

    @property
    def width(self) -> int:
        """Of a hidden layer."""
        return min(self.shape[0], _WIDEST) if len(self.shape) == 1 else _MAPS

    @property
    def deepest(self) -> float:
        """Each convolution makes the images smaller."""
        return math.inf if len(self.shape) == 1 else len(self._sizes())

    def _sizes(self) -> list[tuple[int, ...]]:
        sizes = [self.shape[1:]]
        while min(sizes[-1]) > _HIDDEN_PATCH:
            sizes.append(grid_of(sizes[-1], _HIDDEN_PATCH, _hidden_stride(sizes[-1])))
        return sizes

    def _of_tables(self) -> list[nn.Module]:
        kind = GlobalGPLayer if self.global_inducing else GPLayer
        widths = [self.shape[0], *[self.width] * (self.layers - 1), self.outputs]
        return [kind(*pair, inducing_points=self.inducing_points) for pair in pairwise(widths)]

    def _of_images(self) -> list[nn.Module]:
        layers: list[nn.Module] = [_Rescaled(*self.pixels)]
        channels, (*hidden, size) = self.shape[0], self._sizes()[: self.layers]
        for each in hidden:
            window = {"patch_size": _HIDDEN_PATCH, "stride": _hidden_stride(each)}
            layers.append(ConvGPLayer(channels, _MAPS, **window, inducing_points=_HIDDEN_POINTS))
            channels = _MAPS
        stride = self.stride or 1
        while not self.stride and math.prod(grid_of(size, self.patch_size, stride)) > _MOST_PATCHES:
            stride += 1
        last = PatchSum(
            (channels, size[0], size[1]),
            self.outputs,
            kernel=self.kernel,
            patch_size=self.patch_size,
            stride=stride,
            inducing_points=self.inducing_points,
        )
        return [*layers, last]

    def built(self) -> Stack:
        likelihood = {0: "gaussian", 2: "bernoulli"}.get(self.classes, "softmax")
        layers = self._of_tables() if len(self.shape) == 1 else self._of_images()
        return Stack(*layers, likelihood=likelihood)


def _hidden_stride(size: tuple[int, ...]) -> int:
    return 2 if min(size) >= _HALVED_FROM else 1


@dataclass(frozen=True, eq=False)
class TrainedStack:
    architecture: Architecture
    stack: Stack
    evidence: Evidence
    course: Course


def _hyperparameters(stack: Stack) -> int:
    chosen = ("log_lengthscale", "log_amplitudes")
    return sum(each.numel() for name, each in stack.named_parameters() if name.endswith(chosen))


def _is_better(deeper: TrainedStack, other: TrainedStack) -> bool:
    """By more than sampling explains, and a nat for each hyperparameter that it adds."""
    error = math.hypot(deeper.evidence.elbo_stderr, other.evidence.elbo_stderr)
    added = max(0, _hyperparameters(deeper.stack) - _hyperparameters(other.stack))
    return deeper.evidence.elbo - other.evidence.elbo > _STANDARD_ERRORS * error + added


def best_depth(
    architecture: Architecture,
    depths: range,
    training: Callable[[Stack, Budget], StackTraining],
    budget: Budget,
    device: torch.device,
) -> tuple[TrainedStack, dict[int, Evidence], KeyboardInterrupt | None]:
    """Deepen while the bound rises. Returns the best, each depth's bound, and any Ctrl-C."""
    best, tried, interrupt = None, {}, None
    for depth in depths:
        # Each depth but the last leaves time for the next, which is dearer.
        own = budget.share(1 if depth == depths[-1] else 3 if depth == 1 else 2)
        stack = (shaped := replace(architecture, layers=depth)).built().to(device)
        try:
            with stack.working():
                run = training(stack, own)
                interrupt = run.optimise(f"training {depth} layer{'s' * (depth > 1)}")
                found = TrainedStack(shaped, stack, *run.outcome())
        except KeyboardInterrupt as error:
            if best is None:
                raise
            interrupt = error
            break
        tried[depth] = found.evidence
        if best is not None and not _is_better(found, best):
            reason = found.course.stop_reason
            if reason in (TIME_LIMIT, BOUNDED_EFFORT):  # so it had no fair trial
                best = replace(best, course=replace(best.course, stop_reason=reason))
            break
        best = found
        if interrupt is not None:
            break
    assert best is not None
    if interrupt is not None:
        best = replace(best, course=replace(best.course, stop_reason=INTERRUPTED))
    return best, tried, interrupt
