"""Explicit vector registers for Numba.

LLVM's auto-vectoriser gives up on libm's `exp`, on reductions and on register blocking, so the
loops name their vectors. A *narrow* vector is one hardware register of `LANES` doubles. A *wide*
one is four registers, which keeps four independent dependency chains in flight. LLVM lowers both
to whatever the processor has, so nothing here is tied to one instruction set.

Loads and stores take an array and an offset into its flat memory. From a float32 array, a
narrow vector has as many lanes as one of doubles, and a wide one twice as many.
"""

import math
import operator
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.core.types.misc import unliteral
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


def _register_lanes() -> int:
    features = numba.config.CPU_FEATURES
    if features is None:
        features = codegen.get_host_cpu_features()
    if "+avx512f" in features:
        return 8
    return 4 if "+avx" in features else 2


LANES = _register_lanes()
WIDE = 4 * LANES

_DOUBLE, _SINGLE = ir.DoubleType(), ir.FloatType()
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first use, without the GIL, and keep the machine code on disk."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        warnings.warn(
            "occamgp found no writable folder for compiled code and will compile in every "
            "process; set NUMBA_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
        return numba.njit(**options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper into its callers, so that vectors stay in registers."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, error_model="numpy", **options)(function)


class Vector(types.Type):
    """Numba's name for LLVM's `<width x double>`, or `<width x float>`."""

    def __init__(self, width: int, dtype: Any = types.float64) -> None:
        self.width, self.dtype = width, dtype
        super().__init__(name=f"Vector{width}{dtype}")


def _element(dtype: Any) -> Any:
    return _SINGLE if dtype == types.float32 else _DOUBLE


def _wide(dtype: Any) -> Vector:
    return Vector(WIDE * 64 // dtype.bitwidth, dtype)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_element(kind.dtype), kind.width))


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(
        vector, vector, ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes)
    )


def _widen(builder: Any, value: Any, kind: Vector) -> Any:
    """Repeat a scalar or a narrow vector until it is of this kind."""
    if not isinstance(value.type, ir.VectorType):
        value = builder.fptrunc(value, element := _element(kind.dtype))
        value = builder.insert_element(ir.VectorType(element, 1)(None), value, _INT32(0))
    count, width = value.type.count, kind.width
    return value if count == width else _shuffle(builder, value, [i % count for i in range(width)])


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    kind = arguments[0].type
    name += f".v{kind.count}{kind.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(kind, [kind] * len(arguments)), name
    )
    return builder.call(function, arguments)


def _widest(*kinds: Any) -> Vector | None:
    if not all(isinstance(kind, Vector | types.Float) for kind in kinds):
        return None
    vectors = [kind for kind in kinds if isinstance(kind, Vector)]
    return max(vectors, key=lambda kind: kind.width, default=None)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Code generator that first widens all operands to the width of the result."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = signature.return_type
        return emit(builder, *(_widen(builder, value, kind) for value in arguments))

    return generate


def _define_operator(symbols: tuple[Any, ...], emit: Callable[..., Any]) -> None:
    for symbol in symbols:
        type_callable(symbol)(lambda context: lambda left, right: _widest(left, right))
        for operands in ((Vector, Vector), (Vector, types.Float), (types.Float, Vector)):
            lower_builtin(symbol, *operands)(_lanewise(emit))


_define_operator((operator.add, operator.iadd), ir.IRBuilder.fadd)
_define_operator((operator.sub, operator.isub), ir.IRBuilder.fsub)
_define_operator((operator.mul, operator.imul), ir.IRBuilder.fmul)
_define_operator((operator.truediv,), ir.IRBuilder.fdiv)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, "llvm.fmuladd", a, b, c)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """c + a * b."""
    return _widest(a, b, c)(a, b, c), _lanewise(_fma)  # type: ignore[misc]


