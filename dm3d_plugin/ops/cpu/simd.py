"""Vectors of LANES float32 values for Numba loops. They live in registers, and take + - * / with vectors and numbers.

Numba's own vectoriser checks for overlap and handles a remainder in every inner loop, which costs more than the work on
rows of 100 channels. LLVM maps these vectors to whatever the processor has.

Numba renews a loop's cache only when the loop's own file changes: after a change here, delete the `*.nbi` files.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy import ndarray

from .compiling import inlined

LANES = 16
LOG2E = 1.4426950408889634
Vector = Any  # it exists only in compiled code
intrinsic: Any = extending.intrinsic

_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("dm3d_vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _vectors(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """The arguments, with each number copied to all lanes."""

    def widen(kind: Any, value: Any) -> Any:
        number = context.cast(builder, value, kind, types.float32)
        first = builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _INTEGERS(None))

    pairs = zip(signature.args, arguments, strict=True)
    return [value if kind == _VECTOR else widen(kind, value) for kind, value in pairs]


def _define(instruction: str, function: Callable[..., Any]) -> None:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Products may fuse with sums, but nothing is reordered, and NaN and infinity keep their meaning.
        return getattr(builder, instruction)(*_vectors(context, builder, signature, arguments), flags=["contract"])

    type_callable(function)(lambda context: lambda a, b: _VECTOR if _VECTOR in (a, b) else None)
    for kinds in (_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType):
        lower_builtin(function, *kinds)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(_instruction, getattr(operator, _name))
    _define(_instruction, getattr(operator, f"i{_name}"))


@intrinsic
def full(_: Any, number: Any) -> Any:
    """`number` in every lane."""
    return _VECTOR(number), lambda *call: _vectors(*call)[0]


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a < b, and `otherwise` in the rest."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, then, otherwise = _vectors(context, builder, signature, arguments)
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _VECTOR(a, b, then, otherwise), lower


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (sums,) = arguments
        while (half := sums.type.count // 2) > 0:
            lanes = [ir.VectorType(ir.IntType(32), half)(list(range(first, first + half))) for first in (0, half)]
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, each) for each in lanes))
        return builder.extract_element(sums, ir.IntType(32)(0))

    return types.float32(vector), lower


def _access(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """`load`, or with a third argument `store`. A row's last, partial vector passes through a buffer."""
    kind, index_kind = signature.args[:2]
    array, value = context.make_array(kind)(context, builder, arguments[0]), arguments[2:]
    pairs = zip(cgutils.unpack_tuple(builder, arguments[1]), index_kind, strict=True)
    index = [context.cast(builder, each, its_kind, types.intp) for each, its_kind in pairs]
    is_whole, size = len(index) < kind.ndim, context.get_value_type(types.intp)
    item = cgutils.get_item_pointer(context, builder, kind, array, index + [size(0)] * is_whole)
    pointer = builder.bitcast(item, _FLOATS.as_pointer())
    result = cgutils.alloca_once(builder, _FLOATS)

    def move_whole() -> None:
        if value:
            builder.store(value[0], pointer, align=4)
        else:
            builder.store(builder.load(pointer, align=4), result)

    if is_whole:
        move_whole()
    else:
        left = builder.sub(builder.extract_value(array.shape, kind.ndim - 1), index[-1])
        with builder.if_else(builder.icmp_signed(">=", left, size(LANES)), likely=True) as (whole, partial):
            with whole:
                move_whole()
            with partial:
                buffer = cgutils.alloca_once(builder, _FLOATS)
                builder.store(value[0] if value else _FLOATS(None), buffer)
                cgutils.raw_memcpy(builder, *((pointer, buffer) if value else (buffer, pointer)), left, 4)
                builder.store(builder.load(buffer), result)
    return context.get_dummy_value() if value else builder.load(result)


def _holds_vectors(array: Any) -> bool:
    return array.dtype == types.float32


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """LANES values along the last axis from the tuple `index` on, with zeros past the end of that axis.

    The values must be adjacent in memory. For an array from `scratch`, the index leaves out the last axis.
    """
    return (_VECTOR(array, index), _access) if _holds_vectors(array) else None


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write where `load` reads. Lanes past the end of the last axis are dropped."""
    return (types.none(array, index, vector), _access) if _holds_vectors(array) else None


@inlined
def add_to(array: ndarray, index: tuple[int, ...], vector: Vector) -> None:
    store(array, index, load(array, index) + vector)


@inlined
def scratch(rows: int, columns: int) -> ndarray:
    """[rows, columns] vectors of zeros."""
    return np.zeros((rows, columns, LANES), np.float32)


@intrinsic
def _low_bits_as_exponent(_: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(arguments[0], _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS)

    return _VECTOR(vector), lower


@intrinsic
def _round(_: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.rint.v{LANES}f32"), arguments)

    return _VECTOR(vector), lower


@inlined
def exp2(x: Vector) -> Vector:
    """2^x for x < 127, to 3e-7. It is 0 below 2^-86, since denormals are slow."""
    whole = _round(x)
    z = x - whole
    # In pairs of terms, since the loops wait on this chain of products.
    series = (1 + z * 0.693147181) + z * z * (
        (0.240222385 + z * 0.0555048391) + z * z * (0.00967167162 + z * 0.00133343803)
    )
    # Adding 1.5 * 2^23 + 127 leaves the bits of the exponent at the low end.
    return where_less(x, -86, 0, series * _low_bits_as_exponent(whole + 12583039))


@inlined
def exp(x: Vector) -> Vector:
    return exp2(x * LOG2E)


@inlined
def maximum(a: Vector, b: Vector) -> Vector:
    """NaN where `a` is."""
    return where_less(a, b, b, a)


@inlined
def absolute(x: Vector) -> Vector:
    return maximum(x, 0 - x)


@inlined
def sigmoid(x: Vector) -> Vector:
    return where_less(x, -60, 0, 1 / (1 + exp2(x * -LOG2E)))


@inlined
def silu_slope(x: Vector, its_sigmoid: Vector) -> Vector:
    return its_sigmoid * (1 + x * (1 - its_sigmoid))


@inlined
def softplus(x: Vector) -> tuple[Vector, Vector]:
    """log(1 + e^x), and its slope."""
    e = exp2(absolute(x) * -LOG2E)
    # A least-squares fit of log(1 + e) / e on [0, 1], good to 3e-7.
    low = (1 - e * 0.49997927) + e * e * (0.33279557 - e * 0.24509302)
    high = (0.17768453 - e * 0.1078741) + e * e * (0.044156915 - e * 0.0085435639)
    return maximum(x, full(0)) + e * (low + (e * e) * (e * e) * high), where_less(x, 0, e, 1) / (1 + e)
