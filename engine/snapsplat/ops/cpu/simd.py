"""A numba vector type of 16 float32 lanes, so that kernels are vectorized by construction.

LLVM maps the type to the processor's registers: one of AVX-512, two of AVX2 or four of NEON. Arithmetic and
comparisons use Python's operators, and scalars broadcast. An `offset` counts elements of a C-contiguous array and has
no bounds check.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, unpack_tuple
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANE_COUNT = 16

_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INT_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT)
_BIT_VECTOR = ir.VectorType(ir.IntType(1), LANE_COUNT)
_FASTMATH_FLAGS = ("nnan", "ninf", "nsz", "contract")
# Least-squares polynomial for 2^x on 0..1, highest power first. The error is below 4e-6.
_EXP2_COEFFICIENTS = (0.0136703, 0.0517450, 0.2416044, 0.6929729, 1.0000035)


class _VectorType(types.Type):
    pass


_VECTOR, _MASK = _VectorType("lanes"), _VectorType("lane_mask")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _FLOAT_VECTOR if numba_type == _VECTOR else _BIT_VECTOR)


def _define_intrinsic(typer: Callable[..., Any]) -> Any:
    """Register `typer` as a numba intrinsic. Kernels call it without the leading `typing_context` argument."""
    return intrinsic(prefer_literal=True)(typer)


def _emit_broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, LANE_COUNT)(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, _INT_VECTOR(None))


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, function_type, name), arguments, fastmath=flags)


def _create_code_generator(return_type: Any, emit: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `emit(builder, *operands)` for numba. Scalars arrive as vectors and arrays as data pointers."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = []
        for numba_type, value in zip(signature.args, arguments, strict=True):
            if isinstance(numba_type, types.Array):
                value = context.make_array(numba_type)(context, builder, value).data
            elif isinstance(numba_type, types.Integer) and isinstance(signature.args[0], types.Array):
                value = context.cast(builder, value, numba_type, types.intp)
            elif not isinstance(numba_type, _VectorType):
                value = _emit_broadcast(builder, context.cast(builder, value, numba_type, types.float32))
            operands.append(value)
        result = emit(builder, *operands)
        return context.get_dummy_value() if return_type == types.none else result

    return generate_code


def _define_operation(return_type: Any, arity: int, emit: Callable[..., Any]) -> Any:
    """Make `emit(builder, *operands)` callable from kernels."""
    generate_code = _create_code_generator(return_type, emit)
    # numba reads the argument count from the function's signature.
    typers = (
        lambda typing_context: (return_type(), generate_code),
        lambda typing_context, a: (return_type(a), generate_code),
        lambda typing_context, a, b: (return_type(a, b), generate_code),
        lambda typing_context, a, b, c: (return_type(a, b, c), generate_code),
    )
    return _define_intrinsic(typers[arity])


def _overload_operator(python_operator: Callable[..., Any], return_type: Any, emit: Callable[..., Any]) -> None:
    """Emit the operator's instruction in place.

    `numba.extending.overload` would compile one closure per operator, whose symbols differ only by a per-process
    counter. A kernel could then link against another operator that a cached kernel had loaded under the same symbol.
    """

    def infer_type(a: Any, b: Any) -> Any:
        return return_type if isinstance(a, _VectorType) or isinstance(b, _VectorType) else None

    type_callable(python_operator)(lambda typing_context: infer_type)
    for operand_types in (_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType):
        lower_builtin(python_operator, *operand_types)(_create_code_generator(return_type, emit))


for _operators, _opcode in (
    ((operator.add, operator.iadd), "fadd"),
    ((operator.sub, operator.isub), "fsub"),
    ((operator.mul, operator.imul), "fmul"),
    ((operator.truediv,), "fdiv"),
):
    for _operator in _operators:
        _overload_operator(
            _operator,
            _VECTOR,
            lambda builder, a, b, opcode=_opcode: getattr(builder, opcode)(a, b, flags=_FASTMATH_FLAGS),
        )
_overload_operator(operator.lt, _MASK, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_overload_operator(operator.gt, _MASK, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_overload_operator(operator.and_, _MASK, lambda builder, a, b: builder.and_(a, b))
_overload_operator(operator.or_, _MASK, lambda builder, a, b: builder.or_(a, b))


def _emit_vector_pointer(builder: Any, data: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), _FLOAT_VECTOR.as_pointer())


def _emit_floor(builder: Any, a: Any) -> Any:
    return _emit_call(builder, "llvm.floor.v16f32", _FLOAT_VECTOR, a)


def _emit_exp2(builder: Any, a: Any) -> Any:
    """Evaluate the polynomial on the fractional part of `a`, and add the integer part to the exponent bits."""
    a = builder.select(builder.fcmp_ordered(">", a, _FLOAT_VECTOR(-60.0)), a, _FLOAT_VECTOR(-60.0))
    integer_part = _emit_floor(builder, a)
    fraction, value = builder.fsub(a, integer_part), _FLOAT_VECTOR(_EXP2_COEFFICIENTS[0])
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        product = builder.fmul(value, fraction, flags=_FASTMATH_FLAGS)
        value = builder.fadd(product, _FLOAT_VECTOR(coefficient), flags=_FASTMATH_FLAGS)
    exponent = builder.shl(builder.fptosi(integer_part, _INT_VECTOR), _INT_VECTOR(23))
    return builder.bitcast(builder.add(builder.bitcast(value, _INT_VECTOR), exponent), _FLOAT_VECTOR)


def _emit_gather(builder: Any, data: Any, row_indices: Any) -> Any:
    """Load each lane's row of four uint16 values as one 64-bit word, and split the words into four float vectors."""
    int64 = ir.IntType(64)
    row_indices, table = builder.fptosi(row_indices, _INT_VECTOR), builder.bitcast(data, int64.as_pointer())
    rows = ir.VectorType(int64, LANE_COUNT)(ir.Undefined)
    for lane in map(ir.IntType(32), range(LANE_COUNT)):
        row_index = builder.zext(builder.extract_element(row_indices, lane), int64)
        rows = builder.insert_element(rows, builder.load(builder.gep(table, [row_index]), align=2), lane)
    words = builder.bitcast(rows, ir.VectorType(ir.IntType(32), 2 * LANE_COUNT))
    columns = ir.ArrayType(_FLOAT_VECTOR, 4)(ir.Undefined)
    for half in range(2):
        pair = builder.shuffle_vector(words, words, _INT_VECTOR(list(range(half, 2 * LANE_COUNT, 2))))
        for k, column in enumerate((builder.and_(pair, _INT_VECTOR(0xFFFF)), builder.lshr(pair, _INT_VECTOR(16)))):
            columns = builder.insert_value(columns, builder.sitofp(column, _FLOAT_VECTOR), 2 * half + k)
    return columns


