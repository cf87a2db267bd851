"""Several processes on one fit. This is the only module that uses torch.distributed.

Every rank runs the whole fit. The long passes are `divided` among them and summed, and whatever
rounding or a clock could make differ is `agreed`: taken from rank 0. Outside `together`, and
inside divided work, all of this does nothing.
"""

import os
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate

import torch
from torch import Tensor, distributed

from occamgp.errors import InputError, NumericalError, RankError
from occamgp.runtime.machine import launched

_RESTART = "Start the job again; with a checkpoint it resumes."
_LONGEST = 1000  # letters of an error's message
_MESSAGE = 1024  # words of 8 bytes, which hold the curvature of 30 hyperparameters


@dataclass
class Ranks:
    """`exchanged` counts the bytes that this rank has sent."""

    rank: int
    size: int
    device: torch.device
    exchanged: int = 0

    def _exchange(self, operation: Callable[[Tensor], object], tensor: Tensor) -> None:
        buffer = tensor.to(self.device).contiguous()
        try:
            operation(buffer)
        except RuntimeError as error:
            raise RankError(
                f"Rank {self.rank} lost contact with another rank, which has failed or been "
                f"killed. {_RESTART}"
            ) from error
        if buffer is not tensor:
            tensor.copy_(buffer)
        self.exchanged += tensor.nbytes

    def meet(
        self, step: str, tensors: Sequence[Tensor], *, failed: bool = False
    ) -> tuple[int, list[Tensor] | None]:
        """The last rank that `failed`, or -1; and each of the `tensors` as (ranks, ...), if small.

        Ranks at different steps would hang, or mix sums, so every message has one size and names
        its step. It goes straight to each rank, as a small sum's cost is all in its rounds.
        """
        label = zlib.crc32(repr([step, *((t.shape, t.dtype) for t in tensors)]).encode())
        words = [-(-each.nbytes // 8) for each in tensors]
        places = list(accumulate(words, initial=2))
        small = places[-1] <= _MESSAGE
        messages = torch.zeros(self.size, _MESSAGE, dtype=torch.int64)
        messages[:, 0], messages[:, 1] = label, failed
        held = [
            messages[:, start:].view(each.dtype)[:, : each.numel()].view(self.size, *each.shape)
            for each, start in zip(tensors if small else (), places, strict=False)
        ]
        for place, each in zip(held, tensors, strict=False):
            place.copy_(each)
        self._exchange(lambda own: distributed.all_to_all_single(own, own.clone()), messages)
        labels, failures = messages[:, :2].T.tolist()
        if set(labels) != {label}:
            raise RankError(
                "The ranks have fallen out of step; give them all the same versions of occamgp "
                f"and its libraries. {_RESTART}"
            )
        culprit = max((rank for rank, each in enumerate(failures) if each), default=-1)
        return culprit, held if small else None

    def largest(self, number: int) -> int:
        each = self.meet("largest", [torch.tensor(number)])[1]
        assert each is not None
        return int(each[0].max())

    def failure_of(self, culprit: int, own: Exception | None) -> Exception:
        """That rank's error, on every rank."""
        said = f"{int(isinstance(own, InputError))}{own}" if self.rank == culprit else ""
        letters = torch.tensor([*map(ord, said[:_LONGEST].ljust(_LONGEST, "\0"))])
        self.add_up(letters)
        said = "".join(map(chr, letters.tolist())).rstrip("\0")
        return (InputError if said[0] == "1" else NumericalError)(said[1:])

    def add_up(self, tensor: Tensor) -> None:
        self._exchange(distributed.all_reduce, tensor)

    def broadcast(self, tensor: Tensor) -> None:
        self._exchange(partial(distributed.broadcast, src=0), tensor)


_local = threading.local()


def current() -> Ranks | None:
    return getattr(_local, "ranks", None)


def count() -> int:
    """How many ranks share the work in hand."""
    return 1 if (ranks := current()) is None else ranks.size


def own_device(device: torch.device) -> torch.device:
    """Each rank on a node takes a GPU of its own, unless one is named."""
    if device.type != "cuda" or device.index is not None:
        return device
    # A GPU that the caller has set stands. Otherwise every rank would be on the first.
    if not (index := torch.cuda.current_device()):
        joined = distributed.is_available() and distributed.is_initialized()
        local = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID")
        index = int(local or (distributed.get_rank() if joined else launched()[0]))
    return torch.device("cuda", index % torch.cuda.device_count())


def _place_of_exchange(device: torch.device) -> torch.device:
    """Where the group takes tensors. One with no backend named has only NCCL if there is a GPU."""
    backends = dict(each.split(":") for each in distributed.get_backend_config().split(","))
    if "cpu" in backends and not (device.type == "cuda" and backends.get("cuda") == "nccl"):
        return torch.device("cpu")
    return own_device(device if device.type == "cuda" else torch.device("cuda"))


@contextmanager
def _as(ranks: Ranks | None) -> Iterator[None]:
    before, _local.ranks = current(), ranks
    try:
        yield
    finally:
        _local.ranks = before


alone = partial(_as, None)


@contextmanager
def together(device: torch.device) -> Iterator[None]:
    """Work with the default process group, which is started if a launcher has described one."""
    if not (distributed.is_available() and distributed.is_initialized()):
        if launched()[1] == 1:
            yield
            return
        if not distributed.is_available():
            raise InputError("This build of PyTorch lacks torch.distributed; run one process.")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size(), _place_of_exchange(device))
    with _as(ranks if ranks.size > 1 else None):
        yield


def part() -> None:
    """Go on alone to the end of `together`, as after Ctrl-C, which finds each rank elsewhere."""
    _local.ranks = None


def disband() -> None:
    if distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def divided(*totals: Tensor) -> Iterator[slice]:
    """Gives this rank's slice of any list of jobs, and afterwards sums the `totals` over the ranks.

    So they must start at zero. Bad input or broken algebra on one rank is raised on all.
    """
    if (ranks := current()) is None:
        yield slice(None)
        return
    failure: Exception | None = None
    with alone():
        try:
            yield slice(ranks.rank, None, ranks.size)
        except (InputError, NumericalError) as error:
            failure = error
    culprit, parts = ranks.meet("sum", totals, failed=failure is not None)
    if culprit >= 0:
        raise ranks.failure_of(culprit, failure)
    for number, total in enumerate(totals):
        if parts is None:
            ranks.add_up(total)
        else:
            total.copy_(reduce(torch.add, parts[number]))  # in one order, so alike on all


def agreed(tensor: Tensor) -> Tensor:
    """Overwritten by rank 0's."""
    if (ranks := current()) is not None:
        if (each := ranks.meet("broadcast", [tensor])[1]) is None:
            ranks.broadcast(tensor)
        else:
            tensor.copy_(each[0][0])
    return tensor


def agreed_number(number: int) -> int:
    return number if current() is None else int(agreed(torch.tensor([int(number)])))


def agreed_float(number: float) -> float:
    return float(number if current() is None else agreed(torch.tensor(number, dtype=torch.float64)))


def agreed_list(values: Tensor) -> Tensor:
    """As `agreed`, for (n,) values whose number may differ too."""
    size = agreed_number(len(values))
    return agreed(values if size == len(values) else values.new_empty(size))


def agreed_bytes(content: bytes) -> bytes:
    if current() is None:
        return content
    # The leading byte is for torch, which makes no tensor of an empty buffer.
    given = torch.frombuffer(bytearray(b"\0" + content), dtype=torch.uint8)
    return agreed_list(given).numpy()[1:].tobytes()


def all_say(text: str) -> bool:
    """Whether every rank has this same text."""
    if (ranks := current()) is None:
        return True
    return not ranks.largest(int(agreed_bytes(text.encode()) != text.encode()))
