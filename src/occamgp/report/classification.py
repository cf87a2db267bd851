"""A classifier's part of the report."""

from collections.abc import Iterator
from functools import partial

from occamgp.fitted.gp_model import GPModel
from occamgp.report import classes, sections
from occamgp.report.classes import ClassFindings, OfClasses
from occamgp.report.display import Html, table
from occamgp.report.sections import HALF, WIDE, Drawn, picture, section
from occamgp.tables.table import counted


def _sentences(found: ClassFindings) -> Iterator[str]:
    target = found.fitted
    (accuracy, loss), commonest = target.left_out_scores, target.counts.max() / target.counts.sum()
    yield f"Predicting each row from the others gives an accuracy of {accuracy:.1%} and a log loss "
    yield f"of {loss:.3g}. The commonest of the {len(target.labels):,} classes has "
    yield f"{commonest:.1%} of the rows."


def _commonest(found: OfClasses) -> str:
    some = len(found.shown) < len(found.classes)
    return f" Only the {len(found.shown)} commonest classes are shown." * some


def effects(found: OfClasses) -> Iterator[Html]:
    main = sections.main_inputs(found)
    if found.is_planar:
        note = "Training rows, over the likeliest class: the paler, the less sure."
        yield section("The fit", note, picture(partial(classes.plane, found), WIDE, 5.0))
    if len(found.varying) > 1:
        yield sections.relevance(found, "the spread of the classes themselves")
    if main:
        note = "Each class's probability"
        if len(found.varying) > 1:
            note += ", with the other inputs at their medians or commonest categories"
        note += ". The marks below show where the data lie." + _commonest(found)
        width = sections.width_for(len(main)) if len(main) > 1 else WIDE
        curves = [picture(partial(classes.effect, found, column), width) for column in main]
        yield section("The effect of each main input", note, *curves)


def _checks(found: ClassFindings) -> Iterator[Html]:
    rows = counted(len(found.fitted.left_out), "row")
    target = found.target
    note = f"Each of {rows} is predicted from the others" + ", approximately" * (
        not target.is_gaussian
    )
    tuned = len(target.posterior.functions) != 1
    note += "." + " The probabilities were calibrated on these same predictions." * tuned
    note += " The dots should lie on the diagonal, within the grey bars."
    yield section("Calibration", note, picture(partial(classes.calibration, found), HALF, 3.6))
    names = [found.name(number) for number in found.shown]
    lines = [
        [name, *(f"{found.confusion[number, other]:,}" for other in found.shown)]
        for name, number in zip(names, found.shown, strict=True)
    ]
    note = "Those rows by their class, and across by the likeliest one." + _commonest(found)
    yield section("Confusions", note, table(lines, ["", *names]))


def drawn(model: GPModel) -> Drawn:
    found = ClassFindings(model)
    own = [*effects(found), *_checks(found), sections.bracket(found)]
    return Drawn(own, [*sections.dependence(found), *_sentences(found)])
