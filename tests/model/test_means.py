"""The prior mean, with every method and likelihood, against dense algebra."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from custom_likelihoods import OwnNormal
from oracles import assert_brackets, dense_evidence, wavy, with_policy
from processes import SMALL_MEMORY
from scipy.stats import multivariate_normal

from occamgp import GPRegressor, load
from occamgp.cli import run
from occamgp.inference.methods import METHODS
from occamgp.model import means
from occamgp.model.means import Mean

generator = np.random.default_rng(0)
X, NEW = generator.uniform(0, 4, (70, 2)), np.array([[1.0, 2.0], [3.0, 0.5], [9.0, -20.0]])
WIGGLE = np.sin(3 * X[:, 0]) + 0.1 * generator.normal(size=70)


def plane(x):
    return 5 + 2 * x[:, 0] - 3 * x[:, 1]


y = plane(X) + WIGGLE


def with_basis(gp, inputs, targets, noise):
    """Rasmussen and Williams (2006), equations 2.41 and 2.43, with the documented prior."""
    H, new = (np.c_[np.ones(len(each)), each - inputs.mean(0)].T for each in (inputs, NEW))
    B = np.diag((2.5 * targets.std() / np.append(1, inputs.std(0))) ** 2)
    K, cross, centred = (
        gp.kernel_(inputs) + noise * np.eye(len(inputs)),
        gp.kernel_(inputs, NEW),
        targets - gp.mean_,
    )
    spread = np.linalg.inv(np.linalg.inv(B) + H @ np.linalg.solve(K, H.T))
    beta, R = spread @ H @ np.linalg.solve(K, centred), new - H @ np.linalg.solve(K, cross)
    mean = gp.mean_ + cross.T @ np.linalg.solve(K, centred) + R.T @ beta
    joint = gp.kernel_(NEW) - cross.T @ np.linalg.solve(K, cross) + R.T @ spread @ R
    return multivariate_normal(cov=K + H.T @ B @ H).logpdf(centred), mean, joint, beta[1:]


@pytest.mark.parametrize("method", [name for name in METHODS if name != "state_space"])
def test_a_linear_means_coefficients_are_integrated_out(method, tmp_path):
    gp = GPRegressor(average=False, mean="linear", kernel="se", method=method, tolerance=0.001).fit(
        X, y
    )
    truth, mean, joint, slopes = with_basis(gp, X, y, gp.noise_variance_)
    assert_brackets(gp.evidence_, truth)
    assert gp.evidence_.lower > truth - 2
    found = gp.predict(NEW, return_cov=True, latent=True)
    close = 1e-6 if method == "exact" else 0.25
    assert np.abs((found[0] - mean) / np.sqrt(joint.diagonal())).max() < close
    np.testing.assert_allclose(found[1].diagonal(), joint.diagonal(), rtol=close)
    np.testing.assert_allclose(list(gp.model_.facts()["slopes"].values()), slopes, atol=close / 5)
    gp.save(tmp_path / "m")
    np.testing.assert_equal(load(tmp_path / "m").predict(NEW, return_cov=True, latent=True), found)


def test_far_away_a_linear_mean_follows_the_trend_and_grows_less_sure():
    gp = GPRegressor(mean="linear").fit(X, y)
    far = np.array([[10.0, -10.0], [100.0, -100.0], [1000.0, -1000.0]])
    mean, std = gp.predict(far, return_std=True)
    assert (np.abs(mean - plane(far)) < 3 * std).all() and std[2] > 8 * std[1] > 16 * std[0]
    assert "slopes" in gp.summary(details=True) and "linear mean" in gp.report()
    draws = gp.sample_functions(400)(far)
    np.testing.assert_allclose(draws.std(axis=1), std, rtol=0.25)


def test_a_linear_mean_does_not_depend_on_units_or_origins():
    one = GPRegressor(mean="linear", kernel="se").fit(X, y)
    other = GPRegressor(mean="linear", kernel="se").fit(X * [1e6, 1e-5] + [1.7e9, -3], 1e3 * y + 7)
    mean, std = other.predict(NEW * [1e6, 1e-5] + [1.7e9, -3], return_std=True)
    np.testing.assert_allclose(
        [(mean - 7) / 1e3, std / 1e3], one.predict(NEW, return_std=True), 1e-3
    )


def test_only_numbers_that_vary_get_slopes():
    frame = pd.DataFrame({"kind": ["a", "b"] * 35, "one": 1.0, "u": X[:, 0], "v": X[:, 1]})
    frame.loc[::7, "v"] = np.nan
    slopes = GPRegressor(mean="linear").fit(frame, y).model_.facts()["slopes"]
    assert list(slopes) == ["u", "v", "v is missing"]
    assert GPRegressor(mean="linear").fit(frame[["kind"]], y).model_.facts()["slopes"] == {}


@pytest.mark.parametrize("method", [name for name in METHODS if name != "state_space"])
def test_a_function_is_the_same_as_a_zero_mean_for_what_it_leaves(method):
    gp = GPRegressor(mean=plane, kernel="se", method=method).fit(X, y)
    rest = GPRegressor(mean="zero", kernel="se", method=method).fit(X, y - plane(X))
    mean, std = rest.predict(NEW, return_std=True)
    np.testing.assert_allclose(gp.predict(NEW, return_std=True), [mean + plane(NEW), std], 1e-9)
    assert gp.predict(NEW[:1]) == pytest.approx(gp.predict(NEW)[0])
    assert (rest.mean_, gp.mean_) == (0.0, plane)
    assert_brackets(gp.evidence_, dense_evidence(gp.kernel_(X), WIGGLE, gp.noise_variance_))


@pytest.mark.parametrize("likelihood", ["poisson", "student_t", OwnNormal(0.2)], ids=str)
@pytest.mark.parametrize(
    "mean", ["zero", "linear", lambda x: plane(x) / 5], ids=["zero", "linear", "own"]
)
def test_other_likelihoods_have_the_mean_too(mean, likelihood, tmp_path):
    f, counts = plane(X) / 5 + 0.3 * WIGGLE, likelihood == "poisson"
    targets = np.random.default_rng(1).poisson(np.exp(f)) if counts else f
    gp = GPRegressor(mean=mean, likelihood=likelihood, kernel="se").fit(X[:60], targets[:60])
    gp.update(X[60:], targets[60:])
    far = np.array([[1e4, 1e4 * 2 / 3]] if mean != "linear" else [[8.0, 2.0]])
    found = gp.predict_quantiles(far, 0.5, latent=True)
    expected = 0.0 if mean == "zero" else plane(far) / 5
    assert (np.log(found) if counts else found) == pytest.approx(
        expected, abs=1 if mean == "linear" else 0.05
    )
    assert np.corrcoef(gp.leave_one_out().mean, targets)[0, 1] > (0.7 if counts else 0.95)
    gp.save(tmp_path / "m")
    again = load(tmp_path / "m", mean=mean, likelihood=likelihood)
    np.testing.assert_equal(again.predict(NEW), gp.predict(NEW))


def linear_module():
    return torch.nn.Linear(2, 1)


@pytest.mark.parametrize(
    "mean",
    ["linear", lambda x: np.sin(x[:, 1]) + plane(x), linear_module()],
    ids=["linear", "function", "module"],
)
def test_all_that_follows_a_fit_has_the_mean(mean):
    gp = GPRegressor(average=False, mean=mean, kernel="se").fit(X[:60], y[:60])
    step = np.array([0.0, 1e-5])
    slopes = (gp.predict(NEW + step) - gp.predict(NEW - step)) / 2e-5
    np.testing.assert_allclose(gp.predict_gradient(NEW)[:, 1], slopes, rtol=1e-5)
    np.testing.assert_allclose(gp.predict_certified(NEW).mean, gp.predict(NEW), atol=1e-2)
    before, evidence = gp.predict(X[60:61], return_std=True), gp.evidence_.estimate
    assert gp.evidence_chain().log_density.sum() == pytest.approx(evidence)
    left_out = gp.update(X[60:61], y[60:61]).leave_one_out()
    np.testing.assert_allclose([left_out.mean[-1:], left_out.std[-1:]], before, rtol=1e-6)
    assert gp.evidence_.estimate - evidence == pytest.approx(left_out.log_density[-1])
    assert gp.update(X[61:], y[61:], refit=True).score(X, y) > 0.99
    assert gp.hyperparameters()["name"].to_list().count("variance") == 2


def test_a_modules_copy_is_trained_and_saved(tmp_path):
    module = linear_module()
    given = module.weight.detach().clone()
    gp = GPRegressor(mean=module, kernel="se").fit(X, y)
    least_squares = np.linalg.lstsq(np.c_[X, np.ones(70)], y)[0]
    np.testing.assert_allclose(gp.mean_.weight[0], least_squares[:2], rtol=1e-4)
    assert module.weight.equal(given) and module.weight.requires_grad
    gp.save(tmp_path / "m")
    np.testing.assert_equal(
        load(tmp_path / "m", mean=linear_module()).predict(NEW), gp.predict(NEW)
    )
    for other, words in (
        (None, "own mean"),
        (plane, "differs"),
        (torch.nn.Linear(3, 1), "differs"),
    ):
        with pytest.raises(ValueError, match=words):
            load(tmp_path / "m", mean=other)


@pytest.mark.parametrize("mean", ["linear", plane])
def test_a_streamed_table_has_the_mean(mean, tmp_path):
    inputs, targets = wavy(1500, 2)
    np.save(tmp_path / "X.npy", inputs)
    gp = with_policy(GPRegressor(mean=mean, kernel="se", memory_limit="1GB"), SMALL_MEMORY)
    gp.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), targets + plane(inputs))
    assert "streamed" in gp.summary(details=True)
    assert np.std(gp.predict(inputs) - targets - plane(inputs)) < 0.11
    assert gp.predict([[0.0, 200.0]]) == pytest.approx(-595, rel=0.15)


def test_a_checkpoint_is_of_one_mean(tmp_path):
    GPRegressor(mean=plane, kernel="se").fit(X, y, checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="other rows, options"):
        GPRegressor(mean=lambda x: -plane(x), kernel="se").fit(X, y, checkpoint=tmp_path / "c")


def test_the_command_line_has_the_named_means(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "y": y, "c": y > 3}).to_csv("t.csv", index=False)
    fit = ["fit", "t.csv", "--mean", "linear", "--json", "--target"]
    assert run([*fit, "y", "--ignore", "c"]) == 0
    assert json.loads(capsys.readouterr().out)["slopes"]["v"] == pytest.approx(-3, abs=0.1)
    assert load("model.occam").mean == "linear"
    for more in (["c"], ["y", "--layers", "2"]):
        assert run([*fit, *more]) == 2
        assert "--mean" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mean": "liner"}, "Did you mean 'linear'"),
        ({"mean": 3.0}, "lambda X: level"),
        ({"mean": lambda x: x}, "one number for each row"),
        ({"mean": lambda x: None}, "gave a NoneType"),
        ({"mean": lambda x: x["a"]}, "given a NumPy array of the shape"),
        ({"mean": lambda x: x[:, 0] - x[:, 0].mean()}, "nothing but that row"),
        ({"mean": lambda x: np.where(x[:, 0] > 3, np.nan, 0)}, "not finite at the inputs"),
        ({"mean": "zero", "warp": True}, "changes the target's units"),
        (
            {"mean": torch.nn.Sequential(torch.nn.Linear(2, 9), torch.nn.Linear(9, 1))},
            "fit their noise",
        ),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        GPRegressor(**options).fit(X, y)


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson", "student_t"])
def test_a_module_is_trained_whatever_its_inputs_scale(likelihood):
    years = 2000 + 5 * X[:, :1]
    f = 1 + 0.1 * (years[:, 0] - 2000)
    targets = (
        np.random.default_rng(0).poisson(np.exp(f)) if likelihood == "poisson" else f + WIGGLE / 9
    )
    gp = GPRegressor(mean=torch.nn.Linear(1, 1), likelihood=likelihood, kernel="se")
    assert float(gp.fit(years, targets).mean_.weight) == pytest.approx(0.1, abs=0.03)


def test_a_mean_that_explains_everything_is_no_worry():
    targets = plane(X) + 0.1 * np.random.default_rng(1).normal(size=len(X))
    assert "say nothing" not in GPRegressor(mean=plane).fit(X, targets).summary(details=True)


def test_a_further_built_in_mean_needs_only_offsets_and_a_record(monkeypatch, tmp_path):
    class Sloping(Mean):
        def offsets(self, inputs):
            return 2 * inputs[:, 0]

    monkeypatch.setitem(means.BY_NAME, "sloping", Sloping)
    gp = GPRegressor(mean="sloping", kernel="se", average=False).fit(X, WIGGLE + 2 * X[:, 0])
    assert gp.predict_gradient([[500.0, 0.0]])[0, 0] == pytest.approx(2)
    with pytest.raises(TypeError, match="Sloping"):
        gp.save(tmp_path / "m")
