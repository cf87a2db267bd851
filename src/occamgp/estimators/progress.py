"""A fit's progress, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress as LiveLine
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

from occamgp.auto.budget import Progress
from occamgp.errors import InputError

_STARTING = "starting (the first fit on a machine compiles for about 20 seconds)"


def _words(progress: Progress) -> str:
    if progress.value is None:
        return progress.stage
    return f"{progress.stage}: {progress.value:,.1f} nats"


@contextmanager
def display(verbose: bool | str) -> Iterator[Callable[[Progress], None] | None]:
    """A live line on a terminal; elsewhere one line per stage, and only if asked for."""
    if verbose not in ("auto", True, False):
        raise InputError(f"verbose must be 'auto', True or False; got {verbose!r}.")
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not verbose or (verbose == "auto" and not on_terminal):
        yield None
    elif on_terminal:
        columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
        console = Console(stderr=True)
        with LiveLine(*columns, console=console, transient=True, redirect_stdout=False) as line:
            task = line.add_task(_STARTING, total=None)
            yield lambda progress: line.update(task, description=_words(progress))
    else:
        shown = ""

        def log(progress: Progress) -> None:
            nonlocal shown
            if (stage := progress.stage.split(",")[0]) != shown:
                shown = stage
                print(f"occamgp: {stage}", file=sys.stderr, flush=True)

        log(Progress(_STARTING))
        yield log
