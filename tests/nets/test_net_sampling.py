"""Priors against SciPy, and the samplers against closed forms and quadrature."""

import warnings

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from occamgp import nets
from occamgp.nets.layers import layers_of
from occamgp.nets.priors import densities
from occamgp.nets.samples import _notice

generator = torch.Generator().manual_seed(0)
X = (
    torch.randn(40, 2, generator=generator, dtype=torch.float64)
    @ torch.tensor([[1, 0.6], [0, 1]]).double()
)
Y = X @ torch.tensor([1.0, -0.5]).double() + 0.3 + 0.5 * torch.randn(40, generator=generator)
LABELS = (Y > 0.3).long()
BRIEF = {"cycles": 2, "epochs": 150, "momentum": 0.8}


def line():
    torch.manual_seed(0)
    return nn.Linear(2, 1).double()


def exact(temperature, std=0.5, noise=0.25):
    design = np.c_[X, np.ones(len(X))]
    covariance = np.linalg.inv(design.T @ design / noise + np.eye(3) / std**2)
    return covariance @ design.T @ Y.numpy() / noise, temperature * covariance


@pytest.mark.parametrize(
    ("method", "temperature", "size", "precondition"),
    [
        ("ggmc", 1.0, 40, False),
        ("sghmc", 0.1, 40, True),
        ("ggmc", 0.1, 16, True),
        ("sghmc", 2.0, 16, True),
    ],
)
def test_a_linear_model_gets_its_tempered_posterior(method, temperature, size, precondition):
    loader, model = DataLoader(TensorDataset(X, Y), size, shuffle=True), line()
    state, before = torch.get_rng_state(), model.weight.clone()
    options = {"method": method, "temperature": temperature, "precondition": precondition}
    options |= {"chains": 1000, "cycles": 2, "draws": 2, "momentum": 0.9, "epochs": 10 * size}
    found = nets.sample_posterior(
        model, loader, prior=nets.Prior(std=0.5), noise_variance=0.25, **options
    )
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(model.weight, before)
    mean, covariance = exact(temperature)
    drawn = torch.cat([found.weights_["weight"][:, :, 0], found.weights_["bias"]], 2).view(-1, 3)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (drawn.numpy() - mean).T)
    np.testing.assert_allclose(whitened.mean(axis=1), 0, atol=0.12)
    np.testing.assert_allclose(np.cov(whitened), np.eye(3), atol=0.15)
    np.testing.assert_allclose(found.temperatures_["kinetic"], temperature, rtol=0.1)
    measured, errors = (
        found.temperatures_[c] for c in ("configurational", "configurational_stderr")
    )
    assert (
        abs(measured - temperature) < 4 * errors + 0.1 * temperature
    ).all() and not found.warnings_
    design, (centre, std) = np.c_[X, np.ones(40)], found.predict(X, return_std=True)
    np.testing.assert_allclose(centre, design @ mean, atol=0.03)
    np.testing.assert_allclose(std**2 - 0.25, ((design @ covariance) * design).sum(1), rtol=0.15)


@pytest.mark.parametrize(
    ("kind", "prior"),
    [("laplace", stats.laplace(0, 0.3 / 2**0.5)), ("student_t", stats.t(3, 0, 0.3 / 3**0.5))],
)
def test_heavy_tails_give_the_posterior_of_quadrature(kind, prior):
    x, y, grid = X[:4, :1], Y[:4], np.linspace(-4, 4, 8001)
    logs = prior.logpdf(grid) - ((y.numpy()[:, None] - x.numpy() * grid) ** 2).sum(0) / 2
    shares = np.exp(2 * logs).cumsum() / np.exp(2 * logs).sum()
    options = BRIEF | {"chains": 1500, "draws": 1, "temperature": 0.5, "noise_variance": 1.0}
    model = nn.Linear(1, 1, bias=False).double()
    found = nets.sample_posterior(model, [(x, y)], prior=nets.Prior(kind, std=0.3), **options)
    drawn = found.weights_["weight"].flatten().numpy()
    assert stats.kstest(drawn, lambda w: np.interp(w, grid, shares)).statistic < 0.05


