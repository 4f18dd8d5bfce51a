"""Blurs values along every axis of a lattice."""

from baselines.crf.simd import CACHE_LINE, LANES, add_scaled, kernel, load, prefetch, store, zeros
from baselines.crf.threads import Threads
from devkit.arrays import Array, Floats32

_FORESIGHT = 16  # vertices


def blur(
    vertex_of: Array, neighbours: Array, sums: Floats32, spare: Floats32, threads: Threads
) -> tuple[Floats32, Floats32]:
    """Turn `sums` by copy into blurred values by vertex.

    Overwrites both arrays, and returns the one with the result, then the other.
    """
    size = neighbours.shape[1], sums.shape[1]
    threads.share(_merge_copies, *size, vertex_of, sums, spare)
    current, spare = spare, sums
    for along_axis in neighbours:
        threads.share(_blur_axis, *size, along_axis, current, spare)
        current, spare = spare, current
    return current, spare


@kernel
def _merge_copies(vertex_of: Array, sums: Floats32, out: Floats32, start: int, stop: int) -> None:
    width = sums.shape[1]
    unseen = start  # vertices are numbered in the order of their first copies
    for copy in range(start, len(vertex_of)):
        vertex = vertex_of[copy]
        if start <= vertex < stop:
            for lane in range(0, width, LANES):
                total = zeros() if vertex == unseen else load(out, vertex * width + lane)
                total = add_scaled(total, load(sums, copy * width + lane), 1.0)
                store(out, vertex * width + lane, total)
            unseen += vertex == unseen


@kernel
def _blur_axis(neighbours: Array, values: Floats32, out: Floats32, start: int, stop: int) -> None:
    width = values.shape[1]
    for vertex in range(start, stop):
        soon = min(vertex + _FORESIGHT, stop - 1)
        for lane in range(0, width, CACHE_LINE):
            prefetch(values, neighbours[soon, 0] * width + lane)
            prefetch(values, neighbours[soon, 1] * width + lane)
        ahead, behind = neighbours[vertex, 0] * width, neighbours[vertex, 1] * width
        for lane in range(0, width, LANES):
            total = load(values, vertex * width + lane)
            total = add_scaled(total, load(values, ahead + lane), 0.5)
            total = add_scaled(total, load(values, behind + lane), 0.5)
            store(out, vertex * width + lane, total)
