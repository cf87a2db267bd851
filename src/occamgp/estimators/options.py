"""Checks on the options that the estimators and `log_evidence` share."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from occamgp import checks
from occamgp.errors import InputError
from occamgp.inference.methods import AUTO, METHODS
from occamgp.kernels import Kernel, text
from occamgp.kernels.stationary import BY_NAME
from occamgp.likelihoods import Likelihood, named
from occamgp.policy import Policy
from occamgp.runtime.budget import Budget, Progress
from occamgp.runtime.run import Run
from occamgp.tables.layout import CATEGORY, UNUSED, Layout
from occamgp.tables.table import Hints, Table

# The first gets the most starts, and its optimum seeds the others.
_AUTO_KERNELS = ("matern32", "matern12", "matern52", "se")


def candidate_kernels(kernel: Any, layout: Layout) -> tuple[list[Kernel], bool]:
    """The kernels to choose among, and whether a fit may adapt them to the inputs."""
    if isinstance(kernel, Kernel):
        return [kernel], False
    if not isinstance(kernel, str):
        raise InputError(
            f"kernel must be 'auto', a name such as 'se', or a Kernel; got {kernel!r}."
        )
    if (name := kernel.strip().lower()) in ("auto", *BY_NAME):
        return [BY_NAME[each]() for each in (_AUTO_KERNELS if name == "auto" else [name])], True
    names, kinds = (
        Table(source="The table of inputs", names=layout.names, columns=[]),
        [c.kind for c in layout.columns],
    )
    inputs = text.Inputs(
        find=lambda name: names.find(name, Hints(), "Correct it in the kernel."),
        usable=[i for i, kind in enumerate(kinds) if kind != UNUSED],
        numeric=[i for i, kind in enumerate(kinds) if kind not in (UNUSED, CATEGORY)],
    )
    return [text.parse(kernel, inputs)], False


def likelihood_from(given: Any, names: Collection[str]) -> Likelihood | None:
    """The user's own, or a built-in one of these `names`. None stands for "auto"."""
    if isinstance(given, Likelihood):
        if type(given).log_prob is Likelihood.log_prob:
            raise InputError(f"{type(given).__name__} must define log_prob(y, f).")
        if "_parameters" not in vars(given):
            raise InputError(f"{type(given).__name__}.__init__ must first call super().__init__().")
        return given
    if isinstance(given, type) and issubclass(given, Likelihood):
        raise InputError(f"likelihood takes an object, not its class; give {given.__name__}().")
    if not isinstance(given, str):
        raise InputError(
            f"likelihood must be one of {', '.join(map(repr, names))}, or of a subclass of "
            f"occamgp.likelihoods.Likelihood; got {type(given).__name__}."
        )
    name = checks.one_of("likelihood", given, names)
    return None if name == AUTO else named.BY_NAME[name]()


def switch_or_auto(name: str, given: Any) -> bool | None:
    """None stands for "auto"."""
    if isinstance(given, str) and given == AUTO:
        return None
    if isinstance(given, str):
        raise InputError(f"{name} must be True, False or 'auto'; got {given!r}.")
    return checks.switch(name, given)


def method_from(given: Any) -> str:
    return checks.one_of("method", given, [AUTO, *METHODS])


def run_from(
    tolerance: Any,
    time_limit: Any,
    random_state: Any,
    policy: Policy,
    device: torch.device,
    listener: Callable[[Progress], None] | None = None,
) -> Run:
    seconds = (
        None if time_limit is None else checks.positive("time_limit", time_limit, "of seconds")
    )
    return Run(
        budget=Budget(seconds, listener, effort=policy.effort),
        policy=policy,
        tolerance=checks.positive("tolerance", tolerance, "of nats per row"),
        seed=checks.seed_from(random_state),
        device=device,
    )


def device_for(device: Any, inputs: Any) -> torch.device:
    """ "auto" is the CPU, unless the inputs are already on a GPU."""
    if isinstance(device, str) and device == "auto":
        on_gpu = isinstance(inputs, torch.Tensor) and inputs.is_cuda
        return inputs.device if on_gpu else torch.device("cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise InputError(f"Unknown device {device!r}; choose from 'auto', 'cpu', 'cuda'.")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(f"PyTorch finds no GPU for device {device!r}; use device 'cpu'.")
    return chosen
