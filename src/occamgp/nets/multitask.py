"""Several heads, each with its own likelihood, behind the interface of one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from occamgp import checks, evidence
from occamgp.errors import InputError
from occamgp.evidence import Evidence
from occamgp.nets.batches import Batches
from occamgp.nets.observation import GAUSSIAN, MEASURES, Observation
from occamgp.nets.rows import Rows, Several, parts_of

_CLOSE, _ROUGH = (32, 4), (4, 2)  # the most directions of a row, and how many stand in for more


@dataclass(frozen=True, eq=False)
class Heads:
    """They have no common noise, so a Gaussian head's `scales` are its variances.

    Attributes:
        names: By which the outputs and the targets go, if they come in dicts.
    """

    heads: list[Observation]
    names: tuple[str, ...] | None
    has_noise, variance = False, 1.0

    @property
    def name(self) -> str:
        return " + ".join(each.name for each in self.heads)

    def with_heads(self, heads: list[Observation]) -> "Heads":
        return replace(self, heads=heads)

    def apart(self, outputs: Tensor) -> list[Tensor]:
        return list(outputs.split([each.size for each in self.heads], dim=-1))

    def paired(self, targets: Any) -> list[Tensor]:
        return _in_order(targets, self.names)

    @property
    def size(self) -> int:
        return sum(each.size for each in self.heads)

    @property
    def rank(self) -> int:
        return sum(each.rank for each in self.heads)

    @property
    def count(self) -> int:
        return sum(each.count for each in self.heads)

    @property
    def log_scale(self) -> float:
        return sum(each.log_scale for each in self.heads)

    @property
    def constant_misfit(self) -> float:
        return sum(each.constant_misfit for each in self.heads)

    def rank_at(self, size: int) -> int:
        return self.rank

    def is_out_of_reach(self, outputs: Tensor) -> bool:
        return any(map(Observation.is_out_of_reach, self.heads, self.apart(outputs)))

    def misfit(self, outputs: Tensor, targets: Any) -> Tensor:
        each = map(Observation.misfit, self.heads, self.apart(outputs), self.paired(targets))
        return torch.stack(list(each)).sum()

    def rooted(self, white: Tensor, outputs: Tensor, targets: Any) -> Tensor:
        whites = white.split([each.rank for each in self.heads], dim=2)
        each = map(
            Observation.rooted, self.heads, whites, self.apart(outputs), self.paired(targets)
        )
        return torch.cat(list(each), dim=2)

    def labelled(self, found: Evidence) -> Evidence:
        marks = evidence.total([each.labelled(Evidence()) for each in self.heads])
        measure = " and ".join(sorted({MEASURES[each.name] for each in self.heads}))
        return replace(found, rows=marks.rows, targets=marks.targets, measure=measure)


Observed = Observation | Heads


def _in_order(targets: Rows, names: tuple[str, ...] | None) -> list[Tensor]:
    by_name = isinstance(targets, Several) and names and targets.names
    return [targets.plain[name] for name in names] if by_name else list(parts_of(targets))  # type: ignore[union-attr]


def observed(likelihood: Any, outputs: Rows, batches: Batches) -> Observed:
    """`outputs` are those of the loader's first rows."""
    targets, first = batches.targets, batches.first_targets
    names, theirs = (getattr(each, "names", None) for each in (outputs, targets))
    if names and theirs:
        for name in set(names) ^ set(theirs):
            raise InputError(
                f"The model's outputs are {list(names)} and the targets {list(theirs)}; give "
                f"{name!r} to both or to neither."
            )
    count = len(parts_of(outputs))
    if count != len(parts_of(targets)):
        raise InputError(
            f"The model must return one tensor of floats for each of the {len(parts_of(targets))} "
            f"targets, but returns {count}; pick out the predictions, or give each batch as "
            "(inputs, (first targets, second targets))."
        )
    if isinstance(likelihood, Mapping):
        keys = names or theirs or ()
        for name in likelihood:
            checks.one_of("head", name, keys)
        likelihood = [likelihood.get(name, "auto") for name in keys]
    each = list(likelihood) if isinstance(likelihood, list | tuple) else [likelihood] * count
    if len(each) != count:
        raise InputError(f"likelihood has {len(each)} names for {count} heads; give one for each.")
    pairs = _in_order(targets, names), _in_order(first, names)
    heads = list(map(Observation.of, each, parts_of(outputs), *pairs))
    if not isinstance(outputs, Several):
        return (
            replace(heads[0], width=1)
            if batches.is_ragged and not heads[0].has_classes
            else heads[0]
        )
    if batches.is_ragged:
        raise InputError("With several heads, every row's targets need one shape; pad them.")
    noisy = [replace(h, scales=0.1 * h.variances) if h.has_noise else h for h in heads]
    return Heads(noisy, names)


def learns_scales(observation: Observed) -> bool:
    """Whether there is more to the noise than one common variance."""
    if isinstance(observation, Heads):
        return any(each.has_noise for each in observation.heads)
    return observation.name == GAUSSIAN and observation.width > 1


def directions_for(observation: Observed, *, rough: bool = False) -> int:
    """How many random ones stand in for a row's; 0 if it has few enough."""
    most, sampled = _ROUGH if rough else _CLOSE
    return sampled * (observation.rank > most)


def roots(
    observation: Observed, outputs: Tensor, targets: Any, sampled: int = 0, generator: Any = None
) -> Tensor:
    """(K, B, W) vectors whose outer products sum to the misfit's Hessian in the outputs (B, W).

    If so many are `sampled`, they do so on average.
    """
    rank = observation.rank_at(outputs.shape[1])
    if sampled:
        signs = 2 * torch.randint(2, (sampled, len(outputs), rank), generator=generator) - 1
        return observation.rooted(signs.to(outputs) / sampled**0.5, outputs, targets)
    return observation.rooted(unit_vectors(outputs[:, :rank]), outputs, targets)


def unit_vectors(outputs: Tensor) -> Tensor:
    """(C, B, C) for outputs (B, C)."""
    identity = torch.eye(outputs.shape[1], dtype=outputs.dtype, device=outputs.device)
    return identity[:, None].expand(-1, len(outputs), -1)


def as_given(observation: Observed, each: list[Any]) -> Any:
    """One value for each head, as the model returns its outputs."""
    if not isinstance(observation, Heads):
        return each[0]
    return (
        tuple(each)
        if observation.names is None
        else dict(zip(observation.names, each, strict=True))
    )
