"""A fit in words and as a table, in HTML. Every text passes through `tag`, which escapes it."""

import html
from collections.abc import Iterable

from occamgp.fitted.model import FittedModel


class Html(str):
    """Markup that is safe as it is."""


def tag(name: str, *content: str, **attributes: str) -> Html:
    inside = "".join(each if isinstance(each, Html) else html.escape(each) for each in content)
    given = "".join(
        f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items()
    )
    return Html(f"<{name}{given}>{inside}</{name}>")


def table(rows: Iterable[Iterable[str]], header: Iterable[str] = ()) -> Html:
    style = "text-align:left;vertical-align:top;padding:2px .9em 2px 0"
    lines = [[tag("th", cell, style=style) for cell in header]]
    lines += [[tag("td", cell, style=style) for cell in row] for row in rows]
    return tag("table", *(tag("tr", *cells) for cells in lines if cells))


def warnings(texts: list[str]) -> list[Html]:
    style = "border-left:4px solid #d9730d;padding:4px 10px;background:rgba(217,115,13,.1)"
    return [tag("p", warning, style=style) for warning in texts]


def scrolled_table(rows: Iterable[Iterable[str]], header: Iterable[str]) -> Html:
    """One of many columns, which on a narrow screen moves sideways within the page."""
    return tag("div", table(rows, header), class_="scrolled")


def summary_table(lines: Iterable[tuple[str, str]]) -> Html:
    """A summary's lines, with the lists that were broken for a terminal joined again."""
    rows: list[list[str]] = []
    for label, words in lines:
        if not label and rows[-1][1].endswith(","):
            rows[-1][1] += " " + words
        else:
            rows.append([label.replace("  ", "\u2003"), words])
    return table(rows)


def card(model: FittedModel) -> str:
    """The summary, for a notebook."""
    blocks = [
        tag(
            "div",
            tag("p", each.model),
            summary_table(each.overview),
            *warnings(each.warnings),
            tag("details", tag("summary", "Method and numerics"), summary_table(each.details)),
        )
        for each in model.sections()
    ]
    footer = tag("p", tag("code", ".report()"), " draws the fit.")
    # The classes keep MathJax from typesetting a name with dollar signs.
    return str(
        tag("div", *blocks, footer, class_="tex2jax_ignore mathjax_ignore", style="max-width:60em")
    )
