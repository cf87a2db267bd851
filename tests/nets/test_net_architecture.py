"""Sharing and widths that the evidence chooses."""

import pytest
import torch
from torch import nn

from occamgp import nets
from occamgp.nets.relevance import Level


def test_effective_parameters_match_the_dense_joint_posterior():
    torch.manual_seed(0)
    level, outputs, inputs = (
        Level(nn.Linear(3, 2, bias=False), 2),
        torch.rand(2).double(),
        torch.rand(3).double(),
    )
    level.set_prior(torch.tensor([2.0, 0.5, 0.1]).double(), outputs, inputs)
    left, right = (torch.randn(size, 5).double().cov() for size in (2, 3))
    found = level.determined([(left, right), (3 * left, right)], outputs, inputs)
    G, eye = torch.kron(left, right), torch.eye(6).double()
    paths = torch.kron(torch.tensor([[1.0, 1, 0], [1, 0, 1]]).double(), eye)
    prior = torch.kron(level.variances, torch.kron(outputs, inputs))
    posterior = (paths.T @ torch.block_diag(G, 3 * G) @ paths + prior.reciprocal().diag()).inverse()
    each = (1 - posterior.diag() / prior).view(3, 2, 3)
    torch.testing.assert_close(
        [found.parts, found.outputs, found.inputs],
        [each.sum((1, 2)), each.sum((0, 2)), each.sum((0, 1))],
    )


def test_tasks_of_the_same_features_share_them_and_learn_from_each_other():
    torch.manual_seed(0)
    X = torch.randn(1400, 12)
    features = (X @ torch.randn(12, 3) / 3).tanh()
    y = {name: features @ torch.randn(3) + 0.1 * torch.randn(1400) for name in "abcd"}
    known = {
        name: each[:400].where(torch.arange(400) % 4 == i, torch.nan)
        for i, (name, each) in enumerate(y.items())
    }
    trunk, heads = (
        nn.Sequential(nn.Linear(12, 16), nn.Tanh()),
        {name: nn.Linear(16, 1) for name in y},
    )
    before = trunk[0].weight.clone()
    found = nets.learn_architecture(trunk, [(X[:400], known)], heads=heads, epochs=2500)
    first, *others = found.shared["0"]
    assert len(others) >= 2 and all(
        found.model[each][0] is found.model[first][0] for each in others
    )
    assert found.widths["0"] <= 8 and trunk[0].weight.equal(before) and "shared by" in str(found)
    for name, outputs in found.model(X[400:]).items():
        assert (outputs[:, 0] - y[name][400:]).std() < 0.14


def test_a_convolution_is_narrowed_into_a_plain_sequential():
    torch.manual_seed(0)
    X = torch.randn(400, 1, 8)
    y = (X[:, 0].diff().relu().sum(1) > 3.9).long()
    model = nn.Sequential(nn.Conv1d(1, 16, 2), nn.ReLU(), nn.Flatten(), nn.Linear(112, 2))
    found = nets.learn_architecture(model, [(X[:300], y[:300])], epochs=400)
    assert (
        type(found.model) is nn.Sequential and found.model[0].out_channels == found.widths["0"] < 16
    )
    assert (found.model(X[300:]).argmax(1) == y[300:]).float().mean() > 0.85
    with pytest.raises(ValueError, match="'1' is a BatchNorm1d"):
        nets.learn_architecture(
            nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), [(X[:, 0], y)]
        )
