"""Do early training losses rank networks as their final test scores do?"""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from benchmarks.harness import Bench, Result, correlation, print_table, with_interval
from benchmarks.images import stored

SPACE = {
    "depth": (1, 2, 3),
    "width": (4, 8, 16),
    "norm": (False, True),
    "pool": ("MaxPool2d", "AvgPool2d"),
    "head": ("flatten", "mean"),
}
NETWORKS = [dict(zip(SPACE, each, strict=True)) for each in itertools.product(*SPACE.values())]
IMAGES = ("cifar10_subset",)
EPOCHS, BRIEF, RATE, BATCH, TRAINED, HELD_OUT = 30, 3, 0.003, 64, 3500, 500
TRIALS, FINALISTS, SAMPLERS, SEEDS = 40, 3, ("random", "evolution", "tpe"), (0, 1, 2)
SCORES, VALIDATED = ("total", "last", "smoothed"), ("validation accuracy", "validation loss")
LOWEST_SHOWN = 0.5


def network(shape: Any, *, depth: int, width: int, norm: bool, pool: str, head: str) -> Any:
    """Each block halves the image and doubles the channels."""
    import torch
    from torch import nn

    layers, (channels, side, _) = [], shape
    for block in range(depth):
        layers.append(nn.Conv2d(channels, channels := width << block, 3, padding=1))
        layers += [*[nn.BatchNorm2d(channels)] * norm, nn.ReLU(), getattr(nn, pool)(2)]
    side = 1 if head == "mean" else side >> depth
    layers += [*[nn.AdaptiveAvgPool2d(1)] * (head == "mean"), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(channels * side**2, 10))
    return model.to(memory_format=torch.channels_last)


class Shifted:
    """Shuffled batches, each moved by up to two pixels and, for photographs, perhaps mirrored."""

    def __init__(self, X: Any, y: Any) -> None:
        import torch

        self._side, self._y = X.shape[-1], y
        self._X = torch.nn.functional.pad(X, [2] * 4, mode="replicate")

    def __iter__(self) -> Any:
        import torch

        for rows in torch.randperm(len(self._y)).split(BATCH):
            down, across = torch.randint(5, (2,)).tolist()
            X = self._X[rows, :, down : down + self._side, across : across + self._side]
            X = X.flip(3) if X.shape[1] == 3 and torch.rand(()) < 0.5 else X
            yield X.contiguous(memory_format=torch.channels_last), self._y[rows]


def _parts(data: str, name: str) -> list[tuple[Any, Any]]:
    """For training, validation and the test."""
    import torch

    X, y, new_X, new_y = stored(data, name)
    order = np.random.default_rng(0).permutation(len(y))
    trained, held = order[:TRAINED], order[TRAINED : TRAINED + HELD_OUT]
    mean, std = X[trained].mean(), X[trained].std()

    def tensors(images: Any, labels: Any) -> tuple[Any, Any]:
        scaled = torch.tensor((images - mean) / std).float().view(*images.shape[:3], -1)
        return scaled.permute(0, 3, 1, 2), torch.tensor(labels).long()

    return [tensors(X[trained], y[trained]), tensors(X[held], y[held]), tensors(new_X, new_y)]


