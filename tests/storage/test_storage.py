import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from custom_kernels import Polynomial
from oracles import METHODS, wavy
from shapes import Offset

from occamgp import GPRegressor, kernels, load
from occamgp.cli import run
from occamgp.nets.files import OF_NETWORKS
from occamgp.storage import container
from occamgp.storage.schema import RECORDS

FIXTURES = Path(__file__).parents[1] / "fixtures"
X, y = wavy(150)


@pytest.fixture(scope="module")
def fitted():
    return GPRegressor(average=False, kernel="se").fit(X, y)


@pytest.fixture
def saved(fitted, tmp_path):
    fitted.save(tmp_path / "model.occam")
    return tmp_path / "model.occam"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("time_limit", [None, 1e-9])
def test_a_loaded_model_is_the_same_model(method, time_limit, tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "é"])
    gp = GPRegressor(method=method, kernel="matern32", time_limit=time_limit).fit(frame, y)
    gp.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    assert loaded.get_params() == gp.get_params()
    assert loaded.summary(details=True) == gp.summary(details=True)
    assert repr(loaded.evidence_) == repr(gp.evidence_)
    for option in ("return_std", "return_cov"):
        np.testing.assert_equal(*(m.predict(frame + 0.1, **{option: True}) for m in (loaded, gp)))


def test_composite_kernels_need_no_code(tmp_path):
    kernel = kernels.Matern32(variance=2.0, fixed="variance").on([0, 2]) * kernels.Matern12()
    gp = GPRegressor(kernel=kernel).fit(X[:50], y[:50])
    gp.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    np.testing.assert_array_equal(loaded.predict(X), gp.predict(X))
    assert loaded.fit(X[:50], y[:50]).evidence_ == gp.evidence_


def test_a_users_kernel_is_given_again_and_checked(tmp_path):
    gp = GPRegressor(kernel=kernels.Matern32() + Polynomial(2)).fit(X[:50], y[:50])
    gp.save(tmp_path / "m")
    loaded = load(tmp_path / "m", kernel=kernels.Matern32() + Polynomial(2))
    np.testing.assert_array_equal(loaded.predict(X), gp.predict(X))
    with pytest.raises(ValueError, match="your own kernel class 'Polynomial'"):
        load(tmp_path / "m")
    with pytest.raises(ValueError, match="differs from the one"):
        load(tmp_path / "m", kernel=kernels.Matern32() + Polynomial(3))


def test_any_damage_is_noticed(saved):
    content = saved.read_bytes()
    spoiled = [b"", b"x,y\n1,2\n", content[:100], content[:-1]]
    for place in range(0, len(content), 41):
        spoiled.append(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
    for bad in spoiled:
        saved.write_bytes(bad)
        with pytest.raises(ValueError, match=r"damaged|format version"):
            load(saved)


def test_shapes_that_disagree_never_reach_the_compiled_loops(saved):
    _, description, tensors = container.read(saved)
    name = description["model"]["targets"][0]["posterior"]["noise"]["$tensor"]
    container.write(saved, description, tensors | {name: tensors[name][:9]})
    with pytest.raises(ValueError, match="damaged"):
        load(saved)


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[" * 100_000,
        "[]",
        '{"model": {}, "targets": [{"evidence": 3}]}',
        '{"model": "GPRegressor", "options": 1, "targets": [{"evidence": {"lower": "x"}}]}',
        '{"estimator": "GPRegressor", "options": {}, "evidences": [3], "model": {"$record": "gp"}}',
    ],
    ids=range(6),
)
@pytest.mark.parametrize("version", ["5", "6"])
def test_nonsense_under_a_valid_checksum_is_damage(saved, text, version, capsys):
    checked = {"description": text, "sha256": container._checksum(text, {})}
    safetensors.torch.save_file({}, saved, metadata={"occamgp_format": version} | checked)
    with pytest.raises(ValueError, match="damaged"):
        load(saved)
    assert run(["compare", str(saved), str(FIXTURES / "format1" / "exact.occam")]) == 2
    assert "damaged" in capsys.readouterr().err


def test_a_newer_format_asks_for_an_upgrade(saved):
    safetensors.torch.save_file({}, saved, metadata={"occamgp_format": "999"})
    with pytest.raises(ValueError, match=r"version 999.*upgrade"):
        load(saved)


