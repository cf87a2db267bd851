"""Dates and times as people write them.

The forms are listed here, not left to a guessing parser: those read "12" or "May" as a date, and
swap day and month cell by cell.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import polars as pl

Moment = datetime | timedelta  # the second is a time of day, or a duration

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_ISO = re.compile(r"(\d{4}-(\d\d-\d\d|W\d\d)|\d{8}(?=T))(?!.\d\d(:\d\d)?[.,])")
_CLOCK = re.compile(
    r"(?<![\d:])(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\b\.?)? ?(\S+)?$",
    re.IGNORECASE,
)
_BEFORE_CLOCK = re.compile(r"(?<=\d)T$|[, ]+(at )?$", re.IGNORECASE)
_OFFSET = re.compile(r"(?:Z|UTC|GMT)?(?:([+-])(\d\d?)(?::?(\d\d))?)?", re.IGNORECASE)
_THREE_NUMBERS = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})")
_YEAR_AND_MONTH = re.compile(r"([12]\d{3})[-/](\d\d)|(\d\d?)/([12]\d{3})")
_QUARTER = re.compile(r"([12]\d{3})[- ]?q([1-4])|q([1-4])[- ]([12]\d{3})")
_SPAN_OF_DAYS = re.compile(r"(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d")  # as pandas writes a week
_NANOSECONDS = re.compile(r"(?<=:\d\d[.,]\d{6})\d{1,3}$")
_WEEK = re.compile(r"([12]\d{3}) ?w(\d\d)")
_DAYS = re.compile(r"(-?\d+) days?,?(?: \+)?")
_YEAR, _MONTH, _DAY = r"(1[89]\d\d|20\d\d)", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_HOUR, _SIXTY = r"([01]\d|2[0-3])", r"([0-5]\d)"
# As a number, a date loses the zero before its first digit.
_LEADING_DAY = r"(0?[1-9]|[12]\d|3[01])"
_WHOLE_DAYS = {
    f"^{_YEAR}{_MONTH}{_DAY}$": "${1}-${2}-${3}",
    f"^{_YEAR}{_MONTH}{_DAY}[ _]?{_HOUR}$": "${1}-${2}-${3} ${4}:00",
    f"^{_YEAR}{_MONTH}{_DAY}[ _]?{_HOUR}{_SIXTY}$": "${1}-${2}-${3} ${4}:${5}",
    f"^{_YEAR}{_MONTH}{_DAY}[ _]?{_HOUR}{_SIXTY}{_SIXTY}$": "${1}-${2}-${3} ${4}:${5}:${6}",
    f"^{_LEADING_DAY}{_DAY}{_YEAR}$": "${1}/${2}/${3}",
}
_WHOLE_MONTHS = {f"^{_YEAR}{_MONTH}$": "${1}-${2}"}
_SHORT_DAYS = {r"^(\d\d)(\d\d)(\d\d)$": "${1}-${2}-${3}", r"^(\d)(\d\d)(\d\d)$": "0${1}-${2}-${3}"}
_DECORATION = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th)\b| of\b")


def _year(digits: str) -> int:
    """Two digits mean 1969 to 2068, as in POSIX."""
    if len(digits) not in (2, 4):
        raise ValueError
    return int(digits) if len(digits) == 4 else 1969 + (int(digits) - 69) % 100


def _with_month_name(text: str) -> datetime:
    words = re.findall(r"[^\W\d]+|\d+", _DECORATION.sub("", text))
    (name,), numbers = [w for w in words if not w.isdigit()], [w for w in words if w.isdigit()]
    (month,) = [i + 1 for i, full in enumerate(_MONTHS) if len(name) > 2 and full.startswith(name)]
    if len(numbers) == 1 and (len(numbers[0]) == 4 or text.startswith(name + "-")):
        return datetime(_year(numbers[0]), month, 1)
    day, year = numbers[::-1] if numbers and len(numbers[0]) == 4 else numbers
    return datetime(_year(year), month, int(day))


@lru_cache(maxsize=4096)
def _day(text: str, order: str) -> Moment:
    """Raises ValueError if `text`, in lower case, is no day."""
    if found := _THREE_NUMBERS.fullmatch(text):
        first, mark, second, third = found.groups()
        if mark == "." and len(text) < 8:  # more likely a version
            raise ValueError
        parts = dict(zip("ymd" if len(first) == 4 else order, (first, second, third), strict=True))
        return datetime(_year(parts["y"]), int(parts["m"]), int(parts["d"]))
    if found := _YEAR_AND_MONTH.fullmatch(text):
        return datetime(int(found[1] or found[4]), int(found[2] or found[3]), 1)
    if found := _QUARTER.fullmatch(text):
        return datetime(int(found[1] or found[4]), 3 * int(found[2] or found[3]) - 2, 1)
    if found := _WEEK.fullmatch(text):
        return datetime.fromisocalendar(int(found[1]), int(found[2]), 1)
    if found := _DAYS.fullmatch(text):
        return timedelta(days=int(found[1]))
    return _with_month_name(text)


def _zone(text: str) -> tzinfo:
    """An offset, or a name such as Europe/Paris. Abbreviations such as CST mean several zones."""
    if found := _OFFSET.fullmatch(text):
        sign, hours, minutes = found.groups("0")
        offset = timedelta(hours=int(hours), minutes=int(minutes))
        return timezone(-offset if sign == "-" else offset)
    if re.fullmatch(r"[A-Z]\w+(/[\w-]+)+", text):
        with suppress(ZoneInfoNotFoundError, OSError):
            return ZoneInfo(text)
    raise ValueError


def _moment(text: str, order: str) -> Moment:
    if found := _SPAN_OF_DAYS.fullmatch(text):
        text = found[1]
    if _ISO.match(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    if not (clock := _CLOCK.search(text)):
        return _day(text.lower(), order)
    hours, seconds, half, zone = int(clock[1]), clock[3] or "0", clock[4], clock[5]
    if half and not 1 <= hours <= 12:
        raise ValueError
    hours = hours % 12 + 12 * (half.lower() == "p") if half else hours
    time = timedelta(hours=hours, minutes=int(clock[2]), seconds=float(seconds.replace(",", ".")))
    before = _BEFORE_CLOCK.sub("", text[: clock.start()])
    day = _day(before.lower(), order) if before else timedelta()
    if isinstance(day, timedelta):
        if zone:
            raise ValueError
        return day + time
    if hours > 24:
        raise ValueError
    return (day + time).replace(tzinfo=_zone(zone) if zone else None)


def parse(text: str, order: str) -> Moment | None:
    """`order`, such as "dmy", applies only to three numbers that do not start with a whole year.

    A date with a time zone comes back in UTC.
    """
    if len(text) > 80:
        return None
    try:
        found = _moment(_NANOSECONDS.sub("", " ".join(text.split())), order)
        return found.astimezone(UTC) if isinstance(found, datetime) and found.tzinfo else found
    except (ValueError, OverflowError):
        return None


def as_written(text: str, order: str) -> datetime:
    """A date that `parse` has read, in its own zone."""
    found = _moment(_NANOSECONDS.sub("", " ".join(text.split())), order)
    assert isinstance(found, datetime)
    return found


def nanoseconds(text: str) -> int:
    """Those beyond the microseconds, which are all that `parse` can give."""
    return int(found[0].ljust(3, "0")) if (found := _NANOSECONDS.search(text)) else 0


def depends_on_order(text: str) -> bool:
    found = _THREE_NUMBERS.match(text)
    return found is not None and len(found[1]) < 4


def could_be_month_and_day(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z]+-([0-2]\d|3[01])", text) is not None


def without_zone_abbreviation(text: str) -> str:
    return re.sub(r"(?<=:\d\d) [A-Z]{3,4}$", "", text)


def has_short_year(text: str) -> bool:
    return not re.search(r"\d{4}", _CLOCK.sub("", text))


def with_separators(text: pl.Series, six_digits: str | None) -> pl.Series:
    """Dates that are digits alone, such as 20240331, in a form that `parse` reads.

    Six digits are a "month" such as 202403 or a "day" such as 240331, or stay as they are.
    """
    forms = _WHOLE_DAYS | {"month": _WHOLE_MONTHS, "day": _SHORT_DAYS, None: {}}[six_digits]
    text = text.str.replace(r"^(\d+)\.0$", "${1}")  # pandas makes floats of a column with gaps
    for pattern, form in forms.items():
        text = text.str.replace(pattern, form)
    return text
