"""What a fit found in a table, without the words of kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from occamgp.fitted.summary import length_in_words, printable, units_of
from occamgp.fitted.target import TargetModel
from occamgp.kernels import DampedSlope, Intercepts, Kernel, Periodic, RandomWalk, Season
from occamgp.kernels.base import Sum, parts_of, terms_of
from occamgp.likelihoods.named import name_of
from occamgp.numerals import rounded
from occamgp.tables.layout import Layout
from occamgp.tables.table import counted

if TYPE_CHECKING:
    from occamgp.fitted.gp_model import GPModel

_MOST_OUTLIERS = 10
_LIKELIHOODS = {
    "poisson": "the targets are taken as counts",
    "negative_binomial": "the targets are taken as counts, which vary more than by chance alone",
    "binomial": "the targets are taken as successes out of trials",
    "student_t": "the noise is taken to have long tails",
    "ordinal": "the classes are taken to have an order",
}


def _patterns(layout: Layout, target: TargetModel, terms: list[Kernel]) -> Iterator[str]:
    names = [printable(name) for name in target.features.input_names(layout)]
    for term in terms:
        parts = list(parts_of(term, list(range(len(names)))))
        for part, columns in parts:
            own = " and ".join(names[c] for c in columns if c < len(layout.columns))
            if isinstance(part, Periodic | Season):
                when = ", at weekends" * (isinstance(part, Season) and part.weekends)
                for column, period in np.broadcast(columns, part.period):
                    length = length_in_words(float(period), units_of(layout, column))
                    yield f"a cycle of {length} in {names[column]}{when}"
            elif isinstance(part, DampedSlope):
                yield f"a trend in {own}, whose slope may change"
            elif isinstance(part, RandomWalk):
                yield f"a level that wanders with {own}"
            elif isinstance(part, Intercepts) and own:
                yield f"each {own} has its own {'level' if len(parts) == 1 else 'course'}"


def _correlations(model: GPModel, target: TargetModel) -> Iterator[str]:
    """Those of the functions' prior at one input, without their unknown levels."""
    if (code := target.features.code) is None:
        return
    same = target.posterior.centre.repeat(len(model.targets), 1)
    same[:, -1] = same.new_tensor(range(len(same)))
    covariance = Sum(terms_of(target.gp.kernel)[:-1])(same).detach().cpu().numpy()
    found = covariance[code] / np.sqrt(covariance.diagonal() * covariance[code, code] + 1e-300)
    pairs = enumerate(zip(model.target_names, found, strict=True))
    words = (f"{value:.2f} with {printable(name)}" for i, (name, value) in pairs if i != code)
    yield f"a correlation of {', '.join(words)}"


def _noise(layout: Layout, target: TargetModel) -> Iterator[str]:
    if not target.is_gaussian or target.classes is not None:
        if words := _LIKELIHOODS.get(name_of(target.gp.likelihood)):
            yield words
        return
    if target.warp is not None:
        yield f"{printable(target.name)} is skewed, so it is fitted on a scale that evens it out"
    if len(varying := np.flatnonzero(target.features.curves)):
        yield f"the noise varies with {', '.join(printable(layout.names[c]) for c in varying)}"
    if target.never_negative:
        yield "no target is negative, so predictions stop at zero"


def _outliers(model: GPModel, index: int) -> Iterator[str]:
    if not (sizes := model.targets[index].outliers) or model.training is None:
        return
    values, rows = model.training.targets[:, index], sorted(sizes, key=lambda row: -sizes[row])
    named = ", ".join(f"row {row} ({rounded(values[row], 6)})" for row in rows[:_MOST_OUTLIERS])
    more = f" and {len(rows) - _MOST_OUTLIERS:,} more" * (len(rows) > _MOST_OUTLIERS)
    yield f"{counted(len(rows), 'outlier')} set apart, counting rows from 0: {named}{more}"


def discoveries(model: GPModel, index: int, terms: list[Kernel]) -> list[str]:
    """`terms` are those of the kernel that are large enough to speak of."""
    target = model.targets[index]
    found = *_patterns(model.layout, target, terms), *_correlations(model, target)
    return list(dict.fromkeys([*found, *_noise(model.layout, target), *_outliers(model, index)]))
