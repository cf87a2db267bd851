"""Training a network while it learns how much of each transformation its targets ignore."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError
from occamgp.estimators.invariant import Transforms
from occamgp.estimators.invariant_options import as_list, chain_from
from occamgp.invariance.inputs import Form
from occamgp.nets.approximation import Problem
from occamgp.nets.averaging import Copies, InvariantNet
from occamgp.nets.baselines import Augerino, Implicit
from occamgp.nets.batches import Batches, Loader
from occamgp.nets.calling import checked, gradients_on, seeded
from occamgp.nets.descent import Descent, epochs_for
from occamgp.nets.flips import with_flips
from occamgp.nets.laplace import Laplace
from occamgp.nets.multitask import observed
from occamgp.nets.range_methods import LastLayer, RangeMethod, WholeEvidence
from occamgp.nets.ranges import Ranges, starts_and_limits
from occamgp.nets.rows import Rows
from occamgp.nets.training import due
from occamgp.runtime import progress
from occamgp.runtime.budget import Progress
from occamgp.transforms.augmenter import MOST_CHANNELS
from occamgp.transforms.checks import check_own

LAPLACE, LAST_LAYER, AUGERINO, IMPLICIT = "laplace", "last_layer", "augerino", "implicit"
_STEPS, _FEWEST_EPOCHS, _BURN_IN = 1500, 10, 0.05
_LEAPS = 0.35, 0.5, 0.65  # shares of the rounds
_REWARD = 0.01


def _form(first: Rows, model: nn.Module) -> Form:
    """The shape of one input, as the invariant GPs name it: with channels last."""
    if not isinstance(first, Tensor):
        raise InputError(
            "Invariances are of one tensor of inputs; give batches that hold only that."
        )
    shape = tuple(first.shape[1:])
    if not first.is_floating_point() or not 1 <= len(shape) <= 3:
        raise InputError(
            "Invariances need floats: images (B, C, H, W) or (B, H, W), or signals (B, L) or "
            f"(B, C, L); got {tuple(first.shape)} of {first.dtype}."
        )
    if len(shape) == 3 and shape[2] <= MOST_CHANNELS < shape[0]:
        raise InputError(
            f"One input has shape {shape}, which looks like (H, W, C); put the channels first."
        )
    of_signals = any(isinstance(each, nn.Conv1d) for each in model.modules())
    if len(shape) == 2 and (shape[0] <= MOST_CHANNELS or of_signals):
        return Form(shape[1:])
    return Form((*shape[1:], shape[0]) if len(shape) == 3 else shape)


def _method(
    name: str, validation: Loader | None, reward: float | None
) -> Callable[[Problem, Copies], RangeMethod]:
    name = checks.one_of("method", name, (LAPLACE, LAST_LAYER, AUGERINO, IMPLICIT))
    if name == IMPLICIT and validation is None:
        raise InputError(f"method={name!r} needs validation=, a loader of rows not trained on.")
    if name != IMPLICIT and validation is not None:
        raise InputError(f"method={name!r} uses no validation rows; train on them too.")
    if name == AUGERINO:
        reward = checks.positive("reward", _REWARD if reward is None else reward, "of nats a row")
        return partial(Augerino, reward=reward)
    if reward is not None:
        raise InputError(f"Only method={AUGERINO!r} takes a reward; leave it out.")
    if validation is None:
        return WholeEvidence if name == LAPLACE else LastLayer
    held_out = Batches(validation, bare=True)

    def implicit(problem: Problem, copies: Copies) -> RangeMethod:
        observed([h.name for h in problem.observation.heads], problem.network.example, held_out)
        if held_out.first.shape[1:] != problem.batches.first.shape[1:]:
            raise InputError("The validation inputs must have the training inputs' shape.")
        return Implicit(problem, copies, held_out)

    return implicit


def _hand_over(found: InvariantNet, interrupt: KeyboardInterrupt) -> None:
    """There is no estimator to leave fitted, so the model and the exception carry the result."""
    vars(found.model)["invariances_"] = found.invariances_
    vars(interrupt)["network"] = found
    interrupt.add_note(
        f"The ranges so far are {found.extra_repr()}. They are kept as the model's invariances_, "
        "and the averaged network as this exception's network."
    )


def learn_invariances(
    model: nn.Module,
    loader: Loader,
    *,
    method: str = LAPLACE,
    transforms: Transforms = "affine",
    likelihood: Any = "auto",
    layers: str = "all",
    validation: Loader | None = None,
    reward: float | None = None,
    copies: int = 16,
    epochs: int | None = None,
    learning_rate: float = 0.01,
    random_state: int | None = None,
    verbose: bool | str = "auto",
) -> InvariantNet:
    """Train `model` in place, with the half-ranges of `transforms`, and return its average.

    Args:
        method: "laplace" raises the evidence of all the weights, and "last_layer" that of the last
            layer. "augerino" and "implicit" use none; the latter needs a `validation` loader.
        transforms: As for `InvariantGPClassifier`, and "horizontal_flip", "vertical_flip"
            or "flips".
        reward: Augerino's, for wide ranges; 0.01 by default.
        copies: Of each input in a training step; an even number.
        epochs: By default enough for 1,500 steps, and at least 10.

    The other arguments are those of `train`. Ctrl-C is raised again, with the result so far as its
    `network`, and leaves the ranges as the model's `invariances_`.
    """
    shown, make = progress.Display(verbose, compiles=False), _method(method, validation, reward)
    if checks.count("copies", copies, least=2) % 2:
        raise InputError(f"copies come in mirrored pairs, so it must be even; got {copies}.")
    if isinstance(model := checked(model), InvariantNet):
        raise InputError("This network is already averaged; give its .model to train on.")
    with seeded(random_state):
        with gradients_on():
            batches = Batches(loader, bare=True)
            form = _form(batches.first, model)
            chain = chain_from(with_flips(as_list(transforms)), form)
            if not chain.ranges:
                raise InputError("There are no transforms to learn; name some, or use nets.train.")
            epochs = epochs_for(epochs, batches, _STEPS, _FEWEST_EPOCHS)
            views = Copies(chain, starts_and_limits(chain)[0], copies, signals=form.is_flat)
            check_own(chain, views.planes(batches.first))
            problem = Problem(model, batches, likelihood=likelihood, layers=layers, views=views)
            trainer, descent = make(problem, views), Descent(model, batches, epochs, learning_rate)
        if method == LAPLACE:
            problem.warn()
        vars(model).pop("invariances_", None)  # of an earlier run that was interrupted
        due_after = due(epochs * batches.per_epoch, trainer.rounds, _BURN_IN)
        count, history = trainer.rounds_before + len(due_after), [views.ranges]
        ranges = Ranges(chain, count)
        leaps = {round(share * count) for share in _LEAPS}
        among = (step for step in descent.steps(trainer.loss) if step in due_after)
        try:
            with shown, descent.running(problem.network.snapshot.restore):
                for _ in itertools.chain(range(trainer.rounds_before), among):
                    views.ranges = ranges.ascend(trainer.gradient())
                    if len(history) in leaps:
                        views.ranges = ranges.leap(trainer)
                    problem.network.snapshot.refresh()
                    history.append(views.ranges)
                    shown.show(
                        Progress(f"learning invariances, round {len(history) - 1} of {count}")
                    )
            found = InvariantNet(model, views, form.shape, history)
            if method in (LAPLACE, LAST_LAYER):
                layers = layers if method == LAPLACE else "last"
                with gradients_on():
                    final = Problem(
                        model, batches, likelihood=likelihood, layers=layers, views=found.views
                    )
                found.evidence_ = Laplace.from_problem(final).evidence_
        except KeyboardInterrupt as interrupt:
            views.ranges = history[-1]  # those that go with the weights that were put back
            _hand_over(InvariantNet(model, views, form.shape, history).eval(), interrupt)
            raise
        return found.eval()
