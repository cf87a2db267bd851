"""The search for structure as a step of a fit, under any likelihood."""

from dataclasses import replace

from occamgp.errors import NumericalError
from occamgp.inference.base import Inference
from occamgp.inference.candidate import Candidate
from occamgp.inference.schedule import Schedule
from occamgp.inference.stand_ins import StandInVecchia
from occamgp.inference.variational import Variational
from occamgp.runtime.run import Run
from occamgp.selection.fields import FieldSearch
from occamgp.selection.long_tables import searched_rows
from occamgp.selection.proposals import Proposal, Trained
from occamgp.selection.structure import StructureSearch
from occamgp.selection.tasks import Task, pseudo_task
from occamgp.selection.wide import needs_ties


def propose_structure(
    task: Task, plain: Proposal, trained: Trained | None, run: Run
) -> list[Proposal]:
    """Those that may beat the `plain` kernel, which a variational fit has `trained` first."""
    data = searched_rows(task.data, run.policy)
    factorises = plain.inference is None or plain.inference.factorises
    if not factorises or needs_ties(data, task.scales, plain.starts, run.policy):
        return []
    if not task.gp.likelihood.is_conjugate:
        assert trained is not None
        try:
            return _on_pseudo_data(task, trained, run)
        except NumericalError:
            return []
    # The search moves the plain candidate too, which must not happen to one that is trained.
    start = plain.candidate.moved_to(plain.candidate.point) if trained else plain.candidate
    found = StructureSearch(task.on(data), run).search(plain.starts, start)
    found = FieldSearch(task, run).beside(found, plain.starts, start)
    return [
        Proposal(each.candidate, each.starts, structure=(each.gain, each.penalty)) for each in found
    ]


def _on_pseudo_data(task: Task, plain: Trained, run: Run) -> list[Proposal]:
    """The search under Gaussian noise proposes a kernel, and the variational bound will decide."""
    gp, inference = plain.inferred.gp, plain.proposal.inference
    pseudo, recorded = pseudo_task(task, plain.inferred, run), len(run.budget.trace)
    starts = pseudo.starts(gp.kernel)
    found = next(iter(StructureSearch(pseudo, run).search(starts, starts.first)), None)
    del run.budget.trace[recorded:]  # those values were of the stand-ins
    if found is None or found.gain < found.penalty:
        return []
    starts = task.starts(found.candidate.gp.kernel)
    candidate = starts.first.moved_to(replace(gp, kernel=starts.first.template.kernel).theta)
    structure = found.gain, run.policy.confirming_share * found.penalty
    return [Proposal(candidate, starts, going_on(inference, candidate), structure=structure)]


def going_on(inference: Inference | None, candidate: Candidate) -> Inference:
    """For another kernel, from the sites or the size that `inference` has reached."""
    if isinstance(inference, StandInVecchia):
        return StandInVecchia(inference.data, inference.run, inference)
    assert isinstance(inference, Variational) and inference.schedule is not None
    schedule = Schedule(inference.schedule.bound, candidate, count=inference.schedule.count)
    return type(inference)(inference.data, inference.run, schedule)
