"""Calling a user's module without leaving a trace on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from occamgp.errors import InputError

Watcher = Callable[[Any, Any], Any]  # of a module's first argument and its output


def checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("A TorchScript module hides its layers; give the module it was made from.")
    if any(isinstance(each, nn.UninitializedParameter) for each in model.parameters()):
        raise InputError("The model has lazy layers with no weights yet; call it once on a batch.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return checked(model.module)
    inner: nn.Module = getattr(model, "_orig_mod", model)  # of torch.compile
    return inner


@contextmanager
def mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    try:
        model.train(training)
        yield
    finally:
        for module, flag in before:
            module.training = flag


@contextmanager
def gradients_on() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def placed(inputs: Tensor, like: Tensor) -> Tensor:
    """On its device and, unless they are whole numbers, in its precision."""
    inputs = inputs.clone() if inputs.is_inference() else inputs
    return inputs.to(like) if inputs.is_floating_point() else inputs.to(like.device)


def as_inputs(given: Any) -> Tensor:
    try:
        inputs = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"inputs must be a tensor; got {type(given).__name__}.") from None
    if not inputs.ndim or not len(inputs) or not inputs.isfinite().all():
        raise InputError("inputs must be one or more rows of finite numbers, with the rows first.")
    return inputs


class Snapshot:
    """A module in eval mode, with a copy of the weights and buffers that it had when taken."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.refresh()
        floats = (each for each in self.state.values() if each.is_floating_point())
        self.like = next(floats, torch.empty(0)).new_empty(0)

    def refresh(self) -> None:
        named = chain(self.model.named_parameters(), self.model.named_buffers())
        self.state = {name: value.detach().clone() for name, value in named}

    def restore(self, state: Mapping[str, Tensor] | None = None) -> None:
        """Write the snapshot's state, or an earlier one, into the module itself."""
        state = state or self.state
        for name, value in chain(self.model.named_parameters(), self.model.named_buffers()):
            value.detach().copy_(state[name])
        self.refresh()

    def __call__(
        self,
        inputs: Tensor,
        changed: Mapping[str, Tensor] | None = None,
        watchers: Mapping[nn.Module, Watcher] | None = None,
    ) -> Any:
        """A watcher that returns something replaces its module's output."""

        def hook(module: nn.Module, arguments: Any, named: Any, output: Any) -> Any:
            return (watchers or {})[module](next(chain(arguments, named.values()), None), output)

        with mode(self.model, training=False), ExitStack() as hooks:
            for module in watchers or {}:
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            state = self.state | dict(changed or {})
            # A copy, should the module work in place.
            return torch.func.functional_call(self.model, state, (inputs.clone(),))


@contextmanager
def trial(inputs: Tensor) -> Iterator[None]:
    """Says which inputs a module failed on."""
    try:
        yield
    except (RuntimeError, TypeError, IndexError) as error:
        raise InputError(
            f"The model fails on inputs of shape {tuple(inputs.shape)} and type {inputs.dtype}; "
            f"make them fit its first layer. It said: {error}"
        ) from error
