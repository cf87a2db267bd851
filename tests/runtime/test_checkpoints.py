import os
import resource
import signal
import warnings

import numpy as np
import polars as pl
import pytest
from custom_kernels import Polynomial
from oracles import wavy
from processes import SMALL_MEMORY, counting_steps, in_processes

from occamgp import GPClassifier, GPRegressor, kernels, load
from occamgp.cli import run

X, y = wavy(400)
COUNTS = np.random.default_rng(0).poisson(np.exp(y))
OTHERS = {
    "counts": (GPRegressor(kernel="se", likelihood="negative_binomial"), COUNTS),
    "counts by neighbours": (
        GPRegressor(kernel="se", likelihood="poisson", method="neighbours"),
        COUNTS,
    ),
    "classes": (GPClassifier(kernel="se"), y > 0),
    "codes": (GPClassifier(kernel="se", likelihood="one_hot"), np.digitize(y, [-0.5, 0.5])),
}


def answer(gp):
    new = X[:9] + 0.1
    found = (
        gp.predict_proba(new) if hasattr(gp, "classes_") else gp.predict(new, return_std=True)[1]
    )
    return gp.evidence_, found.tolist(), gp.summary(details=True)


@pytest.mark.parametrize(
    "method", ["auto", "sgpr", "cglb", "neighbours", "svgp", "streamed", *OTHERS]
)
def test_any_part_of_a_checkpoint_resumes_to_the_same_answer(method, tmp_path, monkeypatch):
    path, (inputs, targets) = tmp_path / "checkpoint", (X, y)
    gp = GPRegressor(kernel="matern52", method=method, tolerance=0.01)
    if method in OTHERS:
        gp, targets = OTHERS[method]
    if method == "streamed":
        gp.policy = SMALL_MEMORY
        inputs, targets = pl.DataFrame(wavy(1500)[0]).lazy(), wavy(1500)[1]
        gp.set_params(method="sgpr", memory_limit="1GB", tolerance=0.05)
    warnings.filterwarnings("ignore", "Only the training X has column names")
    expected, steps = answer(gp.fit(inputs, targets)), counting_steps(monkeypatch.setattr)
    assert answer(gp.fit(inputs, targets, checkpoint=path)) == expected
    whole, all_steps = path.read_bytes(), len(steps)
    cut = int(len(whole) * np.random.default_rng(len(method)).uniform(0.3, 0.9))
    for content in (whole[:cut] + b"\xff" + whole[cut + 1 : -7], whole):
        path.write_bytes(content)
        steps.clear()
        assert answer(gp.fit(inputs, targets, checkpoint=path)) == expected
        assert 0 < len(steps) < all_steps if content != whole else not steps


def killed_at(step, arguments):
    """Step 0 is the moment when the new model is written but not yet in place."""
    if not step:
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    counting_steps(die_at=step)
    return run(arguments)


def on_a_full_disk(size, arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return run(arguments), [str(each.message) for each in caught]


def test_kills_and_a_full_disk_leave_the_old_model_and_lose_no_work(tmp_path, monkeypatch):
    table, model, checkpoint = (tmp_path / name for name in ("t.csv", "m.occam", "checkpoint"))
    pl.DataFrame(X).with_columns(y=y).write_csv(table)
    fit = ["fit", str(table), "--target", "y", "--kernel", "se", "--method", "cglb", "--quiet"]
    fit += ["--output", str(model), "--checkpoint", str(checkpoint)]
    assert run(fit) == 0
    expected = load(model).evidence_
    GPRegressor(kernel="se").fit(X[:9], y[:9]).save(model)
    old = model.read_bytes()
    ((status, said),) = in_processes(1, on_a_full_disk, 5000, fit)
    assert status == 2 and "The fit goes on" in said[0]
    assert checkpoint.stat().st_size == 5000
    for step in (9, 0):
        assert in_processes(1, killed_at, step, fit) == [None]
        assert model.read_bytes() == old
    steps = counting_steps(monkeypatch.setattr)
    assert run(fit) == 0
    assert load(model).evidence_ == expected
    assert not steps and not checkpoint.exists()


def test_the_steps_of_a_kernel_that_has_changed_are_not_replayed(tmp_path):
    def fit(degree, **options):
        gp = GPRegressor(kernel=kernels.Matern32() + Polynomial(degree))
        return gp.fit(X[:40], y[:40], **options).evidence_

    fit(2, checkpoint=tmp_path / "c")
    assert fit(3, checkpoint=tmp_path / "c") == fit(3)


def test_a_file_that_is_not_this_fits_is_left_alone(tmp_path):
    gp, path = GPRegressor(kernel="se"), tmp_path / "checkpoint"
    gp.fit(X[:30], y[:30], checkpoint=path)
    for content, targets, words in (
        (path.read_bytes(), y[:30] + 1e-9, "other rows, options or versions"),
        (b"a,b\n", y[:30], "is no checkpoint"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=words):
            gp.fit(X[:30], targets, checkpoint=path)
        assert path.read_bytes() == content
    with pytest.raises(ValueError, match="Cannot use"):
        gp.fit(X[:30], y[:30], checkpoint=tmp_path / "nowhere" / "checkpoint")
