"""The transformations that go by a name."""

from collections.abc import Callable

from occamgp.transforms.base import Transform
from occamgp.transforms.spatial import Affine, Deformation, Shift
from occamgp.transforms.tones import Brightness, Contrast

_OF_AFFINE = {
    "affine": tuple(Affine.limits),
    "rotation": ("rotation",),
    "shift": ("shift_x", "shift_y"),
    "scale": ("scale_x", "scale_y"),
    "shear": ("shear",),
}
_OTHERS: dict[str, Callable[[], Transform]] = {
    "deformation": Deformation,
    "brightness": Brightness,
    "contrast": Contrast,
}
NAMES = (*_OF_AFFINE, *_OTHERS)
BUILT_IN = {kind.__name__: kind for kind in (Affine, Shift, Deformation, Brightness, Contrast)}


def made(given: list[str | Transform], *, signals: bool) -> list[Transform]:
    """The names of affine ranges make one `Affine` between them, so that pixels move once."""
    found: list[Transform] = []
    affine = [each for each in given if isinstance(each, str) and each in _OF_AFFINE]
    if signals:
        affine = [name for name in affine if name != "shift"]
    wanted = {name for each in affine for name in _OF_AFFINE[each]}
    for each in dict.fromkeys(given):
        if isinstance(each, Transform):
            found.append(each)
        elif each in affine[:1]:
            found.append(Affine(fixed=[name for name in Affine.limits if name not in wanted]))
        elif each not in affine:
            found.append(Shift() if each == "shift" else _OTHERS[each]())
    return found
