"""A classifier's part of the report."""

from collections.abc import Iterator
from functools import partial

from occamgp.fitted.class_findings import ClassFindings, OfClasses
from occamgp.fitted.gp_model import GPModel
from occamgp.report import classes, sections
from occamgp.report.display import Html, scrolled_table
from occamgp.report.sections import HALF, WIDE, picture, section


def _commonest(found: OfClasses) -> str:
    some = len(found.shown) < len(found.classes)
    return f" Only the {len(found.shown)} commonest classes are shown." * some


def effects(found: OfClasses) -> Iterator[Html]:
    main = sections.main_inputs(found)
    if found.is_planar:
        note = f"The dots are {sections.rows_in_words(found, len(found.encoded))}. Behind them is "
        note += "the likeliest class: the paler, the less sure."
        yield section("The fit", note, picture(partial(classes.plane, found), WIDE, 5.0))
    if len(found.varying) > 1:
        yield sections.relevance(found, "the spread of the classes themselves")
    if main:
        note = "Each class's probability. The marks below show where the training rows lie."
        note += sections.held_inputs(found) + _commonest(found)
        width = sections.width_for(len(main)) if len(main) > 1 else WIDE
        curves = [picture(partial(classes.effect, found, column), width) for column in main]
        yield section("The effect of each main input", note, *curves)


def _checks(found: ClassFindings) -> Iterator[Html]:
    rows = sections.rows_in_words(found, len(found.fitted.left_out))
    target = found.target
    note = f"For {rows}, each is predicted from the others" + ", approximately" * (
        not target.is_gaussian
    )
    tuned = len(target.posterior.functions) != 1
    note += "." + " The probabilities were calibrated on these same predictions." * tuned
    note += " The dots should lie on the diagonal, within the grey bars."
    yield section("Calibration", note, picture(partial(classes.calibration, found), HALF, 3.6))
    names = [classes.name_of_class(found, number) for number in found.shown]
    lines = [
        [name, *(f"{found.confusion[number, other]:,}" for other in found.shown)]
        for name, number in zip(names, found.shown, strict=True)
    ]
    note = "Those rows by their class, and across by the likeliest one." + _commonest(found)
    yield section("Confusions", note, scrolled_table(lines, ["", *names]))


def drawn(model: GPModel) -> list[Html]:
    found = ClassFindings(model)
    return [*effects(found), *_checks(found), sections.bracket(found)]
