"""Between objects and a document of JSON and tensors, by a table of records.

In the JSON, {"$record": name, ...} is an object, {"$tensor": name} names one of the tensors, and
{"$number": text} is a number that is not finite.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args, get_origin

import numpy as np
import torch
from torch import Tensor

from occamgp.storage.own_code import Templates

RECORD, _TENSOR, _NUMBER = "$record", "$tensor", "$number"


@dataclass(frozen=True)
class Record:
    """One kind of object in a file: its `name` there, and the `keys` that it has.

    `write` gives a value for each key, and `read` takes them. Those values may hold other records.
    """

    name: str
    kind: type
    keys: tuple[str, ...]
    write: Callable[[Any], dict[str, Any]]
    read: Callable[[dict[str, Any], Templates], Any]
    serves_subclasses: bool = True


def _as_annotated(value: Any, annotation: Any) -> Any:
    """A file has only tensors, lists and keys of text."""
    if isinstance(value, Tensor):
        return value if Tensor in (annotation, *get_args(annotation)) else value.numpy()
    if isinstance(value, list) and get_origin(annotation) is tuple:
        return tuple(value)
    if isinstance(value, dict) and get_args(annotation)[:1] == (int,):
        return {int(key): each for key, each in value.items()}
    return value


def record(
    name: str,
    kind: type,
    same: str = "",
    /,
    *,
    check: Callable[[Any], None] | None = None,
    **renamed: str,
) -> Record:
    """For a class whose attributes are the arguments that make it.

    The keys in `same` are named as their attributes are, and the others are given as key=attribute.
    A key that a file lacks takes the argument's default. `check` sees each object that is read.
    """
    attributes = {key: key for key in same.split()} | renamed
    arguments = inspect.signature(kind).parameters

    def write(value: Any) -> dict[str, Any]:
        return {key: getattr(value, attribute) for key, attribute in attributes.items()}

    def read(stored: dict[str, Any], _: Templates) -> Any:
        given = {attributes[key]: value for key, value in stored.items()}
        found = kind(**{k: _as_annotated(v, arguments[k].annotation) for k, v in given.items()})
        if check is not None:
            check(found)
        return found

    return Record(name, kind, tuple(attributes), write, read, serves_subclasses=False)


def encode(value: Any, records: Sequence[Record]) -> tuple[Any, dict[str, Tensor]]:
    """JSON, and the tensors that it names."""
    by_kind = {each.kind: each for each in records}
    tensors: dict[str, Tensor] = {}
    seen: dict[int, tuple[Any, str]] = {}  # the array is kept, so that its id is not used again

    def written(value: Any, path: str) -> Any:
        for kind in type(value).__mro__:
            if (own := by_kind.get(kind)) and (own.serves_subclasses or kind is type(value)):
                return {RECORD: own.name} | written(own.write(value), path)
        if isinstance(value, Tensor | np.ndarray):
            if id(value) not in seen:
                seen[id(value)] = value, path
                tensors[path] = value if isinstance(value, Tensor) else torch.tensor(value)
            return {_TENSOR: seen[id(value)][1]}
        if isinstance(value, dict):
            return {str(k): written(v, f"{path}.{k}".lstrip(".")) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [written(each, f"{path}.{i}") for i, each in enumerate(value)]
        value = value.item() if isinstance(value, np.generic) else value
        finite = not isinstance(value, float) or math.isfinite(value)
        return value if finite else {_NUMBER: str(value)}

    return written(value, ""), tensors


def decode(
    stored: Any, tensors: dict[str, Tensor], records: Sequence[Record], templates: Templates
) -> Any:
    """The inverse of `encode`."""
    by_name = {each.name: each for each in records}

    def read(value: Any) -> Any:
        if isinstance(value, list):
            return [read(each) for each in value]
        if not isinstance(value, dict):
            return value
        if _TENSOR in value:
            return tensors[value[_TENSOR]]
        if _NUMBER in value:
            return float(value[_NUMBER])
        found = {key: read(each) for key, each in value.items() if key != RECORD}
        return by_name[value[RECORD]].read(found, templates) if RECORD in value else found

    return read(stored)
