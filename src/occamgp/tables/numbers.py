"""Numbers as people write them, with any unit or currency."""

import re

import polars as pl

_GROUPING = {"point": "[, '\u2019]", "comma": "[. '\u2019]"}
# Full-width characters and thin spaces. Unicode's own normal form would also turn 10² into 102.
_PLAIN_FORMS = {chr(0xFEE0 + ord(each)): each for each in "0123456789+-.,%$"}
_PLAIN_FORMS |= dict.fromkeys("\u00a0\u2009\u202f", " ") | {"\u00b5": "\u03bc", "∞": "inf"}
_PLAIN_FORMS |= dict.fromkeys("\u2212\u2013\u2014", "-")
_MARK = {"point": r"\.", "comma": ","}

# Only a currency may come first, as other letters before a number make a code, such as P12.
_CURRENCY = (
    r"[A-Z]{0,3}\p{Sc}|USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|RON|RUB|"
    r"TRY|INR|IDR|KRW|SGD|HKD|THB|BRL|MXN|ARS|ZAR|AED|ILS|PHP|MYR|NGN|KES|EGP|COP|CLP|"
    r"(?:[Kk]r|Rs|Rp|Fr)\.?|zł|Kč"
)
_UNIT = (
    r"(?:[\p{L}\p{Sc}°%‰℃℉\x22\u2033]|/\p{L})"
    r"(?:/10*|[\p{L}\p{Sc}°%/·.^¹²³⁻23]|-1| [\p{L}%]){0,15}"
)
_DIGITS = r"(?:[\d.,'\u2019 ]*\d(?:[eE][+-]?\d+)?)"
# Rand and ringgit are told from codes such as R12 by their cents.
_RAND = r"^(RM?) ?(\d[\d., ]*[.,]\d\d)$"
_UNIT_FIRST = rf"^([-+(]?) ?({_CURRENCY}|%) *([-+(]? *{_DIGITS}\)?-?|-) *({_UNIT})?$"
_UNIT_LAST = rf"^([-+(]?{_DIGITS}\)?|-) *({_UNIT})(\)?)$"
_NO_UNIT = r"\d([eE][+-]?\d+|st|nd|rd|th)\)?$"
_SYMBOL = rf"^({_CURRENCY}|%)$"
# Those that tell amounts in several units from codes, such as the seats 12A and 12B.
_COMMON_UNITS = (
    rf"(?i)^({_CURRENCY}|%|[pnμumcdk]?(g|m|l|s|mol)|[kmgt]?(b|w|wh|hz|pa|j|v)[yte]*|t|lb|oz|in|ft|"
    r"yd|mi|gal|h|hr|min|sec|day|week|month|year|yr|k|bn|°.?|℃|℉|psi|bar|mph|kph|ha|ppm|ppb|k?cal)"
    r"\.?([/²³23].*)?$"
)


def _pattern(decimal: str) -> str:
    apart = _GROUPING[decimal]
    # Threes, or India's twos before a last three.
    whole = rf"\d*|[1-9]\d{{0,2}}({apart}\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}"
    return rf"^[+-]?(({whole})({_MARK[decimal]}\d*)?([eE][+-]?\d+)?|(?i:inf|infinity))$"


