"""What a table's GP tells the person with the table, in the table's own names and units."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch

from occamgp.algebra.leave_one_out import coverage
from occamgp.conditions import CENSORED, WEIGHT
from occamgp.errors import NumericalError
from occamgp.fitted import gp_words
from occamgp.fitted.class_findings import ClassFindings
from occamgp.fitted.discoveries import discoveries
from occamgp.fitted.evidence_words import STOPS, evidence_in_a_line
from occamgp.fitted.findings import Findings
from occamgp.fitted.relevance import LEAST_RELEVANCE, InputFindings
from occamgp.fitted.scores import verdict_on
from occamgp.fitted.summary import Lines, Section, class_lines, column_lines, in_lines, printable
from occamgp.fitted.target import Classes, TargetModel
from occamgp.kernels.base import terms_of
from occamgp.kernels.temporal import has_time
from occamgp.numerals import rounded
from occamgp.policy import Policy
from occamgp.runtime import threads
from occamgp.runtime.budget import INTERRUPTED, TIME_LIMIT
from occamgp.tables.layout import UNUSED
from occamgp.tables.places import place_of
from occamgp.tables.table import counted

if TYPE_CHECKING:
    from occamgp.fitted.gp_model import GPModel

_MOST_NAMED = 6  # inputs
_CANCELLING = 1.5  # a relevance that no independent input can have


def _error_lines(found: Findings) -> Lines:
    """A censored target is not the truth, and an outlier is not meant to be predicted."""
    rows, target = found.rows, found.target
    fair = found.scored & (rows.conditions.get(CENSORED, len(rows.values)) == 0)
    fair &= ~np.isin(np.flatnonzero(rows.present), list(target.outliers))
    if fair.sum() < 2:
        return
    sizes, weights = rows.conditions.sizes(len(fair))[fair], rows.conditions.get(WEIGHT, len(fair))
    values, weights = rows.values[fair], weights[fair]
    guesses = (
        found.left_out.mean[rows.present][fair],
        sizes * (weights @ values) / (weights @ sizes),
    )
    error, naive = (np.sqrt(np.average((values - each) ** 2, weights=weights)) for each in guesses)
    rate = " rate" * bool(np.ptp(sizes))
    yield (
        "Error",
        (
            f"{printable(target.name)} is typically off by {rounded(error)} on left-out rows"
            + " other than outliers" * bool(target.outliers)
            + f"; guessing the average{rate} is off by {rounded(naive)}"
        ),
    )
    if (blocks := target.diagnostics.blocks) is not None:
        inside = f"{blocks[2]:.1%} lie in their 95% interval"
        place = " and ".join(printable(found.layout.names[c]) for c in place_of(found.layout) or ())
        yield "", f"with whole blocks of {place} left out it is {rounded(blocks[1])}, and {inside}"
    elif any(map(has_time, found.main_terms)):
        yield "", "that is between known times; for the error of a forecast, see backtest()"


def _interval_lines(target: TargetModel, found: Findings | None) -> Lines:
    share, rows = target.diagnostics.coverage, min(target.evidence.rows, Policy().left_out_rows)
    if (
        found is not None
        and found.scored.any()
        and (share is None or target.diagnostics.added_rows)
    ):
        residuals = found.left_out.residual[found.rows.present][found.scored]
        share = coverage(torch.from_numpy(residuals))[0.95]
    if share is not None:
        verdict = verdict_on(0.95, share, min(rows, target.diagnostics.distinct_rows or rows))
        words = f"too {verdict}" if verdict else "they hold"
        yield "Intervals", f"{words}: {share:.1%} of left-out rows lie in their 95% interval"


def _class_error_lines(classes: Classes) -> Lines:
    commonest = np.mean(classes.left_out_labels == classes.counts.argmax())
    yield (
        "Accuracy",
        (
            f"{classes.left_out_scores[0]:.1%} of left-out rows get the right class; guessing the "
            f"commonest gets {commonest:.1%}"
        ),
    )
    sure = classes.left_out.max(axis=1).mean()
    yield "Certainty", f"the model gives its choice {sure:.1%} on average, which should match that"


def _input_lines(found: InputFindings) -> Lines:
    shares = {printable(found.layout.names[c]): share for c, share in found.relevance.items()}
    if len(found.varying) < 2:
        return
    main = [name for name, share in shares.items() if share > LEAST_RELEVANCE]
    listed = ", ".join(f"{name} {shares[name]:.0%}" for name in main[:_MOST_NAMED])
    listed += f", and {len(main) - _MOST_NAMED} lesser" * (len(main) > _MOST_NAMED)
    meaning = "(how far each moves the predictions, against the target's own spread)"
    yield "Inputs", f"{listed} {meaning}" if main else "none moves the predictions much"
    if main and shares[main[0]] > _CANCELLING:
        yield "", "shares so far over 100% mean inputs that move together and cancel each other"
    idle = [printable(found.layout.names[c]) for c in found.varying]
    if main and (idle := [name for name in idle if name not in main]):
        named = ", ".join(idle) if len(idle) <= _MOST_NAMED else counted(len(idle), "other")
        yield "", f"little or no effect: {named}"


def _learned_lines(model: GPModel, index: int) -> Lines:
    target = model.targets[index]
    has_rows = model.training is not None and not target.diagnostics.sampled_rows
    terms = terms_of(target.gp.kernel)
    if target.classes is not None:
        yield from _class_error_lines(target.classes)
        yield from _input_lines(ClassFindings(model)) if has_rows else ()
    elif has_rows:
        found = Findings(model, index, Policy())
        yield from _error_lines(found)
        yield from _interval_lines(target, found)
        yield from _input_lines(found)
        terms = found.main_terms
    else:
        yield "Error", "not measured, as this model keeps no rows; test it on new ones"
        yield from _interval_lines(target, None)
    for number, words in enumerate(discoveries(model, index, terms)):
        yield "" if number else "Found", words


def _data_lines(model: GPModel, target: TargetModel) -> Lines:
    rows, distinct, features = (
        target.evidence.rows,
        target.diagnostics.distinct_rows,
        target.features,
    )
    data = counted(rows, "row") + (f" ({distinct:,} distinct)" if 0 < distinct < rows else "")
    used = np.array([column.kind != UNUSED for column in model.layout.columns])
    yield "Data", f"{data}, {counted(int(used.sum()), 'input')}, target {printable(target.name)}"
    if sampled := target.diagnostics.sampled_rows:
        yield (
            "",
            f"streamed; the kernel, the gaps and the calibration are from {sampled:,} random rows",
        )
    if copies := len(target.copies):
        yield "", f"{counted(copies, 'row')} left out as copies of others, target included"
    rows += copies
    if rows < model.rows and not (sampled and target.diagnostics.stop_reason == INTERRUPTED):
        yield "", f"{counted(model.rows - rows, 'row')} with a missing target left out"
    if model.training is not None and (given := model.training.conditions.columns):
        sides = given.get(CENSORED, np.empty(0))
        words = [
            f"{name} ({np.count_nonzero(sides):,} rows)" if name == CENSORED else name
            for name in given
        ]
        yield from in_lines("Rows have", words)
    if added := target.diagnostics.added_rows:
        yield "", f"{counted(added, 'row')} added without training"
    names = np.array([printable(name) for name in model.layout.names], dtype=object)
    yield from in_lines("Constant", names[used & model.constant_columns(target)].tolist())
    gaps = [
        f"{name} ({count:,})" for name, count in zip(names, features.gaps, strict=True) if count
    ]
    yield from in_lines("Missing", gaps)


def _lines(model: GPModel, index: int) -> Lines:
    target = model.targets[index]
    with threads.team(), suppress(NumericalError):  # the rest is still worth saying
        yield from _learned_lines(model, index)
    yield from _data_lines(model, target)
    if target.classes is not None:
        yield from class_lines(target.classes.labels, target.classes.counts)
    if not index:
        yield from column_lines(model.layout)
    if (reason := target.diagnostics.stop_reason) in (INTERRUPTED, TIME_LIMIT):
        yield "Cut short", STOPS[reason]


def section(model: GPModel, index: int) -> Section:
    target = model.targets[index]
    name, rows = printable(target.name), counted(target.evidence.rows, "row")
    return Section(
        title=name,
        model=f"A Gaussian process for {name}, fitted to {rows}.",
        lines=list(_lines(model, index)),
        evidence=evidence_in_a_line(target.evidence),
        details=list(gp_words.details(model, target)),
        warnings=target.diagnostics.warnings,
    )
