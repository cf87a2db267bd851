"""Which two of a table's columns are a place on a map."""

from dataclasses import replace

import numpy as np

from occamgp.tables.layout import NUMBER, Column, Layout
from occamgp.tables.table import Floats, words_of

# Words for the coordinate that runs east, and for that which runs north.
_ON_THE_SPHERE = {"lon", "long", "lng", "longitude"}, {"lat", "latitude"}
_ON_A_PLANE = {"x", "east", "easting"}, {"y", "north", "northing"}


def _pair(columns: list[Column], names: tuple[set[str], set[str]]) -> tuple[int, int] | None:
    """The first two whose names differ only in these words, as pickup_lon and pickup_lat do."""
    words = {i: set(words_of(c.name)) for i, c in enumerate(columns) if c.kind == NUMBER}
    easts, norths = (
        [(i, own - wanted - {"e", "n"}) for i, own in words.items() if own & wanted]
        for wanted in names
    )
    return next(((i, j) for i, a in easts for j, b in norths if a == b and i != j), None)


def _west(longitudes: Floats) -> float:
    """Where the circle is cut: opposite the rows, which keep their numbers if those are close."""
    ways = longitudes, longitudes % 360, (longitudes + 180) % 360 - 180
    spans = np.ptp(ways, axis=1) - [90, 0, 0]
    own = ways[spans.argmin() if np.ptp(longitudes) <= 360 else 1 + spans[1:].argmin()]
    return float(own.min() + own.max()) / 2 - 180


def with_longitude(layout: Layout, encoded: Floats) -> tuple[Layout, Floats]:
    """If two columns are named as a longitude and a latitude, and can be those in degrees."""
    if not layout.named or (pair := _pair(layout.columns, _ON_THE_SPHERE)) is None:
        return layout, encoded
    longitudes, latitudes = (own[~np.isnan(own)] for own in encoded.T[list(pair)])
    if np.abs(longitudes).max(initial=0) > 720 or np.abs(latitudes).max(initial=0) > 90:
        return layout, encoded
    if not len(longitudes):
        return layout, encoded
    columns = list(layout.columns)
    columns[pair[0]] = own = replace(columns[pair[0]], west=_west(longitudes))
    encoded[:, pair[0]] = own.wrapped(encoded[:, pair[0]])
    return replace(layout, columns=columns), encoded


def place_of(layout: Layout) -> tuple[int, int] | None:
    """The columns that run east and north."""
    found = (_pair(layout.columns, names) for names in (_ON_THE_SPHERE, _ON_A_PLANE))
    return next(filter(None, found), None) if layout.named else None


def is_in_degrees(layout: Layout) -> bool:
    """Whether its place is a longitude and a latitude."""
    return (place := place_of(layout)) is not None and layout.columns[place[0]].west is not None
