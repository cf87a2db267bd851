"""A numeric target's part of the report."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from occamgp.algebra.posterior import NeighbourPosterior
from occamgp.errors import InputError
from occamgp.fitted.effects import average_effects
from occamgp.fitted.error_bars import error_bars
from occamgp.fitted.findings import ENDS, Findings
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.grids import Grid, map_columns
from occamgp.fitted.relevance import SHUFFLED
from occamgp.fitted.summary import printable, units_of
from occamgp.numerals import rounded
from occamgp.policy import Policy
from occamgp.report import maps, pictures, sections
from occamgp.report.display import Html, scrolled_table
from occamgp.report.drawing import MOST_BARS, MOST_DOTS
from occamgp.report.sections import HALF, THIRD, WIDE, picture, section
from occamgp.tables.table import counted

_MOST_TERMS, _MOST_LISTED, _MOST_AVERAGED = 9, 60, 30


def _effects(found: Findings) -> Iterator[Html]:
    words = {} if found.target.is_gaussian else {"whole": "the function's usual spread"}
    words |= {"curve": "median observation"} if found.target.has_own_likelihood else {}
    return sections.effects(found, partial(pictures.effect, found), **words)


def _map(model: GPModel, found: Findings) -> Iterator[Html]:
    if (columns := map_columns(model)) is None or not set(columns) <= set(found.varying):
        return
    drawn = maps.Map.of(model, found, Grid.over(model, columns, maps.shape_for(found)))
    note = "What a new observation would be, and how uncertain that is."
    note += " The white dots are the training rows." * (len(found.encoded) <= maps.MOST_MARKED)
    note += sections.held_inputs(found, columns)
    both = (picture(partial(drawn.draw, std=std), HALF, 3.4) for std in (False, True))
    yield section("The map", note, *both)


def _average_effects(model: GPModel, found: Findings) -> Iterator[Html]:
    """Not where draws of the function would take solves with all of K."""
    if isinstance(found.target.function, NeighbourPosterior) or len(found.varying) > _MOST_AVERAGED:
        return
    predictor, generator = (
        model.predictors[model.targets.index(found.target)],
        np.random.default_rng(0),
    )
    try:
        effects = list(
            average_effects(found.layout, predictor, found.encoded, ENDS[::2], generator)
        )
    except InputError:  # a kernel of the user's own has no draws
        return
    units = {
        name: units_of(found.layout, i).removesuffix("s")
        for i, name in enumerate(found.layout.names)
    }
    lines = [
        [
            printable(each.input),
            f"per{units[each.input] or ' unit'}"
            if each.level is None
            else f"{printable(each.level)} against {printable(str(each.baseline))}",
            _number(each.effect, each.stderr),
            f"{_number(each.lower, each.stderr)} to {_number(each.upper, each.stderr)}",
        ]
        for each in effects[:_MOST_LISTED]
    ]
    note = (
        f"The change in {printable(found.target.name)}, averaged over the training rows with the "
        "other inputs held as they are, and its 95% interval. These describe the model, and need "
        "not be causes."
    )
    if lines:
        yield section(
            "Average effects",
            note,
            scrolled_table(lines, ["input", "change", "effect", "interval"]),
        )


def _components(found: Findings) -> Html:
    bars = 1 + min(len(found.terms), MOST_BARS)
    shown = [picture(partial(pictures.components, found), WIDE, 0.7 + 0.28 * bars)]
    note = f"How much each term of the kernel varies over {sections.rows_in_words(found, SHUFFLED)}"
    note += "." if np.isnan(found.target.noise_variance) else ", beside the noise."
    if len(found.terms) > 1:
        note += " The terms' curves add up to the most probable model's, less its mean."
        for number, (term, _) in enumerate(found.terms[:_MOST_TERMS]):
            if (column := found.main_input(term)) is not None:
                width = HALF if len(found.terms) in (2, 4) else THIRD
                shown.append(picture(partial(pictures.term, found, number, column), width, 2.5))
    return section("The kernel's components", note, *shown)


def _checks(found: Findings) -> Html:
    scored = int(found.scored.sum())
    others = "all the others" if found.left_out.exact else "its nearest others"
    if found.target.components or found.target.diagnostics.inducing or not found.target.is_gaussian:
        others = "the others, approximately"
    note = (
        f"For {sections.rows_in_words(found, scored)}, each is predicted from {others}. "
        "A curve below the diagonal means intervals that are too narrow. The errors should show "
        "no pattern, and 95% should lie in the grey band."
    )
    note += f" A random {MOST_DOTS:,} are drawn." * (scored > MOST_DOTS)
    both = (
        picture(partial(draw, found), HALF) for draw in (pictures.calibration, pictures.residuals)
    )
    return section("Calibration and residuals", note, *both)


def _number(value: float, stderr: float) -> str:
    """Three digits, or as many as its standard error needs."""
    precise = 0 < stderr < 0.02 * abs(value)
    return rounded(value, 2 + int(np.log10(abs(value) / stderr)) if precise else 3)


def _hyperparameters(found: Findings) -> Html:
    bars = error_bars(found.rows, found.layout, 0.95)
    names = found.target.features.input_names(found.layout)
    tied = {names[column] for column in found.target.diagnostics.tied}
    own = [bar for bar in bars if bar.input not in tied]
    own = own[: _MOST_LISTED - 1] + own[_MOST_LISTED - 1 :][-1:]
    note = "With 95% intervals from a Laplace approximation, which is no proof."
    if any(units_of(found.layout, column) for column in found.varying):
        note += " Dates are measured in days, and times in hours."
    note += f" Not shown: {counted(len(bars) - len(own), 'other')}." * (len(own) < len(bars))
    lines = [
        [
            bar.part,
            bar.name,
            "" if bar.input is None else printable(bar.input),
            _number(bar.value, bar.stderr),
            bar.note or f"{_number(bar.lower, bar.stderr)} to {_number(bar.upper, bar.stderr)}",
        ]
        for bar in own
    ]
    return section(
        "Hyperparameters",
        note,
        scrolled_table(lines, ["part", "name", "input", "value", "interval"]),
    )


def drawn(model: GPModel, index: int, policy: Policy) -> list[Html]:
    found = Findings(model, index, policy)
    own = [_components(found)]
    if found.scored.any():  # unless a user's own log_prob sums to 1, only the function is known
        shapes = *_map(model, found), *_effects(found), *_average_effects(model, found)
        own = [*shapes, _checks(found), *own]
    own.append(sections.bracket(found))
    return [*own, _hyperparameters(found)] if found.target.is_gaussian else own
