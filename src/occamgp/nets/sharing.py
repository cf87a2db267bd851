"""Weight sharing that is learned from a family of tasks (Zhou, Knowles and Finn 2021)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError
from occamgp.nets.batches import Batches, Pair
from occamgp.nets.calling import (
    Snapshot,
    arguments_for,
    checked,
    gradients_on,
    picked,
    placed,
    seeded,
)
from occamgp.nets.descent import DivergedError, descend, optimiser_from
from occamgp.nets.multitask import observed
from occamgp.nets.network import Network
from occamgp.nets.rows import flat
from occamgp.parameters import trainable

_TASKS_PER_STEP, _INNER_STEPS, _INNER_RATE = 8, 3, 0.1


class SharedLinear(nn.Module):
    """A linear layer without a bias, whose weight is a sum of a few patterns.

    Attributes:
        patterns: (size, out_features, in_features), which all tasks share.
        coefficients: (size,), which each task has for itself.
    """

    def __init__(self, in_features: int, out_features: int, size: int) -> None:
        super().__init__()
        named = {"size": size, "out_features": out_features, "in_features": in_features}
        shape = [checks.count(name, value, least=1) for name, value in named.items()]
        self.patterns = nn.Parameter(0.3 * torch.randn(shape) / math.sqrt(in_features * size))
        self.coefficients = nn.Parameter(torch.ones(size))

    @property
    def weight(self) -> Tensor:
        """(out_features, in_features)."""
        return torch.einsum("k,koi->oi", self.coefficients, self.patterns)

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weight)

    def extra_repr(self) -> str:
        size, made, given = self.patterns.shape
        return f"in_features={given}, out_features={made}, size={size}"


def _checked_tasks(tasks: Iterable[Pair]) -> tuple[list[Pair], Batches]:
    listed = list(tasks) if isinstance(tasks, Iterable) else []
    if len(listed) < 2:
        raise InputError("tasks must be a list of pairs (inputs, targets); give many, not one.")
    batches = Batches(listed)
    if min(len(targets) for _, targets in listed) < 2:
        raise InputError("Each task needs two rows or more, to adapt on some and score the rest.")
    return listed, batches


def learn_sharing(
    model: nn.Module,
    tasks: Iterable[Pair],
    *,
    likelihood: str = "auto",
    steps: int = 500,
    learning_rate: float = 0.01,
    random_state: int | None = None,
) -> list[float]:
    """Train `model` in place, so that a few steps on its `SharedLinear` coefficients fit any task.

    Each task is a pair (inputs, targets). Half its rows adapt the coefficients, and the loss on
    the others trains all the weights. The patterns end frozen. Returns that loss at each step.
    """
    model = checked(model)
    shared = {n: m for n, m in model.named_modules() if type(m) is SharedLinear}
    if not shared:
        raise InputError("The model has no SharedLinear layer; put one in place of an nn.Linear.")
    steps = checks.count("steps", steps, least=1)
    listed, batches = _checked_tasks(tasks)
    for layer in shared.values():
        layer.patterns.requires_grad_(True)
    network = Network(model, batches.first)
    observation = observed(likelihood, network.example, batches)
    own = {f"{n}.coefficients".lstrip("."): layer.coefficients for n, layer in shared.items()}
    log_rates = nn.Parameter(network.like.new_full((len(own),), math.log(_INNER_RATE)))
    optimiser = optimiser_from(learning_rate, [*trainable(model), log_rates])
    scale = observation.size * observation.variance if observation.has_noise else 1.0

    def loss(coefficients: dict[str, Tensor], task: Pair, rows: Tensor) -> Tensor:
        inputs = placed(task[0][rows], network.like)
        given = arguments_for(model, inputs)
        outputs = flat(
            picked(
                model, torch.func.functional_call(model, coefficients, *given, tie_weights=False)
            )
        )
        return observation.misfit(outputs, task[1][rows]) / (len(rows) * scale)

    def after_adapting(task: Pair) -> Tensor:
        (seen, scored), now = torch.randperm(len(task[1])).chunk(2), dict[str, Tensor](own)
        for _ in range(_INNER_STEPS):
            slopes = torch.autograd.grad(loss(now, task, seen), [*now.values()], create_graph=True)
            moves = zip(now, slopes, log_rates.exp(), strict=True)
            now = {name: now[name] - length * slope for name, slope, length in moves}
        return loss(now, task, scored)

    def of_some_tasks() -> Tensor:
        chosen = torch.randperm(len(listed))[:_TASKS_PER_STEP].tolist()
        return torch.stack([after_adapting(listed[i]) for i in chosen]).mean()

    start, values = Snapshot(model), (of_some_tasks() for _ in range(steps))
    try:
        with seeded(random_state), gradients_on():
            losses = [float(v) for v in descend(optimiser, values, falls_over=steps, longest=1.0)]
    except DivergedError:
        start.restore()
        raise
    finally:
        optimiser.zero_grad()
    for layer in shared.values():
        layer.patterns.requires_grad_(False)
    return losses