def test_priors_are_scipys_densities_of_one_variance_and_are_set_by_layer():
    model = nn.Sequential(
        nn.Conv2d(4, 1, (2, 3)), nn.Linear(8, 2), nn.Linear(2, 5), nn.Linear(5, 1)
    )
    given = {"0": nets.Prior("correlated", lengthscale=2.0), "1": "laplace"}
    given["2"] = nets.Prior("student_t", std=0.7, degrees_of_freedom=5)
    pixels = np.argwhere(np.ones((2, 3)))
    correlations = np.exp(-np.linalg.norm(pixels[:, None] - pixels, axis=2) / 2)
    laplace, t = stats.laplace(0, 0.5 / 2**0.5), stats.t(5, 0, 0.7 * 0.6**0.5)
    assert (laplace.var(), t.std()) == pytest.approx((2 / 8, 0.7))
    expected = [stats.multivariate_normal(cov=correlations / 12), stats.norm(0, 12**-0.5)]
    expected += [laplace, laplace, t, t, *[stats.norm(0, 0.4**0.5)] * 2]
    ours = densities(given, model, layers_of(model))
    for (_, density), oracle, weights in zip(
        ours, expected, model.double().parameters(), strict=True
    ):
        values = weights.detach().reshape(-1, getattr(oracle, "dim", 1))
        assert float(density(values.view(1, -1))) == pytest.approx(oracle.logpdf(values).sum())


def test_the_diagnostic_tells_which_prior_drew_the_weights():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(30, 30, 3) for _ in range(4)), nn.Linear(9, 9), nn.Linear(2, 1)
    )
    pixels = np.argwhere(np.ones((3, 3)))
    correlations = np.exp(-np.linalg.norm(pixels[:, None] - pixels, axis=2) / 1.5)
    drawn = [
        each.rvs(size=8100, random_state=0) for each in (stats.norm, stats.laplace, stats.t(4))
    ]
    drawn.append(stats.multivariate_normal(cov=correlations).rvs(900, random_state=0))
    for layer, values in zip(model, drawn, strict=False):
        layer.weight.data = 0.1 * torch.tensor(values).view_as(layer.weight)
    found = nets.diagnose_weights(model)
    assert found["resembles"].to_list() == [
        "gaussian",
        "laplace",
        "student_t",
        "correlated",
        "gaussian",
    ]
    np.testing.assert_allclose(found["std"][:4], [0.1, 0.141, 0.141, 0.1], rtol=0.05)
    np.testing.assert_allclose(
        [found["degrees_of_freedom"][2], found["lengthscale"][3]], [4, 1.5], rtol=0.12
    )
    assert found["correlated"][4] is None


def test_each_thermometer_warns_when_the_sampler_is_off():
    given = {"noise_variance": 0.25, "chains": 50, "cycles": 2, "temperature": 1e-4}
    noisy = DataLoader(TensorDataset(X, Y), 4, shuffle=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hot = nets.sample_posterior(line(), noisy, learning_rate=0.01, epochs=10, **given)
        far = nn.Linear(2, 1).double().requires_grad_(False).apply(lambda m: m.weight.fill_(5))
        stuck = nets.sample_posterior(
            far.requires_grad_(), [(X, Y)], learning_rate=1e-14, epochs=20, **given
        )
    assert "kinetic temperature is off" in hot.summary()
    assert [each[:19] for each in stuck.warnings_] == ["The configurational"]
    assert [str(each.message) for each in caught] == hot.warnings_ + stuck.warnings_
    with pytest.raises(ValueError, match="diverged"):
        nets.sample_posterior(line(), noisy, learning_rate=50.0, **given)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm, self.head = (
            nn.GRU(1, 6, batch_first=True),
            nn.BatchNorm1d(6),
            nn.Linear(6, 2),
        )
        self.unused, self.frozen = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2), False)

    def forward(self, x):
        return self.head(self.norm(self.cell(x[..., None])[0][:, -1])) * self.frozen


