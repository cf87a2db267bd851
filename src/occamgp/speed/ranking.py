"""Ranking given networks by a brief training."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from occamgp.comparison import in_columns, with_names
from occamgp.errors import InputError
from occamgp.nets.batches import Loader
from occamgp.nets.descent import Optimiser
from occamgp.runtime.budget import Progress
from occamgp.runtime.progress import Display
from occamgp.speed.protocol import EPOCHS, SCORE, Criterion, Outcome, Protocol


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """Candidates from the quickest learner to the slowest. Print it for a table.

    Attributes:
        names, scores, losses: Of each; the last are its epochs' means.
        failures: By name, why a score is infinite.
    """

    names: tuple[str, ...]
    scores: tuple[float, ...]
    losses: tuple[tuple[float, ...], ...]
    failures: dict[str, str]

    def __str__(self) -> str:
        pairs = zip(self.names, self.scores, strict=True)
        rows = [(name, f"{score:#.4g}", self.failures.get(name, "")) for name, score in pairs]
        return "\n".join(in_columns([("candidate", "score", ""), *rows]))


def rank(
    candidates: Mapping[str, Any] | Iterable[Any],
    loader: Loader,
    *,
    epochs: int = EPOCHS,
    score: str = SCORE,
    loss: Criterion | None = None,
    optimiser: Optimiser | None = None,
    learning_rate: float | None = None,
    random_state: int | None = 0,
    verbose: bool | str = "auto",
) -> Ranking:
    """Train a copy of each candidate on the same batches, and rank them by their training losses.

    Args:
        candidates: A list or a dict of modules, or of functions that make one.
        epochs: About a tenth of a full training is enough.
        score: "total", "last" or "smoothed", as of a `TrainingSpeed`.
        loss: A function of (outputs, targets). By default the cross-entropy for targets of a
            whole-number type, and otherwise half the squared error.
        optimiser: A function from the weights to an optimiser. By default Adam, at a steady
            `learning_rate` of 0.003.
    """
    if not isinstance(candidates, Iterable) or isinstance(candidates, str | nn.Sequential):
        raise InputError("candidates must be a list or a dict of modules, not a single one.")
    if not (named := with_names(candidates)):
        raise InputError("There are no candidates; give a list or a dict of modules.")
    shown = Display(verbose, compiles=False)
    protocol = Protocol(
        loader,
        epochs=epochs,
        score=score,
        loss=loss,
        optimiser=optimiser,
        learning_rate=learning_rate,
        random_state=random_state,
    )
    for name, candidate in named:  # all of them first, so that a slip wastes no training
        try:
            protocol.check(candidate)
        except InputError as error:
            raise InputError(f"Candidate {name!r}: {error}") from error

    def trained(number: int, candidate: Any) -> Outcome:
        stage = f"training candidate {number} of {len(named)}"
        return protocol.run(
            candidate, lambda epoch: shown.show(Progress(f"{stage}, epoch {epoch}"))
        )

    with shown:
        found = [(name, trained(i, each)) for i, (name, each) in enumerate(named, start=1)]
    found.sort(key=lambda pair: pair[1].score)
    return Ranking(
        names=tuple(name for name, _ in found),
        scores=tuple(each.score for _, each in found),
        losses=tuple(each.losses for _, each in found),
        failures={name: each.failure for name, each in found if each.failure},
    )
