"""A fit in words and as a table, in HTML. Every text passes through `tag`, which escapes it."""

import html
import math
from collections.abc import Iterable

import numpy as np

from occamgp.auto import budget
from occamgp.fitted.evidence_words import OF_CODES, STOPS, evidence_from_below, is_variational
from occamgp.fitted.summary import printable, target_lines
from occamgp.kernels import text
from occamgp.likelihoods.named import ONE_HOT, name_of
from occamgp.storage.model import AnyModel, Target, TargetModel
from occamgp.tables.table import counted


class Html(str):
    """Markup that is safe as it is."""


def tag(name: str, *content: str, **attributes: str) -> Html:
    inside = "".join(each if isinstance(each, Html) else html.escape(each) for each in content)
    given = "".join(
        f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items()
    )
    return Html(f"<{name}{given}>{inside}</{name}>")


def table(rows: Iterable[Iterable[str]], header: Iterable[str] = ()) -> Html:
    style = "text-align:left;vertical-align:top;padding:2px 14px 2px 0"
    lines = [[tag("th", cell, style=style) for cell in header]]
    lines += [[tag("td", cell, style=style) for cell in row] for row in rows]
    return tag("table", *(tag("tr", *cells) for cells in lines if cells))


def evidence_in_words(target: Target) -> str:
    evidence, reason = target.evidence, target.account.stop_reason
    words = f"The evidence provably lies from {evidence.lower:,.1f} to {evidence.upper:,.1f} nats"
    if is_variational(evidence):
        words = f"Its evidence: {evidence_from_below(evidence)}"
    elif evidence.stderr == 0:
        words = f"The evidence is {evidence.estimate:,.1f} nats, computed exactly"
    elif not math.isnan(evidence.estimate):
        words += f", and is estimated at {evidence.estimate:,.1f} ± {evidence.stderr:,.2f}"
    words += f"; it is {OF_CODES}" * evidence.method.startswith(ONE_HOT)
    return words + "." + f" The fit stopped early: {STOPS[reason]}." * (reason != budget.TOLERANCE)


def model_in_words(model: AnyModel, target: Target) -> str:
    kernel = text.unparse(target.kernel, target.features.input_names(model.layout))
    words = f"A Gaussian process for {printable(target.name)}, "
    words += f"fitted to {counted(target.evidence.rows, 'row')} with the kernel {kernel}."
    if target.likelihood is not None:
        words += f" Its likelihood is {name_of(target.likelihood)}."
    elif isinstance(target, TargetModel) and target.warp is None and target.noise.per_row is None:
        words += f" The noise has a standard deviation of {np.sqrt(target.noise.variance):.3g}."
    return words


def warnings(texts: list[str]) -> list[Html]:
    style = "border-left:4px solid #d9730d;padding:4px 10px;background:rgba(217,115,13,.1)"
    return [tag("p", warning, style=style) for warning in texts]


def details(model: AnyModel, target: Target) -> Html:
    return summary_table(target_lines(model, target, first=True))


def summary_table(lines: Iterable[tuple[str, str]]) -> Html:
    """A summary's lines, with those that were wrapped for a terminal joined again."""
    rows: list[list[str]] = []
    for label, words in lines:
        if label:
            rows.append([label.replace("  ", "\u2003"), words])
        else:
            rows[-1][1] += (" " if rows[-1][1].endswith(",") else "; ") + words
    return table(row for row in rows if row[0] != "Warning")


def card(model: AnyModel) -> str:
    """For a notebook: only what the fit has already computed."""
    blocks = [
        tag(
            "div",
            tag("p", model_in_words(model, target), " ", evidence_in_words(target)),
            *warnings(target.account.warnings),
            details(model, target),
        )
        for target in model.targets
    ]
    footer = tag("p", tag("code", ".report()"), " draws the effects and the calibration.")
    # The classes keep MathJax from typesetting a name with dollar signs.
    return str(
        tag("div", *blocks, footer, class_="tex2jax_ignore mathjax_ignore", style="max-width:60em")
    )
