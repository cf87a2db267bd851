"""The report: one HTML page that needs no other file, and runs no script."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from occamgp import rows
from occamgp.fitted.error_bars import ErrorBar, error_bars
from occamgp.fitted.summary import length_in_words, printable, units_of
from occamgp.report import display, pictures
from occamgp.report.display import Html, table, tag
from occamgp.report.findings import Findings
from occamgp.storage.model import Regression
from occamgp.tables.table import counted

_MAIN_INPUTS, _LEAST_RELEVANCE, _MOST_TERMS, _MOST_LISTED = 6, 0.03, 9, 60
_WIDE, _HALF, _THIRD = 9.2, 4.5, 3.0  # inches
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: white; max-width: 900px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h1 { font-size: 1.7em } h2 { font-size: 1.2em; margin: 1.8em 0 .3em; border-bottom: 1px solid #ddd }
svg { max-width: 100%; height: auto; vertical-align: top }
table { border-collapse: collapse; font-size: 14px } tr + tr { border-top: 1px solid #eee }
td:nth-child(2):last-child, td:nth-child(3) { overflow-wrap: anywhere }
td:first-child { white-space: nowrap } .note, footer { color: #57606a; font-size: 14px }
footer { margin-top: 3em }
"""


class Page(str):
    """The page's text, which a notebook shows as the page."""

    def _repr_html_(self) -> str:
        return tag("iframe", srcdoc=self, sandbox="", style="width:100%;height:800px;border:0")

    def _repr_pretty_(self, printer: io.StringIO, cycle: bool) -> None:
        printer.text("occamgp report")  # type: ignore[attr-defined]


