"""The report: one HTML page that needs no other file, and runs no script."""

import io

from occamgp.fitted.deep_model import DeepModel
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.invariant_model import InvariantModel
from occamgp.fitted.model import FittedModel
from occamgp.fitted.summary import Section
from occamgp.policy import Policy
from occamgp.report import classification, deep, display, invariances, regression
from occamgp.report.display import Html, tag
from occamgp.runtime import threads

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: white; max-width: 900px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h1 { font-size: 1.7em } h2 { font-size: 1.2em; margin: 1.8em 0 .3em; border-bottom: 1px solid #ddd }
svg { max-width: 100%; height: auto; vertical-align: top }
table { border-collapse: collapse; font-size: 14px } tr + tr { border-top: 1px solid #eee }
td:nth-child(2):last-child { overflow-wrap: anywhere }
td:first-child { white-space: nowrap } .note, footer { color: #57606a; font-size: 14px }
footer { margin-top: 3em } .wide { display: contents } .narrow { display: none }
.scrolled { overflow-x: auto }
@media (max-width: 600px) {
  .wide { display: none } .narrow { display: contents } svg { width: 100% }
  td:first-child { white-space: normal } table { font-size: 13px }
  .scrolled table { font-size: 12px } .scrolled td:nth-child(2) { overflow-wrap: anywhere }
}
"""


class Page(str):
    """The page's text, which a notebook shows as the page."""

    def _repr_html_(self) -> str:
        return tag("iframe", srcdoc=self, sandbox="", style="width:100%;height:800px;border:0")

    def _repr_pretty_(self, printer: io.StringIO, cycle: bool) -> None:
        printer.text("occamgp report")  # type: ignore[attr-defined]


def _drawn(model: FittedModel, index: int, policy: Policy) -> list[Html]:
    if isinstance(model, InvariantModel):
        return invariances.drawn(model.invariances)
    if isinstance(model, DeepModel):
        return deep.drawn(model)
    assert isinstance(model, GPModel)
    if model.labels is None:
        return regression.drawn(model, index, policy)
    return classification.drawn(model)


def _article(said: Section, drawn: list[Html]) -> Html:
    details = tag("section", tag("h2", "Method and numerics"), display.summary_table(said.details))
    return tag(
        "article",
        tag("h1", said.title),
        tag("p", said.model, " The fit gave no warnings." * (not said.warnings)),
        display.summary_table(said.overview),
        *display.warnings(said.warnings),
        *drawn,
        *[details] * bool(said.details),
    )


def page(model: FittedModel, policy: Policy) -> Page:
    sections = model.sections()
    with threads.team():
        articles = [_article(each, _drawn(model, i, policy)) for i, each in enumerate(sections)]
    title = ", ".join(each.title for each in sections)
    head = tag(
        "head",
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        tag("title", f"occamgp: {title}"),
        tag("style", Html(_STYLE)),
    )
    body = tag("body", *articles, tag("footer", "Made by occamgp."))
    return Page("<!doctype html>" + tag("html", head, body, lang="en"))
