"""What is known of the evidence, and why the fit stopped, in plain words."""

import math
from collections.abc import Iterator

from occamgp.evidence import Evidence, best_known
from occamgp.fitted.target import TargetModel
from occamgp.inference import methods
from occamgp.likelihoods.one_hot import OneHot
from occamgp.runtime import budget

STOPS = {
    budget.TOLERANCE: "the lower bound is within the tolerance",
    budget.BOUNDED_EFFORT: "the bound on effort was reached",
    budget.TIME_LIMIT: "the time limit was reached",
    budget.INTERRUPTED: "interrupted; this is the best state so far",
}
_USEFUL = 0.5  # nats per row, which is what errors 65% larger would lose
OF_CODES = "a density of the one-hot codes, not a probability of the labels"


def is_from_below(evidence: Evidence) -> bool:
    """Whether the fit knows the evidence only from below."""
    return (
        methods.is_variational(evidence.method) or evidence.method == f"{OneHot.builtin_name} sgpr"
    )


def stop_in_words(target: TargetModel) -> str:
    if target.diagnostics.stop_reason == budget.TOLERANCE and is_from_below(target.evidence):
        return "more inducing points would gain less than the tolerance"
    if target.diagnostics.stop_reason == budget.TOLERANCE and not target.gp.likelihood.is_conjugate:
        return "more neighbours would gain less than the tolerance"
    return STOPS[target.diagnostics.stop_reason]


def evidence_from_below(evidence: Evidence) -> str:
    if not evidence.elbo > evidence.lower + 0.005:
        return f"proven to be at least {evidence.lower:,.2f} nats"
    error = f" +/- {evidence.elbo_stderr:,.2f}" * (evidence.elbo_stderr >= 0.005)
    proven = f"at least {evidence.lower:,.2f}" if evidence.lower > -math.inf else "nothing"
    return f"ELBO {evidence.elbo:,.2f}{error} nats, with {proven} proven"


def is_useful(evidence: Evidence, bound: float) -> bool:
    """Whether that proven end is near enough to the estimate to say anything."""
    return not abs(bound - evidence.estimate) > _USEFUL * evidence.rows


def proven_in_words(evidence: Evidence, digits: int) -> str:
    lower, upper = (f"{each:,.{digits}f}" for each in (evidence.lower, evidence.upper))
    if not is_useful(evidence, evidence.lower):
        return "without a useful bound: proving one would have taken too long"
    if not is_useful(evidence, evidence.upper):
        return f"proven to be at least {lower} nats"
    return f"proven between {lower} and {upper} nats"


def certificate_in_words(evidence: Evidence) -> str:
    ends = f"{evidence.probable_lower:,.2f} and {evidence.probable_upper:,.2f}"
    return f"between {ends} nats, except with probability {evidence.risk:g}"


def evidence_in_a_line(evidence: Evidence) -> str:
    bounded = is_useful(evidence, evidence.lower) and evidence.lower > -math.inf
    if evidence.stderr == 0:
        words = f"{evidence.estimate:,.1f}"
    elif is_from_below(evidence) or math.isnan(evidence.estimate):
        proven = bounded and not evidence.elbo > evidence.lower + 0.05
        words = (
            f"at least {evidence.lower:,.1f}" if proven else f"about {best_known(evidence):,.1f}"
        )
    else:
        words = f"about {evidence.estimate:,.1f}"
        words += f" and at least {evidence.lower:,.1f}" * bounded
    return f"{words} nats; for one target, higher is better"


def evidence_lines(evidence: Evidence) -> Iterator[tuple[str, str]]:
    if is_from_below(evidence):
        yield "Evidence", evidence_from_below(evidence)
        return
    yield "Evidence", proven_in_words(evidence, 2)
    if math.isnan(evidence.estimate):
        yield "", "no estimate"
    elif math.isnan(evidence.stderr):
        yield "", f"estimate {evidence.estimate:,.2f}, an approximation whose error is unknown"
    elif evidence.stderr == 0:
        yield "", f"exactly {evidence.estimate:,.2f}"
    else:
        gap = (evidence.estimate - evidence.lower) / evidence.rows
        above = f", {gap:.2g} per row above the lower bound" * is_useful(evidence, evidence.lower)
        yield "", f"estimate {evidence.estimate:,.2f} +/- {evidence.stderr:,.2f}{above}"
