"""Labelled images, from an .npz file or from a folder with one subfolder for each class."""

import os
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from occamgp.errors import InputError
from occamgp.tables.table import counted, listed, quoted

_USUAL_KEYS = (
    ("x_train", "y_train"),
    ("train_images", "train_labels"),
    ("images", "labels"),
    ("x", "y"),
    ("data", "target"),
)
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # none of which runs a program
_SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
}
_GREY, _DEEP = ("1", "L", "LA"), ("I", "F", "I;16", "I;16B", "I;16L")
_MOST_UNREADABLE = 0.5
_EXPECTED = "give an .npz file, or a folder with one subfolder of images for each class"


@dataclass(frozen=True)
class LabelledImages:
    """`shape` is that of one image before it was reduced, if it was."""

    images: Any
    labels: NDArray[Any]
    shape: tuple[int, ...]
    notices: list[str]


def _keys(path: Path, names: list[str], inputs: str | None, labels: str | None) -> list[str]:
    lowered = {name.lower(): name for name in names}
    usual = [[lowered[key] for key in pair] for pair in _USUAL_KEYS if set(pair) <= set(lowered)]
    guess: list[Any] = usual[0] if usual else names if len(names) == 2 else [None, None]
    chosen = [inputs or guess[0], labels or guess[1]]
    if not set(chosen) <= set(names) or (not usual and bool(inputs) != bool(labels)):
        absent = "".join(
            f", not {quoted(key)}" for key in (inputs, labels) if key and key not in names
        )
        raise InputError(
            f"{path} holds the arrays {listed(names) or 'none'}{absent}; name the images with "
            "--inputs and their labels with --labels."
        )
    return chosen


def read_archive(path: Path, inputs: str | None, labels: str | None) -> LabelledImages:
    """`inputs` and `labels` name its arrays, where their names are not usual ones."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is not an .npz file, or is cut short; {_EXPECTED}.")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                keys = _keys(path, names := archive.files, inputs, labels)
                arrays = [archive[key] for key in keys]
        except InputError:
            raise
        except MemoryError:
            raise InputError(f"{path} does not fit in memory; save fewer of its images.") from None
        except Exception as error:  # damage shows as any of a dozen kinds
            pickled = "allow_pickle" in str(error) and "Object" in str(error)
            why = "holds Python objects, which are unsafe to open" if pickled else "is damaged"
            raise InputError(
                f"{path} {why}; save arrays of numbers or text with numpy.savez."
            ) from None
    if not all(isinstance(array, np.ndarray) and array.ndim for array in arrays):
        raise InputError(f"{path} holds no arrays of images and labels; {_EXPECTED}.")
    if arrays[0].ndim < arrays[1].ndim and not inputs:
        arrays, keys = arrays[::-1], keys[::-1]
    images, found = arrays
    found = found[:, 0] if found.shape[1:] == (1,) else found
    notices = [f"Read {quoted(keys[0])} and {quoted(keys[1])} only."] * (len(names) > 2)
    return LabelledImages(images, found, images.shape[1:], notices)


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not _is_hidden(Path(name)))
        yield from (Path(parent, name) for name in sorted(names) if not _is_hidden(Path(name)))


def _opened(path: Path, read: Callable[[Image.Image], Any]) -> Any:
    """What `read` makes of an image, or None if it is unreadable."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not path.is_file():  # a pipe would never end
                return None
            # Given a path, Pillow maps the file, and then scrambles a TIFF that lies sideways.
            with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
                return read(image)
    except Exception:  # each format has faults of its own
        return None


def _header(image: Image.Image) -> tuple[tuple[int, int], str]:
    """The width and height once it is upright, and the mode."""
    if image.getexif().get(ExifTags.Base.Orientation) not in (5, 6, 7, 8):
        return image.size, image.mode
    # Pillow turns a TIFF by itself, and its releases differ in when its size shows that.
    return ImageOps.exif_transpose(image).size if image.format == "TIFF" else image.size[
        ::-1
    ], image.mode


