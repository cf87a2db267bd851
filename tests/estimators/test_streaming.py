import gzip
import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from oracles import gp_of, wavy, with_policy
from processes import SMALL_MEMORY
from scipy.stats import multivariate_normal

from occamgp import GPRegressor, evidence, kernels, load, log_evidence
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.streamed import Streamed
from occamgp.cli import run
from occamgp.likelihoods.gaussian import Gaussian, NoiseForm
from occamgp.model.dataset import unmerged
from occamgp.policy import Policy

X, y = wavy(1500)
FRAME = pl.DataFrame(X, schema=["a", "b", "c"]).with_columns(
    kind=np.array(["u", "v"])[np.arange(1500) % 2], y=y
)


def streaming(**options):
    return with_policy(GPRegressor(kernel="se", memory_limit="1GB", **options), SMALL_MEMORY)


@pytest.mark.parametrize("varies", [False, True])
def test_the_streamed_bound_and_its_gradient_against_dense_algebra(varies):
    data = unmerged(X[:90], y[:90], torch.device("cpu"))
    if varies:
        data = replace(data, noise_features=data.inputs[:, :1])
    point = np.array([0.1, 0.4, -0.2, 0.3, *[0.5] * varies, -2.0])

    def parts(point):
        kernel = kernels.Matern52(lengthscale=np.exp(point[:3]), variance=np.exp(point[3]))
        noise = Gaussian(np.exp(point[-1]), form=NoiseForm(curves=(1,) * varies), shape=point[4:-1])
        return kernel, FiniteGP(gp_of(kernel, noise), data)

    def dense(point):
        kernel, model = parts(point)
        noise, cross = model.noise.numpy(), kernel(X[:12], X[:90])
        Q = cross.T @ np.linalg.solve(kernel(X[:12]), cross)
        left = np.log1p((kernel.variance - Q.diagonal()) / noise).sum()
        return multivariate_normal(cov=Q + np.diag(noise)).logpdf(y[:90]) - left / 2

    kernel, model = parts(point)
    blocks = [data.take(slice(a, b)) for a, b in ((0, 1), (1, 50), (50, 90))]
    streamed = Streamed([None, *blocks], model.of(blocks[1]), data.inputs[:12], 2)
    found, (bounds, _) = streamed.objective(), streamed.infer(90, per_point=True)
    assert found.value == pytest.approx(dense(point)) == bounds.lower
    slopes = [(dense(point + h) - dense(point - h)) / 2e-5 for h in 1e-5 * np.eye(len(point))]
    np.testing.assert_allclose(found.gradient, slopes, rtol=1e-6)
    exact = multivariate_normal(cov=kernel(X[:90]) + np.diag(model.noise.numpy())).logpdf(y[:90])
    assert bounds.lower < exact < bounds.upper


@pytest.mark.parametrize("method", ["auto", "sgpr"])
def test_a_mapped_array_is_fitted_on_all_its_rows(method, tmp_path):
    np.save(tmp_path / "X.npy", X)
    targets = np.where(np.arange(1500) < 320, np.nan, y)  # which leaves a block with none
    gp = streaming(method=method)
    gp.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), targets)
    given = {"kernel": gp.kernel_, "noise_variance": gp.noise_variance_}
    exact = log_evidence(X[320:], y[320:] - gp.mean_, **given).estimate
    assert exact - 0.05 * 1180 < gp.evidence_.lower <= exact + 1e-3 <= gp.evidence_.upper + 2e-3
    assert gp.mean_ == pytest.approx(y[320:].mean())
    assert gp.evidence_.targets == evidence.in_hex(evidence.mixed_sum(y[320:]))
    assert "streamed" in gp.summary(
        details=True
    ) and "320 rows with a missing target" in gp.summary(details=True)
    gp.save(tmp_path / "m")
    np.testing.assert_array_equal(load(tmp_path / "m").predict(X), gp.predict(X))
    with pytest.raises(ValueError, match="keeps no training rows"):
        gp.leave_one_out()


