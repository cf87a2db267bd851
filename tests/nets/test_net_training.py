"""Training by the evidence, GPs on features, and learned weight sharing."""

import copy

import numpy as np
import pytest
import torch
from net_oracles import batches, problem
from scipy.optimize import minimize
from torch import nn

from occamgp import GPClassifier, GPRegressor, compare, nets


def wave(rows, seed):
    torch.manual_seed(seed)
    X = 2 * torch.rand(rows, 1) - 1
    return X, torch.sin(4 * X[:, 0]) + 0.1 * torch.randn(rows)


def mlp(outputs=1):
    return nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, outputs))


def test_a_linear_model_ends_at_the_maximum_of_its_exact_evidence():
    X, noise = problem((8,), 1, rows=40)
    y, model = X @ torch.randn(8, 1).double() / 4 + noise / 2, nn.Linear(8, 1, bias=False).double()

    def cost(logs):
        K = X @ X.T / np.exp(logs[0]) + np.exp(logs[1]) * torch.eye(40)
        return -float(torch.distributions.MultivariateNormal(0 * y[:, 0], K).log_prob(y[:, 0]))

    best, fitted = (
        minimize(cost, [0, 0], method="Nelder-Mead"),
        nets.train(model, [(X, y)], epochs=400, learning_rate=0.05),
    )
    assert -best.fun - 0.05 < fitted.evidence_.estimate < -best.fun + 1e-6
    assert [fitted.prior_precision_[""], fitted.noise_variance_] == pytest.approx(
        np.exp(best.x), rel=0.25
    )


def test_training_finds_the_noise_covers_new_rows_and_ranks_architectures():
    (new, truth), (X, y), model = wave(500, 1), wave(150, 0), mlp().eval()
    fitted = nets.train(model, [(X, y)], epochs=700, learning_rate=0.05)
    assert fitted.noise_variance_**0.5 == pytest.approx(0.1, rel=0.2)
    mean, std = fitted.predict(new, return_std=True)
    assert 0.9 < ((mean - truth).abs() < 1.96 * std).float().mean() < 0.99
    assert fitted.predict(torch.tensor([[3.0]]), return_std=True)[1] > 2 * std.mean()
    assert fitted.evidence_.estimate == pytest.approx(
        nets.laplace_evidence(model, [(X, y)]).estimate
    )
    assert not model.training and all(each.grad is None for each in model.parameters())
    line = nets.train(nn.Linear(1, 1), [(X, y)], epochs=100)
    assert compare({"line": line, "mlp": fitted}).names[0] == "mlp"


