"""A map's errors with whole blocks left out, which are those to expect in a gap between rows."""

import math

import numpy as np
import torch

from occamgp.algebra import leave_one_out
from occamgp.algebra.finite import FiniteGP
from occamgp.errors import NumericalError
from occamgp.inference import costs, sizes
from occamgp.runtime.run import Run
from occamgp.selection.tasks import Task
from occamgp.tiles.finders import halved

_HALVINGS, _FEWEST_EACH = 4, 5


def _blocks(task: Task, size: int) -> torch.Tensor:
    """(size,) numbers for the first rows, which fall into equally many on each side of each cut."""
    scales, inputs = task.scales, task.data.inputs[:size]
    assert scales.place is not None
    flat = scales.sphere is not None and scales.seam is None
    places = scales.sphere.coordinates(inputs) if scales.sphere and flat else inputs
    depth = min(_HALVINGS, int(math.log2(size / _FEWEST_EACH)))
    rows = halved(places[:, list(scales.place)].cpu().numpy(), depth)[0]
    found = np.empty(rows.size, np.int64)
    found[rows] = np.arange(len(rows))[:, None]
    return torch.from_numpy(found[:size]).to(inputs.device)


def _in_own_units(task: Task, errors: leave_one_out.Errors) -> list[float]:
    """The RMSE of the median, and the 95% intervals' coverage, over the rows that were tried."""
    rows = task.merged
    assert rows is not None
    residuals, deviations = (each.cpu().numpy() for each in errors)
    centres = task.data.targets[: len(residuals)].cpu().numpy() - residuals * deviations
    centres, warp = centres + task.gp.mean.constant[0], task.gp.noise.output_warp
    tried = rows.group < len(centres)
    medians = (centres if warp is None else warp.inverse(centres))[rows.group[tried]]
    error = np.sqrt(np.mean((medians - rows.targets[tried]) ** 2))
    return [float(error), leave_one_out.coverage(errors.residuals)[0.95]]


def blocks_left_out(task: Task, model: FiniteGP, run: Run) -> list[float] | None:
    """As `Diagnostics.blocks`; None if the rows are on no map, or there is no time."""
    policy, some = run.policy, (run.policy.left_out_rows, run.policy.cheap_neighbours)
    if task.scales.place is None or task.merged is None or len(model) < 4 * _FEWEST_EACH:
        return None
    exactly = len(model) <= policy.train_exactly_up_to
    cost = 2 * costs.cholesky(model) if exactly else costs.conditionals(model, *some)
    if not run.budget.take(2 * cost, final=True):
        return None
    # Across a gap, more rows than these would say little more.
    blocks = _blocks(task, size := min(len(model), policy.long_table))
    try:
        if exactly:
            whole, single = (
                leave_one_out.groups_exactly(model, blocks),
                leave_one_out.exactly(model),
            )
        else:
            thinned = model.of(model.data.sample(size))
            whole = leave_one_out.groups_locally(
                thinned, blocks, *some, sizes.strata(model, policy)
            )
            single = leave_one_out.locally(model, some[0], policy.left_out_neighbours)
    except NumericalError:
        return None
    return [int(blocks.max()) + 1, *_in_own_units(task, whole), _in_own_units(task, single)[0]]