def trained_to_the_end(data: str, name: str) -> Result:
    import torch

    from occamgp.speed import TrainingSpeed

    (X, y), validation, test = _parts(data, name)
    steps, runs = -(-len(y) // BATCH), []

    @torch.no_grad()
    def judged(model: Any, images: Any, labels: Any) -> tuple[float, float]:
        found = torch.cat([model.eval()(part) for part in images.split(125)])
        accuracy = (found.argmax(dim=1) == labels).float().mean()
        return float(accuracy), -float(torch.nn.functional.cross_entropy(found, labels))

    for seed, options in enumerate(NETWORKS):
        torch.manual_seed(seed)
        model, meter, loader = network(X.shape[1:], **options), TrainingSpeed(steps), Shifted(X, y)
        optimiser = torch.optim.Adam(model.parameters(), RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS * steps)
        run: Result = {score: [] for score in (*SCORES, *VALIDATED)} | {"seconds": 0.0}
        for _ in range(EPOCHS):
            start = time.process_time()
            model.train()
            for images, labels in loader:
                optimiser.zero_grad()
                (loss := torch.nn.functional.cross_entropy(model(images), labels)).backward()
                meter.add(loss)
                optimiser.step()
                schedule.step()
            run["seconds"] += time.process_time() - start
            for score, value in zip(VALIDATED, judged(model, *validation), strict=True):
                run[score].append(value)
            for score in SCORES:
                run[score].append(-getattr(meter, score))
        weights = sum(each.numel() for each in model.parameters())
        runs.append(run | {"test": judged(model, *test)[0], "weights": [weights] * EPOCHS})
    return {"runs": runs}


def searched(data: str, name: str, sampler: str, seed: int) -> Result:
    from occamgp import speed

    X, y = _parts(data, name)[0]

    def build(trial: Any) -> Any:
        options = {key: trial.suggest_categorical(key, values) for key, values in SPACE.items()}
        return network(X.shape[1:], **options)

    study = speed.search(
        build, Shifted(X, y), trials=TRIALS, sampler=sampler, epochs=BRIEF, random_state=seed
    )
    ranked = sorted(study.trials, key=lambda trial: trial.value)
    return {"order": [NETWORKS.index(trial.params) for trial in ranked]}


def _curves(data: str) -> dict[str, Any]:
    """NAS-Bench-NLP's finished runs, with every score turned so that higher is better."""
    from occamgp.speed import TrainingSpeed

    with np.load(Path(data) / "nas" / "nasbench_nlp_wikitext2.npz") as file:
        held = {
            k: file[k][file["ok"]] for k in ("train_loss", "val_loss", "test_loss", "num_params")
        }
    found = {score: np.empty_like(held["train_loss"]) for score in SCORES}
    for run, losses in enumerate(held["train_loss"].tolist()):
        meter = TrainingSpeed(1)
        for epoch, loss in enumerate(losses):
            meter.add(loss)
            for score in SCORES:
                found[score][run, epoch] = -getattr(meter, score)
    weights = np.broadcast_to(held["num_params"][:, None], held["val_loss"].shape)
    return found | {
        "validation loss": -held["val_loss"],
        "weights": weights,
        "test": -held["test_loss"][:, -1],
    }


def _draw(sets: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    figure = Figure(figsize=(8.5, 3.6), layout="constrained")
    axes = figure.subplots(1, len(sets), sharey=True)
    for ax, (title, found) in zip(axes, sets.items(), strict=True):
        last = found["total"].shape[1]
        epochs = np.unique(np.geomspace(1, last, 10).round().astype(int))
        for colour, score in enumerate((*SCORES, *VALIDATED, "weights")):
            if score not in found:
                continue
            middle, *ends = np.array(
                [correlation(found[score][:, e - 1], found["test"]) for e in epochs]
            ).T
            ax.plot(100 * epochs / last, middle, color=f"C{colour}", label=score)
            ax.fill_between(100 * epochs / last, *ends, color=f"C{colour}", alpha=0.1, linewidth=0)
            if middle.max() < LOWEST_SHOWN:
                ax.text(100, LOWEST_SHOWN + 0.02, f"{score}: {middle.max():.2f}", ha="right")
        ax.set(xscale="log", title=title, xlabel="share of the full training")
        ax.set_ylim(LOWEST_SHOWN, 1.01)
        ax.set_xticks(ticks := [3, 10, 30, 100], [f"{each}%" for each in ticks])
        ax.xaxis.set_minor_locator(NullLocator())
    figure.axes[0].set_ylabel("Spearman with the final test score")
    lines = axes[0].get_legend_handles_labels()
    figure.legend(*lines, loc="outside upper center", ncols=6, frameon=False, fontsize="small")
    figure.savefig(path, dpi=100)


def _trained(bench: Bench, name: str) -> dict[str, Any]:
    runs = bench.measure("training_speed.trained_to_the_end", data=bench.data, name=name)["runs"]
    return {key: np.array([run[key] for run in runs]) for key in runs[0]}


def report(bench: Bench) -> None:
    sets = {name: _trained(bench, name) for name in IMAGES} | {"NAS-Bench-NLP": _curves(bench.data)}
    columns, rows = (*SCORES, *VALIDATED, "weights"), []
    for name, found in sets.items():
        for epoch in (BRIEF,) if name in IMAGES else (5, 10):
            cells = [
                with_interval(found[score][:, epoch - 1], found["test"]) if score in found else ""
                for score in columns
            ]
            rows.append([f"{name}, {epoch} of {found['total'].shape[1]}", *cells])
    print_table(["data, epochs", *columns], rows)
    for name in IMAGES:
        found, heads = sets[name], np.array([each["head"] for each in NETWORKS])
        worst, best = found["test"].min(), found["test"].max()
        print(f"{name}: test accuracy {worst:.1%} to {best:.1%}")
        for head, score in itertools.product(SPACE["head"], ("last", *VALIDATED)):
            among = heads == head
            within = spearmanr(found[score][among, BRIEF - 1], found["test"][among])[0]
            print(f"  {score}, among networks whose head is {head}: {within:.2f}")
    _draw(sets, bench.figures / "training_speed.png")


def report_search(bench: Bench) -> None:
    def rows(name: str) -> Iterator[list[object]]:
        full = _trained(bench, name)
        places = 1 + (full["test"] > full["test"][:, None]).sum(axis=1)

        def row(label: str, orders: list[list[int]], epochs: int = BRIEF) -> list[object]:
            """Each order has every trial, best first. A trial costs its share of its full run."""
            finalists = np.array([list(dict.fromkeys(each))[:FINALISTS] for each in orders])
            chosen = [max(some, key=lambda i: full[VALIDATED[0]][i, -1]) for some in finalists]
            alone = full["seconds"][orders].sum(axis=1).mean() * epochs / EPOCHS
            costs = alone, alone + full["seconds"][finalists].sum(axis=1).mean()
            cells = [", ".join(map(str, places[each])) for each in (finalists[:, 0], chosen)]
            shares = [f"{each / full['seconds'].sum():.0%}" for each in costs]
            return [label, cells[0], shares[0], cells[1], shares[1]]

        for sampler in SAMPLERS:
            given = {"data": bench.data, "name": name, "sampler": sampler}
            found = [bench.measure("training_speed.searched", **given, seed=s) for s in SEEDS]
            yield row(sampler, [each["order"] for each in found])
        for score in ("last", VALIDATED[0], "weights"):
            order = np.argsort(-full[score][:, BRIEF - 1], kind="stable").tolist()
            yield row(f"all by {score}", [order], BRIEF * (score != "weights"))

    header = ["search", "place of its best", "cost", "place after three full trainings", "cost"]
    for name in IMAGES:
        print_table(header, rows(name))


def report_prequential(bench: Bench) -> None:
    """Random Fourier features of concrete, which is small enough for the exact evidence."""
    from benchmarks.harness import split
    from occamgp import kernels, log_evidence, speed

    X, y, *_ = split(bench.data, "concrete")
    generator = np.random.default_rng(0)
    waves = np.cos(
        X @ generator.normal(0, 0.3, (X.shape[1], 1024)) + generator.uniform(0, 2 * np.pi, 1024)
    )
    grid = list(itertools.product((16, 32, 64, 128, 256, 512, 1024), 4.0 ** np.arange(-3, 3)))
    found: dict[str, list[float]] = {name: [] for name in ("exact", "gaussian", "mixture", "loss")}
    for count, precision in grid:
        features, noise = waves[:, :count] / count**0.5, {"noise_variance": 0.1}
        kernel = kernels.Linear(variance=1 / precision, origin=0.0)
        found["exact"].append(
            log_evidence(features, y, kernel=kernel, method="exact", **noise).estimate
        )
        for name in list(found)[1:]:
            given = {"prior_precision": precision, "estimator": name}
            found[name].append(speed.prequential_evidence(features, y, **given, **noise).estimate)
    best = np.argmax(found["exact"])
    rows = [
        [
            name,
            *(f"{v:g}" for v in grid[np.argmax(each)]),
            f"{each[best]:,.1f}",
            f"{spearmanr(each, found['exact'])[0]:.3f}",
        ]
        for name, each in found.items()
    ]
    print_table(
        ["", "features chosen", "precision chosen", "nats at the exact choice", "Spearman"], rows
    )
