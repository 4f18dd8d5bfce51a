"""How the ray caster's kernels are compiled, and their arithmetic on 3-tuples."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from devkit.arrays import Array
from devkit.compiling import cached

Vector = tuple[float, float, float]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls. It allocates nothing, and frees the GIL."""
    return cached(_compiled(function, nogil=True))


def step(function: _Function) -> _Function:
    """Compile a function that only kernels call. It is cached as a part of them."""
    return _compiled(function, no_cpython_wrapper=True, forceinline=True)


def _compiled(function: _Function, **options: bool) -> _Function:
    # Without _nrt=False every call counts references to the scene's arrays, across threads.
    jit = numba.njit(
        fastmath=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False, **options
    )
    return cast(_Function, jit(function))


@step
def row(table: Array, index: int) -> Vector:
    """The first three columns of a row."""
    return table[index, 0], table[index, 1], table[index, 2]


@step
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@step
def moved(start: Vector, direction: Vector, distance: float) -> Vector:
    x, y, z = direction
    return start[0] + x * distance, start[1] + y * distance, start[2] + z * distance


@step
def mixed(a: Vector, b: Vector, share_of_b: float) -> Vector:
    return moved(moved(a, a, -share_of_b), b, share_of_b)


@step
def unit(a: Vector) -> Vector:
    return moved((0.0, 0.0, 0.0), a, 1.0 / (dot(a, a) + 1e-30) ** 0.5)
