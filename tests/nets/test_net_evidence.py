"""A network's Laplace evidence and predictions, against dense algebra."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from net_oracles import batches, jacobian, kronecker, laplace, problem
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from occamgp import GPRegressor, compare, nets
from occamgp.nets import batches as reading
from occamgp.nets import network, whole

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def mlp(inputs=3, outputs=4):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs)).double()


def cnn():
    first = nn.Conv2d(2, 3, 3, padding=1, stride=2), nn.Tanh()
    second = nn.Conv2d(3, 3, (2, 1), dilation=2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(24, 4)).double()


NETWORKS = {"mlp": (mlp, (3,)), "wide": (lambda: mlp(25), (25,)), "cnn": (cnn, (2, 7, 7))}


@pytest.mark.parametrize("curvature", ["full", "kron"])
@settings(max_examples=8)
@given(seed=st.integers(0, 999), rows=st.integers(2, 30), d=st.floats(0.01, 100))
def test_it_is_exact_for_a_linear_model_with_gaussian_noise(curvature, seed, rows, d):
    (X, y), noise = problem((6,), 2, rows=rows, seed=seed), 0.3
    features, model = nn.functional.pad(X, (0, 1), value=1.0), nn.Linear(6, 2).double()
    K = features @ features.T / d + noise * torch.eye(rows).double()
    mode = (features.T @ torch.linalg.solve(K, y) / d).T
    model.load_state_dict({"weight": mode[:, :-1], "bias": mode[:, -1]})
    exact = torch.distributions.MultivariateNormal(0 * y[:, 0], K).log_prob(y.T).sum()
    held = {"prior_precision": d, "noise_variance": noise}
    found = nets.laplace_evidence(model, batches(X, y), curvature=curvature, **held)
    assert found.estimate == pytest.approx(float(exact), rel=1e-9)
    assert (found.lower, found.upper) == (-np.inf, np.inf) and np.isnan(found.stderr)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("noise", [0.3, None])
@pytest.mark.parametrize(
    ("curvature", "rows"), [("full", 4), ("full", 90), ("diag", 9), ("kron", 9)]
)
def test_evidence_and_predictions_match_dense_algebra(name, noise, curvature, rows, monkeypatch):
    monkeypatch.setattr(network, "_ENTRIES", 20_000)  # so that there are several chunks
    monkeypatch.setattr(whole, "BLOCK", 40)
    make, shape = NETWORKS[name]
    (X, y), model = problem(shape, 4, rows=rows, classes=noise is None), make()
    if curvature == "kron":
        precision, (value, covariance) = 2.0, kronecker(model, X, y, 2.0, noise)
    else:
        precision = {n: 1.0 + int(n) for n, m in model.named_children() if hasattr(m, "weight")}
        value, covariance = laplace(model, X, y, precision, noise, diagonal=curvature == "diag")
    held = {"prior_precision": precision, "noise_variance": noise}
    fitted = nets.Laplace(model, batches(X, y), curvature=curvature, **held)
    assert fitted.evidence_.estimate == pytest.approx(value, rel=1e-7)
    new = torch.randn(3, *shape).double()
    means, J, _, _ = jacobian(model, new)
    spread = J @ covariance @ J.mT
    draws = fitted.sample_functions(400)(new) - means
    white = torch.linalg.solve_triangular(
        torch.linalg.cholesky(spread), draws[..., None], upper=False
    )
    assert white.mean().abs() < 0.1 and 0.85 < white.square().mean() < 1.15
    if noise is None:
        torch.testing.assert_close(fitted.predict(new), means.argmax(1))
    else:
        variances = spread.diagonal(dim1=1, dim2=2)
        torch.testing.assert_close(fitted.predict(new), means)
        torch.testing.assert_close(fitted.predict(new, return_std=True)[1] ** 2, variances + noise)
        torch.testing.assert_close(
            fitted.predict(new, return_std=True, latent=True)[1] ** 2, variances
        )


class Scaled(nn.Linear):
    def forward(self, inputs):
        return 3 * super().forward(inputs)


class Wired(nn.Module):
    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring, self.parts = wiring, nn.ModuleDict(parts)

    def forward(self, inputs):
        return self.wiring(inputs, **self.parts)


def tied():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def frozen_bias():
    model = mlp()
    model[0].bias.requires_grad_(False)
    return model


def followed(*layers, size):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(size, 2))


FACTORED = {
    "in place": (lambda: followed(nn.Linear(3, 4), nn.ReLU(True), nn.Dropout(), size=8), (2, 3)),
    "frozen bias": (frozen_bias, (3,)),
    "signal": (
        lambda: followed(nn.Conv1d(2, 2, 3, padding="same", padding_mode="circular"), size=10),
        (2, 5),
    ),
    "volume": (lambda: followed(nn.Conv3d(1, 2, 2), size=16), (1, 3, 3, 3)),
}
OTHERS = {
    "groups": (lambda: followed(nn.Conv2d(2, 2, 2, groups=2), size=8), (2, 3, 3)),
    "subclass": (lambda: followed(Scaled(3, 4), size=4), (3,)),
    "tied": (tied, (3,)),
    "twice": (lambda: Wired(lambda x, a: a(a(x).tanh()), a=nn.Linear(3, 3)), (3,)),
    "unused": (lambda: Wired(lambda x, a, b: a(x), a=nn.Linear(3, 3), b=nn.Linear(1, 1)), (3,)),
    "rows second": (
        lambda: Wired(lambda x, a: a(x.transpose(0, 1)).tanh().sum(0), a=nn.Linear(2, 2)),
        (3, 2),
    ),
    "recurrent": (
        lambda: Wired(lambda x, a: a(x)[0][:, -1], a=nn.LSTM(2, 2, batch_first=True)),
        (3, 2),
    ),
    "attention": (
        lambda: Wired(
            lambda x, a: a(x, x, x)[0].mean(1), a=nn.MultiheadAttention(2, 1, batch_first=True)
        ),
        (3, 2),
    ),
}


@pytest.mark.parametrize("name", FACTORED | OTHERS)
def test_every_kind_of_layer_has_its_exact_curvature(name):
    make, shape = (FACTORED | OTHERS)[name]
    model = make().double()
    X, y = problem(shape, model.eval()(torch.zeros(2, *shape).double()).shape[1], rows=5)
    held = {"prior_precision": 2.0, "noise_variance": 0.5}
    for curvature in ("full", "diag"):
        found = nets.laplace_evidence(model.train(), batches(X, y), curvature=curvature, **held)
        true, _ = laplace(model, X, y, 2.0, 0.5, diagonal=curvature == "diag")
        assert found.estimate == pytest.approx(true, rel=1e-8)
    # Kronecker factors have the whole matrix's trace, which is all that a strong prior feels.
    held["prior_precision"] = 1e4
    found = nets.Laplace(model, batches(X, y), curvature="kron", **held).evidence_.estimate
    assert name in FACTORED or found == pytest.approx(laplace(model, X, y, 1e4, 0.5)[0], abs=1e-4)


def test_the_last_layer_is_a_linear_model_on_its_features():
    (X, y), model = problem((2, 7, 7), 4), cnn()
    held = {"prior_precision": 3.0, "noise_variance": 0.5}
    found = nets.laplace_evidence(model, batches(X, y), layers="last", **held)
    assert found.estimate == pytest.approx(
        laplace(model[-1], model[:-1](X).detach(), y, 3.0, 0.5)[0]
    )


@pytest.mark.parametrize(("curvature", "rows"), [("kron", 30), ("full", 5), ("full", 90)])
def test_what_is_left_out_maximises_the_evidence(curvature, rows):
    (X, y), model = problem((25,), 4, rows=rows), mlp(25)
    best = nets.Laplace(model, batches(X, y), curvature=curvature)

    def at(first, second, noise):
        precisions = np.array([first, second]) * list(best.prior_precision_.values())
        held = {"prior_precision": precisions, "noise_variance": noise * best.noise_variance_}
        return nets.laplace_evidence(model, batches(X, y), curvature=curvature, **held).estimate

    assert at(1, 1, 1) == pytest.approx(best.evidence_.estimate)
    assert all(
        at(*f) < best.evidence_.estimate for f in 1 + 0.03 * np.vstack([np.eye(3), -np.eye(3)])
    )
    partly = nets.Laplace(model, batches(X, y), curvature=curvature, prior_precision={"0": 7})
    assert partly.prior_precision_["0"] == 7 and partly.evidence_.estimate < at(1, 1, 1)


def test_the_model_is_left_as_found_and_later_changes_do_not_reach_the_posterior():
    model = followed(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), size=4)
    (X, y), before = problem((3,), 2), copy.deepcopy(model.state_dict())
    model[2].eval()
    with torch.inference_mode():
        fitted = nets.Laplace(model, batches(X, y), curvature="full")
        mean, std = fitted.predict(X, return_std=True)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert [each.training for each in model[:3]] == [True, True, False]
    assert all(each.grad is None for each in model.parameters())
    assert not any(each._forward_hooks for each in model.modules())
    assert mean.dtype == std.dtype == torch.float32
    nn.init.zeros_(model[0].weight)
    torch.testing.assert_close(fitted.predict(X, return_std=True), (mean, std))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_modules_with_two_names_or_weight_norm_survive_and_the_posterior_pickles():
    twice = nn.Linear(3, 3)
    model = nn.Sequential(twice, nn.Tanh(), twice, nn.utils.weight_norm(nn.Linear(3, 4)))
    before, plain = list(model.parameters()), model[3].weight
    fitted = nets.Laplace(model, ROWS)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert model[3].weight is plain
    fitted = nets.Laplace(mlp(), ROWS, curvature="kron")
    found = fitted.predict(X, return_std=True)
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(fitted)).predict(X, return_std=True), found
    )


def test_a_head_that_starts_at_zero_hides_no_tied_weights():
    model = nn.Sequential(tied(), nn.Linear(3, 4))
    nn.init.zeros_(model[1].weight)
    assert not network.Network(model.double(), X).layers[0].factored


def test_chunks_allow_for_the_layers_that_are_held_fixed():
    model = nn.Sequential(
        nn.Conv2d(1, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    )
    rows = network.Network(model, torch.zeros(3, 1, 64, 64), last=True).chunk(1)
    assert rows * 8 * 64 * 64 <= network._ENTRIES


def test_batches_of_any_size_order_or_precision_give_one_answer(monkeypatch):
    (X, y), model = problem((3,), 4, classes=True), mlp()
    whole_batch = nets.laplace_evidence(model, [(X, y)])
    monkeypatch.setattr(reading, "_MOST_KEPT", 100)  # so that the loader is read again
    loader = DataLoader(TensorDataset(X, y[:, None].int()), batch_size=1, shuffle=True)
    for kind, error in ((torch.float32, 1e-5), (torch.bfloat16, 2e-2)):
        found = nets.laplace_evidence(model.to(kind), loader)
        assert found.estimate == pytest.approx(whole_batch.estimate, rel=error)
        assert (found.targets, found.measure) == (whole_batch.targets, "probability")


def test_compare_takes_networks_and_gps_but_not_the_evidences_of_two_curvatures():
    X, y = problem((3,), 1)
    net, gp = nets.Laplace(mlp(3, 1), batches(X, y)), GPRegressor(kernel="se").fit(X, y[:, 0])
    ranking = compare({"net": net, "gp": gp})
    assert ranking.verdicts == ("open",) and "left out" in str(ranking)
    scores = [each.leave_one_out().log_density.mean() for each in (net, gp)]
    assert ranking.left_out == pytest.approx(sorted(scores, reverse=True))
    assert "no guide" in str(compare([net.evidence_, gp]))
    with pytest.raises(ValueError, match="same curvature"):
        compare([net.evidence_, nets.laplace_evidence(mlp(3, 1), batches(X, y), curvature="diag")])


class Spent(IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


X, Y = problem((3,), 4)
ROWS, LABELS, BROKEN = batches(X, Y), torch.arange(20) % 5, mlp()
nn.init.constant_(BROKEN[0].bias, torch.nan)
HUGE = nn.Sequential(nn.Linear(3, 800), nn.Linear(800, 800), nn.Linear(800, 4))
BAD = {
    "only once; give a DataLoader": lambda: (mlp(), iter(ROWS), {}),
    "read only once": lambda: (mlp(), DataLoader(Spent(zip(X, Y, strict=True)), 4), {}),
    "must give batches": lambda: (mlp(), TensorDataset(X, Y), {}),
    "holds tensors": lambda: (mlp(), (X, Y), {}),
    "dict with the key 'labels'": lambda: (mlp(), [{"x": X, "answer": Y}], {}),
    "remove its sigmoid": lambda: (mlp(3, 1).append(nn.Sigmoid()), [(X, LABELS % 2.0)], {}),
    "no rows": lambda: (mlp(), [], {}),
    "targets of batch 2 hold NaN": lambda: (mlp(), [(X, Y), (X, Y * torch.nan)], {}),
    r"shape \(2,\), and the target has shape \(4,\)": lambda: (mlp(3, 2), ROWS, {}),
    "from 0 to 3, but one is 4": lambda: (mlp(), [(X, LABELS)], {}),
    "one output for each class": lambda: (mlp(3, 1), [(X, LABELS)], {}),
    "fails on inputs of shape": lambda: (mlp(2), ROWS, {}),
    "the loss, are NaN": lambda: (BROKEN, ROWS, {}),
    "one tensor of floats": lambda: (nn.GRU(3, 4), ROWS, {}),
    "depends on the other rows": lambda: (nn.Sequential(mlp(), nn.Softmax(0)), ROWS, {}),
    "remove its softmax": lambda: (mlp(3, 5).append(nn.Softmax(1)), [(X, LABELS)], {}),
    "no trainable": lambda: (mlp().requires_grad_(False), ROWS, {}),
    "GB of memory.*curvature='kron'": lambda: (
        HUGE,
        [(X.repeat(9000, 1), Y.repeat(9000, 1))],
        {"curvature": "full"},
    ),
    "Did you mean 'kron'": lambda: (mlp(), ROWS, {"curvature": "kronecker"}),
    "Unknown layer '1'": lambda: (mlp(), ROWS, {"prior_precision": {"1": 2}}),
    "3 values for the layers": lambda: (mlp(), ROWS, {"prior_precision": [1, 2, 3]}),
    "softmax has no noise": lambda: (mlp(3, 5), [(X, LABELS)], {"noise_variance": 1}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    model, loader, options = BAD[message]()
    with pytest.raises(ValueError, match=message):
        nets.laplace_evidence(model, loader, **options)
