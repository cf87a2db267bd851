"""The errors and warnings that occamgp raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Data, an option or a file cannot be used. The message names the cause and the remedy."""


class ModelFileError(InputError):
    """A model file is missing, damaged, or written by a newer release."""


class NumericalError(ArithmeticError):
    """A factorisation or solve broke down. Caught inside the package; users never see it."""


class RankError(RuntimeError):
    """A fit that several processes share cannot go on."""


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the imports of a library that is not installed by default."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {extra}; run pip install '.[{extra}]' in occamgp's folder.",
            name=error.name,
        ) from error
