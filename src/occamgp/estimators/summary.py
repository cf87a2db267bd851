"""What was chosen, why the fit stopped, and what to worry about, in plain words."""

import math

import numpy as np

from occamgp.auto import budget
from occamgp.auto.fit import Fit
from occamgp.auto.starts import NOISE_FLOOR, Scales
from occamgp.gp.inducing import JITTERS
from occamgp.gp.model import Data
from occamgp.kernels import Kernel, Stationary
from occamgp.kernels.stationary import NAMES
from occamgp.storage.regression import Account, Regression

_STOPS = {
    budget.TOLERANCE: "the lower bound is within the tolerance",
    budget.BOUNDED_EFFORT: "the bound on effort was reached",
    budget.TIME_LIMIT: "the time limit was reached",
    budget.INTERRUPTED: "interrupted; this is the best state so far",
}


def kernel_name(kernel: Kernel) -> str:
    """The name that `kernel=` takes, or else the kernel written out."""
    return NAMES.get(type(kernel)) or " ".join(repr(kernel).split())


def account_of(fit: Fit, data: Data, scales: Scales, tolerance: float) -> Account:
    best = fit.best()
    conclusion, floor = best.conclusion, NOISE_FLOOR * scales.target
    notes = []
    only_noise = -0.5 * data.rows * (math.log(2 * math.pi * scales.target) + 1)
    if not data.targets.any() and not data.scatter:
        notes.append("The target is constant, so the standard deviations mean little.")
    elif not best.cut_short and conclusion.evidence.estimate < only_noise + 3:
        notes.append("The model does no better than one that explains everything as noise.")
    if best.noise_variance < 1.01 * floor:
        cause = "rows repeat exactly, which inflates the evidence"
        if data.scatter > floor * (data.rows - len(data)) * 1e-6 or data.rows == len(data):
            cause = "the model takes the targets to be free of noise"
        notes.append(f"The noise variance is at its floor, 1e-6 of the target's variance: {cause}.")
    if best.noise_raised:
        notes.append(
            f"The noise variance was held above {best.noise_variance:.3g} or so, because the "
            "covariance matrix could not be factorised with less."
        )
    if conclusion.jitter > JITTERS[0]:
        notes.append("The inducing points needed extra jitter; the bounds still hold.")
    if not conclusion.gap <= tolerance * data.rows:
        notes.append(
            f"The tolerance of {tolerance:g} nats per row was not reached, so the model may be "
            "further from the exact GP than you asked; the bounds still hold."
        )
    if best.cut_short:
        notes.append("Training ended before it converged; better hyperparameters may exist.")
    return Account(
        stop_reason=fit.stop_reason(),
        tolerance=tolerance,
        path=best.path,
        distinct_rows=len(data),
        inducing=conclusion.inducing,
        neighbours=conclusion.neighbours,
        cg_steps=conclusion.cg_steps,
        jitter=conclusion.jitter,
        noise_floor=floor,
        tried=[(kernel_name(result.kernel), result.score) for result in fit.results.values()],
        warnings=notes,
    )


def _printable(name: str) -> str:
    return name if name and name.isprintable() else repr(name)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def _kernel_lines(model: Regression) -> list[tuple[str, str]]:
    kernel = model.kernel
    if not isinstance(kernel, Stationary) or type(kernel) not in NAMES:
        return [("Kernel", kernel_name(kernel))]
    lines = [("Kernel", f"{kernel_name(kernel)}, variance {kernel.variance:.4g}")]
    lengths = np.broadcast_to(kernel.lengthscale, model.posterior.centre.shape)
    names = model.feature_names or [f"x{position}" for position in range(len(lengths))]
    pairs = [f"{_printable(name)} {value:.4g}" for name, value in zip(names, lengths, strict=True)]
    for start in range(0, len(pairs), 5):
        lines.append(("" if start else "Lengthscales", ", ".join(pairs[start : start + 5])))
    return lines


def _evidence_lines(model: Regression) -> list[tuple[str, str]]:
    evidence = model.evidence
    bracket = f"proven between {evidence.lower:,.2f} and {evidence.upper:,.2f} nats"
    if math.isnan(evidence.estimate):
        return [("Evidence", bracket), ("", "no estimate")]
    if evidence.stderr == 0:
        return [("Evidence", bracket), ("", f"exactly {evidence.estimate:,.2f}")]
    gap = (evidence.estimate - evidence.lower) / evidence.rows
    estimate = f"estimate {evidence.estimate:,.2f} +/- {evidence.stderr:,.2f}"
    return [("Evidence", bracket), ("", f"{estimate}, {gap:.2g} per row above the lower bound")]


def summarise(model: Regression) -> str:
    account, rows = model.account, model.evidence.rows
    data = _count(rows, "row")
    if account.distinct_rows < rows:
        data += f" ({account.distinct_rows:,} distinct)"
    data += f", {_count(len(model.posterior.centre), 'input')}"
    method = model.evidence.method
    if account.neighbours:
        method += f", {account.neighbours} per row"
    if account.inducing:
        method += f", {_count(account.inducing, 'inducing point')}"
        method += f" with relative jitter {account.jitter:g}"
    lines = [("Data", f"{data}, target {_printable(model.target_name)}"), *_kernel_lines(model)]
    lines += [
        ("Mean", f"{model.mean:.6g}"),
        ("Noise", f"variance {model.noise_variance:.4g} (floor {account.noise_floor:.2g})"),
        ("Method", f"{method}; ran on {account.path}"),
        *_evidence_lines(model),
    ]
    best: dict[str, float] = {}
    for name, score in sorted(account.tried, key=lambda pair: -pair[1]):
        best.setdefault(name, score)
    if len(best) > 1 and set(best) <= set(NAMES.values()):
        others = [f"{name} {score:,.1f}" for name, score in best.items()][1:]
        lines.append(("Runners-up", ", ".join(others)))
    lines.append(("Stopped", f"{account.stop_reason}: {_STOPS[account.stop_reason]}"))
    lines += [("Warning", note) for note in account.warnings]
    return "\n".join(f"{label:<14}{text}" for label, text in lines)
