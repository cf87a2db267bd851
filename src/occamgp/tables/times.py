"""Which of a table's columns may be its time."""

from occamgp.selection.timeline import TimeHints
from occamgp.tables.layout import DATE, ZONED_DATE, Layout
from occamgp.tables.numbering import names_a_time


def time_hints(layout: Layout) -> TimeHints:
    columns = list(enumerate(layout.columns))
    dates = {i: column.zone for i, column in columns if column.kind in (DATE, ZONED_DATE)}
    return TimeHints(
        dates={i: None if zone == "UTC" else zone for i, zone in dates.items()},
        named=tuple(i for i, column in columns if layout.named and names_a_time(column.name)),
    )