def _split(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Each cell without its unit, and that unit or null."""
    cell = pl.first().str.replace_many(_PLAIN_FORMS).str.replace(r"(\d)[.,]-+( |$)", "${1}${2}")
    cell = cell.str.replace(_RAND, "${1}$$${2}")
    found = (
        text.to_frame()
        .select(cell=cell)
        .with_columns(
            first=pl.col("cell").str.extract_groups(_UNIT_FIRST),
            last=pl.when(~pl.col("cell").str.contains(_NO_UNIT))
            .then("cell")
            .str.extract_groups(_UNIT_LAST),
        )
    )
    first, last = pl.col("first").struct, pl.col("last").struct
    found = found.select(
        bare=pl.coalesce(first[0] + first[2], last[0] + last[2], "cell"),
        unit=pl.coalesce(first[1] + first[3].fill_null(""), last[1]),
    )
    return found["bare"], found["unit"]


def units(text: pl.Series) -> pl.Series:
    """Each cell's unit, currency or percent sign as it is written; null where it has none."""
    if text.cast(pl.Float64, strict=False).null_count() == text.null_count():
        return text.clear(len(text))
    return _split(text)[1]


def unit_key(unit: str) -> str:
    """Equal for kg, KG and kgs. Case still tells mega from milli, and bytes from bits."""
    unit = unit.replace(" ", "").removesuffix(".")
    unit = unit if len(unit) < 3 or not unit.isalpha() else re.sub("(?<=ch)es$|s$", "", unit)
    if re.fullmatch("[kKMGT][bB]", unit):
        return unit[0].upper() + unit[1]
    return unit[0] + unit[1:].casefold() if unit[0] == "M" else unit.casefold()


def are_symbols(found: pl.Series) -> pl.Series:
    """Which of these units are currencies or the percent sign."""
    return found.str.contains(_SYMBOL).fill_null(False)


def are_amounts(text: pl.Series) -> bool:
    """Whether what follows these numbers looks like units, and not like the letters of codes."""
    found = units(text).drop_nulls()
    if found.is_empty():
        return False
    words = found.filter(~found.str.contains("^[A-Z]$"))
    common = words.str.replace(r"(\w\w)s$", "${1}").str.contains(_COMMON_UNITS).sum()
    fractions = found.n_unique() <= 3 and text.str.contains(r"\d[.,]\d").any()
    return bool(fractions or 2 * common > len(found) or found.unique_counts()[0] > 0.9 * len(found))


def parse_as(text: pl.Series, decimal: str) -> pl.Series:
    """The values with a decimal "point" or "comma"; null where a cell is no such number."""
    bare, unit = _split(text)
    bare = bare.str.replace(r"^\( *(.+)\)$", "-${1}").str.replace(r"^([\d.,]+)-$", "-${1}")
    bare = bare.str.replace("^([+-]) +", "${1}")
    # Accountants write zero as a dash beside the currency.
    bare = bare.set(((bare == "-") & are_symbols(unit) & (unit != "%")).fill_null(False), "0")
    digits = bare.set(~bare.str.contains(_pattern(decimal)).fill_null(False), None)
    digits = digits.str.replace_all(_GROUPING[decimal], "").str.replace(",", ".", literal=True)
    # Through the exponent, so that 12.3% is the very float that 0.123 is.
    percent = (unit == "%").fill_null(False)
    return (digits + "e-2").zip_with(percent, digits).cast(pl.Float64, strict=False)


def parse(text: pl.Series) -> dict[str, pl.Series]:
    """`parse_as` with each decimal mark."""
    plain = text.cast(pl.Float64, strict=False)
    if plain.null_count() > text.null_count():
        return {decimal: parse_as(text, decimal) for decimal in _GROUPING}
    # The usual case, which is far quicker.
    cell, value = pl.first(), pl.lit(plain)
    thousands = cell.str.contains(r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
    whole = pl.when(~cell.str.contains(".", literal=True)).then(value)
    comma = whole.when(thousands).then((1000 * value).round())
    return {"point": plain, "comma": text.to_frame().select(comma).to_series()}


def parse_loosely(text: pl.Series) -> pl.Series:
    """With the decimal mark that reads the most cells."""
    return min(parse(text).values(), key=pl.Series.null_count)


def dash_is_zero(cells: pl.Series) -> bool:
    """Whether a lone dash among these cells, which are not stripped, is an accountant's zero.

    Accounting formats put negative amounts in brackets. They pad the others by the width of a
    bracket, and a dash also by that of the decimals.
    """
    if (dashes := cells.filter(cells.str.contains("^\\s*[-\u2013\u2014]\\s*$"))).is_empty():
        return False
    amounts = cells.filter(cells.str.contains(r"\d"))
    if amounts.str.contains(r"\(.*\d.*\)").any():
        return True
    if not amounts.str.contains(r"\S $").all() or amounts.is_empty():
        return False
    grouped = amounts.str.contains(r"\d[,.]\d{3}\b").any()
    return bool(dashes.str.ends_with("  ").all() or (grouped and dashes.str.ends_with(" ").all()))
