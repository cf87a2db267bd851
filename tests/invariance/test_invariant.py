import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import with_policy
from shapes import Offset, blobs, pulses
from sklearn.base import clone

from occamgp import InvariantGPClassifier, InvariantGPRegressor, compare, load, transforms
from occamgp.invariance import search
from occamgp.runtime.budget import Budget
from occamgp.transforms import Affine, Permutations, Shift, Transform


def degrees(gp):
    return math.degrees(gp.invariances_["rotation"])


@pytest.fixture(scope="module")
def turned():
    return InvariantGPClassifier().fit(*blobs(30, 180))


def test_the_defaults_find_a_full_rotation_and_beat_the_plain_gp(turned):
    plain, new = (
        InvariantGPClassifier(transforms=None).fit(*blobs(30, 180)),
        blobs(300, 180, seed=1),
    )
    assert degrees(turned) > 135 and plain.invariances_ == {}
    assert 1 - turned.score(*new) < 0.4 * (1 - plain.score(*new))
    ranking = compare({"plain": plain, "invariant": turned})
    assert (ranking.names[0], ranking.verdicts) == ("invariant", ("likely",))
    gain = turned.evidence_.estimate - plain.evidence_.estimate
    assert turned.evidence_gain_ == pytest.approx(gain, rel=0.2)
    assert "degrees" in turned.summary(details=True) and "RandomAffine(degrees=" in turned.summary(
        details=True
    )
    assert turned.augmenter().ranges.tolist() == pytest.approx(list(turned.invariances_.values()))


def test_where_orientation_decides_the_classes_are_not_confused():
    gp = InvariantGPClassifier(transforms="rotation").fit(*blobs(60, 15, mirrored=True))
    assert degrees(gp) < 150 and gp.score(*blobs(200, 15, seed=1, mirrored=True)) == 1


def test_the_scan_finds_what_a_gradient_cannot(monkeypatch):
    monkeypatch.setattr(
        search.RangeSearch, "_maximise", with_ranges_held(search.RangeSearch._maximise)
    )
    assert degrees(InvariantGPClassifier(transforms="rotation").fit(*blobs(60, 180))) > 135


def with_ranges_held(maximise):
    def stalled(self, subset, start, *rest):
        return (
            (start, subset.score(start))
            if len(start.ranges)
            else maximise(self, subset, start, *rest)
        )

    return stalled


@pytest.mark.parametrize("likelihood", ["one_hot", "polya_gamma"])
def test_minibatches_alone_widen_a_narrow_start(likelihood, monkeypatch):
    monkeypatch.setattr(
        search.RangeSearch, "_maximise", with_ranges_held(search.RangeSearch._maximise)
    )
    (X, y), (new_X, new_y) = blobs(90, 180, side=8), blobs(200, 180, side=8, seed=1)
    options = {"method": "stochastic", "likelihood": likelihood, "inducing_points": 40}
    gp = InvariantGPClassifier(transforms="rotation", **options)
    gp = with_policy(gp, minibatch_draws=3, scanned_shares=()).fit(X, y > 0)
    assert degrees(gp) > 35  # from 9
    assert gp.score(new_X, new_y > 0) > 0.9
    assert (gp.evidence_.measure == "probability") == (likelihood == "polya_gamma")
    assert math.isfinite(gp.evidence_.lower) and math.isnan(gp.evidence_.estimate)


