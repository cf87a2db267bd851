"""Kernels written as text, such as "se(time) * periodic(time) + linear".

    sum     = product { "+" product }
    product = factor { "*" factor }
    factor  = "(" sum ")" | name [ "(" column { "," column } ")" ]

A column is any text without brackets or commas, or any text in quotes.
"""

import difflib
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NoReturn

from occamgp.errors import InputError
from occamgp.kernels.base import Columns, Combination, Kernel, Sum, parts_of
from occamgp.kernels.loadings import Loadings
from occamgp.kernels.parametrised import Parametrised
from occamgp.kernels.patterns import Intercepts, Linear, Periodic
from occamgp.kernels.ranked import Effects, Trees
from occamgp.kernels.stationary import BY_NAME, Matern52, RationalQuadratic
from occamgp.kernels.temporal import DampedSlope, RandomWalk, Season

KINDS: dict[str, type[Parametrised]] = {
    **BY_NAME,
    "rq": RationalQuadratic,
    "periodic": Periodic,
    "linear": Linear,
    "trees": Trees,
    "effects": Effects,
    "intercepts": Intercepts,
    "walk": RandomWalk,
    "slope": DampedSlope,
    "season": Season,
}
STORED = KINDS | {"loadings": Loadings}  # which only a fit can make
NAME_OF: dict[type, str] = {kind: name for name, kind in STORED.items()}
_ADDITIVE = "additive"
_DEEPEST, _MOST_PARTS = 20, 200
_COLUMN = r"""'([^']*)'|"([^"]*)"|([^(),]+)"""


@dataclass(frozen=True)
class Inputs:
    """The columns that a text may name, by position.

    Attributes:
        find: From a name; raises `InputError` if there is no such column.
        usable, numeric: Those that a kernel without columns takes; a category has no order.
    """

    find: Callable[[str], int]
    usable: Sequence[int]
    numeric: Sequence[int]


class _Parser:
    def __init__(self, text: str, inputs: Inputs) -> None:
        self._text, self._inputs, self._at, self._parts = text, inputs, 0, 0

    def _take(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(rf"\s*(?:{pattern})").match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found

    def _fail(self, expected: str) -> NoReturn:
        rest = self._text[self._at :].strip()
        raise InputError(
            f"The kernel needs {expected} {f'before {rest[:30]!r}' if rest else 'at its end'}. "
            "Write it like 'se(time) * periodic(time) + linear'."
        )

    def whole(self) -> Kernel:
        kernel = self._sum(0)
        return kernel if self._take(r"\Z") else self._fail("a + or a *")

    def _sum(self, depth: int) -> Kernel:
        terms = [self._product(depth)]
        while self._take(r"\+"):
            terms.append(self._product(depth))
        return reduce(operator.add, terms)

    def _product(self, depth: int) -> Kernel:
        factors = [self._factor(depth)]
        while self._take(r"\*"):
            factors.append(self._factor(depth))
        return reduce(operator.mul, factors)

    def _factor(self, depth: int) -> Kernel:
        if self._take(r"\("):
            inner = self._sum(depth + 1) if depth < _DEEPEST else self._fail("fewer brackets")
            return inner if self._take(r"\)") else self._fail("a closing bracket")
        name = (self._take(r"(\w+)") or self._fail("a kernel's name"))[1].lower()
        if name not in (choices := [*KINDS, _ADDITIVE]):
            close = difflib.get_close_matches(name, choices, n=1)
            raise InputError(
                f"Unknown kernel {name!r}; use 'auto' by itself, or combine {', '.join(choices)}."
                + (f" Did you mean {close[0]!r}?" if close else "")
            )
        ordered = KINDS.get(name) in (Periodic, Linear, RandomWalk, DampedSlope, Season)
        allowed = self._inputs.numeric if ordered else self._inputs.usable
        columns = self._columns(name, allowed) if self._take(r"\(") else list(allowed)
        if not columns:
            raise InputError(f"The kernel {name} needs an input that is no category.")
        self._parts += len(columns) if name == _ADDITIVE else 1
        if self._parts > _MOST_PARTS:
            raise InputError(f"The kernel has over {_MOST_PARTS} parts; use fewer.")
        if name == _ADDITIVE:
            return Sum(Matern52().on(column) for column in columns)
        return KINDS[name]().on(columns)  # type: ignore[call-arg]

    def _columns(self, kernel: str, allowed: Sequence[int]) -> list[int]:
        columns = []
        while True:
            found = self._take(_COLUMN) or self._fail("a column's name")
            name = found[found.lastindex or 0].strip()
            try:
                columns.append(self._inputs.find(name))
            except InputError:
                if not re.fullmatch(r"(\w+\s*=\s*)?[-+.\d]+", name):
                    raise
                raise InputError(
                    f"A kernel's text names only columns, not values such as {name!r}; in Python, "
                    "pass a Kernel such as kernels.Periodic(period=7, fixed='period')."
                ) from None
            if columns[-1] not in allowed:
                raise InputError(
                    f"The kernel {kernel} cannot use {name!r}, which is a category or is left out."
                )
            if self._take(r"\)"):
                return list(dict.fromkeys(columns))
            if not self._take(","):
                self._fail("a comma or a closing bracket (quote a name that holds one)")


def parse(text: str, inputs: Inputs) -> Kernel:
    """A new kernel with all its values left out. No part of the text is ever run."""
    return _Parser(text, inputs).whole()


def _name(part: Kernel) -> str:
    return NAME_OF.get(type(part), type(part).__name__)


def _column(name: str) -> str:
    if re.fullmatch(r"""[^(),'"]+""", name) and name.isprintable():
        return name
    return repr(name)


def unparse(kernel: Kernel, names: Sequence[str], *, narrowed: bool = False) -> str:
    """The structure as text, for inputs with these `names`. A user's own class goes by its name."""
    if isinstance(kernel, Columns):
        return unparse(kernel.kernel, [names[each] for each in kernel.columns], narrowed=True)
    if not isinstance(kernel, Combination):
        return _name(kernel) + f"({', '.join(map(_column, names))})" * narrowed
    parts = [unparse(part, names, narrowed=narrowed) for part in kernel.children_in_order()]
    if isinstance(kernel, Sum):
        return " + ".join(parts)
    return " * ".join(f"({part})" if " + " in part else part for part in parts)


def labelled_parts(kernel: Kernel, inputs: int) -> list[tuple[str, Kernel, list[int]]]:
    """As `parts_of`, each with its name in the text form, numbered if that name is repeated."""
    parts = list(parts_of(kernel, list(range(inputs))))
    names = [_name(part) for part, _ in parts]
    return [
        (name + f" {names[: i + 1].count(name)}" * (names.count(name) > 1), *parts[i])
        for i, name in enumerate(names)
    ]
