"""What a network would say of each training row, had it not been trained on that row.

The linearised network is a GP, with a Gaussian stand-in for each target (Khan et al. 2019). A row
moves that GP's mean at itself by its weight times its left-out variance, and so much is taken from
the network's own output. Unlike a row's gradient, that weight does not assume a mode.

A label has one stand-in, for its log odds against all the other classes. The GP is exact along the
leading Kronecker directions, and what the others add to a row's variance is that row's own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional

from occamgp.fitted.scores import RowScores
from occamgp.nets import noises
from occamgp.nets.approximation import Problem, Setting
from occamgp.nets.curvature import Blocks
from occamgp.nets.layers import Jacobian, wide
from occamgp.nets.multitask import Observed
from occamgp.nets.observation import BERNOULLI, SOFTMAX, Observation

_DIRECTIONS, _MOST_TARGETS = 2048, 16  # that are exact; of a row, that are left out
_MOST_KEPT = 2**25  # numbers
_DOUBT = 0.1  # the usual error of a log temperature from left-out rows


class _StandIns(NamedTuple):
    """Of a head's targets (B, n): the log likelihood's slopes and precisions, and which are known.

    `directions` (B, n, units) lead from a target's own outputs to the number that it is about.
    """

    directions: Tensor
    slopes: Tensor
    precisions: Tensor
    known: Tensor


def _stand_ins(head: Observation, outputs: Tensor, targets: Tensor, noise: float) -> _StandIns:
    cells, (values, known) = head.cells(outputs), head.wanted(targets.to(outputs.device))
    if head.has_classes:
        values = functional.one_hot(values[..., 0].long(), head.width)
    if head.name == SOFTMAX:
        others = cells.masked_fill(values > 0, -math.inf)
        wrong = (others.logsumexp(2) - (cells * values).sum(2)).sigmoid()
        return _StandIns(values - others.softmax(2), wrong, wrong * (1 - wrong), known[..., 0])
    if head.name == BERNOULLI:
        slopes, precisions = values - cells.sigmoid(), cells.sigmoid() * (-cells).sigmoid()
    else:
        precisions = (1 / noises.variances_of(head, noise)).to(cells).expand_as(cells)
        slopes = (values - cells) * precisions
    each = (part.flatten(1) for part in (slopes, precisions, known.expand_as(cells)))
    return _StandIns(torch.ones_like(cells).flatten(1)[..., None], *each)


@dataclass(eq=False)
class _Chunk:
    """Some rows, with K of each one's targets.

    Attributes:
        chosen: (B, K) their places among all the heads' targets.
        vectors: (K, B, W) their directions in the outputs.
        slopes, precisions, known: (B, K).
    """

    targets: Any
    outputs: Tensor
    chosen: Tensor
    vectors: Tensor
    slopes: Tensor
    precisions: Tensor
    known: Tensor
    is_known: Tensor

    @classmethod
    def of(cls, problem: Problem, noise: float, outputs: Tensor, targets: Any) -> "_Chunk":
        observation, outputs = problem.observation, wide(outputs.detach())
        heads, parts = observation.heads, observation.apart(outputs)
        each = list(
            map(partial(_stand_ins, noise=noise), heads, parts, observation.paired(targets))
        )
        slopes, precisions, known = (torch.cat([own[i] for own in each], 1) for i in (1, 2, 3))
        chosen = torch.arange(known.shape[1], device=known.device).expand_as(known)
        if known.shape[1] > _MOST_TARGETS:
            draws = torch.rand(known.shape, generator=torch.Generator().manual_seed(0))
            chosen = (known + draws.to(outputs)).topk(_MOST_TARGETS, dim=1).indices
        marks = (
            torch.zeros(chosen.shape[1], *known.shape)
            .to(outputs)
            .scatter_(2, chosen.T[..., None], 1.0)
        )
        by_head = (marks * known).split([own.known.shape[1] for own in each], dim=2)
        vectors = [
            head.flat((mark[..., None] * own.directions).reshape(*mark.shape[:2], -1, head.width))
            for head, own, mark in zip(heads, each, by_head, strict=True)
        ]
        return cls(
            targets,
            outputs,
            chosen,
            torch.cat(vectors, 2),
            slopes=(slopes * known).gather(1, chosen),
            precisions=(precisions * known).gather(1, chosen),
            known=known.gather(1, chosen),
            is_known=known,
        )


def _sliced(
    problem: Problem, noise: float, *, whole: bool
) -> Iterator[tuple[_Chunk, list[Jacobian]]]:
    count = sum(
        head.size // (head.width if head.name == SOFTMAX else 1)
        for head in problem.observation.heads
    )
    for inputs, targets in problem.chunks(min(count, _MOST_TARGETS), jacobians=whole):
        made: list[_Chunk] = []

        def along(outputs: Tensor, own: Any = targets, made: list[_Chunk] = made) -> Tensor:
            made.append(chunk := _Chunk.of(problem, noise, outputs, own))
            scale = 1.0 if whole else chunk.precisions.T[..., None].sqrt()
            return (chunk.vectors * scale).to(outputs)

        slopes = problem.network.slopes(inputs, along)[1]
        yield made[0], slopes


class _Reduced(NamedTuple):
    """A chunk as the GP sees it, with what is each row's `own` (B, K, K) summed into its noise.

    Attributes:
        features: (B, K, d) along the exact directions.
        weights, pulls: (B, K, K) and (B, K, 1) the stand-ins' precisions, and their shifts.
    """

    chunk: _Chunk
    features: Tensor
    own: Tensor
    weights: Tensor
    pulls: Tensor


def _reducer(problem: Problem, setting: Setting) -> Any:
    network, blocks = problem.network, Blocks(problem.network.layers, factored=True)
    for _, slopes in _sliced(problem, setting.noise, whole=False):
        blocks.add(iter([slopes]))
    spread = blocks.posterior(1 / setting.precisions)
    priors, variances = (
        network.spread_over(1 / setting.precisions).to(spread.variances),
        spread.variances,
    )
    exact = (variances / priors).topk(min(_DIRECTIONS, len(priors)), largest=False).indices
    rest, trained = variances.index_fill(0, exact, 0.0), spread.turned(network.flat())

    def reduced(chunk: _Chunk, slopes: list[Jacobian]) -> _Reduced:
        rows = spread.aligned(slopes)
        own, precisions = wide((rows * rest.to(rows)) @ rows.mT), chunk.precisions[..., None]
        pulls = precisions * wide(rows @ trained.to(rows))[..., None] + chunk.slopes[..., None]
        shrinking = torch.linalg.inv(torch.eye(own.shape[1]).to(own) + precisions * own)
        features = wide(rows[..., exact]) * priors[exact].sqrt()
        return _Reduced(chunk, features, own, shrinking * precisions.mT, shrinking @ pulls)

    return lambda: (reduced(*each) for each in _sliced(problem, setting.noise, whole=True))


def _without_each(problem: Problem, setting: Setting) -> Iterator[tuple[_Chunk, Tensor, Tensor]]:
    """Each chunk, with its outputs (B, W) and its targets' variances (B, K) once left out."""
    passes, kept, size = _reducer(problem, setting), list[_Reduced](), 0
    gram: Any = 0.0
    shift: Any = 0.0
    for each in passes():
        lines = each.features.flatten(0, 1)
        gram = gram + lines.T @ (each.weights @ each.features).flatten(0, 1)
        shift = shift + lines.T @ each.pulls.flatten(0, 1)
        size += lines.numel() + each.chunk.vectors.numel()
        kept = [*kept, each] if size < _MOST_KEPT else []
    gram.diagonal().add_(1.0)
    factor = torch.linalg.cholesky(gram)
    mean = torch.cholesky_solve(shift, factor)
    for chunk, features, own, weights, pulls in kept or passes():
        white = torch.linalg.solve_triangular(factor, features.flatten(0, 1).T, upper=False)
        white = white.T.reshape(features.shape)
        shared = white @ white.mT
        left = torch.linalg.solve(torch.eye(own.shape[1]).to(own) - shared @ weights, shared) + own
        moves = (left @ (pulls - weights @ features @ mean))[..., 0].T[..., None]
        lengths = chunk.vectors.square().sum(2, keepdim=True).clamp(min=1e-12)
        outputs = chunk.outputs - (moves * chunk.vectors / lengths).sum(0)
        yield chunk, outputs, left.diagonal(dim1=1, dim2=2).clamp(min=0)