@intrinsic
def fms(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """c - a * b."""
    emit = _lanewise(lambda builder, a, b, c: _fma(builder, builder.fneg(a), b, c))
    return _widest(a, b, c)(a, b, c), emit  # type: ignore[misc]


@intrinsic
def sqrt(typing: Any, x: Any) -> Any:
    return x(x), _lanewise(lambda builder, x: _call(builder, "llvm.sqrt", x))


@intrinsic
def absolute(typing: Any, x: Any) -> Any:
    return x(x), _lanewise(lambda builder, x: _call(builder, "llvm.fabs", x))


@intrinsic
def at_most(typing: Any, x: Any, limit: Any) -> Any:
    def emit(builder: Any, x: Any, limit: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", x, limit), x, limit)

    return x(x, limit), _lanewise(emit)


@intrinsic
def exp_negative(typing: Any, x: Any) -> Any:
    """exp(-x) for 0 <= x <= 700, or 80 in float32, to about one unit in the last place."""
    # The fraction's bits, log 2 in two parts of which the first multiplies exactly, and the terms.
    fraction, head, rest_of_log, degrees = (
        (23, 0.693359375, -2.12194440e-4, 6)
        if x.dtype == types.float32
        else (52, 0.6931471803691238, 1.9082149292705877e-10, 12)
    )
    integer = ir.IntType(x.dtype.bitwidth)

    def emit(builder: Any, x: Any) -> Any:
        def constant(value: float) -> Any:
            return ir.Constant(x.type, [value] * x.type.count)

        # Adding this rounds to an integer and leaves it in the low bits.
        shifter = constant(1.5 * 2.0**fraction)
        shifted = _fma(builder, x, constant(-1 / math.log(2)), shifter)
        power = builder.fsub(shifted, shifter)
        rest = _fma(builder, power, constant(head), x)
        rest = _fma(builder, power, constant(rest_of_log), rest)
        # Taylor's series. The tail goes by Estrin's scheme, whose short dependency chains
        # overlap; the leading 1 goes last, which keeps the rounding error small.
        terms = [constant((-1) ** n / math.factorial(n)) for n in range(1, degrees + 1)]
        scale = rest
        while len(terms) > 3:
            terms = [
                _fma(builder, b, scale, a) for a, b in zip(terms[::2], terms[1::2], strict=True)
            ]
            scale = builder.fmul(scale, scale)
        tail = _fma(builder, _fma(builder, terms[2], scale, terms[1]), scale, terms[0])
        series = _fma(builder, tail, rest, constant(1.0))
        bits = ir.VectorType(integer, x.type.count)
        exponent = builder.shl(builder.bitcast(shifted, bits), bits([fraction] * x.type.count))
        return builder.bitcast(builder.add(builder.bitcast(series, bits), exponent), x.type)

    return x(x), _lanewise(emit)


@intrinsic
def fold(typing: Any, x: Any) -> Any:
    """Sum the four registers of a wide vector into a narrow one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _halve(builder, arguments[0], LANES)

    return Vector(LANES)(x), generate


@intrinsic
def total(typing: Any, x: Any) -> Any:
    """Sum all lanes into a scalar."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(_halve(builder, arguments[0], 1), _INT32(0))

    return x.dtype(x), generate


def _halve(builder: Any, vector: Any, width: int) -> Any:
    while vector.type.count > width:
        lanes = list(range(vector.type.count))
        half = len(lanes) // 2
        vector = builder.fadd(
            _shuffle(builder, vector, lanes[:half]), _shuffle(builder, vector, lanes[half:])
        )
    return vector


@intrinsic
def lanes_below(typing: Any, x: Any, limit: Any) -> Any:
    """An integer whose bit i says whether lane i is below the scalar `limit`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        below = builder.fcmp_ordered("<", arguments[0], _widen(builder, arguments[1], x))
        return builder.zext(builder.bitcast(below, ir.IntType(x.width)), _INT64)

    return types.int64(x, types.float64), generate


def _address(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), kind.as_pointer())


def _define_load(of_dtype: Callable[[Any], Any]) -> Any:
    @intrinsic
    def load(typing: Any, array: Any, offset: Any) -> Any:
        result = of_dtype(array.dtype)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = context.get_value_type(result)
            address = _address(context, builder, signature, arguments, kind)
            return builder.load(address, align=array.dtype.bitwidth // 8, typ=kind)

        return result(array, types.intp), generate

    return load


def _define_fill(of_dtype: Callable[[Any], Vector]) -> Any:
    @intrinsic
    def fill(typing: Any, value: Any) -> Any:
        return of_dtype(value)(value), _lanewise(lambda builder, value: value)

    return fill


load_scalar = _define_load(lambda dtype: dtype)
load_narrow = _define_load(partial(Vector, LANES))
load_wide = _define_load(_wide)
narrow = _define_fill(partial(Vector, LANES))
wide = _define_fill(_wide)


@intrinsic
def by_precision(typing: Any, like: Any, double: Any, single: Any) -> Any:
    """One or the other, settled when compiling by the elements of an array or a vector."""
    chosen = 2 if like.dtype == types.float32 else 1
    kind = unliteral(double)
    return kind(like, kind, kind), lambda context, builder, signature, given: given[chosen]


@intrinsic
def store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = arguments[2]
        if not isinstance(value, Vector):
            stored = context.cast(builder, stored, value, array.dtype)
        address = _address(context, builder, signature, arguments, stored.type)
        builder.store(stored, address, align=array.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.none(array, types.intp, value), generate


@compiled
def scratch(size: int) -> Any:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    memory = np.zeros(size + 8)
    skip = (-np.int64(memory.ctypes.data) & 63) >> 3
    return memory[skip : skip + size]


@inlined
def scratch_like(array: Any, size: int) -> Any:
    """`scratch` of the array's precision."""
    return scratch(size).view(array.dtype)[:size]
