"""The report's pictures, one at a time.

Each function draws a fitted model on `ax`, or on a new figure, and returns the axis. With several
targets, `target` is the name or position of one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from matplotlib.axes import Axes

from occamgp import checks
from occamgp.errors import InputError
from occamgp.estimators.classifier import GPClassifier
from occamgp.estimators.regressor import GPRegressor
from occamgp.report import classes, pictures
from occamgp.report.classes import ClassFindings
from occamgp.report.findings import Findings
from occamgp.tables.table import quoted

__all__ = ["bracket", "calibration", "components", "effect", "relevance", "residuals"]

Which = str | int | None
Estimator = GPRegressor | GPClassifier


def _position(what: str, given: Any, names: Sequence[str]) -> int:
    if not isinstance(given, Integral):
        return names.index(checks.one_of(what, given, names))
    if not 0 <= int(given) < len(names):
        raise InputError(f"There is no {what} {given}; positions run from 0 to {len(names) - 1}.")
    return int(given)


def _either(gp: Estimator, target: Which) -> Findings | ClassFindings:
    if isinstance(gp, GPClassifier):
        _position("target", target or 0, [gp._fitted().targets[0].name])
        return ClassFindings(gp._model)
    if not isinstance(gp, GPRegressor):
        raise InputError(
            f"This plot takes a fitted GPRegressor or GPClassifier, not {type(gp).__name__}; "
            "other models draw theirs in report()."
        )
    return _findings(gp, target)


def _findings(gp: GPRegressor, target: Which) -> Findings:
    if not isinstance(gp, GPRegressor):
        raise InputError(f"This plot takes a fitted GPRegressor, not {type(gp).__name__}.")
    names = [each.name for each in gp._fitted().targets]
    if target is None and len(names) > 1:
        raise InputError(f"The model has {len(names)} targets; choose one, as target={names[0]!r}.")
    return Findings(gp._model, 0 if target is None else _position("target", target, names))


def _drawn(draw: Callable[[Axes], None], ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # which picks a backend, so only if there is no axis

        ax = pyplot.subplots(layout="constrained")[1]
    elif not isinstance(ax, Axes):
        raise InputError(f"ax must be one Matplotlib axis, not {type(ax).__name__}.")
    draw(ax)
    return ax


def bracket(gp: Estimator, *, ax: Axes | None = None, target: Which = None) -> Axes:
    """Training's progress, and the bounds on the evidence closing as it goes."""
    return _drawn(partial(pictures.bracket, _either(gp, target)), ax)


def relevance(gp: Estimator, *, ax: Axes | None = None, target: Which = None) -> Axes:
    """How far predictions move when each input is shuffled, over the target's spread."""
    return _drawn(partial(pictures.relevance, _either(gp, target)), ax)


def effect(
    gp: Estimator, column: Which = None, *, ax: Axes | None = None, target: Which = None
) -> Axes:
    """The function and its band, or the classes' probabilities, along an input.

    That is by default the most relevant.
    """
    found = _either(gp, target)
    names = found.layout.names
    chosen = (
        next(iter(found.relevance), 0) if column is None else _position("column", column, names)
    )
    if chosen not in found.varying:
        raise InputError(f"The model makes no use of {quoted(names[chosen])}; plot another input.")
    if isinstance(found, ClassFindings):
        return _drawn(partial(classes.effect, found, chosen), ax)
    return _drawn(partial(pictures.effect, found, chosen), ax)


def components(
    gp: GPRegressor, term: int | None = None, *, ax: Axes | None = None, target: Which = None
) -> Axes:
    """The size of each term of the kernel's sum; or one `term`'s curve along its main input."""
    found = _findings(gp, target)
    if term is None:
        return _drawn(partial(pictures.components, found), ax)
    number = _position("term", term, [name for _, name in found.terms])
    if (column := found.main_input(found.terms[number][0])) is None:
        raise InputError(f"Term {number} has no input that varies; plot another.")
    return _drawn(partial(pictures.term, found, number, column), ax)


def calibration(gp: Estimator, *, ax: Axes | None = None, target: Which = None) -> Axes:
    """The share of left-out rows inside each interval, or of a class at each probability."""
    if isinstance(found := _either(gp, target), ClassFindings):
        return _drawn(partial(classes.calibration, found), ax)
    return _drawn(partial(pictures.calibration, found), ax)


def residuals(gp: GPRegressor, *, ax: Axes | None = None, target: Which = None) -> Axes:
    """Left-out rows' errors, in standard deviations, against their predictions."""
    return _drawn(partial(pictures.residuals, _findings(gp, target)), ax)
