"""A fit's journal as a file that only ever grows, so that a kill can spoil only its last record.

One line names the fit. Each record follows as its key's digest, its length and its checksum, and
then its arrays in safetensors' format.
"""

import hashlib
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Self

import numpy as np
import safetensors.numpy

from occamgp.errors import InputError, warn
from occamgp.runtime import ranks
from occamgp.runtime.budget import Record

_MAGIC, _HEAD = b"occamgp checkpoint ", struct.Struct("<16sQI")


def digest(parts: Iterable[object]) -> bytes:
    """Of arrays by their content, and of anything else by its repr."""
    found = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            found.update(np.ascontiguousarray(part).ravel().data)
            part = part.shape
        found.update(repr(part).encode(errors="backslashreplace"))
    return found.digest()[:16]


class Checkpoint:
    """The journal of the fit with this `identity`. Of several ranks, only rank 0 has the file."""

    def __init__(self, path: Path, identity: bytes) -> None:
        self._path, self._header = path, _MAGIC + identity.hex().encode() + b"\n"
        self._file: IO[bytes] | None = None
        self._pending: tuple[bytes, Record] | None = None
        self._replaying = True

    def _open(self) -> IO[bytes]:
        file = self._path.open("r+b" if self._path.exists() else "x+b", buffering=0)
        try:
            found = file.read(len(self._header))
            if not self._header.startswith(found):
                other = "other rows, options or versions; delete it to start afresh, or name"
                what = f"is of a fit with {other}" if found.startswith(_MAGIC) else ""
                raise InputError(f"{self._path} {what or 'is no checkpoint; name'} another file.")
            _write(file, self._header[len(found) :])
        except BaseException:
            file.close()
            raise
        return file

    def __enter__(self) -> Self:
        refusal, together = "", ranks.current()
        try:
            self._file = self._open() if together is None or together.rank == 0 else None
        except InputError as error:
            refusal = str(error)
        except OSError as error:
            refusal = f"Cannot use {self._path}: {error.strerror}. Check the path and the disk."
        if refusal := ranks.agreed_bytes(refusal.encode(errors="backslashreplace")).decode():
            raise InputError(refusal)
        return self

    def __exit__(self, *error: object) -> None:
        if self._file is not None:
            self._file.close()

    def _next(self, key: bytes) -> bytes:
        """Empty unless it is whole and has this key. What is left of the file is then cut off."""
        if (file := self._file) is None:
            return b""
        start, head = file.tell(), file.read(_HEAD.size)
        if len(head) == _HEAD.size:
            found, length, checksum = _HEAD.unpack(head)
            whole = found == key and length <= self._path.stat().st_size
            if whole and zlib.crc32(content := file.read(length)) == checksum:
                return content
        file.seek(start)
        file.truncate()
        return b""

    def discard(self) -> None:
        self._pending = None

    def flush(self) -> None:
        """Write the last record, which can no longer grow."""
        pending, self._pending = self._pending, None
        if pending is None or self._file is None:
            return
        content = safetensors.numpy.save(
            {k: np.ascontiguousarray(v) for k, v in pending[1].items()}
        )
        try:
            _write(self._file, _HEAD.pack(pending[0], len(content), zlib.crc32(content)) + content)
        except OSError as error:
            self._file.close()
            self._file = None
            warn(
                f"Cannot write {self._path}: {error.strerror}. The fit goes on, but a restart "
                "would resume from here."
            )

    def recalled(self, key: Sequence[object], compute: Callable[[], Record]) -> Record:
        self.flush()
        name = digest(key)
        if self._replaying and (content := ranks.agreed_bytes(self._next(name))):
            return safetensors.numpy.load(content)
        self._replaying = False
        self._pending = name, compute()
        return self._pending[1]


def _write(file: IO[bytes], content: bytes) -> None:
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]
