import json
import shutil

import numpy as np
import pytest
from PIL import Image
from shapes import blobs

from occamgp import load
from occamgp.cli import run
from occamgp.tables.files.images import read_folder

X, Y = blobs(36, 180)
BYTES = (200 * X.clip(0, 1.2)).astype(np.uint8)


def command(capsys, *words):
    status = run(["invariances", *map(str, words), "--quiet"])
    return status, *capsys.readouterr()


@pytest.fixture
def folder(tmp_path):
    for number, (image, label) in enumerate(zip(BYTES, Y, strict=True)):
        (place := tmp_path / "images" / ["a", "b", "<c>"][label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(place / f"{number}.png")
    return tmp_path / "images"


def test_an_archive_gives_ranges_a_model_and_a_report(tmp_path, capsys):
    np.savez(path := tmp_path / "set.npz", x_train=BYTES, y_train=Y, x_test=BYTES[:2], y_test=Y[:2])
    model, page = tmp_path / "model.occam", tmp_path / "page.html"
    options = "--transforms", "rotation,brightness", "--output", model, "--report", page, "--json"
    status, out, err = command(capsys, path, *options)
    facts = json.loads(out)
    assert status == 0 and "'x_train' and 'y_train' only" in err
    assert facts["readable"]["rotation"]["value"] > 135 and facts["evidence_gain"] > 10
    assert facts["invariances"] == load(model).invariances_
    assert page.read_text().count("<svg") == 4 and "rotation (degrees)" in page.read_text()
    assert run(["predict", str(model), str(path)]) == 2
    assert "occamgp.load" in capsys.readouterr().err
    other = shutil.copy(model, tmp_path / "other.occam")
    assert run(["compare", str(model), str(other)]) == 0


def test_a_folders_odd_files_are_named_and_the_rest_is_used(folder, capsys):
    (folder / "a" / "broken.png").write_bytes((folder / "a" / "0.png").read_bytes()[:60])
    (folder / "a" / "notes.txt").write_text("no image")
    (folder / "a" / ".hidden.png").write_text("no image")
    Image.fromarray(BYTES[1]).resize((30, 24)).convert("RGB").save(folder / "b" / "large.JPG")
    status, out, err = command(capsys, folder, "--transforms", "rotation")
    assert status == 0 and "37 images of 12 by 12 pixels and 3 channels" in out
    assert "degrees" in out and "nats over the plain GP" in out and "RandomAffine" in out
    assert "1 unreadable image: 'a/broken.png'" in err and "'a/notes.txt'" in err
    assert "12 by 12 pixels: 'b/large.JPG'" in err and "hidden" not in err


def test_orientation_tags_and_transparency_are_applied(folder):
    (tags := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(BYTES[0])).save(folder / "<c>" / "!tagged.png", exif=tags)
    Image.new("LA", (12, 12)).save(folder / "<c>" / "!clear.png")
    clear, tagged, *_ = read_folder(folder, lambda image: image).images
    assert (clear == 255).all() and (tagged == BYTES[0]).all()


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": X, "b": Y, "c": Y}, "name the images with --inputs"),
        ({"x": X, "y": Y[1:]}, "36 rows but y has 35"),
        ({"x": X, "y": Y.astype(object)}, "Python objects"),
        ({"x": X, "y": 0 * Y}, "only one class"),
        (None, "not an .npz file"),
    ],
)
def test_a_bad_archive_gets_one_line(arrays, words, tmp_path, capsys):
    path = tmp_path / "set.npz"
    np.savez(path, **arrays) if arrays else path.write_text("x,y\n1,2\n")
    status, out, err = command(capsys, path)
    assert (status, out, err.count("\n")) == (2, "", 1) and words in err


def test_a_bad_folder_gets_one_line(folder, capsys):
    assert "0 subfolders with images" in command(capsys, folder / "a")[2]
    assert "No such file" in command(capsys, folder / "none")[2]
    Image.fromarray(BYTES[0].astype(np.uint16)).save(folder / "a" / "deep.png")
    assert "convert or remove 'a/deep.png'" in command(capsys, folder)[2]


@pytest.mark.parametrize("suffix", ["tiff", "png"])
def test_oblong_images_come_upright_from_every_orientation(suffix, tmp_path):
    upright = np.arange(6 * 10, dtype=np.uint8).reshape(6, 10)
    stored = {1: upright, 2: upright[:, ::-1], 3: upright[::-1, ::-1], 4: upright[::-1]}
    stored |= {5: upright.T, 6: np.rot90(upright), 7: stored[3].T, 8: np.rot90(upright, -1)}
    for orientation, pixels in stored.items():
        (tags := Image.Exif())[0x0112] = orientation
        (folder := tmp_path / "ab"[orientation % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels.copy()).save(folder / f"{orientation}.{suffix}", exif=tags)
    found = read_folder(tmp_path, lambda image: image)
    np.testing.assert_array_equal(found.images, [upright] * 8)
    assert not found.notices
