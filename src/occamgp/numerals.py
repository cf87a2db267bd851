"""Numbers as people write them."""

import math


def rounded(value: float, digits: int = 3) -> str:
    """To so many significant digits: 43,200 and 0.00121, with an exponent only at the extremes."""
    short = f"{value:.{digits}g}"
    return f"{float(short):,.15g}" if math.isfinite(value) and 1e-4 <= abs(value) < 1e15 else short
