"""A network's invariances: gradients against finite differences, and whole runs on a toy."""

import math

import pytest
import torch
from net_oracles import batches, laplace, problem
from torch import nn

from occamgp import nets
from occamgp.nets.approximation import Problem, Setting
from occamgp.nets.averaging import Copies, InvariantNet
from occamgp.nets.baselines import hypergradient
from occamgp.nets.batches import Batches
from occamgp.nets.range_methods import LastLayer, WholeEvidence, evidence_gradient
from occamgp.transforms import Affine, Brightness, Contrast, Transform
from occamgp.transforms.base import Chain


class Spin(Transform):
    """Turns points of the plane."""

    limits = {"angle": math.pi}  # noqa: RUF012

    def forward(self, images, angle):
        x, y = images.split(1, dim=3)
        return torch.cat([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], 3)


def averaged(*, classes, parts=None, norm=False):
    X, y = problem((1, 4, 4), 3, classes=classes, rows=12)
    middle = nn.LayerNorm(8) if norm else nn.Identity()
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), middle, nn.Linear(8, 3))
    chain = Chain(parts or [Brightness(), Contrast()])
    copies = Copies(chain, torch.linspace(0.2, 0.4, len(chain.names)).double(), 4, signals=False)
    return X, y, model.double(), copies


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize(("layers", "norm"), [("all", False), ("all", True), ("last", False)])
def test_the_evidences_gradient_matches_finite_differences(classes, layers, norm):
    X, y, model, copies = averaged(classes=classes, norm=norm)
    given = Problem(model, Batches(batches(X, y)), likelihood="auto", layers=layers, views=copies)
    setting = Setting(0.5 + torch.rand(len(given.names)).double().numpy(), 1.0 if classes else 0.3)
    found, start = given.approximation(), copies.ranges
    gradient = evidence_gradient(found, setting, copies, sampled=False)
    if classes and not norm:
        draws = torch.stack(
            [evidence_gradient(found, setting, copies, sampled=True) for _ in range(40)]
        )
        assert ((draws.mean(0) - gradient).abs() < 4 * draws.std(0) / 40**0.5).all()
    for step in 1e-6 * torch.eye(2).double():
        values = []
        for copies.ranges in (start + step, start - step):
            values.append(given.approximation().evaluate(setting)[0])
        assert (values[0] - values[1]) / 2 == pytest.approx(float(gradient @ step), rel=1e-5)


@pytest.mark.parametrize("parts", [[Affine()], [Affine(), Contrast()]])
def test_an_averaged_network_has_the_evidence_of_its_own_jacobian(parts):
    X, y, model, copies = averaged(classes=True, parts=parts)
    net = InvariantNet(model, copies, (4, 4, 1), [copies.ranges])
    found = nets.laplace_evidence(net, batches(X, y), curvature="full", prior_precision=2.0)
    assert found.estimate == pytest.approx(laplace(net, X, y, 2.0, None)[0])
    one_by_one = [copies.chain.apply(X, copies.ranges, line[None]) for line in copies.noise]
    torch.testing.assert_close(copies(X), torch.stack(one_by_one))


def test_the_last_layers_phase_finds_the_exact_evidence_and_changes_no_weight():
    X, y, model, copies = averaged(classes=False)
    before = nn.utils.parameters_to_vector(model.parameters()).clone()
    method = LastLayer(
        Problem(model, Batches(batches(X, y)), likelihood="auto", views=copies), copies
    )
    for _ in range(2):
        method.gradient()
    method._solve()
    features = model[:-1](copies(X).flatten(0, 1)).view(4, 12, 8).mean(0).detach()
    K = (features @ features.T + 1) / method._setting.precisions[
        0
    ] + method._setting.noise * torch.eye(12)
    exact = torch.distributions.MultivariateNormal(0 * y[:, 0], K).log_prob(y.T).sum()
    assert method.value() == pytest.approx(float(exact), rel=1e-6)
    WholeEvidence(method.problem, copies).gradient()
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), before)


def test_the_hypergradient_of_ridge_regression():
    (X, y), (new_X, new_y) = problem((3,), 1, rows=50), problem((3,), 1, seed=1)

    def solved(ridge):
        return torch.linalg.solve(X.T @ X + ridge.diag(), X.T @ y)

    ridge = torch.tensor([3.0, 10.0, 30.0], dtype=torch.float64, requires_grad=True)
    (true,) = torch.autograd.grad((new_X @ solved(ridge) - new_y).square().sum(), ridge)
    w = solved(ridge).detach().requires_grad_()
    training = (X @ w - y).square().sum() + ridge @ w[:, 0].square()
    found = hypergradient(training, (new_X @ w - new_y).square().sum(), [w], ridge, terms=60)
    torch.testing.assert_close(found, true)


