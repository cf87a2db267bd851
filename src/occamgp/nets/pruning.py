"""The levels of a network under one prior, which the evidence sets and then cuts down."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from occamgp.comparison import in_columns
from occamgp.nets.approximation import Problem
from occamgp.nets.branches import Branches, from_matrix, narrowed, weighted
from occamgp.nets.calling import picked
from occamgp.nets.curvature import Blocks
from occamgp.nets.relevance import Determined, Level, factors_for
from occamgp.nets.rows import flat

# Unless its activations saturate, decay alone prunes a network, and scale can pass from layer to
# layer without end. Relevances then take this share of their update, and only rank the units; and
# so much is undone of a level's update beyond the others'.
_UNIT_SHARE, _DRIFT = 0.1, 0.85
_SATURATING = nn.Tanh, nn.Sigmoid, nn.Softsign, nn.Hardtanh
_DROPPED = 0.02  # of a layer's effective parameters, which may go with its weakest units
_LEAST_DEVIATION = 0.1  # of W's effective parameters, for a task that needs its own layer


@dataclass(frozen=True, eq=False)
class LearnedArchitecture:
    """What `learn_architecture` returns. Print it for a table.

    Attributes:
        model: The smaller network, trained: an `nn.Sequential`, or with heads a dict of those by
            task, which returns a dict. Tasks that share a layer hold the same module.
        shared: By hidden layer, the tasks that share it; the others each have their own.
        widths: By hidden layer, the units or channels that are left.
    """

    model: nn.Module
    shared: dict[str, list[str]]
    widths: dict[str, int]

    def __str__(self) -> str:
        rows = [(n, str(w), ", ".join(self.shared[n]) or "none") for n, w in self.widths.items()]
        size = sum(each.numel() for each in self.model.parameters())
        return "\n".join(
            [*in_columns([("layer", "width", "shared by"), *rows]), f"{size:,} weights"]
        )


class Search(nn.Module):
    """The hidden levels, and then one for each head, with the prior that the evidence sets."""

    def __init__(self, branches: Branches, problem: Problem) -> None:
        super().__init__()
        self._problem, self._tasks = problem, list(branches)
        self._layers = [weighted(chain) for chain in branches.values()]
        self._hidden = [Level(layer, len(branches)) for layer in self._layers[0][:-1]]
        self._heads = [Level(own[-1], 1) for own in self._layers]
        self.levels = nn.ModuleList([*self._hidden, *self._heads])
        self._relevances = [
            torch.ones(len(each.scales), dtype=torch.float64) for each in self._hidden
        ]
        self._saturates = any(type(each) in _SATURATING for each in branches.modules())
        self._names = {module: name for name, module in branches.named_modules()}
        self._found, self._is_decided = list[Determined](), False
        self._noise = 0.1 * problem.observation.variance if problem.observation.has_noise else 1.0

    def _state(self) -> dict[str, Tensor]:
        hidden, found = [level.matrices() for level in self._hidden], dict[str, Tensor]()
        for task, (layers, head) in enumerate(zip(self._layers, self._heads, strict=True)):
            for layer, matrix in zip(
                layers, [*(m[task] for m in hidden), head.matrices()[0]], strict=True
            ):
                found |= {
                    f"{self._names[layer]}.{k}": v for k, v in from_matrix(layer, matrix).items()
                }
        return found

    def loss(self, inputs: Tensor, targets: Any) -> Tensor:
        model = self._problem.network.snapshot.model.train(self.training)
        outputs = flat(picked(model, torch.func.functional_call(model, self._state(), (inputs,))))
        misfit = self._problem.observation.misfit(outputs, targets) / (len(targets) * self._noise)
        return misfit + sum(each.square().sum() for each in self.parameters()) / (
            2 * len(self._problem.batches)
        )

    def _around(self) -> list[tuple[Level, Tensor, Tensor]]:
        """Each level, with the relevances of its lines and of its columns."""
        outputs = [*self._relevances, *(torch.ones(len(h.scales)).double() for h in self._heads)]
        before = [None, *self._relevances[:-1], *[self._relevances[-1]] * len(self._heads)]
        each = zip([*self._hidden, *self._heads], outputs, before, strict=True)
        return [(level, own, level.columns(earlier)) for level, own, earlier in each]

    def _by_unit(self, depth: int, lines: list[Tensor], columns: list[Tensor]) -> Tensor:
        """Sums over the weights into and out of each unit of a hidden level."""
        levels, last = [*self._hidden, *self._heads], depth + 1 == len(self._hidden)
        after = range(depth + 1, len(levels) if last else depth + 2)
        return sum((levels[i].by_unit(columns[i], len(lines[depth])) for i in after), lines[depth])

    def _used(self, depth: int) -> Tensor:
        return self._by_unit(
            depth, [f.outputs for f in self._found], [f.inputs for f in self._found]
        )

    def _set_prior(self, variances: list[Tensor]) -> None:
        for (level, outputs, inputs), own in zip(self._around(), variances, strict=True):
            level.set_prior(own, outputs, inputs)

    def _measure(self) -> None:
        """The effective parameters and the noise, at the present weights."""
        problem, depth = self._problem, len(self._hidden)
        problem.network.snapshot.state |= {k: v.detach() for k, v in self._state().items()}
        if self._found:
            each = sum(f.by_task for f in self._found[:depth]) + torch.cat(
                [f.by_task for f in self._found[depth:]]
            )
            heads = problem.observation.heads
            problem.rescale(
                [(n / h.width).expand(h.width) for h, n in zip(heads, each, strict=True)], 0.5
            )
        found = problem.approximation(rough=True)
        assert isinstance(found.curvature, Blocks)
        pairs = zip(problem.network.layers, found.curvature.factors(), strict=True)
        of = {layer.module: (left / self._noise, right) for layer, (left, right) in pairs}
        groups = [
            *zip(*(own[:-1] for own in self._layers), strict=True),
            *([own[-1]] for own in self._layers),
        ]
        self._found = [
            level.determined([of[layer] for layer in group], outputs, inputs)
            for (level, outputs, inputs), group in zip(self._around(), groups, strict=True)
        ]
        if problem.observation.has_noise:
            left = problem.observation.count - sum(float(f.parts.sum()) for f in self._found)
            self._noise = min(
                max(2 * found.misfit / max(left, 1.0), 0.6 * self._noise), 1.6 * self._noise
            )

    def update(self) -> None:
        self._measure()
        levels = [level for level, *_ in self._around()]
        squares = [level.squares for level in levels]
        lines, columns = ([each.sum((0, axis)) for each in squares] for axis in (2, 1))
        sizes = [[torch.full_like(s.sum((0, a)), s.shape[a]) for s in squares] for a in (2, 1)]
        for depth, old in enumerate([] if self._is_decided else self._relevances):
            used = self._used(depth)
            own = self._by_unit(depth, lines, columns)
            each = factors_for(own, used, self._by_unit(depth, *sizes)) ** (
                1.0 if self._saturates else _UNIT_SHARE
            )
            # The levels' own variances take any change that all the units have in common.
            common = (used @ each.log() / (used.sum() + 1e-12)).exp()
            self._relevances[depth] = (old * each / common).clamp(min=1e-8)
        pairs = zip(squares, self._found, strict=True)
        steps = [factors_for(own.sum((1, 2)), found.parts, own[0].numel()) for own, found in pairs]
        whole = torch.stack(
            [
                (s.sum() / f.parts.sum().clamp(min=1e-9)).log().clamp(-0.7, 0.7)
                for s, f in zip(squares, self._found, strict=True)
            ]
        )
        drifts = (_DRIFT * (not self._saturates) * (whole.mean() - whole)).exp()
        self._set_prior(
            [level.variances * s * d for level, s, d in zip(levels, steps, drifts, strict=True)]
        )

    def decide(self) -> None:
        """Drop the units and the deviations that the targets hardly determine."""
        self._measure()
        self._is_decided = True
        for depth in range(len(self._hidden)):
            used, order = self._used(depth).sort()
            kept = (used.cumsum(0) >= _DROPPED * used.sum())[order.argsort()].double()
            self._relevances[depth] = kept * self._relevances[depth] if self._saturates else kept
        variances = [level.variances.clone() for level, *_ in self._around()]
        for own, found in zip(variances, self._found[: len(self._hidden)], strict=False):
            own[1:] *= found.parts[1:] > _LEAST_DEVIATION * found.parts[0]
        self._set_prior(variances)

    def result(self, names: list[str]) -> LearnedArchitecture:
        snapshot, kept = self._problem.network.snapshot, [each > 0 for each in self._relevances]
        snapshot.restore({name: each.detach() for name, each in self._state().items()})
        sharing = [(level.variances[1:] == 0).nonzero()[:, 0].tolist() for level in self._hidden]
        smaller: dict[nn.Module, nn.Module] = {}
        for task, layers in enumerate(self._layers):
            for depth, (layer, outputs, inputs) in enumerate(
                zip(layers, [*kept, None], [None, *kept], strict=True)
            ):
                first = (
                    sharing[depth][0] if outputs is not None and task in sharing[depth] else task
                )
                smaller[layer] = smaller.get(self._layers[first][depth]) or narrowed(
                    layer, outputs, inputs
                )
        chains: Any = snapshot.model
        model = Branches(
            {t: nn.Sequential(*(smaller.get(e, e) for e in c)) for t, c in chains.items()}
        )
        return LearnedArchitecture(
            model.eval(),
            {
                n: [self._tasks[t] for t in own] * (len(own) > 1)
                for n, own in zip(names, sharing, strict=True)
            },
            {name: int(own.sum()) for name, own in zip(names, kept, strict=True)},
        )
