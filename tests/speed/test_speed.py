"""Training speed: the linear model against dense algebra, and the searches on real Optuna."""

import math
import subprocess
import sys

import numpy as np
import optuna
import pytest
import torch
from scipy.stats import multivariate_normal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from occamgp import compare, kernels, log_evidence, speed
from occamgp.integrations.optuna import SpeedPruner
from occamgp.speed import ensembles


def linear(rows, size, noise=0.25, seed=0):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(rows, size))
    return features, features @ generator.normal(size=size) + noise**0.5 * generator.normal(
        size=rows
    )


def posterior(features, y, precision, noise):
    """In the kernel's form, which also holds without noise."""
    prior = np.diag(1 / np.broadcast_to(precision, features.shape[1]))
    covariance = features @ prior @ features.T + noise * np.eye(len(y))
    gain = prior @ features.T @ np.linalg.inv(covariance)
    return gain @ y, prior - gain @ features @ prior, multivariate_normal(cov=covariance).logpdf(y)


CASES = {
    "long": (30, 4, 2.0, 0.3),
    "wide": (4, 6, [1, 2, 3, 4, 5, 6], 0.3),
    "noiseless": (4, 6, 2.0, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_members_are_draws_from_the_posterior_by_either_solver(case, monkeypatch):
    monkeypatch.setattr(ensembles, "_FEWEST_ROWS", 7)
    rows, size, precision, noise = CASES[case]
    data, given = linear(rows, size), {"prior_precision": precision, "noise_variance": noise}
    mean, covariance, exact = posterior(*data, precision, noise)
    drawn, scale = speed.sample_then_optimise(*data, **given, members=40_000), covariance.max()
    np.testing.assert_allclose(drawn.mean(axis=0), mean, atol=0.02 * scale**0.5)
    np.testing.assert_allclose(np.cov(drawn.T), covariance, atol=0.03 * scale)
    found = speed.prequential_evidence(*data, **given, members=40_000)
    assert found.estimate == pytest.approx(exact, abs=4 * found.stderr) and found.stderr < 0.1
    solvers = [given | {"solver": name, "members": 8} for name in ("closed_form", "descent")]
    np.testing.assert_allclose(
        *(speed.sample_then_optimise(*data, **s) for s in solvers), atol=1e-4
    )
    closed, descended = (speed.prequential_evidence(*data, **s).estimate for s in solvers)
    assert closed == pytest.approx(descended, abs=0.01)


def test_the_estimators_lie_below_the_evidence_on_average_in_their_order():
    (features, y), given = linear(12, 5), {"noise_variance": 0.25, "members": 10}
    runs = {
        name: [
            speed.prequential_evidence(features, y, **given, estimator=name, random_state=s)
            for s in range(150)
        ]
        for name in ("loss", "mixture", "gaussian")
    }
    loss, mixture, gaussian = (np.array([e.estimate for e in each]) for each in runs.values())
    exact = posterior(features, y, 1.0, 0.25)[2]
    assert loss.mean() < mixture.mean() < gaussian.mean() < exact < gaussian.max()
    expected = 0.0
    for i, row in enumerate(features):
        mean, covariance, _ = (
            posterior(features[:i], y[:i], 1.0, 0.25) if i else (0 * row, np.eye(5), 0)
        )
        expected -= ((y[i] - row @ mean) ** 2 + row @ covariance @ row) / 0.5 + np.log(
            np.pi / 2
        ) / 2
    assert loss.mean() == pytest.approx(expected, abs=4 * loss.std() / 150**0.5)
    assert np.mean([e.stderr for e in runs["loss"]]) == pytest.approx(loss.std(), rel=0.25)
    assert (runs["loss"][0].lower, runs["loss"][0].upper) == (-np.inf, np.inf)


def test_it_chooses_the_features_and_the_prior_as_the_exact_evidence_does():
    features, y = linear(300, 6)
    features = np.hstack([features, linear(300, 30, seed=1)[0]])
    grid = [(count, precision) for count in (3, 6, 12, 36) for precision in (0.01, 1.0, 100.0)]
    exact = [posterior(features[:, :count], y, precision, 0.25)[2] for count, precision in grid]
    found = [
        speed.prequential_evidence(features[:, :c], y, prior_precision=p, noise_variance=0.25)
        for c, p in grid
    ]
    assert np.argmax([each.estimate for each in found]) == np.argmax(exact) == grid.index((6, 1.0))
    gp = log_evidence(features, y, kernel=kernels.Linear(origin=0.0), noise_variance=0.25)
    assert compare([found[0], gp]).verdicts == ("open",)


def test_tiny_noise_does_not_break_the_closed_form():
    features, y = linear(600, 5, noise=1e-18)
    drawn = speed.sample_then_optimise(features, y, noise_variance=1e-18, members=500)
    spread = 1e-9 * np.linalg.inv(features.T @ features).diagonal() ** 0.5
    np.testing.assert_allclose(drawn.std(axis=0), spread, rtol=0.15)


@pytest.mark.parametrize(
    ("size", "options", "words"),
    [
        (2, {"noise_variance": 0}, "independent rows"),
        (9, {"noise_variance": 0, "estimator": "loss"}, "infinitely low"),
        (2, {"noise_variance": -1}, "noise_variance must be"),
        (2, {"members": 3}, "from 4 up"),
        (2, {"prior_precision": [1, 2, 3]}, "each of 2 features"),
        (2, {"solver": "adam"}, "Unknown solver"),
    ],
)
def test_a_linear_model_that_cannot_work_says_why(size, options, words):
    with pytest.raises(ValueError, match=words):
        speed.prequential_evidence(*linear(5, size), **{"noise_variance": 1.0} | options)


def test_the_meters_three_scores():
    def filled(**options):
        meter = speed.TrainingSpeed(2, **options)
        for loss in (5, torch.tensor(3.0, requires_grad=True), np.float32(2), 2.0, 1.5, 0.5, 99):
            meter.add(loss)
        return meter

    meter = filled(decay=0.5, last_epochs=2)
    assert (meter.losses, meter.total, meter.last, meter.smoothed) == ([4, 2, 1], 7, 3, 3)
    assert filled(decay=1).smoothed == filled(last_epochs=3).last == 7
    assert filled(decay=0).smoothed == filled().last == 1
    meter.add(math.nan)
    assert meter.total == meter.last == math.inf
    with pytest.raises(ValueError, match="No epoch is complete"):
        _ = speed.TrainingSpeed(2).total
    with pytest.raises(ValueError, match="take its mean"):
        meter.add(torch.ones(2))


X = torch.randn(64, 2, generator=torch.Generator().manual_seed(0))
LOADER = DataLoader(TensorDataset(X, (X.prod(dim=1) > 0).long()), batch_size=16, shuffle=True)
BRIEF = {"epochs": 4, "learning_rate": 0.05}


def mlp(width):
    return nn.Sequential(nn.Linear(2, width), nn.Dropout(0.01), nn.ReLU(), nn.Linear(width, 2))


class Explosive(nn.Linear):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x) * (math.nan if self.calls > 6 else 1)


def test_rank_trains_copies_and_a_diverging_one_comes_last():
    line = nn.Linear(2, 2)
    candidates = {"nan": Explosive(2, 2), "line": line, "mlp": lambda: mlp(32)}
    before, state = line.weight.clone(), torch.get_rng_state()
    found = speed.rank(candidates, LOADER, **BRIEF)
    assert found.names == ("mlp", "line", "nan") and found.scores[2] == math.inf
    assert found.scores[0] == found.losses[0][-1] and len(found.losses[0]) == 4
    assert found.failures == {"nan": "diverged at step 6"} and "diverged" in str(found)
    assert torch.equal(line.weight, before) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_every_candidate_gets_the_same_batches_and_the_loss_is_from_before_the_update(generator):
    seen, line = [], nn.Linear(2, 2)

    def loss(outputs, targets):
        seen.append(targets.tolist())
        return outputs.square().mean()

    rows = DataLoader(TensorDataset(X, torch.arange(64)), 16, shuffle=True, generator=generator)
    speed.rank([mlp(3), mlp(50)], rows, epochs=2, loss=loss)
    assert seen[:8] == seen[8:] and seen[:4] != seen[4:8]
    found = speed.rank(
        [line], [(X, X)], epochs=1, loss=loss, optimiser=lambda w: torch.optim.SGD(w, 9.0)
    )
    assert found.scores[0] == pytest.approx(line(X).square().mean().item())


@pytest.mark.parametrize(
    ("candidates", "options", "words"),
    [
        (mlp(3), {}, "not a single one"),
        ([], {}, "no candidates"),
        ({"a": mlp(3), "b": nn.Linear(3, 2)}, {}, "Candidate 'b': The model fails on inputs"),
        ([nn.ReLU()], {}, "no trainable weights"),
        ([mlp(3)], {"score": "tse"}, "Unknown score"),
        ([mlp(3)], {"optimiser": torch.optim.SGD, "learning_rate": 1}, "leave learning_rate out"),
        ([mlp(3)], {"loss": nn.CrossEntropyLoss(reduction="none")}, "take its mean"),
    ],
)
def test_rank_names_what_is_wrong(candidates, options, words):
    with pytest.raises(ValueError, match=words):
        speed.rank(candidates, LOADER, **options)


def build(trial):
    return mlp(trial.suggest_int("width", 1, 64, log=True))


def history(study):
    return [(each.params, each.value) for each in study.trials]


@pytest.mark.parametrize("sampler", ["random", "evolution", "tpe"])
def test_a_search_finds_a_wide_network_and_resumes_where_it_stopped(sampler, tmp_path):
    given = BRIEF | {"sampler": sampler}
    whole = speed.search(build, LOADER, trials=14, **given)
    assert whole.best_params["width"] > 8 and len({t.params["width"] for t in whole.trials}) > 5
    for trials in (5, 14):
        resumed = speed.search(build, LOADER, trials=trials, storage=tmp_path / "s.db", **given)
    assert history(resumed) == history(whole)
    with pytest.raises(ValueError, match="has epochs 4, not 2"):
        speed.search(build, LOADER, storage=tmp_path / "s.db", **given | {"epochs": 2})


def test_a_search_survives_divergence_and_ctrl_c(tmp_path):
    def awkward(trial):
        model = build(trial)
        if trial.number in (1, 2):
            raise (optuna.TrialPruned if trial.number == 1 else KeyboardInterrupt)
        return model if trial.number else Explosive(2, 2)

    given = BRIEF | {"trials": 4, "storage": tmp_path / "s.db"}
    with pytest.raises(KeyboardInterrupt):
        speed.search(awkward, LOADER, **given)
    trials = speed.search(awkward, LOADER, **given).trials
    assert [t.state.name for t in trials] == ["COMPLETE", "PRUNED", "FAIL", "COMPLETE", "COMPLETE"]
    assert trials[0].value == math.inf and "diverged" in trials[0].user_attrs["failure"]
    (tmp_path / "notes").write_text("not a database, and not to be harmed" * 9)
    with pytest.raises(ValueError, match="Cannot open the study"):
        speed.search(build, LOADER, storage=tmp_path / "notes")
    assert (tmp_path / "notes").read_text().startswith("not a database")


WORKER = """
import os, pathlib, time, optuna, torch
from occamgp import speed

def meet(stage):
    pathlib.Path(f"{stage}{os.getpid()}").touch()
    while len(list(pathlib.Path().glob(f"{stage}*"))) < 2:
        time.sleep(0.005)

def build(trial):
    meet("trying")
    trial.set_user_attr("worker", os.getpid())
    slope = trial.suggest_float("a", 0, 1)
    return torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.LeakyReLU(slope))

meet("ready")
batches = [(torch.ones(4, 1), torch.ones(4))]
speed.search(build, batches, trials=12, sampler="random", storage="s.db")
"""


def test_two_processes_share_a_study(tmp_path):
    workers = [subprocess.Popen([sys.executable, "-c", WORKER], cwd=tmp_path) for _ in range(2)]
    try:
        assert [each.wait(120) for each in workers] == [0, 0]
    finally:
        for each in workers:
            each.kill()
    trials = optuna.load_study(study_name="occamgp", storage=f"sqlite:///{tmp_path}/s.db").trials
    assert len(trials) in (12, 13) and len({t.user_attrs["worker"] for t in trials}) == 2
    assert len({t.params["a"] for t in trials}) == len(trials)


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_the_pruner_keeps_the_quick_learners_whichever_way_the_goal_runs(direction):
    levels = [3, 4, 9, 1, 3.5, math.nan, 2]

    def objective(trial):
        for epoch in range(1, 5):
            trial.report(levels[trial.number] / epoch, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return 0.0

    pruner = SpeedPruner(epochs=2, keep=0.3, startup_trials=2)
    (study := optuna.create_study(direction=direction, pruner=pruner)).optimize(
        objective, len(levels)
    )
    assert [len(t.intermediate_values) for t in study.trials] == [4, 4, 2, 4, 2, 1, 4]


@pytest.mark.parametrize("grid", [True, False])
def test_a_search_ends_with_a_samplers_grid(grid):
    samplers = optuna.samplers
    sampler = samplers.GridSampler({"width": [2, 8]}) if grid else samplers.BruteForceSampler()
    study = speed.search(
        lambda trial: mlp(trial.suggest_categorical("width", [2, 8])), LOADER, sampler=sampler
    )
    assert sorted(trial.params["width"] for trial in study.trials) == [2, 8]


class Greedy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.empty(2**58).sum()


def test_a_candidate_that_runs_out_of_memory_comes_last():
    ranking = speed.rank({"greedy": Greedy(2, 2), "plain": mlp(4)}, LOADER, epochs=1)
    assert (ranking.names[-1], ranking.failures) == ("greedy", {"greedy": "ran out of memory"})


def test_a_loss_of_ones_own_is_not_broadcast():
    model, inputs = nn.Linear(1, 1), torch.arange(4.0)[:, None]
    loader = [(inputs, model(inputs).detach().flatten())]
    assert speed.rank([model], loader, epochs=1, loss=nn.MSELoss()).scores == (0.0,)


def test_dropout_does_not_change_a_loaders_augmentation():
    seen = []

    class Noisy:
        def __iter__(self):
            for _ in range(3):
                seen.append(noise := torch.randn(4, 2))
                yield noise, torch.arange(4) % 2

    speed.rank([mlp(4), nn.Sequential(nn.Dropout(), mlp(4))], Noisy(), epochs=2)
    assert torch.equal(torch.stack(seen[-12:-6]), torch.stack(seen[-6:]))
    assert not torch.equal(seen[-1], seen[-4])
