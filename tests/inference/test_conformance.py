"""What every `Inference` must do, against dense algebra. It covers all that are in `METHODS`."""

import numpy as np
import pytest
import torch
from custom_likelihoods import OwnNormal
from oracles import dense_evidence, wavy
from scipy.linalg import null_space

from occamgp import kernels
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import select_points
from occamgp.inference.base import Inference
from occamgp.inference.blockwise import Blockwise
from occamgp.inference.certificate import Certificate
from occamgp.inference.local import LocalVecchia
from occamgp.inference.methods import METHODS
from occamgp.inference.one_hot import CodeRegression
from occamgp.inference.stand_ins import StandInVecchia
from occamgp.inference.state_space import StateSpace
from occamgp.inference.stream import StreamedSGPR
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.likelihoods.one_hot import OneHot
from occamgp.model.gp import GP
from occamgp.model.means import LinearMean, Mean, ZeroMean
from occamgp.runtime.budget import Budget
from occamgp.runtime.run import Run
from occamgp.selection import automatic
from occamgp.selection.tasks import TargetRows, task_for
from occamgp.tiles import tiles_for

X, y = wavy(260, 2)
X[230:] = X[:30]
NEW = wavy(9, 2, seed=1)[0]
LABELS = np.digitize(y, [-0.5, 0.5]).astype(float)
NOISES = np.linspace(0.02, 0.2, len(y))
KINDS = [*METHODS.values(), Blockwise, LocalVecchia, StandInVecchia, StreamedSGPR, CodeRegression]
# Each has a closed form. The normal likelihood of a user's own is not known to have one.
MODELS = {
    "noise": (Mean(), Gaussian(0.05), y, None),
    "known noise": (ZeroMean(), Gaussian(), y, NOISES),
    "linear mean": (LinearMean(), Gaussian(0.05), y + 2 * X[:, 1], None),
    "own likelihood": (Mean(), OwnNormal(0.3), y, None),
    "one-hot codes": (Mean(), OneHot(0.1), LABELS, None),
}
KERNEL = kernels.Matern52(lengthscale=[1.5, 2.5], variance=1.2)
ALONG_ONE = kernels.Matern52(lengthscale=0.3).on(0) + kernels.Linear(variance=0.1).on(1)
CASES = [
    pytest.param((kind, name), id=f"{kind.__name__}, {name}")
    for kind in KINDS
    for name, (mean, likelihood, *_) in MODELS.items()
    if kind.supports(GP(mean, KERNEL, likelihood))
]


class Case:
    def __init__(self, kind, name):
        mean, likelihood, self.targets, self.known = MODELS[name]
        rows = TargetRows(
            inputs=X,
            targets=self.targets,
            categorical=np.zeros(2, bool),
            classes=self.targets is LABELS,
            known_noise=self.known,
        )
        self.kernel = ALONG_ONE if kind is StateSpace else KERNEL
        self.kind, self.task = kind, task_for(GP(mean, self.kernel, likelihood), rows, Run())
        self.gp, self.data = self.task.gp, self.task.data

    def inference(self, run, *, to_train=False):
        if self.kind is not StreamedSGPR:
            return self.kind.sized_for(self.gp, self.data, run, to_train=to_train)
        blocks = [self.data.take(slice(100)), self.data.take(slice(100, None))]
        inducing = self.data.inputs[select_points(FiniteGP(self.gp, self.data), 150)]
        return StreamedSGPR(self.data, run, blocks, len(y), inducing, per_point=True)

    def refinements(self, inference, gp):
        return list(automatic.refinements(self.kind.name, inference, gp))

    def dense(self, gp):
        """The evidence, and the means (n, C) less the prior's and the variance at NEW."""
        K, cross, likelihood = gp.covariance(X), gp.covariance(X, NEW), gp.likelihood
        if isinstance(likelihood, OwnNormal):
            noise = 1 / float(likelihood.log_prob(*torch.zeros(2, 1).double()).detach().exp()) ** 2
            noise /= 2 * np.pi
        else:
            noise = likelihood.variance if self.known is None else self.known
        K = K + np.diag(np.broadcast_to(noise, len(y)))
        shown = seen = self.targets[:, None] - gp.mean.constant
        if self.targets is LABELS:
            shown = np.eye(3)[LABELS.astype(int)] - gp.mean.constant
            seen = shown @ null_space(np.ones((1, 3)))
        gain = np.linalg.solve(K, cross).T
        variance = gp.covariance(NEW).diagonal() - np.sum(gain * cross.T, axis=1)
        return sum(dense_evidence(K, each, 0.0) for each in seen.T), gain @ shown, variance

    def assert_brackets(self, inferred):
        found, truth = inferred.evidence, self.dense(inferred.gp)[0]
        slack = 1e-6 * (abs(truth) + len(y))
        assert np.fmax(found.lower, found.elbo) - slack <= truth <= found.upper + slack
        below = np.fmax(found.lower, found.elbo)
        return truth - below if np.isfinite(below) else abs(truth - found.estimate)


@pytest.fixture(params=CASES)
def case(request):
    return Case(*request.param)


def test_every_method_is_among_those_tested():
    def descendants(kind):
        return {kind}.union(*map(descendants, kind.__subclasses__()))

    ours = {each for each in descendants(Inference) if each.__module__.startswith("occamgp")}
    ours -= {Certificate}  # which fits nothing, and has tests of its own
    assert {each for each in ours if hasattr(each, "name")} == {case.values[0][0] for case in CASES}


def test_it_brackets_the_evidence_and_approaches_the_posterior(case):
    found = case.refinements(case.inference(Run(tolerance=0.01)), case.gp)
    gaps = list(map(case.assert_brackets, found))
    assert np.all(np.diff(gaps) <= 1e-6) and gaps[-1] < 0.03 * len(y)
    _, mean, variance = case.dense(case.gp)
    tiles = tiles_for(case.gp.covariance, case.data.centre)
    means, variances = found[-1].posterior.marginals(tiles, tiles.points(torch.from_numpy(NEW)))
    assert np.abs((means.numpy() - mean) / np.sqrt(variance)[:, None]).max() < 0.25
    if found[-1].posterior.functions:
        np.testing.assert_allclose(variances[:, 0], variance, rtol=0.25)


def test_optimising_raises_the_true_evidence_and_changes_no_gp(case):
    candidate, before = case.task.starts(case.kernel).first, case.gp.theta
    start = candidate.gp
    theta, inference = start.theta, case.inference(Run(), to_train=True)
    inference.optimise(candidate)
    inferred = case.refinements(inference, candidate.gp)[-1]
    assert case.assert_brackets(inferred) < 0.1 * len(y)
    assert case.dense(inferred.gp)[0] > case.dense(start)[0] + 1
    np.testing.assert_equal((case.gp.theta, start.theta), (before, theta))


def test_with_no_budget_it_still_gives_a_bound(case):
    inference = case.inference(Run(budget=Budget(effort=0.0)), to_train=True)
    inference.optimise(candidate := case.task.starts(case.kernel).first)
    assert np.isfinite(case.assert_brackets(inference.infer(candidate.gp)))
