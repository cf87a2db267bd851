"""The errors and warnings that occamgp raises."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_GO_BETWEENS = ("occamgp", "sklearn", "torch", "contextlib", "functools")


class InputError(ValueError):
    """Data, an option or a file cannot be used. The message names the cause and the remedy."""


class ModelFileError(InputError):
    """A model file is missing, damaged, or written by a newer release."""


class NumericalError(ArithmeticError):
    """A factorisation or solve broke down. Caught inside the package; users never see it."""


class RankError(RuntimeError):
    """A fit that several processes share cannot go on."""


def warn(*messages: str, category: type[Warning] = UserWarning) -> None:
    """Each message once, at the user's own line, however many calls lie between it and here."""
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _GO_BETWEENS:
        frame, level = frame.f_back, level + 1
    for message in dict.fromkeys(messages):
        warnings.warn(message, category, stacklevel=level)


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