def _pixels(image: Image.Image, size: tuple[int, int], mode: str) -> NDArray[Any]:
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data and mode != "F":
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    image = image.convert(mode)
    found = np.asarray(image if image.size == size else ImageOps.fit(image, size))
    if not np.isfinite(found).all():
        raise ValueError("the image holds NaN")
    return found


def _by_class(folder: Path, notices: list[str]) -> dict[Path, str]:
    entries = sorted(each for each in folder.iterdir() if not _is_hidden(each))
    classes = [each for each in entries if each.is_dir()]
    files = {path: each.name for each in classes for path in _files(each)}
    found = {path: name for path, name in files.items() if path.suffix.lower() in _SUFFIXES}
    if len(classes) == 1 and any(each.is_dir() for each in classes[0].iterdir()):
        raise InputError(
            f"{folder} has just one subfolder; if that holds the classes, give {classes[0]}."
        )
    if len(set(found.values())) < 2:
        raise InputError(
            f"{folder} has {counted(len(set(found.values())), 'subfolder')} with images (PNG, "
            f"JPEG, BMP, GIF, TIFF, WebP or PPM); {_EXPECTED}."
        )
    if {name.lower() for name in found.values()} <= {"train", "test", "val", "valid", "validation"}:
        raise InputError(
            f"The subfolders of {folder} look like splits, not classes; give its training folder."
        )
    others = [each for each in [*entries, *files] if each not in found and each not in classes]
    if others:
        names = listed(str(path.relative_to(folder)) for path in others)
        notices.append(f"Left out {counted(len(others), 'file')} of no class or no image: {names}.")
    if empty := [each.name for each in classes if each.name not in set(found.values())]:
        notices.append(f"No images in {listed(empty)}.")
    return found


def read_folder(folder: Path, reduce: Callable[[NDArray[Any]], Any]) -> LabelledImages:
    """The images are a list of what `reduce` makes of each, so that photographs fit in memory."""
    notices: list[str] = []
    classes = _by_class(folder, notices)

    def named(paths: list[Path]) -> str:
        return listed(str(path.relative_to(folder)) for path in paths)

    headers = {path: found for path in classes if (found := _opened(path, _header)) is not None}
    deep = [path for path, (_, mode) in headers.items() if mode in _DEEP]
    if 0 < len(deep) < len(headers):
        fewer = deep if 2 * len(deep) < len(headers) else [p for p in headers if p not in deep]
        raise InputError(
            f"{folder} mixes 8-bit images with deeper ones; convert or remove {named(fewer)}."
        )
    mode = "F" if deep else "L" if all(mode in _GREY for _, mode in headers.values()) else "RGB"
    size = max(
        sizes := Counter(s for s, _ in headers.values()), key=sizes.__getitem__, default=(0, 0)
    )
    images = {}
    for path in headers:
        if (found := _opened(path, lambda image: _pixels(image, size, mode))) is not None:
            images[path], shape = reduce(found), found.shape
    if unreadable := [path for path in classes if path not in images]:
        what = f"{counted(len(unreadable), 'unreadable image')}: {named(unreadable)}"
        if len(unreadable) > _MOST_UNREADABLE * len(classes):
            raise InputError(f"{folder} has {what}; repair or remove them.")
        notices.append(f"Left out {what}.")
        if lost := sorted(set(classes.values()) - {classes[path] for path in images}):
            notices.append(f"That leaves no image of {listed(lost)}.")
    if mode == "RGB" and (grey := [path for path in images if headers[path][1] in _GREY]):
        notices.append(f"Some images are in colour, so {len(grey):,} grey ones are read as such.")
    if resized := [path for path in images if headers[path][0] != size]:
        notices.append(
            f"Scaled and cropped {counted(len(resized), 'image')} to the commonest size, "
            f"{size[0]} by {size[1]} pixels: {named(resized)}."
        )
    labels = np.array([classes[path] for path in images])
    return LabelledImages(list(images.values()), labels, shape, notices)