def test_ones_own_loop_gets_the_posterior_as_its_loss_and_the_best_settled_weights_back():
    (X, y), model = wave(60, 0), mlp(2)
    labels = (y > 0).long()
    tuner = nets.EvidenceTuner(model, batches(X, labels), prior_precision={"0": 0.5, "2": 3.0})
    norms = [sum(each.square().sum() for each in model[i].parameters()) for i in (0, 2)]
    wanted = nn.functional.cross_entropy(model(X), labels) + (0.5 * norms[0] + 3 * norms[1]) / 120
    torch.testing.assert_close(tuner.loss(model(X), labels), wanted)
    optimiser, start = torch.optim.Adam(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
    for _ in range(60):
        optimiser.zero_grad()
        tuner.loss(model(X), labels).backward()
        optimiser.step()
    best, kept = tuner.update(), copy.deepcopy(model.state_dict())
    model.load_state_dict(start)
    assert tuner.update() < best and tuner.update(settled=False) < best
    assert tuner.finish().evidence_.estimate == pytest.approx(best)
    torch.testing.assert_close(model.state_dict(), kept)
    model.load_state_dict(start)
    late = nets.EvidenceTuner(model, batches(X, labels), prior_precision=tuner.prior_precision_)
    late.update()
    model.load_state_dict(kept)
    assert late.finish().evidence_.estimate == pytest.approx(best)


def test_training_leaves_a_frozen_batch_norm_and_warns_of_targets_out_of_reach():
    (X, y), frozen = wave(30, 0), nn.BatchNorm1d(1).requires_grad_(False).eval()
    with pytest.warns(UserWarning) as warned:
        nets.train(nn.Sequential(frozen, mlp()), [(X + 1, y + 100)], epochs=2)
    assert any("subtract their mean" in str(each.message) for each in warned)
    assert any("no better than a constant" in str(each.message) for each in warned)
    assert not frozen.running_mean.any()


@pytest.mark.parametrize(("layer", "features"), [("1", 4), ("2", 3)])
def test_features_keep_the_channels_of_signals_and_the_last_axis_of_tokens(layer, features):
    (X, y), model = (
        problem((2, 6), 1),
        nn.Sequential(nn.Conv1d(2, 4, 1), nn.Tanh(), nn.Linear(6, 3)),
    )
    head = nets.FeatureGP(model, [(X, y[:, 0])], layer=layer, gp=GPRegressor(kernel="se"))
    assert head.features(X).shape == (20, features)


class Failing(nn.Sequential):
    """Goes wrong on its 25th step of training."""

    steps = 0

    def forward(self, inputs):
        self.steps += self.training
        if self.steps == 25:
            self[0].weight.data.fill_(torch.nan)
            if self.interrupts:
                raise KeyboardInterrupt
        return super().forward(inputs)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_leaves_the_last_weights_that_were_judged(error):
    (X, y), model = wave(30, 0), Failing(*mlp())
    model.interrupts, start = error is KeyboardInterrupt, model[0].weight.detach().clone()
    with pytest.raises(error, match="NaN or infinite at step 25" if error is ValueError else None):
        nets.train(model, [(X, y)], epochs=50)
    assert model[0].weight.isfinite().all() and not torch.equal(model[0].weight, start)


def test_a_gp_on_features_is_the_gp_of_those_features():
    (X, y), given = problem((1, 5, 5), 1, rows=40), GPRegressor(kernel="se")
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(18, 3), nn.Linear(3, 1)
    )
    model, y = model.double(), y[:, 0] / 20 + X.mean((1, 2, 3))
    for layer, features in ((None, model[:4](X)), ("1", model[:2](X).mean((2, 3)))):
        head, features = (
            nets.FeatureGP(model, batches(X, y), layer=layer, gp=given),
            features.detach(),
        )
        np.testing.assert_allclose(head.features(X), features)
        gp = GPRegressor(kernel="se").fit(features, y)
        assert head.evidence_.estimate == pytest.approx(gp.evidence_.estimate, abs=1e-3)
        np.testing.assert_allclose(
            head.predict(X, return_std=True), gp.predict(features, return_std=True), atol=1e-3
        )
    assert not hasattr(given, "evidence_")
    head = nets.FeatureGP(model, batches(X, (y > 0).long()), layer="1")
    assert isinstance(head.gp_, GPClassifier) and head.predict_proba(X).shape == (40, 2)
    with pytest.raises(ValueError, match="Unknown layer 'fc'"):
        nets.FeatureGP(model, batches(X, y), layer="fc")


def test_tasks_that_are_convolutions_teach_a_layer_to_convolve():
    torch.manual_seed(0)
    bands = torch.stack([torch.eye(10)[shift : shift + 8] for shift in range(3)])
    inputs, filters = torch.randn(100, 12, 10), torch.randn(100, 3)
    tasks = [(x, x @ torch.tensordot(f, bands, 1).T) for x, f in zip(inputs, filters, strict=True)]
    layer = nets.SharedLinear(10, 8, 3)
    losses = nets.learn_sharing(layer, tasks, steps=150, learning_rate=0.05)
    basis = torch.linalg.qr(layer.patterns.flatten(1).T).Q
    assert torch.linalg.svdvals(bands.flatten(1) @ basis / 8**0.5).min() > 0.98
    assert losses[-1] < losses[0] / 10 and not layer.patterns.requires_grad
    with pytest.raises(ValueError, match="no SharedLinear"):
        nets.learn_sharing(nn.Linear(10, 8), tasks)
