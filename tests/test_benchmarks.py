"""The benchmarks that reach inside the package, on a small table, so that they stay working."""

import numpy as np
import pytest

from benchmarks import contenders, dense_check, growth, shares


@pytest.fixture
def folder(tmp_path):
    X = np.random.default_rng(0).uniform(size=(330, 3))
    X[:, 2] = np.sin(4 * X[:, 0]) + 0.3 * X[:, 2]
    (tmp_path / "regression").mkdir()
    np.savetxt(
        tmp_path / "regression" / "wave.csv.gz", [*X, *X[:30]], delimiter=",", header="a,b,y"
    )
    return str(tmp_path)


def test_the_dense_check_repeats_the_evidence_of_a_table_with_copies(folder):
    fitted = contenders.ours(folder, "wave")
    assert fitted["copies"]
    dense = dense_check.evidence(folder, "wave", fitted)["evidence"]
    assert dense == pytest.approx(fitted["evidence"]["estimate"])
    assert dense <= dense_check.optimum(folder, "wave", fitted)["from_fitted"] + 1e-6 < dense + 5


def test_few_inducing_points_close_the_bounds_on_a_line(monkeypatch):
    monkeypatch.setattr(growth, "SIZES", [200])
    assert 3 < growth.needed(1)["counts"][0] < 30


def test_the_profiled_calls_exist():
    assert [name for _, owner, name, _ in shares.heavy_calls(2) if not hasattr(owner, name)] == []
