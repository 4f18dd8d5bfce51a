"""SIMD vectors of eight floats for Numba, and the decorators that compile the CRF's functions.

A pixel has too few classes for automatic vectorisation, whose set-up would cost more than the work.
LLVM maps these vectors to the instructions that the processor has. Offsets count floats from the
start of an array, and are not checked.

Numba's cache watches only a function's own file. After editing a compiled function, delete this
package's `__pycache__`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from devkit.arrays import Floats32
from devkit.compiling import cached

LANES = 8
CACHE_LINE = 16  # floats
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = {
    "error_model": "numpy",
    "fastmath": {"contract", "nnan", "nsz"},
    "no_cfunc_wrapper": True,
    "_nrt": False,  # nothing here allocates, and reference counts need atomic operations
}


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    return cached(cast(_Function, njit(function, nogil=True, **_OPTIONS)))


def helper(function: _Function) -> _Function:
    """Compile a function that only kernels may call."""
    return cast(_Function, njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS))


class _Vector(types.Type):  # type: ignore[misc]
    pass


_vector = _Vector("float32x8")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), _VECTOR.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), LANES)(lanes))


def _zeros(typing: Any) -> Any:
    return _vector(), lambda *_: _VECTOR([0.0] * LANES)


def _load(typing: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args), align=4)

    return _vector(array, types.intp), emit


def _store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, *args[:2]), align=4)

    return types.void(array, types.intp, _vector), emit


def _prefetch(typing: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # read, keep, data

    return types.void(array, types.intp), emit


def _add_scaled(typing: Any, total: Any, vector: Any, scale: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scales = builder.insert_element(_VECTOR(ir.Undefined), args[2], cgutils.int32_t(0))
        scales = _shuffle(builder, scales, scales, [0] * LANES)
        product = builder.fmul(args[1], scales, flags=["contract"])
        return builder.fadd(args[0], product, flags=["contract"])

    return _vector(_vector, _vector, types.float32), emit


def _transpose_tile(typing: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def line(which: int, first: Any, step: int, start: Any) -> Any:
            kind, array = signature.args[which], args[which]
            width = builder.extract_value(
                context.make_array(kind)(context, builder, array).shape, 1
            )
            offset = builder.add(builder.mul(builder.add(first, first.type(step)), width), start)
            return _address(context, builder, kind, array, offset)

        tile = [builder.load(line(0, args[2], i, args[3]), align=4) for i in range(LANES)]
        for i, vector in enumerate(_transposed(builder, tile)):
            builder.store(vector, line(1, args[3], i, args[2]), align=4)

    return types.void(source, target, types.intp, types.intp), emit


def _transposed(builder: Any, tile: list[Any]) -> list[Any]:
    """Transpose eight vectors by swapping the bits of row and lane numbers, one bit at a time."""
    for bit in (1, 2, 4):
        lanes = [(lane & ~bit) + (LANES if lane & bit else 0) for lane in range(LANES)]
        tile = [
            _shuffle(builder, tile[i & ~bit], tile[i | bit], [lane + (i & bit) for lane in lanes])
            for i in range(LANES)
        ]
    return tile


zeros = intrinsic(_zeros)
load = intrinsic(_load)
store = intrinsic(_store)
prefetch = intrinsic(_prefetch)  # only a hint, so any offset is safe
add_scaled = intrinsic(_add_scaled)  # total + vector * scale
transpose_tile = intrinsic(_transpose_tile)  # 8x8 at source[row, column] to target[column, row]


@helper
def clear(values: Floats32) -> None:
    """Fill an array with zeros. Its size must be a multiple of `LANES`."""
    for at in range(0, values.size, LANES):
        store(values, at, zeros())
