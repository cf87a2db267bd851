"""A fit's progress, on standard error."""

import sys
from typing import Self

from rich.console import Console
from rich.progress import Progress as LiveLine
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

from occamgp.errors import InputError
from occamgp.runtime.budget import Progress

_STARTING = "starting (the first fit on a machine compiles for 10 to 20 seconds)"


def _words(progress: Progress) -> str:
    if progress.value is None:
        return progress.stage
    return f"{progress.stage}: {progress.value:,.1f} nats"


class Display:
    """While entered: a live line on a terminal; elsewhere one line per stage, if asked for."""

    def __init__(self, verbose: bool | str, *, compiles: bool = True) -> None:
        if verbose not in ("auto", True, False):
            raise InputError(f"verbose must be 'auto', True or False; got {verbose!r}.")
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._logs, self._stage = bool(verbose) and verbose != "auto" and not on_terminal, ""
        self._line: LiveLine | None = None
        self._first = _STARTING if compiles else "starting"
        if verbose and on_terminal:
            columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
            console = Console(stderr=True)
            self._line = LiveLine(*columns, console=console, transient=True, redirect_stdout=False)
            self._task = self._line.add_task("", total=None)

    def __enter__(self) -> Self:
        self.show(Progress(self._first))
        if self._line is not None:
            self._line.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._line is not None:
            self._line.stop()

    def silence(self) -> None:
        """For a rank that leaves the speaking to another."""
        self._line, self._logs = None, False

    def show(self, progress: Progress) -> None:
        if self._line is not None:
            self._line.update(self._task, description=_words(progress))
        elif self._logs and (stage := progress.stage.split(",")[0]) != self._stage:
            self._stage = stage
            print(f"occamgp: {stage}", file=sys.stderr, flush=True)
