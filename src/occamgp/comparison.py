"""Ranking models by their evidence, and how sure that order is."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from occamgp.errors import InputError
from occamgp.evidence import (
    INTEGRATED,
    LAPLACE,
    PREQUENTIAL,
    Evidence,
    best_known,
    integrated,
    may_be_of_other_rows,
)

_VERDICTS = ("open", "likely", "proven")  # weakest first
_STANDARD_ERRORS = 3
_DECISIVE = math.log(19)  # nats, for a posterior probability of 95% between two models
_NOTE = (
    "In nats. Proven means by the bounds, at fixed hyperparameters; likely, by "
    f"{_STANDARD_ERRORS} standard errors."
)
_INTEGRATED_NOTE = (
    "In nats, with the hyperparameters integrated out. Likely means by odds of 19 to 1, and by "
    f"{_STANDARD_ERRORS} standard errors."
)
_MAXIMISED_NOTE = (
    "These have no priors, so nothing charges for their fitted values, which flatters: {}."
)
_ELBO_NOTE = "An ELBO may lie far below the evidence: it can show a model better, but never worse."
_LAPLACE_NOTE = (
    "A network's Laplace estimate has an unknown error, and is no guide to how well it predicts. "
    "For a better one, compare what nets.train or nets.Laplace returns."
)
_LEFT_OUT_NOTE = (
    "This is no ranking: no score from the training rows orders networks reliably. The log "
    "likelihood of a left-out row does so best, but flatters a network that has memorised its "
    "rows. Confirm a choice on held-out rows."
)
_ROWS_NOTE = (
    "Some of these may be fitted to different rows, which leaves their order open: their targets "
    "agree only in how often each value occurs. Fit all to the same rows, with an input in common."
)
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
    """Models from the best to the worst. Print it for a table.

    Attributes:
        names, evidences: Of each model.
        verdicts: For each but the last, how sure it is to beat all those below it: "proven" by
            the bounds, which needs evidences with nothing fitted; "likely" by three standard
            errors, and for integrated evidences also by odds of 19 to 1; or "open".
        probabilities: Each model's, if one of them is right and all were equally likely before.
        left_out: If networks are ranked, each one's log likelihood of a left-out row, which then
            gives the order. That is only a guess, so the table goes by name.
        maximised: The names of the GPs that have no priors, whose evidence flatters them.
    """

    names: tuple[str, ...]
    evidences: tuple[Evidence, ...]
    verdicts: tuple[str, ...]
    maximised: tuple[str, ...] = ()  # the fitted models that have no integrated evidence
    left_out: tuple[float, ...] = ()

    @property
    def probabilities(self) -> tuple[float, ...]:
        values = [each * self.evidences[0].rows for each in self.left_out] or list(
            map(best_known, self.evidences)
        )
        odds = [math.exp(each - values[0]) for each in values]
        return tuple(each / sum(odds) for each in odds)

    def __str__(self) -> str:
        if self.left_out:
            each_model = sorted(
                zip(self.names, self.left_out, self.evidences, strict=True), key=lambda row: row[0]
            )
            lines = [(name, f"{own:.3f}", _nats(best_known(e)), "") for name, own, e in each_model]
            header = "model", "left out", "evidence", ""
            return "\n".join([*in_columns([header, *lines]), "", _LEFT_OUT_NOTE])
        bounded = any(math.isfinite(each.lower) for each in self.evidences)
        table = [
            (
                "model",
                "estimate",
                "behind",
                "probability",
                *("lower", "upper") * bounded,
                "beats those below",
            )
        ]
        for name, each, probability, verdict in zip(
            self.names, self.evidences, self.probabilities, (*self.verdicts, ""), strict=True
        ):
            estimate = _nats(each.estimate) + f" +/- {each.stderr:,.2f}" * (each.stderr > 0)
            if math.isnan(each.estimate) and not math.isnan(each.elbo):
                estimate = f"ELBO {_nats(each.elbo)}"
            behind = _nats(best_known(self.evidences[0]) - best_known(each))
            bounds = (_nats(each.lower), _nats(each.upper)) * bounded
            table.append((name, estimate, behind, f"{probability:.1%}", *bounds, verdict))
        notes = [_INTEGRATED_NOTE if any(map(_is_integrated, self.evidences)) else _NOTE]
        notes += [_MAXIMISED_NOTE.format(", ".join(map(repr, self.maximised)))] * bool(
            self.maximised
        )
        notes += [_ELBO_NOTE] * any(row[1].startswith("ELBO") for row in table)
        notes += [_LAPLACE_NOTE] * any(map(_is_laplace, self.evidences))
        notes += [_PREQUENTIAL_NOTE] * any(map(_is_prequential, self.evidences))
        # A network's place is open in any case.
        pairs = itertools.combinations([e for e in self.evidences if not _is_laplace(e)], 2)
        notes += [_ROWS_NOTE] * any(itertools.starmap(may_be_of_other_rows, pairs))
        return "\n".join([*in_columns(table), "", *notes])


def _is_integrated(evidence: Evidence) -> bool:
    return evidence.method == INTEGRATED


def _is_laplace(evidence: Evidence) -> bool:
    return evidence.method.startswith(LAPLACE)


def _is_prequential(evidence: Evidence) -> bool:
    return evidence.method.startswith(PREQUENTIAL)


def _nats(value: float) -> str:
    return "none" if math.isnan(value) else f"{value:,.2f}"


def _verdict(better: Evidence, worse: Evidence) -> str:
    def rounding(a: float, b: float) -> float:
        return 1e-6 * (abs(a) + abs(b) + 2 * better.rows)

    if may_be_of_other_rows(better, worse):
        return "open"
    if better.lower - worse.upper > rounding(better.lower, worse.upper):
        return "proven"
    # The better one's ELBO will do in place of an estimate, as its evidence is higher still.
    value = best_known(better)
    spread = better.elbo_stderr if math.isnan(better.estimate) else better.stderr
    error = _STANDARD_ERRORS * math.hypot(spread, worse.stderr)
    error = max(error, _DECISIVE) if _is_integrated(better) else error
    apart = value - worse.estimate > error + rounding(value, worse.estimate)
    return "likely" if apart and not _is_prequential(worse) else "open"


def _check_forms(named: list[tuple[str, Evidence]]) -> None:
    if len(forms := sorted({each.method for _, each in named if _is_laplace(each)})) > 1:
        raise InputError(
            f"{forms[0]!r} and {forms[1]!r} are different approximations, which do not compare; "
            "give nets.Laplace each network, with the same curvature and layers."
        )


def _check_alike(named: list[tuple[str, Evidence]]) -> None:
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
                "(float32 rounds them), and give a conditional evidence the same options for both. "
                "Rows that one model left out as copies must be removed for both."
            )


def _is_maximised(model: Any) -> bool:
    return getattr(model, "integrated_evidence_", True) is None and hasattr(model, "evidence_")


def _evidence_of(model: Any) -> Any:
    """Bounds at fitted values prove nothing about the model that was free to choose them."""
    if not _is_maximised(model):
        return getattr(model, "integrated_evidence_", None) or getattr(model, "evidence_", model)
    return replace(integrated(model.evidence_, 0.0, 0.0), method=model.evidence_.method)


def _by_left_out(named: list[tuple[str, Evidence]], models: list[Any]) -> Comparison:
    each = [model.leave_one_out().log_density for model in models]
    scores = [float(np.nansum(own)) / len(own) for own in each]
    order = sorted(range(len(named)), key=lambda i: -scores[i])
    names, evidences = zip(*(named[i] for i in order), strict=True)
    verdicts = ("open",) * (len(named) - 1)
    return Comparison(
        names=names,
        evidences=evidences,
        verdicts=verdicts,
        left_out=tuple(scores[i] for i in order),
    )


def compare(models: Mapping[str, Any] | Iterable[Any]) -> Comparison:
    """Rank fitted models, or `Evidence` objects, of the same targets.

    A model stands by its `integrated_evidence_` if it has one, and otherwise by `evidence_`. The
    order is by `estimate` or, where there is none, by `elbo` or `lower`. The inputs may differ, but
    the target values and the `measure` may not.

    If a network's posterior is among the models and all have `leave_one_out`, they go by that
    instead, and no order is claimed. Networks' bare evidences must share `curvature` and `layers`.

    Args:
        models: A dict that names them, or a list, whose models are "model 0" and so on.

    Returns:
        A `Comparison`, which prints as a table.
    """
    if not isinstance(models, Iterable) or isinstance(models, str):
        raise InputError("compare takes a list or a dict of fitted models.")
    given = with_names(models)
    named = [(name, _evidence_of(model)) for name, model in given]
    if len(named) < 2:
        raise InputError("There is nothing to compare; give at least two models.")
    for name, evidence in named:
        if not isinstance(evidence, Evidence):
            raise InputError(f"{name!r} has no evidence; give a fitted model that has `evidence_`.")
    _check_alike(named)
    if any(_is_laplace(e) for _, e in named) and all(hasattr(m, "leave_one_out") for _, m in given):
        return _by_left_out(named, [model for _, model in given])
    _check_forms(named)
    named.sort(key=lambda pair: -best_known(pair[1]))
    names, evidences = zip(*named, strict=True)
    verdicts = tuple(
        min((_verdict(better, worse) for worse in evidences[i + 1 :]), key=_VERDICTS.index)
        for i, better in enumerate(evidences[:-1])
    )
    maximised = tuple(name for name, model in given if _is_maximised(model))
    return Comparison(names=names, evidences=evidences, verdicts=verdicts, maximised=maximised)
