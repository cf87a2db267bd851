"""Ranking models by their evidence, and how sure that order is."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from occamgp.errors import InputError
from occamgp.evidence import LAPLACE, PREQUENTIAL, Evidence, best_known

_VERDICTS = ("open", "likely", "proven")  # weakest first
_STANDARD_ERRORS = 3
_NOTE = (
    "In nats. Proven means by the bounds, at the fitted hyperparameters; likely, by "
    f"{_STANDARD_ERRORS} standard errors."
)
_ELBO_NOTE = "An ELBO may lie far below the evidence: it can show a model better, but never worse."
_LAPLACE_NOTE = "A network's Laplace estimate has an unknown error, so its place is always open."
_PREQUENTIAL_NOTE = (
    "An estimate from training losses tends to be low, so it cannot show a model worse."
)


def with_names(models: Mapping[str, Any] | Iterable[Any]) -> list[tuple[str, Any]]:
    if isinstance(models, Mapping):
        return [(str(name), model) for name, model in models.items()]
    return [(f"model {number}", model) for number, model in enumerate(models)]


def in_columns(table: Sequence[Sequence[str]]) -> list[str]:
    """The lines of rows that hold a name, some numbers and a remark."""
    table = [(name if name.isprintable() else repr(name), *rest) for name, *rest in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), remark]).rstrip()
        for name, *numbers, remark in table
    ]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Models from the highest evidence to the lowest. Print it for a table.

    Attributes:
        names, evidences: Of each model.
        verdicts: For each but the last, how sure it is to beat all those below it: "proven" by
            the bounds, "likely" from the estimates, or "open". Proven means at the fitted
            hyperparameters; better ones may exist.
    """

    names: tuple[str, ...]
    evidences: tuple[Evidence, ...]
    verdicts: tuple[str, ...]

    def __str__(self) -> str:
        table = [("model", "estimate", "behind", "lower", "upper", "beats those below")]
        for name, each, verdict in zip(
            self.names, self.evidences, (*self.verdicts, ""), strict=True
        ):
            estimate = _nats(each.estimate) + f" +/- {each.stderr:,.2f}" * (each.stderr > 0)
            if math.isnan(each.estimate) and not math.isnan(each.elbo):
                estimate = f"ELBO {_nats(each.elbo)}"
            behind = _nats(best_known(self.evidences[0]) - best_known(each))
            table.append((name, estimate, behind, _nats(each.lower), _nats(each.upper), verdict))
        notes = [_NOTE, *[_ELBO_NOTE] * any(row[1].startswith("ELBO") for row in table)]
        notes += [_LAPLACE_NOTE] * any(map(_is_laplace, self.evidences))
        notes += [_PREQUENTIAL_NOTE] * any(map(_is_prequential, self.evidences))
        return "\n".join([*in_columns(table), "", *notes])


def _is_laplace(evidence: Evidence) -> bool:
    return evidence.method.startswith(LAPLACE)


def _is_prequential(evidence: Evidence) -> bool:
    return evidence.method.startswith(PREQUENTIAL)


def _nats(value: float) -> str:
    return "none" if math.isnan(value) else f"{value:,.2f}"


def _verdict(better: Evidence, worse: Evidence) -> str:
    def rounding(a: float, b: float) -> float:
        return 1e-6 * (abs(a) + abs(b) + 2 * better.rows)

    if better.lower - worse.upper > rounding(better.lower, worse.upper):
        return "proven"
    # The better one's ELBO will do in place of an estimate, as its evidence is higher still.
    value = best_known(better)
    spread = better.elbo_stderr if math.isnan(better.estimate) else better.stderr
    error = _STANDARD_ERRORS * math.hypot(spread, worse.stderr)
    apart = value - worse.estimate > error + rounding(value, worse.estimate)
    return "likely" if apart and not _is_prequential(worse) else "open"


def _check_alike(named: list[tuple[str, Evidence]]) -> None:
    if len(forms := sorted({each.method for _, each in named if _is_laplace(each)})) > 1:
        raise InputError(
            f"{forms[0]!r} and {forms[1]!r} are different approximations, which do not compare; "
            "give nets.Laplace each network, with the same curvature and layers."
        )
    (first, one), *others = named
    for name, other in others:
        if one.measure != other.measure:
            raise InputError(
                f"The evidence of {first!r} is a {one.measure} and that of {name!r} a "
                f"{other.measure}; compare these on held-out rows, or on one likelihood if both "
                "offer it."
            )
        if (one.rows, one.targets) != (other.rows, other.targets):
            what = (
                "targets" if one.rows == other.rows else f"rows ({one.rows:,} and {other.rows:,})"
            )
            raise InputError(
                f"{first!r} and {name!r} were fitted to different {what}, so their evidences "
                "do not compare; fit both to the same values, in the same units and precision "
                "(float32 rounds them), and give a conditional evidence the same options for both."
            )


def compare(models: Mapping[str, Any] | Iterable[Any]) -> Comparison:
    """Rank fitted models, or `Evidence`s, of the same targets. A dict gives them names."""
    if not isinstance(models, Iterable) or isinstance(models, str):
        raise InputError("compare takes a list or a dict of fitted models.")
    named = [(name, getattr(model, "evidence_", model)) for name, model in with_names(models)]
    if len(named) < 2:
        raise InputError("There is nothing to compare; give at least two models.")
    for name, evidence in named:
        if not isinstance(evidence, Evidence):
            raise InputError(f"{name!r} has no evidence; give a fitted model that has `evidence_`.")
    _check_alike(named)
    named.sort(key=lambda pair: -best_known(pair[1]))
    names, evidences = zip(*named, strict=True)
    verdicts = tuple(
        min((_verdict(better, worse) for worse in evidences[i + 1 :]), key=_VERDICTS.index)
        for i, better in enumerate(evidences[:-1])
    )
    return Comparison(names=names, evidences=evidences, verdicts=verdicts)