def _temperature(
    head: Observation, trained: Tensor, logits: Tensor, labels: Tensor, *, may_sharpen: bool
) -> float:
    """From the logits (n, units) as they were `trained` and once left out, and the labels (n,).

    Leaving out overshoots where a network is far from fitting its rows. So it softens only in
    proportion to the share of the left-out loss that training has removed.
    """
    plain = Observation(head.name, logits.shape[1], labels)

    def cost(logarithm: float) -> float:
        # A weak prior, for when the rows are few or none is wrong.
        return float(plain.misfit(logits / math.exp(logarithm), labels)) + 8 * logarithm**2

    found = minimize_scalar(cost, bounds=(-1.0 * may_sharpen, 3.0), options={"xatol": 1e-3}).x
    removed = 1 - min(1.0, float(plain.misfit(trained, labels)) / (cost(0.0) + 1e-300))
    return math.exp(found * removed if found > 0 else min(0.0, found + _DOUBT))


def _by_target(head: Observation, outputs: Tensor) -> Tensor:
    """(B, n, units) each target's own outputs."""
    cells = head.cells(outputs)
    return cells if head.name == SOFTMAX else cells.flatten(1)[..., None]


def _row_scores(
    observation: Observed, chunk: _Chunk, outputs: Tensor, variances: Tensor
) -> tuple[Tensor, ...]:
    """The fields of `RowScores`, from a chunk's left-out outputs and variances."""
    each = list(
        zip(
            observation.heads,
            observation.apart(outputs),
            observation.paired(chunk.targets),
            strict=True,
        )
    )
    misfits = torch.cat([head.misfits(f, y).flatten(1) for head, f, y in each], 1)
    means = [_by_target(h, f)[..., 0] * (1.0 if h.has_noise else torch.nan) for h, f, _ in each]
    mean, misfit = (part.gather(1, chunk.chosen) for part in (torch.cat(means, 1), misfits))
    std = (variances + 1 / chunk.precisions).sqrt().where(mean.isfinite() & chunk.known, torch.nan)
    observed = (chunk.vectors * chunk.outputs).sum(2).T + chunk.slopes / chunk.precisions
    residual = (observed - mean) / std
    normal = -(residual.square() + math.log(2 * math.pi)) / 2 - std.log()
    density = normal.where(mean.isfinite(), -misfit).where(chunk.known, 0.0).sum(1)
    return mean, std, residual, density * chunk.is_known.sum(1) / chunk.known.sum(1).clamp(min=1)


