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


def _is_held(module: nn.Module) -> bool:
    """As the batch norm of a frozen backbone is, whose statistics training must not move."""
    own = list(module.parameters())
    return not module.training and bool(own) and not any(each.requires_grad for each in own)


@contextmanager
def mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    held = [module for module in model.modules() if training and _is_held(module)]
    try:
        model.train(training)
        for module in held:
            module.eval()
        yield
    finally:
        for module, flag in before:
            module.training = flag


@contextmanager
def gradients_on() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Torch's generators start from `seed`, and are then put back as they were."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed % 2**63)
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


def new_inputs(given: Any, first: Tensor) -> Tensor:
    """Rows like the `first` of a loader's."""
    if (inputs := as_inputs(given)).ndim != first.ndim:
        raise InputError(
            f"inputs have shape {tuple(inputs.shape)}, and a batch of the loader's had "
            f"{tuple(first.shape)}; give the rows on a first axis, even if there is one."
        )
    return inputs


def _named(module: nn.Module, **how: Any) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(**how), module.named_buffers(**how))


class Snapshot:
    """A module in eval mode, with a copy of the weights and buffers that it had when taken."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.refresh()
        # PyTorch's own handling of ties loses the weights of a module that has two names.
        first = {id(value): name for name, value in _named(model)}
        self._slots = {
            name: first[id(value)]
            for prefix, module in model.named_modules()
            for name, value in _named(module, prefix=prefix, recurse=False, remove_duplicate=False)
        }
        floats = (each for each in self.state.values() if each.is_floating_point())
        self.like = next(floats, torch.empty(0)).new_empty(0)

    def refresh(self) -> None:
        self.state = {name: value.detach().clone() for name, value in _named(self.model)}

    def is_current(self) -> bool:
        return all(torch.equal(value, self.state[name]) for name, value in _named(self.model))

    def restore(self, state: Mapping[str, Tensor] | None = None) -> None:
        """Write the snapshot's state, or an earlier one, into the module itself."""
        state = state or self.state
        for name, value in _named(self.model):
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
            for module in self.model.modules():
                # Weight norm leaves its results in plain attributes.
                plain = {k: v for k, v in vars(module).items() if isinstance(v, Tensor)}
                hooks.callback(vars(module).update, plain)
                if inputs.is_cuda and isinstance(module, nn.RNNBase):  # no gradient in eval mode
                    hooks.enter_context(torch.backends.cudnn.flags(enabled=False))
            state = self.state | dict(changed or {})
            slots = {slot: state[name] for slot, name in self._slots.items()}
            inputs = inputs.clone()  # should the module work in place
            return torch.func.functional_call(self.model, slots, (inputs,), tie_weights=False)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch has no type of error for it."""
    own = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return own or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))


@contextmanager
def naming_inputs(inputs: Tensor) -> Iterator[None]:
    """Says which inputs a module failed on."""
    try:
        yield
    except (RuntimeError, TypeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The model fails on inputs of shape {tuple(inputs.shape)} and type {inputs.dtype}; "
            f"make them fit its first layer. It said: {error}"
        ) from error
