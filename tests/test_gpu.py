"""Fits on a GPU against the same fits on the CPU. They are skipped where there is no GPU."""

import numpy as np
import pytest
import torch
from shapes import blobs, pulses

from occamgp import (
    ConvGPClassifier,
    DeepGPClassifier,
    DeepGPRegressor,
    GPClassifier,
    GPRegressor,
    InvariantGPClassifier,
    InvariantGPRegressor,
    load,
)
from occamgp.evidence import best_known

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

generator = np.random.default_rng(0)
X = generator.normal(size=(300, 2))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.2 * generator.normal(size=300)
CLASSES, SE = np.digitize(Y, [-0.5, 0.5]), {"kernel": "se"}
IMAGES, LABELS = blobs(90, 180)
METHODS = ("exact", "sgpr", "cglb", "neighbours", "svgp", "inverse_free")
CASES = {
    **{method: (GPRegressor, SE | {"method": method}, X, Y) for method in METHODS},
    "default": (GPRegressor, {}, X, Y),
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
    "deep": (DeepGPRegressor, {"steps": 300, "inducing_points": 20}, X, Y),
    "global": (DeepGPClassifier, {"steps": 300, "global_inducing": True}, X, CLASSES),
    "convolutional": (ConvGPClassifier, {"steps": 100, "inducing_points": 30}, IMAGES, LABELS),
}


def outputs(gp, inputs):
    if hasattr(gp, "predict_proba"):
        return gp.predict_proba(inputs)
    return np.array(gp.predict(inputs, return_std=True))


@pytest.mark.parametrize("case", CASES)
def test_a_fit_on_a_gpu_agrees_with_the_cpus_and_opens_there(case, tmp_path):
    kind, options, inputs, targets = CASES[case]
    gpu, cpu = (kind(**options, device=device).fit(inputs, targets) for device in ("cuda", "cpu"))
    assert best_known(gpu.evidence_) == pytest.approx(best_known(cpu.evidence_), rel=0.05, abs=2)
    np.testing.assert_allclose(outputs(gpu, inputs), outputs(cpu, inputs), atol=0.1)
    gpu.save(tmp_path / "model.occam")
    opened = load(tmp_path / "model.occam")
    np.testing.assert_allclose(outputs(opened, inputs), outputs(gpu, inputs), atol=1e-3)
    assert "<svg" in gpu.report()


def test_the_augmenter_works_on_a_gpu():
    gp = InvariantGPClassifier(transforms=["rotation", "deformation"], symmetry="flips")
    images = torch.from_numpy(IMAGES[:30, None]).float().cuda()
    with torch.autocast("cuda"):
        found = gp.fit(images[:, 0], LABELS[:30]).augmenter()(images)
    assert found.is_cuda and found.dtype == images.dtype and not torch.equal(found, images)
