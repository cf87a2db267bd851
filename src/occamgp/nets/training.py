"""Training a network by its evidence, with no validation set."""

import math
from typing import Any

from torch import nn

from occamgp.nets.batches import Loader
from occamgp.nets.calling import returned, seeded
from occamgp.nets.descent import Descent, epochs_for
from occamgp.nets.laplace import Laplace, Precision, problem_for
from occamgp.nets.tuning import EvidenceTuner
from occamgp.runtime import progress
from occamgp.runtime.budget import Progress

_STEPS, _FEWEST_EPOCHS = 5000, 30
_UPDATES, _BURN_IN = 30, 0.1
_SETTLED = 0.8  # of the steps, after which they are a tenth as long as at first


def due(last: int, count: int, burn_in: float) -> set[int]:
    """At most `count` evenly spread whole numbers up to `last`, after a share of them."""
    return {math.ceil(last * (1 - (1 - burn_in) * i / count)) for i in range(count)}


def train(
    model: nn.Module,
    loader: Loader,
    *,
    likelihood: Any = "auto",
    curvature: str = "auto",
    layers: str = "all",
    prior_precision: Precision = None,
    noise_variance: Any = None,
    epochs: int | None = None,
    learning_rate: float = 0.01,
    random_state: int | None = None,
    verbose: bool | str = "auto",
) -> Laplace:
    """Train `model` in place, while the evidence sets each layer's weight decay and the noise.

    The model ends with the weights of the best evidence, as it does after Ctrl-C, which is raised
    again.

    Args:
        epochs: By default enough for 5,000 steps, and at least 30.
        learning_rate: Adam's at the start; it falls along half a cosine.
        random_state: Seeds the shuffling and any dropout. Without it, torch's own generator does.
        verbose: Whether to show progress on standard error; "auto" does so on a terminal.

    The other arguments are those of the `Laplace` that is returned.
    """
    shown = progress.Display(verbose, compiles=False)
    with seeded(random_state):
        problem = problem_for(
            model,
            loader,
            likelihood=likelihood,
            curvature_kind=curvature,
            layers=layers,
            prior_precision=prior_precision,
            noise_variance=noise_variance,
        )
        epochs = epochs_for(epochs, problem.batches, _STEPS, _FEWEST_EPOCHS)
        tuner = EvidenceTuner.from_problem(problem)
        descent = Descent(problem.network.snapshot.model, problem.batches, epochs, learning_rate)
        updates = {epoch * problem.batches.per_epoch for epoch in due(epochs, _UPDATES, _BURN_IN)}
        with shown, descent.running(tuner.restore):
            for step in descent.steps(lambda x, y: tuner.loss(returned(descent.model, x), y)):
                if step in updates:
                    stage = f"training, epoch {step // problem.batches.per_epoch:,} of {epochs:,}"
                    shown.show(
                        Progress(stage, tuner.update(settled=step >= _SETTLED * max(updates)))
                    )
    return tuner.finish()
