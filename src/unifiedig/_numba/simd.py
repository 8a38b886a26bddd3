"""SIMD vectors for numba kernels.

numba vectorizes only simple loops, with a start-up cost that short ones never repay. These are LLVM's own vector
types, which it maps to whatever registers the processor has. Arithmetic, bitwise and comparison operators work lane by
lane, and a scalar operand is repeated across the lanes. Offsets count elements from the start of a C-contiguous array
and are not checked.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike, NDArray

from unifiedig._numba.kernels import inline

LANES = 8
#: The lanes of a vector from `load_wide`, which fill one register with 16-bit integers.
WIDE_LANES = 16
#: The lanes of a vector from `load_block`, which spans several registers. Its mask fits in 32 bits.
BLOCK_LANES = 32
LANE_NUMBERS = np.arange(LANES, dtype=np.int32)
#: For each bit mask, the indices of its set lanes followed by those of its unset lanes.
_COMPRESS_PERMUTATIONS = np.argsort(~np.arange(1 << LANES)[:, None] >> LANE_NUMBERS & 1, axis=1, kind="stable").astype(
    np.int32
)
#: What an intrinsic returns: its signature, and the function that emits its code.
type Definition = tuple[Signature, Callable[..., ir.Value]] | None
_CACHE_LINE_BYTES = 64
_I32 = ir.IntType(32)
#: Maps a float's bit width to its mantissa bit count and its exponent bias.
_FLOAT_LAYOUT = {32: (23, 127), 64: (52, 1023)}


class Vector(types.Type):
    """The numba type of `lane_count` numbers. Kernels annotate the vectors themselves with it."""

    def __init__(self, element: types.Type, lane_count: int = LANES) -> None:
        self.element = element
        self.lane_count = lane_count
        super().__init__(f"Vector({element}, {lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        element_type = manager.lookup(numba_type.element).get_value_type()
        super().__init__(manager, numba_type, ir.VectorType(element_type, numba_type.lane_count))


def _get_lane_count(*operands: types.Type) -> int:
    """Return the lane count of the first vector among `operands`, or `LANES` if all are scalars."""
    return next((operand.lane_count for operand in operands if isinstance(operand, Vector)), LANES)


def _broadcast_to_vector(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, value_type: types.Type, vector_type: Vector
) -> ir.Value:
    if isinstance(value_type, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector_type), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, value_type, vector_type.element), _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, vector_type.lane_count), None))


def _get_vector_pointer(
    context: BaseContext, builder: ir.IRBuilder, array: types.Array, args: Sequence[ir.Value], vector_type: Vector
) -> ir.Value:
    """Return the address of a vector. `args` starts with the array and the offset."""
    pointer = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
    return builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer())


def _define_load(array: types.Array, lane_count: int) -> tuple[Signature, Callable[..., ir.Value]]:
    vector_type = Vector(array.dtype, lane_count)

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return builder.load(_get_vector_pointer(context, builder, array, args, vector_type), align=1)

    return vector_type(array, types.intp), emit


@intrinsic
def load(_: Context, array: types.Array, offset: types.Type) -> Definition:
    return _define_load(array, LANES)


@intrinsic
def load_wide(_: Context, array: types.Array, offset: types.Type) -> Definition:
    return _define_load(array, WIDE_LANES)


@intrinsic
def load_block(_: Context, array: types.Array, offset: types.Type) -> Definition:
    return _define_load(array, BLOCK_LANES)


@intrinsic
def load_like(_: Context, template: Vector, array: types.Array, offset: types.Type) -> Definition:
    """Load as many lanes as `template` has, so that one helper serves vectors of any length."""
    load_signature, emit = _define_load(array, template.lane_count)
    signature = load_signature.return_type(template, array, types.intp)
    return signature, lambda context, builder, _, args: emit(context, builder, load_signature, args[1:])


@intrinsic
def gather_like(
    _: Context, template: Vector, array: types.Array, indices: types.Array, offset: types.Type
) -> Definition:
    """Return ``array[indices[offset + lane]]`` for the lanes of `template`. It is faster than `gather` of `load`."""
    vector_type = Vector(array.dtype, template.lane_count)

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        data = context.make_array(array)(context, builder, args[1]).data
        first_index = builder.gep(context.make_array(indices)(context, builder, args[2]).data, [args[3]])
        vector = ir.Constant(context.get_value_type(vector_type), ir.Undefined)
        for lane in map(_I32, range(template.lane_count)):
            # An atomic load keeps LLVM from extracting the index from a register that it has just stored.
            index = builder.load_atomic(builder.gep(first_index, [lane]), "monotonic", indices.dtype.bitwidth // 8)
            element = builder.load(builder.gep(data, [builder.zext(index, ir.IntType(64))]))
            vector = builder.insert_element(vector, element, lane)
        return vector

    return vector_type(template, array, indices, types.intp), emit


@intrinsic
def store(_: Context, array: types.Array, offset: types.Type, value: types.Type) -> Definition:
    vector_type = Vector(array.dtype, _get_lane_count(value))

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        vector = _broadcast_to_vector(context, builder, args[2], value, vector_type)
        builder.store(vector, _get_vector_pointer(context, builder, array, args, vector_type), align=1)

    is_compatible = not isinstance(value, Vector) or value.element == array.dtype
    return (types.void(array, types.intp, value), emit) if is_compatible else None


@intrinsic
def gather(_: Context, array: types.Array, offsets: Vector) -> Definition:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        data = context.make_array(array)(context, builder, args[0]).data
        vector = ir.Constant(context.get_value_type(signature.return_type), ir.Undefined)
        for lane in map(_I32, range(LANES)):
            offset = builder.zext(builder.extract_element(args[1], lane), ir.IntType(64))
            vector = builder.insert_element(vector, builder.load(builder.gep(data, [offset])), lane)
        return vector

    return Vector(array.dtype)(array, offsets), emit


@intrinsic
def where(_: Context, condition: types.Type, if_true: types.Type, if_false: types.Type) -> Definition:
    """`condition` is a mask or a plain boolean. Two scalars give a vector of the first one's type."""
    result = (
        if_true
        if isinstance(if_true, Vector)
        else if_false
        if isinstance(if_false, Vector)
        else Vector(types.unliteral(if_true), _get_lane_count(condition))
    )

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        choices = (
            _broadcast_to_vector(context, builder, *pair, result)
            for pair in zip(args[1:], (if_true, if_false), strict=True)
        )
        return builder.select(args[0], *choices)

    return result(condition, if_true, if_false), emit


