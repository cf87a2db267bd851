"""Dense Laplace algebra for small networks, by autograd's Jacobians and nothing of occamgp's."""

import math

import torch
from torch import nn


def batches(X, y, size=7):
    return list(zip(X.split(size), y.split(size), strict=True))


def problem(shape, outputs, *, rows=20, classes=False, seed=0):
    torch.manual_seed(seed)
    X = torch.randn(rows, *shape, dtype=torch.float64)
    return X, torch.randint(outputs, (rows,)) if classes else torch.randn(rows, outputs).double()


def jacobian(model, X):
    """Outputs (N, C), Jacobian (N, C, P), and each weight's value and owner, in eval mode."""
    named = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    outputs, weights = model.eval()(X).reshape(len(X), -1), [each for _, each in named]
    lines = [
        torch.autograd.grad(each, weights, retain_graph=True, materialize_grads=True)
        for each in outputs.ravel()
    ]
    J = torch.stack([torch.cat([part.reshape(-1) for part in line]) for line in lines])
    owners = [name.rpartition(".")[0] for name, each in named for _ in range(each.numel())]
    values = torch.cat([each.detach().reshape(-1) for each in weights])
    return outputs.detach(), J.unflatten(0, outputs.shape), values, owners


def likelihood(outputs, y, noise):
    """Its logarithm, and its Hessians (N, C, C)."""
    if noise is None:
        p = outputs.softmax(1)
        value = -nn.functional.cross_entropy(outputs, y, reduction="sum")
        return value, p.diag_embed() - p[:, :, None] * p[:, None]
    value = torch.distributions.Normal(outputs, math.sqrt(noise)).log_prob(y.view_as(outputs)).sum()
    return value, torch.eye(outputs.shape[1]).double().expand(len(y), -1, -1) / noise


def laplace(model, X, y, precision, noise, *, diagonal=False):
    """The evidence and the posterior covariance. `precision` is a number or a dict by layer."""
    outputs, J, weights, owners = jacobian(model, X)
    value, hessians = likelihood(outputs, y, noise)
    d = weights.new_tensor(
        [precision[n] if isinstance(precision, dict) else precision for n in owners]
    )
    G = torch.einsum("ncp,ncd,ndq->pq", J, hessians, J)
    H = (G.diag().diag() if diagonal else G) + d.diag()
    return float(value - (d * weights**2 - d.log()).sum() / 2 - H.logdet() / 2), H.inverse()


def kronecker(model, X, y, precision, noise):
    """As `laplace`, for an nn.Sequential, with each bias as the last column of its weight."""
    outputs, _, weights, _ = jacobian(model, X)
    value, hessians = likelihood(outputs, y, noise)
    blocks, order = [], []
    for number, layer in enumerate(model):
        if not isinstance(layer, nn.Linear | nn.Conv2d):
            continue
        given = model[:number](X).detach()
        K = torch.stack(
            [
                torch.autograd.functional.jacobian(model[number + 1 :], row[None])[0, :, 0]
                for row in layer(given).detach()
            ]
        )
        K = K.reshape(*K.shape[:3], -1)
        if isinstance(layer, nn.Conv2d):
            sizes = layer.kernel_size, layer.dilation, layer.padding, layer.stride
            given = nn.functional.unfold(given, *sizes).mT.flatten(0, 1)
        a = torch.cat([given, torch.ones(len(given), 1)], 1)
        B = torch.einsum("ncot,ncd,ndpt->op", K, hessians, K)
        blocks.append(torch.kron(B.contiguous(), a.T @ a / len(a)))
        places = len(order) + torch.arange(len(blocks[-1]))
        weight, bias = places.split(layer.weight.numel())
        order += torch.cat([weight.view(len(bias), -1), bias[:, None]], 1).ravel().tolist()
    back = torch.tensor(order).argsort()
    H = torch.block_diag(*blocks)[back][:, back] + precision * torch.eye(len(order))
    prior = (len(order) * math.log(precision) - precision * weights @ weights) / 2
    return float(value + prior - H.logdet() / 2), H.inverse()