def test_groups_are_ranked_and_the_chosen_one_holds_strictly():
    X, y = blobs(60, 10)
    X = np.stack(
        [np.rot90(image, turns) for image, turns in zip(X, np.arange(60) // 3, strict=True)]
    )
    gp = InvariantGPClassifier(transforms=None, symmetry="auto").fit(X, y)
    values = gp.symmetries_
    assert gp.symmetry_ == next(iter(values)) and "turns" in gp.symmetry_
    assert values["quarter_turns"] > values["half_turn"] > values["none"]
    np.testing.assert_allclose(*map(gp.predict_proba, (X, np.rot90(X, axes=(1, 2)))), atol=1e-4)


def test_a_symmetry_that_leads_by_chance_is_not_taken():
    generator = np.random.default_rng(0)
    X, y = generator.normal(size=(40, 4, 4)), generator.normal(size=40)
    gp = InvariantGPRegressor(transforms=None, symmetry="auto").fit(X, y)
    assert next(iter(gp.symmetries_)) != "none" and gp.symmetry_ is None


def test_a_group_holds_strictly_beside_weak_transforms_and_inducing_points():
    X, y = blobs(40, 20, side=8)
    held = Affine(rotation=0.3, shift_x=0.1, fixed=True)
    gp = InvariantGPClassifier(transforms=held, symmetry="horizontal_flip", inducing_points=9)
    gp.fit(X, y)
    assert [value for value in gp.invariances_.values() if value] == [0.3, 0.1]
    np.testing.assert_allclose(gp.predict_proba(X), gp.predict_proba(X[:, :, ::-1]), atol=1e-9)


def test_the_right_permutation_of_columns_is_chosen():
    X = np.random.default_rng(0).normal(size=(70, 3)) * [1, 1, 500] + [0, 0, 1e9]
    y = np.sin(2 * X[:, 0]) + np.sin(2 * X[:, 1]) + (X[:, 2] - 1e9) / 500
    right, wrong = Permutations([1, 0, 2]), Permutations([0, 2, 1])
    gp = InvariantGPRegressor(transforms=None, symmetry=[wrong, right]).fit(X, y)
    assert gp.symmetry_ == "Permutations([1, 0, 2])"
    np.testing.assert_allclose(gp.predict(X + 0.1), gp.predict(X[:, [1, 0, 2]] + 0.1), atol=1e-6)


@pytest.mark.parametrize("columns", [3, 130])
def test_a_tables_units_and_constants_change_nothing(columns):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(40, columns))
    y, X[:, 1] = X[:, 0] + X[:, 2] + 0.1 * generator.normal(size=40), 0.1
    other = X * np.geomspace(1, 1e4, columns) + 1e7 * (np.arange(columns) == 2)
    gp, scaled = (InvariantGPRegressor(transforms=None).fit(each, y) for each in (X, other))
    other[:, 1] += 1e-6
    with torch.inference_mode():
        np.testing.assert_allclose(scaled.predict(other), gp.predict(X), atol=1e-3)
    assert gp.predict(1e12 * X, return_std=True, latent=True)[1].min() > 0.5 * y.std()


def test_minibatches_reach_a_low_noise():
    # The fewest steps stop anywhere on the way down. These reach the optimum from any seed.
    X = np.random.default_rng(0).uniform(-3, 3, (80, 1))
    y = np.sin(X[:, 0]) + 0.02 * np.random.default_rng(1).normal(size=80)
    gp = InvariantGPRegressor(transforms=None, method="stochastic")
    gp = with_policy(gp, minibatch_steps=(400, 400)).fit(X, y)
    assert gp.noise_variance_**0.5 == pytest.approx(0.02, rel=0.4)


@pytest.mark.parametrize("inducing", ["auto", 30])
def test_signals_learn_a_shift_with_honest_intervals(inducing):
    (X, y), (new_X, new_y) = pulses(80), pulses(300, seed=1)
    gp = InvariantGPRegressor(transforms="shift", inducing_points=inducing).fit(X, y)
    assert gp.invariances_["shift"] > 0.1 and gp.score(new_X, new_y) > 0.97
    low, high = gp.predict_interval(new_X)
    assert np.mean((low < new_y) & (new_y < high)) > 0.88
    stds = [gp.predict(new_X, return_std=True, latent=each)[1] for each in (False, True)]
    np.testing.assert_allclose(stds[0] ** 2 - stds[1] ** 2, gp.noise_variance_)


def test_a_transform_of_ones_own_is_learned_saved_and_checked(tmp_path):
    # Only the difference of two values counts, so that ignoring their offset gains many nats.
    generator = np.random.default_rng(1)
    apart = generator.uniform(-1, 1, 60)
    X = generator.uniform(-2, 2, (60, 1)) + np.outer(apart, [1, -1])
    y = np.sin(6 * apart) + 0.05 * generator.normal(size=60)
    gp = InvariantGPRegressor(transforms=[Offset()]).fit(X, y)
    assert gp.invariances_["offset"] > 2 and gp.evidence_gain_ > 30
    gp.save(path := tmp_path / "own.occam")
    np.testing.assert_array_equal(load(path, transforms=Offset()).predict(X), gp.predict(X))
    with pytest.raises(ValueError, match=r"transforms=Offset\("):
        load(path)
    changed = type("Offset", (Offset,), {"forward": lambda _, images, offset: images - 2 * offset})
    with pytest.raises(ValueError, match="does not do what"):
        load(path, transforms=changed())


def test_files_and_pickles_keep_everything(turned, tmp_path):
    turned.save(tmp_path / "model.occam")
    X = blobs(9, 180, seed=1)[0]
    for other in (load(tmp_path / "model.occam"), pickle.loads(pickle.dumps(turned))):
        np.testing.assert_array_equal(other.predict_proba(X), turned.predict_proba(X))
        assert (other.summary(details=True), other.evidence_) == (
            turned.summary(details=True),
            turned.evidence_,
        )
        assert other.get_params() == clone(turned).get_params()
        assert repr(other.augmenter()) == repr(turned.augmenter())


def test_large_colour_bytes_with_text_labels_and_gaps():
    X, y = blobs(24, 20, side=60)
    X = (100 * X[:, :, :50, None].clip(0) * [1, 2, 0.5]).astype(np.uint8)
    labels = [None, *np.array(["a", "<b>", "c"])[y[1:]]]
    with pytest.warns(UserWarning, match="1 row"), torch.inference_mode():
        gp = InvariantGPClassifier(transforms=["brightness", "contrast"]).fit(X, labels)
    assert gp.evidence_.rows == 23 and gp.score(torch.from_numpy(X), labels) == 1
    assert gp.predict(X[:0]).shape == (0,)
    with pytest.warns(UserWarning, match="scale both alike") as caught:
        gp.predict(X / 4)
        gp.score(X / 4, labels)
    assert [each.filename for each in caught] == [__file__] * 2


def test_labels_that_are_noise_give_no_ranges_and_a_warning():
    X, y = blobs(40, 20, side=8)
    gp = InvariantGPClassifier(transforms="rotation").fit(
        X, np.random.default_rng(0).permutation(y)
    )
    assert degrees(gp) == 0 and "no better than noise" in gp.summary(details=True)


@pytest.mark.parametrize(
    ("stage", "likelihood"),
    [(stage, "one_hot") for stage in ("fitting", "learning", "placing")]
    + [(stage, "polya_gamma") for stage in ("learning", "training")],
)
def test_ctrl_c_keeps_a_model(stage, likelihood, monkeypatch):
    def report(self, words, value=None):
        if words.startswith(stage) and self.refusal is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(Budget, "report", report)
    X, y = blobs(30, 20, side=8, mirrored=True)
    gp = InvariantGPClassifier(transforms="rotation", likelihood=likelihood, inducing_points=12)
    with pytest.raises(KeyboardInterrupt):
        gp.fit(X, y)
    assert gp.stop_reason_ == "interrupted" and gp.score(X, y) > 0.9


def test_a_time_limit_that_allows_nothing_still_gives_a_model():
    gp = InvariantGPClassifier(time_limit=1e-6).fit(*blobs(30, 20))
    assert gp.stop_reason_ == "time_limit" and gp.score(*blobs(30, 20)) > 0.9
    assert "little more than their starts" in gp.summary(details=True)


def own(forward):
    return type("Own", (Transform,), {"limits": {"a": 1.0}, "forward": forward})()


X, Y = blobs(12, 10, side=6)


@pytest.mark.parametrize(
    ("options", "inputs", "words"),
    [
        ({}, X.reshape(12, -1), "reshape them"),
        ({}, X[:, None], "put the channels last"),
        ({}, [*X[:-1], X[-1, :4]], r"X\[11\] has \(4, 6\)"),
        ({}, np.where(np.arange(12)[:, None, None] == 7, np.nan, X), r"X\[7\] holds NaN"),
        ({}, X[:5], "5 rows but y has 12"),
        ({}, 0 * X, "is the same"),
        ({"transforms": "rotate"}, X, "Did you mean 'rotation'"),
        ({"transforms": "none"}, X, "give None"),
        ({"transforms": Shift()}, X[..., :2], r"as \(N, channels, L\)"),
        ({"transforms": own(lambda _, x, b: x)}, X, r"forward\(self, images, a\)"),
        ({"transforms": Affine}, X, r"give Affine\(\)"),
        ({"transforms": "flips"}, X, "is a symmetry"),
        ({"transforms": torch.nn.Identity()}, X, "got Identity"),
        ({"symmetry": "quarter_turns"}, X[:, :4], "needs square images"),
        ({"symmetry": Permutations([1, 0])}, X, "table of 2 columns"),
        ({"likelihood": "polya_gamma"}, X, "two classes, not 3"),
        ({"inducing_points": 0.5}, X, "whole number"),
        ({"transforms": own(lambda _, x, a: x[..., 1:])}, X, "own shape"),
        ({"transforms": own(lambda _, x, a: x * a)}, X, "as they are when"),
        ({"transforms": own(lambda _, x, a: x + a.detach())}, X, "has no gradient"),
        ({"transforms": own(lambda _, x, a: x ** a.exp())}, X, "not finite"),
    ],
)
def test_bad_input_is_named(options, inputs, words):
    with pytest.raises(ValueError, match=words):
        InvariantGPClassifier(**options).fit(inputs, Y)


def test_new_inputs_of_another_shape_are_refused(turned):
    with pytest.raises(ValueError, match=r"use X\[None\]"):
        turned.predict(np.zeros((12, 12)))


def test_a_frames_columns_go_by_name(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=[*"abc"])
    InvariantGPRegressor(transforms=None).fit(frame, frame["a"]).save(tmp_path / "m")
    gp = load(tmp_path / "m")
    assert (gp.n_features_in_, gp.feature_names_in_.tolist()) == (3, [*"abc"])
    np.testing.assert_array_equal(gp.predict(frame[[*"cab"]].assign(d="x")), gp.predict(frame))
    with pytest.raises(ValueError, match="no columns named 'b'"):
        gp.predict(frame.rename(columns={"b": "z"}))
    with pytest.warns(UserWarning, match="matched by position"):
        gp.predict(frame.to_numpy())


def test_ctrl_c_keeps_the_symmetries_that_were_tried(monkeypatch):
    report = Budget.report

    def interrupting(self, stage, value=None):
        if stage == "trying flips":
            raise KeyboardInterrupt
        report(self, stage, value)

    X = np.random.default_rng(0).normal(size=(100, 3, 3))
    y = np.tanh(X[:, 0, 0]) + np.tanh(X[:, 0, 2])
    whole = InvariantGPRegressor(transforms=None, symmetry="auto").fit(X, y)
    monkeypatch.setattr(Budget, "report", interrupting)
    with pytest.raises(KeyboardInterrupt):
        (gp := InvariantGPRegressor(transforms=None, symmetry="auto")).fit(X, y)
    tried = ("none", "horizontal_flip", "vertical_flip", "half_turn")
    assert gp.symmetries_ == {name: whole.symmetries_[name] for name in tried}
    assert (gp.symmetry_, gp.stop_reason_) == ("horizontal_flip", "interrupted")


@pytest.mark.parametrize(
    ("given", "calls", "unmatched"),
    [
        (
            [transforms.Affine(rotation=np.pi / 6, shift_x=0.3, shift_y=0.05, fixed=True)],
            "RandomAffine(degrees=30.0, translate=(0.300, 0.000), interpolation",
            "shift_y",
        ),
        (
            [
                transforms.Affine(scale_x=0.3, scale_y=0.3, fixed=True),
                transforms.Deformation(deformation=0.05, fixed=True),
                transforms.Brightness(brightness=1.0, fixed=True),
            ],
            "no call matches",
            "scale_x, scale_y, deformation, brightness",
        ),
    ],
)
def test_only_torchvisions_matching_calls_are_printed(given, calls, unmatched):
    summary = InvariantGPClassifier(transforms=given).fit(*blobs(20, 0)).summary(details=True)
    assert f"torchvision   {calls}" in summary
    assert f"no call matches {unmatched}; use augmenter()" in " ".join(summary.split())


def test_intervals_through_inducing_points_hold_their_level_and_widen_far_away():
    X, y = pulses(700)
    gp = InvariantGPRegressor(transforms="shift", inducing_points=40).fit(X[:300], y[:300])
    mean, std = gp.predict(X[300:], return_std=True)
    assert 0.7 < np.std((mean - y[300:]) / std) < 1.2
    assert gp.predict(30 * X[:5], return_std=True)[1].min() > 3 * std.mean()