def _labelled(
    observation: Observed, chunk: _Chunk, outputs: Tensor
) -> Iterator[tuple[Tensor, ...]]:
    """For each head, the arguments of `_temperature` at the targets that were left out."""
    is_chosen, start = torch.zeros_like(chunk.is_known).scatter_(1, chunk.chosen, chunk.known), 0
    each = (
        observation.apart(chunk.outputs),
        observation.apart(outputs),
        observation.paired(chunk.targets),
    )
    for head, before, after, y in zip(observation.heads, *each, strict=True):
        trained, logits = _by_target(head, before), _by_target(head, after)
        own, start = is_chosen[:, start : start + logits.shape[1]], start + logits.shape[1]
        labels = head.wanted(y.to(own.device))[0].flatten(1)
        yield () if head.has_noise else (trained[own], logits[own], labels[own])


def left_out(problem: Problem, setting: Setting) -> tuple[RowScores, list[float]]:
    """Also each head's temperature, which is 1 if it has noise."""
    observation, network, scores, labelled = problem.observation, problem.network, [], []
    for chunk, outputs, variances in _without_each(problem, setting):
        scores.append(_row_scores(observation, chunk, outputs, variances))
        labelled.append(list(_labelled(observation, chunk, outputs)))
    mean, std, residual, density = map(_joined, zip(*scores, strict=True))
    # Features that are held fixed may have been fitted to these rows, which this cannot undo.
    whole = len(network.flat()) == sum(each.numel() for each in network.snapshot.model.parameters())
    temperatures = [
        1.0
        if head.has_noise
        else _temperature(head, *map(torch.cat, zip(*own, strict=True)), may_sharpen=whole)
        for head, own in zip(observation.heads, zip(*labelled, strict=True), strict=True)
    ]
    found = RowScores(mean=mean, std=std, residual=residual, log_density=density, exact=False)
    return found, temperatures


def _joined(parts: tuple[Tensor, ...]) -> Any:
    """(N, K) with NaN where a row has fewer, or (N,) if K is 1."""
    lines = [each.reshape(len(each), -1) for each in parts]
    most = max(each.shape[1] for each in lines)
    found = torch.cat([functional.pad(e, (0, most - e.shape[1]), value=np.nan) for e in lines])
    return found.squeeze(1).cpu().numpy()
