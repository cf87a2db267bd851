"""Searching a space of networks with Optuna, by a brief training of each."""

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING

from torch import nn

from occamgp import checks
from occamgp.errors import InputError
from occamgp.nets.batches import Loader
from occamgp.nets.calling import seeded
from occamgp.nets.descent import Optimiser
from occamgp.runtime.budget import Progress
from occamgp.runtime.progress import Display
from occamgp.speed.protocol import EPOCHS, SCORE, Criterion, Outcome, Protocol

if TYPE_CHECKING:
    import optuna


def search(
    build: Callable[["optuna.Trial"], nn.Module],
    loader: Loader,
    *,
    trials: int = 50,
    sampler: "str | optuna.samplers.BaseSampler" = "tpe",
    storage: str | PathLike[str] | None = None,
    study_name: str = "occamgp",
    epochs: int = EPOCHS,
    score: str = SCORE,
    loss: Criterion | None = None,
    optimiser: Optimiser | None = None,
    learning_rate: float | None = None,
    random_state: int | None = 0,
    verbose: bool | str = "auto",
) -> "optuna.Study":
    """The study, whose values are the scores of `rank`. It needs the extra `optuna`.

    Args:
        build: Makes a module from a trial's suggestions.
        trials: How many the study is to hold, with those of earlier runs and other workers.
        sampler: "tpe", "evolution", "random", or one of Optuna's.
        storage: An SQLite file or a database's URL, from which the same call resumes.

    The other arguments are those of `rank`.
    """
    from occamgp.speed.studies import Study

    if not callable(build) or isinstance(build, nn.Module):
        raise InputError("build must be a function from an Optuna trial to a new module.")
    wanted, shown = checks.count("trials", trials, least=1), Display(verbose, compiles=False)
    protocol = Protocol(
        loader,
        epochs=epochs,
        score=score,
        loss=loss,
        optimiser=optimiser,
        learning_rate=learning_rate,
        random_state=random_state,
    )
    terms = {
        "epochs": protocol.epochs,
        "score": protocol.score,
        "learning_rate": protocol.rate,
        "batches in an epoch": protocol.batches.per_epoch,
        "shape of the targets": list(protocol.batches.targets.shape),
    }
    study = Study(storage, study_name, sampler, protocol.seed, terms)

    def outcome(trial: "optuna.Trial") -> Outcome:
        with seeded(protocol.seed):
            model = build(trial)
        stage = f"training in trial {study.finished + 1} of {wanted}"
        return study.known(trial) or protocol.run(
            model, lambda epoch: shown.show(Progress(f"{stage}, epoch {epoch}"))
        )

    with shown:
        while study.finished < wanted and study.try_one(outcome):
            pass
    return study.study
