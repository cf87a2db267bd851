"""A user's loader, checked once and then read in chunks of any size."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from occamgp.errors import InputError, warn
from occamgp.nets.rows import (
    IGNORED,
    Rows,
    as_rows,
    flat,
    joined,
    like,
    mapped,
    parts_of,
    shapes_of,
)

Pair = tuple[Any, Any]  # inputs and targets, as `Rows`
Loader = Iterable[Any]

_TARGETS = "labels", "label", "targets", "target", "y"
_MOST_KEPT = 5e8  # bytes
_ONCE = "The loader can be read only once; give a DataLoader over a data set, or a list of batches."


def split_batch(batch: Any) -> tuple[Any, Any]:
    """A dict's targets go by a usual name, and a tuple's come last. None where there are none."""
    if isinstance(batch, Mapping):
        key = next((key for key in _TARGETS if key in batch), None)
        return {k: v for k, v in batch.items() if k != key}, batch.get(key)
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return batch[0] if len(batch) == 2 else batch[:-1], batch[-1]
    return batch, None


def _pair(batch: Any) -> Pair:
    inputs, targets = map(as_rows, split_batch(batch))
    if inputs is None or targets is None:
        parts = batch if isinstance(batch, tuple | list) else [batch]
        held = map(repr, batch) if isinstance(batch, Mapping) else (type(p).__name__ for p in parts)
        raise InputError(
            "Each batch must hold tensors with the rows first: (inputs, targets), or a dict with "
            f"the key 'labels'. One holds ({', '.join(itertools.islice(held, 6))}); use "
            "DataLoader(TensorDataset(X, y)), or a collate_fn."
        )
    if len(counts := {len(part) for each in (inputs, targets) for part in parts_of(each)}) > 1:
        raise InputError(
            f"A batch has tensors of {min(counts):,} and of {max(counts):,} rows; give a "
            "DataLoader, or a list of (inputs, targets) with the rows first."
        )
    targets = targets if parts_of(targets)[1:] else parts_of(targets)[0]
    return mapped(inputs, Tensor.detach), mapped(targets, Tensor.detach)


def _is_usable(inputs: Rows, targets: Rows) -> Iterator[tuple[str, bool]]:
    """A target may be missing, as NaN, if its row has others."""
    yield "inputs", all(each.sum().isfinite() or each.isfinite().all() for each in parts_of(inputs))
    is_empty = isinstance(targets, Tensor) and bool(flat(targets).isnan().all(dim=1).any())
    yield "targets", not is_empty and not any(each.isinf().any() for each in parts_of(targets))


def _padded(targets: list[Tensor]) -> Tensor:
    """All the batches', with missing ones to make up the longest."""
    if len({each.ndim for each in targets}) > 1:
        raise InputError("The targets' axes change between batches; give every row the same.")
    sizes = torch.tensor([each.shape for each in targets]).amax(0)[1:].tolist()
    if all(list(each.shape[1:]) == sizes for each in targets):
        return torch.cat(targets)
    blank = torch.nan if targets[0].is_floating_point() else IGNORED
    found = torch.full((sum(map(len, targets)), *sizes), blank).to(
        torch.promote_types(targets[0].dtype, torch.int16)
    )
    for own, each in zip(found.split(list(map(len, targets))), targets, strict=True):
        own[tuple(map(slice, each.shape))] = each
    return found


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
    return pairs[0] if len(pairs) == 1 else tuple(map(joined, zip(*pairs, strict=True)))


def _in_chunks(pairs: Iterable[Pair], size: Callable[[Rows], int]) -> Iterator[Pair]:
    """Neighbouring batches are joined where they have one shape."""
    held: list[Pair] = []
    for pair in pairs:
        most = size(pair[0])
        for piece in zip(pair[0].split(most), pair[1].split(most), strict=True):
            full = sum(len(y) for _, y in held) + len(piece[1]) > most
            if held and (full or list(map(shapes_of, held[0])) != list(map(shapes_of, piece))):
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

    If it is `bare`, a dict of one input becomes that tensor.

    Attributes:
        targets: All of them, on the CPU.
        first, first_targets: A few rows, to try a network on.
        per_epoch: The number of batches.
        is_ragged: Whether the targets' shape differs between batches.
    """

    _bare = False
    first: Any
    targets: Any

    def __init__(self, loader: Loader, *, of_evidence: bool = True, bare: bool = False) -> None:
        _check_kind(loader)
        self._bare = bare
        self._loader, self._kept, targets, size = loader, list[Pair](), list[Rows](), 0
        for x, y in self._read():
            for name in (name for name, is_usable in _is_usable(x, y) if not is_usable):
                raise InputError(
                    f"The {name} of batch {len(targets) + 1} hold NaN or infinity; drop or fill "
                    "those rows."
                )
            targets.append(mapped(y, lambda part: part.to("cpu", copy=True)))
            if len(targets) == 1:
                self.first, self.first_targets = mapped(x[:3], Tensor.clone), targets[0][:3]
            size += sum(part.nbytes for part in (*parts_of(x), *parts_of(y)))
            # Copies, as a loader may fill the same memory again.
            self._kept.append((mapped(x, Tensor.clone), mapped(y, Tensor.clone)))
            if size > _MOST_KEPT:
                self._kept.clear()
        if not targets:
            raise InputError("The loader gave no rows; check its data set, and drop_last.")
        if next(self._read(), None) is None:
            raise InputError(_ONCE)
        by_part = zip(*map(parts_of, targets), strict=True)
        self.targets = like(targets[0], [_padded(list(each)) for each in by_part])
        self.per_epoch = len(targets)
        self.is_ragged = any(shapes_of(each) != shapes_of(targets[0]) for each in targets)
        if of_evidence and getattr(getattr(loader, "batch_sampler", None), "drop_last", False):
            warn(
                f"The loader has drop_last=True, so the evidence is of the {len(self):,} rows that "
                "one pass gave. Turn it off to compare models."
            )

    def __len__(self) -> int:
        return len(self.targets)

    def _read(self) -> Iterator[Pair]:
        for inputs, targets in map(_pair, self._loader):
            if len(targets):
                first, *others = parts_of(inputs)
                yield first if self._bare and not others else inputs, targets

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
        return next(_in_chunks([self._kept[i] for i in order] or self._read(), lambda _: size))

    def chunks(self, size: int) -> Iterator[Pair]:
        """Every row: `size` at a time, or fewer if they are longer than the `first`."""

        def most(inputs: Rows) -> int:
            longer = flat(inputs[:1]).numel() / flat(self.first[:1]).numel()
            return max(1, int(size / max(1.0, longer)))

        return _in_chunks(self._kept or self.epoch(), most)
