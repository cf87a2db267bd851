"""Leave-one-out and chain scores, the conditional evidence, and the hyperparameters' error bars."""

import numpy as np
import pytest
from oracles import METHODS, assert_brackets, covariance, dense_evidence, wavy, with_policy
from scipy.stats import norm

from occamgp import GPRegressor, checks, compare, kernels
from occamgp.algebra import chain
from occamgp.fitted.training_rows import training_rows

X, y = wavy(90, 2)
X[70:80], X[85] = X[:10], X[0]  # repeated inputs, with targets of their own
NOISE = np.linspace(0.01, 0.3, 90)
y = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + np.sqrt(NOISE) * wavy(90, seed=1)[0][:, 0]


@pytest.fixture(scope="module", params=METHODS)
def gp(request):
    return GPRegressor(average=False, kernel="matern32", method=request.param).fit(
        X, y, noise_variance=NOISE
    )


def predicted_from(gp, others):
    """Each row's mean and std, by one dense solve for each."""
    K, found = gp.kernel_(X) + np.diag(NOISE), []
    for row in range(len(y)):
        given = others(row)
        gain = np.linalg.solve(K[np.ix_(given, given)], K[given, row])
        variance = K[row, row] - gain @ K[given, row]
        found.append((gp.mean_ + gain @ (y[given] - gp.mean_), np.sqrt(variance)))
    return np.transpose(found)


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize(
    ("score", "others"),
    [("leave_one_out", lambda row: np.delete(np.arange(90), row)), ("evidence_chain", np.arange)],
)
def test_row_scores(gp, score, others, dense):
    """With so few rows, a row's nearest others are all of them."""
    if not dense:
        gp = with_policy(gp, infer_exactly_up_to=0)
    found, (mean, std) = getattr(gp, score)(), predicted_from(gp, others)
    assert found.exact == (dense or gp.method == "exact")
    np.testing.assert_allclose([found.mean, found.std], [mean, std], atol=1e-8)
    np.testing.assert_allclose(found.residual, (y - mean) / std, atol=1e-7)
    np.testing.assert_allclose(found.log_density, norm.logpdf(y, mean, std), atol=1e-7)


def test_the_chain_is_the_same_in_small_blocks(gp):
    (rows,) = training_rows(gp.model_, gp.policy)
    found = chain.exactly(rows.model, *rows.unmerged(), block=16)
    mean, std = predicted_from(gp, np.arange)
    np.testing.assert_allclose(
        [found.residuals, found.deviations], [(y - mean) / std, std], 0, 1e-7
    )


def test_the_conditional_evidence_is_the_chains_tail(gp):
    terms = gp.evidence_chain().log_density
    assert_brackets(gp.evidence_, terms.sum())
    found = gp.conditional_evidence(30, shuffles=0)
    assert_brackets(found, terms[30:].sum())
    assert found.rows == 60
    assert found.estimate == pytest.approx(terms[30:].sum(), abs=3 * found.stderr + 1e-8)


def test_conditional_evidences_compare_only_given_the_same_rows():
    models = [GPRegressor(kernel=name).fit(X, y) for name in ("se", "matern12")]
    gp, generator, expected = models[0], np.random.default_rng(checks.seed_from(0)), 0.0
    for first in (generator.permutation(90)[:45] for _ in range(5)):
        expected += (
            dense_evidence(gp.kernel_(X[first]), y[first] - gp.mean_, gp.noise_variance_) / 5
        )
    found = [each.conditional_evidence() for each in models]
    assert found[0].estimate == pytest.approx(gp.evidence_.estimate - expected)
    assert compare(found).verdicts == ("proven",)
    with pytest.raises(ValueError, match="different targets"):
        compare([found[0], models[1].conditional_evidence(random_state=1)])
    for given in (0, 90, 1.5, "half"):
        with pytest.raises(ValueError, match="given must"):
            gp.conditional_evidence(given)


