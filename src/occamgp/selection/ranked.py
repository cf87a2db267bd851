"""The proposal of a kernel for everyday tables: smooth, tree-like, additive and linear parts."""

from dataclasses import replace

import numpy as np

from occamgp.inference import costs
from occamgp.inference.blockwise import Blockwise, blocks_of
from occamgp.inference.candidate import Candidate
from occamgp.kernels import (
    Effects,
    Kernel,
    Linear,
    Matern12,
    Matern32,
    Matern52,
    SquaredExponential,
    Stationary,
    Trees,
)
from occamgp.kernels.geometry import Compression
from occamgp.runtime.run import Run
from occamgp.selection.automatic import may_be_dense
from occamgp.selection.occam import NEGLIGIBLE
from occamgp.selection.pilot import Pilot
from occamgp.selection.proposals import Proposal
from occamgp.selection.tasks import Task

_STRAIGHT = 2.0  # spreads from an input's median, beyond which the smooth part draws it in
_STRAIGHT_RANGES = 1.0  # beyond the training rows, for which the linear part carries on
_SAMPLE, _ROWS_PER_CODE = 50_000, 3
_NOISE_FREE = 1e-4  # of the target's variance


def smooth_part(task: Task, columns: list[int] | None = None) -> Kernel:
    """A Matern 5/2 that no long tail of an input can mislead, for all inputs or these `columns`."""
    seen, ordered = columns or range(len(task.scales.inputs)), set(task.scales.ordered)
    middles, widths = task.data.centre.tolist(), (_STRAIGHT * task.scales.inputs).tolist()
    tails = (
        Compression(i, middles[c], widths[c], middles[c])
        for i, c in enumerate(seen)
        if c in ordered
    )
    return Matern52().compressing(tails)


def possible_codes(task: Task) -> list[int]:
    """The inputs whose whole numbers repeat, as those of a store or a subject would."""
    inputs = task.data.inputs[:_SAMPLE].cpu().numpy()
    whole = (column for column in task.scales.ordered if not np.any(inputs[:, column] % 1))
    return [c for c in whole if 3 <= len(np.unique(inputs[:, c])) <= len(inputs) / _ROWS_PER_CODE]


def ranked_kernel(task: Task) -> Kernel:
    inputs, seam = task.data.inputs, task.scales.seam
    rough: list[Kernel] = [Trees(), Effects()]
    if seam is not None:
        rough = [each.on(c for c in range(inputs.shape[1]) if c != seam) for each in rough]
    found = smooth_part(task) + rough[0] + rough[1]
    if codes := possible_codes(task):
        (intercepts := Effects()).rank_among(inputs[:, codes], np.ones(len(codes), dtype=bool))
        found += intercepts.on(codes)
    if (numeric := task.scales.ordered) and task.gp.mean.covariance is None:
        found += Linear().levelling_off(inputs[:, numeric], _STRAIGHT_RANGES).on(numeric)
    return found


def suits_ranks(task: Task, run: Run) -> bool:
    """One input has no interactions, and the plain kernels already offer it every roughness."""
    varying, policy = int(np.sum(~task.scales.constant)), run.policy
    enough = policy.ranked_from <= len(task.data) and task.priors
    return enough and 2 <= varying <= policy.most_ranked_inputs


def has_time_for_ranks(pilot: Pilot, run: Run) -> bool:
    """Its final solve cannot be cut short, and takes several times a plain kernel's."""
    model = pilot.model
    dense = may_be_dense(model.data, run.policy)
    return run.budget.has_time_for(
        2 * costs.cholesky(model) if dense else 20 * costs.product(model)
    )


def _is_smooth(plain: Candidate, task: Task) -> bool:
    """Whether it passes through every row, which leaves nothing for a rough part."""
    exactly = plain.gp.noise.variance < _NOISE_FREE * task.scales.target
    return exactly and not isinstance(plain.template.kernel, Matern12 | Matern32)


class RankedSearch:
    """Under Gaussian noise, it sets the kernel of ranks against plain ones on a block of rows."""

    def __init__(self, task: Task, run: Run) -> None:
        self._task, self._run, self._inference = task, run, Blockwise(task.data, run)
        self._block = blocks_of(len(task.data), run.policy)[:1]

    def _optimised(self, candidate: Candidate, most: int) -> Candidate:
        recorded = len(trace := self._run.budget.trace)
        self._inference.optimise_on(candidate, self._block, most)
        del trace[recorded:]  # those values were of one block
        return candidate

    def against(self, plain: Candidate) -> tuple[Candidate, float] | None:
        """It, and the nats per row by which it leads; None if it is clearly behind.

        It holds a Matern 5/2, so only a smoother kernel can lead it by more than its Occam factor.
        """
        task, policy, rows = self._task, self._run.policy, self._block[0].stop
        if _is_smooth(plain, task) or not self._run.budget.allows(0.0):
            return None
        own = plain.template.kernel
        assert isinstance(own, Stationary)
        smoothest = own.as_kind(SquaredExponential, afresh=True)
        rival = plain.value
        if len(task.data) > policy.exact_search_up_to:  # the plain kernels are still to be searched
            start = replace(task.starts(smoothest).first, ties=plain.ties).moved_to(plain.point)
            rival = self._optimised(start, policy.glance).value
        starts = task.starts(ranked_kernel(task))
        point, of_noise = starts.likeliest(0.0).point, task.gp.noise.form.size + 1
        point[-of_noise:] = plain.point[-of_noise:]
        point[-1] = max(point[-1], (point[-1] + starts.usual[-1]) / 2)
        candidate = starts.first.moved_to(point)
        # Its rough parts gain as the rows get denser, which a block does not show.
        later = policy.ranked_handicap * (rows < len(task.data) <= policy.dense_up_to)
        for most, allowance in ((policy.glance, 0.05), (2 * policy.glance, 0.0)):
            lead = (self._optimised(candidate, most).value - rival) / rows + later
            if not lead > -allowance - NEGLIGIBLE / rows:
                return None
            if self._inference.converged:
                break
        return candidate, lead


def repays_its_cost(ranked: Proposal, plain: Candidate, task: Task, run: Run) -> bool:
    """On a table that is too long for dense algebra, where a sum of four parts is slow.

    It is optimised, and must then lead by each row's neighbours, on which such inference rests.
    """
    rival, margin = (
        Pilot(task, plain, run).evidence(),
        run.policy.least_ranked_gain * task.data.rows,
    )
    if Pilot(task, ranked.candidate, run).evidence() < rival - 2 * margin:
        return False  # more blocks would not make that up
    Blockwise(task.data, run).optimise(ranked.candidate)
    ranked.optimised = True
    run.budget.trace.clear()  # those values were of some rows
    return Pilot(task, ranked.candidate, run).evidence() > rival + margin