@pytest.mark.filterwarnings("ignore:The configurational")
def test_any_module_will_do_and_a_seed_repeats_it():
    torch.manual_seed(0)
    model = Recurrent()
    # Under the usual prior, so few rows leave this network's mode at zero.
    options = BRIEF | {"epochs": 80, "prior": nets.Prior(std=2.0), "temperature": 0.1}
    found = nets.sample_posterior(model, [(X, LABELS)], **options)
    assert (found.predict(X) == LABELS).float().mean() > 0.8 and model.training
    assert found.weights_["unused"].shape == (2, 4) and "frozen" not in found.weights_
    model.eval()
    each = [
        torch.func.functional_call(
            model, {k: v[c, d] for k, v in found.weights_.items()}, X.float()
        )
        for c in range(2)
        for d in range(4)
    ]
    torch.testing.assert_close(found.predict_proba(X), torch.stack(each).softmax(2).mean(0))
    with warnings.catch_warnings(action="ignore"):
        runs = [
            nets.sample_posterior(model, [(X, LABELS)], cycles=2, epochs=4, random_state=s)
            for s in (1, 1, 2)
        ]
    first, again, other = (run.weights_["unused"] for run in runs)
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_sweeps_scores_are_those_of_the_exact_predictions():
    priors, options = (
        {"a $ wide": nets.Prior(std=0.5), "narrow": nets.Prior(std=0.05)},
        BRIEF | {"chains": 300},
    )
    given = {"temperatures": [8, 0.1], "priors": priors, "noise_variance": 0.25}
    sweep = nets.sweep_temperatures(line(), [(X, Y)], [(2 * X, 2 * Y)], **given, **options)
    design, y = np.c_[2 * X, np.ones(40)], 2 * Y.numpy()
    assert sweep.table["temperature"].to_list() == [0.1, 8, 0.1, 8]
    for row in sweep.table.to_dicts():
        mean, covariance = exact(row["temperature"], priors[row["prior"]].std)
        predictive = stats.norm(
            design @ mean, (((design @ covariance) * design).sum(1) + 0.25) ** 0.5
        )
        levels = np.linspace(0.005, 0.995, 100)
        inside = (abs(2 * predictive.cdf(y) - 1) < levels[:, None]).mean(axis=1)
        assert row["error"] == pytest.approx(np.mean((design @ mean - y) ** 2) ** 0.5, rel=0.03)
        assert row["calibration"] == pytest.approx(abs(inside - levels).mean(), abs=0.02)
        if row["prior"] != "narrow":  # whose errors lie beyond any draw
            assert row["nll"] == pytest.approx(-predictive.logpdf(y).mean(), rel=0.05)
    assert [ax.get_ylabel() for ax in sweep.figure.axes][1] == "test RMSE"


def test_a_sweep_of_classes_scores_the_draws_of_one_run(tmp_path):
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)), [(X, LABELS)]
    sweep = nets.sweep_temperatures(
        model, data, data, temperatures=[0.5], priors=["laplace"], **BRIEF
    )
    found = nets.sample_posterior(
        model, data, temperature=0.5, prior="laplace", **BRIEF
    ).predict_proba(X)
    (said, guess), row = found.max(dim=1), sweep.table.row(0, named=True)
    bins = [(10 * said).floor() == number for number in range(10)]
    gaps = sum(abs((guess == LABELS)[b].sum() - said[b].sum()) for b in bins) / 40
    expected = -found[range(40), LABELS].log().mean(), (guess != LABELS).float().mean(), gaps
    np.testing.assert_allclose([row["nll"], row["error"], row["calibration"]], expected, atol=1e-5)
    sweep.figure.savefig(tmp_path / "sweep.png")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"noise_variance": None}, "Regression needs noise_variance"),
        ({"temperature": 0}, "temperature must be"),
        ({"prior": "student"}, "Did you mean 'student_t'"),
        ({"prior": "correlated"}, "needs a convolution"),
        ({"prior": {"fc": "laplace"}}, "Unknown layer 'fc'"),
        ({"method": "hmc"}, "Unknown method"),
        ({"cycles": 1}, "from 2 up"),
        ({"epochs": 2}, "too few for 4 draws"),
        ({"momentum": 1.0}, "between 0 and 1"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        nets.sample_posterior(line(), [(X, Y)], **{"noise_variance": 1.0} | options)


def test_a_sweep_checks_everything_before_it_samples():
    def sweep(test=((X, Y),), **options):
        nets.sweep_temperatures(line(), [(X, Y)], test, noise_variance=1.0, epochs=10**7, **options)

    with pytest.raises(ValueError, match="fails on inputs"):
        sweep([(X[:, :1], Y)])
    with pytest.raises(ValueError, match="needs a convolution"):
        sweep(priors=["gaussian", "correlated"])
    with pytest.raises(ValueError, match="Did you mean 'chains'"):
        sweep(chain=3)
    with pytest.raises(ValueError, match="these are layers"):
        sweep(priors={"": "laplace"})
    with pytest.raises(ValueError, match="for the kind 'student_t'"):
        nets.Prior("gaussian", degrees_of_freedom=5)


@pytest.mark.parametrize("kind", ["kinetic", "configurational"])
def test_one_hot_chain_cannot_hide_in_the_spread_that_it_causes(kind):
    least, names = np.full(3, 0.05), list("abc")
    for seed in range(50):
        each = 1 + 0.07 * np.random.default_rng(seed).normal(size=(6, 2, 3))
        assert not _notice(kind, each, least, names, 1.0)
        each[:, 1, 2] *= 100
        assert "for c in one chain" in _notice(kind, each, least, names, 1.0)
