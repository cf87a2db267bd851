"""Fits on a GPU against the same fits on the CPU. Without one, a pretence checks the devices."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from oracles import with_policy
from pretend_gpu import WrongDeviceError, pretend_gpu
from shapes import blobs, pulses

from occamgp import (
    ConvGPClassifier,
    DeepGPClassifier,
    DeepGPRegressor,
    GPClassifier,
    GPRegressor,
    InvariantGPClassifier,
    InvariantGPRegressor,
    kernels,
    load,
    nets,
)
from occamgp.evidence import best_known
from occamgp.policy import Policy
from occamgp.tiles import tiles_for

IS_REAL = torch.cuda.is_available()
a_gpu = nullcontext if IS_REAL else pretend_gpu
# The pretence makes every operation many times slower, and needs only to reach each of them.
ROWS, STEPS = (300, 300) if IS_REAL else (40, 6)

generator = np.random.default_rng(0)
X = generator.normal(size=(ROWS, 2))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.2 * generator.normal(size=ROWS)
CLASSES, SE = np.digitize(Y, [-0.5, 0.5]), {"kernel": "se"}
IMAGES, LABELS = blobs(90 if IS_REAL else 24, 180)
METHODS = ("exact", "sgpr", "cglb", "neighbours", "svgp", "inverse_free")
CASES = {
    **{method: (GPRegressor, SE | {"method": method}, X, Y) for method in METHODS},
    "default": (GPRegressor, {}, X, Y),
    "linear": (GPRegressor, SE | {"mean": "linear"}, X, Y),
    "heteroscedastic": (GPRegressor, SE | {"heteroscedastic": True}, X, Y),
    "warp": (GPRegressor, SE | {"warp": True}, X, np.exp(Y / 3)),
    "poisson": (GPRegressor, SE | {"likelihood": "poisson"}, X, generator.poisson(np.exp(Y / 2))),
    "student_t": (GPRegressor, SE | {"likelihood": "student_t"}, X, Y),
    "bernoulli": (GPClassifier, SE, X, Y > 0),
    "softmax": (GPClassifier, SE, X, CLASSES),
    "one_hot": (GPClassifier, SE | {"likelihood": "one_hot"}, X, CLASSES),
    "invariant": (InvariantGPClassifier, {"symmetry": "horizontal_flip"}, IMAGES, LABELS),
    "placed": (InvariantGPRegressor, {"transforms": "shift", "inducing_points": 30}, *pulses(80)),
    "polya_gamma": (InvariantGPClassifier, {"likelihood": "polya_gamma"}, IMAGES, LABELS > 0),
    "deep": (DeepGPRegressor, {"steps": STEPS, "inducing_points": 20}, X, Y),
    "global": (
        DeepGPClassifier,
        {"steps": STEPS, "global_inducing": True, "inducing_points": 20},
        X,
        CLASSES,
    ),
    "convolutional": (
        ConvGPClassifier,
        {"steps": STEPS // 3, "inducing_points": 30},
        IMAGES,
        LABELS,
    ),
}


def outputs(gp, inputs):
    if hasattr(gp, "predict_proba"):
        return gp.predict_proba(inputs)
    return np.array(gp.predict(inputs, return_std=True))


@pytest.mark.parametrize("case", CASES)
def test_a_fit_on_a_gpu_agrees_with_the_cpus_and_opens_there(case, tmp_path):
    policy = Policy() if IS_REAL else Policy(minibatch_steps=(12, 12))
    kind, options, inputs, targets = CASES[case]
    cpu = with_policy(kind(**options, device="cpu"), policy).fit(inputs, targets)
    with a_gpu():
        gpu = with_policy(kind(**options, device="cuda"), policy).fit(inputs, targets)
        found = outputs(gpu, inputs)
        gpu.save(tmp_path / "model.occam")
        if IS_REAL or case in ("default", "poisson", "one_hot", "placed", "deep"):
            assert "<svg" in gpu.report()
    assert best_known(gpu.evidence_) == pytest.approx(best_known(cpu.evidence_), rel=0.05, abs=2)
    np.testing.assert_allclose(found, outputs(cpu, inputs), atol=0.1)
    np.testing.assert_allclose(outputs(load(tmp_path / "model.occam"), inputs), found, atol=1e-3)


def test_what_follows_a_fit_works_on_a_gpu():
    def results(device):
        gp = (
            GPRegressor(average=False, kernel="se", device=device)
            .fit(X[:30], Y[:30])
            .update(X[30:40], Y[30:40])
        )
        return [
            gp.predict(X[:5], return_cov=True)[1],
            gp.predict_gradient(X[:5]),
            gp.predict_certified(X[:5]).mean,
            gp.sample_functions(2)(X[:5]),
            gp.leave_one_out().mean,
            gp.evidence_chain().mean,
            gp.conditional_evidence().estimate,
            gp.hyperparameters()["value"],
        ]

    expected = results("cpu")
    with a_gpu():
        for found, wanted in zip(results("cuda"), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=0.05, atol=0.02)


def test_a_network_on_a_gpu_has_the_evidence_that_it_has_on_the_cpu():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3))
    inputs, loader = (x := torch.tensor(X).float())[:3], [(x, torch.tensor(CLASSES))]
    expected = nets.Laplace(model, loader)
    with a_gpu():
        found = nets.Laplace(copy.deepcopy(model).to("cuda"), loader)
        probabilities = found.predict_proba(inputs).cpu()
    assert found.evidence_.estimate == pytest.approx(expected.evidence_.estimate, rel=1e-3)
    torch.testing.assert_close(probabilities, expected.predict_proba(inputs), atol=1e-3, rtol=0)


def test_the_augmenter_works_on_a_gpu():
    gp = InvariantGPClassifier(transforms=["rotation", "deformation"], symmetry="half_turn")
    with a_gpu(), torch.autocast("cuda", enabled=IS_REAL):
        images = torch.from_numpy(IMAGES[:24, None]).float().cuda()
        found = gp.fit(images[:, 0], LABELS[:24]).augmenter()(images)
        assert found.is_cuda and found.dtype == images.dtype and not torch.equal(found, images)


@pytest.mark.parametrize("inputs", [3, 784, 16_000])
def test_a_gpus_tiles_shrink_with_the_inputs(inputs):
    with a_gpu():
        tiles = tiles_for(kernels.Matern32(), torch.zeros(inputs, device="cuda"))
    rows = torch.empty(5000, 0)
    tile, strip = tiles._lower_triangle(rows)[0][0], tiles._strips(rows, rows)[0]
    assert 8 * inputs * max(tile.stop**2, strip.stop * 5000) < 1.1e9


@pytest.mark.parametrize(
    "slip",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: (2 * gpu)[1:].numpy(),
        lambda gpu, cpu: torch.cat([cpu, gpu.new_zeros(1)]),
        lambda gpu, cpu: cpu[gpu.long()],
        lambda gpu, cpu: torch.rand(3, device="cuda", generator=torch.Generator()),
    ],
)
def test_the_pretence_refuses_what_a_gpu_would(slip):
    with pretend_gpu():
        gpu = (cpu := torch.ones(3)).to("cuda")
        assert gpu.is_cuda and not (gpu.cpu() + cpu).is_cuda
        with pytest.raises(WrongDeviceError):
            slip(gpu, cpu)
