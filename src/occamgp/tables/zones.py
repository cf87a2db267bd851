"""The time zone that some dates were written in, by which their seasons follow the local clock."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

MOST_CHECKED = 300
# Of zones that agree, a fixed offset is taken first, and then one that many people live in.
_FIRST = [
    "UTC",
    *(f"Etc/GMT{hours:+}" for hours in range(-14, 13)),
    "Asia/Kolkata",
    "Europe/London",
]
_FIRST += ["Europe/Paris", "Europe/Athens", "Australia/Sydney"]
_FIRST += [f"America/{each}" for each in ("New_York", "Chicago", "Denver", "Los_Angeles")]


@cache
def _names() -> list[str]:
    return [*_FIRST, *sorted(each for each in available_timezones() if "/" in each)]


def zone_of(moments: Sequence[datetime]) -> str:
    """The one that they name, or else one that has their offsets. UTC if none has them all."""
    named = [name for each in moments[:1] if (name := str(each.tzinfo)) in _names()]
    for name in [*named, *_names()]:
        zone = ZoneInfo(name)
        if all(each.astimezone(zone).utcoffset() == each.utcoffset() for each in moments):
            return name
    return "UTC"
