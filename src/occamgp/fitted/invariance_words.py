"""Invariances in degrees, pixels and percent, and as torchvision's arguments."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from occamgp.fitted.evidence_words import OF_CODES, STOPS, evidence_from_below, evidence_in_a_line
from occamgp.fitted.summary import Section, printable
from occamgp.invariance.model import Invariances, InvariantPredictor
from occamgp.numerals import rounded
from occamgp.runtime import budget
from occamgp.tables.table import counted
from occamgp.transforms.base import BuiltIn

DEGREES, PIXELS, SAMPLES, PERCENT = "degrees", "pixels", "samples", "percent"
_FLIPS = {
    "horizontal_flip": ["RandomHorizontalFlip()"],
    "vertical_flip": ["RandomVerticalFlip()"],
    "flips": ["RandomHorizontalFlip()", "RandomVerticalFlip()"],
    "flips_and_turns": ["RandomHorizontalFlip()"],
}
_TURNS = {"half_turn": 180, "quarter_turns": 90, "flips_and_turns": 90}


class Measure(NamedTuple):
    """How a range is shown. A percentage is how much more the largest factor gives."""

    unit: str
    factor: float = 1.0

    def of(self, value: float) -> float:
        return 100 * math.expm1(value) if self.unit == PERCENT else self.factor * value

    def words(self, value: float) -> str:
        if value == 0:
            return "none"
        if self.unit == PERCENT:
            return f"{self.of(-value):+.1f}% to {self.of(value):+.1f}%"
        return f"+/- {self.of(value):.3g} {self.unit}".rstrip()


def measures(invariances: Invariances) -> dict[str, Measure]:
    height, width = invariances.form.size
    length = SAMPLES if invariances.form.is_flat else PIXELS
    known = dict.fromkeys(("rotation", "shear"), Measure(DEGREES, 180 / math.pi))
    known |= dict.fromkeys(("shift", "shift_x"), Measure(length, width))
    known |= dict.fromkeys(("scale_x", "scale_y", "brightness", "contrast"), Measure(PERCENT))
    known |= dict.fromkeys(
        ("deformation", "deformation_width"), Measure(length, max(height, width))
    )
    known["shift_y"] = Measure(length, height)
    return {
        name: known[name] if isinstance(part, BuiltIn) else Measure("")
        for part in invariances.found.subset.orbits.chain.parts
        for name in part.limits
    }


def range_lines(invariances: Invariances) -> Iterator[tuple[str, str]]:
    ranges, shown = invariances.ranges, measures(invariances)
    for each in invariances.found.subset.orbits.chain.ranges:
        measure, value = shown[each.name], ranges[each.name]
        words = measure.words(value)
        if each.name == "deformation" and measure.unit and value:
            blur = f"{measure.of(ranges['deformation_width']):.3g}"
            words = f"{measure.of(value):.3g} {measure.unit} (std), smooth over {blur}"
        if not each.least and (value or not each.fixed):
            yield printable(each.name), words + " (held fixed)" * each.fixed


def _survives_rounding(pixels: float) -> bool:
    """torchvision rounds shifts to whole pixels. From here, that changes their spread under 4%."""
    return pixels >= 3


def torchvision_calls(invariances: Invariances) -> tuple[list[str], list[str]]:
    """The calls that draw as `augmenter()` does, and the names of the ranges that have none.

    torchvision scales both axes alike and draws factors evenly, where we draw their logarithms.
    Its colours are clamped, and its elastic blur is cut off and mirrored at the edges.
    """
    if invariances.form.is_flat:
        return [], []
    shown, chain = measures(invariances), invariances.found.subset.orbits.chain
    widths = {each.name for each in chain.ranges if each.least}
    left = {name: v for name, v in invariances.ranges.items() if v and name not in widths}
    calls, symmetry = list(_FLIPS.get(invariances.symmetry or "", [])), invariances.symmetry
    if symmetry in _TURNS:
        angles = tuple(range(0, 360, _TURNS[symmetry]))
        calls.append(f"RandomChoice([RandomRotation((a, a)) for a in {angles}])")

    def taken(name: str) -> float:
        return left.pop(name, 0.0) if name in shown and shown[name].unit else 0.0

    rotation, shear = math.degrees(taken("rotation")), math.degrees(taken("shear"))
    x, y = (
        taken(name) if name in left and _survives_rounding(shown[name].of(left[name])) else 0.0
        for name in ("shift_x", "shift_y")
    )
    if rotation or shear or x or y:
        parts = [f"degrees={rotation:.1f}", *[f"translate=({x:.3f}, {y:.3f})"] * bool(x or y)]
        parts += [f"shear={shear:.1f}"] * bool(shear)
        calls.append(f"RandomAffine({', '.join(parts)}, interpolation=InterpolationMode.BILINEAR)")
    return calls, list(left)


def inputs_in_words(invariances: Invariances) -> str:
    form = invariances.form
    size = f"{form.size[1]} by {form.size[0]} pixels"
    size += "".join(f" and {counted(count, 'channel')}" for count in form.shape[2:])
    size = counted(form.shape[0], "value") if form.is_flat else size
    target = f"in {invariances.classes:,} classes" if invariances.classes else "each with a number"
    return f"{counted(invariances.rows, form.noun)} of {size}, {target}"


def gain_in_words(invariances: Invariances) -> str:
    found = invariances.found
    rows = counted(len(found.subset), invariances.form.noun)
    return f"{found.gain:,.1f} nats over the plain GP, on {rows}"


def symmetry_lines(invariances: Invariances) -> Iterator[tuple[str, str]]:
    values = invariances.found.symmetries
    for name, value in values.items():
        yield name, f"{value - values.get('none', value):+,.1f} nats"


def _model_lines(model: InvariantPredictor, noun: str) -> Iterator[tuple[str, str]]:
    solved, evidence = model.solved, model.solved.evidence
    how = "exact" if evidence.method == "exact" else f"{len(solved.weights):,} inducing points"
    copies = f", with {len(solved.orbits)} copies of each {noun}"
    yield "Inference", how + copies * (len(solved.orbits) > 1)
    exact = f"exactly {evidence.estimate:,.2f} nats"
    yield "Evidence", exact if evidence.stderr == 0 else evidence_from_below(evidence)
    if model.calibration is not None:
        yield "", OF_CODES
    if model.classes is None:
        yield "Noise", f"standard deviation {rounded(solved.noise_variance**0.5)}"
    else:
        yield "Log loss", f"{rounded(model.checks['log_loss'])} on the left-out {noun}s"


def _error_lines(model: InvariantPredictor, noun: str) -> Iterator[tuple[str, str]]:
    rows = counted(model.checked, f"left-out {noun}")
    if model.classes is None:
        yield "Error", f"typically {rounded(model.checks['rmse'])} on {rows}"
    else:
        yield "Accuracy", f"{model.checks['accuracy']:.1%} of {rows} get the right class"


def _lines(invariances: Invariances, model: InvariantPredictor | None) -> Iterator[tuple[str, str]]:
    if model is not None:
        yield from _error_lines(model, invariances.form.noun)
    yield "Inputs", inputs_in_words(invariances)
    if invariances.symmetry or invariances.found.symmetries:
        yield "Symmetry", invariances.symmetry or "none"
        yield from (("", f"{name}: {words}") for name, words in symmetry_lines(invariances))
    ranges = list(range_lines(invariances))
    width = max((len(name) for name, _ in ranges), default=0)
    for number, (name, words) in enumerate(ranges):
        yield "" if number else "Ranges", f"{name + ':':<{width + 1}} {words}"
    if ranges or invariances.symmetry:
        yield "Gain", gain_in_words(invariances)
    calls, unmatched = torchvision_calls(invariances)
    if unmatched:
        names = ", ".join(map(printable, unmatched))
        calls.append(
            f"no call matches {names}; use augmenter(), as torchvision draws these otherwise"
        )
    for number, call in enumerate(calls):
        yield "" if number else "torchvision", call
    if invariances.stop_reason != budget.TOLERANCE:
        yield "Stopped", STOPS[invariances.stop_reason]


def section(invariances: Invariances, predictor: InvariantPredictor | None) -> Section:
    return Section(
        title="Invariances",
        model=f"{inputs_in_words(invariances)}.",
        lines=list(_lines(invariances, predictor)),
        evidence=evidence_in_a_line(predictor.solved.evidence) if predictor else None,
        details=list(_model_lines(predictor, invariances.form.noun)) if predictor else [],
        warnings=invariances.warnings,
    )
