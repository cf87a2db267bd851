"""The report's pictures, one at a time.

Each function draws a fitted model on `ax`, or on a new figure, and returns the axis. With several
targets, `target` is the name or position of one.
"""

from collections.abc import Callable, Sequence, Sized
from functools import partial

from matplotlib.axes import Axes

from occamgp import checks
from occamgp.errors import InputError
from occamgp.estimators.classifier import GPClassifier
from occamgp.estimators.regressor import GPRegressor
from occamgp.fitted.class_findings import ClassFindings
from occamgp.fitted.findings import Findings
from occamgp.fitted.forecast import Forecast
from occamgp.fitted.grids import Grid
from occamgp.report import classes, forecasts, maps, pictures
from occamgp.tables.table import quoted

__all__ = [
    "bracket",
    "calibration",
    "components",
    "effect",
    "forecast",
    "map",
    "relevance",
    "residuals",
]

Which = str | int | None
Plotted = GPRegressor | GPClassifier


def _either(gp: Plotted, target: Which) -> Findings | ClassFindings:
    if isinstance(gp, GPClassifier):
        checks.position("target", target or 0, gp.model_.target_names)
        return ClassFindings(gp.model_)
    if not isinstance(gp, GPRegressor):
        raise InputError(
            f"This plot takes a fitted GPRegressor or GPClassifier, not {type(gp).__name__}; "
            "other models draw theirs in report()."
        )
    return _findings(gp, target)


def _findings(gp: GPRegressor, target: Which) -> Findings:
    if not isinstance(gp, GPRegressor):
        raise InputError(f"This plot takes a fitted GPRegressor, not {type(gp).__name__}.")
    return Findings(gp.model_, gp.model_.target_number(target), gp.policy)


def _drawn(draw: Callable[[Axes], None], ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # which picks a backend, so only if there is no axis

        ax = pyplot.subplots(layout="constrained")[1]
    elif not isinstance(ax, Axes):
        raise InputError(f"ax must be one Matplotlib axis, not {type(ax).__name__}.")
    draw(ax)
    return ax


def bracket(gp: Plotted, *, ax: Axes | None = None, target: Which = None) -> Axes:
    """Training's progress, and the bounds on the evidence closing as it goes."""
    return _drawn(partial(pictures.bracket, _either(gp, target)), ax)


def relevance(gp: Plotted, *, ax: Axes | None = None, target: Which = None) -> Axes:
    """How far predictions move when each input is shuffled, over the target's spread."""
    return _drawn(partial(pictures.relevance, _either(gp, target)), ax)


def effect(
    gp: Plotted, column: Which = None, *, ax: Axes | None = None, target: Which = None
) -> Axes:
    """The function and its band, or the classes' probabilities, along an input.

    That is by default the most relevant.
    """
    found = _either(gp, target)
    names = found.layout.names
    chosen = (
        next(iter(found.relevance), 0)
        if column is None
        else checks.position("column", column, names)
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
    number = checks.position("term", term, [name for _, name in found.terms])
    if (column := found.main_input(found.terms[number][0])) is None:
        raise InputError(f"Term {number} has no input that varies; plot another.")
    return _drawn(partial(pictures.term, found, number, column), ax)


def map(
    gp: GPRegressor,
    columns: Sequence[str | int] | None = None,
    *,
    ax: Sequence[Axes] | None = None,
    target: Which = None,
) -> tuple[Axes, Axes]:
    """The mean and the standard deviation over two inputs, on a pair of axes.

    By default those are a longitude and a latitude, an x and a y, or the only two numbers.
    """
    found = _findings(gp, target)
    chosen = [columns] if isinstance(columns, str | int) else columns
    drawn = maps.Map.of(gp.model_, found, Grid.over(gp.model_, chosen, maps.shape_for(found)))
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")[1]
    if not isinstance(ax, Sized) or len(ax) != 2:
        raise InputError("A map is two pictures; give ax a pair of Matplotlib axes.")
    return _drawn(partial(drawn.draw, std=False), ax[0]), _drawn(
        partial(drawn.draw, std=True), ax[1]
    )


def calibration(gp: Plotted, *, ax: Axes | None = None, target: Which = None) -> Axes:
    """The share of left-out rows inside each interval, or of a class at each probability."""
    if isinstance(found := _either(gp, target), ClassFindings):
        return _drawn(partial(classes.calibration, found), ax)
    return _drawn(partial(pictures.calibration, found), ax)


def residuals(gp: GPRegressor, *, ax: Axes | None = None, target: Which = None) -> Axes:
    """Left-out rows' errors, in standard deviations, against their predictions."""
    return _drawn(partial(pictures.residuals, _findings(gp, target)), ax)


def forecast(made: Forecast, series: Which = None, *, ax: Axes | None = None) -> Axes:
    """The end of a series, and what `GPRegressor.forecast` made of it. By default the first."""
    if not isinstance(made, Forecast):
        raise InputError(f"This plot takes what gp.forecast returns, not {type(made).__name__}.")
    lines = list(made.lines())
    chosen = checks.position("series", series or 0, [each.series for each in lines])
    return _drawn(partial(forecasts.chart, lines[chosen]), ax)