def test_a_failed_write_leaves_the_old_file(fitted, saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    saved.write_bytes(b"the old model")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fitted.save(saved)
    assert saved.read_bytes() == b"the old model"
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", [*METHODS, "composite", "known", "table"])
def test_format_1_still_opens(name):
    expected = json.loads((FIXTURES / "format1" / "expected.json").read_text())
    gp = load(FIXTURES / "format1" / f"{name}.occam")
    new = pd.DataFrame(expected["table inputs"]) if name == "table" else expected["inputs"]
    mean, std = gp.predict(new, return_std=True, noise_variance=0.01 if name == "known" else None)
    np.testing.assert_allclose([mean, std], expected[name]["prediction"], rtol=1e-7)
    assert gp.evidence_.lower == expected[name]["lower"]
    assert f"{60 if name == 'table' else 30} rows" in gp.summary(details=True)


def test_format_1_says_what_it_lacks_and_can_be_saved_again(tmp_path):
    load(FIXTURES / "format1" / "exact.occam").save(tmp_path / "again.occam")
    with pytest.raises(ValueError, match="no training targets; fit it again"):
        load(tmp_path / "again.occam").leave_one_out()


@pytest.mark.parametrize("name", ["seasonal", "sgpr"])
def test_format_2_still_opens(name):
    expected = json.loads((FIXTURES / "format2" / "expected.json").read_text())[name]
    gp = load(FIXTURES / "format2" / f"{name}.occam")
    new = pd.DataFrame(expected["inputs"]) if name == "seasonal" else expected["inputs"]
    np.testing.assert_allclose(gp.predict(new, return_std=True), expected["prediction"], rtol=1e-7)
    assert gp.leave_one_out().log_density.sum() == pytest.approx(expected["left_out"])
    assert ("4 rows added" in gp.summary(details=True)) == (name == "seasonal")


@pytest.mark.parametrize(
    "name", ["bernoulli", "softmax", "one_hot", "poisson", "student_t", "root"]
)
def test_format_3_still_opens(name):
    expected = json.loads((FIXTURES / "format3" / "expected.json").read_text())
    gp, new = load(FIXTURES / "format3" / f"{name}.occam"), expected["inputs"]
    if hasattr(gp, "classes_"):
        assert gp.predict(new).tolist() == expected[name]["labels"]
    found = gp.predict_proba(new) if hasattr(gp, "classes_") else gp.predict(new, return_std=True)
    np.testing.assert_allclose(found, expected[name]["prediction"], rtol=1e-7)
    assert gp.evidence_.lower == expected[name]["lower"]
    assert "24 rows" in gp.summary(details=True)


@pytest.mark.parametrize("name", ["classes", "inducing", "polya_gamma", "columns"])
def test_format_4_still_opens(name):
    expected = json.loads((FIXTURES / "format4" / "expected.json").read_text())[name]
    gp, new = load(FIXTURES / "format4" / f"{name}.occam", transforms=Offset()), expected["inputs"]
    if expected["labels"]:
        assert gp.predict(new).tolist() == expected["labels"]
    found = gp.predict_proba(new) if expected["labels"] else gp.predict(new, return_std=True)
    np.testing.assert_allclose(found, expected["prediction"], rtol=1e-6, atol=1e-9)
    assert (gp.invariances_, gp.symmetry_) == (expected["invariances"], expected["symmetry"])
    assert gp.evidence_.lower == expected["lower"]
    assert "Gain" in gp.summary(details=True)


@pytest.mark.parametrize("name", ["deep", "global", "classes", "tick", "two_convolutions"])
def test_format_5_still_opens(name):
    expected = json.loads((FIXTURES / "format5" / "expected.json").read_text())[name]
    gp, new = load(FIXTURES / "format5" / f"{name}.occam"), expected["inputs"]
    new = pd.DataFrame(new) if isinstance(new, dict) else np.array(new)
    if expected["labels"]:
        assert gp.predict(new).tolist() == expected["labels"]
    found = gp.predict_proba(new) if expected["labels"] else gp.predict(new, return_std=True)
    np.testing.assert_allclose(
        found, expected["prediction"], rtol=1e-3 if "conv" in name or name == "tick" else 1e-6
    )
    assert gp.evidence_.elbo == expected["elbo"]
    assert f"Layer {expected['layers']}" in gp.summary(details=True)


@pytest.mark.parametrize("name", ["local", "streamed"])
def test_format_4s_long_tables_still_open(name):
    expected = json.loads((FIXTURES / "format4" / "long.json").read_text())[name]
    gp = load(FIXTURES / "format4" / f"{name}.occam")
    found = gp.predict(np.array(expected["inputs"]), return_std=True)
    np.testing.assert_allclose(found, expected["prediction"], rtol=1e-6)
    assert gp.evidence_.lower == expected["lower"]
    assert f"{expected['rows']:,} rows" in gp.summary(details=True)


@pytest.mark.parametrize(
    "path",
    sorted(FIXTURES.glob("format*/*.occam")),
    ids=lambda path: f"{path.parent.name} {path.stem}",
)
def test_an_old_file_is_whole_once_it_is_saved_in_todays_format(path, tmp_path):
    old = load(path, transforms=Offset())
    old.save(tmp_path / "once")
    (new := load(tmp_path / "once", transforms=Offset())).save(tmp_path / "twice")
    assert (new.summary(details=True), repr(new), new.evidence_) == (
        old.summary(details=True),
        repr(old),
        old.evidence_,
    )
    _, *once = container.read(tmp_path / "once")
    _, *twice = container.read(tmp_path / "twice")
    assert once[0] == twice[0] and all(
        each.equal(twice[1][name]) or each.isnan().any() for name, each in once[1].items()
    )


def test_the_documented_schema_is_the_files():
    page = (FIXTURES.parents[1] / "docs" / "model-files.md").read_text()
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", page, re.MULTILINE)
    documented = {
        name: set(re.findall(r"`(\w+)`", keys))
        for names, keys in rows
        for name in re.findall(r"`(\w+)`", names)
    }
    assert documented == {each.name: set(each.keys) for each in (*RECORDS, *OF_NETWORKS)}


def test_networks_that_the_last_release_pickled_still_predict():
    stored = torch.load(FIXTURES / "networks.pt", weights_only=False)
    kept, rows, images = stored["kept"], stored["rows"], stored["images"]
    with torch.no_grad():
        found = {name: kept[name].predict(rows) for name in ("laplace", "samples")}
        found |= {
            "invariant": kept["invariant"](images),
            "averaged": kept["averaged"].sample_functions(4000)(images).softmax(2).mean(0),
        }
    # The release's probabilities were the linearised network's, which the draws still give.
    torch.testing.assert_close(
        found.pop("averaged"), stored["expected"].pop("averaged"), rtol=0, atol=0.02
    )
    assert kept["averaged"].predict_proba(images).sum(1).tolist() == pytest.approx(
        [1] * len(images)
    )
    torch.testing.assert_close(found, stored["expected"], rtol=1e-4, atol=1e-5)
