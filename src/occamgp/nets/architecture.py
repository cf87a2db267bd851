"""Learning which layers tasks should share, and how wide each should be, in one training run."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from occamgp.nets.approximation import Problem
from occamgp.nets.batches import Batches, Loader
from occamgp.nets.branches import ONLY_TASK, branched
from occamgp.nets.calling import gradients_on, seeded
from occamgp.nets.descent import Descent, epochs_for
from occamgp.nets.pruning import LearnedArchitecture, Search
from occamgp.nets.training import due
from occamgp.runtime import progress
from occamgp.runtime.budget import Progress

_STEPS, _FEWEST_EPOCHS, _UPDATES, _BURN_IN = 4000, 30, 50, 0.05
_DECIDED = 0.7  # of the steps; the rest train the architecture that was found


def learn_architecture(
    model: nn.Module,
    loader: Loader,
    *,
    heads: Mapping[str, nn.Module] | None = None,
    likelihood: Any = "auto",
    epochs: int | None = None,
    learning_rate: float = 0.05,
    random_state: int | None = None,
    verbose: bool | str = "auto",
) -> LearnedArchitecture:
    """Train a copy of a generous network, while the evidence chooses its sharing and its widths.

    Args:
        model: An `nn.Sequential` of linear layers, convolutions and modules without weights.
        heads: By task, the last layer, which follows `model`. The loader's targets are then a dict
            by task, with NaN or -100 where one is missing.
        epochs: By default enough for 4,000 steps.
        learning_rate: Adam's at the start, in units of the prior's standard deviations.

    The other arguments are those of `train`.
    """
    shown, (branches, names) = progress.Display(verbose, compiles=False), branched(model, heads)
    with seeded(random_state), gradients_on():
        problem = Problem(branches, batches := Batches(loader), likelihood=likelihood)
        epochs, search = (
            epochs_for(epochs, batches, _STEPS, _FEWEST_EPOCHS),
            Search(branches, problem),
        )
        descent = Descent(search, batches, epochs, learning_rate)
        last = max(1, round(_DECIDED * epochs * batches.per_epoch))
        updates = due(last, _UPDATES, _BURN_IN) | due(round(1.25 * last), _UPDATES // 6, 0.8)
        with shown, descent.running(lambda: None):
            for step in descent.steps(search.loss):
                if step in updates:
                    search.decide() if step == last else search.update()
                    epoch = step // batches.per_epoch
                    shown.show(
                        Progress(f"learning the architecture, epoch {epoch:,} of {epochs:,}")
                    )
    found: Any = search.result(names)
    return (
        found
        if heads is not None
        else LearnedArchitecture(found.model[ONLY_TASK], found.shared, found.widths)
    )
