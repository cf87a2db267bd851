"""A network's left-out rows and its linearisation's evidence, against the GP that it is."""

import pytest
import torch
from net_oracles import batches, jacobian, problem
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from occamgp import compare, nets
from occamgp.nets import left_out, tangent

HELD = {"prior_precision": 2.0, "noise_variance": 0.3}


def normal(K, y):
    return float(
        torch.distributions.MultivariateNormal(0 * y, K + 0.3 * torch.eye(len(y))).log_prob(y)
    )


def as_gp(model, X, y):
    """The linearisation's kernel, and the targets less its prior mean."""
    outputs, J, weights, _ = jacobian(model, X)
    J = J.flatten(0, 1)
    return J @ J.T / 2, (y - outputs).ravel() + J @ weights


@pytest.mark.parametrize("kept", [2**25, 10])
def test_leaving_out_is_exact_for_a_linear_model_at_its_mode(kept, monkeypatch):
    monkeypatch.setattr(left_out, "_MOST_KEPT", kept)
    (X, y), model = problem((5,), 2), nn.Linear(5, 2, bias=False).double()
    model.weight.data = torch.linalg.solve(X.T @ X + 0.6 * torch.eye(5), X.T @ y).T
    found, inverse = (
        nets.Laplace(model, batches(X, y), **HELD).leave_one_out(),
        (X @ X.T / 2 + 0.3 * torch.eye(20)).inverse(),
    )
    mean, std = y - inverse @ y / inverse.diag()[:, None], inverse.diag()[:, None].rsqrt()
    torch.testing.assert_close(torch.tensor(found.mean), mean)
    true = torch.distributions.Normal(mean, std).log_prob(y).sum(1)
    torch.testing.assert_close(torch.tensor(found.log_density), true)


def test_a_labels_left_out_score_is_that_of_fitting_again():
    torch.manual_seed(0)
    X = torch.randn(60, 6).double()
    y = (X[:, 0] + torch.randn(60) > 0).double()

    def mode(rows):
        w = torch.zeros(6).double()
        for _ in range(12):
            p = (X[rows] @ w).sigmoid()
            w += torch.linalg.solve(
                X[rows].T * p * (1 - p) @ X[rows] + torch.eye(6), X[rows].T @ (y[rows] - p) - w
            )
        return w

    model = nn.Linear(6, 1, bias=False).double()
    model.weight.data = mode(slice(None))[None]
    true = torch.stack([X[i] @ mode(torch.arange(60) != i) for i in range(60)])
    found = nets.Laplace(model, [(X, y)], prior_precision=1.0).leave_one_out().log_density
    torch.testing.assert_close(
        torch.tensor(found), functional.logsigmoid(true * (2 * y - 1)), atol=0.02, rtol=0.02
    )


def test_the_conditional_evidence_is_the_linearisations(monkeypatch):
    monkeypatch.setattr(tangent, "_GAIN", 0.0)
    (X, y), model = (
        problem((3,), 1),
        nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double(),
    )
    K, shown = as_gp(model, X, y)
    found = nets.Laplace(model, batches(X, y), **HELD).conditional_evidence(12, shuffles=0)
    assert found.estimate == pytest.approx(
        normal(K, shown) - normal(K[:12, :12], shown[:12]), abs=1e-5
    )
    assert found.rows == 8


def test_with_normalisation_the_evidence_is_the_linearisations_whatever_the_weights_length():
    X, y = problem((3,), 1)
    model = nn.Sequential(
        nn.Linear(3, 4), nn.LayerNorm(4, eps=1e-12), nn.Tanh(), nn.Linear(4, 1)
    ).double()
    found = nets.laplace_evidence(model, batches(X, y), **HELD)
    assert found.estimate == pytest.approx(normal(*as_gp(model, X, y)), abs=1e-4)
    for each in model[0].parameters():
        each.data *= 10
    longer = nets.laplace_evidence(
        model, batches(X, y), noise_variance=0.3, prior_precision=[0.02, 2, 2]
    )
    assert longer.estimate == pytest.approx(found.estimate, abs=1e-4)


def test_an_overconfident_network_is_softened_and_the_better_network_ranks_first():
    digits = load_digits()
    order = torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    X, y = torch.tensor(digits.data / 8 - 0.6).float()[order], torch.tensor(digits.target)[order]
    noisy = y.where(torch.arange(1797) % 8 > 0, y.roll(1))
    torch.manual_seed(0)
    model, rows = (
        nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10)),
        [(X[:400], noisy[:400])],
    )
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(200):
        optimiser.zero_grad()
        functional.cross_entropy(model(rows[0][0]), rows[0][1]).backward()
        optimiser.step()
    overfitted, logits = nets.Laplace(model, rows), model(X[400:]).detach()
    losses = [float(functional.cross_entropy(logits / t, noisy[400:])) for t in (1, 1.5, 2, 3, 4)]
    ours = functional.nll_loss(overfitted.predict_proba(X[400:]).log(), noisy[400:])
    assert ours < min(losses) + 0.15 * (losses[0] - min(losses))
    trained = nets.train(nn.Linear(64, 10), rows, epochs=200, learning_rate=0.03)
    assert compare({"overfitted": overfitted, "trained": trained}).names[0] == "trained"
