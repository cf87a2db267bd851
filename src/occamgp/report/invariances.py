"""The report of learned invariances: some inputs transformed, and each range's evidence."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from occamgp.errors import NumericalError
from occamgp.fitted import invariance_words as words
from occamgp.invariance.model import Invariances
from occamgp.invariance.search import Found
from occamgp.report.display import Html
from occamgp.report.drawing import BLUE, GREY, ORANGE, bars, label_axes, short
from occamgp.report.sections import WIDE, picture, section, width_for
from occamgp.transforms.draws import even_draws

_SHOWN, _COPIES, _SIGNALS = 6, 8, 3
_SHARES = np.array([0.0, 0.06, 0.15, 0.3, 0.6, 1.0])  # of the way to a limit


def _copies(found: Found, count: int) -> Tensor:
    """(count, 1 + copies, C, H, W): inputs with targets that differ, and then their copies."""
    subset, orbits = found.subset, found.subset.orbits
    _, firsts = np.unique(subset.targets.cpu().numpy(), axis=0, return_index=True)
    rows = list(dict.fromkeys([*np.sort(firsts).tolist(), *range(len(subset))]))[:count]
    images = subset.images[rows].to(orbits.embedding.basis.dtype)
    noise = torch.from_numpy(even_draws(_COPIES, [False] * orbits.chain.noise_size))
    ranges, members = torch.from_numpy(found.setting.ranges), len(orbits.group)
    copies = [
        orbits.chain.apply(orbits.group.apply(images, (1 + number) % members), ranges, draw[None])
        for number, draw in enumerate(noise)
    ]
    return torch.stack([images, *copies], dim=1).detach().cpu()


def _mosaic(copies: Tensor, ax: Axes) -> None:
    low, high = float(copies[:, 0].min()), float(copies[:, 0].max())
    tiles = ((copies - low) / (high - low or 1.0)).clamp(0, 1)
    tiles = (
        tiles if tiles.shape[2] == 3 else tiles.mean(dim=2, keepdim=True).expand(-1, -1, 3, -1, -1)
    )
    gap = max(1, max(tiles.shape[3:]) // 20)
    tiles = torch.nn.functional.pad(tiles, (0, gap, 0, gap), value=1.0)
    strips = tiles.permute(1, 0, 3, 4, 2).flatten(1, 2)
    whole = torch.cat([strips[0], torch.ones_like(strips[0][:, : 4 * gap]), *strips[1:]], dim=1)
    ax.imshow(whole.numpy(), interpolation="nearest")
    ax.set_axis_off()


def _signal(copies: Tensor, ax: Axes) -> None:
    ax.plot(copies[1:, 0, 0].numpy().T, color=GREY, alpha=0.45, linewidth=0.8)
    ax.plot(copies[0, 0, 0].numpy(), color=BLUE)
    label_axes(ax, "position", "value")


def _samples(invariances: Invariances) -> Html:
    if invariances.form.is_flat:
        note = "Some of the rows, and in grey their copies under the invariances."
        shown = [
            picture(partial(_signal, each), WIDE, 1.7)
            for each in _copies(invariances.found, _SIGNALS)
        ]
    else:
        copies = _copies(invariances.found, _SHOWN)
        note = "Some of the images, and to the right their copies under the invariances."
        tall = len(copies) * copies.shape[3] / (copies.shape[1] * copies.shape[4])
        shown = [picture(partial(_mosaic, copies), WIDE, float(np.clip(WIDE * tall, 1.0, 7.0)))]
    return section("Sampled transformations", note, *shown)


def evidence_along(found: Found, number: int) -> dict[float, float]:
    """The gain over the plain GP at some values of one range, with all else as it was fitted."""
    each, learned = found.subset.orbits.chain.ranges[number], float(found.setting.ranges[number])
    gains = {learned: found.gain}
    for value in (each.least + _SHARES * (each.limit - each.least)).tolist():
        if abs(value - learned) > 0.03 * each.limit:
            with suppress(NumericalError):
                score = found.subset.score(found.setting.with_range(number, value))
                gains[value] = score.value - found.plain_evidence
    return dict(sorted(gains.items()))


def _curve(invariances: Invariances, number: int, ax: Axes) -> None:
    name, learned = list(invariances.ranges.items())[number]
    measure, gains = words.measures(invariances)[name], evidence_along(invariances.found, number)
    ax.plot([measure.of(value) for value in gains], list(gains.values()), ".-", color=BLUE)
    ax.plot(measure.of(learned), gains[learned], "o", color=ORANGE, markersize=8)
    label_axes(
        ax, short(name) + f" ({measure.unit})" * bool(measure.unit), "nats over the plain GP"
    )


def _symmetries(found: Found, ax: Axes) -> None:
    taken = found.subset.orbits.group.name
    gains = [value - found.symmetries.get("none", value) for value in found.symmetries.values()]
    colours = [ORANGE if name == taken else BLUE for name in found.symmetries]
    bars(ax, list(found.symmetries), gains, colours, "{:+,.0f}".format)
    label_axes(ax, "nats over the plain GP", "")


def _sections(invariances: Invariances) -> Iterator[Html]:
    found, ranges = invariances.found, invariances.found.subset.orbits.chain.ranges
    if any(invariances.ranges.values()) or invariances.symmetry:
        yield _samples(invariances)
    if found.symmetries:
        note = (
            "The evidence under each strict symmetry alone. The best that gains more than chance "
            f"would is taken, which here is {invariances.symmetry or 'none'}."
        )
        height = 0.7 + 0.28 * len(found.symmetries)
        yield section("Symmetries", note, picture(partial(_symmetries, found), WIDE, height))
    # A deformation's width has no effect while it moves nothing.
    idle = () if invariances.ranges.get("deformation", 1) else ("deformation_width",)
    if learned := [n for n, each in enumerate(ranges) if not each.fixed and each.name not in idle]:
        note = (
            "One half-range varies, with the others and the kernel as fitted. The orange dot was "
            "taken. It can lie short of the top, as a wider range must gain more than chance "
            "would. Each picture has its own scale."
        )
        width = width_for(len(learned))
        curves = [picture(partial(_curve, invariances, n), width, 2.4) for n in learned]
        yield section("The evidence along each range", note, *curves)


def drawn(invariances: Invariances) -> list[Html]:
    return list(_sections(invariances))