def _picture(draw: Callable[[Axes], None], width: float, height: float = 3.0) -> Html:
    """As SVG whose text stays text, so the reader's own fonts serve for any script."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({"svg.fonttype": "none", "font.size": 9.5})
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, out = Figure((width, height), layout="constrained"), io.StringIO()
        draw(figure.add_subplot())
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(out, format="svg", dpi=180, metadata=unsigned)
    opening, rest = out.getvalue().partition("<svg")[2].split(">", 1)
    return Html("<svg" + re.sub(r' xmlns\S*="[^"]*"', "", opening) + ">" + rest)


def _section(title: str, note: str, *content: Html) -> Html:
    return tag("section", tag("h2", title), tag("p", note, class_="note"), *content)


def _names(found: Findings, columns: list[int]) -> str:
    *others, last = (printable(found.layout.names[column]) for column in columns)
    return f"{', '.join(others)} and {last}" if others else last


def _main_inputs(found: Findings) -> list[int]:
    ranked = list(found.relevance.items())[:_MAIN_INPUTS]
    return [column for i, (column, share) in enumerate(ranked) if not i or share > _LEAST_RELEVANCE]


def _sentences(found: Findings) -> Iterator[str]:
    present, values = found.rows.present, found.rows.values
    main = [column for column in _main_inputs(found) if found.relevance[column] > _LEAST_RELEVANCE]
    if main and len(found.varying) > 1:
        yield f"It depends most on {_names(found, main[:3])}. "
    for column, period in found.periods(found.target.kernel)[:3]:
        length = length_in_words(period, units_of(found.layout, column))
        yield f"It has a cycle of {length} in {_names(found, [column])}. "
    error = np.sqrt(np.mean((found.left_out.mean[present] - values) ** 2))
    inside = np.mean(np.abs(found.left_out.residual[present]) < 1.959964)
    yield f"Predicting each row from the others gives a typical error of {error:.3g}, where "
    yield f"{printable(found.target.name)} itself has a standard deviation of {values.std():.3g}; "
    yield f"{inside:.1%} of rows then lie inside their 95% interval."


def _effects(found: Findings) -> Iterator[Html]:
    main = _main_inputs(found)
    if len(found.varying) == 1:
        note = "The data, and the model across their range and a little beyond."
        yield _section(
            "The fit", note, _picture(partial(pictures.effect, found, main[0]), _WIDE, 3.8)
        )
    elif main:
        note = (
            "How far predictions move when one input is shuffled among the rows, as a share of the "
            "target's standard deviation. Correlated inputs can stand in for each other, or cancel."
        )
        shown = min(len(found.relevance), pictures.MOST_BARS)
        note += f" These are the first {shown} of {len(found.varying):,}." * (
            shown < len(found.varying)
        )
        bars = _picture(partial(pictures.relevance, found), _WIDE, 0.7 + 0.24 * shown)
        yield _section("Which inputs matter", note, bars)
        note = (
            "The function and its 95% band, with the other inputs at their medians or commonest "
            "categories. The marks below show where the data lie. Each picture has its own scale."
        )
        width = _HALF if len(main) in (1, 2, 4) else _THIRD
        curves = [_picture(partial(pictures.effect, found, c), width, 2.6) for c in main]
        yield _section("The effect of each main input", note, *curves)


def _components(found: Findings) -> Html:
    bars = 1 + min(len(found.terms), pictures.MOST_BARS)
    shown = [_picture(partial(pictures.components, found), _WIDE, 0.7 + 0.28 * bars)]
    note = "How much each term of the kernel varies over the training rows, beside the noise."
    if len(found.terms) > 1:
        note += " The terms' curves add up to the prediction, less the mean."
        for number, (term, _) in enumerate(found.terms[:_MOST_TERMS]):
            if (column := found.main_input(term)) is not None:
                width = _HALF if len(found.terms) in (2, 4) else _THIRD
                shown.append(_picture(partial(pictures.term, found, number, column), width, 2.5))
    return _section("The kernel's components", note, *shown)


def _checks(found: Findings) -> Html:
    others = "all the others" if found.left_out.exact else "its nearest others"
    note = (
        f"Each row is predicted from {others}. A curve below the diagonal means intervals that are "
        "too narrow. The errors should show no pattern, and 95% should lie in the grey band."
    )
    both = (
        _picture(partial(draw, found), _HALF) for draw in (pictures.calibration, pictures.residuals)
    )
    return _section("Calibration and residuals", note, *both)


def _bracket(found: Findings) -> Html:
    note = "Training climbs the evidence, or an approximation to it, from several starts. "
    if found.target.evidence.method == "exact":
        note += "The last step computes it exactly, so the two bounds meet."
    else:
        note += (
            "The bounds are on the evidence at the hyperparameters of the moment. Judge the fit by "
            "the lower one: the upper one is a proof that usually stays loose."
        )
    return _section(
        "The evidence over time", note, _picture(partial(pictures.bracket, found), _WIDE)
    )


def _number(value: float, bar: ErrorBar) -> str:
    """Three digits, or as many as its error bar needs."""
    precise = bar.stderr < 0.02 * abs(bar.value)
    digits = 2 + int(np.log10(abs(bar.value) / bar.stderr)) if precise else 3
    rounded = f"{value:.{digits}g}"
    return f"{float(rounded):,.10g}" if 1e-4 < abs(value) < 1e9 else rounded


def _hyperparameters(found: Findings) -> Html:
    bars = error_bars(found.rows, found.layout, 0.95)
    names = found.target.features.input_names(found.layout)
    tied = {names[column] for column in found.target.account.tied}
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
            _number(bar.value, bar),
            bar.note or f"{_number(bar.lower, bar)} to {_number(bar.upper, bar)}",
        ]
        for bar in own
    ]
    return _section(
        "Hyperparameters", note, table(lines, ["part", "name", "input", "value", "interval"])
    )


def _of_target(model: Regression, index: int) -> Html:
    found, target = Findings(model, index), model.targets[index]
    return tag(
        "article",
        tag("h1", printable(target.name)),
        tag("p", display.model_in_words(model, target), " ", *_sentences(found)),
        tag(
            "p",
            display.evidence_in_words(target),
            " The fit gave no warnings." * (not target.account.warnings),
        ),
        *display.warnings(target),
        *_effects(found),
        _components(found),
        _checks(found),
        _bracket(found),
        _hyperparameters(found),
        tag("section", tag("h2", "Summary"), display.details(model, target)),
    )


def page(model: Regression) -> Page:
    with rows.team():
        articles = [_of_target(model, index) for index in range(len(model.targets))]
    head = tag(
        "head",
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        tag("title", f"occamgp: {', '.join(printable(target.name) for target in model.targets)}"),
        tag("style", Html(_STYLE)),
    )
    body = tag("body", *articles, tag("footer", "Made by occamgp."))
    return Page("<!doctype html>" + tag("html", head, body, lang="en"))
