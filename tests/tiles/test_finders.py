"""The trees that find neighbours, against brute force, at the least size that has them."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from occamgp.tiles import finders

SIZE = finders.TREES_ABOVE + 1


@settings(max_examples=8)
@given(st.integers(0, 2**16), st.integers(1, 5), st.integers(SIZE, 2 * SIZE), st.booleans())
def test_trees_find_the_nearest_allowed_rows(seed, dims, size, gridded):
    generator = np.random.default_rng(seed)
    points = generator.normal(size=(size, dims)) * generator.lognormal(size=dims)
    points = points.round() if gridded else points
    caps, count = np.array([0.3] * (seed % 2)), 1 + seed % 40
    queries, limits = points[:4096] + 0.5, np.append([0, size], generator.integers(0, size, 4094))
    found = finders.Finder(points, caps)(queries, limits, count)[:20]  # fewer would repay no tree
    queries, limits = queries[:20], limits[:20]
    squares = np.minimum((queries[:, None] - points) ** 2, [np.inf] * (dims - caps.size) + [*caps])
    for rows, distances, limit in zip(found, squares.sum(axis=-1), limits, strict=True):
        rows = rows[rows >= 0]
        assert len(set(rows)) == len(rows) == min(count, limit) and (rows < limit).all()
        np.testing.assert_allclose(np.sort(distances[rows]), np.sort(distances[:limit])[:count])


def test_a_search_that_is_cut_short_still_finds_near_rows():
    points = np.random.default_rng(0).normal(size=(SIZE, 20))
    found = finders.Finder(points, np.empty(0))(points[:50], np.full(50, SIZE), 20)
    places = cdist(points[:50], points).argsort(axis=1).argsort(axis=1)
    assert 20 < np.take_along_axis(places, found, axis=1).max() < 400