@intrinsic
def truncate(_: Context, values: Vector) -> Definition:
    """Convert to int32, rounding toward zero. Every lane must be in range."""
    result = Vector(types.int32, values.lane_count)
    return result(values), lambda context, builder, _, args: builder.fptosi(args[0], context.get_value_type(result))


@intrinsic
def to_float32_bits(_: Context, values: Vector) -> Definition:
    """Convert int32 `values` to float32, and return the bit patterns as int32."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        floats = builder.sitofp(args[0], ir.VectorType(ir.FloatType(), values.lane_count))
        return builder.bitcast(floats, args[0].type)

    return values(values), emit


@intrinsic
def pack_mask(_: Context, mask: Vector) -> Definition:
    """Return an integer whose bit i is lane i of `mask`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.lane_count)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def count_lanes(_: Context, mask: Vector) -> Definition:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return builder.zext(builder.ctpop(builder.bitcast(args[0], ir.IntType(mask.lane_count))), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def count_bits(_: Context, bits: types.Integer) -> Definition:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def count_trailing_zeros(_: Context, bits: types.Integer) -> Definition:
    """Return the index of the lowest set bit of `bits`, which must not be zero."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def permute_lanes(_: Context, values: Vector, order: Vector) -> Definition:
    """Return the lanes of `values` at the indices `order`, modulo `LANES`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        vector = args[0]
        # LLVM has no portable instruction for this, and does not recognize the loop below as one.
        if values.element == types.int32 and "+avx2" in context.codegen().magic_tuple()[-1].split(","):
            signature = ir.FunctionType(vector.type, [vector.type] * 2)
            return builder.call(cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx2.permd"), args)
        for lane in map(_I32, range(LANES)):
            index = builder.and_(builder.extract_element(args[1], lane), _I32(LANES - 1))
            element = builder.extract_element(args[0], index)
            vector = builder.insert_element(vector, element, lane)
        return vector

    return values(values, order), emit


@inline
def store_compressed(array: NDArray[Any], offset: int, values: Vector, mask: Vector) -> None:
    """Store the lanes set in `mask` contiguously. The other lanes follow, so `array` needs capacity for `LANES`."""
    store(array, offset, permute_lanes(values, load(_COMPRESS_PERMUTATIONS, pack_mask(mask) * LANES)))


@inline
def store_lane_indices(array: NDArray[Any], offset: int, bits: int, first_index: int) -> int:
    """Store `first_index` plus the position of each set bit of the byte `bits`, and return the offset after them.

    `array` needs capacity for `LANES` elements at `offset`.
    """
    store(array, offset, load(_COMPRESS_PERMUTATIONS, bits * LANES) + first_index)
    return offset + count_bits(bits)


@inline
def minimum(a: Vector, b: Vector) -> Vector:
    return where(a < b, a, b)


@inline
def maximum(a: Vector, b: Vector) -> Vector:
    return where(a > b, a, b)


@intrinsic
def compute_power_of_two(_: Context, exponent: Vector) -> Definition:
    """Return `exponent` rounded to the nearest integer, and two to that power."""
    bit_width = exponent.element.bitwidth
    mantissa_bits, bias = _FLOAT_LAYOUT[bit_width]

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        float_type = args[0].type
        integer_type = ir.VectorType(ir.IntType(bit_width), LANES)
        # Adding this leaves the biased exponent in the lowest bits.
        shift = float_type([float((1 << mantissa_bits) + bias)] * LANES)
        shifted = builder.fadd(args[0], shift)
        power = builder.bitcast(
            builder.shl(builder.bitcast(shifted, integer_type), integer_type([mantissa_bits] * LANES)), float_type
        )
        return context.make_tuple(builder, signature.return_type, [builder.fsub(shifted, shift), power])

    return types.UniTuple(exponent, 2)(exponent), emit


def _register_operator(
    function: Callable[..., object],
    instruction: Callable[[ir.IRBuilder, ir.Value, ir.Value, bool], ir.Value],
    is_comparison: bool,
) -> None:
    """Type and lower `function` directly: `overload` would compile a function for each pair of operand types."""

    @type_callable(function)
    def create_typer(_: Context) -> Callable[[types.Type, types.Type], types.Type | None]:
        def infer_type(a: types.Type, b: types.Type) -> types.Type | None:
            if not isinstance(a, Vector) and not isinstance(b, Vector):
                return None
            vector_type = a if isinstance(a, Vector) else b
            return Vector(types.boolean, vector_type.lane_count) if is_comparison else vector_type

        return infer_type

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        a, b = signature.args
        numba_type = a if isinstance(a, Vector) else b
        first, second = (
            _broadcast_to_vector(context, builder, *pair, numba_type) for pair in zip(args, (a, b), strict=True)
        )
        return instruction(builder, first, second, isinstance(numba_type.element, types.Float))

    for operand_types in (Vector, Vector), (Vector, types.Any), (types.Any, Vector):
        lower_builtin(function, *operand_types)(emit)


def _register_arithmetic(function: Callable[..., object], on_integers: str, on_floats: str = "") -> None:
    _register_operator(
        function, lambda builder, a, b, is_float: getattr(builder, on_floats if is_float else on_integers)(a, b), False
    )


def _register_comparison(function: Callable[..., object], sign: str) -> None:
    on_floats = "fcmp_unordered" if sign == "!=" else "fcmp_ordered"  # NaN compares as it does in Python.
    _register_operator(
        function,
        lambda builder, a, b, is_float: getattr(builder, on_floats if is_float else "icmp_signed")(sign, a, b),
        True,
    )


_register_arithmetic(operator.add, "add", "fadd")
_register_arithmetic(operator.sub, "sub", "fsub")
_register_arithmetic(operator.mul, "mul", "fmul")
_register_arithmetic(operator.truediv, "", "fdiv")
_register_arithmetic(operator.and_, "and_")
_register_arithmetic(operator.or_, "or_")
_register_arithmetic(operator.xor, "xor")
_register_arithmetic(operator.lshift, "shl")
_register_arithmetic(operator.rshift, "ashr")
for _function, _sign in [("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "=="), ("ne", "!=")]:
    _register_comparison(getattr(operator, _function), _sign)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialized array that starts at a cache line. NumPy aligns to less than one vector."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _CACHE_LINE_BYTES)


def pad_columns(matrix: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Return a copy of `matrix`, padded with columns of zeros to a multiple of `LANES`."""
    column_count = matrix.shape[1]
    result = np.empty((len(matrix), column_count + -column_count % LANES), dtype)
    result[:, :column_count] = matrix
    result[:, column_count:] = 0
    return result
