"""Networks, batches and heads as people write them, and their files."""

import copy
from types import SimpleNamespace

import pytest
import torch
from net_oracles import batches, jacobian, problem
from torch import nn
from torch.nn import functional

from occamgp import GPRegressor, load, nets, speed
from occamgp.storage import container

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Encoder(nn.Module):
    """Padded tokens to a label for the row, or for each token."""

    def __init__(self, *, each=False):
        super().__init__()
        self.embed, self.head, self.each = nn.Embedding(9, 4), nn.Linear(4, 3), each
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 1
        )

    def forward(self, input_ids, attention_mask):
        found = self.encoder(self.embed(input_ids), src_key_padding_mask=attention_mask == 0)
        return SimpleNamespace(logits=self.head(found if self.each else found[:, 0]))


def texts(*, each=False):
    """Two batches of different lengths."""
    torch.manual_seed(0)
    found = []
    for length in (4, 6):
        ids, mask = (
            torch.randint(9, (8, length)),
            (torch.arange(length) < torch.randint(2, 7, (8, 1))).long(),
        )
        labels = (ids % 3).masked_fill(mask == 0, -100) if each else ids[:, 0] % 3
        found.append(
            {"input_ids": ids, "attention_mask": mask, "labels": labels, "text": ["a"] * 8}
        )
    return found


def dense_evidence(model, X, log_likelihood, precision):
    """With the Hessian in the outputs from autograd."""
    outputs, J, weights, _ = jacobian(model, X)
    hessian = -torch.autograd.functional.hessian(
        lambda f: log_likelihood(f.view_as(outputs)), outputs.ravel()
    )
    G = J.flatten(0, 1).T @ hessian @ J.flatten(0, 1)
    volume = (torch.eye(len(G)) + G / precision).logdet()
    return float(log_likelihood(outputs) - precision * weights @ weights / 2 - volume / 2)


@pytest.mark.parametrize("each", [False, True])
def test_a_padded_transformer_with_dict_batches_runs_everywhere(each, tmp_path):
    loader, model = texts(each=each), Encoder(each=each)
    fitted = nets.train(
        model, loader, epochs=25, learning_rate=0.05, curvature="kron", random_state=0
    )
    new = loader[1]
    assert fitted.predict(new).shape == new["labels"].shape
    assert (
        fitted.predict_proba(new).shape
        == fitted.sample_functions(2)(new).shape[1:]
        == (*new["labels"].shape, 3)
    )
    fitted.save(tmp_path / "net")
    again = nets.Laplace.load(tmp_path / "net", Encoder(each=each))
    torch.testing.assert_close(again.predict_proba(loader[0]), fitted.predict_proba(loader[0]))
    assert speed.rank([model, Encoder(each=each)], loader, epochs=1).scores[0] < 10
    as_tuples = [(b["input_ids"], b["attention_mask"], b["labels"]) for b in loader]
    both = (
        nets.laplace_evidence(model, own, layers="last").estimate for own in (loader, as_tuples)
    )
    assert next(both) == pytest.approx(next(both))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sampling_and_a_gp_on_features_take_dict_batches(tmp_path):
    loader, model = texts(), Encoder()
    drawn = nets.sample_posterior(model, loader, layers="last", epochs=4, cycles=2)
    assert set(drawn.weights_) == {"head.weight", "head.bias"}
    assert drawn.predict_proba(loader[0]).shape == (8, 3)
    (head := nets.FeatureGP(model, loader)).save(tmp_path / "head")
    again = nets.FeatureGP.load(tmp_path / "head", Encoder())
    assert (again.predict_proba(loader[1]) == head.predict_proba(loader[1])).all()
    with pytest.raises(ValueError, match=r"nets.FeatureGP.load"):
        load(tmp_path / "head")


def test_one_logit_and_multi_label_heads_are_bernoulli():
    for units in (1, 3):
        (X, y), model = (
            problem((2,), units),
            nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, units)).double(),
        )
        y = (y > 0).double()
        fitted = nets.Laplace(model, batches(X, y.squeeze(1)), prior_precision=2.0)
        loss = functional.binary_cross_entropy_with_logits
        true = dense_evidence(model, X, lambda f, y=y, loss=loss: -loss(f, y, reduction="sum"), 2.0)
        assert fitted.evidence_.estimate == pytest.approx(true) and fitted.noise_variance_ is None
        assert fitted.predict_proba(X).shape == (20, units)


def test_labels_may_be_bools_or_bytes():
    X, model = problem((2,), 1)[0], nn.Linear(2, 1).double()
    both = (
        nets.Laplace(model, [(X, y)]).predict_proba(X)
        for y in (X[:, 0] > 0, (X[:, 0] > 0).double())
    )
    torch.testing.assert_close(*both)
    labels = torch.arange(150, 170, dtype=torch.uint8)
    assert nets.laplace_evidence(nn.Linear(2, 170), [(X, labels)]).rows == 20


def test_pixels_have_their_classes_first_and_some_are_ignored():
    X, model = problem((1, 3, 2), 1, rows=5)[0], nn.Conv2d(1, 3, 1).double()
    y = torch.randint(3, (5, 3, 2)).masked_fill(X[:, 0] > 1, -100)
    fitted = nets.Laplace(model, [(X, y)], prior_precision=2.0)
    true = dense_evidence(
        model, X, lambda f: -functional.cross_entropy(f.view(5, 3, 3, 2), y, reduction="sum"), 2.0
    )
    assert fitted.evidence_.estimate == pytest.approx(true)
    assert fitted.evidence_.rows == (y >= 0).sum()
    torch.testing.assert_close(fitted.predict(X), model(X).argmax(1))


