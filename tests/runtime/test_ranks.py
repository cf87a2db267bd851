"""Fits shared among real processes, which talk over loopback."""

import json
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch
from oracles import gp_of, wavy, with_policy
from processes import SMALL_MEMORY, counting_steps, in_processes
from torch import distributed

from occamgp import GPClassifier, GPRegressor, kernels, load
from occamgp.algebra import bounds, leave_one_out, supernodes, vecchia
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import Nystrom
from occamgp.algebra.solve import Solve
from occamgp.algebra.streamed import Streamed
from occamgp.errors import InputError, NumericalError, RankError
from occamgp.inference.blockwise import on_blocks
from occamgp.model.dataset import unmerged
from occamgp.runtime import ranks

CPU = torch.device("cpu")
X, y = wavy(700)


def objectives():
    """700 rows are two chunks and 2,100 are three uneven ones; two rows leave a rank nothing."""
    found = {}
    with ranks.together(CPU):
        for size in (2, 700, 2100):
            kernel = kernels.Matern32(lengthscale=[1.0, 2.0, 0.7], variance=1.3)
            model = FiniteGP(gp_of(kernel, 0.05), unmerged(*wavy(size), CPU))
            rows, v = torch.arange(min(size - 1, 20)), model.targets.sin()
            residual = model.targets - model.multiply(v[:, None])[:, 0]
            solve = Solve(v, residual, float(v @ (model.targets + residual)), 0.0, 0)
            index = vecchia.find_neighbours(model.tiles, model.points, 7)
            factor = vecchia.VecchiaFactor(model.tiles, model.points, model.noise, index)
            logdet = vecchia.log_determinant(model, index)
            nodes = supernodes.find_supernodes(model.tiles, model.points, 32)
            shared = supernodes.SupernodalFactor(model, nodes)
            steered = shared.precondition(v[:, None]).ravel()
            found["supernodes", size] = np.r_[
                shared.logdet, supernodes.logdet(model, nodes), steered
            ]
            blocks = [model.data.take(slice(1)), None, model.data.take(slice(1, None))]
            for name, each in {
                "sgpr": bounds.sgpr_objective(model, rows),
                "svgp": bounds.svgp_objective(model, rows),
                "cglb": bounds.cglb_objective(Nystrom(model, rows), solve),
                "neighbours": bounds.vecchia_objective(model, logdet, solve, factor.precondition),
                "vecchia": vecchia.likelihood(model, index),
                "streamed": Streamed(blocks, model, model.data.inputs[rows], 32).objective(),
            }.items():
                curvature = each.curvature().ravel() if each.curvature else []
                found[name, size] = np.concatenate([[each.value], each.gradient, curvature])
            found["local", size] = np.array(vecchia.terms_of_all(model, 7))
            found["left out", size] = torch.cat(leave_one_out.locally(model, 900, 7)).numpy()
            thirds = [slice(size * i // 3, size * (i + 1) // 3) for i in range(size == 2, 3)]
            each = on_blocks(model.data, thirds, None)(model)
            found["blocks", size] = np.r_[each.value, each.gradient, each.curvature().ravel()]
        return found, ranks.count()


def fits(folder):
    found = {}
    for method in ("sgpr", "cglb", "neighbours", "svgp"):
        gp = GPRegressor(kernel="se", method=method).fit(X, y, distributed=True)
        found[method] = np.append(gp.evidence_.lower, gp.predict(X[:5]))
    counts = np.random.default_rng(0).poisson(np.exp(y))
    for method in ("neighbours", "svgp"):
        gp = GPRegressor(kernel="se", likelihood="poisson", method=method, memory_limit="2GB")
        found["counts", method] = gp.fit(X, counts, distributed=True).predict(X[:5])
    for likelihood in ("bernoulli", "one_hot"):
        gp = GPClassifier(kernel="se", likelihood=likelihood).fit(X, y > 0, distributed=True)
        found[likelihood] = gp.predict_proba(X[:5]).ravel()
    gp = with_policy(GPRegressor(kernel="se", method="sgpr", memory_limit="1GB"), SMALL_MEMORY)
    gp.fit(np.load(folder / "X.npy", mmap_mode="r"), wavy(1500)[1], distributed=True)
    assert "streamed" in gp.summary(details=True)
    return found | {"streamed": np.append(gp.evidence_.lower, gp.predict(X[:5]))}


def awkward():
    rank, found = distributed.get_rank(), {}
    with pytest.raises(ValueError, match="different rows or options"):
        GPRegressor().fit(X, y + (rank == 2), distributed=True)
    with ranks.together(CPU):
        with pytest.raises(NumericalError), ranks.divided():
            if rank == 1:
                raise NumericalError
        with pytest.raises(ValueError, match=r"^a bad céll$"), ranks.divided():
            if rank < 2:
                raise InputError("a bad céll")
        with pytest.raises(RankError, match="out of step"):
            ranks.agreed(torch.zeros(1 + rank))
    # Rank 0's clock decides for all.
    gp = GPRegressor(kernel="se", method="cglb", time_limit=1e-9 if rank == 0 else 1e9)
    found["timed"] = gp.fit(X, y, distributed=True).stop_reason_, gp.evidence_.lower
    # A fit that is not shared waits for nobody.
    found["alone"] = rank == 0 and GPRegressor(kernel="se").fit(X[:20], y[:20]).evidence_.rows
    return found


def everything(folder):
    return objectives(), fits(folder), awkward()


def test_three_ranks_agree_with_one(tmp_path):
    np.save(tmp_path / "X.npy", wavy(1500)[0])
    results = in_processes(3, everything, tmp_path)
    (steps, one), fitted = objectives(), fits(tmp_path)
    for result in results:
        if isinstance(result, Exception):
            raise result
        (shared_steps, three), shared_fits, others = result
        assert (one, three) == (1, 3)
        for name, expected in steps.items():
            scale = 1e-8 * np.abs(expected[1:]).max()
            np.testing.assert_allclose(shared_steps[name], expected, 1e-8, scale, err_msg=str(name))
        for name, expected in fitted.items():
            np.testing.assert_allclose(shared_fits[name], expected, 1e-3, 1e-3, err_msg=name)
            np.testing.assert_allclose(shared_fits[name], results[0][1][name], 1e-9, err_msg=name)
        assert others["timed"] == ("time_limit", pytest.approx(results[0][2]["timed"][1]))
    assert results[0][2]["alone"] == 20


def checkpointed(path, die_at):
    steps = counting_steps(die_at=die_at if distributed.get_rank() == 1 else None)
    gp = GPRegressor(kernel="se", method="neighbours")
    return gp.fit(X, y, checkpoint=path, distributed=True).evidence_, len(steps)


def resumed_and_afresh(folder):
    resumed = checkpointed(folder / "killed", None)
    return resumed, checkpointed(folder / "fresh", None)


def test_killing_a_rank_ends_the_job_and_a_restart_resumes(tmp_path):
    first, killed, third = in_processes(3, checkpointed, tmp_path / "killed", 30)
    assert killed is None
    for error in (first, third):
        assert isinstance(error, RankError) and "Start the job again" in str(error)
    for (resumed, steps), (afresh, all_steps) in in_processes(3, resumed_and_afresh, tmp_path):
        assert resumed == afresh
        assert all_steps - 30 <= steps <= all_steps - 28


def test_torchrun_writes_one_model_and_prints_once(tmp_path):
    pl.DataFrame(X[:300]).with_columns(y=y[:300]).write_csv(tmp_path / "t.csv")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    fit = ["-m", "occamgp", "fit", "t.csv", "--target", "y", "--kernel", "se", "--method", "sgpr"]
    fit += ["--checkpoint", "c", "--json"]
    done = subprocess.run(
        [sys.executable, *launch, *fit],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert (
        json.loads(done.stdout)["evidence"]["lower"]
        == load(tmp_path / "model.occam").evidence_.lower
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.occam", "t.csv"]


@pytest.mark.parametrize(
    ("backends", "device", "environment", "current", "expected"),
    [
        ("cuda:nccl", "cpu", {}, 0, "cuda:1"),  # as init_process_group() gives beside a GPU
        ("cuda:nccl", "cuda", {"LOCAL_RANK": "3"}, 0, "cuda:3"),
        ("cuda:nccl", "cpu", {"SLURM_LOCALID": "6"}, 0, "cuda:2"),
        ("cuda:nccl", "cpu", {}, 2, "cuda:2"),
        ("cuda:nccl", "cuda:3", {}, 0, "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cpu", {}, 0, "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda", {}, 0, "cuda:1"),
        ("cpu:gloo,cuda:gloo", "cuda", {}, 0, "cpu"),
    ],
)
def test_rank_five_exchanges_where_its_group_can(
    backends, device, environment, current, expected, monkeypatch
):
    group = {"is_initialized": True, "get_backend_config": backends}
    for name, value in (group | {"get_rank": 5, "get_world_size": 8}).items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr("os.environ", environment)
    with ranks.together(torch.device(device)):
        assert ranks.current().device == torch.device(expected)
