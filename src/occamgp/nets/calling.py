"""Calling a user's module without leaving a trace on it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError
from occamgp.nets.batches import split_batch
from occamgp.nets.rows import Alike, Rows, Several, as_rows, in_words, mapped, parts_of, shapes_of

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
        with _plain_attention():
            yield
    finally:
        for module, flag in before:
            module.training = flag


@contextmanager
def gradients_on() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Torch's generators start from any `seed`, and are then put back as they were."""
    if seed is None:
        yield
        return
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(checks.seed_from(seed) % 2**63)
        yield


def placed(inputs: Alike, like: Tensor) -> Alike:
    """On its device and, unless they are whole numbers, in its precision."""

    def place(part: Tensor) -> Tensor:
        part = part.clone() if part.is_inference() else part
        return part.to(like) if part.is_floating_point() else part.to(like.device)

    return mapped(inputs, place)


def as_inputs(given: Any) -> Rows:
    """A dict may be a whole batch, whose targets are then left out."""
    if (inputs := as_rows(split_batch(given)[0] if isinstance(given, Mapping) else given)) is None:
        try:
            inputs = torch.as_tensor(given)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"inputs must be a tensor, or a dict or tuple of them; got {type(given).__name__}."
            ) from None
    if not all(each.ndim and len(each) and each.isfinite().all() for each in parts_of(inputs)):
        raise InputError("inputs must be one or more rows of finite numbers, with the rows first.")
    return inputs


def new_inputs(given: Any, first: Rows) -> Rows:
    """Rows like the `first` of a loader's."""
    inputs = as_inputs(given)
    if isinstance(first, Tensor) and isinstance(inputs, Several) and isinstance(given, list):
        inputs = torch.stack(given)
    by_name = all(getattr(each, "names", None) for each in (inputs, first))
    if not by_name and list(map(len, shapes_of(inputs))) != list(map(len, shapes_of(first))):
        raise InputError(
            f"inputs have shape {in_words(inputs)}, and a batch of the loader's had rows of shape "
            f"{', '.join(map(str, shapes_of(first)))}; give the rows on a first axis, even if "
            "there is one."
        )
    return inputs


def arguments_for(model: nn.Module, inputs: Rows) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Several tensors are as many arguments if `forward` takes them so, and otherwise one."""
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    taken = inspect.signature(model.forward).parameters
    kinds = [each.kind for each in taken.values()]
    if inputs.names is None:
        spread = len(taken) > 1 or inspect.Parameter.VAR_POSITIONAL in kinds
        return inputs.parts if spread else (inputs.parts,), {}
    named = {name: part for name, part in inputs.plain.items() if name in taken}
    if named or inspect.Parameter.VAR_KEYWORD in kinds:
        return (), inputs.plain if inspect.Parameter.VAR_KEYWORD in kinds else named
    return (inputs.plain,) if inputs.parts[1:] else inputs.parts, {}


def picked(model: nn.Module, result: Any) -> Any:
    """The `Rows` that a model returns, or its logits; anything else as it is."""
    logits = (
        result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    )
    if logits is None:
        found = as_rows(result)
        return result if found is None else found if parts_of(found)[1:] else parts_of(found)[0]
    generates = getattr(model, "can_generate", bool)()
    if generates and logits.ndim == 3 and not getattr(model.config, "is_encoder_decoder", False):
        # Hugging Face's causal models score each label by the logits of the token before it.
        return nn.functional.pad(logits, (0, 0, 1, -1))
    return logits


def returned(model: nn.Module, inputs: Rows) -> Any:
    arguments, named = arguments_for(model, inputs)
    return model(*arguments, **named)


def called(model: nn.Module, inputs: Rows) -> Any:
    return picked(model, returned(model, inputs))


@contextmanager
def _plain_attention() -> Iterator[None]:
    """PyTorch's fast path turns padded rows into nested tensors, and skips any hooks."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _named(module: nn.Module, **how: Any) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(**how), module.named_buffers(**how))


class Snapshot:
    """A module in eval mode, with a copy of the weights and buffers that it had when taken.

    Attributes:
        idle: The parameters of modules that `calls` found unused, such as a replaced head.
    """

    idle: frozenset[str] = frozenset()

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

    @torch.no_grad()
    def calls(self, inputs: Rows) -> list[nn.Module]:
        """The modules, in the order in which they end."""
        found: list[nn.Module] = []
        self(
            inputs, watchers={e: lambda *_, own=e: found.append(own) for e in self.model.modules()}
        )
        owner = self.model.get_submodule
        self.idle = frozenset(
            n for n in self.state if owner(n.rpartition(".")[0]) not in set(found)
        )
        return found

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
        inputs: Rows,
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
                if self.like.is_cuda and isinstance(module, nn.RNNBase):  # no gradient in eval mode
                    hooks.enter_context(torch.backends.cudnn.flags(enabled=False))
            state = self.state | dict(changed or {})
            slots = {slot: state[name] for slot, name in self._slots.items()}
            # Copies, should the module work in place.
            given = arguments_for(self.model, mapped(inputs, Tensor.clone))
            found = torch.func.functional_call(self.model, slots, *given, tie_weights=False)
            return picked(self.model, found)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch has no type of error for it."""
    own = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return own or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))


@contextmanager
def naming_inputs(inputs: Rows) -> Iterator[None]:
    """Says which inputs a module failed on."""
    try:
        yield
    except (RuntimeError, TypeError, IndexError, KeyError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The model fails on inputs of shape {in_words(inputs)}; "
            f"make them fit its first layer. It said: {error}"
        ) from error