class TwoHeads(nn.Sequential):
    def forward(self, inputs):
        found = super().forward(inputs)
        return {"size": found[:, 0], "kind": found[:, 1:]}


def test_several_heads_with_missing_targets_match_dense_algebra():
    (X, y), plain = (
        problem((2,), 1),
        nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 4)).double(),
    )
    size, kind = (
        y[:, 0].masked_fill(X[:, 0] > 0.5, torch.nan),
        torch.randint(3, (20,)).masked_fill(X[:, 1] > 0, -100),
    )

    def log_likelihood(f):
        normal = torch.distributions.Normal(f[size.isfinite(), 0], 0.5).log_prob(
            size[size.isfinite()]
        )
        return normal.sum() - functional.cross_entropy(f[:, 1:], kind, reduction="sum")

    loader = [(X, {"kind": kind, "size": size})]
    fitted = nets.Laplace(
        TwoHeads(*plain), loader, prior_precision=2.0, noise_variance={"size": 0.25}
    )
    assert fitted.evidence_.estimate == pytest.approx(dense_evidence(plain, X, log_likelihood, 2.0))
    means, stds = fitted.predict(X, return_std=True)
    assert stds["kind"] is None and stds["size"].min() > 0.5 and means["kind"].shape == (20,)
    assert fitted.predict_proba(X)["kind"].shape == (20, 3)


def test_each_output_learns_its_own_noise():
    torch.manual_seed(0)
    X, weights, noise = torch.randn(1300, 4), torch.randn(4, 2) / 2, torch.tensor([0.05, 0.5])
    y = X @ weights + noise * torch.randn(1300, 2)
    fitted = nets.train(nn.Linear(4, 2), [(X[:300], y[:300])], epochs=300, learning_rate=0.1)
    torch.testing.assert_close(fitted.noise_variance_.sqrt().float(), noise, rtol=0.12, atol=0)
    mean, std = fitted.predict(X[300:], return_std=True)
    inside = ((mean - y[300:]).abs() < 1.96 * std).float().mean(0)
    assert inside.min() > 0.91 and inside.max() < 0.98


def test_hundreds_of_classes_take_a_few_backward_passes():
    (X, y), model, passes = (
        problem((5,), 300, rows=3000, classes=True),
        nn.Linear(5, 300).double(),
        [],
    )
    outer = nn.Sequential(model, nn.Identity())
    outer[1].register_full_backward_hook(lambda *_: passes.append(1))
    found = nets.laplace_evidence(outer, [(X, y)], curvature="kron", prior_precision=1.0)
    p, a = model(X).softmax(1).detach(), functional.pad(X, (0, 1), value=1.0)
    spectrum = torch.outer(*map(torch.linalg.eigvalsh, (p.sum(0).diag() - p.T @ p, a.T @ a / 3000)))
    joint = (
        -functional.cross_entropy(model(X), y, reduction="sum")
        - sum(w.square().sum() for w in model.parameters()) / 2
    )
    volume = float(spectrum.log1p().sum())
    assert (
        2 * (joint.item() - found.estimate) == pytest.approx(volume, rel=0.02) and len(passes) < 40
    )


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, in plain parameters."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(12, 12).requires_grad_(False)
        self.replaced = nn.Linear(1, 1).requires_grad_(False)
        self.down, self.up = (
            nn.Parameter(torch.randn(12, 2) / 3),
            nn.Parameter(torch.randn(2, 12) / 3),
        )

    def forward(self, inputs):
        return (self.base(inputs) + inputs @ self.down @ self.up).tanh().sum(1)


def test_an_adapters_factors_come_nearer_the_whole_matrix_than_its_diagonal(tmp_path):
    (X, y), model = problem((12,), 1, rows=60), Adapted().double()
    X = X + 2 * X[:, :1]
    held = {"prior_precision": 1.0, "noise_variance": 1.0}
    full, kron, diag = (
        nets.Laplace(model, [(X, y)], curvature=each, **held) for each in ("full", "kron", "diag")
    )
    near, far = (abs(each.evidence_.estimate - full.evidence_.estimate) for each in (kron, diag))
    assert near < far / 2
    for fitted in (full, kron, diag):
        fitted.save(tmp_path / "net")
        fresh = copy.deepcopy(model)
        nn.init.zeros_(fresh.up), nn.init.zeros_(fresh.replaced.bias)
        again = nets.Laplace.load(tmp_path / "net", fresh)
        torch.testing.assert_close(
            again.predict(X, return_std=True), fitted.predict(X, return_std=True)
        )
        assert (again.summary(), again.evidence_) == (
            fitted.summary(),
            fitted.evidence_,
        ) and not fresh.up.any()
    for tensor in container.read(tmp_path / "net")[2].values():
        assert not torch.isin(
            tensor.double(), torch.cat([X.ravel(), y.ravel(), model.base.bias])
        ).any()
    with pytest.raises(ValueError, match="frozen weights are not those"):
        nets.Laplace.load(tmp_path / "net", Adapted().double())


def test_a_seed_repeats_training_and_leaves_torchs_generator():
    (X, y), model = problem((3,), 1), nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1))
    loader = torch.utils.data.DataLoader(
        list(zip(X, X[:, :1] + y / 9, strict=True)), 5, shuffle=True
    )
    before = torch.get_rng_state()
    first, second = (
        nets.train(copy.deepcopy(model), loader, epochs=30, layers="last", random_state=1)
        for _ in "ab"
    )
    assert first.evidence_ == second.evidence_ and torch.get_rng_state().equal(before)
    assert list(first.prior_precision_) == ["2"]
    assert isinstance(nets.FeatureGP(model, loader, gp=GPRegressor(kernel="se")).gp_, GPRegressor)