def points(*, symmetric, seed=0):
    torch.manual_seed(seed)
    X = torch.randn(96, 2)
    return batches(X, (X.norm(dim=1) > 1.2 if symmetric else X[:, 0] * X[:, 1] > 0).long(), 48)


@pytest.mark.parametrize("method", ["laplace", "last_layer", "augerino", "implicit"])
def test_each_method_widens_a_true_symmetry_and_not_a_false_one(method):
    def learned(symmetric):
        given = {"validation": points(symmetric=symmetric, seed=1)} if method == "implicit" else {}
        # At the usual reward, so few rows leave it to chance whether the range gets going.
        given |= {"reward": 0.05} if method == "augerino" else {}
        loader = points(symmetric=symmetric)
        model = nn.Sequential(nn.Linear(2, 16), nn.Softplus(4), nn.Linear(16, 2))
        given |= {"transforms": Spin(), "copies": 8, "epochs": 40, "learning_rate": 0.1}
        return nets.learn_invariances(model, loader, method=method, **given)

    wide, narrow = learned(True), learned(False)
    # Validation rows stop asking for more once they are fitted.
    assert wide.invariances_["angle"] > (0.4 if method == "implicit" else 1.4)
    assert narrow.invariances_["angle"] < min(0.9, wide.invariances_["angle"])
    assert wide.history_["angle"][0] < 0.2
    assert (wide.evidence_ is None) == (method in ("augerino", "implicit"))
    X, y = points(symmetric=True, seed=2)[0]
    assert (wide(X).argmax(1) == y).float().mean() > 0.85
    moved = wide.augmenter()(X)
    torch.testing.assert_close(moved.norm(dim=1), X.norm(dim=1))
    assert (moved - X).norm(dim=1).mean() > 0.3 * wide.invariances_["angle"]


def test_fixed_ranges_stay_and_the_result_opens_from_its_state():
    X, y, model, _ = averaged(classes=True)
    given = {
        "transforms": Affine(rotation=0.3, shear=0, fixed="rotation"),
        "copies": 2,
        "epochs": 2,
    }
    net = nets.learn_invariances(model, batches(X, y), **given)
    assert (net.invariances_["rotation"], net.invariances_["shear"]) == (0.3, 0)
    assert net.history_["shift_x"][0] != net.invariances_["shift_x"]
    assert net.float()(X).dtype == torch.float32 and net.augmenter()(X).shape == X.shape


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "implicit"}, "needs validation"),
        ({"validation": []}, "uses no validation rows"),
        ({"reward": 0.1}, "Only method='augerino'"),
        ({"copies": 3}, "must be even"),
        ({"transforms": None}, "no transforms"),
        ({"method": "last_layer"}, "remove what follows it"),
    ],
)
def test_bad_options_are_named(given, message):
    X, y, model, _ = averaged(classes=True)
    with pytest.raises(ValueError, match=message):
        nets.learn_invariances(model.append(nn.LogSoftmax(1)), batches(X, y), **given)


def test_ctrl_c_keeps_the_ranges_so_far(monkeypatch):
    def interrupting(self, progress):
        if "round 3 " in progress.stage:
            raise KeyboardInterrupt

    X, y, model, _ = averaged(classes=True)
    monkeypatch.setattr("occamgp.runtime.progress.Display.show", interrupting)
    with pytest.raises(KeyboardInterrupt) as caught:
        nets.learn_invariances(model, batches(X, y), transforms="brightness", epochs=20, copies=2)
    net = caught.value.network
    history = net.history_["brightness"]
    assert len(history) == 4 and history[-1] != history[0]
    assert model.invariances_ == net.invariances_ == {"brightness": history[-1]}
    assert net.model is model and net(X).shape == (12, 3) and not net.training


def test_a_flip_that_the_labels_ignore_is_learned_and_the_other_is_not():
    torch.manual_seed(0)
    shapes, y = torch.randn(4, 1, 4, 4), torch.arange(120) % 4
    shapes[1], shapes[3] = shapes[0].flip(1), shapes[2].flip(1)
    X = shapes[y] + 0.7 * torch.randn(120, 1, 4, 4)
    X = X.where(torch.rand(120, 1, 1, 1) < 0.5, X.flip(3))
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    found = nets.learn_invariances(
        model, [{"pixels": X, "label": y}], transforms="flips", copies=4, epochs=150
    )
    assert found.invariances_["horizontal_flip"] > 0.8 > 0.2 > found.invariances_["vertical_flip"]
