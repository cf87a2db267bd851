"""Fields with several scales, a direction, or a place on the globe."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from oracles import assert_gradient, dense_posterior, model_of, with_policy
from sklearn.metrics.pairwise import haversine_distances

from occamgp import GPRegressor, kernels, load, plots
from occamgp.algebra import exact, leave_one_out, vecchia
from occamgp.cli import run
from occamgp.errors import InputError
from occamgp.kernels.base import terms_of
from occamgp.kernels.geometry import Geometry
from occamgp.kernels.sphere import Sphere


def drawn(K, seed=0, noise=0.05):
    generator = np.random.default_rng(seed)
    f = np.linalg.cholesky(K + 1e-8 * np.eye(len(K))) @ generator.normal(size=len(K))
    return f, f + noise * generator.normal(size=len(K))


def rmse(a, b):
    return np.sqrt(np.mean((np.asarray(a) - b) ** 2))


@pytest.mark.parametrize("rows", [300, 1200])
def test_a_gap_is_filled_from_the_long_scale(rows):
    X = np.random.default_rng(1).random((rows, 2))
    short = kernels.Matern52(lengthscale=1.3 / rows**0.5, variance=0.3)
    truth = short + kernels.Matern52(lengthscale=0.5, variance=4.0)
    f, y = drawn(truth(X), noise=0.02)
    gap = np.abs(X - [0.3, 0.6]).max(axis=1) < 0.17
    gp = GPRegressor().fit(X[~gap], y[~gap])
    weights = np.linalg.solve(truth(X[~gap]) + 4e-4 * np.eye(np.sum(~gap)), y[~gap])
    assert len(terms_of(gp.kernel_)) > 1 or rows < 1000  # too few to tell the scales apart
    assert rmse(gp.predict(X[gap]), f[gap]) < 1.15 * rmse(truth(X[gap], X[~gap]) @ weights, f[gap])


@pytest.mark.parametrize(("rows", "angle"), [(200, 45), (600, -25)])
def test_anisotropy_is_found_at_any_angle(rows, angle, tmp_path):
    X, turn = np.random.default_rng(2).random((rows + 300, 2)), np.radians(angle)
    turned = X @ np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    K = kernels.Matern32(lengthscale=[0.8, 0.1])(turned)
    f, y = drawn(K)
    gp = GPRegressor().fit(X[:rows], y[:rows])
    best = K[rows:, :rows] @ np.linalg.solve(K[:rows, :rows] + 0.0025 * np.eye(rows), y[:rows])
    assert rmse(gp.predict(X[rows:]), f[rows:]) < 1.1 * rmse(best, f[rows:])
    found = float(gp.summary(details=True).split(" degrees from x0")[0].split()[-1])
    assert found == pytest.approx(angle, abs=4)
    gp.save(tmp_path / "m")
    np.testing.assert_array_equal(load(tmp_path / "m").predict(X[rows:]), gp.predict(X[rows:]))
    draws = gp.sample_functions(300)(X[rows : rows + 20])
    spread = gp.predict(X[rows : rows + 20], return_std=True, latent=True)[1]
    assert np.mean(draws.std(axis=1) / spread) == pytest.approx(1, abs=0.15)
    assert "skew" in gp.hyperparameters()["name"].to_list()


def shaped(kind, lengthscale, geometry, slope):
    kernel = kind(lengthscale=lengthscale, variance=0.7)
    kernel.geometry = geometry
    if slope:
        kernel.tilt((0, 1))
        kernel.log_skew.data.fill_(slope)
    return kernel


@pytest.mark.parametrize("terms", [1, 2, 3])
@pytest.mark.parametrize(
    ("geometry", "slope"),
    [
        (Geometry(categorical=(2,)), 0.7),
        (Geometry(sphere=Sphere(0, 1, (20.0, 20.0))), -0.4),
        (Geometry(categorical=(2,), sphere=Sphere(0, 1)), 0.0),
    ],
)
def test_the_compiled_loops_follow_the_geometry(geometry, slope, terms):
    generator = np.random.default_rng(0)
    X = np.column_stack([40 * generator.random((60, 2)), generator.integers(3, size=60)])
    kernel = shaped(kernels.Matern32, [9, 5, 2], geometry, slope)
    for other in [shaped(kernels.Matern12, 20.0, geometry, 2 * slope), kernels.Linear().on(0)][
        : terms - 1
    ]:
        kernel = kernel + other
    model = model_of(X, generator.normal(size=60), kernel, 0.1)
    inputs, points = model.data.inputs.numpy(), model.points
    np.testing.assert_allclose(model.tiles.block(points, points), kernel(inputs), atol=1e-11)
    assert_gradient(exact.objective, model)
    assert_gradient(vecchia.coarse_to_fine(model, 9, 40, strata=2), model)


@pytest.mark.parametrize(("centre", "reach"), [((179, -40), 5), ((0, 88), 2), ((0, 0), 180)])
def test_distances_are_those_on_the_globe(centre, reach):
    X = centre + np.random.default_rng(0).uniform(-1, 1, (50, 2)) * [
        10 * reach if centre[1] > 80 else reach,
        min(reach, 90),
    ]
    kernel = kernels.Matern12(lengthscale=100.0, variance=1.0)
    kernel.geometry = Geometry(sphere=Sphere.around(torch.from_numpy(X), 0, 1))
    arcs = haversine_distances(np.radians(X[:, ::-1]))
    expected = np.degrees(2 * np.sin(arcs / 2) if reach == 180 else arcs)
    np.testing.assert_allclose(-100 * np.log(kernel(X)), expected, rtol=5e-3, atol=1e-5)


def on_the_globe(rows, lons, lats, seed=0):
    generator = np.random.default_rng(seed)
    lon, lat = generator.uniform(*lons, rows), generator.uniform(*lats, rows)
    chords = 2 * np.sin(haversine_distances(np.radians(np.column_stack([lat, lon]))) / 2)
    scaled = 3**0.5 * np.degrees(chords) / (0.4 * np.ptp(lats))
    f, y = drawn((1 + scaled) * np.exp(-scaled), seed)
    return pd.DataFrame({"Latitude": lat, "Longitude": (lon + 180) % 360 - 180}), f, y


@pytest.mark.parametrize(("lons", "lats"), [((170, 190), (-30, -15)), ((-180, 180), (-90, 90))])
def test_the_date_line_is_no_edge(lons, lats):
    X, f, y = on_the_globe(400, lons, lats)
    gp = GPRegressor().fit(X[:200], y[:200])
    same = pd.DataFrame({"Latitude": -20.0, "Longitude": [182.0, -178.0, 542.0]})
    assert np.ptp(gp.predict(same, return_std=True), axis=1).max() < 1e-9
    edge = gp.predict(pd.DataFrame({"Latitude": -20.0, "Longitude": [179.999, -179.999]}))
    assert abs(edge[0] - edge[1]) < 0.01
    flat = GPRegressor().fit(X[:200].to_numpy(), y[:200])
    assert rmse(gp.predict(X[200:]), f[200:]) < rmse(flat.predict(X[200:].to_numpy()), f[200:])
    assert "Globe" in gp.summary(details=True)


def test_columns_that_cannot_be_degrees_stay_flat():
    X, _, y = on_the_globe(40, (0, 10), (0, 10))
    assert "Globe" not in GPRegressor(kernel="se").fit(1000 * X, y).summary(details=True)
    own = GPRegressor(kernel=kernels.Matern32()).fit(X, y)
    assert own.kernel_.geometry == Geometry()


@pytest.mark.parametrize("long_table", [60_000, 300])
def test_a_sum_never_ends_below_one_of_its_terms(long_table):
    X = np.random.default_rng(3).random((500, 2))
    y = drawn(kernels.Matern32(lengthscale=0.05)(X), noise=0.01)[1]

    def evidence(kernel):
        gp = GPRegressor(kernel=kernel, average=False)
        return with_policy(gp, long_table=long_table, long_subset=60).fit(X, y).evidence_.estimate

    parts = max(evidence("matern32(x0, x1)"), evidence("matern12(x0, x1)"))
    assert evidence("matern32 + matern12") > parts - 0.5


def test_groups_are_left_out_as_by_fitting_without_them():
    X, _, y = on_the_globe(60, (0, 10), (0, 10))
    kernel, groups = kernels.Matern32(lengthscale=3.0), torch.arange(60) % 7 * 2
    model = model_of(X.to_numpy(), y, kernel, 0.01)
    K, y = kernel(model.data.inputs.numpy()) + 0.01 * np.eye(60), model.targets.numpy()
    for found in (
        leave_one_out.groups_exactly(model, groups),
        leave_one_out.groups_locally(model, groups, 60, 63, 1),
    ):
        for row, kept in enumerate((groups != groups[:, None]).numpy()):
            gain = np.linalg.solve(K[np.ix_(kept, kept)], K[kept, row])
            deviation = np.sqrt(K[row, row] - gain @ K[kept, row])
            expected = (y[row] - gain @ y[kept]) / deviation, deviation
            np.testing.assert_allclose([each[row] for each in found], expected, rtol=1e-7)


@pytest.fixture(scope="module")
def mapped():
    X, _, y = on_the_globe(120, (0, 10), (40, 50))
    X["soil"] = np.where(np.arange(120) % 3, "clay", "sand")
    return GPRegressor(kernel="matern32").fit(X, pd.Series(y, name="zinc")), X


def test_the_summary_gives_the_error_in_gaps(mapped):
    blocks, whole, inside, single = mapped[0].model_.targets[0].diagnostics.blocks
    assert blocks == 16 and whole > single and inside > 0.85
    assert f"left out it is {whole:.3g}" in mapped[0].summary(details=True)


def test_the_map_and_the_grid_show_the_predictions(mapped, tmp_path, capsys):
    gp, X = mapped
    gp.save(path := tmp_path / "m")
    assert run(["predict", str(path), "--grid", "80"]) == 0
    grid = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert grid["Longitude"].iloc[[0, 79]].tolist() == pytest.approx(
        X["Longitude"].agg(["min", "max"])
    )
    assert len(grid) == 6400 and set(grid["soil"]) == {"clay"}
    expected = gp.predict(grid[X.columns], return_std=True)
    np.testing.assert_allclose(grid[["zinc_mean", "zinc_std"]].T, expected, atol=1e-9)
    for ax, values in zip(plots.map(gp, ax=Figure().subplots(1, 2)), expected, strict=True):
        np.testing.assert_allclose(ax.collections[0].get_array().ravel(), values, atol=1e-9)
    assert "The map" in gp.report()
    with pytest.raises(InputError, match="category"):
        plots.map(gp, ["soil", "Latitude"])
    for words in (
        ["--grid", "1"],
        ["--grid", "9", "--over", "Latitude"],
        [],
        ["a.csv", "--grid", "9"],
    ):
        assert run(["predict", str(path), *words]) == 2


def test_far_neighbours_narrow_the_variance_in_a_gap():
    X = np.random.default_rng(4).random((2500, 2))
    X = X[np.abs(X - [0.25, 0.5]).max(axis=1) > 0.25]
    kernel = kernels.Matern32(lengthscale=0.02, variance=0.3) + kernels.Matern32(lengthscale=0.5)
    y, new = drawn(kernel(X))[1], np.array([[0.1, 0.3], [0.4, 0.5], [0.45, 0.7]])
    gp = GPRegressor(kernel=kernel, method="neighbours").fit(X, y)
    mean, covariance = dense_posterior(gp, X, y, new)
    found, std = gp.predict(new, return_std=True, latent=True)
    np.testing.assert_allclose(found, mean, atol=2e-3)
    assert np.all((std**2 >= covariance.diagonal()) & (std**2 < 1.04 * covariance.diagonal()))