@pytest.mark.filterwarnings("ignore:Target")
def test_scores_keep_each_rows_place():
    both = np.column_stack([y, np.where(np.arange(90) == 7, np.nan, y)])
    found = GPRegressor(kernel="se").fit(X, both).leave_one_out()
    assert np.argwhere(np.isnan(found.log_density)).tolist() == [[7, 1]]


def laplace_oracle(evidence, values, step=1e-3):
    """Standard deviations of the logarithms, from second differences of a dense evidence."""
    steps = step * np.eye(len(values))
    hessian = [
        [
            sum(i * j * evidence(values * np.exp(i * a + j * b)) for i in (1, -1) for j in (1, -1))
            for a in steps
        ]
        for b in steps
    ]
    return np.sqrt(np.linalg.inv(-np.array(hessian) / (4 * step**2)).diagonal())


@pytest.mark.parametrize("hessian", [True, False])
@pytest.mark.parametrize("method", ["exact", "cglb", "neighbours"])
def test_error_bars(method, hessian):
    inputs = wavy(250, 2)[0]
    prior = covariance("matern32", inputs, inputs, np.array([0.5, 1.0]), 1.0) + 0.02 * np.eye(250)
    targets = np.linalg.cholesky(prior) @ wavy(250, seed=1)[0][:, 0]
    gp = GPRegressor(kernel="matern32", method=method).fit(inputs, targets)
    gp = gp if hessian else with_policy(gp, hessian_work=0, infer_exactly_up_to=0)
    found = gp.hyperparameters(level=0.9)
    values = np.array([*gp.kernel_.lengthscale, gp.kernel_.variance, gp.noise_variance_])
    assert found["name"].to_list() == ["lengthscale", "lengthscale", "variance", "variance"]
    assert found["input"].to_list() == ["x0", "x1", None, None]
    np.testing.assert_allclose(found["value"], values)

    def evidence(v):
        K = covariance("matern32", inputs, inputs, v[:2], v[2])
        return dense_evidence(K, targets - gp.mean_, v[3])

    expected, close = laplace_oracle(evidence, values), 0.02 if hessian else 0.15
    np.testing.assert_allclose(found["stderr"] / values, expected, rtol=close)
    np.testing.assert_allclose(np.log(found["upper"] / values), 1.645 * expected, rtol=close)


@pytest.mark.parametrize("hessian", [True, False])
def test_error_bars_of_a_period_and_of_a_kernel_in_torch(hessian):
    t = np.linspace(0, 100, 150)[:, None]
    targets = np.exp(np.sin(2 * np.pi * t[:, 0] / 7)) + 0.1 * wavy(150)[0][:, 0]
    flat = kernels.RationalQuadratic(lengthscale=1e9, fixed=["lengthscale", "alpha", "variance"])
    gp = GPRegressor(kernel=kernels.Periodic() * flat).fit(t, targets)
    found = (gp if hessian else with_policy(gp, hessian_work=0)).hyperparameters()

    def evidence(v):
        K = kernels.Periodic(period=v[0], lengthscale=v[1], variance=v[2])(t)
        return dense_evidence(K, targets - gp.mean_, v[3])

    expected = laplace_oracle(evidence, found["value"].to_numpy(), 1e-4)
    assert found["stderr"][0] / found["value"][0] == pytest.approx(
        expected[0], rel=0.02 if hessian else 0.3
    )
    assert found["lower"][0] < 7 < found["upper"][0] < 7.02


def test_error_bars_say_what_the_data_leave_open():
    inputs = wavy(60, 2)[0]
    found = (
        GPRegressor(average=False, kernel="se").fit(inputs, np.sin(inputs[:, 0])).hyperparameters()
    )
    assert found["note"][0] == ""
    assert found["note"][1] in ("at its limit", "barely determined")
    assert found["note"][-1] == "at its limit"
    assert np.isnan(found["upper"][-1])
