import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from shapes import Offset

from occamgp.transforms import (
    Affine,
    Brightness,
    Contrast,
    Deformation,
    Permutations,
    Shift,
    groups,
)
from occamgp.transforms.augmenter import Augmenter
from occamgp.transforms.base import Chain
from occamgp.transforms.draws import even_draws

EVERY = [Affine, Shift, Deformation, Brightness, Contrast, Offset]


def random(*shape):
    return torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, shape))


def test_affine_agrees_with_scipy_on_an_oblong_colour_image():
    images, (turn, dx, dy, sx, sy, slant) = random(1, 3, 9, 14), (0.7, 0.1, -0.15, 0.2, -0.1, 0.3)
    amounts = torch.tensor([turn, dx, dy, sx, sy, slant], dtype=torch.float64)
    found = Chain([Affine()]).apply(images, amounts.abs(), amounts.sign()[None])
    c, s = math.cos(turn), math.sin(turn)
    forward = (
        np.array([[c, s], [-s, c]]) @ np.diag(np.exp([sx, sy])) @ [[1, -math.tan(slant)], [0, 1]]
    )
    inverse, centre = np.linalg.inv(forward)[::-1, ::-1], np.array([4.0, 6.5])
    offset = centre - inverse @ (centre + np.array([9 * dy, 14 * dx]))
    for plane, changed in zip(images[0], found[0], strict=True):
        expected = ndimage.affine_transform(plane, inverse, offset, order=1, mode="nearest")
        np.testing.assert_allclose(changed, expected, atol=1e-12)


@pytest.mark.parametrize("kind", EVERY)
def test_each_is_the_identity_at_zero_differentiable_and_the_same_for_shared_noise(kind):
    chain, images = Chain([kind()]), random(3, 2, 5, 7)
    noise, least = random(1, chain.noise_size), torch.tensor([r.least for r in chain.ranges])
    torch.testing.assert_close(chain.apply(images, least, noise), images)
    ranges = (least.double() + 0.07).requires_grad_()
    shared = chain.apply(images, ranges, noise)
    assert (shared - images).abs().max() > 1e-3
    torch.testing.assert_close(shared, chain.apply(images, ranges, noise.expand(3, -1)))
    assert torch.autograd.gradcheck(lambda r: chain.apply(images, r, noise), ranges, fast_mode=True)


@pytest.mark.parametrize("width", [0.06, 0.3])
def test_a_deformation_moves_pixels_by_its_standard_deviation_along_both_axes(width):
    y, x = torch.meshgrid(torch.arange(20.0), torch.arange(40.0), indexing="ij")
    ramps, chain = torch.stack([x, y]).expand(600, -1, -1, -1), Chain([Deformation()])
    moves = chain.apply(ramps, torch.tensor([0.025, width]), random(600, chain.noise_size)) - ramps
    np.testing.assert_allclose(moves[:, :, 5:15, 5:35].std(dim=(0, 2, 3)), 1.0, rtol=0.07)


@pytest.mark.parametrize("group", [*groups.BY_NAME.values(), Permutations([1, 2, 0], [1, 0, 2])])
def test_groups_are_closed_and_have_no_member_twice(group):
    one = random(1, 1, 1 if isinstance(group, Permutations) else 3, 3)
    members = range(len(group))
    once = {group.apply(one, a).numpy().tobytes() for a in members}
    twice = {
        group.apply(group.apply(one, a), b).numpy().tobytes() for a in members for b in members
    }
    assert once == twice and len(once) == len(group)
    assert torch.equal(group.apply(one, 0), one)


def test_fixed_draws_are_mirrored_midpoint_grids_with_little_correlation():
    draws = even_draws(16, [True] * 6 + [False] * 3)
    np.testing.assert_allclose(np.sort(draws, axis=0).T, [np.arange(-15, 16, 2) / 16] * 9)
    np.testing.assert_allclose(draws[:8], -draws[8:])
    assert np.abs(np.corrcoef(draws[:, :6].T) - np.eye(6)).max() < 0.3


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Affine(rotation=30), "to 3.14159 radians"),
        (lambda: Affine(rotate=0.1), "no range 'rotate'"),
        (lambda: Affine(fixed="size"), "no range 'size'"),
        (lambda: Permutations([0, 0, 1]), "every column's number once"),
        (lambda: Permutations(1, 0), "every column's number once"),
        (lambda: Permutations([1, 0, 2, 3, 4, 5], [1, 2, 3, 4, 5, 0]), "more than 120"),
        (lambda: Chain([Affine(), Affine()]), "leave one out"),
    ],
)
def test_bad_arguments_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def augmenter(fitted, group="none"):
    return Augmenter(Chain([Brightness()]), torch.tensor([0.5]), groups.BY_NAME[group], fitted)


@pytest.mark.parametrize(
    ("fitted", "given", "draws"),
    [
        ((6, 8), (5, 1, 6, 8), 5),
        ((6, 8), (5, 6, 8), 5),
        ((6, 8), (6, 8), 1),
        ((6, 8), (3, 6, 8), 3),
        ((6, 8), (3, 20, 20), 1),
        ((6, 8), (20, 20, 3), 1),
        ((6, 8), (2, 20, 20, 3), 2),
        ((6, 8), (5, 3, 20, 20), 5),
        ((6, 8, 3), (5, 3, 6, 8), 5),
        ((6, 8, 3), (5, 6, 8, 3), 5),
        ((6, 8, 3), (3, 6, 8), 1),
        ((6, 8, 3), (6, 8, 3), 1),
        ((6, 8, 1), (5, 6, 8, 1), 5),
        ((9,), (5, 9), 5),
        ((9,), (5, 2, 9), 5),
    ],
)
def test_the_augmenter_draws_once_for_each_image(fitted, given, draws):
    found = augmenter(fitted)(torch.ones(given))
    assert found.shape == given and len(found.unique()) == draws


def test_the_augmenter_covers_its_range_and_suits_a_training_loop():
    torch.manual_seed(0)
    module, images = augmenter((2, 2), "horizontal_flip"), torch.tensor([[1.0, 0], [0, 0]])
    found = module(batch := images.expand(2000, 1, 2, 2))
    factors = found.sum(dim=(1, 2, 3)).log()
    assert (factors.min(), factors.max()) == pytest.approx((-0.5, 0.5), abs=0.01)
    assert (found[:, 0, 0, 1] > 0).float().mean() == pytest.approx(0.5, abs=0.04)
    assert not list(module.parameters()) and not module.state_dict()
    assert module(torch.full((99, 1, 2, 2), 250, dtype=torch.uint8)).min() > 150  # no wrapping
    assert module(batch.half()).dtype == torch.float16
    assert module.eval()(batch) is batch
    for wrong in (batch.numpy(), batch.flatten(1)):
        with pytest.raises(ValueError, match="takes a tensor"):
            module(wrong)
