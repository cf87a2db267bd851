"""The sections that the reports of every kind of model have, and their means."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from occamgp.fitted.evidence_words import is_from_below
from occamgp.fitted.relevance import LEAST_RELEVANCE, SHUFFLED, InputFindings, KernelFindings
from occamgp.fitted.summary import printable
from occamgp.report import pictures
from occamgp.report.display import Html, tag
from occamgp.report.drawing import MOST_BARS, MOST_DOTS, value_in_words
from occamgp.tables.table import counted

_MAIN_INPUTS, _MOST_HELD = 6, 12
WIDE, HALF, THIRD, _PHONE = 9.2, 4.5, 3.0, 4.2  # inches


def _svg(draw: Callable[[Axes], None], width: float, height: float) -> Html:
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


def picture(draw: Callable[[Axes], None], width: float, height: float = 3.0) -> Html:
    """A wide one is drawn again for a phone, on which its text would shrink past reading."""
    if width < WIDE:
        return _svg(draw, width, height)
    wide, narrow = _svg(draw, width, height), _svg(draw, _PHONE, min(height, _PHONE))
    return Html(tag("div", wide, class_="wide") + tag("div", narrow, class_="narrow"))


def section(title: str, note: str, *content: Html) -> Html:
    return tag("section", tag("h2", title), tag("p", note, class_="note"), *content)


def rows_in_words(found: InputFindings, shown: int) -> str:
    rows = counted(found.trained_on, "training row")
    return f"all {rows}" if shown >= found.trained_on else f"a random {shown:,} of the {rows}"


def held_inputs(found: InputFindings, drawn: Sequence[int] = ()) -> str:
    """A sentence on the row through which a curve or a map passes."""
    if len(found.varying) <= max(1, len(drawn)):
        return ""
    words = " The inputs that are not drawn stand at their medians or commonest categories"
    columns = [column for column in found.relevance if column not in drawn]
    pairs = [
        f"{printable(found.layout.names[c])} {value_in_words(found, c, found.features.typical[c])}"
        for c in columns[:_MOST_HELD]
    ]
    return f"{words}: {'; '.join(pairs)}{'; and so on' * (len(columns) > _MOST_HELD)}."


def main_inputs(found: InputFindings) -> list[int]:
    ranked = list(found.relevance.items())[:_MAIN_INPUTS]
    return [column for i, (column, share) in enumerate(ranked) if not i or share > LEAST_RELEVANCE]


def relevance(found: InputFindings, whole: str) -> Html:
    note = (
        "How far predictions move when one input is shuffled among "
        f"{rows_in_words(found, SHUFFLED)}, as a share of {whole}. Correlated inputs can stand in "
        "for each other, or cancel."
    )
    shown = min(len(found.relevance), MOST_BARS)
    note += f" These are the first {shown} of {len(found.varying):,}." * (
        shown < len(found.varying)
    )
    bars = picture(partial(pictures.relevance, found), WIDE, 0.7 + 0.24 * shown)
    return section("Which inputs matter", note, bars)


def effects(
    found: InputFindings,
    draw: Callable[[int, Axes], None],
    *,
    whole: str = "the target's standard deviation",
    curve: str = "function",
) -> Iterator[Html]:
    """On a number. `draw` shows one input's."""
    main = main_inputs(found)
    if len(found.varying) == 1:
        note = (
            f"The dots are {rows_in_words(found, min(len(found.encoded), MOST_DOTS))}. The model "
        )
        note += "is drawn across their range and a little beyond."
        yield section("The fit", note, picture(partial(draw, main[0]), WIDE, 3.8))
    elif main:
        yield relevance(found, whole)
        note = (
            f"The {curve} and its 95% band. The marks below show where the training rows lie, and "
            f"each picture has its own scale.{held_inputs(found)}"
        )
        curves = [picture(partial(draw, column), width_for(len(main)), 2.6) for column in main]
        yield section("The effect of each main input", note, *curves)


def bracket(found: KernelFindings) -> Html:
    note = "Training maximises the evidence, or an approximation to it, from several starts. "
    if is_from_below(found.target.evidence):
        note = (
            "Training maximises a lower bound on the evidence, on batches of the rows. It adds "
            "inducing points and rows while that raises the bound on all of them."
        )
    elif found.target.evidence.stderr == 0:
        note += "The last step computes it exactly, so the two bounds meet."
    else:
        note += (
            "The bounds are on the evidence at the hyperparameters of the moment. Judge the fit by "
            "the lower one. The upper one is a proof that stays loose; certify gives a close one."
        )
    return section("The evidence over time", note, picture(partial(pictures.bracket, found), WIDE))


def width_for(count: int) -> float:
    """Of each of so many small pictures."""
    return HALF if count in (1, 2, 4) else THIRD
