"""A fit's long steps as records, from which it can be replayed.

Every choice goes by counted work. So a fit that is handed the results of its long steps takes the
same path as the one that recorded them, and at their end is in just the same state.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.observed import Observed
from occamgp.algebra.streamed import Leg
from occamgp.errors import NumericalError
from occamgp.model.gp import GP
from occamgp.numerics.cg import Operator
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector
from occamgp.runtime.budget import BOUNDED_EFFORT, TIME_LIMIT, Budget, Record

_REFUSALS = (None, BOUNDED_EFFORT, TIME_LIMIT)


class WarmStart(Protocol):
    """What an objective carries from one evaluation to the next."""

    weights: Tensor | None


def _recalled(budget: Budget, key: Sequence[object], compute: Callable[[], Record]) -> Record:
    """With what `compute` does to the budget."""
    assert budget.journal is not None
    before = len(budget.brackets)

    def recorded() -> Record:
        record = compute()
        record["budget"] = np.array([budget.spent, _REFUSALS.index(budget.refusal)])
        return record | {"brackets": np.array(budget.brackets[before:]).reshape(-1, 3)}

    record = budget.journal.recalled([budget.spent, *key], recorded)
    budget.spent, refusal = record["budget"].tolist()
    budget.refusal = budget.refusal if budget.refusal == TIME_LIMIT else _REFUSALS[int(refusal)]
    if budget.refusal == TIME_LIMIT:  # a restart may have time for more
        budget.journal.discard()
    budget.brackets[before:] = map(tuple, record["brackets"].tolist())
    return record


def _recalled_or_raised(
    budget: Budget, key: Sequence[object], compute: Callable[[], Record], failure: str
) -> Record:
    """A step that broke down records nothing but the budget, and breaks down again on a restart."""

    def guarded() -> Record:
        with suppress(NumericalError):
            return compute()
        return {}

    record = _recalled(budget, key, guarded)
    if record.keys() == {"budget", "brackets"}:
        raise NumericalError(failure)
    return record


def _name_of(model: FiniteGP | Observed, gp: GP) -> list[object]:
    """The covariances are there to notice that the code of a user's kernel has changed."""
    tiles, some = model.tiles, model.points[:8]
    return [len(model), gp.theta, tiles.block(some, some).cpu().numpy()]


def evaluation(
    budget: Budget,
    objective: Callable[[FiniteGP], Evaluation],
    model: FiniteGP,
    warm: WarmStart | None,
) -> Evaluation:
    """objective(model). Its curvature joins the record if that is asked for before the next."""
    if budget.journal is None:
        return objective(model)
    live: list[Evaluation] = []

    def compute() -> Record:
        record: Record = {}
        try:
            live.append(found := objective(model))
        except NumericalError:
            pass
        else:
            record["value"] = np.array([found.value, found.curvature is not None])
            record["gradient"] = found.gradient.copy()
        if warm is not None and warm.weights is not None:
            record["weights"] = warm.weights.cpu().numpy()
        return record

    record = _recalled(budget, _name_of(model, model.gp), compute)
    if warm is not None and "weights" in record:
        warm.weights = model.targets.new_tensor(record["weights"])

    def part(name: str) -> Vector:
        if name == "curvature" and live and live[0].curvature is not None:
            record[name] = live[0].curvature()
        if name not in record:
            raise NumericalError("the objective broke down here")
        return record[name].copy()

    value, curved = part("value").tolist()
    return Evaluation(value, part("gradient"), (lambda: part("curvature")) if curved else None)


def products(budget: Budget, model: FiniteGP) -> Operator:
    """`model.multiply`."""
    if budget.journal is None:
        return model.multiply

    def multiply(right: Tensor) -> Tensor:
        key = [*_name_of(model, model.gp), right.cpu().numpy()]
        record = _recalled(budget, key, lambda: {"image": model.multiply(right).cpu().numpy()})
        return right.new_tensor(record["image"])

    return multiply


def step(budget: Budget, gp: GP, rows: Observed, compute: Callable[[], Record]) -> Record:
    """Any other step on a GP at these rows. It must change nothing but the budget."""
    if budget.journal is None:
        return compute()
    return _recalled_or_raised(budget, _name_of(rows, gp), compute, "the objective broke down here")


def legs(budget: Budget, model: FiniteGP, inducing: Tensor, blocks: int) -> Leg:
    """For a `Streamed` like the `model`. Each leg is also reported."""

    def leg(name: str, start: int, totals: list[Tensor], add: Callable[[], int]) -> int:
        budget.report(f"{name} all the rows, block {start + 1:,} of {blocks:,}")
        if budget.journal is None:
            return add()

        def compute() -> Record:
            stop = {"stop": np.array([add()])}
            return stop | {str(i): total.cpu().numpy().copy() for i, total in enumerate(totals)}

        key = [*_name_of(model, model.gp), inducing.cpu().numpy(), name, start]
        failure = "the inducing points do not suit some rows"
        record = _recalled_or_raised(budget, key, compute, failure)
        for i, total in enumerate(totals):
            total.copy_(torch.from_numpy(record[str(i)]))
        return int(record["stop"][0])

    return leg