def test_a_long_tables_fingerprint_is_the_same_whether_it_is_held_or_streamed():
    values = np.random.default_rng(0).normal(size=60_000)
    in_blocks = torch.tensor(
        [evidence.mixed_sum(block) for block in np.split(values[::-1], 6)]
    ).sum()
    assert evidence.of_targets(evidence.Evidence(), values).targets == evidence.in_hex(
        int(in_blocks)
    )


def test_ctrl_c_keeps_the_model_of_the_sample(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Streamed, "_pass", interrupt)
    gp = streaming()
    with pytest.raises(KeyboardInterrupt):
        gp.fit(FRAME.drop("y").lazy(), FRAME.select("y").lazy())
    assert gp.stop_reason_ == "interrupted" and gp.evidence_.rows < 1500
    assert "only a sample" in gp.summary(details=True) and "missing target" not in gp.summary(
        details=True
    )


def test_rows_that_change_between_passes_are_noticed():
    generator = np.random.default_rng(0)
    unstable = (
        FRAME.select("a")
        .lazy()
        .map_batches(lambda frame: frame + generator.random() / 1e6, slice_pushdown=False)
    )
    with pytest.raises(ValueError, match="changed between two passes"):
        streaming().fit(unstable, y)


def test_a_parquet_file_is_streamed_and_its_faults_are_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    FRAME.write_parquet("t[1].parquet")
    fit = ["fit", "t[1].parquet", "--target", "y", "--kernel", "se"]
    fit += ["--memory-limit", "1GB", "--quiet", "--json"]
    assert run(fit, SMALL_MEMORY) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["rows"], facts["method"], facts["features"][-1]) == (1500, "svgp", "kind")
    for more, words in (("--method cglb", "needs all of it"), ("--report r", "no rows to draw")):
        assert run([*fit, *more.split()], SMALL_MEMORY) == 2
        assert words in capsys.readouterr().err
    FRAME.with_columns(FRAME["b"].clone().scatter(1401, np.inf)).write_parquet("t[1].parquet")
    assert run(fit, SMALL_MEMORY) == 2
    assert "row 1401 counting from 0, column 'b'" in capsys.readouterr().err


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.occam"
    GPRegressor(kernel="se").fit(FRAME.drop("y")[:40], y[:40]).save(path)
    return str(path)


@pytest.mark.parametrize(
    ("source", "output"),
    [("csv.gz", "csv"), ("csv", "parquet"), ("parquet", "tsv.gz"), ("parquet", "parquet.gz")],
)
def test_predictions_in_pieces_are_those_of_the_whole(model, source, output, tmp_path, capsys):
    late = np.arange(1500) > 1000
    frame = FRAME.with_columns(
        kind=np.where(np.arange(1500) % 400 == 399, "w", FRAME["kind"]),
        truth_then_blank=np.where(late, "", "true"),
        whole_then_not=np.where(late, "1.5", "1"),
        number_then_text=np.where(late, "=x", "1.50"),
    )
    text, path = frame.write_csv().encode(), tmp_path / f"new.{source}"
    path.write_bytes(gzip.compress(text) if source == "csv.gz" else text)
    if source == "parquet":
        frame.write_parquet(path)
    found, out = [], tmp_path / f"o.{output}"
    for cells in (900, 10**6):
        assert (
            run(["predict", model, str(path), "--output", str(out)], Policy(block_cells=cells)) == 0
        )
        content = gzip.decompress(out.read_bytes()) if "gz" in output else out.read_bytes()
        found.append(
            (
                pl.read_parquet(content).rows() if "parquet" in output else content,
                capsys.readouterr().err,
            )
        )
    assert found[0] == found[1]
    assert "in 'kind': 3 rows" in found[0][1]


def test_a_late_fault_leaves_the_old_output(model, tmp_path, capsys):
    (tmp_path / "new.csv").write_text(FRAME.write_csv() + "1,oops,1,u,1\n")
    (out := tmp_path / "o.parquet").write_bytes(b"old")
    command = ["predict", model, str(tmp_path / "new.csv"), "--output", str(out), "--force"]
    assert run(command, SMALL_MEMORY) == 2
    assert "row 1502, column 'b'" in capsys.readouterr().err
    assert out.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 2
