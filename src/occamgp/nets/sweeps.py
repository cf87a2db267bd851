"""Test scores over temperatures and priors."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl
import torch
from torch import nn

from occamgp import checks
from occamgp.comparison import in_columns
from occamgp.errors import InputError, warn
from occamgp.nets.batches import Batches, Loader
from occamgp.nets.calling import naming_inputs, new_inputs, placed, seeded
from occamgp.nets.multitask import observed
from occamgp.nets.priors import GAUSSIAN, LAPLACE, STUDENT_T, Prior, Priors
from occamgp.nets.sampling import Sampler, sample_posterior
from occamgp.runtime.budget import Progress
from occamgp.runtime.progress import Display

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Sweep:
    """What `sweep_temperatures` returns. Print it for a table.

    Attributes:
        table: A Polars frame of each `prior` and `temperature`: its test `nll`, `error` and
            `calibration`, its two measured temperatures, and the sampler's `warnings`.
        figure: The three scores against the temperature, as a Matplotlib figure.
    """

    table: pl.DataFrame
    figure: "Figure"

    def __str__(self) -> str:
        """Every run, however many there are."""
        scores = self.table.drop("prior", "warnings")
        rows = [
            (name, *(f"{value:.3g}" for value in values), "the sampler was off" * bool(doubt))
            for name, *values, doubt in self.table.rows()
        ]
        return "\n".join(in_columns([("prior", *scores.columns, ""), *rows]))


def _listed(option: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise InputError(f"{option} is empty; give at least one.")
    return values


def _name_of(prior: Any) -> str:
    if isinstance(prior, Mapping):
        return ", ".join(f"{layer}: {_name_of(each)}" for layer, each in prior.items())
    return str(prior.kind if isinstance(prior, Prior) else prior)


def _named(priors: Any, layers: set[str]) -> dict[str, Priors]:
    if isinstance(priors, Mapping):
        if priors and set(priors) <= layers:
            raise InputError(
                "The keys of priors name the runs, but these are layers; for one prior that is set "
                'by layer, give priors={"by layer": {...}}.'
            )
        return {str(name): priors[name] for name in _listed("priors", priors)}
    listed = _listed("priors", priors)
    if len(named := {_name_of(each): each for each in listed}) < len(listed):
        raise InputError("Two priors are of one kind; give priors as a dict, to name each.")
    return named


def _with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    taken, usual = inspect.signature(Sampler).parameters, sample_posterior.__kwdefaults__ or {}
    defaults = {name: value for name, value in usual.items() if name in taken}
    return defaults | {checks.one_of("option", k, defaults): v for k, v in options.items()}


def sweep_temperatures(
    model: nn.Module,
    loader: Loader,
    test_loader: Loader,
    *,
    temperatures: Iterable[float] = (0.01, 0.03, 0.1, 0.3, 1.0),
    priors: Iterable[Priors] | Mapping[str, Priors] = (GAUSSIAN, LAPLACE, STUDENT_T),
    verbose: bool | str = "auto",
    **options: Any,
) -> Sweep:
    """Sample under each prior at each temperature, score the draws on other rows, and plot that.

    `priors` is a list, or a dict that names them. The `options` are those of `sample_posterior`.
    """
    from occamgp.report.sweeps import sweep_figure  # Matplotlib is slow to import

    given, shown = _listed("temperatures", temperatures), Display(verbose, compiles=False)
    levels = sorted({checks.positive("Each temperature", t, "1 for the posterior") for t in given})
    sampler = Sampler(model, loader, **_with_defaults(options))
    named = _named(priors, {layer.name for layer in sampler.network.layers})
    potentials = {name: sampler.potential(prior) for name, prior in named.items()}
    with seeded(0):
        tested, network = Batches(test_loader, of_evidence=False), sampler.network
    if sampler.observation.heads[1:]:
        raise InputError("A sweep scores one head; give a module that returns only that one.")
    observed(sampler.observation.name, network.example, tested)
    with naming_inputs(tested.first), torch.no_grad():
        network.snapshot(placed(new_inputs(tested.first, sampler.first), network.like))
    rows = []
    with shown:
        for name, potential in potentials.items():
            found = sampler.sample(potential, levels, partial(_show, shown, name))
            rows += [{"prior": name} | samples.test_scores(tested) for samples in found]
    if doubted := sum(bool(row["warnings"]) for row in rows):
        warn(
            f"The sampler's temperatures are off in {doubted} of {len(rows)} runs; read the "
            "table's warnings before you trust those."
        )
    table = pl.DataFrame(rows)
    return Sweep(table, sweep_figure(table, classifies=not sampler.observation.has_noise))


def _show(shown: Display, prior: str, stage: str) -> None:
    shown.show(Progress(f"sampling under {prior}, {stage}"))