def _emit_shuffle(builder: Any, a: Any, b: Any, indices: Any) -> Any:
    indices = list(indices)
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(indices))(indices))


def _emit_argument_pointer(context: Any, builder: Any, signature: Any, arguments: Any, pointee_type: Any) -> Any:
    """Return a pointer to `pointee_type` from an intrinsic's first two arguments: an array and an offset."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    offset = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), pointee_type.as_pointer())


@_define_intrinsic
def load_columns(typing_context: Any, array: Any, offset: Any, column_count: Any) -> Any:
    """Load 16 rows of `column_count` (a literal) values from `offset`, and return one vector per column."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = column_count.literal_value
        rows_type = ir.VectorType(ir.FloatType(), count * LANE_COUNT)
        rows = builder.load(_emit_argument_pointer(context, builder, signature, arguments, rows_type), align=4)
        columns = [_emit_shuffle(builder, rows, rows, range(k, count * LANE_COUNT, count)) for k in range(count)]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(_VECTOR, column_count.literal_value)(array, offset, column_count), generate_code


@_define_intrinsic
def store_columns(typing_context: Any, array: Any, offset: Any, columns: Any) -> Any:
    """Store the tuple of vectors `columns` as 16 rows from `offset`. An integer `array` truncates the values."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors, count = unpack_tuple(builder, arguments[2]), len(columns)
        while len(vectors) > 1:
            vectors = [_emit_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in _group_in_pairs(vectors)]
        transposition = (i % count * LANE_COUNT + i // count for i in range(count * LANE_COUNT))
        rows = _emit_shuffle(builder, vectors[0], vectors[0], transposition)
        rows_type = ir.VectorType(context.get_data_type(array.dtype), count * LANE_COUNT)
        rows = builder.fptosi(rows, rows_type) if isinstance(array.dtype, types.Integer) else rows
        builder.store(rows, _emit_argument_pointer(context, builder, signature, arguments, rows_type), align=2)
        return context.get_dummy_value()

    return types.none(array, offset, columns), generate_code


@_define_intrinsic
def store_sums(typing_context: Any, array: Any, offset: Any, summands: Any) -> Any:
    """Store the horizontal sum of each vector in `summands`, consecutively from `offset`.

    The count must be a multiple of 4. The joint reduction takes a third of the instructions of one `reduce_sum` per
    vector, and most of its shuffles stay within 128-bit halves, where AVX2 is fastest.
    """

    def add_shuffled(builder: Any, a: Any, b: Any, indices: Any, distance: int) -> Any:
        return builder.fadd(*(_emit_shuffle(builder, a, b, [i + k for i in indices]) for k in (0, distance)))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = [add_shuffled(builder, a, a, range(8), 8) for a in unpack_tuple(builder, arguments[2])]
        for _ in range(2):
            vectors = [add_shuffled(builder, a, b, (0, 2, 8, 10, 4, 6, 12, 14), 1) for a, b in _group_in_pairs(vectors)]
        vectors = [add_shuffled(builder, a, a, range(4), 4) for a in vectors]
        while len(vectors) > 1:
            vectors = [_emit_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in _group_in_pairs(vectors)]
        sums = _emit_shuffle(builder, vectors[0], vectors[0], range(len(summands)))
        builder.store(sums, _emit_argument_pointer(context, builder, signature, arguments, sums.type), align=4)
        return context.get_dummy_value()

    return types.none(array, offset, summands), generate_code


def _group_in_pairs(vectors: list[Any]) -> Any:
    """Pair consecutive `vectors`. With an odd count, the last one is paired with itself."""
    return zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)


def _emit_load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(_emit_vector_pointer(builder, data, offset), align=4)


def _emit_load_bytes(builder: Any, data: Any, offset: Any) -> Any:
    pointer = builder.bitcast(builder.gep(data, [offset]), ir.VectorType(ir.IntType(8), LANE_COUNT).as_pointer())
    return builder.sitofp(builder.zext(builder.load(pointer, align=1), _INT_VECTOR), _FLOAT_VECTOR)


def _emit_mask_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(LANE_COUNT)), ir.IntType(64))


@_define_intrinsic
def count_trailing_zeros(typing_context: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of the nonzero int64 `bits`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate_code


def _emit_store(builder: Any, data: Any, offset: Any, a: Any) -> Any:
    return builder.store(a, _emit_vector_pointer(builder, data, offset), align=4)


def _emit_prefetch(builder: Any, data: Any, offset: Any) -> Any:
    pointer = builder.bitcast(builder.gep(data, [offset]), ir.IntType(8).as_pointer())
    return _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *map(ir.IntType(32), (0, 3, 1)))


def _emit_approximate_log2(builder: Any, a: Any) -> Any:
    bits = builder.sitofp(builder.bitcast(a, _INT_VECTOR), _FLOAT_VECTOR)
    return builder.fsub(builder.fmul(bits, _FLOAT_VECTOR(2.0**-23)), _FLOAT_VECTOR(126.9))


def _emit_reduce_any(builder: Any, mask: Any) -> Any:
    return _emit_call(builder, "llvm.vector.reduce.or.v16i1", ir.IntType(1), mask)


def _emit_reduce_min(builder: Any, a: Any) -> Any:
    return _emit_call(builder, "llvm.vector.reduce.fmin.v16f32", ir.FloatType(), a, flags=_FASTMATH_FLAGS)


def _emit_reduce_sum(builder: Any, a: Any) -> Any:
    zero = ir.FloatType()(0)
    return _emit_call(builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), zero, a, flags=("reassoc", "nsz"))


def _define_selection(comparison: str) -> Any:
    """Define the lane-wise operation `a if a <comparison> b else b`."""
    return _define_operation(
        _VECTOR, 2, lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)
    )


broadcast = _define_operation(_VECTOR, 1, lambda builder, a: a)
lane_indices = _define_operation(_VECTOR, 0, lambda builder: _FLOAT_VECTOR([float(i) for i in range(LANE_COUNT)]))
load = _define_operation(_VECTOR, 2, _emit_load)
load_bytes = _define_operation(_VECTOR, 2, _emit_load_bytes)  # from a uint8 array
pack_mask = _define_operation(types.int64, 1, _emit_mask_bits)  # bit i is lane i
store = _define_operation(types.none, 3, _emit_store)
# gather_rows(table, row_indices) returns the four columns of those rows of an N x 4 uint16 table.
gather_rows = _define_operation(types.UniTuple(_VECTOR, 4), 2, _emit_gather)
where = _define_operation(_VECTOR, 3, lambda builder, mask, a, b: builder.select(mask, a, b))
minimum, maximum = _define_selection("<"), _define_selection(">")
floor = _define_operation(_VECTOR, 1, _emit_floor)
prefetch = _define_operation(types.none, 2, _emit_prefetch)
approximate_log2 = _define_operation(_VECTOR, 1, _emit_approximate_log2)  # overestimates by 0.01 to 0.1
exp2 = _define_operation(_VECTOR, 1, _emit_exp2)
absolute = _define_operation(_VECTOR, 1, lambda builder, a: _emit_call(builder, "llvm.fabs.v16f32", _FLOAT_VECTOR, a))
sqrt = _define_operation(_VECTOR, 1, lambda builder, a: _emit_call(builder, "llvm.sqrt.v16f32", _FLOAT_VECTOR, a))
reduce_any = _define_operation(types.boolean, 1, _emit_reduce_any)
reduce_min = _define_operation(types.float32, 1, _emit_reduce_min)
reduce_sum = _define_operation(types.float32, 1, _emit_reduce_sum)
