"""Deep and convolutional GPs as their users meet them."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.integrate import trapezoid
from shapes import blobs
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from occamgp import (
    ConvGPClassifier,
    DeepGPClassifier,
    DeepGPRegressor,
    GPRegressor,
    compare,
    kernels,
    load,
)
from occamgp.cli import run
from occamgp.deep import BayesianLinear, ConvGPLayer, GlobalGPLayer, GPLayer, PatchSum, Stack, bound
from occamgp.deep.training import StackTraining
from occamgp.runtime.budget import Budget
from occamgp.storage import container

QUICK = {"steps": 30, "inducing_points": 10}
generator = np.random.default_rng(0)
X = generator.uniform(-1, 1, (150, 1))
STEP = 20 + 5 * np.sign(X[:, 0]) + 0.2 * generator.normal(size=150)
IMAGES, LABELS = blobs(60, 10, side=8)


def table(rows=60):
    generator = np.random.default_rng(1)
    x, kind = generator.normal(size=rows), generator.choice(["a", "<b>"], rows)
    frame = pd.DataFrame({"x": x, "kind": kind, "gappy": generator.normal(size=rows)})
    frame.loc[::7, "gappy"] = np.nan
    return frame, pd.Series(x + 3 * (kind == "a") + 0.1 * generator.normal(size=rows), name="y")


@pytest.fixture(scope="module")
def stepped():
    return DeepGPRegressor(layers="auto", inducing_points=12, steps=300).fit(X, STEP)


@parametrize_with_checks([DeepGPRegressor(**QUICK), DeepGPClassifier(**QUICK)])
def test_scikit_learn_checks(estimator, check):
    needs_skill = check.func.__name__.endswith(("_train", "_classes"))
    check(estimator if needs_skill else clone(estimator).set_params(steps=2))


def test_the_bound_adds_a_layer_for_a_step_and_none_for_a_smooth_function(stepped):
    assert stepped.layers_ > 1 and stepped.evidence_ == stepped.depths_[stepped.layers_]
    # The error's size rests on how many paths happen to cross the step, so the gain must clear it.
    error = stepped.evidence_.elbo_stderr
    assert stepped.evidence_.elbo - 5 * error > stepped.depths_[1].elbo + 100
    assert error > 0 and stepped.evidence_.lower == -np.inf
    smooth = np.sin(3 * X[:, 0]) + STEP - 5 * np.sign(X[:, 0])
    gp = DeepGPRegressor(layers="auto", inducing_points=12).fit(X, smooth)
    assert (gp.layers_, list(gp.depths_), gp.stop_reason_) == (1, [1, 2], "tolerance")
    exact = GPRegressor(kernel="se").fit(X, smooth)
    assert exact.evidence_.estimate - 2 < gp.evidence_.elbo < exact.evidence_.estimate + 0.5
    assert gp.noise_variance_ == pytest.approx(exact.noise_variance_, rel=0.15)
    assert len(compare([gp, exact]).names) == 2


@pytest.fixture
def two_humped():
    """Its last layer is solved for the step, and its first is unsure on which side a row lies."""
    gp = DeepGPRegressor(layers=2, inducing_points=20, steps=1).fit(X, STEP)
    model = gp.model_
    first, last = model.stack.layers
    x = torch.from_numpy(model.standardiser(X))
    with torch.no_grad():
        first.q.means.zero_()
        first.q.log_scales.fill_(-10.0)
        last.kernel.log_lengthscale.fill_(np.log(0.3))
    model.stack.elbo(x, torch.from_numpy((STEP - model.centre) / model.scale))
    model.stack.natural_step(1.0)
    with torch.no_grad():
        first.q.log_scales.zero_()
        first.log_amplitudes.fill_(np.log(0.7))
    return gp


def test_moments_and_quantiles_are_those_of_the_density_which_is_no_gaussian(two_humped):
    gp, edge = two_humped, np.zeros((1, 1))
    grid = np.linspace(-5, 45, 5001)
    density = np.exp(gp.log_density(edge.repeat(len(grid), axis=0), grid))
    (mean,), (std,) = gp.predict(edge, return_std=True)
    found = [trapezoid(density * (grid - mean) ** power, grid) for power in range(3)]
    np.testing.assert_allclose(found, [1, 0, std**2], atol=1e-5)
    levels = np.array([0.05, 0.3, 0.5, 0.95])
    quantiles = gp.predict_quantiles(edge, levels)[0]
    np.testing.assert_allclose(
        np.interp(quantiles, grid, density.cumsum() / 100), levels, atol=0.01
    )
    np.testing.assert_allclose(np.ravel(gp.predict_interval(edge, level=0.9)), quantiles[[0, 3]])
    normal = np.exp(-0.5 * ((grid - mean) / std) ** 2) / (std * np.sqrt(2 * np.pi))
    assert trapezoid(abs(density - normal), grid) > 0.3


def test_a_rows_prediction_ignores_the_other_rows_and_latent_leaves_out_the_noise(stepped):
    mean, std = stepped.predict(X, return_std=True)
    np.testing.assert_allclose(stepped.predict(X[7:8]), mean[7:8])
    latent = stepped.predict(X, return_std=True, latent=True)[1]
    np.testing.assert_allclose(std**2 - latent**2, stepped.noise_variance_)


FITS = {
    "numbers": lambda: (DeepGPRegressor(**QUICK), *table()),
    "global": lambda: (DeepGPRegressor(**QUICK, global_inducing=True), *table()),
    "two classes": lambda: (DeepGPClassifier(**QUICK), table()[0], table()[1] > 1.5),
    "three": lambda: (DeepGPClassifier(**QUICK), table()[0], np.digitize(table()[1], [0.5, 2.5])),
    "grey": lambda: (ConvGPClassifier(**QUICK, patch_size=3), IMAGES, LABELS),
    "colour": lambda: (
        ConvGPClassifier(**QUICK, layers=2, kernel="weighted", patch_size=2),
        (IMAGES[..., None] * [200, 100, 50]).clip(0, 255).astype(np.uint8),
        np.array(["a", "b", "c"])[LABELS],
    ),
}


@pytest.mark.parametrize("case", FITS)
def test_it_learns_saves_and_reports(case, tmp_path):
    gp, inputs, targets = FITS[case]()
    state = torch.get_rng_state()
    assert gp.fit(inputs, targets).score(inputs, targets) > 0.8
    assert torch.equal(state, torch.get_rng_state())
    gp.save(tmp_path / "m")
    for again in (load(tmp_path / "m"), pickle.loads(pickle.dumps(gp))):
        assert (again.get_params(), again.summary(details=True)) == (
            gp.get_params(),
            gp.summary(details=True),
        )
        assert (again.evidence_, again.stop_reason_) == (gp.evidence_, "steps")
        outputs = (getattr(each, "predict_proba", each.predict)(inputs) for each in (gp, again))
        np.testing.assert_array_equal(*outputs)
    if case in ("numbers", "three", "colour"):
        page = load(tmp_path / "m").report()
        assert page.count("<svg") >= 3 and "<b>" not in page
    _, stored, tensors = container.read(tmp_path / "m")
    stored["model"]["architecture"]["inducing_points"] += 1
    container.write(tmp_path / "m", stored, tensors)
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "m")


def test_the_units_change_the_bound_by_their_jacobian_alone():
    plain, moved = (
        DeepGPRegressor(**QUICK).fit(a * X + b, a * STEP - b) for a, b in ((1, 0), (1024, 4096))
    )
    assert moved.evidence_.elbo == pytest.approx(plain.evidence_.elbo - 150 * np.log(1024))


@pytest.mark.parametrize("layers", [2, "auto"])
def test_ctrl_c_keeps_what_was_reached(layers, monkeypatch):
    def report(self, stage, value=None):
        if stage.endswith("step 50"):
            raise KeyboardInterrupt

    monkeypatch.setattr(Budget, "report", report)
    gp = DeepGPRegressor(layers=layers, inducing_points=10)
    with pytest.raises(KeyboardInterrupt):
        gp.fit(X, STEP)
    assert gp.stop_reason_ == "interrupted" and gp.score(X, STEP) > 0.8


def test_a_time_limit_that_allows_nothing_still_gives_a_model_and_noise_gets_a_warning():
    gp = DeepGPRegressor(time_limit=1e-6, inducing_points=10).fit(X, STEP)
    assert gp.stop_reason_ == "time_limit" and gp.score(X, STEP) > 0.5
    assert "constant's" not in gp.summary(details=True)
    assert "constant's" in DeepGPRegressor(**QUICK).fit(X, generator.permutation(STEP)).summary(
        details=True
    )


@pytest.mark.parametrize(
    ("gp", "inputs", "words"),
    [
        (DeepGPRegressor(layers=0), X, "layers must be a whole number"),
        (DeepGPRegressor(layers="deep"), X, "whole number or 'auto'"),
        (DeepGPRegressor(inducing_points=10**6), X, "at most 4,096"),
        (DeepGPRegressor(steps=2.5), X, "steps must be"),
        (DeepGPRegressor(global_inducing="yes"), X, "True or False"),
        (ConvGPClassifier(), IMAGES.reshape(60, -1), "reshape it"),
        (ConvGPClassifier(kernel="tic"), IMAGES, "Did you mean 'tick'"),
        (ConvGPClassifier(layers=5), IMAGES, "shrinks these images"),
    ],
)
def test_bad_options_are_named(gp, inputs, words):
    with pytest.raises(ValueError, match=words):
        gp.fit(inputs, STEP if inputs is X else LABELS)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Stack(GPLayer(1, 1), nn.ReLU()), "must end in a layer"),
        (lambda: Stack(nn.Sequential(GPLayer(1, 1)), GPLayer(1, 1)), "left out of the bound"),
        (lambda: Stack(*[GPLayer(1, 1)] * 2), "used twice"),
        (lambda: Stack(GPLayer(1, 1), GlobalGPLayer(1, 1)), "whole Stack"),
        (lambda: Stack(GPLayer(1, 2)), "has 2 output"),
        (lambda: Stack(ConvGPLayer(1, 1)), "add a PatchSum"),
        (lambda: Stack(GPLayer(1, 2), GPLayer(3, 1)).fit(X, STEP), r"shape \(n, 3\)"),
        (lambda: Stack(GPLayer(1, 1), likelihood="bernoulli").fit(X, STEP), "from 0 to 1"),
        (lambda: Stack(GPLayer(1, 1)).fit(X, STEP[1:]), "one target for each"),
        (lambda: Stack(GPLayer(1, 1)).fit(X * np.nan, STEP), "holds NaN"),
        (lambda: Stack(GPLayer(1, 1)).predict(X), "call fit first"),
        (lambda: GlobalGPLayer(1, 1)(torch.ones(3, 1)), "put it in a deep.Stack"),
        (lambda: PatchSum((1, 80, 80), 3), "longer stride"),
        (lambda: PatchSum((8, 8), 3), "channels, height, width"),
    ],
)
def test_a_stack_that_cannot_work_says_why(build, words):
    with pytest.raises(ValueError, match=words):
        build()


def test_a_loop_of_ones_own_reaches_the_bound_of_fit():
    torch.manual_seed(0)
    y = (STEP - 20) / 5
    own, fitted = (Stack(GPLayer(1, 1, inducing_points=8)) for _ in range(2))
    optimiser = torch.optim.Adam(own.parameters(), 0.05)
    for _ in range(200):
        optimiser.zero_grad()
        (-own.elbo(X, y) / len(y)).backward()
        optimiser.step()
        own.natural_step(0.5)
    assert own.evidence(X, y).elbo == pytest.approx(fitted.fit(X, y).evidence_.elbo, abs=3)


def test_global_inducing_points_tighten_a_networks_bound():
    def bound(points):
        torch.manual_seed(0)
        first, last = (BayesianLinear(*s, inducing_points=points) for s in ((1, 20), (20, 1)))
        return Stack(first, nn.ReLU(), last).fit(X, (STEP - 20) / 5, steps=300).evidence_.elbo

    assert bound(15) > bound(None) + 10


def test_idle_outputs_do_not_cost_a_global_model_its_hidden_layer():
    wide = np.column_stack([X, np.random.default_rng(1).uniform(-1, 1, (len(X), 4))])
    brief = {"inducing_points": 15, "steps": 400, "global_inducing": True}
    one, two = (DeepGPRegressor(layers=n, **brief).fit(wide, STEP).evidence_.elbo for n in (1, 2))
    assert two > one + 100


FIT = ["fit", "train.csv", "--target", "y", "--quiet"]
FLAGS = ["--layers", "2", "--steps", "30", "--inducing-points", "10"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, y = table()
    frame.assign(y=y).to_csv("train.csv", index=False)
    frame.assign(y=np.where(y > 1.5, "high", "low")).to_csv("classes.csv", index=False)


def test_the_command_line_gives_what_python_does(folder, capsys):
    assert run([*FIT, *FLAGS, "--json"]) == 0
    printed, gp = json.loads(capsys.readouterr().out), DeepGPRegressor(**QUICK).fit(*table())
    assert printed["layers"] == 2 and printed["features"] == ["x", "kind", "gappy"]
    assert printed["evidence"]["elbo"] == pytest.approx(gp.evidence_.elbo)
    assert run(["predict", "model.occam", "train.csv", "--output", "out.csv"]) == 0
    expected = *gp.predict(table()[0], return_std=True), *gp.predict_interval(table()[0])
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[:, 4:].T, expected, rtol=1e-5)
    assert run(["predict", "model.occam", "train.csv", "--noise-variance", "1"]) == 2


def test_the_command_line_fits_classes(folder):
    assert run(["fit", "classes.csv", *FIT[2:], *FLAGS, "--global-inducing"]) == 0
    assert run(["predict", "model.occam", "classes.csv", "--output", "out.csv"]) == 0
    out = pd.read_csv("out.csv")
    assert (out.y == out.y_class).mean() > 0.85 and "y_probability_low" in out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--steps 5", "add --layers"),
        ("--layers two", "whole number"),
        ("--layers 2 --kernel se", "has no --kernel"),
        ("--layers 2 --target x", "one target at a time"),
    ],
)
def test_flags_that_do_not_go_together(flags, words, folder, capsys):
    assert run([*FIT, *flags.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("layers", "gaps"), [(1, 0), (2, 0), (2, 40)])
def test_intervals_allow_for_a_missing_input(layers, gaps):
    generator = np.random.default_rng(0)
    inputs = generator.uniform(-1, 1, (500, 2))
    y = inputs.sum(axis=1) + 0.05 * generator.normal(size=500)
    inputs[:gaps, 0] = inputs[400:, 0] = np.nan
    gp = DeepGPRegressor(layers=layers, inducing_points=10, steps=120).fit(inputs[:300], y[:300])
    low, high = gp.predict_interval(inputs[300:])
    assert np.mean(((low < y[300:]) & (y[300:] < high))[100:]) > 0.88
    assert np.mean((high - low)[:100]) < 0.7 * np.mean((high - low)[100:])
    np.testing.assert_allclose(gp.predict_interval(inputs[300:400])[0], low[:100], atol=1e-8)


def test_a_missing_input_leaves_the_class_in_doubt():
    inputs = np.random.default_rng(0).uniform(-1, 1, (200, 1))
    gp = DeepGPClassifier(layers=1, inducing_points=10, steps=100).fit(inputs, inputs[:, 0] > 0.5)
    at_median, missing = gp.predict_proba([[0.0], [np.nan]])[:, 1]
    assert at_median < 0.05
    assert missing == pytest.approx(0.25, abs=0.08)


@pytest.mark.parametrize(
    ("last_third", "levelled"),
    [([1.0] * 50, True), ([1.5] * 49 + [-99], False), ([0.5] * 50, False), ([1.05] * 50, False)],
    ids=["flat", "a gain behind a wild step", "a setback", "a small gain"],
)
def test_only_a_plateau_ends_training(last_third, levelled):
    x, given = torch.zeros(1, 1), {"steps": None, "tolerance": 0.02, "seed": 0, "budget": None}
    training = StackTraining(Stack(GPLayer(1, 1, inducing_points=2)), x, x[0], **given)
    training._values = [0.0] * 50 + [1.0] * 50 + last_third
    assert training._has_levelled() == levelled


def test_a_stack_refuses_single_precision():
    with pytest.raises(ValueError, match="float64"):
        Stack(GPLayer(1, 1, inducing_points=5)).float().fit(X, STEP)


def test_a_softmax_bounds_error_is_its_spread_between_seeds(monkeypatch):
    monkeypatch.setattr(bound, "_HELD", 100)  # many chunks, whose errors must not go together
    inputs, labels = np.zeros((60, 1)), np.arange(60) % 3
    stack = Stack(GPLayer(1, 3, inducing_points=4), likelihood="softmax")
    stack.elbo(inputs, labels)
    found = [stack.evidence(inputs, labels, random_state=1000 * seed) for seed in range(40)]
    assert 0.7 < np.std([each.elbo for each in found]) / found[0].elbo_stderr < 1.4


def test_images_that_differ_by_a_shift_alone_start_with_a_sane_prior():
    images = np.zeros((40, 9, 9))
    images[np.arange(40), 3 + np.arange(40) % 3, 3 + np.arange(40) % 2] = 1
    gp = ConvGPClassifier(kernel="equal", patch_size=3, inducing_points=10, steps=1)
    last = gp.fit(images, np.arange(40) % 2).model_.stack.layers[-1]
    assert last.log_amplitudes.exp() < 1000  # scaled to their differences, it would be 1e7


def test_a_loop_of_ones_own_has_no_dropout_and_is_told_of_the_natural_step():
    stack = Stack(nn.Dropout(0.9), GPLayer(1, 1, inducing_points=5))
    with pytest.warns(UserWarning, match="call natural_step"):
        found = {stack.elbo(X, STEP).item() for _ in range(21)}
    assert len(found) == 1
    assert stack.training


def test_a_layer_refuses_a_kernel_of_other_inputs():
    with pytest.raises(ValueError, match="lengthscale"):
        GPLayer(2, 1, kernel=kernels.SquaredExponential(lengthscale=[1, 1, 1]))


def test_a_new_category_may_be_like_any_of_the_known_ones():
    kinds = np.resize([*"abcd"], 80)
    targets = np.resize([-3.0, -1.0, 1.0, 3.0], 80) + 0.1 * np.random.default_rng(0).normal(size=80)
    gp = DeepGPRegressor(steps=150, inducing_points=8).fit(pd.DataFrame({"kind": kinds}), targets)
    known, new = gp.predict(pd.DataFrame({"kind": ["a", "new"]}), return_std=True)[1]
    assert new == pytest.approx(targets.std(), rel=0.2) and known < new / 3
