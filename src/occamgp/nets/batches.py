"""A user's loader, checked once and then read in chunks of any size."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from occamgp.errors import InputError, warn

Pair = tuple[Tensor, Tensor]
Loader = Iterable[Any]

_MOST_KEPT = 5e8  # bytes
_ONCE = "The loader can be read only once; give a DataLoader over a data set, or a list of batches."


def _pair(batch: Any) -> Pair:
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    if len(parts) != 2 or not all(isinstance(part, Tensor) and part.ndim for part in parts):
        kinds = ", ".join(type(part).__name__ for part in parts[:4])
        raise InputError(
            "Each batch must be a pair of tensors (inputs, targets) with one line for each row, "
            f"but one holds ({kinds}); use DataLoader(TensorDataset(X, y)), or a collate_fn."
        )
    inputs, targets = parts
    if len(inputs) != len(targets):
        raise InputError(
            f"A batch has {len(inputs):,} inputs and {len(targets):,} targets; give a DataLoader, "
            "or a list of (inputs, targets) with the rows first."
        )
    return inputs.detach(), targets.detach()


def _check_kind(loader: Any) -> None:
    if isinstance(loader, Iterator):
        raise InputError(_ONCE)
    if isinstance(loader, torch.utils.data.IterableDataset):
        return
    if not isinstance(loader, Iterable) or isinstance(loader, Tensor | torch.utils.data.Dataset):
        raise InputError(
            f"The loader must give batches, but is a {type(loader).__name__}; "
            "use DataLoader(TensorDataset(X, y), batch_size=128, shuffle=True)."
        )
    if isinstance(loader, tuple | list) and loader and isinstance(loader[0], Tensor):
        raise InputError("The loader holds tensors, not batches; give [(X, y)], or a DataLoader.")


def _joined(pairs: list[Pair]) -> Pair:
    if len(pairs) == 1:
        return pairs[0]
    return torch.cat([x for x, _ in pairs]), torch.cat([y for _, y in pairs])


def _in_chunks(pairs: Iterable[Pair], size: int) -> Iterator[Pair]:
    """Neighbouring batches are joined where their inputs have one shape."""
    held: list[Pair] = []
    for pair in pairs:
        for piece in zip(pair[0].split(size), pair[1].split(size), strict=True):
            full = sum(len(y) for _, y in held) + len(piece[1]) > size
            if held and (full or held[0][0].shape[1:] != piece[0].shape[1:]):
                yield _joined(held)
                held = []
            held.append(piece)
    if held:
        yield _joined(held)


def _apart(pairs: Iterator[Pair], generators: list[torch.Generator], seed: int) -> Iterator[Pair]:
    """The generators are seeded for drawing the pairs, and in between are as they were."""
    generators = list(dict.fromkeys(generators))
    states = [
        torch.Generator(each.device).manual_seed((seed * 1_000_003 + 1 + i) % 2**63).get_state()
        for i, each in enumerate(generators)
    ]

    def swap() -> None:
        for i, each in enumerate(generators):
            held, states[i] = states[i], each.get_state()
            each.set_state(held)

    while True:
        swap()
        try:
            pair = next(pairs, None)
        finally:
            swap()
        if pair is None:
            return
        yield pair


class Batches:
    """Reads the loader through, and keeps what it gave if that is small.

    Attributes:
        targets: All of them, on the CPU.
        first: A few inputs, to try a network on.
        per_epoch: The number of batches.
    """

    def __init__(self, loader: Loader, *, of_evidence: bool = True) -> None:
        _check_kind(loader)
        self._loader, self._kept, targets, size = loader, list[Pair](), list[Tensor](), 0
        for x, y in self._read():
            for name, values in (("inputs", x), ("targets", y)):
                if not values.sum().isfinite() and not values.isfinite().all():
                    raise InputError(
                        f"The {name} of batch {len(targets) + 1} hold NaN or infinity; drop or "
                        "fill those rows."
                    )
            if not targets:
                self.first = x[:3].clone()
            targets.append(y.to("cpu", copy=True))
            size += x.nbytes + y.nbytes
            # Copies, as a loader may fill the same memory again.
            self._kept.append((x.clone(), y.clone()))
            if size > _MOST_KEPT:
                self._kept.clear()
        if not targets:
            raise InputError("The loader gave no rows; check its data set, and drop_last.")
        if len({each.shape[1:] for each in targets}) > 1:
            raise InputError("The targets' shape changes between batches; give every row the same.")
        if next(self._read(), None) is None:
            raise InputError(_ONCE)
        self.targets, self.per_epoch = torch.cat(targets), len(targets)
        if of_evidence and getattr(getattr(loader, "batch_sampler", None), "drop_last", False):
            warn(
                f"The loader has drop_last=True, so the evidence is of the {len(self):,} rows that "
                "one pass gave. Turn it off to compare models."
            )

    def __len__(self) -> int:
        return len(self.targets)

    def _read(self) -> Iterator[Pair]:
        return (pair for pair in map(_pair, self._loader) if len(pair[1]))

    def epoch(self) -> Iterator[Pair]:
        """The loader's own batches, with its shuffling and augmentation."""
        rows = 0
        for pair in self._read():
            rows += len(pair[1])
            yield pair
        if rows != len(self):
            raise InputError(
                f"The loader gave {len(self):,} rows, and then {rows:,}; it must give the "
                "same rows in every pass."
            )

    def _generators(self) -> list[torch.Generator]:
        """All that the loader may draw from."""
        sampler = getattr(getattr(self._loader, "batch_sampler", None), "sampler", None)
        holders = self._loader, getattr(self._loader, "sampler", None), sampler
        own = (getattr(each, "generator", None) for each in holders)
        return [torch.default_generator, *(e for e in own if isinstance(e, torch.Generator))]

    def epochs(self, count: int | None, seed: int | None = None) -> Iterator[Pair]:
        """So many, or without end.

        With a `seed` the loader has random streams of its own, which no dropout can shift.
        """
        numbers = itertools.count() if count is None else range(count)
        pairs = (pair for _ in numbers for pair in self.epoch())
        return pairs if seed is None else _apart(pairs, self._generators(), seed)

    def some(self, size: int) -> Pair:
        """About `size` rows: those of random batches, or the first that a long loader gives."""
        order = torch.randperm(len(self._kept)).tolist()
        return next(_in_chunks([self._kept[i] for i in order] or self._read(), size))

    def chunks(self, size: int) -> Iterator[Pair]:
        """Every row, at most `size` at a time."""
        return _in_chunks(self._kept or self.epoch(), size)
