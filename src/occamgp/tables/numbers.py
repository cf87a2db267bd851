"""Numbers as people write them."""

import polars as pl

_SYMBOL = "[%$€£¥₹]"
_GROUPING = {"point": "[, '\u2019]", "comma": "[. '\u2019]"}
# Full-width characters and thin spaces. Unicode's own normal form would also turn 10² into 102.
_PLAIN_FORMS = {chr(0xFEE0 + ord(each)): each for each in "0123456789+-.,%$"}
_PLAIN_FORMS |= dict.fromkeys("\u00a0\u2009\u202f", " ")
_MARK = {"point": r"\.", "comma": ","}


def _pattern(decimal: str) -> str:
    apart = _GROUPING[decimal]
    # Threes, or India's twos before a last three.
    whole = rf"\d*|[1-9]\d{{0,2}}({apart}\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}"
    return rf"^[+-]?(({whole})({_MARK[decimal]}\d*)?([eE][+-]?\d+)?|(?i:inf|infinity))$"


def _bare(text: pl.Series) -> pl.Series:
    """Without a percent or currency sign, and with a plain minus for the other negative forms."""
    text = (
        text.str.replace_many(_PLAIN_FORMS)
        .str.replace("^[\u2212\u2013]", "-")
        .str.replace("∞", "inf")
    )
    text = text.str.replace(r"^\((.+)\)$", "-${1}").str.replace(r"^([\d.,]+)-$", "-${1}")
    if text.str.extract(f"({_SYMBOL})").drop_nulls().n_unique() > 1:
        return text  # amounts in different units are not one quantity
    return text.str.replace(f"^([+-]?){_SYMBOL} ?", "${1}").str.replace(f" ?{_SYMBOL}$", "")


def parse_as(text: pl.Series, decimal: str) -> pl.Series:
    """The values with a decimal "point" or "comma"; null where a cell is no such number."""
    bare = _bare(text)
    digits = bare.set(~bare.str.contains(_pattern(decimal)).fill_null(False), None)
    digits = digits.str.replace_all(_GROUPING[decimal], "").str.replace(",", ".", literal=True)
    # Through the exponent, so that 12.3% is the very float that 0.123 is.
    percent = text.str.contains("%", literal=True).fill_null(False)
    return (digits + "e-2").zip_with(percent, digits).cast(pl.Float64, strict=False)


def parse(text: pl.Series) -> dict[str, pl.Series]:
    """`parse_as` with each decimal mark; one that plainly cannot be meant may be absent."""
    plain = text.cast(pl.Float64, strict=False)
    if plain.null_count() == text.null_count():  # the usual case, which is far quicker
        if not text.str.contains(".", literal=True).any():
            return {"point": plain, "comma": plain}
        if not text.str.contains(r"^[^.]*$|^[+-]?[1-9]\d{0,2}\.\d{3}$").all():
            return {"point": plain}
    return {decimal: parse_as(text, decimal) for decimal in _GROUPING}
