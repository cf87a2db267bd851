"""How a fit went, and what to worry about, in plain words."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from occamgp.estimators.checking import Checked
from occamgp.fitted.target import Diagnostics
from occamgp.inference.state_space import StateSpace
from occamgp.kernels.base import parts_of
from occamgp.kernels.text import unparse
from occamgp.likelihoods.gaussian import NOISE_FLOOR, Gaussian
from occamgp.numerals import rounded
from occamgp.parameters import LENGTHSCALE, NOISE, VARIANCE
from occamgp.runtime.budget import TOLERANCE
from occamgp.runtime.run import Run
from occamgp.selection.driver import Selection
from occamgp.selection.proposals import Trained
from occamgp.tables.table import listed
from occamgp.tiles import tiles_for

_MOST_RECORDED = 300
_FILTER = "a compiled Kalman filter"


def _limits(selection: Selection, names: list[str]) -> Iterator[str]:
    best, flags = selection.best, selection.task.flags
    meanings = {
        (LENGTHSCALE, False): "the model relates only equal values. If those are codes, name the "
        "column in categorical",
        (LENGTHSCALE, True): "the model sees no effect. You can leave that out",
        (VARIANCE, False): "the kernel explains nothing. Try another, or other inputs",
        (VARIANCE, True): "the target is close to a trend or a sum of separate effects. Far from "
        "the data the standard deviations mean little, so stay near it or try mean='linear'",
        (NOISE, True): "the kernel may be fixed at values that do not suit the data. Free them",
    }
    if len(list(parts_of(best.inferred.gp.kernel, list(range(len(names)))))) > 1:
        del meanings[LENGTHSCALE, True]  # another part may well see that input
        meanings[VARIANCE, False] = "one of the kernel's parts explains nothing. You can drop it"
    if selection.task.data.classes:  # those that do not overlap take it as high as it may go
        del meanings[VARIANCE, True]
    for (role, upper), meaning in meanings.items():
        columns = [column for r, column, u in best.at_limits if (r, u) == (role, upper)]
        # That a flag, or an input with a shared lengthscale, has no effect is no worry.
        expected = {*best.tied, *range(len(names) - flags, len(names))} if upper else set()
        if columns := [column for column in columns if column not in expected]:
            inputs = listed(names[column] for column in columns if column >= 0)
            subject = f"For {inputs}, the {role}" if inputs else f"The {role}"
            yield f"{subject} is at its {'upper' if upper else 'lower'} limit: {meaning}."


def _shortfalls(best: Trained, run: Run) -> Iterator[str]:
    if best.noise_raised:
        yield (
            f"The noise variance was held above {rounded(best.inferred.gp.noise.variance)} or so, "
            "because the covariance matrix could not be factorised with less. For closer fits, "
            "try a rougher kernel such as matern52."
        )
    if not best.within:
        yield (
            f"The tolerance of {run.tolerance:g} nats per row was not reached, so the model "
            "may be further from the exact GP than you asked; the bounds still hold. If the "
            "errors and intervals serve you, go on; otherwise allow more time or give fewer rows."
        )
    if best.cut_short:
        yield (
            "Training ended before it converged, so a better model may exist; raise or remove "
            "any time_limit."
        )


def _thinned(record: list[Any]) -> list[Any]:
    """Evenly, and with its last entry."""
    return record[:: -(len(record) // _MOST_RECORDED + 1)][::-1]


def diagnose(selection: Selection, run: Run, names: list[str], checked: Checked) -> Diagnostics:
    """`names` are the kernel's inputs."""
    best, task, inferred = selection.best, selection.task, selection.best.inferred
    merges = type(inferred.gp.likelihood) is Gaussian
    limits = _limits(selection, names) if checked.limits_matter else []
    return Diagnostics(
        stop_reason=selection.stop_reason,
        tolerance=run.tolerance,
        path=_FILTER
        if inferred.evidence.method == StateSpace.name
        else tiles_for(inferred.gp.covariance, task.data.centre).name,
        distinct_rows=len(task.data) if merges else 0,
        inducing=inferred.inducing,
        neighbours=inferred.neighbours,
        cg_steps=inferred.cg_steps,
        jitter=inferred.jitter,
        noise_floor=NOISE_FLOOR * task.scales.target if merges else 0.0,
        tried=[(unparse(kernel, names), score) for kernel, score in selection.tried],
        tied=best.tied,
        coverage=checked.coverage,
        warnings=list(dict.fromkeys([*checked.warnings, *limits, *_shortfalls(best, run)])),
        kernels=[
            (unparse(kernel, names), share)
            for kernel, share in selection.average.kernels
            if selection.searched
        ],
        unresolved=checked.unresolved,
        blocks=checked.blocks,
        structure=best.proposal.structure,
        trace=_thinned(run.budget.trace),
        brackets=_thinned(best.brackets),
    )


def after_update(old: Diagnostics, new: Diagnostics, added: int) -> Diagnostics:
    """What was said of the hyperparameters still holds, since they have not changed."""
    return replace(
        new,
        stop_reason=old.stop_reason if new.stop_reason == TOLERANCE else new.stop_reason,
        tried=[],
        structure=old.structure,
        kernels=old.kernels,
        unresolved=old.unresolved,
        blocks=old.blocks,
        added_rows=old.added_rows + added,
    )
