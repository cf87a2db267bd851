"""What the regressor's and the classifier's fits run with: limits, a checkpoint and ranks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from occamgp.errors import InputError
from occamgp.estimators import options
from occamgp.fitted.target import TargetModel
from occamgp.inference.inverse_free import InverseFree
from occamgp.runtime import ranks, threads
from occamgp.runtime.machine import Memory, columns_held
from occamgp.runtime.progress import Display
from occamgp.runtime.run import Interruptible, Run
from occamgp.selection.proposals import SearchSpace
from occamgp.selection.tasks import Task
from occamgp.tables.table import Floats
from occamgp.tables.training import TrainingTable


def run_of(
    gp: Any,
    shown: Display,
    device: torch.device,
    rows: int,
    like: Floats,
    targets: int,
    *,
    curves: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
) -> Run:
    """By the options of the estimator `gp`, for so many `rows` that are `like` these."""
    run = options.run_from(
        gp.tolerance, gp.time_limit, gp.random_state, gp.policy, device, shown.show
    )
    held = columns_held(like.shape[1], int(np.isnan(like).any(axis=0).sum()), curves=curves)
    room = Memory.of(gp.memory_limit, gp.policy).room_beside(rows, held, targets)
    run = replace(run, room=room, checkpoint=checkpoint, distributed=distributed)
    for given, what in (
        (gp.memory_limit is not None, "A memory limit"),
        (checkpoint is not None, "A checkpoint"),
        (distributed, "Sharing a fit among ranks"),
    ):
        if given and options.method_from(gp.method) == InverseFree.name:
            raise InputError(f"{what} does not go with method {InverseFree.name!r}; use 'svgp'.")
    if checkpoint is not None and gp.random_state is None:
        raise InputError(
            "A checkpoint repeats the fit's choices; give a whole number as random_state."
        )
    return replace(run, device=ranks.own_device(device)) if distributed else run


class Prepared(Interruptible[TargetModel], Protocol):
    task: Task


@contextmanager
def prepared(
    table: TrainingTable,
    space: SearchSpace,
    run: Run,
    shown: Display,
    prepare: Callable[[], tuple[Sequence[Prepared], object]],
) -> Iterator[Sequence[Prepared]]:
    """Each target's fit, inside the ranks' team and any checkpoint.

    `prepare` makes them, and also returns whatever else tells their rows from any others.
    """
    given = [table.encoded, table.targets, table.known_noise, *table.conditions.columns.values()]
    given_too = [
        table.layout,
        table.source and table.source.rows,
        run.tolerance,
        run.seed,
        run.room,
    ]
    with threads.team(), run.joined() as speaks:
        if not speaks:
            shown.silence()
        identity = run.agree_on(lambda: [*space.identity(), *given, *given_too])
        fits, marks = prepare()
        centred = (fit.task.data.targets.cpu().numpy() for fit in fits)  # which shows any mean
        with run.recorded(run.agree_on(lambda: [identity, marks, *centred])):
            if speaks:
                table.accepted()
            with shown:
                yield fits
