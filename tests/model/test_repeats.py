"""Copied rows count once; replicates, and rounded targets that tie by chance, all count."""

import numpy as np
import pytest
from oracles import wavy

from occamgp import GPRegressor, load
from occamgp.model.repeats import copies_in, resolution_of

generator = np.random.default_rng(0)
X, y = wavy(80, 2, noise=0.3)
SITES = np.repeat(X[:20], 5, axis=0)


@pytest.mark.parametrize("options", [{}, {"likelihood": "student_t"}, {"heteroscedastic": True}])
def test_copies_change_nothing(options, tmp_path):
    clean = GPRegressor(kernel="se", **options).fit(X, y)
    GPRegressor(kernel="se", **options).fit(np.r_[X, X[:9]], np.r_[y, y[:9]]).save(tmp_path / "m")
    gp = load(tmp_path / "m")
    np.testing.assert_equal(gp.predict_interval(X + 0.1), clean.predict_interval(X + 0.1))
    assert gp.evidence_ == clean.evidence_ and "9 rows left out as copies" in gp.summary(
        details=True
    )
    assert "missing target" not in gp.summary(details=True)
    np.testing.assert_array_equal(*gp.leave_one_out().mean[[range(9), range(80, 89)]])
    assert gp.update(X[:2] + 1, y[:2], refit=True).evidence_.rows == 82
    if not options:
        assert gp.evidence_chain().log_density.sum() == pytest.approx(gp.evidence_.estimate)


@pytest.mark.parametrize(
    ("inputs", "targets", "count"),
    [
        (np.r_[X, X[:9]], np.r_[y, y[:9]].round(), 9),  # ratings, all of whose repeats tie
        (np.tile(X, (5, 1)), np.tile(y, 5), 320),
        (np.r_[SITES, SITES[:15]], np.resize(generator.normal(size=100), 115), 15),
        (SITES, generator.normal(size=100), 0),
        (SITES, (2 * generator.normal(size=100)).round(), 0),
        (SITES, (3 * SITES[:, 0] + 0.2 * generator.normal(size=100)).round(), 0),
        (np.arange(300.0)[:, None] % 30, np.arange(300) % 30 * 1.37, 0),  # a table of prices
    ],
    ids=["rounded", "five times", "among replicates", "replicates", "coarse", "coarser", "lookup"],
)
def test_which_rows_are_copies(inputs, targets, count):
    copy, original = copies_in(inputs, targets).T
    assert len(copy) == count and not set(copy) & set(original)
    np.testing.assert_equal((inputs[copy], targets[copy]), (inputs[original], targets[original]))


@pytest.mark.parametrize("step", [0.01, 0.5, 1.0, 500.0])
def test_the_step_of_rounding_is_found(step):
    assert resolution_of(step * (30 * y).round()) == pytest.approx(step)
    assert resolution_of(step * y) == resolution_of(np.resize([0.0, step], 80)) == 0


def test_rounding_sets_a_floor():
    inputs = np.linspace(0, 1, 25)[:, None]
    gp = GPRegressor(kernel="matern12").fit(inputs, (9 * np.sin(3 * inputs[:, 0])).round())
    assert gp.noise_variance_ == pytest.approx(1 / 12) and "from rounding to 1" in gp.summary(
        details=True
    )
    assert "free of noise" not in gp.summary(details=True)
